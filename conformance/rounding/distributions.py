"""Results of random operators, for which ONNX specifies a distribution and no values."""

import math

import numpy as np

from conformance.core.dtypes import FLOAT64, Array, is_float
from conformance.rounding.approx import Approx

# A correct generator exceeds this many standard errors with a probability below 1e-10.
_MAX_STANDARD_ERRORS = 8


class RandomApprox(Approx):
    """Independent samples. `value` and `error` span the support, which is the bound that later steps inherit."""

    __slots__ = ()

    def find_distribution_error(self, actual: Array) -> str | None:
        """Returns how `actual`, which is not empty, contradicts the distribution, if it does."""
        raise NotImplementedError


class ContinuousApprox(RandomApprox):
    """The mean is `value`."""

    __slots__ = ("standard_deviation",)

    def __init__(self, support: Approx, standard_deviation: float) -> None:
        super().__init__(support.value, support.error, support.dtype)
        self.standard_deviation = abs(standard_deviation)

    def find_distribution_error(self, actual: Array) -> str | None:
        samples = actual.astype(FLOAT64)
        deviations = samples - self.value
        standard_error = self.standard_deviation / math.sqrt(samples.size)
        limit = _MAX_STANDARD_ERRORS * standard_error + 2 * self.epsilon * np.abs(samples).max()
        if abs(deviations.mean()) > limit:
            return f"the mean is {samples.mean():.4g}, expected {self.value.mean():.4g} ± {limit:.2g}"
        if abs((spread := math.sqrt(np.square(deviations).mean())) - self.standard_deviation) > limit:
            return f"the standard deviation is {spread:.4g}, expected {self.standard_deviation:.4g} ± {limit:.2g}"
        return None


class BernoulliApprox(RandomApprox):
    """Each element is that of `success` with its `probability`, and otherwise 0."""

    __slots__ = ("_probability", "_success")

    def __init__(self, success: Approx, probability: Approx) -> None:
        self._success, self._probability = success, probability.broadcast_to(success.shape)
        chance, margin = self._probability.value, self._probability.error
        is_random = ~((chance + margin <= 0) | (chance - margin >= 1))
        value = np.where(is_random | (chance >= 1), success.value, 0)
        if is_float(success.dtype):
            value = np.where(is_random, value / 2, value)
        super().__init__(value, success.error + np.where(is_random, np.abs(value), 0), success.dtype)

    def find_distribution_error(self, actual: Array) -> str | None:
        samples, success, probability = actual.astype(FLOAT64), self._success, self._probability
        is_wrong = (samples != 0) & (np.abs(samples - success.value) > success.error)
        if is_wrong.any():
            return f"an element is {samples[is_wrong][0]:.7g}, expected 0 or {success.value[is_wrong][0]:.7g}"
        is_countable = (np.abs(success.value) > success.error) & np.isfinite(probability.error)
        for is_likely in (False, True):  # separately, since opposite errors would cancel
            selected = is_countable & ((probability.value > 0.5) == is_likely)
            chances, count = probability.value[selected], np.count_nonzero(samples[selected])
            limit = _compute_sum_limit(chances * (1 - chances)) + probability.error[selected].sum()
            if abs(count - chances.sum()) > limit:
                return f"{count} of {chances.size} elements are not 0, expected {chances.sum():.0f} ± {limit:.0f}"
        return None


class CategoricalApprox(RandomApprox):
    """Each row holds class indices, drawn with that row of `probabilities`."""

    __slots__ = ("_probabilities",)

    def __init__(self, support: Approx, probabilities: Approx) -> None:
        super().__init__(support.value, support.error, support.dtype)
        self._probabilities = probabilities

    def find_distribution_error(self, actual: Array) -> str | None:
        """Tests the mean probability of the drawn classes. The comparison with the support finds invalid indices."""
        table, sample_size = self._probabilities.value, actual.shape[1]
        drawn = np.take_along_axis(table, np.clip(actual, 0, table.shape[1] - 1), 1)
        means, squares = ((table**power).sum(1) for power in (2, 3))
        limit = _compute_sum_limit(sample_size * (squares - means**2))
        limit += sample_size * self._probabilities.error.sum()
        if abs(drawn.sum() - sample_size * means.sum()) > limit:
            expected = f"{means.mean():.3g} ± {limit / actual.size:.2g}"
            return f"the drawn classes have a mean probability of {drawn.mean():.3g}, expected {expected}"
        return None


def _compute_sum_limit(variances: Array) -> float:
    """Bernstein's bound on the deviation of a sum of variables in [0, 1], which holds for few variables too."""
    return _MAX_STANDARD_ERRORS * math.sqrt(max(variances.sum(), 0)) + _MAX_STANDARD_ERRORS**2 / 3
