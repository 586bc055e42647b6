"""Arithmetic in float64 that carries an error bound for each element.

An operator's definition, written with `Approx`, yields both the specification's result and its tolerance.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conformance.core.dtypes import FLOAT64, Array, DType, is_float
from conformance.rounding.formats import (
    EPSILON,
    MAX_FINITE,
    MIN_NORMAL,
    compute_gap,
    get_finite_magnitude,
    is_all_finite,
)
from conformance.rounding.summation import Combine, compute_inherited_error, compute_summation_error

type Operand = Approx | Array | float
type Axes = int | tuple[int, ...] | None

# An element near the overflow threshold stays defined while its relative error bound is at most this.
_MAX_ERROR_NEAR_OVERFLOW = 1 / 16


class Approx:
    """`value` is float64 for float types, else of the element type. `error` has the same shape.

    An element whose error is NaN or infinite is undefined: any result is accepted. An infinite value with a
    finite error is exact. It derives from an infinite input, such as an attention mask, and not from overflow.
    """

    __slots__ = ("dtype", "error", "value")
    __array_ufunc__ = None  # makes `array * approx` call `__rmul__`

    def __init__(self, value: Any, error: Any, dtype: DType) -> None:
        self.value: Array = np.asarray(value, FLOAT64 if dtype in EPSILON else dtype)
        self.error: Array = np.asarray(error, FLOAT64)
        self.dtype = dtype
        if self.error.shape != self.value.shape:
            self.error = np.zeros(self.value.shape) + self.error

    @staticmethod
    def from_array(array: Array, *, may_flush: bool = True) -> Approx:
        """Returns an input. NaN is undefined and, with `may_flush`, a subnormal may be read as zero."""
        result = Approx(array, np.zeros(array.shape), array.dtype)
        if is_float(array.dtype) and array.size:
            magnitude, min_normal = np.abs(result.value), MIN_NORMAL[array.dtype]
            if not may_flush or array.itemsize == 1:  # kernels decode 8-bit floats to normal float32 values
                min_normal = 0
            if not magnitude.min() >= min_normal:
                result.error = np.where(magnitude >= min_normal, 0, magnitude)
        return result

    @staticmethod
    def exact(value: Any, dtype: DType) -> Approx:
        return Approx(value, np.zeros(np.shape(value)), dtype)

    def make_constant(self, other: Operand) -> Approx:
        """Returns `other` in this type, with the error of converting it."""
        if isinstance(other, Approx):
            return other
        if not is_float(self.dtype):
            return Approx.exact(other, self.dtype)
        if isinstance(other, int | float):
            scalar_error = abs(float(self.dtype.type(other)) - other)
            return Approx(other, scalar_error if math.isfinite(scalar_error) else 0.0, self.dtype)
        value = np.asarray(other, FLOAT64)
        error = np.abs(value.astype(self.dtype) - value)
        return Approx(value, np.where(np.isfinite(error), error, 0), self.dtype)

    def __repr__(self) -> str:
        return f"Approx({self.value!r} ± {self.error!r}, {self.dtype})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def size(self) -> int:
        return self.value.size

    @property
    def epsilon(self) -> float:
        """The largest ratio of one ULP to a normal value. 0 for integers."""
        return EPSILON.get(self.dtype, 0.0)

    def to_array(self) -> Array:
        """Returns the values in the element type."""
        with np.errstate(over="ignore"):
            return self.value.astype(self.dtype)

    def add_rounding_error(self, ulps: Array | float = 1.0, absolute: Array | float = 0.0) -> Approx:
        """Adds the error of a step that is accurate to `ulps` plus `absolute`, and may flush a subnormal."""
        if (epsilon := EPSILON.get(self.dtype)) is None:
            return self
        magnitude, min_normal = np.abs(self.value), MIN_NORMAL[self.dtype]
        error = magnitude + self.error
        error *= ulps * epsilon
        error += self.error
        if not isinstance(absolute, float) or absolute:
            error += absolute
        margin = magnitude - error  # NaN for an infinite value
        if not np.minimum.reduce(margin, None, initial=math.inf) >= min_normal:
            error += min_normal * (margin < min_normal)
            if not is_all_finite(magnitude):
                error = np.where(magnitude == math.inf, 0 * self.error, error)
        return Approx(self.value, error, self.dtype)

    def mask_undefined(self, mask: Array | np.bool_) -> Approx:
        return Approx(self.value, np.where(mask, np.nan, self.error), self.dtype)

    def with_dtype(self, dtype: DType) -> Approx:
        """Returns the same numbers, with later steps at the precision of `dtype`."""
        return Approx(self.value, self.error, dtype)

    def may_overflow(self) -> Array:
        """Returns where a correct kernel may exceed the finite range, and where the value is NaN."""
        magnitude, max_finite = np.abs(self.value), MAX_FINITE[self.dtype]
        is_finite = magnitude + self.error <= max_finite
        if is_finite.all():
            return ~is_finite
        # Rounding once cannot take a value out of the range, so the lowest finite float is an ordinary value.
        is_rounded_once = (magnitude <= max_finite) & (self.error <= self.epsilon * magnitude)
        return ~(is_finite | is_rounded_once | (magnitude == math.inf))

    def mask_overflow(self) -> Approx:
        """Marks the elements that may overflow as undefined."""
        if not is_float(self.dtype) or not self.value.size:
            return self
        # Reductions allocate nothing, and decide most tensors. A NaN in `value` reaches both.
        if max(self.value.max(), -self.value.min()) + self.error.max() <= MAX_FINITE[self.dtype]:
            return self
        return self.mask_undefined(may_overflow) if (may_overflow := self.may_overflow()).any() else self

    def mask_certain_overflow(self) -> Approx:
        """Like `mask_overflow`, but keeps the bound of an element that is either accurate or infinite."""
        magnitude = np.abs(self.value)
        may_be_finite = magnitude - self.error <= MAX_FINITE[self.dtype]
        is_accurate = self.error <= _MAX_ERROR_NEAR_OVERFLOW * magnitude
        return self.mask_undefined(self.may_overflow() & ~(may_be_finite & is_accurate))

    def rearrange(self, rearrange: Callable[[Array], Array]) -> Approx:
        """Applies a function that only moves, repeats or drops elements, or pads with zeros."""
        return Approx(rearrange(self.value), rearrange(self.error), self.dtype)

    def __getitem__(self, key: Any) -> Approx:
        return Approx(self.value[key], self.error[key], self.dtype)

    def reshape(self, *shape: int) -> Approx:
        return Approx(self.value.reshape(shape), self.error.reshape(shape), self.dtype)

    def transpose(self, *order: int) -> Approx:
        return self.rearrange(lambda x: x.transpose(order or None))

    def broadcast_to(self, shape: Sequence[int]) -> Approx:
        return self.rearrange(lambda x: np.broadcast_to(x, tuple(shape)))

    def map_monotonic(
        self, function: Callable[[Array], Array], domain_min: float = -math.inf, domain_max: float = math.inf
    ) -> Approx:
        """Applies an exact `function` that is monotonic near each value, on [domain_min, domain_max]."""
        value, error = function(self.value), self.error
        if error.any():
            lower, upper = self.value - error, self.value + error
            if domain_min > -math.inf or domain_max < math.inf:
                lower, upper = (np.clip(bound, domain_min, domain_max) for bound in (lower, upper))
            error = (
                np.maximum(compute_gap(function(lower), value), compute_gap(function(upper), value))
                + 0 * error
            )
        if (is_infinite := np.isinf(value)).any():  # a pole or an overflow, unless the argument is infinite
            error = np.where(is_infinite & np.isfinite(self.value), np.nan, error)
        return Approx(value, error, self.dtype)

    def __neg__(self) -> Approx:
        return Approx(np.negative(self.value), self.error, self.dtype)

    def __abs__(self) -> Approx:
        return Approx(np.abs(self.value), self.error, self.dtype)

    def __add__(self, other: Operand) -> Approx:
        other = self.make_constant(other)
        return Approx(self.value + other.value, self.error + other.error, self.dtype).add_rounding_error()

    def __sub__(self, other: Operand) -> Approx:
        other = self.make_constant(other)
        return Approx(self.value - other.value, self.error + other.error, self.dtype).add_rounding_error()

    def __rsub__(self, other: Operand) -> Approx:
        return self.make_constant(other) - self

    def __mul__(self, other: Operand) -> Approx:
        other = self.make_constant(other)
        left, right = np.abs(self.value), np.abs(other.value)
        value, error = self.value * other.value, self.error * (right + other.error) + other.error * left
        if not is_all_finite(error):  # an infinite product is exact if both signs are certain
            error = np.where(np.isinf(value) & (left > self.error) & (right > other.error), 0, error)
        return Approx(value, error, self.dtype).add_rounding_error()

    def __truediv__(self, other: Operand) -> Approx:
        """Floats only. WGSL allows 2.5 ULP."""
        other = self.make_constant(other)
        value, min_divisor = self.value / other.value, np.maximum(np.abs(other.value) - other.error, 0)
        error = (self.error + get_finite_magnitude(value) * other.error) / min_divisor
        return Approx(value, error, self.dtype).add_rounding_error(2.5)

    def __rtruediv__(self, other: Operand) -> Approx:
        return self.make_constant(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __matmul__(self, other: Approx) -> Approx:
        return self.sum_products(other, np.matmul, self.shape[-1])

    def sum_products(self, other: Approx, combine: Combine, term_count: int) -> Approx:
        """Returns sums of at most `term_count` products each, which `combine` computes.

        A sum with an infinite factor is undefined, since a kernel may multiply that factor by zero padding.
        """
        value, has_left_error, has_right_error = (
            combine(self.value, other.value),
            self.error.any(),
            other.error.any(),
        )
        if not (is_float(self.dtype) or has_left_error or has_right_error):
            return Approx.exact(value, self.dtype)
        left, right = np.abs(self.value, dtype=FLOAT64), np.abs(other.value, dtype=FLOAT64)
        error: Any = 0.0
        if has_left_error:
            max_right = right + other.error if has_right_error else right
            error = compute_inherited_error(self.value, self.error, other.value, max_right, combine)
        if has_right_error:
            error = error + compute_inherited_error(
                other.value, other.error, self.value, left, lambda b, a: combine(a, b)
            )
        if is_float(self.dtype):
            error = error + compute_summation_error(
                value,
                combine(left, right),
                term_count,
                self.dtype,
                lambda: np.sqrt(combine(left * left, right * right)),
                term_ulps=1,
            )
            if not is_all_finite(error):  # as NaN, which later steps do not take for an exact infinity
                error = np.where(np.isfinite(error), error, np.nan)
        return Approx(value, error, self.dtype)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Approx:
        def add_up(x: Array) -> Array:
            return np.asarray(np.add.reduce(x, axis, x.dtype, keepdims=keepdims))

        value, error = add_up(self.value), add_up(self.error)
        if is_float(self.dtype):
            rounding = compute_summation_error(
                value,
                add_up(np.abs(self.value)),
                self.size // max(value.size, 1),
                self.dtype,
                lambda: np.sqrt(add_up(np.square(self.value))),
            )
            error = error + (rounding if is_all_finite(rounding) else np.where(np.isinf(value), 0, rounding))
        return Approx(value, error, self.dtype)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Approx:
        total = self.sum(axis, keepdims)
        return total / (self.size // max(total.size, 1))

    def max(self, axis: Axes = None, keepdims: bool = False) -> Approx:
        """The reduced axes must not be empty."""
        if not self.error.any():
            return Approx.exact(np.maximum.reduce(self.value, axis, keepdims=keepdims), self.dtype)
        maximum = self.value.max(axis, keepdims=True)
        error = np.maximum.reduce(
            np.maximum(self.error - compute_gap(maximum, self.value), 0), axis, keepdims=keepdims
        )
        return Approx(maximum.reshape(np.shape(error)), error, self.dtype)
