"""Builds the nodes that replace one node, with ONNX operators as methods and arithmetic on values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from conformance.core.case import Node
from conformance.core.dtypes import FLOAT16, FLOAT32, INT64, Array, DType, is_float

_BOOL = np.dtype(bool)
_OUTPUT_DTYPES = {"Shape": INT64, "Size": INT64, **dict.fromkeys(("Less", "Greater", "Equal", "Not"), _BOOL)}
EXACT_CAST_SUFFIX = "/exact"  # of a node's name
MAX_NODE_INPUTS = 4  # well below WebGPU's default limit of 8 storage buffers


class NotApplicable(Exception):
    """The rewrite does not cover this node."""


def require(condition: object) -> None:
    if not condition:
        raise NotApplicable


@dataclass(frozen=True)
class TensorInfo:
    """What holds for a tensor on every input of the model."""

    dtype: DType
    shape: tuple[int | None, ...] | None = None  # None for an unknown rank, or instead of a dynamic dimension
    constant: Array | None = field(default=None, compare=False)
    fits_int32: bool = False  # for int64: every element is proven to be in int32's range


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph. Reading a property that is not statically known raises `NotApplicable`."""

    builder: Builder
    name: str
    info: TensorInfo
    __array_ufunc__ = None  # so that `array + value` calls `__radd__`

    @property
    def dtype(self) -> DType:
        return self.info.dtype

    @property
    def rank(self) -> int:
        if self.info.shape is None:
            raise NotApplicable
        return len(self.info.shape)

    @property
    def shape(self) -> list[int]:
        return [self.get_static_dimension(axis) for axis in range(self.rank)]

    @property
    def constant(self) -> Array:
        if self.info.constant is None:
            raise NotApplicable
        return self.info.constant

    @property
    def is_empty(self) -> bool:
        return 0 in (self.info.shape or ())

    def get_static_dimension(self, axis: int) -> int:
        if self.info.shape is None or (dimension := self.info.shape[axis]) is None:
            raise NotApplicable
        return dimension

    def get_dimension(self, axis: int | Sequence[int]) -> Value:
        """The run-time size of an axis as a scalar, or of several as a vector."""
        return self.builder.Gather(self.builder.Shape(self), np.array(axis, INT64))

    def with_shape(self, shape: Sequence[int | None]) -> Value:
        """Records a shape that the builder does not infer."""
        return replace(self, info=replace(self.info, shape=tuple(shape)))

    def cast(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        result = self.builder.Cast(self, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))
        return replace(result, info=TensorInfo(dtype, self.info.shape))

    def widen(self) -> Value:
        return self.cast(FLOAT32) if self.dtype == FLOAT16 else self

    def __add__(self, other: Any) -> Value:
        return self.builder.Add(self, other)

    def __sub__(self, other: Any) -> Value:
        return self.builder.Sub(self, other)

    def __mul__(self, other: Any) -> Value:
        return self.builder.Mul(self, other)

    def __truediv__(self, other: Any) -> Value:
        return self.builder.Div(self, other)

    def __rsub__(self, other: Any) -> Value:
        return self.builder.Sub(other, self)

    def __rtruediv__(self, other: Any) -> Value:
        return self.builder.Div(other, self)

    __radd__, __rmul__ = __add__, __mul__


type Interceptor = Callable[[Builder, Node, Sequence[Value | None]], Sequence[Value | None] | None]


