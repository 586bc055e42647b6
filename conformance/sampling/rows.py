"""Shapes and values for row-wise operators. A row is the set of elements on which one result depends."""

import math
from collections.abc import Iterable

from conformance.sampling.draw import Draw, Scale
from conformance.sampling.values import FULL_RANGES, STRESS_RANGES, Range, ValueRanges

# Software adapters end an invocation's loops after 65,535 iterations, and a kernel may traverse a row 3 times.
_MAX_ROW_LENGTH = 20_000

# Large means, and variances small enough for epsilon to matter.
STATISTICS_RANGES = ValueRanges(
    (*STRESS_RANGES.floats, Range("uniform", -1001, -999, 1.5), Range("uniform", -0.02, 0.02, 1.5)),
    STRESS_RANGES.integers,
)
# For sorting and selection: many equal or nearly equal elements.
TIE_RANGES = ValueRanges(
    (*FULL_RANGES.floats, Range("integers", -3, 3, 4), Range("signed-magnitudes", 1, 1.00001)),
    (*FULL_RANGES.integers, Range("integers", -3, 3, 2)),
)


def draw_rows(
    draw: Draw, rank: int, axes: Iterable[int], *, empty: bool = True, max_row_length: int = _MAX_ROW_LENGTH
) -> list[int]:
    """Draws a shape whose dimensions at `axes` have a product of at most `max_row_length`.

    `empty` says whether one of them may be 0.
    """
    shape, row_axes = draw.dimensions(rank, label="rows.shape"), sorted({axis % rank for axis in axes})
    if row_axes and draw.scale > Scale.SMALL and draw.boolean(0.6, label="rows.is_long"):
        largest_axis, row_axis = shape.index(max(shape)), draw.choice(*row_axes, label="rows.long_axis")
        shape[largest_axis], shape[row_axis] = shape[row_axis], shape[largest_axis]
    if not empty:
        shape = [size or int(axis in row_axes) for axis, size in enumerate(shape)]
    other_axes = [axis for axis in range(rank) if axis not in row_axes]
    while math.prod(shape[axis] for axis in row_axes) > max_row_length:
        shape[max(row_axes, key=shape.__getitem__)] //= 2
        if other_axes:
            shape[other_axes[0]] *= 2
    return shape
