"""Rewrites of operators that move elements."""

from typing import Any

import numpy as np

from conformance.core.dtypes import INT32, INT64
from conformance.workarounds.builder import MAX_NODE_INPUTS, Builder, Value, require
from conformance.workarounds.registry import rewrite

_REARRANGING_OPERATORS = (
    "Slice",
    "Pad",
    "Transpose",
    "Tile",
    "Expand",
    "Gather",
    "GatherND",
    "GatherElements",
)


@rewrite("Slice")
def replace_slice_with_gather(
    b: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    """One Gather for each axis."""
    result = x
    for index, axis in enumerate(axes.constant.tolist() if axes else range(starts.shape[0])):
        start, end, step = (each and b.Gather(each.cast(INT64), [index]) for each in (starts, ends, steps))
        indices = b.Slice(b.Range(0, x.get_dimension(axis), 1), start, end, [0], step)
        result = b.Gather(result, indices, axis=axis)
    return result


def _compute_flat_indices(b: Builder, x: Value) -> Value:
    """A tensor of the shape of `x` that counts its elements."""
    indices = b.add_constant(np.array(0, INT64))
    for axis in range(x.rank):
        dimension = x.get_dimension(axis)
        indices = b.unsqueeze(indices, axis) * dimension + b.Range(0, dimension, 1)
    return indices


@rewrite(*_REARRANGING_OPERATORS)
def gather_by_flat_index(b: Builder, x: Value, *parameters: Value | None, **attributes: Any) -> Value:
    """A Gather from the flattened input.

    The operator is applied to the int64 flat indices, which runtimes treat as shape arithmetic.
    """
    indices = _compute_flat_indices(b, x)
    data, operands = b.Reshape(x, [-1]), list[Any](parameters)
    if b.source.op == "Pad" and attributes.get("mode", "constant") == "constant":
        require(parameters)
        fill = operands[1] if len(operands) > 1 and operands[1] else b.add_constant(np.zeros(1, x.dtype))
        data, operands[1:2] = b.Concat(data, b.Reshape(fill, [1]), axis=0), [-1]
    return b.Gather(data, b.repeat_source(indices, *operands, **attributes)[0])


@rewrite("Concat")
def split_concat_into_tree(b: Builder, *inputs: Value, axis: int) -> Value:
    """A tree of Concat nodes, without the inputs that are always empty."""
    nonempty = [x for x in inputs if not (x.info.shape and x.info.shape[axis] == 0)] or [inputs[0]]
    require(len(nonempty) > MAX_NODE_INPUTS or len(nonempty) < len(inputs))
    return b.concatenate(nonempty, axis)


@rewrite("Split")
def replace_split_with_slices(
    b: Builder,
    x: Value,
    sizes: Value | None = None,
    *,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int = 0,
) -> list[Value]:
    """One Slice for each output."""
    count = len(b.source.outputs)
    if sizes is not None and not sizes.is_empty:
        ends = b.CumSum(sizes, 0)
    elif split:
        ends = b.add_constant(np.cumsum(split, dtype=INT64))
    else:
        ends = (x.get_dimension(axis % x.rank) + (count - 1)) / count * np.arange(1, count + 1, dtype=INT64)
    bounds: list[Any] = [[0], *(b.Gather(ends, [index]) for index in range(count))]
    return [b.Slice(x, bounds[index], bounds[index + 1], [axis]) for index in range(count)]


@rewrite("ScatterND")
def skip_empty_scatter(b: Builder, x: Value, indices: Value, updates: Value, **attributes: Any) -> Value:
    """The input itself, because the updates are always empty."""
    require(updates.is_empty)
    return x


@rewrite("ScatterND", "ScatterElements")
def replace_scatter_with_gather(
    b: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none", **attributes: Any
) -> Value:
    """A Gather from the flattened input and updates."""
    require(reduction == "none")
    update_indices = _compute_flat_indices(b, updates) + b.Size(x)
    (sources,) = b.repeat_source(_compute_flat_indices(b, x), indices, update_indices, **attributes)
    return b.Gather(b.Concat(b.Reshape(x, [-1]), b.Reshape(updates, [-1]), axis=0), sources)


@rewrite("Trilu")
def replace_trilu_with_where(b: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    """Where, with a mask computed from the shape."""
    rows, columns = (b.Range(0, x.get_dimension(axis), 1) for axis in (x.rank - 2, x.rank - 1))
    diagonal, offset = columns - b.unsqueeze(rows, 1), b.Reshape(k, []) if k else 0
    return b.Where(b.Less(diagonal, offset) if upper else b.Greater(diagonal, offset), 0, x)


@rewrite(*_REARRANGING_OPERATORS, "Concat", "Where", "Equal", "Less", "Greater", "Min", "Max")
def narrow_to_int32(b: Builder, *inputs: Value | None, **attributes: Any) -> Value:
    """int32 instead of int64, whose range is proven."""
    op = b.source.op
    data_indices = {"Where": (1, 2), "Pad": (0, 2)}.get(op, (0,) if op in _REARRANGING_OPERATORS else None)
    operands = list(inputs)
    for index, x in enumerate(inputs):
        if x is not None and (data_indices is None or index in data_indices):
            require(x.dtype == INT64 and x.info.fits_int32)
            operands[index] = x.cast(INT32)
    (result,) = b.repeat_source(*operands, **attributes)
    return result.cast(INT64) if result.dtype == INT32 else result
