"""Index tensors and axis lists."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.core.dtypes import INT32, INT64, Array, DType
from conformance.sampling.draw import Draw

_MAX_INDIVIDUAL_INDICES = 6  # up to this count, each index is its own choice, which shrinks well


def draw_index_dtype(draw: Draw) -> DType:
    return draw.choice(INT64, INT32, weights=(3, 2), label="indices.dtype")


def draw_optional_axes(
    draw: Draw, rank: int, min_count: int = 0, *, negative: bool = True
) -> list[int] | None:
    """Draws a list of axes, or None, which means all axes."""
    if rank and draw.boolean(label="has_axes"):
        return draw.axes(rank, min_count, negative=negative, label="axes")
    return None


def draw_flat_indices(draw: Draw, count: int, size: int, *, distinct: bool = False) -> Array:
    """Draws `count` indices below `size`. Unless `distinct`, they sometimes take only three values."""
    if count <= _MAX_INDIVIDUAL_INDICES:
        indices: list[int] = []
        for index in draw.integers(count, 0, size - 1, label="indices"):
            while distinct and index in indices:
                index = (index + 1) % size
            indices.append(index)
        return np.array(indices, INT64)
    random = draw.random_generator(label="indices.seed")
    if distinct:
        return random.choice(size, count, replace=False)
    has_few_values = draw.boolean(0.2, label="indices.has_few_values")
    return random.choice(random.integers(size, size=3) if has_few_values else size, count)


def draw_negative_indices(
    draw: Draw, indices: Array, dimensions: Sequence[int] | int, probability: float = 0.45
) -> Array:
    """With `probability`, replaces all or half of `indices` by their negative equivalents."""
    if not draw.boolean(probability, label="indices.has_negatives"):
        return indices
    quantiles = draw.random_generator(label="indices.negative_seed").random(indices.shape)
    is_negative = quantiles < draw.choice(1, 0.5, label="indices.negative_fraction")
    return np.asarray(indices - np.multiply(dimensions, is_negative))


def draw_axis_indices(draw: Draw, shape: Sequence[int], size: int, *, negative: bool = True) -> Array:
    """Draws a tensor of `shape` with indices into an axis of `size` elements."""
    indices = draw_flat_indices(draw, math.prod(shape), size).reshape(shape)
    if negative:
        indices = draw_negative_indices(draw, indices, size)
    return indices.astype(draw_index_dtype(draw))


def draw_index_tuples(
    draw: Draw, shape: Sequence[int], dimensions: Sequence[int], *, distinct: bool = False
) -> Array:
    """Draws indices for GatherND and ScatterND, with each tuple along a new last axis. int32 needs opset 29."""
    flat_indices = draw_flat_indices(draw, math.prod(shape), math.prod(dimensions), distinct=distinct)
    tuples = np.zeros((*shape, len(dimensions)), INT64)
    if tuples.size:
        tuples = np.stack(np.unravel_index(flat_indices, dimensions), -1).reshape(tuples.shape)
    tuples = draw_negative_indices(draw, tuples, dimensions)
    return tuples.astype(draw_index_dtype(draw) if draw.opset >= 29 else INT64)
