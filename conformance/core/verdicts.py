"""The classification of one case's result."""

from enum import StrEnum


class Verdict(StrEnum):
    PASS = "pass"
    VALUE = "value"
    SHAPE = "shape"
    DTYPE = "dtype"
    OVERFLOW = "overflow"  # a model's tensor exceeds the range of its type
    ERROR = "error"
    CRASH = "crash"
    HANG = "hang"
    FALLBACK = "fallback"
    UNSUPPORTED = "unsupported"
    INDETERMINATE = "indeterminate"
    DISPUTED = "disputed"
    INVALID = "invalid"


DIVERGENCES = frozenset(
    {
        Verdict.VALUE,
        Verdict.SHAPE,
        Verdict.DTYPE,
        Verdict.OVERFLOW,
        Verdict.ERROR,
        Verdict.CRASH,
        Verdict.HANG,
    }
)
GPU_VERDICTS = DIVERGENCES | {Verdict.PASS, Verdict.INDETERMINATE, Verdict.DISPUTED}

# Starts the message of a `value` outcome whose runs differ. It is that failure's signature.
RACE_MESSAGE = "varies between runs"
