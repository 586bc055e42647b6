"""Linear quantization and bit packing."""

import math
from typing import Any

import ml_dtypes

from onnx_wgsl.dtypes import FLOAT32, INT32, UINT8, get_dtype, is_float
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import normalize_axis
from onnx_wgsl.ops.casting import convert
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, read_scalar


def _get_scale_arguments(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block_size: int
) -> dict[str, Any]:
    """Returns the arguments with which linear_quantization.wgsl locates each element's scale and zero point."""
    if zero_point is not None and zero_point.size != scale.size:
        raise InvalidInput(f"there are {scale.size} scales but {zero_point.size} zero points")
    dimension, inner, steps = 0, 0, (0, 1, 0)
    if scale.size != 1 or scale.ndim > 1:
        axis = normalize_axis(axis, x.ndim)
        dimension, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
        expected = [dimension]
        if block_size > 0:
            blocks = -(-dimension // block_size)
            expected, steps = [*x.shape[:axis], blocks, *x.shape[axis + 1 :]], (blocks * inner, inner, 1)
        if list(scale.shape) != expected:
            raise InvalidInput(f"the scale has the shape {list(scale.shape)}, not {expected}")
    return {
        "threads": x.size,
        "input": x,
        "scales": scale.cast(FLOAT32),
        "zero_points": zero_point,
        "has_zero_point": zero_point is not None,
        "dimension": dimension,
        "inner": inner,
        "block_size": max(min(block_size, dimension), 1),
        "steps": steps,
    }


@operator()
def QuantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    opset: int = 21,
) -> Tensor:
    """Always divides in float32. `saturate` concerns only the 8-bit floats."""
    dtype = get_dtype(output_dtype) if output_dtype else UINT8 if zero_point is None else zero_point.dtype
    result = Tensor.empty(x.shape, FLOAT32 if is_float(dtype) else dtype)
    code_type = FLOAT32 if is_float(dtype) else INT32
    launch_kernel(
        "linear_quantization.quantize",
        {"T": FLOAT32, "R": code_type, "CODE": code_type},
        result=result,
        code_range=() if is_float(dtype) else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max),
        **_get_scale_arguments(x.cast(FLOAT32), scale, zero_point, axis, block_size),
    )
    return convert(result, dtype, saturate, opset) if is_float(dtype) else result


@operator()
def DequantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    result = Tensor.empty(x.shape, get_dtype(output_dtype) if output_dtype else scale.dtype)
    code_type = FLOAT32 if is_float(x.dtype) else INT32
    launch_kernel(
        "linear_quantization.dequantize",
        {"T": code_type, "R": FLOAT32, "CODE": code_type},
        result=result,
        code_range=(),
        **_get_scale_arguments(x, scale, zero_point, axis, block_size),
    )
    return result


@operator()
def DynamicQuantizeLinear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    chunk_count = 1 + math.isqrt(x.size)
    spans, scale, zero_point = (
        Tensor.empty((chunk_count, 2), FLOAT32),
        Tensor.empty((), FLOAT32),
        Tensor.empty((), UINT8),
    )
    launch_kernel("dynamic_quantization.measure", threads=chunk_count, count=x.size, input=x, spans=spans)
    launch_kernel(
        "dynamic_quantization.fit",
        workgroups=1,
        count=chunk_count,
        spans=spans,
        scale=scale,
        zero_point=zero_point,
    )
    return QuantizeLinear(x, scale, zero_point), scale, zero_point


def _get_packing_params(codes: int, word_bits: int, bits: int, radix: int, group_size: int) -> dict[str, int]:
    """Returns the parameters of code_packing.wgsl for rows of `codes` codes."""
    if 1 <= bits <= 8 and not (radix or group_size):
        radix, group_size = 2**bits, 1
    elif bits or not (2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63):
        raise InvalidInput(
            "give bits from 1 to 8, or a radix from 2 to 256 and a group_size that fits 63 bits"
        )
    group_bits = (radix**group_size - 1).bit_length()
    groups = -(-codes // group_size)
    return {
        "codes": codes,
        "words": -(-groups * group_bits // word_bits),
        "word_bits": word_bits,
        "radix": radix,
        "group_size": group_size,
        "group_bits": group_bits,
    }


@operator()
def Pack(
    x: Tensor, *, axis: int = -1, bits: int = 0, radix: int = 0, group_size: int = 0, output_type: int = 2
) -> Tensor:
    rows, dtype = x.move_axis(axis, -1), get_dtype(output_type)
    packing = _get_packing_params(rows.shape[-1], 8 * dtype.itemsize, bits, radix, group_size)
    result = Tensor.empty((*rows.shape[:-1], packing["words"]), dtype)
    launch_kernel("code_packing.pack", threads=result.size, input=rows, result=result, **packing)
    return result.move_axis(-1, axis)


@operator()
def Unpack(
    x: Tensor, count: Tensor, *, axis: int = -1, bits: int = 0, radix: int = 0, group_size: int = 0
) -> Tensor:
    rows = x.move_axis(axis, -1)
    packing = _get_packing_params(read_scalar(count), 8 * x.dtype.itemsize, bits, radix, group_size)
    if packing["words"] != rows.shape[-1]:
        raise InvalidInput(f"{packing['codes']} codes take {packing['words']} words, not {rows.shape[-1]}")
    result = Tensor.empty((*rows.shape[:-1], packing["codes"]), UINT8)
    launch_kernel("code_packing.unpack", threads=result.size, input=rows, result=result, **packing)
    return result.move_axis(-1, axis)
