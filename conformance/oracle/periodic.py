"""Large generated tensors repeat with a short period, so an elementwise case can be checked on one period."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from conformance.core.case import Case
from conformance.core.dtypes import Array
from conformance.operators.registry import get_families

ELEMENTWISE_FAMILIES = frozenset({"activations", "arithmetic", "casting", "logic", "unary"})


def extract_period(case: Case, results: Sequence[Array]) -> tuple[Case, list[Array]] | None:
    """Returns the first period of `case` and of `results`, or None unless all of them repeat exactly."""
    period = max((spec.period for spec in case.tensor_specs.values()), default=0)
    if not period or len(case.nodes) > 1 or ELEMENTWISE_FAMILIES.isdisjoint(get_families(case)):
        return None
    tensors = [*(x for x in case.inputs.values() if x.ndim), *results]
    if not all(x.shape == tensors[0].shape and _is_periodic(x.ravel(), period) for x in tensors):
        return None
    inputs = {name: x.ravel()[:period] if x.ndim else x for name, x in case.inputs.items()}
    return replace(case, inputs=inputs, tensor_specs={}), [x.ravel()[:period] for x in results]


def _is_periodic(flat: Array, period: int) -> bool:
    bits = flat.view(f"u{flat.itemsize}")
    return np.array_equal(bits[period:], bits[:-period])
