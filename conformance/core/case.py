"""The test case: a small ONNX graph and its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from conformance.core.dtypes import Array, DType, get_dtype_name
from conformance.core.tensor_specs import TensorSpec

DEFAULT_OPSET = 21

# How the model declares its input shapes. A mapping gives each input's dimensions, as sizes or symbols.
type ShapeDeclaration = Literal["none", "rankOnly", "static"] | Mapping[str, Sequence[int | str] | None]


def trim_omitted[Item](arguments: Sequence[Item]) -> Sequence[Item]:
    """Removes the omitted inputs or outputs, which are empty names or False, from the end of `arguments`."""
    return trim_omitted(arguments[:-1]) if arguments and not arguments[-1] else arguments


@cache
def get_operator_label(op: str, domain: str = "") -> str:
    """Returns the name used in reports and by `--op`. It includes `domain` only if ONNX also defines `op`."""
    return f"{domain}.{op}" if domain and onnx.defs.has(op) else op


@dataclass(frozen=True)
class Node:
    """An attribute is an int, float, str, a list of one of those, an array or a `GraphProto`."""

    op: str
    inputs: tuple[str, ...]  # "" omits an optional input or output
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    name: str = ""

    @property
    def label(self) -> str:
        return get_operator_label(self.op, self.domain)

    @classmethod
    def from_proto(cls, proto: onnx.NodeProto) -> Node:
        attributes = {attribute.name: _decode_attribute(attribute) for attribute in proto.attribute}
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        return cls(proto.op_type, tuple(proto.input), tuple(proto.output), attributes, domain, proto.name)

    def to_proto(self) -> onnx.NodeProto:
        proto = onnx.NodeProto(op_type=self.op, input=self.inputs, output=self.outputs, domain=self.domain)
        if self.name:
            proto.name = self.name
        for name, value in self.attributes.items():
            self._add_attribute(proto, name, value)
        return proto

    def _add_attribute(self, proto: onnx.NodeProto, name: str, value: Any) -> None:
        if type(value) is int:
            proto.attribute.add(name=name, type=AttributeProto.INT, i=value)
        elif isinstance(value, np.ndarray):
            proto.attribute.append(helper.make_attribute(name, numpy_helper.from_array(value)))
        elif isinstance(value, list | tuple) and not value:
            proto.attribute.add(name=name, type=self._get_list_attribute_type(name))
        elif isinstance(value, list | tuple) and all(type(item) is int for item in value):
            proto.attribute.add(name=name, type=AttributeProto.INTS, ints=value)
        else:
            proto.attribute.append(helper.make_attribute(name, value))

    def _get_list_attribute_type(self, name: str) -> Any:
        if onnx.defs.has(self.op, self.domain):
            declared: Any = onnx.defs.get_schema(self.op, self.domain).attributes.get(name)
            if declared is not None:
                return int(declared.type)
        return AttributeProto.INTS


def _decode_attribute(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        return numpy_helper.to_array(value)
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode() for item in value]
    return value.decode() if attribute.type == AttributeProto.STRING else value


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    nodes: tuple[Node, ...]
    inputs: Mapping[str, Array]
    outputs: tuple[str, ...]
    opsets: Mapping[str, int]  # by domain; "" is always there
    expected: Mapping[str, Array] = field(default_factory=dict)  # the expected outputs of a case file
    constants: frozenset[str] = frozenset()  # inputs that are stored in the model, as weights are
    tensor_specs: Mapping[str, TensorSpec] = field(default_factory=dict)  # inputs generated from a seed
    declared: ShapeDeclaration = "static"
    optimize: bool = False  # whether the target may rewrite the graph
    repeats: int = 1  # runs in one session, each of which must pass
    history: tuple[Case, ...] = ()  # run first, in the same context, and not compared
    origin: str = ""  # "file:line", or the position in a generated stream
    # The type and shape that the model declares for an output. The shape may be wrong, as in exported models.
    declared_outputs: Mapping[str, tuple[DType, Sequence[int | str]]] = field(default_factory=dict)
    real_data: bool = False  # whether the inputs hold a user's own weights or data

    @classmethod
    def single(
        cls,
        op: str,
        inputs: Sequence[Array | None],
        attributes: Mapping[str, Any] | None = None,
        *,
        opset: int = DEFAULT_OPSET,
        domain: str = "",
        outputs: int | Sequence[bool] = 1,
        name: str = "",
        **fields: Any,
    ) -> Case:
        """Returns a case of one node, with inputs `input_0`... and outputs `output_0`... `opset` is `domain`'s."""
        is_present = [True] * outputs if isinstance(outputs, int) else outputs
        input_names = tuple("" if x is None else f"input_{i}" for i, x in enumerate(inputs))
        output_names = tuple(f"output_{i}" if used else "" for i, used in enumerate(is_present))
        node = Node(op, input_names, output_names, attributes or {}, domain)
        tensors = {key: x for key, x in zip(input_names, inputs) if x is not None}
        opsets = {"": DEFAULT_OPSET, domain: opset}
        return cls(name or op, (node,), tensors, tuple(filter(None, output_names)), opsets, **fields)

    @cached_property
    def operator(self) -> str:
        """The operator's label; for a graph, those of its nodes joined by "+"."""
        return "+".join(dict.fromkeys(node.label for node in self.nodes))

    @property
    def element_type(self) -> str:
        """The type under which reports list the case: that of its first non-boolean input."""
        names = [get_dtype_name(x.dtype) for x in self.inputs.values()]
        return next((name for name in names if name != "bool"), "bool" if names else "none")

    @property
    def size(self) -> int:
        return sum(x.size for x in self.inputs.values())

    @property
    def feeds(self) -> dict[str, Array]:
        return {name: x for name, x in self.inputs.items() if name not in self.constants}

    @cached_property
    def serialized(self) -> bytes:
        return self.to_model().SerializeToString()

    def to_model(self) -> onnx.ModelProto:
        """Returns the ONNX model. Outputs outside `declared_outputs` have no type, so the runtime infers it."""
        model = onnx.ModelProto(ir_version=_get_ir_version(self.opsets[""]))
        for domain, version in self.opsets.items():
            model.opset_import.add(domain=domain, version=version)
        graph = model.graph
        graph.name = "case"
        graph.node.extend(node.to_proto() for node in self.nodes)
        for name, tensor in self.inputs.items():
            if name in self.constants:
                graph.initializer.append(numpy_helper.from_array(tensor, name))
            else:
                _declare_tensor(graph.input.add(name=name), tensor.dtype, self._get_declared_shape(name))
        for name in self.outputs:
            output = graph.output.add(name=name)
            if name in self.declared_outputs:
                _declare_tensor(output, *self.declared_outputs[name])
        return model

    def _get_declared_shape(self, name: str) -> Sequence[int | str] | None:
        if self.declared == "static":
            return self.inputs[name].shape
        if self.declared == "rankOnly":
            return [f"{name}_dim_{axis}" for axis in range(self.inputs[name].ndim)]
        return None if isinstance(self.declared, str) else self.declared.get(name)


def _declare_tensor(value: onnx.ValueInfoProto, dtype: DType, shape: Sequence[int | str] | None) -> None:
    declaration = value.type.tensor_type
    declaration.elem_type = helper.np_dtype_to_tensor_dtype(dtype)
    if shape is None:
        return
    declaration.shape.SetInParent()
    add_dimension = declaration.shape.dim.add
    for size in shape:
        add_dimension(dim_param=size) if isinstance(size, str) else add_dimension(dim_value=size)


@cache
def _get_ir_version(opset: int) -> int:
    """Returns the lowest IR version for `opset`, as old runtimes reject newer ones. Initializers need 4."""
    return max(4, helper.find_min_ir_version_for([helper.make_opsetid("", opset)], ignore_unknown=True))
