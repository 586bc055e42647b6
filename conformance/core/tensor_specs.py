"""Tensors specified by a distribution and a seed.

Case files store tensor specs, so the values of a distribution must never change. They come from NumPy's
`RandomState`, whose streams are frozen.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import RandomState

from conformance.core.dtypes import Array, DType, get_integer_range, is_float


def _sample_uniform(random: RandomState, count: int, low: float, high: float) -> Array:
    return random.uniform(low, high, count)


def _sample_normal(random: RandomState, count: int, low: float, high: float) -> Array:
    return random.normal((low + high) / 2, (high - low) / 6, count).clip(low, high)


def _sample_integers(random: RandomState, count: int, low: float, high: float) -> Array:
    return random.randint(int(low), int(high) + 1, count, np.uint64 if high >= 2**63 else np.int64)


def _sample_magnitudes(random: RandomState, count: int, low: float, high: float) -> Array:
    # The last bit of `np.exp` depends on the host's instruction set.
    exponents = random.uniform(math.log(low), math.log(high), count)
    return np.fromiter(map(math.exp, exponents.tolist()), np.float64, count)


def _sample_signed_magnitudes(random: RandomState, count: int, low: float, high: float) -> Array:
    return _sample_magnitudes(random, count, low, high) * (random.randint(0, 2, count) * 2 - 1)


def _make_ramp(random: RandomState, count: int, low: float, high: float) -> Array:
    return low + np.arange(count) % (int(high - low) + 1)


DISTRIBUTIONS: dict[str, Callable[[RandomState, int, float, float], Array]] = {
    "uniform": _sample_uniform,  # uniform on [low, high]
    "normal": _sample_normal,  # normal, with low and high at ±3σ, and clipped there
    "integers": _sample_integers,  # integers from low to high, inclusive
    "magnitudes": _sample_magnitudes,  # log-uniform; low > 0
    "signed-magnitudes": _sample_signed_magnitudes,  # log-uniform magnitudes with random signs
    "ramp": _make_ramp,  # low, low + 1, ... high, then again from low
}

_local = threading.local()


@dataclass(frozen=True, slots=True)
class TensorSpec:
    distribution: str
    low: float
    high: float
    seed: int = 0
    period: int = 0  # if not 0, only so many values are drawn, and then repeated

    def make_tensor(self, shape: Sequence[int], dtype: DType) -> Array:
        """Returns the tensor. It is read-only, so that it always matches this spec."""
        if not hasattr(_local, "random"):
            _local.random = RandomState()  # reseeding is far cheaper than constructing
        _local.random.seed(self.seed)
        size = math.prod(shape)
        values = DISTRIBUTIONS[self.distribution](
            _local.random, min(self.period or size, size), self.low, self.high
        )
        if is_float(values.dtype) and not is_float(dtype):
            values = np.rint(values).clip(*get_integer_range(dtype))
        values = values.astype(dtype)
        tensor = (values if values.size == size else np.tile(values, -(-size // values.size))[:size]).reshape(
            shape
        )
        tensor.flags.writeable = False
        return tensor
