"""The `backend:MODULE` target: any module that follows the `onnx.backend` interface."""

import importlib
import sys
import unittest
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from conformance.casefile.attributes import iter_stored_tensors
from conformance.core.dtypes import Array
from conformance.core.errors import UserError
from conformance.targets import split_name
from conformance.targets.protocol import Declined, PlacedNode, Session, Target, TargetInfo, TargetSpec


def open_target(spec: TargetSpec) -> Target:
    name = split_name(spec.name)[1]
    if not name:
        raise UserError("name the backend's module, as in --target backend:onnx_wgsl.backend")
    if spec.adapter:
        raise UserError("an onnx.backend module has no --adapter; try --option device=NAME")
    try:
        module = importlib.import_module(name)
    except Exception as error:
        raise UserError(f"cannot import {name!r}: {error}; install it, or add it to PYTHONPATH") from error
    if not hasattr(module, "prepare"):
        raise UserError(f"{name!r} is not an onnx.backend module: it has no prepare(model)")
    return BackendTarget(module, spec.options)


@contextmanager
def _convert_refusals(*refusal_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except refusal_types as refusal:
        raise Declined(str(refusal)) from None


class BackendTarget:
    def __init__(self, module: Any, options: Mapping[str, str]) -> None:
        self._module, self._options = module, options
        version = getattr(sys.modules[module.__name__.partition(".")[0]], "__version__", "")
        self.info = TargetInfo(f"backend:{module.__name__}", version, options.get("device", "default device"))

    def load(self, model: bytes | Path, *, optimize: bool) -> Session:
        proto = (
            _infer_output_types(onnx.load_from_string(model))
            if isinstance(model, bytes)
            else _read_model(model)
        )
        with _convert_refusals(NotImplementedError, unittest.SkipTest):
            if hasattr(self._module, "is_compatible") and not self._module.is_compatible(proto):
                raise Declined("the backend's is_compatible() returned False")
            return BackendSession(self._module.prepare(proto, **self._options), proto.graph)

    def close(self) -> None:
        """The interface has nothing to release."""


def _read_model(path: Path) -> onnx.ModelProto:
    from onnx_wgsl.external import resolve_external_data

    model = onnx.load_from_string(path.read_bytes())
    for tensor in filter(uses_external_data, iter_stored_tensors(model.graph)):
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(*resolve_external_data(tensor, path)), tensor.name)
        )
    return model


def _infer_output_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """Most backends run ONNX's checker, which requires a type on each output."""
    if all(output.HasField("type") for output in model.graph.output):
        return model
    return onnx.shape_inference.infer_shapes(model)


class BackendSession:
    cpu_nodes: Sequence[PlacedNode] = ()  # the interface does not report node placement

    def __init__(self, prepared: Any, graph: onnx.GraphProto) -> None:
        self._prepared = prepared
        self._inputs = [value.name for value in graph.input]
        self._outputs = [value.name for value in graph.output]

    def run(self, feeds: Mapping[str, Array]) -> Sequence[Array]:
        with _convert_refusals(unittest.SkipTest):
            outputs = self._prepared.run([feeds[name] for name in self._inputs if name in feeds])
        if isinstance(outputs, Mapping):
            outputs = [outputs[name] for name in self._outputs]
        return [np.asarray(output) for output in outputs]

    def close(self) -> None:
        self._prepared = None
