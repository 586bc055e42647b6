"""Error bounds shared by matrix products and convolutions."""

import numpy as np

from conformance.rounding.approx import Approx
from conformance.rounding.summation import compute_summation_error


def add_bias(total: Approx, bias: Approx | None, term_count: int) -> Approx:
    """A kernel may initialise its accumulator with `bias`, which is then rounded `term_count` times."""
    if bias is None:
        return total
    if bias.epsilon:
        rounding = compute_summation_error(bias.value, abs(bias.value), term_count + 1, bias.dtype)
        bias = Approx(bias.value, bias.error + np.nan_to_num(rounding, nan=0, posinf=0), bias.dtype)
    result = total + bias
    if result.shape != total.shape:
        raise ValueError(f"a bias of shape {bias.shape} does not broadcast to {total.shape}")
    return result
