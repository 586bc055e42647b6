"""Error bounds for dynamic 8-bit quantisation of a recurrent state.

Let a kernel's state be h + e, with e within the state's error bound. For each element there are two cases:

- No value within the bound has another level. Then only the scale differs, and each copy of the state has its own.
- Some value has. Both quantisations are within half a step of their input, so they differ by e, plus a residual
  of at most one step. Each copy carries its own e, and takes the whole residual with a sign.

The residuals reach a gate through a weighted sum. With orthogonal signs, the mean square of the copies' deviations
equals the sum of the squared terms, so the residuals cannot cancel in every copy. `run_recurrence` allows 2.5
times the deviation, which is the worst case for up to 6 residuals, and 6σ for more.
"""

import numpy as np

from conformance.core.dtypes import Array
from conformance.rounding.approx import Approx
from conformance.rounding.functions import maximum, minimum
from conformance.rounding.recurrence import pair_signs

PAIR_COUNT = 8
_HADAMARD = (-1.0) ** np.bitwise_count(np.arange(PAIR_COUNT)[:, None] & np.arange(PAIR_COUNT))
_MAX_LEVEL = 255


def _compute_grid(x: Approx, axes: tuple[int, ...]) -> tuple[Approx, Approx]:
    """Returns the lower end of the range of `x` and zero over `axes`, and the step of 256 levels that span it."""
    low, high = minimum(-(-x).max(axes, keepdims=True), 0), maximum(x.max(axes, keepdims=True), 0)
    return low, maximum((high - low) / _MAX_LEVEL, 1e-30)


def quantize_dynamically(x: Approx, axes: tuple[int, ...]) -> tuple[Approx, Approx]:
    """Returns the levels of `x` minus the zero point, and the scale."""
    low, scale = _compute_grid(x, axes)
    zero_point = (-low / scale).map_monotonic(np.rint)
    levels = (x / scale).map_monotonic(np.rint)
    return minimum(maximum(levels, -zero_point), _MAX_LEVEL - zero_point), scale


def requantize_state(copies: Approx, error_bound: Array, random: np.random.Generator) -> Approx:
    """Quantises and dequantises `copies`, [copies, directions, batch, hidden], with one scale per direction."""
    levels, scale = quantize_dynamically(Approx(copies.value[0], error_bound, copies.dtype), (1, 2))
    rescaled = Approx.exact(levels.value, copies.dtype) * _compute_grid(copies, (2, 3))[1]
    residuals = _draw_orthogonal_signs(random, copies.shape[-1])[:, None, None] * (scale.value + scale.error)
    shifted = levels.value * scale.value + (copies.value - copies.value[0]) + residuals
    return Approx(np.where(levels.error < 0.5, rescaled.value, shifted), rescaled.error, copies.dtype)


def _draw_orthogonal_signs(random: np.random.Generator, size: int) -> Array:
    """Returns [copies, size] signs, orthogonal within each block of `PAIR_COUNT` and random between blocks."""
    block_count = -(-size // PAIR_COUNT)
    block_signs = np.sign(random.random((PAIR_COUNT, block_count, 1)) - 0.5)
    signs = (block_signs * _HADAMARD[:, None]).reshape(PAIR_COUNT, -1)[:, :size]
    return pair_signs(signs * np.sign(random.random(size) - 0.5))
