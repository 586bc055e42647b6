"""Lookups in an embedding table that is quantised in blocks."""

from collections.abc import Sequence

import numpy as np

from conformance.core.dtypes import FLOATS, INT4, UINT4, UINT8, Array, get_integer_range
from conformance.operators.gathering import mask_uncertain_indices
from conformance.operators.registry import MICROSOFT, operator
from conformance.rounding import Approx
from conformance.rounding.functions import where
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.indices import draw_axis_indices
from conformance.sampling.values import SMALL_RANGES, make_bounded_ranges


def draw_gather_block_quantized(draw: Draw) -> Call:
    dtype, rank = (
        draw.choice(UINT4, INT4, UINT8, label="dtype"),
        draw.choice(2, 3, 4, weights=(4, 3, 1), label="rank"),
    )
    bits = (
        draw.choice(None, 4, 8, 2, label="bits")
        if dtype == UINT8
        else draw.choice(None, 4, label="int4_bits")
    )
    codes_per_byte = 8 // (bits or 4) if dtype == UINT8 else 1
    # Runtimes require gather_axis 0 and the last quantize_axis for uint8 data.
    gather_axis, quantize_axis = (
        (0, draw.choice(rank - 1, -1, label="last_axis"))
        if dtype == UINT8
        else (draw.axis(rank, label="gather_axis"), draw.axis(rank, label="quantize_axis"))
    )
    block_size = draw.choice(16, 32, 64, None, weights=(6, 3, 1, 1), label="block_size")
    size = block_size or 128
    length = draw.integer(1, 3, label="length") * size - (
        codes_per_byte * draw.integer(1, size // codes_per_byte - 1, label="tail_length")
        if draw.boolean(0.4, label="has_length")
        else 0
    )
    other_dimension_count = rank - 1 + draw.choice(1, 2, 0, weights=(5, 3, 1), label="other_dimension_count")
    dimensions = [
        draw.dimension(empty=False, max_size=5, label="dimensions") for _ in range(other_dimension_count)
    ]
    shape, indices_shape = dimensions[: rank - 1], dimensions[rank - 1 :]
    shape.insert(quantize_axis % rank, length)
    if indices_shape and draw.scale > Scale.SMALL:
        indices_shape[0] = draw.integer(1, 70, label="index_count")
    if indices_shape and draw.allow_empty:
        indices_shape[-1] = 0
    blocks = list(shape)
    blocks[quantize_axis] = -(-length // size)
    data, zero_points = (
        draw.tensor(
            [*logical_shape[:-1], -(-logical_shape[-1] // codes_per_byte)],
            dtype,
            make_bounded_ranges(*get_integer_range(dtype)),
            label="codes",
        )
        for logical_shape in (shape, blocks)
    )
    # Unlike Gather, it defines the result of an index that is out of range.
    indices = draw_axis_indices(
        draw,
        indices_shape,
        shape[gather_axis] + draw.choice(0, 2, weights=(6, 1), label="out_of_range_margin"),
    )
    attributes = {
        "bits": bits,
        "block_size": block_size,
        "gather_axis": gather_axis or draw.optional(0, label="has_gather_axis"),
        "quantize_axis": draw.optional(1, label="has_quantize_axis") if quantize_axis == 1 else quantize_axis,
    }
    inputs = [
        data,
        indices,
        draw.tensor(blocks, values=SMALL_RANGES, label="scales"),
        draw.optional(zero_points, 0.6, label="has_zero_points"),
    ]
    return Call(inputs, attributes, constants=[i for i in (0, 2, 3) if inputs[i] is not None])


def _unpack_codes(stored: Approx, bits: int) -> Array:
    if stored.dtype != UINT8:
        return stored.value.astype(np.int16)
    fields = (stored.value[..., None] >> np.arange(0, 8, bits, dtype=np.int16)) % (1 << bits)
    return fields.reshape(*stored.shape[:-1], stored.shape[-1] * 8 // bits)


@operator(draw_gather_block_quantized, domain=MICROSOFT, types=FLOATS)
def GatherBlockQuantized(
    data: Approx,
    indices: Approx,
    scales: Approx,
    zero_points: Approx | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Approx:
    """An index that is out of range gives zeros."""
    codes, axis = _unpack_codes(data, bits), gather_axis % data.ndim
    in_range = (indices.value >= -codes.shape[axis]) & (indices.value < codes.shape[axis])
    # For each element of the output, its coordinates in the table.
    table_indices: Sequence[Array] = np.indices(codes.shape, sparse=True)
    coordinates: list[Array] = [
        np.expand_dims(index.take(0, axis), tuple(range(axis, axis + indices.ndim)))
        for index in table_indices
    ]
    trailing = (..., *[None] * (data.ndim - 1 - axis))
    coordinates[axis] = (indices.value % codes.shape[axis])[trailing]
    block = list(coordinates)
    block[quantize_axis] = block[quantize_axis] // block_size
    default = 1 << (bits - 1) if data.dtype == UINT8 else 0
    zero = default if zero_points is None else _unpack_codes(zero_points, bits)[tuple(block)]
    result = scales[tuple(block)] * (codes[tuple(coordinates)] - zero)
    return mask_uncertain_indices(where(in_range[trailing], result, 0), indices.error, data.ndim - 1 - axis)
