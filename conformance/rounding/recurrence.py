"""Error bounds for recurrences, where a sum of worst cases would diverge even for a stable system.

The recurrence runs on several copies of its state. Copy 0 is exact. Each step perturbs the others by that
step's whole error bound, so their deviation from copy 0 measures how the system amplifies errors.
"""

from collections.abc import Callable, Sequence

import numpy as np

from conformance.core.dtypes import Array
from conformance.rounding.approx import Approx

DEFAULT_PAIR_COUNT = 3
# An error within ±e has σ <= e / √6 if it is the difference of two roundings. Independent errors add in
# quadrature, as perturbations by ±e do, so this multiple of the copies' deviation is 6σ.
_DEVIATION_MARGIN = 2.5

# Maps the step index, the state tensors with a leading axis of copies, and their error bounds to the next state.
type Step = Callable[[int, Sequence[Approx], Sequence[Array]], Sequence[Approx]]


def _draw_perturbation_signs(random: np.random.Generator, pair_count: int, shape: Sequence[int]) -> Array:
    """Returns signs for each copy. One pair has a single sign, which models directed rounding."""
    signs = np.sign(random.random((pair_count, *shape)) - 0.5)
    signs[0] = 1
    return pair_signs(signs)


def pair_signs(signs: Array) -> Array:
    """Returns zeros for the exact copy, then `signs`, then their opposites."""
    return np.concatenate([np.zeros((1, *signs.shape[1:])), signs, -signs])


def run_recurrence(
    step: Step, initial: Sequence[Approx], count: int, pair_count: int = DEFAULT_PAIR_COUNT
) -> list[list[Approx]]:
    """Returns the state before the first of `count` steps and after each.

    `pair_count` pairs of copies are perturbed in opposite directions. Errors are assumed to mix along the last
    axis of each state tensor.
    """
    random = np.random.default_rng(0)

    def perturb(x: Approx) -> Approx:
        signs = _draw_perturbation_signs(random, pair_count, x.shape[1:])
        return Approx.exact(x.value + signs * x.mask_overflow().error, x.dtype)

    history = [list(initial)]
    copies: Sequence[Approx] = [x.broadcast_to((1 + 2 * pair_count, *x.shape)) for x in initial]
    for index in range(count):
        copies = step(index, [perturb(x) for x in copies], [x.error for x in history[-1]])
        history.append([_merge_copies(x) for x in copies])
    return history


def _merge_copies(copies: Approx) -> Approx:
    """The copies of one element may all coincide, so its row's mean deviation is a lower limit."""
    deviation = np.abs(copies.value - copies.value[0]).max(0)
    row_mean = deviation.sum(-1, keepdims=True) / max(deviation.shape[-1], 1)
    error = copies.error.max(0) + _DEVIATION_MARGIN * np.maximum(deviation, row_mean)
    return Approx(copies.value[0], error, copies.dtype)
