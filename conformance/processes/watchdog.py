"""Distinguishes a hung process from a slow one, such as a shader compiler on an overloaded machine."""

from collections.abc import Callable
from dataclasses import dataclass, field

_MAX_CPU_TIMEOUTS = 4  # CPU time that a busy phase may use, as a multiple of its timeout
_MAX_WALL_TIMEOUTS = 10
_IDLE_CORE_SHARE = 0.04
_MAX_WINDOW_SECONDS = 5.0


@dataclass
class Watchdog:
    """Watches one phase. Past its timeout, the phase is hung if it is idle or has exhausted an extension."""

    measure_cpu_seconds: Callable[[], float]
    measure_queued_seconds: Callable[[], float]  # ready to run, but without a core
    _samples: list[tuple[float, float, float]] = field(
        default_factory=list
    )  # elapsed, CPU and runnable seconds

    def is_hung(self, elapsed: float, timeout: float) -> bool:
        window = min(timeout / 2, _MAX_WINDOW_SECONDS)
        if elapsed < timeout - window:
            return False
        cpu_seconds = self.measure_cpu_seconds()
        runnable_seconds = cpu_seconds + self.measure_queued_seconds()
        self._samples.append((elapsed, cpu_seconds, runnable_seconds))
        start = next((sample for sample in reversed(self._samples) if elapsed - sample[0] >= window), None)
        if start is None:
            return False
        return (
            max(cpu_seconds - start[1], runnable_seconds - start[2]) < _IDLE_CORE_SHARE * (elapsed - start[0])
            or cpu_seconds - self._samples[0][1] > (_MAX_CPU_TIMEOUTS - 1) * timeout
            or elapsed > _MAX_WALL_TIMEOUTS * timeout
        )