class Builder:
    """`builder.Add(x, 1)` appends a node of the default domain. Its names start with `prefix`.

    A Python number becomes a constant of the other operands' type, and a list an int64 constant. `intercept` may
    return the outputs of a node instead of having it appended.
    """

    def __init__(
        self, source: Node, opsets: Mapping[str, int], prefix: str, intercept: Interceptor | None = None
    ) -> None:
        self.source, self.opsets, self.opset = source, opsets, opsets[""]
        self.intercept = intercept
        self.nodes: list[Node] = []
        self.output_dtypes: list[DType | None] = []  # of `source`
        self._prefix = prefix

    def __getattr__(self, op: str) -> Callable[..., Value]:
        return partial(self.add_single_output_node, op)

    def add_single_output_node(self, op: str, /, *inputs: Any, **attributes: Any) -> Value:
        return self.add_node(op, inputs, attributes)[0]

    def repeat_source(self, *inputs: Any, **attributes: Any) -> list[Value]:
        """Appends the operator that is being replaced, with other inputs and attributes."""
        source = self.source
        return self.add_node(source.op, inputs, attributes, len(source.outputs), source.domain)

    def add_node(
        self,
        op: str,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        output_count: int = 1,
        domain: str = "",
    ) -> list[Value]:
        """Attributes that are None are omitted."""
        data = operands[1:] if op == "Where" else operands
        dtype = next((each.dtype for each in data if isinstance(each, Value)), INT64)
        inputs = [self._convert_operand(each, dtype) for each in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {name: value for name, value in attributes.items() if value is not None}
        node = Node(op, tuple(x.name if x else "" for x in inputs), ("",) * output_count, attributes, domain)
        if self.intercept and (results := self.intercept(self, node, inputs)) is not None:
            return [result for result in results if result is not None]
        if (op, domain) != (self.source.op, self.source.domain):
            self._check_schema(node)
        name = f"{self._prefix}/{op}_{len(self.nodes)}"
        node = replace(node, name=name, outputs=tuple(f"{name}_output_{i}" for i in range(output_count)))
        self.nodes.append(node)
        first = inputs[op == "Where"] if inputs else None
        info = TensorInfo(_OUTPUT_DTYPES.get(op, first.dtype if first else dtype))
        return [Value(self, output, info) for output in node.outputs]

    def _check_schema(self, node: Node) -> None:
        """The model's opset must have the operator in this form."""
        require(not node.domain and onnx.defs.has(node.op, self.opset))
        schema = onnx.defs.get_schema(node.op, self.opset)
        require(schema.min_input <= len(node.inputs) <= schema.max_input)
        require(node.attributes.keys() <= schema.attributes.keys())

    def _convert_operand(self, operand: Any, dtype: DType) -> Value | None:
        if operand is None or isinstance(operand, Value):
            return operand
        if isinstance(operand, list | tuple):
            return self.add_constant(np.array(operand, INT64))
        return self.add_constant(np.asarray(operand, None if isinstance(operand, np.ndarray) else dtype))

    def add_constant(self, array: Array) -> Value:
        return replace(self.Constant(value=array), info=TensorInfo(array.dtype, array.shape, array))

    def apply_with_axes(self, op: str, x: Value, axes: Sequence[int], **attributes: Any) -> Value:
        """A reduction, Squeeze or Unsqueeze. The opset decides whether `axes` is an attribute or an input."""
        if not axes:
            return x
        if "axes" in onnx.defs.get_schema(op, self.opset).attributes:
            return self.add_single_output_node(op, x, axes=list(axes), **attributes)
        return self.add_single_output_node(op, x, list(axes), **attributes)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.apply_with_axes("Unsqueeze", x, axes)

    def squeeze(self, x: Value, *axes: int) -> Value:
        return self.apply_with_axes("Squeeze", x, axes)

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        if list(permutation) == sorted(permutation):
            return x
        shape = [x.info.shape[axis] if x.info.shape else None for axis in permutation]
        return self.Transpose(x, perm=list(permutation)).with_shape(shape)

    def reshape(self, x: Value, *parts: Value | Sequence[int]) -> Value:
        """The shape is the concatenation of `parts`, in which 0 is a size and does not copy a dimension."""
        shape = self.Concat(*parts, axis=0)
        if self.opset >= 14:
            return self.Reshape(x, shape, allowzero=1)
        # Without `allowzero`: an empty tensor is padded to a shape without zeros, then sliced.
        nonzero_shape = self.maximum(shape, 1)
        pads = self.Concat([0], self.ReduceProd(nonzero_shape) - self.Size(x), axis=0)
        return self.Slice(
            self.Reshape(self.Pad(self.Reshape(x, [-1]), pads), nonzero_shape), shape * 0, shape
        )

    def concatenate(self, inputs: Sequence[Value], axis: int) -> Value:
        """A tree of Concat nodes, each within the limit on storage buffers."""
        while len(inputs) > 1:
            groups = [inputs[i : i + MAX_NODE_INPUTS] for i in range(0, len(inputs), MAX_NODE_INPUTS)]
            inputs = [self.Concat(*group, axis=axis) if len(group) > 1 else group[0] for group in groups]
        return inputs[0]

    def maximum(self, x: Value, y: Any) -> Value:
        """Unlike Max, it accepts integers in every opset, and JSEP has its kernels."""
        return self.Where(self.Less(x, y), y, x)

    def minimum(self, x: Value, y: Any) -> Value:
        return self.Where(self.Greater(x, y), y, x)

    def cast_exactly(self, x: Value, dtype: DType) -> Value:
        """For float32 values that `dtype` represents. A later cast back to float32 can then read `x` instead."""
        result = x.cast(dtype)
        self.nodes[-1] = replace(self.nodes[-1], name=self.nodes[-1].name + EXACT_CAST_SUFFIX)
        return result

    def add_barrier(self, x: Value) -> Value:
        """An identity that no fusion spans. A Reshape needs no dispatch, but layout optimisation can absorb it."""
        result = self.Neg(self.Neg(x)) if is_float(x.dtype) else self.Reshape(x, self.Shape(x))
        return replace(result, info=TensorInfo(x.dtype, x.info.shape))

    def bind_outputs(self, results: Sequence[Value | None]) -> list[Node]:
        """Gives `results` the source's output names. Returns the nodes that these outputs depend on."""
        produced, renames = {name for node in self.nodes for name in node.outputs}, {}
        for index, output in enumerate(self.source.outputs):
            if output:
                if index >= len(results) or (result := results[index]) is None:
                    raise NotApplicable
                is_free = result.name in produced and result.name not in renames
                renames[result.name if is_free else self.Identity(result).name] = output
        needed, nodes = set(renames), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                inputs = tuple(renames.get(name, name) for name in node.inputs)
                outputs = tuple(renames.get(name, name) for name in node.outputs)
                nodes.append(replace(node, inputs=inputs, outputs=outputs))
        return nodes[::-1]
