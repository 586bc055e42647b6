"""The result of checking one case."""

import math
from dataclasses import dataclass

from conformance.core.mismatch import Mismatch
from conformance.core.verdicts import Verdict


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    message: str = ""
    mismatch: Mismatch | None = None
    tolerance_ratio: float = 0.0  # the largest ratio of error to tolerance
    operator: str = ""  # the failing operator, if it is only a part of the case's graph

    @property
    def is_finite(self) -> bool:
        """False if the worst element is NaN or infinite."""
        return self.mismatch is None or self.mismatch.is_finite

    @property
    def error_ratio(self) -> float:
        """The worst element's error in tolerances; infinite for any failure but wrong values."""
        return float(self.mismatch.excess) if self.verdict == Verdict.VALUE and self.mismatch else math.inf
