"""Arithmetic on shapes and strides."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from onnx_wgsl.errors import InvalidInput, Unsupported

MAX_RANK = 8

type Shape = tuple[int, ...]


class View(Protocol):
    shape: Shape
    strides: Shape
    offset: int


def compute_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for dimension in reversed(shape):
        strides.append(step)
        step *= dimension
    return tuple(reversed(strides))


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidInput(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> list[int]:
    return [normalize_axis(axis, rank) for axis in axes]


def resolve_slice(item: slice, dimension: int) -> tuple[int, int, int]:
    """Returns the start, count and step of `range(dimension)[item]`, for numbers that may be symbolic."""
    start, stop, step = item.start, item.stop, item.step or 1
    if step < 0:
        selected = range(dimension)[item]
        return selected.start, len(selected), step
    start = 0 if start is None else max(start + dimension, 0) if start < 0 else min(start, dimension)
    stop = dimension if stop is None else max(stop + dimension, 0) if stop < 0 else min(stop, dimension)
    return start, max(stop - start + (step - 1), 0) // step, step


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dimension in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = dimension
            elif dimension not in (1, result[axis]):
                raise InvalidInput(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return tuple(result)


def encode_walk(*views: View) -> list[int]:
    """Encodes a `Walk` of lib/index.wgsl for up to three views of one shape, merging contiguous axes."""
    unused = [0] * (3 - len(views))
    rows: list[list[int]] = []  # innermost first: the three strides, then the dimension
    for axis in reversed(range(len(views[0].shape))):
        dimension = views[0].shape[axis]
        if dimension == 1:
            continue
        strides = [view.strides[axis] for view in views] + unused
        if rows and strides == [stride * rows[-1][3] for stride in rows[-1][:3]]:
            rows[-1][3] *= dimension
        else:
            rows.append([*strides, dimension])
    if len(rows) > MAX_RANK:
        raise Unsupported(f"an operation walks {len(rows)} axes; the kernels take {MAX_RANK}")
    words = [*(view.offset for view in views), *unused, max(len(rows) - 1, 0)]
    for row in rows:
        words += row
    return words
