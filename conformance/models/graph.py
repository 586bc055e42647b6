"""A model with its functions inlined and all of its constants as weights.

Each tensor has a key that is unique in the model and independent of its name, so a case that is built from the
nodes holds none of the model's names.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
from onnx import helper

from conformance.core.case import Node
from conformance.core.dtypes import DType
from conformance.core.errors import UserError
from conformance.models.tensors import Tensor


class UncheckableModel(UserError):
    """A problem of one model file, which does not stop the check of other files."""


@dataclass(frozen=True, eq=False)
class ModelNode:
    index: int  # in file order
    name: str  # qualified with the names of the enclosing nodes
    runtime_name: str  # as the file has it
    node: Node
    bodies: Mapping[str, Graph]
    reads: tuple[str, ...]  # its inputs, and the outer tensors that its bodies read

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(filter(None, self.node.outputs))

    def iter_nested_nodes(self) -> Iterator[ModelNode]:
        for body in self.bodies.values():
            for inner in body.nodes:
                yield inner
                yield from inner.iter_nested_nodes()


@dataclass(frozen=True)
class Graph:
    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Sequence[ModelNode]  # in execution order

    @cached_property
    def released_keys(self) -> dict[int, list[str]]:
        """By node index, the graph's intermediate tensors that no later node reads."""
        last_uses = {key: node.index for node in self.nodes for key in (*node.reads, *node.writes)}
        released = defaultdict(list)
        for key in {key for node in self.nodes for key in node.writes}.difference(self.outputs):
            released[last_uses[key]].append(key)
        return dict(released)


@dataclass(frozen=True)
class Declaration:
    """The name and declared type of a model input or output."""

    name: str
    dtype: DType | None  # None unless it is a tensor
    dimensions: list[int | str] | None  # "" for an unnamed dynamic dimension; None for an unknown rank

    @classmethod
    def from_proto(cls, value: onnx.ValueInfoProto) -> Declaration:
        tensor_type = value.type.tensor_type
        is_tensor = tensor_type.elem_type in helper.get_all_tensor_dtypes()
        dimensions: list[int | str] = [
            each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param
            for each in tensor_type.shape.dim
        ]
        dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type) if is_tensor else None
        return cls(value.name, dtype, dimensions if tensor_type.HasField("shape") else None)


@dataclass(frozen=True, eq=False)
class Model:
    path: Path
    graph: Graph
    opsets: Mapping[str, int]
    nodes: Mapping[int, ModelNode]  # by index, at any depth
    weights: Mapping[str, Tensor]
    inputs: Mapping[str, Declaration]  # by key; includes those that have a weight as their default
    output_keys: Mapping[str, str]  # by name, in order
    tensor_names: Mapping[str, str]  # by key, for the tensors that nodes write
    main_graph_keys: frozenset[str]  # those of `tensor_names` that can be made graph outputs

    @cached_property
    def input_keys(self) -> dict[str, str]:
        return {declaration.name: key for key, declaration in self.inputs.items()}

    @cached_property
    def producers(self) -> dict[str, ModelNode]:
        return {key: node for node in self.nodes.values() for key in node.writes}

    @cached_property
    def consumers(self) -> dict[str, list[ModelNode]]:
        consumers = defaultdict(list)
        for node in self.nodes.values():
            for key in (*node.reads, *(key for body in node.bodies.values() for key in body.outputs)):
                consumers[key].append(node)
        return dict(consumers)

    def find_dependents(self, keys: Iterable[str]) -> set[str]:
        """`keys`, and the keys of all tensors that depend on them."""
        reached = set(pending := list(keys))
        while pending:
            for node in self.consumers.get(pending.pop(), ()):
                body_inputs = (key for body in node.bodies.values() for key in body.inputs)
                new_keys = {*node.writes, *body_inputs} - reached
                reached |= new_keys
                pending += new_keys
        return reached

    def find_dependent_outputs(self, node_indices: Iterable[int]) -> list[str]:
        """The names of the model outputs that depend on these nodes."""
        reached = self.find_dependents(key for index in node_indices for key in self.nodes[index].writes)
        return [name for name, key in self.output_keys.items() if key in reached]
