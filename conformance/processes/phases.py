"""Phases of a worker process, by which a crash or a timeout is attributed."""

from collections.abc import Callable
from enum import IntEnum


class Phase(IntEnum):
    """Whose code is running."""

    TESTER = 0
    CPU = 1
    TARGET = 2
    BATCH = 3  # the target or a reference, on several cases at once


# Takes the phase that starts, and the number of input elements that it processes.
type PhaseCallback = Callable[[Phase, int], None]
