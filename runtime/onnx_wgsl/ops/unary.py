"""Unary elementwise operators."""

from functools import partial

from onnx_wgsl.dtypes import BOOL, FLOAT32, is_float
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply

# Each maps the shader library function of the same name.
for _name in (
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "Sigmoid", "Softplus", "Softsign", "Mish"),
):
    operator(_name)(partial(apply, _name.lower()))


@operator()
def Erf(x: Tensor) -> Tensor:
    """Opset 9 takes integers too."""
    return apply("erf", x) if is_float(x.dtype) else apply("erf", x.cast(FLOAT32)).cast(x.dtype)


@operator()
def IsNaN(x: Tensor) -> Tensor:
    return apply("is_nan", x, dtype=BOOL)


@operator()
def IsInf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return apply("is_infinite", x, dtype=BOOL, alpha=detect_negative, beta=detect_positive)
