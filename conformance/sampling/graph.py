"""Builds the graph of a generated case, node by node."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx

from conformance.core.case import Case, Node
from conformance.core.dtypes import Array
from conformance.sampling.draw import Draw, as_int64

# A tensor's name; None for an omitted input; or a constant: an array, a float scalar, or int64 values.
type Operand = str | Array | float | Sequence[int] | None


@cache
def _get_input_indices(op: str, domain: str, opset: int) -> dict[str, int]:
    """Returns the index of each input of the schema, by its name in lower case."""
    if not onnx.defs.has(op, opset, domain):
        return {}
    inputs = onnx.defs.get_schema(op, opset, domain).inputs
    return {parameter.name.lower(): index for index, parameter in enumerate(inputs)}


class GraphBuilder:
    def __init__(self, draw: Draw, opsets: Mapping[str, int]) -> None:
        self.draw, self.opsets = draw, dict(opsets)
        self.dtype = draw.dtype  # of float scalar operands
        self.nodes: list[Node] = []
        self.inputs: dict[str, Array] = {}
        self.constants: set[str] = set()

    @property
    def opset(self) -> int:
        """The version of the standard domain."""
        return self.opsets[""]

    def add_input(self, tensor: Array) -> str:
        name = f"input_{len(self.inputs)}"
        self.inputs[name] = tensor
        return name

    def add_constant(self, tensor: Array) -> str:
        name = f"weight_{len(self.inputs)}"
        self.inputs[name] = tensor
        self.constants.add(name)
        return name

    def add_node(self, op: str, *inputs: Operand, **parameters: Any) -> str:
        """Returns the name of the node's only output. See `add_multi_output_node`."""
        return self.add_multi_output_node(op, 1, *inputs, **parameters)[0]

    def add_multi_output_node(
        self, op: str, outputs: int | Sequence[bool], *inputs: Operand, domain: str = "", **parameters: Any
    ) -> tuple[str, ...]:
        """Each of `parameters` becomes an input if the opset has one of that name, else an attribute.

        `outputs` is their count, or says of each whether it is present.
        """
        indices = _get_input_indices(op, domain, self.opsets.setdefault(domain, 1))
        operands, attributes = dict(enumerate(inputs)), {}
        for name, value in parameters.items():
            if value is not None and name in indices:
                operands[indices[name]] = value
            elif value is not None:
                attributes[name] = value
        count = max((index + 1 for index, operand in operands.items() if operand is not None), default=0)
        names = tuple(self._resolve_operand(operands.get(index)) for index in range(count))
        prefix = f"{op.lower()}_{len(self.nodes)}"
        presence = [True] * outputs if isinstance(outputs, int) else outputs
        results = tuple(
            f"{prefix}_{index}" if is_present else "" for index, is_present in enumerate(presence)
        )
        self.nodes.append(Node(op, names, results, attributes, domain))
        return results

    def _resolve_operand(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        if isinstance(operand, np.ndarray):
            return self.add_constant(operand)
        return self.add_constant(
            np.array(operand, self.dtype) if isinstance(operand, float) else as_int64(operand)
        )

    def list_unread_outputs(self) -> list[str]:
        read = {name for node in self.nodes for name in node.inputs}
        return [name for node in self.nodes for name in node.outputs if name and name not in read]

    def build_case(self, name: str, outputs: Sequence[str], **settings: Any) -> Case:
        return Case(
            name,
            tuple(self.nodes),
            dict(self.inputs),
            tuple(outputs),
            self.opsets,
            constants=frozenset(self.constants),
            tensor_specs=self.draw.get_tensor_specs(self.inputs),
            **settings,
        )
