"""Constants, shapes, and operators that do not change element values."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.core.dtypes import FLOAT32, GENERATED_DTYPES, INT64, Array
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.sampling.draw import Call, Draw, Scale, as_int64
from conformance.sampling.values import FULL_RANGES


def to_integers(parameter: Approx | Sequence[int]) -> list[int]:
    """Reads a parameter that is an attribute in some opsets and an input in others."""
    return parameter.value.reshape(-1).tolist() if isinstance(parameter, Approx) else list(parameter)


def draw_constant(draw: Draw) -> Call:
    # The values are a part of the model, so a large one would only make a large reproducer.
    shape = [
        min(dimension, 70)
        for dimension in draw.shape(0, 8 if draw.scale == Scale.SMALL else 2, label="shape")
    ]
    if draw.opset < 12 or not draw.boolean(0.4, label="is_value_typed"):
        dtype = draw.dtype if draw.opset >= 9 or draw.dtype.kind == "f" else FLOAT32
        return Call([], {"value": draw.tensor(shape, dtype, FULL_RANGES, label="value")})
    name, dtype = draw.choice(("value_float", FLOAT32), ("value_int", INT64), label="value_attribute")
    if draw.boolean(label="is_list"):
        return Call(
            [],
            {
                f"{name}s": draw.tensor(
                    [draw.integer(1, 9, label="list_length")], dtype, FULL_RANGES, label="list_value"
                ).tolist()
            },
        )
    return Call([], {name: draw.tensor([], dtype, FULL_RANGES, label="scalar_value").item()})


@operator(draw_constant)
def Constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Approx:
    candidates = [np.array(x, FLOAT32) for x in (value_float, value_floats) if x is not None]
    candidates += [np.array(x, INT64) for x in (value_int, value_ints) if x is not None]
    (tensor,) = candidates if value is None else [*candidates, value]
    return Approx.from_array(tensor)


def draw_constant_of_shape(draw: Draw) -> Call:
    return Call(
        [as_int64(draw.shape(label="shape"))],
        {
            "value": None
            if draw.boolean(0.15, label="omits_value")
            else draw.tensor([1], values=FULL_RANGES, label="value")
        },
    )


@operator(draw_constant_of_shape, types=GENERATED_DTYPES)
def ConstantOfShape(shape: Approx, *, value: Array | None = None) -> Approx:
    return (
        Approx.from_array(np.zeros(1, FLOAT32) if value is None else value)
        .reshape()
        .broadcast_to(to_integers(shape))
    )


def draw_single_input(draw: Draw) -> Call:
    return Call([draw.tensor(draw.shape(label="shape"), values=FULL_RANGES, label="input")])


@operator(draw_single_input)
def Identity(x: Approx) -> Approx:
    return x


def draw_shape(draw: Draw) -> Call:
    x = draw.tensor(draw.shape(label="shape"), values=FULL_RANGES, label="input")
    names = ("start", "end") if draw.opset >= 15 else ()
    return Call(
        [x],
        {
            name: draw.optional(draw.integer(-x.ndim - 2, x.ndim + 2, label=f"{name}"), label=f"has_{name}")
            for name in names
        },
    )


@operator(draw_shape)
def Shape(x: Approx, *, start: int = 0, end: int | None = None) -> Approx:
    return Approx.exact(x.shape[start:end], INT64)


@operator(draw_single_input)
def Size(x: Approx) -> Approx:
    return Approx.exact(x.size, INT64)


def _regroup_factors(draw: Draw, factors: Sequence[int]) -> list[int]:
    """Draws a shape whose size is the product of `factors`."""
    dimensions = [1] * draw.rank(int(math.prod(factors) != 1), label="dimensions")
    for factor in factors if dimensions else ():
        dimensions[draw.integer(0, len(dimensions) - 1, label="factor_axis")] *= factor
    return dimensions


def draw_reshape(draw: Draw) -> Call:
    factors = draw.shape(label="factors")
    input_shape, output_shape = (
        _regroup_factors(draw, factors) if draw.boolean(label="regroups_input") else factors,
        _regroup_factors(draw, factors),
    )
    allowzero = draw.flag(label="allowzero") if draw.opset >= 14 else None
    if 0 in output_shape and not allowzero:  # a 0 can only be copied or inferred
        output_shape = [dimension and draw.integer(1, 3, label="output_shape") for dimension in input_shape]
        if output_shape.count(0) == 1 and draw.boolean(label="infers_empty_dimension"):
            output_shape = [dimension or -1 for dimension in output_shape][::-1]
    elif output_shape and 0 not in output_shape and draw.boolean(0.4, label="infers_dimension"):
        output_shape[draw.axis(len(output_shape), label="inferred_axis")] = -1
    if not allowzero and 0 not in input_shape and draw.boolean(label="copies_dimensions"):
        output_shape = [
            0 if input_shape[axis : axis + 1] == [dimension] else dimension
            for axis, dimension in enumerate(output_shape)
        ]
    return Call(
        [draw.tensor(input_shape, values=FULL_RANGES, label="input"), as_int64(output_shape)],
        {"allowzero": allowzero},
    )


@operator(draw_reshape)
def Reshape(x: Approx, shape: Approx, *, allowzero: int = 0) -> Approx:
    dimensions = to_integers(shape)
    if min(dimensions, default=0) < -1:
        raise ValueError(f"shape {dimensions} has a dimension below -1")
    return x.reshape(
        *(
            x.shape[i] if dimension == 0 and not allowzero else dimension
            for i, dimension in enumerate(dimensions)
        )
    )


def draw_flatten(draw: Draw) -> Call:
    x = draw.tensor(draw.shape(label="shape"), values=FULL_RANGES, label="input")
    axis = draw.integer(-x.ndim if draw.opset >= 11 else 0, x.ndim, label="axis")
    return Call([x], {"axis": draw.optional(axis, 0.8, label="has_axis") if x.ndim else axis})


@operator(draw_flatten)
def Flatten(x: Approx, *, axis: int = 1) -> Approx:
    if abs(axis) > x.ndim:
        raise ValueError(f"axis {axis} is out of range")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _make_axes_call(draw: Draw, shape: Sequence[int], axes: Sequence[int] | None) -> Call:
    x = draw.tensor(shape, values=FULL_RANGES, label="input")
    return (
        Call([x], {"axes": axes}) if draw.opset < 13 else Call([x, None if axes is None else as_int64(axes)])
    )


def _draw_unit_axes(draw: Draw) -> tuple[list[int], list[int], list[int]]:
    """Returns a shape, the same shape with dimensions of 1 inserted, and the axes of those dimensions."""
    shape = draw.shape(0, 7, label="shape")
    rank = len(shape) + draw.integer(1, min(8 - len(shape), 3), label="rank")
    axes, expanded_shape = draw.permutation(rank, label="unit_axes")[: rank - len(shape)], list(shape)
    for axis in sorted(axes):
        expanded_shape.insert(axis, 1)
    return (
        shape,
        expanded_shape,
        [axis - rank * (draw.opset >= 11 and draw.boolean(0.3, label="is_axis_negative")) for axis in axes],
    )


def draw_squeeze(draw: Draw) -> Call:
    _, expanded_shape, axes = _draw_unit_axes(draw)
    return _make_axes_call(draw, expanded_shape, draw.optional(axes, 0.75, label="has_axes"))


@operator(draw_squeeze)
def Squeeze(x: Approx, axes: Approx | Sequence[int] | None = None) -> Approx:
    return x.rearrange(lambda array: array.squeeze(None if axes is None else tuple(to_integers(axes))))


def draw_unsqueeze(draw: Draw) -> Call:
    shape, _, axes = _draw_unit_axes(draw)
    return _make_axes_call(draw, shape, axes)


@operator(draw_unsqueeze)
def Unsqueeze(x: Approx, axes: Approx | Sequence[int]) -> Approx:
    return x.rearrange(lambda array: np.expand_dims(array, to_integers(axes)))


def draw_transpose(draw: Draw) -> Call:
    x = draw.tensor(draw.shape(label="shape"), values=FULL_RANGES, label="input")
    order = draw.permutation(x.ndim, label="order")
    if x.ndim > 2 and draw.boolean(
        0.3, label="moves_one_axis"
    ):  # one axis moves, as between channels first and last
        order = list(range(x.ndim))
        source, destination = draw.choice((1, x.ndim), (-1, 1), (-1, x.ndim - 2), label="moved_axis")
        order.insert(destination, order.pop(source))
    return Call([x], {"perm": draw.optional(order, 0.85, label="has_perm") if x.ndim else None})


@operator(draw_transpose)
def Transpose(x: Approx, *, perm: Sequence[int] | None = None) -> Approx:
    return x.rearrange(lambda array: array.transpose(perm))


def draw_expand(draw: Draw) -> Call:
    shape = draw.shape(label="shape")
    input_shape = [
        1 if draw.boolean(0.5, label="is_broadcast") else dimension
        for dimension in shape[
            draw.integer(0, len(shape), label="dropped_rank")
            if draw.boolean(0.4, label="drops_axes")
            else 0 :
        ]
    ]
    return Call(
        [
            draw.tensor(input_shape, values=FULL_RANGES, label="input"),
            as_int64(draw.broadcastable_shape(shape, label="target_shape")),
        ]
    )


@operator(draw_expand)
def Expand(x: Approx, shape: Approx) -> Approx:
    return x.broadcast_to(np.broadcast_shapes(x.shape, to_integers(shape)))
