"""Small graphs for the attributes of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from conformance.core.case import Node
from conformance.core.dtypes import FLOATS, INT32, INT64, Array, DType
from conformance.sampling.draw import Draw
from conformance.sampling.values import SMALL_RANGES


@dataclass(frozen=True)
class Value:
    name: str
    dtype: DType
    shape: Sequence[int | None]  # None for a dimension that changes between iterations

    def make_value_info(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(
            self.name, helper.np_dtype_to_tensor_dtype(self.dtype), self.shape
        )


@dataclass
class Body:
    """Builds a subgraph, with `name` as the prefix of its values. `captures` are inputs of the main graph."""

    draw: Draw
    name: str
    captures: dict[str, Array]
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    initializers: list[onnx.TensorProto] = field(default_factory=list)

    def add_input(self, dtype: DType, shape: Sequence[int | None]) -> Value:
        self.inputs.append(Value(f"{self.name}_input_{len(self.inputs)}", dtype, shape))
        return self.inputs[-1]

    def add_node(self, op: str, inputs: Sequence[Value], template: Value, **attributes: Any) -> Value:
        """The result has the type and shape of `template`."""
        result = Value(f"{self.name}_value_{len(self.nodes)}", template.dtype, template.shape)
        self.nodes.append(Node(op, tuple(x.name for x in inputs), (result.name,), attributes))
        return result

    def capture(self, tensor: Array) -> Value:
        name = f"outer_{len(self.captures)}"
        self.captures[name] = tensor
        return Value(name, tensor.dtype, tensor.shape)

    def add_operand(self, tensor: Array) -> Value:
        """Captures `tensor` or, sometimes if it is small, stores it as an initializer of the subgraph."""
        if tensor.size > 100 or not self.draw.boolean(0.3, label="body.is_initializer"):
            return self.capture(tensor)
        self.initializers.append(
            numpy_helper.from_array(tensor, f"{self.name}_weight_{len(self.initializers)}")
        )
        return Value(self.initializers[-1].name, tensor.dtype, tensor.shape)

    def draw_step(self, x: Value, others: Sequence[Value] = (), *, allow_nesting: bool = True) -> Value:
        """Adds a node whose result has the type and shape of `x`. Its operand is new, or one of `others`."""
        draw = self.draw
        if allow_nesting and draw.boolean(0.1, label="body.has_nested_if"):
            branches = {}
            for branch in ("then", "else"):
                inner = Body(draw, f"{self.name}_{len(self.nodes)}_{branch}", self.captures)
                branches[f"{branch}_branch"] = inner.make_graph(
                    [inner.draw_step(x, others, allow_nesting=False)]
                )
            return self.add_node(
                "If", [self.capture(np.array(draw.boolean(label="body.condition")))], x, **branches
            )
        shape = [dimension or 0 for dimension in x.shape]
        is_arithmetic = x.dtype in (*FLOATS, INT32, INT64) and draw.boolean(0.85, label="body.is_arithmetic")
        if others and draw.boolean(0.7, label="body.reuses_value"):
            other = draw.choice(*others, label="body.reused_value")
        else:
            other = self.add_operand(
                draw.tensor(
                    draw.broadcastable_shape(shape, label="body.operand.shape") if is_arithmetic else shape,
                    x.dtype,
                    SMALL_RANGES,
                    label="body.operand",
                )
            )
        if not is_arithmetic:
            return self.add_node("Identity", [other], x)
        # No Mul by a loop-carried value, since repeated squaring overflows.
        return self.add_node(
            draw.choice("Add", "Sub", *["Mul"] * (other not in others), label="body.operator"), [x, other], x
        )

    def make_graph(self, outputs: Sequence[Value]) -> onnx.GraphProto:
        return helper.make_graph(
            [node.to_proto() for node in self.nodes],
            self.name,
            [value.make_value_info() for value in self.inputs],
            [value.make_value_info() for value in outputs],
            self.initializers,
        )
