"""Describes the location and the pattern of mismatched elements."""

import math

import numpy as np

from conformance.core.dtypes import Array, is_float
from conformance.core.mismatch import EVERY_ELEMENT, Mismatch, Number, Picture
from conformance.rounding import Approx

_WINDOW_SIZE = 32


def describe_mismatch(
    output: str, actual: Array, expected: Approx, distance: Array, is_wrong: Array
) -> Mismatch:
    excess = np.where(is_wrong, np.nan_to_num(distance / expected.error, nan=math.inf, posinf=math.inf), -1)
    worst = int(np.argmax(np.where(excess == excess.max(), np.nan_to_num(distance, nan=math.inf), -1)))
    rounded = expected.value.astype(expected.dtype)
    return Mismatch(
        output=output,
        shape=list(actual.shape),
        index=[int(i) for i in np.unravel_index(worst, actual.shape)],
        got=_to_number(actual.flat[worst]),
        wanted=_to_number(rounded.flat[worst]),
        allowed=_to_number(np.float32(expected.error.flat[worst])),
        excess=_to_number(np.float32(np.ravel(excess)[worst])),
        wrong=int(np.count_nonzero(is_wrong)),
        pattern=_describe_pattern(actual, rounded, np.asarray(is_wrong)),
        picture=_extract_window(actual, rounded, np.asarray(is_wrong), worst),
    )


def _to_number(element: np.generic) -> Number:
    if not is_float(element.dtype):
        return int(element.item())
    value = float(str(element))  # the shortest digits that round-trip
    return value if math.isfinite(value) else {"inf": "Infinity", "-inf": "-Infinity"}.get(str(value), "NaN")


def _describe_pattern(actual: Array, rounded: Array, is_wrong: Array) -> str:
    values, correct = actual[is_wrong].astype(np.float64), rounded[is_wrong].astype(np.float64)
    if not actual.astype(bool).any():
        return "all zeros"
    kinds = {
        "zeros": not values.any(),
        "NaN, or never written": np.isnan(values).all(),
        "infinite": np.isinf(values).all(),
        "with the wrong sign": np.allclose(values, -correct),
        "correct values, permuted": len(values) > 1 and np.array_equal(np.sort(values), np.sort(correct)),
    }
    return ": ".join(
        [_describe_location(is_wrong), *[kind for kind, is_match in kinds.items() if is_match][:1]]
    )


def _describe_location(is_wrong: Array) -> str:
    flat = np.flatnonzero(is_wrong)
    count, steps = len(flat), np.unique(np.diff(flat))
    if count == is_wrong.size:
        return EVERY_ELEMENT
    if is_wrong.ndim > 1 and count > 1:
        rows = is_wrong.reshape(-1, is_wrong.shape[-1])
        for name, lines in (("row", rows), ("column", rows.T)):
            if np.count_nonzero(lines.any(1)) == 1 and lines.all(1).any():
                return f"one {name}"
    if flat[0] == is_wrong.size - count:
        return f"the last {count}" if count > 1 else "the last element"
    if flat[-1] == count - 1:
        return f"the first {count}" if count > 1 else "the first element"
    if count == 1:
        return "one element"
    for axis, indices in enumerate(np.nonzero(is_wrong)):
        if is_wrong.shape[axis] > 1 and (indices == indices[0]).all():
            return f"{count} at index {indices[0]} of axis {axis}"
    if count > 2 and len(steps) == 1:
        return f"a run of {count}" if steps[0] == 1 else f"one in every {steps[0]}"
    return f"{count} scattered"


def _extract_window(actual: Array, rounded: Array, is_wrong: Array, worst: int) -> Picture:
    width = actual.shape[-1] if actual.ndim else 1
    row, column = (
        max(min(position - _WINDOW_SIZE // 2, size - _WINDOW_SIZE), 0)
        for position, size in zip(divmod(worst, width), (actual.size // width, width))
    )
    actual, rounded, is_wrong = (
        x.reshape(-1, width)[row : row + _WINDOW_SIZE, column : column + _WINDOW_SIZE]
        for x in (actual, rounded, is_wrong)
    )
    numbers = ([[_to_number(element) for element in line] for line in x] for x in (actual, rounded))
    return Picture(row, column, next(numbers), next(numbers), is_wrong.tolist())
