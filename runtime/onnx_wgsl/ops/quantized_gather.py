"""Lookups in a block-quantized embedding table."""

import math

from onnx_wgsl.dtypes import INT4, INT32, INT64, UINT4, UINT8
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import normalize_axes
from onnx_wgsl.registry import MICROSOFT, operator
from onnx_wgsl.tensor import Tensor


@operator(domain=MICROSOFT)
def GatherBlockQuantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    gather_axis, quantize_axis = normalize_axes((gather_axis, quantize_axis), data.ndim)
    if data.dtype not in (INT4, UINT4, UINT8) or indices.dtype not in (INT32, INT64):
        raise InvalidInput(f"cannot gather from {data.dtype} with indices of {indices.dtype}")
    if bits not in (2, 4, 8) or block_size < 1:
        raise InvalidInput(f"there are no blocks of {block_size} elements of {bits} bits")
    packed = 8 // bits if data.dtype == UINT8 else 1
    shape = (*data.shape[:-1], data.shape[-1] * packed)
    blocks = tuple(
        -(-dimension // block_size) if axis == quantize_axis else dimension
        for axis, dimension in enumerate(shape)
    )
    if scales.shape != blocks or (
        zero_points and zero_points.shape != (*blocks[:-1], -(-blocks[-1] // packed))
    ):
        raise InvalidInput(f"the scales or zero points do not suit blocks of shape {list(blocks)}")
    result = Tensor.empty((*shape[:gather_axis], *indices.shape, *shape[gather_axis + 1 :]), scales.dtype)
    launch_kernel(
        "gather_block_quantized",
        threads=result.size,
        index_words=indices.dtype.itemsize // 4,
        index_count=indices.size,
        gather_dimension=shape[gather_axis],
        gather_stride=math.prod(shape[gather_axis + 1 :]),
        quantize_dimension=shape[quantize_axis],
        quantize_stride=math.prod(shape[quantize_axis + 1 :]),
        block_size=block_size,
        scale_columns=blocks[-1],
        packed=packed,
        has_zero_points=zero_points is not None,
        default_zero_point=1 << (bits - 1) if data.dtype == UINT8 else 0,
        result=result,
        data=data,
        indices=indices,
        scales=scales,
        zero_points=zero_points,
    )
    return result
