"""Arithmetic on broadcast operands."""

from functools import partial, reduce

import ml_dtypes

from onnx_wgsl.dtypes import is_float
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply

for _name in ("Add", "Sub", "Mul", "Div"):
    operator(_name)(partial(apply, _name.lower()))


@operator()
def Mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return apply("rem" if fmod else "floor_mod", a, b)


@operator()
def Pow(base: Tensor, exponent: Tensor) -> Tensor:
    return apply("power", base, exponent)


@operator()
def Sum(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first.widen()).cast(first.dtype)


@operator()
def Mean(first: Tensor, *others: Tensor) -> Tensor:
    total = Sum(first.widen(), *others)
    return apply("div", total, Tensor.from_host(1 + len(others), total.dtype), dtype=first.dtype)


@operator()
def Max(*inputs: Tensor) -> Tensor:
    return reduce(partial(apply, "max"), inputs)


@operator()
def Min(*inputs: Tensor) -> Tensor:
    return reduce(partial(apply, "min"), inputs)


@operator()
def Clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """The bounds are attributes before opset 11. They default to the finite range of the element type."""
    limits = ml_dtypes.finfo(x.dtype) if is_float(x.dtype) else ml_dtypes.iinfo(x.dtype)
    bounds = (limits.min if min is None else min, limits.max if max is None else max)
    kind = x.widen().dtype
    return apply(
        "clip",
        x,
        *(end.reshape() if isinstance(end, Tensor) else Tensor.from_host(end, kind) for end in bounds),
    )
