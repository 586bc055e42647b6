"""Comparisons, selection, and operations on booleans and bits."""

from functools import partial

from onnx_wgsl.dtypes import BOOL, UINT32, UINT64, get_bits_type
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply

for _name in ("And", "Or", "Xor", "Not"):
    for _prefix in ("", "Bitwise"):
        operator(_prefix + _name)(partial(apply, f"bit_{_name.lower()}"))


@operator()
def Equal(a: Tensor, b: Tensor) -> Tensor:
    return apply("equal", a, b, dtype=BOOL)


@operator()
def Less(a: Tensor, b: Tensor) -> Tensor:
    return apply("less", a, b, dtype=BOOL)


@operator()
def LessOrEqual(a: Tensor, b: Tensor) -> Tensor:
    return apply("less_or_equal", a, b, dtype=BOOL)


@operator()
def Greater(a: Tensor, b: Tensor) -> Tensor:
    return Less(b, a)


@operator()
def GreaterOrEqual(a: Tensor, b: Tensor) -> Tensor:
    return LessOrEqual(b, a)


@operator()
def Where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    bits = UINT32 if get_bits_type(x.dtype) == "u32" else UINT64
    return apply("choose", x.reinterpret(bits), y.reinterpret(bits), condition, stored_dtype=x.dtype)


@operator()
def BitShift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    if direction not in ("LEFT", "RIGHT"):
        raise InvalidInput(f"direction is {direction!r}, not 'LEFT' or 'RIGHT'")
    return apply(f"bit_shift_{direction.lower()}", x, y)
