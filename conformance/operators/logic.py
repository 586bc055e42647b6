"""Comparisons, selection, and operations on booleans and bits."""

from collections.abc import Callable
from functools import partial

import numpy as np

from conformance.core.dtypes import BOOL, Array, is_float
from conformance.operators.arithmetic import make_integer_result
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding import functions as f
from conformance.sampling.draw import Call, Draw
from conformance.sampling.elements import draw_operand, make_binary_generator, make_unary_generator
from conformance.sampling.values import FULL_RANGES, make_bounded_ranges


def _draw_comparison(draw: Draw) -> Call:
    """In some cases B is A with half of the elements changed by one ULP or in one bit."""
    if draw.dtype == BOOL or not draw.boolean(0.3, label="has_near_operands"):
        return make_binary_generator(FULL_RANGES)(draw)
    a, random = (
        draw.tensor(draw.shape(label="A.shape"), values=FULL_RANGES, label="A"),
        draw.random_generator(label="perturbation"),
    )
    if is_float(draw.dtype):
        perturbed = np.where(
            a == 0, a, np.nextafter(a, random.choice(np.array([-np.inf, np.inf], a.dtype), a.shape))
        )
    else:
        perturbed = a ^ (
            np.ones_like(a) << random.choice([0, 4 * a.itemsize, 8 * a.itemsize - 1], a.shape).astype(a.dtype)
        )
    return Call([a, np.where(random.random(a.shape) < 0.5, perturbed, a)])


_PREDICATES: dict[str, Callable[[Array, Array], Array]] = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
for _name, _predicate in _PREDICATES.items():
    operator(_draw_comparison, _name)(partial(f.compare, _predicate))


def _apply_bitwise(function: Callable[..., Array], *operands: Approx) -> Approx:
    return make_integer_result(function(*(x.value for x in operands)), *operands)


for _prefix in ("", "Bitwise"):
    operator(make_unary_generator(FULL_RANGES), f"{_prefix}Not")(partial(_apply_bitwise, np.invert))
    for _name, _function in {"And": np.bitwise_and, "Or": np.bitwise_or, "Xor": np.bitwise_xor}.items():
        operator(make_binary_generator(FULL_RANGES), _prefix + _name)(partial(_apply_bitwise, _function))


def _draw_where(draw: Draw) -> Call:
    shape = draw.shape(label="shape")
    return Call(
        [
            draw.tensor(draw.broadcastable_shape(shape, label="condition.shape"), BOOL, label="condition"),
            draw_operand(draw, shape, FULL_RANGES),
            draw_operand(draw, shape, FULL_RANGES),
        ]
    )


operator(_draw_where, "Where")(f.where)


def _draw_shift(draw: Draw) -> Call:
    """Shift counts outside the type's bit width are defined from opset 28."""
    shape, bits = draw.shape(label="shape"), 8 * draw.dtype.itemsize
    counts = make_bounded_ranges(0, bits - 1)
    if draw.opset >= 28:
        counts = draw.choice(counts, make_bounded_ranges(-2, bits + 2), FULL_RANGES, label="Y.value_ranges")
    inputs = [
        draw_operand(draw, shape, FULL_RANGES),
        draw.tensor(draw.broadcastable_shape(shape, label="Y.shape"), values=counts, label="Y"),
    ]
    return Call(inputs, {"direction": draw.choice("LEFT", "RIGHT", label="direction")})


@operator(_draw_shift)
def BitShift(x: Approx, y: Approx, *, direction: str, opset: int) -> Approx:
    shifted = _apply_bitwise({"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction], x, y)
    return shifted.mask_undefined((y.value >= 8 * x.dtype.itemsize) & (opset < 28))
