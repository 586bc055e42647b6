"""A model that is ready to run."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_wgsl.device import Device
from onnx_wgsl.dtypes import DType
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.functions import inline_functions
from onnx_wgsl.graph import Context, Graph, get_element_type
from onnx_wgsl.model_file import ModelFile
from onnx_wgsl.replay_cache import ReplayCache
from onnx_wgsl.tensor import DeviceArray
from onnx_wgsl.values import export_values


@cache
def get_default_device() -> Device:
    return Device()


def download_outputs(device: Device, runs: Sequence[list[Any]]) -> list[list[Any]]:
    """Converts each result of `Session.enqueue` to that of `Session.run`, in one round trip to the GPU."""
    values = [value for run in runs for value in run]
    with device.activate():
        outputs = iter(export_values(values, [False] * len(values)))
    return [list(islice(outputs, len(run))) for run in runs]


class Session:
    """Raises `Unsupported`, before any kernel runs, for an operator, attribute or type that it lacks.

    With `optimize`, MatMulNBits nodes are merged, and replays run chains of elementwise operators as one kernel.
    """

    def __init__(
        self,
        model: onnx.ModelProto | bytes | str | Path,
        *,
        device: Device | None = None,
        optimize: bool = True,
    ) -> None:
        file = None
        if isinstance(model, str | Path):
            file = ModelFile(Path(model))
            model = file.proto
        elif isinstance(model, bytes):
            model = onnx.ModelProto.FromString(model)
        if model.functions:
            model = inline_functions(model)
        opsets = {
            "" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in model.opset_import
        }
        if opsets.get("", 0) > onnx.defs.onnx_opset_version():
            raise Unsupported(f"opset {opsets['']} is newer than the installed onnx package")
        self.device = device or get_default_device()
        with self.device.activate():
            graph = Graph(
                model.graph, Context(opsets, file), is_main=True, optimize=optimize and "" in opsets
            )
        if graph.captures:
            raise InvalidInput(f"nothing in the graph produces {graph.captures[0]!r}")
        self.input_names = [name for name in graph.inputs if name not in graph.weights]
        self.output_names = graph.outputs
        self._input_dtypes: dict[str, DType | None] = {
            value.name: helper.tensor_dtype_to_np_dtype(code)
            if (code := get_element_type(value.type))
            else None
            for value in model.graph.input
        }
        self._container_types = {
            value.name: value.type
            for value in model.graph.input
            if value.type.WhichOneof("value") not in (None, "tensor_type")
        }
        self.replay_cache = ReplayCache(graph, self.device, optimize=optimize)

    def run(self, feeds: Mapping[str, Any], *, keep_on_device: Collection[str] = ()) -> list[Any]:
        """Returns the outputs in the order of `output_names`.

        A tensor is an array or a `DeviceArray`, a sequence is a list of them, and an empty optional is None.
        The outputs named in `keep_on_device` are returned as `DeviceArray`, without a download.
        """
        values = self._convert_feeds(feeds)
        on_device = frozenset([keep_on_device] if isinstance(keep_on_device, str) else keep_on_device)
        if unknown := on_device.difference(self.output_names):
            raise InvalidInput(f"keep_on_device names {min(unknown)!r}; the model gives {self.output_names}")
        with self.device.activate():
            run = self.replay_cache.interpret if self._container_types else self.replay_cache.run
            return run(values, on_device)

    def enqueue(self, feeds: Mapping[str, Any]) -> list[Any]:
        """Interprets the graph without waiting for it. `download_outputs` takes the results of several sessions."""
        with self.device.activate():
            return self.replay_cache.enqueue(self._convert_feeds(feeds))

    def _convert_feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: self._convert_input(name, value) for name, value in feeds.items()}
        if missing := [name for name in self.input_names if name not in values]:
            raise InvalidInput(f"missing input {missing[0]!r}")
        return values

    def _convert_input(self, name: str, value: Any) -> Any:
        if name not in self._input_dtypes:
            raise InvalidInput(f"unknown input {name!r}; the model takes {self.input_names}")
        if (declared := self._container_types.get(name)) is not None:
            if declared.HasField("optional_type"):
                if value is None:
                    return None
                declared = declared.optional_type.elem_type
            if declared.HasField("sequence_type"):
                return [self._convert_tensor(name, x) for x in value]
        return self._convert_tensor(name, value)

    def _convert_tensor(self, name: str, x: Any) -> Any:
        if type(x) is not DeviceArray:
            x = np.asarray(x)
        elif x.device is not self.device:
            raise InvalidInput(f"input {name!r} is on another Device than the session")
        if (expected := self._input_dtypes[name]) is not None and expected != x.dtype:
            raise InvalidInput(f"input {name!r} is {x.dtype}; the model takes {expected}")
        return x
