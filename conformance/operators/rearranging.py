"""Operators that repeat or reorder elements."""

import numpy as np

from conformance.operators.gathering import mask_uncertain_indices
from conformance.operators.registry import operator
from conformance.operators.shaping import to_integers
from conformance.rounding import Approx
from conformance.sampling.draw import Call, Draw, Scale, as_int64
from conformance.sampling.indices import draw_flat_indices
from conformance.sampling.values import FULL_RANGES


def draw_tile(draw: Draw) -> Call:
    repeats = [
        draw.dimension(max_size=4, label="repeats") if draw.boolean(0.6, label="is_repeated") else 1
        for _ in range(draw.rank(label="rank"))
    ]
    shape = draw.dimensions(len(repeats), label="shape")
    if draw.scale > Scale.SMALL and draw.boolean(0.3, label="swaps_repeats"):  # many repeats of a small input
        shape, repeats = repeats, shape
    return Call([draw.tensor(shape, values=FULL_RANGES, label="input"), as_int64(repeats)])


@operator(draw_tile)
def Tile(x: Approx, repeats: Approx) -> Approx:
    if repeats.shape != (x.ndim,):
        raise ValueError(f"repeats has shape {repeats.shape}, but the input has rank {x.ndim}")
    return x.rearrange(lambda array: np.tile(array, to_integers(repeats)))


def _draw_blocks(draw: Draw, *, to_space: bool, mode_opset: int) -> Call:
    size = draw.choice(
        1, 2, 3, 4, weights=(1, 6, 3, 1) if draw.scale == Scale.SMALL else (1, 6, 1, 0), label="size"
    )
    batch, channels, rows, columns = draw.dimensions(
        4, grow=draw.scale < Scale.HUGE or size == 1, label="dimensions"
    )
    shape = (
        [batch, channels * size**2, rows, columns]
        if to_space
        else [batch, channels, rows * size, columns * size]
    )
    mode = (
        draw.choice(None, "CRD", "DCR", weights=(1, 2, 1), label="mode") if draw.opset >= mode_opset else None
    )
    return Call([draw.tensor(shape, values=FULL_RANGES, label="input")], {"blocksize": size, "mode": mode})


@operator(lambda draw: _draw_blocks(draw, to_space=True, mode_opset=11))
def DepthToSpace(x: Approx, *, blocksize: int, mode: str = "DCR") -> Approx:
    n, c, h, w = x.shape
    b, channels = blocksize, c // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(n, b, b, channels, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, channels, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, channels, h * b, w * b)


@operator(lambda draw: _draw_blocks(draw, to_space=False, mode_opset=28))
def SpaceToDepth(x: Approx, *, blocksize: int, mode: str = "DCR") -> Approx:
    n, c, h, w = x.shape
    b = blocksize
    blocks = x.reshape(n, c, h // b, b, w // b, b)
    moved = blocks.transpose(0, 3, 5, 1, 2, 4) if mode == "DCR" else blocks.transpose(0, 1, 3, 5, 2, 4)
    return moved.reshape(n, c * b * b, h // b, w // b)


def draw_reverse_sequence(draw: Draw) -> Call:
    shape = draw.shape(2, 6, label="shape")
    batch_axis, time_axis = draw.choice((None, None), (0, 1), (1, 0), weights=(1, 2, 1), label="axes")
    steps, batch = shape[:2] if batch_axis != 0 else shape[1::-1]
    lengths = steps - draw_flat_indices(draw, batch, steps + 1)
    return Call(
        [draw.tensor(shape, values=FULL_RANGES, label="input"), lengths],
        {"batch_axis": batch_axis, "time_axis": time_axis},
    )


@operator(draw_reverse_sequence)
def ReverseSequence(x: Approx, lengths: Approx, *, batch_axis: int = 1, time_axis: int = 0) -> Approx:
    steps = x.shape[time_axis]
    if {batch_axis, time_axis} != {0, 1} or ((lengths.value < 0) | (lengths.value > steps)).any():
        raise ValueError(f"batch_axis and time_axis must be 0 and 1, and sequence_lens at most {steps}")
    coordinates = list(np.indices(x.shape[:2], sparse=True))
    step, sequence_lengths = coordinates[time_axis], lengths[coordinates[batch_axis]]
    coordinates[time_axis] = np.where(step < sequence_lengths.value, sequence_lengths.value - 1 - step, step)
    return mask_uncertain_indices(x[tuple(coordinates)], sequence_lengths.error, x.ndim - 2)
