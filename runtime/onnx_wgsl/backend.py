"""The executor behind the standard `onnx.backend` interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from onnx_wgsl.device import Device
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.session import Session


class PreparedModel(BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a mapping, a sequence in the order of the graph's inputs, or one array."""
        names = self.session.input_names
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(inputs) != len(names):
                raise InvalidInput(f"got {len(inputs)} inputs; the model takes {names}")
            inputs = dict(zip(names, inputs))
        return namedtupledict("Outputs", self.session.output_names)(*self.session.run(inputs))


class WgslBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str | Device = "CPU", **kwargs: Any) -> PreparedModel:
        """`device` may be a `Device`. ONNX's device names all mean the best adapter."""
        return PreparedModel(Session(model, device=device if isinstance(device, Device) else None))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except Unsupported:
            return False
        return True

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        untyped = [
            [onnx.ValueInfoProto(name=name) for name in names if name] for names in (node.input, node.output)
        ]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], "node", untyped[0], untyped[1]), opset_imports=[opset]
        )
        return cls.prepare(model, device).run(inputs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """ONNX's test runner knows CPU and CUDA. Inputs and outputs are in host memory, so it is CPU."""
        return device.partition(":")[0].upper() != "CUDA"


is_compatible = WgslBackend.is_compatible
prepare = WgslBackend.prepare
run_model = WgslBackend.run_model
run_node = WgslBackend.run_node
supports_device = WgslBackend.supports_device
