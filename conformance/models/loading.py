"""Builds a `Model` from an ONNX file."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from conformance.core.case import Node
from conformance.core.errors import UserError
from conformance.models.graph import Declaration, Graph, Model, ModelNode
from conformance.models.model_file import ModelFile
from conformance.models.tensors import FileRange, Origin, Tensor, store_tensor

MAX_NODE_COUNT = 1_000_000
_MAX_DEPTH = 50


@dataclass(frozen=True)
class _Scope:
    keys: MutableMapping[str, str]  # by tensor name
    name_prefix: str = ""
    function_attributes: Mapping[str, AttributeProto] | None = None  # of the enclosing function call
    depth: int = 0


def load_model(path: Path, temporary_directory: Path, original: Model | None = None) -> Model:
    """Raises `UserError` if the file is not a valid model. An edited copy keeps the node names of its `original`."""
    nodes = original.nodes.values() if original else ()
    node_names = (
        {original.tensor_names[key]: node.name for node in nodes for key in node.writes} if original else {}
    )
    return _ModelBuilder(ModelFile(path, temporary_directory), temporary_directory, node_names).build_model()


class _ModelBuilder:
    def __init__(self, file: ModelFile, temporary_directory: Path, node_names: Mapping[str, str]) -> None:
        """`node_names` are by the qualified name of a node's output."""
        self._file, self._temporary_directory, self._node_names = file, temporary_directory, node_names
        self._functions = {(each.domain, each.name, each.overload): each for each in file.proto.functions}
        self._new_keys, self._new_indices = (f"t{number}" for number in itertools.count()), itertools.count()
        self._weights: dict[str, Tensor] = {}
        self._nodes: dict[int, ModelNode] = {}
        self._tensor_names: dict[str, str] = {}
        self._main_graph_keys: set[str] = set()

    def build_model(self) -> Model:
        proto = self._file.proto
        imports = [each for owner in (*proto.functions, proto) for each in owner.opset_import]
        opsets = {"": 1} | {"" if each.domain == "ai.onnx" else each.domain: each.version for each in imports}
        graph = self._build_graph(proto.graph, _Scope({}), self._file.raw_data)
        return Model(
            self._file.path,
            graph,
            opsets,
            self._nodes,
            self._weights,
            inputs=dict(zip(graph.inputs, map(Declaration.from_proto, proto.graph.input))),
            output_keys={value.name: key for value, key in zip(proto.graph.output, graph.outputs)},
            tensor_names=self._tensor_names,
            main_graph_keys=frozenset(self._main_graph_keys),
        )

    def _make_error(self, problem: str) -> UserError:
        return UserError(f"{self._file.path} is not a valid model: {problem}")

    def _build_graph(self, proto: onnx.GraphProto, outer: _Scope, raw_data: Mapping[str, FileRange]) -> Graph:
        keys = {value.name: next(self._new_keys) for value in proto.input}
        for tensor in proto.initializer:
            key = keys.setdefault(tensor.name, next(self._new_keys))
            self._weights[key] = self._file.open_weight(tensor, raw_data.get(tensor.name))
        for sparse in proto.sparse_initializer:
            self._weights[keys.setdefault(sparse.values.name, next(self._new_keys))] = self._densify(sparse)
        scope = replace(outer, keys=ChainMap(keys, outer.keys))
        nodes = self._convert_nodes(proto.node, scope)
        inputs = [self._get_key(value.name, scope) for value in proto.input]
        outputs = [self._get_key(value.name, scope) for value in proto.output]
        try:
            return Graph(inputs, outputs, _sort_depth_first(nodes))
        except CycleError as error:
            raise self._make_error(f"the node {error.args[1][0].name!r} depends on itself") from None

    def _get_key(self, name: str, scope: _Scope) -> str:
        try:
            return name and scope.keys[name]
        except KeyError:
            raise self._make_error(f"nothing produces the tensor {name!r}") from None

    def _convert_nodes(self, protos: Sequence[onnx.NodeProto], scope: _Scope) -> list[ModelNode]:
        if scope.depth > _MAX_DEPTH:
            raise self._make_error(f"graphs and functions are nested more than {_MAX_DEPTH} deep")
        bound_keys = scope.keys if isinstance(scope.keys, dict) else {}  # a function call binds its outputs
        for name in (name for proto in protos for name in proto.output if name):
            scope.keys[name] = key = bound_keys.get(name) or next(self._new_keys)
            self._tensor_names.setdefault(key, scope.name_prefix + name)
            if not scope.depth:
                self._main_graph_keys.add(key)
        return [
            node for index, proto in enumerate(protos) for node in self._convert_node(proto, index, scope)
        ]

    def _convert_node(self, proto: onnx.NodeProto, position: int, scope: _Scope) -> list[ModelNode]:
        if (index := next(self._new_indices)) > MAX_NODE_COUNT:
            raise UserError(f"{self._file.path} has more than {MAX_NODE_COUNT:,} nodes, which is the limit")
        name = scope.name_prefix + (proto.name or f"{proto.op_type}#{position}")
        name = self._node_names.get(scope.name_prefix + "".join(proto.output[:1]), name)
        inputs = tuple(self._get_key(each, scope) for each in proto.input)
        outputs = tuple(self._get_key(each, scope) for each in proto.output)
        attributes = dict(_resolve_attributes(proto.attribute, scope.function_attributes or {}))
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            attributes = {each.name: each for each in function.attribute_proto} | attributes
            return self._inline_function(function, name, inputs, outputs, attributes, scope.depth + 1)
        is_constant = proto.op_type == "Constant" and proto.domain in ("", "ai.onnx")
        if is_constant and len(attributes) == len(outputs) == 1:
            self._weights[outputs[0]] = self._open_constant(*attributes.values())
            return []
        bodies = {}
        anonymous = onnx.NodeProto(op_type=proto.op_type, domain=proto.domain, input=inputs, output=outputs)
        for key, attribute in attributes.items():
            if attribute.type == AttributeProto.GRAPH:
                inner_scope = replace(scope, name_prefix=f"{name}/{key}/", depth=scope.depth + 1)
                bodies[key] = self._build_graph(attribute.g, inner_scope, {})
                attribute = helper.make_attribute(key, self._serialize_body(bodies[key], attribute.g))
            elif attribute.type == AttributeProto.TENSOR:
                value = self._open_constant(attribute).read()
                attribute = helper.make_attribute(key, numpy_helper.from_array(value))
            anonymous.attribute.append(attribute)
            anonymous.attribute[-1].name = key
        try:
            return [self._add_node(index, name, proto.name, Node.from_proto(anonymous), bodies)]
        except ValueError as error:
            raise self._make_error(f"an attribute of {name!r} cannot be read: {error}") from None

    def _inline_function(
        self,
        function: onnx.FunctionProto,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Mapping[str, AttributeProto],
        depth: int,
    ) -> list[ModelNode]:
        keys = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs))
        keys |= {formal: key for formal, key in zip(function.output, outputs) if formal not in keys}
        nodes = self._convert_nodes(function.node, _Scope(keys, f"{name}/", attributes, depth))
        for formal, key in zip(function.output, outputs):
            if key and formal in function.input:
                identity = Node("Identity", (keys[formal],), (key,))
                nodes.append(self._add_node(next(self._new_indices), name, "", identity, {}))
        return nodes

    def _add_node(
        self, index: int, name: str, runtime_name: str, node: Node, bodies: Mapping[str, Graph]
    ) -> ModelNode:
        reads = list(filter(None, node.inputs))
        for body in bodies.values():
            local_keys = {*body.inputs, *(key for inner in body.nodes for key in inner.writes)}
            used_keys = [*(key for inner in body.nodes for key in inner.reads), *body.outputs]
            reads += [key for key in used_keys if key not in local_keys]
        self._nodes[index] = ModelNode(index, name, runtime_name, node, bodies, tuple(dict.fromkeys(reads)))
        return self._nodes[index]

    def _serialize_body(self, body: Graph, original: onnx.GraphProto) -> onnx.GraphProto:
        proto = onnx.GraphProto(name="body", node=[inner.node.to_proto() for inner in body.nodes])
        for key, value in zip(body.inputs, original.input):
            proto.input.add(name=key, type=value.type if value.HasField("type") else None)
        written_keys = {key for inner in body.nodes for key in inner.writes}
        for key, value in zip(body.outputs, original.output):
            if key not in written_keys:  # a body must not return an outer tensor directly
                proto.node.add(op_type="Identity", input=[key], output=[key := next(self._new_keys)])
            proto.output.add(name=key, type=value.type if value.HasField("type") else None)
        return proto

    def _open_constant(self, attribute: AttributeProto) -> Tensor:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self._file.open_weight(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self._densify(value)
        type_name = AttributeProto.AttributeType.Name(attribute.type).removesuffix("S")
        dtype = {"INT": "int64", "FLOAT": "float32"}.get(type_name, "object")
        return store_tensor(np.array(value, dtype), Origin.WEIGHT, self._temporary_directory)

    def _densify(self, sparse: onnx.SparseTensorProto) -> Tensor:
        values, indices = (self._file.open_weight(part).read() for part in (sparse.values, sparse.indices))
        try:
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            dense[tuple(indices.T) if indices.ndim > 1 else np.unravel_index(indices, dense.shape)] = values
        except (ValueError, IndexError, MemoryError) as error:
            raise self._make_error(
                f"the sparse weight {sparse.values.name!r} is malformed: {error}"
            ) from None
        return store_tensor(dense, Origin.WEIGHT, self._temporary_directory)


def _resolve_attributes(
    attributes: Iterable[AttributeProto], function_attributes: Mapping[str, AttributeProto]
) -> Iterator[tuple[str, AttributeProto]]:
    for attribute in attributes:
        if not attribute.ref_attr_name:
            yield attribute.name, attribute
        elif attribute.ref_attr_name in function_attributes:
            yield attribute.name, function_attributes[attribute.ref_attr_name]


def _sort_depth_first(nodes: Sequence[ModelNode]) -> list[ModelNode]:
    """A topological order in which a short branch directly precedes its consumer, so neighbours are connected."""
    producers = {key: node for node in nodes for key in node.writes}
    parents = {node: [producers[key] for key in node.reads if key in producers] for node in nodes}
    depths: dict[ModelNode, int] = {}
    for node in TopologicalSorter(parents).static_order():
        depths[node] = 1 + max(map(depths.__getitem__, parents[node]), default=0)
    consumed = {parent for each in parents.values() for parent in each}
    stack = [node for node in reversed(nodes) if node not in consumed]
    ordered: dict[ModelNode, None] = {}
    while stack:
        if missing := [parent for parent in parents[stack[-1]] if parent not in ordered]:
            stack += sorted(missing, key=depths.__getitem__)
        else:
            ordered[stack.pop()] = None
    return list(ordered)
