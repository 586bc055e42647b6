"""Operators that repeat or permute elements."""

from onnx_wgsl.dtypes import INT64
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.ops.gathering import GatherElements
from onnx_wgsl.ops.shaping import read_dimensions
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply

# Permutations from (batch, channel, row, block row, column, block column) to the axis order of the depth layout.
_DEPTH_PERMUTATIONS = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}


@operator()
def Tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = read_dimensions(repeats)
    if len(counts) != x.ndim:
        raise InvalidInput(f"repeats {counts} do not suit rank {x.ndim}")
    for axis, count in reversed(list(enumerate(counts))):
        before, (dimension, *after) = x.shape[:axis], x.shape[axis:]
        copies = x.view((*before, count, dimension, *after), (*x.strides[:axis], 0, *x.strides[axis:]))
        x = copies.reshape(*before, count * dimension, *after)
    return x


def _get_depth_permutation(x: Tensor, blocksize: int, mode: str) -> tuple[int, ...]:
    if x.ndim != 4 or blocksize < 1 or mode not in _DEPTH_PERMUTATIONS:
        raise InvalidInput(f"cannot move blocks of {blocksize} in mode {mode!r} within {list(x.shape)}")
    return _DEPTH_PERMUTATIONS[mode]


@operator()
def DepthToSpace(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    order = _get_depth_permutation(x, blocksize, mode)
    batch, depth, rows, columns = x.shape
    dimensions = batch, depth // blocksize**2, rows, blocksize, columns, blocksize
    blocks = x.reshape(*(dimensions[axis] for axis in order)).permute(*map(order.index, range(6)))
    return blocks.reshape(*dimensions[:2], rows * blocksize, columns * blocksize)


@operator()
def SpaceToDepth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    order = _get_depth_permutation(x, blocksize, mode)
    batch, channels, rows, columns = *x.shape[:2], *(dimension // blocksize for dimension in x.shape[2:])
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize).permute(*order)
    return blocks.reshape(batch, channels * blocksize**2, rows, columns)


@operator()
def ReverseSequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if x.ndim < 2 or {batch_axis, time_axis} != {0, 1} or lengths.shape != (x.shape[batch_axis],):
        raise InvalidInput(f"the axes or the lengths do not suit an input of shape {list(x.shape)}")
    steps = Tensor.arange(x.shape[time_axis])
    sources = apply("reverse_index", steps[:, None], lengths.cast(INT64)).permute(time_axis, batch_axis)
    return GatherElements(x, sources[(..., *[None] * (x.ndim - 2))].expand(x.shape), axis=time_axis)
