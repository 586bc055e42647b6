"""Element type conversions."""

import math

import ml_dtypes

from onnx_wgsl.dtypes import (
    BFLOAT16,
    FLOAT8_E8M0,
    FLOAT16,
    FLOAT32,
    INT2,
    INT4,
    INT32,
    MINIFLOATS,
    UINT2,
    UINT4,
    UINT32,
    DType,
    get_dtype,
    get_storage_type,
)
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply

_ROUNDING_INCREMENTS = {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}  # added to the bits of a float32
_SUB_BYTE_WIDTHS = {INT2: 2, UINT2: 2, INT4: 4, UINT4: 4}
_BIT_CODECS = {FLOAT16: "half", BFLOAT16: "bfloat16"}  # `encode_` and `decode_` functions in arithmetic.wgsl


def convert(x: Tensor, dtype: DType, saturate: int, opset: int, round_mode: str = "up") -> Tensor:
    """ONNX's Cast. `saturate` applies only to the 8-bit floats, and `round_mode` only to FLOAT8E8M0."""
    if dtype not in MINIFLOATS:
        # Negative floats wrap into the unsigned sub-byte types, where WGSL would clamp them.
        return (x.cast(INT32) if dtype in (UINT2, UINT4) else x).cast(dtype)
    if round_mode not in _ROUNDING_INCREMENTS:
        raise InvalidInput(f"round_mode is {round_mode!r}, not 'up', 'down' or 'nearest'")
    limits, has_negative_zero = ml_dtypes.finfo(dtype), not dtype.name.endswith("uz")
    overflow = float(limits.max)
    if limits.bits == 8 and not saturate:
        overflow = math.inf if dtype.name == "float8_e5m2" else math.nan
    result = Tensor.empty(x.shape, dtype)
    launch_kernel(
        "minifloat.power_of_two" if dtype == FLOAT8_E8M0 else "minifloat.nearest_even",
        threads=x.size,
        mantissa_bits=limits.nmant,
        min_exponent=limits.minexp + 127,
        max_magnitude=float(limits.max),
        overflow=overflow,
        infinity=overflow if has_negative_zero or opset >= 24 else math.nan,
        has_negative_zero=has_negative_zero,
        increment=_ROUNDING_INCREMENTS[round_mode],
        result=result,
        x=x.cast(FLOAT32),
    )
    return result


@operator()
def Cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up", opset: int) -> Tensor:
    return convert(x, get_dtype(to), saturate, opset, round_mode)


@operator()
def CastLike(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up", opset: int) -> Tensor:
    return convert(x, like.dtype, saturate, opset, round_mode)


@operator()
def BitCast(x: Tensor, *, to: int) -> Tensor:
    dtype = get_dtype(to)
    if len({_SUB_BYTE_WIDTHS.get(each, 8 * each.itemsize) for each in (x.dtype, dtype)}) > 1:
        raise InvalidInput(f"{x.dtype} and {dtype} differ in width")
    if dtype != x.dtype and not MINIFLOATS.isdisjoint((x.dtype, dtype)):
        raise Unsupported(f"a cast of the bits of {x.dtype} to {dtype} is not implemented")
    if dtype == x.dtype or get_storage_type(dtype).narrow == 0:
        return x.reinterpret(dtype)
    if x.dtype in _BIT_CODECS:
        x = apply(f"encode_{_BIT_CODECS[x.dtype]}", x, dtype=UINT32)
    if dtype in _BIT_CODECS:
        return apply(f"decode_{_BIT_CODECS[dtype]}", x.reinterpret(UINT32), dtype=FLOAT32).reinterpret(dtype)
    return x.cast(dtype)
