"""Results in which some elements may be any value of a finite set."""

import numpy as np

from conformance.core.dtypes import Array, is_float
from conformance.rounding.approx import Approx
from conformance.rounding.formats import compute_gap


class AmbiguousApprox(Approx):
    """Element `flat_indices[i]` may also be `candidates[i]`.

    `error` spans all candidates, which is the bound that later steps inherit. A comparison uses the set itself.
    """

    __slots__ = ("_candidates", "_flat_indices", "_preferred", "is_order_dependent")

    def __init__(
        self, preferred: Approx, flat_indices: Array, candidates: Approx, *, is_order_dependent: bool = False
    ) -> None:
        """`is_order_dependent` says that the order of writes, and not rounding, selects the candidate."""
        error = preferred.error.flatten()
        gaps = _compute_nonzero_gap(candidates.value, preferred.value.ravel()[flat_indices])
        np.maximum.at(error, flat_indices, gaps + candidates.error)
        super().__init__(preferred.value, error.reshape(preferred.shape), preferred.dtype)
        self._preferred, self._flat_indices, self._candidates = preferred, flat_indices, candidates
        self.is_order_dependent = is_order_dependent

    def mask_certain_overflow(self) -> Approx:
        return self  # every candidate is a value of the type

    def get_preferred(self) -> Approx:
        """Returns the result of a sequential kernel, with the undefined elements of the whole set."""
        return self._preferred.mask_undefined(np.isnan(self.error))

    def select_matching(self, actual: Array) -> Approx:
        """Returns the candidate that each element of `actual` matches, or else the preferred value."""
        result, candidates = self.get_preferred().rearrange(np.ndarray.flatten), self._candidates
        is_match = (
            _compute_nonzero_gap(actual.ravel()[self._flat_indices], candidates.value) <= candidates.error
        )
        matched = self._flat_indices[is_match]
        result.value[matched], result.error[matched] = candidates.value[is_match], candidates.error[is_match]
        return result.reshape(*self.shape)


def _compute_nonzero_gap(a: Array, b: Array) -> Array:
    """Like `compute_gap`, but at least 1 for distinct integers that float64 cannot tell apart."""
    return compute_gap(a, b) if is_float(b.dtype) else np.maximum(compute_gap(a, b), a != b)
