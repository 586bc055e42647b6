"""Operators that select elements by value."""

from onnx_wgsl.dtypes import INT32, INT64, UINT64
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.scan import find_nonzero, scan
from onnx_wgsl.kernels.sort import argsort, find_equal_ranges
from onnx_wgsl.layout import compute_strides, normalize_axis
from onnx_wgsl.ops.gathering import Gather, GatherElements
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply, read_scalar


@operator()
def TopK(
    x: Tensor, count: Tensor | None = None, *, k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    rows, k = x.move_axis(axis, -1), read_scalar(count or k)
    if not 0 <= k <= rows.shape[-1]:
        raise InvalidInput(f"k is {k}, and the axis has {rows.shape[-1]} elements")
    indices = argsort(rows, descending=bool(largest))[..., :k].move_axis(-1, axis).cast(INT64)
    return GatherElements(x, indices, axis=axis), indices


def unravel_indices(positions: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Converts row-major indices to one row of indices per axis."""
    steps, dimensions = (Tensor.from_host(each, INT32)[:, None] for each in (compute_strides(shape), shape))
    return apply("rem", positions / steps, dimensions).cast(INT64)


@operator()
def NonZero(x: Tensor) -> Tensor:
    return unravel_indices(find_nonzero(x), x.shape)


@operator()
def Compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = x.reshape(x.size), 0
    return Gather(x, find_nonzero(condition[: x.shape[normalize_axis(axis, x.ndim)]]), axis=axis)


def _compute_column_keys(table: Tensor) -> Tensor:
    """Returns keys that sort like the columns of `table`. Each round packs the ranks of two rows into one key."""
    if table.shape[0] == 0:
        return Tensor.full(table.shape[1:], 0, INT32)
    while table.shape[0] > 1:
        ranks = find_equal_ranges(table, argsort(table))[..., 0]
        pairs = Tensor.full((-(-table.shape[0] // 2), table.shape[1], 2), 0, INT32).copy()
        pairs[..., 1] = ranks[::2]
        pairs[: table.shape[0] // 2, :, 0] = ranks[1::2]
        table = Tensor(pairs.storage, UINT64, pairs.shape[:2])
    return table[0]


@operator()
def Unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    if axis is None:
        x, axis = x.reshape(x.size), 0
    count = x.shape[normalize_axis(axis, x.ndim)]
    keys = _compute_column_keys(x.move_axis(axis, -1).reshape(x.size // max(count, 1), count))
    order = argsort(keys)
    ranges = find_equal_ranges(keys, order)
    starts, ends = ranges[:, 0], ranges[:, 1]
    first_indices = Gather(order, starts)
    is_first = apply("equal", first_indices, Tensor.arange(count))
    indices = find_nonzero(is_first)
    inverse = Gather(scan("sum", is_first, 0) - 1, first_indices)
    if sorted:
        by_value = argsort(Gather(starts, indices))
        indices, inverse = Gather(indices, by_value), Gather(argsort(by_value), inverse)
    counts = Gather(ends - starts, indices)
    return Gather(x, indices, axis=axis), *(each.cast(INT64) for each in (indices, inverse, counts))
