"""Gather operators."""

from collections.abc import Sequence

import numpy as np

from conformance.core.dtypes import Array
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.sampling.draw import Call, Draw
from conformance.sampling.indices import draw_axis_indices, draw_index_tuples
from conformance.sampling.values import FULL_RANGES


def normalize_indices(indices: Approx, dimensions: int | Sequence[int]) -> Array:
    """Returns non-negative indices. A sequence of `dimensions` applies to the components of index tuples."""
    limit = np.array(dimensions, np.int64)
    if ((indices.value < -limit) | (indices.value >= limit)).any():
        raise IndexError(f"an index is out of range for {dimensions}")
    return np.asarray(indices.value + limit * (indices.value < 0))


def compute_element_coordinates(shape: Sequence[int], indices: Approx, axis: int) -> tuple[Array, ...]:
    """Returns the coordinate arrays that the `indices` of GatherElements or ScatterElements denote."""
    if indices.ndim != len(shape):
        raise ValueError("data and indices differ in rank")
    coordinates = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = normalize_indices(indices, shape[axis])
    return tuple(coordinates)


def mask_uncertain_indices(result: Approx, index_error: Array, trailing: int) -> Approx:
    """Marks `result` undefined where an index is inexact. `trailing` axes follow the axes of the indices."""
    if not index_error.any():
        return result
    return result.mask_undefined((index_error != 0).reshape(index_error.shape + (1,) * trailing))


def draw_gather(draw: Draw) -> Call:
    rank = draw.rank(1, 6, label="data.rank")
    dimensions = draw.dimensions(
        rank + draw.choice(0, 1, 2, 3, weights=(2, 5, 3, 1), label="indices.rank"), label="shapes"
    )
    shape, index_shape = dimensions[:rank], dimensions[rank:]
    axis = draw.optional(draw.axis(rank, label="axis"), 0.8, label="has_axis")
    if 0 not in index_shape:
        shape[axis or 0] = shape[axis or 0] or 1
    indices = draw_axis_indices(draw, index_shape, shape[axis or 0], negative=draw.opset >= 11)
    return Call([draw.tensor(shape, values=FULL_RANGES, label="data"), indices], {"axis": axis})


@operator(draw_gather)
def Gather(data: Approx, indices: Approx, *, axis: int = 0) -> Approx:
    positions = normalize_indices(indices, data.shape[axis])
    result = data.rearrange(lambda array: np.take(array, positions, axis))
    return mask_uncertain_indices(result, indices.error, data.ndim - 1 - axis % data.ndim)


def draw_element_shapes(draw: Draw) -> tuple[list[int], list[int], int | None]:
    """Returns the data shape, the indices shape and the axis for GatherElements and ScatterElements."""
    shape = draw.shape(1, label="data.shape")
    axis = draw.optional(
        draw.axis(len(shape), negative=draw.opset >= 11, label="axis"), 0.8, label="has_axis"
    )
    index_shape = [
        size - draw.integer(0, size - 1, label="indices.shortfall")
        if size and draw.boolean(0.3, label="indices.is_shorter")
        else size
        for size in shape
    ]
    if size := shape[axis or 0]:
        index_shape[axis or 0] = (
            0
            if draw.allow_empty and draw.boolean(0.3, label="indices.is_empty")
            else size + draw.integer(1 - size, min(size + 1, 4), label="indices.axis_size")
        )
    return shape, index_shape, axis


def draw_gather_elements(draw: Draw) -> Call:
    shape, index_shape, axis = draw_element_shapes(draw)
    return Call(
        [
            draw.tensor(shape, values=FULL_RANGES, label="data"),
            draw_axis_indices(draw, index_shape, shape[axis or 0]),
        ],
        {"axis": axis},
    )


@operator(draw_gather_elements)
def GatherElements(data: Approx, indices: Approx, *, axis: int = 0) -> Approx:
    return mask_uncertain_indices(
        data[compute_element_coordinates(data.shape, indices, axis)], indices.error, 0
    )


def draw_gather_nd(draw: Draw) -> Call:
    rank = draw.rank(1, 6, label="data.rank")
    dimensions = draw.dimensions(
        rank + draw.choice(0, 1, 2, weights=(2, 5, 2), label="indices.rank"), label="shapes"
    )
    shape, index_shape = dimensions[:rank], dimensions[rank:]
    batch = (
        draw.optional(draw.integer(0, min(rank - 1, 3), label="batch_dims"), 0.6, label="has_batch_dims")
        if draw.opset >= 12
        else None
    )
    first = batch or 0
    indexed = slice(first, first + draw.integer(1, rank - first, label="tuple_length"))
    shape[indexed] = [size or int(0 not in index_shape) for size in shape[indexed]]
    indices = draw_index_tuples(draw, shape[:first] + index_shape, shape[indexed])
    return Call([draw.tensor(shape, values=FULL_RANGES, label="data"), indices], {"batch_dims": batch})


@operator(draw_gather_nd)
def GatherND(data: Approx, indices: Approx, *, batch_dims: int = 0) -> Approx:
    slice_axis = batch_dims + indices.shape[-1]
    if data.shape[:batch_dims] != indices.shape[:-1][:batch_dims] or not batch_dims < slice_axis <= data.ndim:
        raise ValueError("the shape of indices is inconsistent with data and batch_dims")
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    components = np.moveaxis(normalize_indices(indices, data.shape[batch_dims:slice_axis]), -1, 0)
    return mask_uncertain_indices(
        data[(*batches, *components)], indices.error.sum(-1), data.ndim - slice_axis
    )
