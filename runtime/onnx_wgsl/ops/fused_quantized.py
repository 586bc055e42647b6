"""The operators that ONNX Runtime's quantiser and optimiser write around quantized tensors."""

from collections.abc import Callable
from itertools import batched

from onnx import helper

from onnx_wgsl.dtypes import FLOAT32, DType
from onnx_wgsl.kernels.concat import concatenate
from onnx_wgsl.kernels.reduce import compute_mean
from onnx_wgsl.ops.activations import LeakyRelu
from onnx_wgsl.ops.quantization import DequantizeLinear, DynamicQuantizeLinear, QuantizeLinear
from onnx_wgsl.ops.quantized_products import MatMulInteger
from onnx_wgsl.registry import MICROSOFT, operator
from onnx_wgsl.tensor import Tensor, apply


def _quantize(x: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor:
    return QuantizeLinear(x, scale, zero_point, output_dtype=helper.np_dtype_to_tensor_dtype(dtype))


def _map_codes(
    function: Callable[..., Tensor], scale: Tensor, zero_point: Tensor | None, *operands: Tensor
) -> Tensor:
    """`operands` are the codes, scale and zero point of each argument of `function`."""
    arguments = (DequantizeLinear(*triple) for triple in batched(operands, 3))
    return _quantize(function(*arguments), scale, zero_point, operands[0].dtype)


def _register_map(name: str, function: str, operand_count: int) -> None:
    @operator(name, domain=MICROSOFT)
    def run(*inputs: Tensor) -> Tensor:
        scale, zero_point = (*inputs[3 * operand_count :], None)[:2]
        assert scale is not None
        return _map_codes(lambda *x: apply(function, *x), scale, zero_point, *inputs[: 3 * operand_count])


_register_map("QLinearAdd", "add", 2)
_register_map("QLinearMul", "mul", 2)
_register_map("QLinearSigmoid", "sigmoid", 1)


@operator(domain=MICROSOFT)
def QLinearLeakyRelu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _map_codes(lambda values: LeakyRelu(values, alpha=alpha), scale, zero, x, x_scale, x_zero)


@operator(domain=MICROSOFT)
def QLinearGlobalAveragePool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    axes = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    return _map_codes(lambda values: compute_mean(values, axes, True), scale, zero, x, x_scale, x_zero)


@operator(domain=MICROSOFT)
def QLinearConcat(scale: Tensor, zero_point: Tensor, *operands: Tensor, axis: int) -> Tensor:
    return _map_codes(lambda *parts: concatenate(*parts, axis=axis), scale, zero_point, *operands)


@operator(domain=MICROSOFT)
def MatMulIntegerToFloat(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    factor = a_scale.reshape().widen() * (b_scale.reshape() if b_scale.size == 1 else b_scale)
    product = MatMulInteger(a, b, a_zero, b_zero).cast(FLOAT32) * factor
    return (product if bias is None else product + bias).cast(a_scale.dtype)


@operator(domain=MICROSOFT)
def DynamicQuantizeMatMul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, a_scale, a_zero = DynamicQuantizeLinear(a)
    return MatMulIntegerToFloat(codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator(domain=MICROSOFT)
def QGemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = MatMulInteger(a.permute(1, 0) if transA else a, b.permute(1, 0) if transB else b, a_zero, b_zero)
    result = (sums if c is None else sums + c).cast(FLOAT32) * (
        a_scale.reshape() * b_scale.reshape(-1) * alpha
    )
    return result if scale is None else QuantizeLinear(result, scale, zero)
