"""Tensor contraction over strided views, the kernel behind matrix products, Einsum and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_wgsl.dtypes import DType
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.tiling import DIRECT, Tiling, choose_part_depth, choose_tiling
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import broadcast_shapes, encode_walk
from onnx_wgsl.tensor import Tensor, apply

_MAX_MAPPED_TERMS = 4  # up to this many partial sums are added by elementwise maps, which a replay can fuse


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, dtype: DType | None = None) -> Tensor:
    """NumPy's `a @ b + bias`, on any views. See `contract`."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise InvalidInput(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    if b.ndim > 1:
        b = b.move_axis(-1, -2)
        if a.ndim > 1:
            a, b = a[..., None, :], b[..., None, :, :]
    return contract(a, b, 1, bias, dtype)


def contract(
    a: Tensor, b: Tensor, summed: int, bias: Tensor | None = None, dtype: DType | None = None
) -> Tensor:
    """The broadcast product of `a` and `b`, summed over its last `summed` axes, plus a broadcast `bias`.

    float16 is summed in float32. The result is dense, of the type of `a` or a `dtype` stored like it.
    """
    full_shape = broadcast_shapes(a.shape, b.shape)
    shape = full_shape[: len(full_shape) - summed]
    dtype = a.dtype if dtype is None else dtype
    bias = bias and bias.expand(shape)
    if 0 in shape:
        return Tensor.empty(shape, dtype)
    sums = _Contraction(a.expand(full_shape), b.expand(full_shape), len(shape))
    if sums.parts == 1:
        return sums.write(Tensor.empty(shape, dtype), bias)
    parts = sums.write(Tensor.empty((sums.parts, *shape), a.widen().dtype), None)
    terms = [*(parts[part] for part in range(sums.parts)), *filter(None, [bias])]
    if len(terms) <= _MAX_MAPPED_TERMS:
        return apply("add", sum(terms[1:-1], terms[0]), terms[-1], dtype=dtype)
    return contract(parts.move_axis(0, -1), Tensor.from_host(1, parts.dtype), 1, bias, dtype)


class _Contraction:
    """Classifies the axes of two equally shaped views and selects the kernel. Splits long sums into `parts`."""

    def __init__(self, a: Tensor, b: Tensor, kept: int) -> None:
        if kept and a.strides[kept - 1] and not b.strides[kept - 1]:
            a, b = b, a  # the tiled kernels store contiguously along columns
        self.a, self.b, self.kept = a, b, range(kept)
        self.rows = [axis for axis in self.kept if not b.strides[axis]]
        self.columns = [axis for axis in self.kept if b.strides[axis] and not a.strides[axis]]
        self.batch = [axis for axis in self.kept if a.strides[axis] and b.strides[axis]]
        self.summed = range(kept, a.ndim)
        self.batches, rows, columns, self.depth = (
            math.prod([a.shape[axis] for axis in axes])
            for axes in (self.batch, self.rows, self.columns, self.summed)
        )
        self.dimensions, self.outputs = (rows, columns), self.batches * rows * columns
        self.tiling = choose_tiling(a.dtype, self.batches, rows, columns, self.depth)
        self.part_depth = choose_part_depth(self.tiling, self.batches, rows, columns, self.depth)
        self.parts = max(-(-self.depth // self.part_depth), 1)

    def write(self, result: Tensor, bias: Tensor | None) -> Tensor:
        added = bias or self.a
        arguments: dict[str, Any] = {
            "has_bias": bias is not None,
            "outputs": self.outputs,
            "depth": self.depth,
            "part_depth": self.part_depth,
            "result": result,
            "a": self.a.storage,
            "b": self.b.storage,
            "bias": added.storage,
        }
        if self.tiling is None:
            walks = [
                _encode_axes_walk(self.kept, self.a, self.b, added, with_offsets=True),
                self._encode_depth_walk(),
            ]
            launch_kernel("contract", {"T": self.a.dtype}, threads=result.size, walks=walks, **arguments)
        else:
            self._launch_tiles(self.tiling, added, result[0] if self.parts > 1 else result, arguments)
        return result

    def _launch_tiles(self, tiling: Tiling, bias: Tensor, output: Tensor, arguments: dict[str, Any]) -> None:
        a, b, tiles = self.a, self.b, tiling.count_tiles(*self.dimensions)
        launch_kernel(
            f"contract_tiles.{tiling.entry}",
            {"T": a.dtype},
            workgroups=self.parts * self.batches * math.prod(tiles),
            batches=self.batches,
            dimensions=self.dimensions,
            tiles=tiles,
            along_depth=[
                _get_min_stride(x, self.summed) < _get_min_stride(x, lines)
                for x, lines in ((a, self.rows), (b, self.columns))
            ],
            walks=[
                _encode_axes_walk(self.rows, a, bias, output),
                _encode_axes_walk(self.columns, b, bias, output),
                self._encode_depth_walk() if tiling == DIRECT else _encode_axes_walk(self.summed, a, b),
                _encode_axes_walk(self.batch, a, b, with_offsets=True),
                _encode_axes_walk(self.batch, bias, output, with_offsets=True),
            ],
            **arguments,
        )

    def _encode_depth_walk(self) -> list[int]:
        return _encode_axes_walk(sorted(self.summed, key=self.a.shape.__getitem__), self.a, self.b)


def _get_min_stride(x: Tensor, axes: Sequence[int]) -> float:
    return min((abs(x.strides[axis]) for axis in axes if x.shape[axis] > 1), default=math.inf)


def _encode_axes_walk(axes: Sequence[int], *views: Tensor, with_offsets: bool = False) -> list[int]:
    """Encodes a walk over `axes`, starting at the views' offsets if `with_offsets` and at 0 otherwise."""
    shape = [views[0].shape[axis] for axis in axes]
    return encode_walk(
        *(x.view(shape, [x.strides[axis] for axis in axes], 0 if with_offsets else -x.offset) for x in views)
    )
