"""Error bounds for sums and sums of products.

The default bounds hold for each element in the worst case. For a long float16 sum they are as large as the
result, so the whole-tensor test uses statistical bounds, in which independent errors add in quadrature.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from conformance.core.dtypes import FLOAT32, Array, DType
from conformance.rounding.formats import EPSILON, MIN_NORMAL

type Combine = Callable[[Array, Array], Array]  # a bilinear function: a matrix product or a convolution

# The longest running sum whose roundings in the element type may all have the same direction.
_MAX_BIASED_STEPS = 256
# The noise of a float16 running sum grows with the root of its length. Beyond this it nears 4%, which is a fault.
_MAX_NOISY_STEPS = 8192

_random_weight: ContextVar[float | None] = ContextVar("random_weight", default=None)


@contextmanager
def use_statistical_bounds(random_weight: float) -> Iterator[None]:
    """Bounds sums by their systematic error, plus `random_weight` times about 5σ of their random error."""
    token = _random_weight.set(random_weight)
    try:
        yield
    finally:
        _random_weight.reset(token)


def compute_summation_error(
    total: Array,
    magnitude: Array,
    term_count: int,
    dtype: DType,
    get_norm: Callable[[], Array] | None = None,
    term_ulps: int = 0,
) -> Array:
    """Returns the error bound of a sum in any order, whose terms are each rounded to `term_ulps`.

    `magnitude` is the L1 norm of the terms, and `get_norm` returns their L2 norm. A tree sum may round in
    `dtype`. A running sum's error grows with the root of `term_count` or, for terms of one sign, linearly. Only
    a short running sum may be kept in float16.
    """
    steps, epsilon, size = max(term_count - 1, 0), EPSILON[dtype], np.abs(total)
    depth = min(steps, 1 + math.log2(max(term_count, 1)))
    accumulator_epsilon = min(epsilon, EPSILON[FLOAT32])
    running_ulps = accumulator_epsilon * math.sqrt(steps) / 4
    relative_bias = max(accumulator_epsilon * steps, epsilon * min(steps, _MAX_BIASED_STEPS)) / 8
    flushed = np.minimum(magnitude, MIN_NORMAL[dtype] * (depth + 1))
    worst_case = (epsilon * (depth + term_ulps) + running_ulps) * magnitude + relative_bias * size + flushed
    if (random_weight := _random_weight.get()) is None or epsilon == accumulator_epsilon:
        return worst_case

    # Rounding toward zero loses under half an ULP per step of the partial sum, which averages total / 2.
    coherent_bias = (
        relative_bias * size * np.divide(size, magnitude, np.zeros(size.shape), where=magnitude > 0)
    )
    bias = epsilon * steps / 4 * size if steps <= _MAX_BIASED_STEPS else coherent_bias
    systematic = np.maximum(epsilon * depth / 2 * size, bias) + epsilon * (1 + term_ulps) * size
    # A step's error has σ = 0.21·ε·|partial sum|, and the partial sums' RMS is about hypot(norm, total) / 2.
    norm = magnitude if get_norm is None else get_norm()
    random = epsilon * (math.sqrt(min(steps, _MAX_NOISY_STEPS)) + 2) * np.hypot(norm, total) / 2
    if steps <= _MAX_BIASED_STEPS:
        random = random + epsilon * steps / 4 * norm  # directed rounding that is uncorrelated with the total
    random = random + 2 * np.minimum(norm, MIN_NORMAL[dtype] * math.sqrt(term_count))  # flushed terms
    return np.minimum(worst_case, systematic + running_ulps * magnitude + flushed + random_weight * random)


def compute_inherited_error(
    value: Array, error: Array, factor: Array, magnitude: Array, combine: Combine
) -> Array:
    """Returns the bound on how `error` in `value` changes `combine(value, factor)`, with |factor| <= `magnitude`."""
    worst_case = combine(error, magnitude)
    if (random_weight := _random_weight.get()) is None:
        return worst_case
    # A common offset or a common relative error is systematic. The remainder is independent.
    offset, gain = (np.abs(combine(signed, factor)) for signed in (error, np.copysign(error, value)))
    random = 2 * np.sqrt(combine(np.square(error), np.square(magnitude))) if random_weight else 0
    return np.minimum(worst_case, np.maximum(offset, gain) + random_weight * random)
