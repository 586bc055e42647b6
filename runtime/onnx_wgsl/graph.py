"""The graph interpreter. It compiles nodes to steps, rejecting what is not implemented, and runs them."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from onnx_wgsl import functions, registry
from onnx_wgsl.dtypes import INT32, INT64, Array, get_dtype
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.model_file import MIN_LARGE_WEIGHT_BYTES, ModelFile
from onnx_wgsl.node_fusion import fuse_nodes, list_nodes
from onnx_wgsl.tensor import Tensor

OLDEST_OPSET = 7
_TYPE_ATTRIBUTES = frozenset({"to", "dtype", "output_dtype", "output_datatype"})


@dataclass(frozen=True)
class Context:
    opsets: Mapping[str, int]
    file: ModelFile | None = None

    def load_tensor(self, *parts: onnx.TensorProto, is_main_initializer: bool = False) -> Tensor:
        """Several `parts` are joined into one flat tensor.

        A large tensor moves to the GPU at once, unless it may hold indices, which the host validates.
        """
        arrays = [self._read_array(part, is_main_initializer) for part in parts]
        array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=None)
        tensor = Tensor.from_host(array)
        if array.nbytes >= MIN_LARGE_WEIGHT_BYTES and array.dtype not in (INT32, INT64):
            tensor.storage.move_to_device()
        return tensor

    def _read_array(self, proto: onnx.TensorProto, is_main_initializer: bool) -> Array:
        if proto.data_location == proto.EXTERNAL and self.file is None:
            raise InvalidInput(f"{proto.name!r} is external data, so the model must be given by its path")
        try:
            if self.file is None:
                return numpy_helper.to_array(proto)
            return self.file.read_tensor(proto, is_main_initializer=is_main_initializer)
        except (ValueError, onnx.checker.ValidationError) as error:  # onnx confines it to the directory
            raise InvalidInput(f"cannot read {proto.name!r}: {error}") from None


@dataclass
class Step:
    node: onnx.NodeProto
    function: Callable[..., Any]
    inputs: list[str]
    outputs: list[str]
    keywords: dict[str, Any]
    subgraphs: dict[str, Graph]
    last_uses: list[str] = field(default_factory=list)

    @property
    def reads(self) -> list[str]:
        return [
            *filter(None, self.inputs),
            *(name for body in self.subgraphs.values() for name in body.captures),
        ]

    def run(self, values: MutableMapping[str, Any]) -> None:
        keywords = self.keywords
        if self.subgraphs:
            keywords = keywords | {name: Subgraph(body, values) for name, body in self.subgraphs.items()}
        results = self.function(*[values[name] if name else None for name in self.inputs], **keywords)
        results = results if isinstance(results, tuple | list) else (results,)
        if len(results) < len(self.outputs):
            raise InvalidInput(
                f"the node has {len(self.outputs)} outputs, and the operator gives {len(results)}"
            )
        values.update(zip(self.outputs, results))


class Graph:
    def __init__(
        self, proto: onnx.GraphProto, context: Context, *, is_main: bool = False, optimize: bool = False
    ) -> None:
        if proto.sparse_initializer:
            raise Unsupported("sparse initializers are not implemented")
        self.proto = proto
        self.inputs = [value.name for value in proto.input]
        self.outputs = [value.name for value in proto.output]
        for value in (*proto.input, *proto.output):
            _check_type(value)
        nodes, weights = fuse_nodes(proto) if optimize else list_nodes(proto)
        self.steps = [_create_step(node, context) for node in nodes]
        self.weights = {
            name: context.load_tensor(*parts, is_main_initializer=is_main) for name, parts in weights.items()
        }
        local_names = {*self.inputs, *self.weights, *(name for step in self.steps for name in step.outputs)}
        needed = set(self.outputs)
        for step in reversed(self.steps):
            step.last_uses = [
                name for name in local_names.intersection([*step.reads, *step.outputs]) if name not in needed
            ]
            needed.update(step.reads)
        self.captures = sorted(needed - local_names)  # names from enclosing graphs

    def run(self, inputs: Mapping[str, Any], outer: Mapping[str, Any] | None = None) -> list[Any]:
        values: MutableMapping[str, Any] = {**self.weights, **inputs}
        if outer is not None:
            values = ChainMap(values, {name: outer[name] for name in self.captures})
        for step in self.steps:
            try:
                step.run(values)
            except (Unsupported, InvalidInput) as error:
                raise type(error)(f"{_describe_node(step.node)}: {error}") from None
            for name in step.last_uses:
                del values[name]
        return [values[name] for name in self.outputs]


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, bound to the values of the enclosing scope."""

    graph: Graph
    outer: Mapping[str, Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.graph.run(dict(zip(self.graph.inputs, inputs)), self.outer)


def _describe_node(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name!r}" if node.name else node.op_type


def get_element_type(declared: onnx.TypeProto) -> int:
    """Returns the `TensorProto.DataType` of a tensor, or of those in a sequence or optional; 0 if undeclared."""
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared.tensor_type.elem_type


def _check_type(value: onnx.ValueInfoProto) -> None:
    kind = value.type.WhichOneof("value")
    if kind not in (None, "tensor_type", "sequence_type", "optional_type"):
        raise Unsupported(f"{value.name!r} is not a tensor but a {kind.removesuffix('_type')}")
    if element_type := get_element_type(value.type):
        get_dtype(element_type)


def _create_step(node: onnx.NodeProto, context: Context) -> Step:
    domain = "" if node.domain == "ai.onnx" else node.domain
    opset = context.opsets.get(domain, 1)
    inputs, outputs = list(node.input), list(node.output)
    for names in (inputs, outputs):
        while names and not names[-1]:
            names.pop()
    implementation = registry.find_implementation(domain, node.op_type, opset)
    if implementation is None:
        if functions.has_body(domain, node.op_type, opset):
            return Step(node, _create_function_runner(node, domain, context), inputs, outputs, {}, {})
        raise Unsupported(f"operator {domain}{'.' * bool(domain)}{node.op_type}-{opset} is not implemented")
    if implementation.max_outputs is not None and len(outputs) > implementation.max_outputs:
        raise Unsupported(f"{_describe_node(node)}: output {len(outputs) - 1} is not implemented")
    accepted = implementation.keywords
    extras = {"opset": opset, "outputs": len(outputs), "call_counter": itertools.count()}
    keywords = {name: value for name, value in extras.items() if name in accepted}
    subgraphs = {}
    for attribute in node.attribute:
        if attribute.name not in accepted and not implementation.takes_any_keyword:
            reason = f"attribute {attribute.name} is not implemented"
            if not domain and opset < OLDEST_OPSET:
                reason += f" (opsets from {OLDEST_OPSET} are)"
            raise Unsupported(f"{_describe_node(node)}: {reason}")
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i:
            get_dtype(attribute.i)
        if attribute.type == AttributeProto.GRAPH:
            subgraphs[attribute.name] = Graph(attribute.g, context)
        else:
            keywords[attribute.name] = _convert_attribute(attribute, context)
    return Step(node, implementation.function, inputs, outputs, keywords, subgraphs)


def _convert_attribute(attribute: AttributeProto, context: Context) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return context.load_tensor(attribute.t)
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode()
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode() for item in attribute.strings]
    return helper.get_attribute_value(attribute)


def _create_function_runner(node: onnx.NodeProto, domain: str, context: Context) -> Callable[..., list[Any]]:
    """Runs the node through its schema's function, which may depend on the types and shapes of the inputs."""
    graphs: dict[tuple[Any, ...], Graph] = {}

    def run(*inputs: Tensor | None) -> list[Any]:
        signature = tuple(None if x is None else (x.dtype, tuple(map(int, x.shape))) for x in inputs)
        if signature not in graphs:
            body, opsets = functions.expand_function(node, domain, context.opsets, signature)
            graphs[signature] = Graph(body, Context(opsets))
        graph = graphs[signature]
        provided: Sequence[Tensor | None] = [*inputs, *[None] * len(graph.inputs)]
        results = iter(graph.run(dict(zip(graph.inputs, provided))))
        return [next(results) if name else None for name in node.output]

    return run
