"""Sequences and optionals. A case's inputs and outputs are tensors, so its graph builds and then consumes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn, Self

import numpy as np
from onnx import GraphProto, helper

from conformance.core.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding.functions import combine, concatenate
from conformance.sampling.bodies import Body, Value
from conformance.sampling.draw import Call, Draw, Scale, as_int64
from conformance.sampling.values import SMALL_RANGES

_DTYPES = (FLOAT32, FLOAT16, INT32, INT64, BOOL)


class _Container:
    """A value of the interpreter that is not a tensor."""

    def mask_overflow(self) -> Self:
        return self

    def to_array(self) -> NoReturn:
        raise TypeError("a sequence or optional cannot be an input or output of a case")


@dataclass(frozen=True)
class ApproxSequence(_Container):
    tensors: Sequence[Approx]


@dataclass(frozen=True)
class ApproxOptional(_Container):
    element: Approx | ApproxSequence | None


class _SequenceGraph:
    """A graph around one sequence. Its tensors have `shape`, except for their dimension along `axis`."""

    def __init__(self, draw: Draw) -> None:
        self.draw, self.body = draw, Body(draw, "main", {})
        self.shape = draw.shape(1, 4, grow=draw.scale == Scale.TILED, label="shape")
        self.axis = draw.axis(len(self.shape), label="axis")
        self.length = draw.integer(1, 4, label="length")
        self.template = Value("", draw.dtype, [None] * len(self.shape))

    def add_node(self, op: str, *inputs: Value, **attributes: Any) -> Value:
        provided = {name: value for name, value in attributes.items() if value is not None}
        return self.body.add_node(op, inputs, self.template, **provided)

    def draw_tensor(self, dimension: int | None = None) -> Value:
        shape = list(self.shape)
        shape[self.axis] = self.draw.integer(1, 3, label="dimension") if dimension is None else dimension
        return self.body.capture(self.draw.tensor(shape, values=SMALL_RANGES, label="element"))

    def draw_sequence(self, dimension: int | None = None) -> Value:
        return self.add_node("SequenceConstruct", *(self.draw_tensor(dimension) for _ in range(self.length)))

    def draw_position(self, *, is_optional: bool = True, allow_end: bool = False) -> list[Value]:
        if is_optional and self.draw.boolean(0.25, label="omits_position"):
            return []
        position = self.draw.integer(-self.length, self.length - (not allow_end), label="position")
        return [self.body.capture(np.array(position, self.draw.choice(INT64, INT32, label="position.dtype")))]

    def make_call(self, sequence: Value | None = None) -> Call:
        """Concatenates `sequence`, if given. The last node's result is the case's output."""
        if sequence is not None:
            self.add_node("ConcatFromSequence", sequence, axis=self.axis)
        return Call([], captures=self.body.captures, nodes=self.body.nodes)


def _register[Definition: Callable[..., Any]](
    build: Callable[[_SequenceGraph], Value | None],
) -> Callable[[Definition], Definition]:
    """`build` returns the sequence to concatenate, or None if its last node gives a tensor."""

    def generate(draw: Draw) -> Call:
        graph = _SequenceGraph(draw)
        return graph.make_call(build(graph))

    return operator(generate, types=_DTYPES)


def _get_index(sequence: ApproxSequence, position: Approx | None, *, allow_end: bool = False) -> int:
    length = len(sequence.tensors)
    last = length - (not allow_end)
    index = last if position is None else position.value.item()
    if not -length <= index <= last:
        raise ValueError(f"position {index} is out of range for {length} tensors")
    return index if index >= 0 else index + length


@_register(_SequenceGraph.draw_sequence)
def SequenceConstruct(*tensors: Approx) -> ApproxSequence:
    return ApproxSequence(tensors)


def _build_empty(graph: _SequenceGraph) -> Value:
    empty = graph.add_node("SequenceEmpty", dtype=helper.np_dtype_to_tensor_dtype(graph.draw.dtype))
    return graph.add_node("SequenceInsert", empty, graph.draw_tensor())


@_register(_build_empty)
def SequenceEmpty(*, dtype: int = 1) -> ApproxSequence:
    return ApproxSequence(())


def _build_length(graph: _SequenceGraph) -> None:
    graph.add_node("SequenceLength", graph.draw_sequence())


@_register(_build_length)
def SequenceLength(sequence: ApproxSequence) -> Approx:
    return Approx.exact(len(sequence.tensors), INT64)


def _build_at(graph: _SequenceGraph) -> None:
    graph.add_node("SequenceAt", graph.draw_sequence(), *graph.draw_position(is_optional=False))


@_register(_build_at)
def SequenceAt(sequence: ApproxSequence, position: Approx) -> Approx:
    return sequence.tensors[_get_index(sequence, position)]


def _build_insert(graph: _SequenceGraph) -> Value:
    return graph.add_node(
        "SequenceInsert", graph.draw_sequence(), graph.draw_tensor(), *graph.draw_position(allow_end=True)
    )


@_register(_build_insert)
def SequenceInsert(sequence: ApproxSequence, x: Approx, position: Approx | None = None) -> ApproxSequence:
    tensors = list(sequence.tensors)
    tensors.insert(_get_index(sequence, position, allow_end=True), x)
    return ApproxSequence(tensors)


def _build_erase(graph: _SequenceGraph) -> Value:
    graph.length += 1
    return graph.add_node("SequenceErase", graph.draw_sequence(), *graph.draw_position())


@_register(_build_erase)
def SequenceErase(sequence: ApproxSequence, position: Approx | None = None) -> ApproxSequence:
    erased = _get_index(sequence, position)
    return ApproxSequence([x for index, x in enumerate(sequence.tensors) if index != erased])


def _build_split(graph: _SequenceGraph) -> None:
    draw = graph.draw
    sizes = draw.integers(graph.length, 1, 3, label="sizes")
    split = draw.choice(None, as_int64(sizes[0]), as_int64(sizes), label="split")
    inputs = [graph.draw_tensor(sum(sizes)), *([] if split is None else [graph.body.capture(split)])]
    keepdims = draw.flag(label="keepdims") if split is None else None
    sequence = graph.add_node("SplitToSequence", *inputs, axis=graph.axis, keepdims=keepdims)
    if split is None or split.ndim == 0:
        graph.length = sum(sizes) if split is None else -(-sum(sizes) // sizes[0])
    graph.add_node("SequenceAt", sequence, *graph.draw_position(is_optional=False))


@_register(_build_split)
def SplitToSequence(
    x: Approx, split: Approx | None = None, *, axis: int = 0, keepdims: int = 1
) -> ApproxSequence:
    dimension, sizes = x.shape[axis], np.array(1) if split is None else split.value
    if (sizes.sum() != dimension or (sizes < 0).any()) if sizes.ndim else sizes < 1:
        raise ValueError(f"split {sizes.tolist()} does not divide a dimension of {dimension}")
    bounds = [0, *np.cumsum(sizes)] if sizes.ndim else [*range(0, dimension, sizes.item()), dimension]
    is_squeezed = split is None and not keepdims
    selections = (start if is_squeezed else np.arange(start, end) for start, end in pairwise(bounds))
    return ApproxSequence([x.rearrange(partial(np.take, indices=each, axis=axis)) for each in selections])


def _build_concat(graph: _SequenceGraph) -> None:
    new_axis = graph.draw.flag(label="new_axis")
    axis = graph.draw.axis(len(graph.shape) + 1, label="stack_axis") if new_axis else graph.axis
    graph.add_node(
        "ConcatFromSequence", graph.draw_sequence(2 if new_axis else None), axis=axis, new_axis=new_axis
    )


@_register(_build_concat)
def ConcatFromSequence(sequence: ApproxSequence, *, axis: int, new_axis: int = 0) -> Approx:
    return (
        combine(partial(np.stack, axis=axis), sequence.tensors)
        if new_axis
        else concatenate(sequence.tensors, axis)
    )


def _build_map(graph: _SequenceGraph) -> Value:
    draw, body = graph.draw, Body(graph.draw, "body", graph.body.captures)
    other = graph.draw_sequence(1) if draw.boolean(label="maps_two_sequences") else graph.draw_tensor(1)
    first, second = (body.add_input(draw.dtype, graph.template.shape) for _ in range(2))
    result = body.add_node("Xor" if draw.dtype == BOOL else "Sub", [first, second], first)
    return graph.add_node("SequenceMap", graph.draw_sequence(), other, body=body.make_graph([result]))


@_register(_build_map)
def SequenceMap(
    first: ApproxSequence,
    *others: ApproxSequence | Approx,
    body: GraphProto,
    run_graph: Callable[..., list[Approx]],
) -> list[ApproxSequence]:
    columns = [
        x.tensors if isinstance(x, ApproxSequence) else [x] * len(first.tensors) for x in (first, *others)
    ]
    rows = [run_graph(body, *inputs) for inputs in zip(*columns, strict=True)]
    return [ApproxSequence([row[index] for row in rows]) for index in range(len(body.output))]


def _build_optional(graph: _SequenceGraph) -> Value | None:
    holds_sequence = graph.draw.boolean(label="holds_sequence")
    optional = graph.add_node("Optional", graph.draw_sequence() if holds_sequence else graph.draw_tensor())
    element = graph.add_node("OptionalGetElement", optional)
    return element if holds_sequence else None


@_register(_build_optional)
def Optional(value: Approx | ApproxSequence | None = None, *, type: object = None) -> ApproxOptional:
    return ApproxOptional(value)


@_register(_build_optional)
def OptionalGetElement(value: ApproxOptional | Approx | ApproxSequence) -> Approx | ApproxSequence:
    element = value.element if isinstance(value, ApproxOptional) else value
    if element is None:
        raise ValueError("the optional is empty")
    return element


def _build_has_element(graph: _SequenceGraph) -> None:
    is_omitted = graph.draw.opset >= 18 and graph.draw.boolean(0.3, label="omits_input")
    graph.add_node(
        "OptionalHasElement", *([] if is_omitted else [graph.add_node("Optional", graph.draw_tensor())])
    )


@_register(_build_has_element)
def OptionalHasElement(value: ApproxOptional | Approx | ApproxSequence | None = None) -> Approx:
    return Approx.exact((value.element if isinstance(value, ApproxOptional) else value) is not None, BOOL)
