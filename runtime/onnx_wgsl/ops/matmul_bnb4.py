"""MatMulBnb4: products with weights in the 4-bit formats of bitsandbytes."""

from onnx_wgsl.dtypes import FLOAT32, INT32
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.kernels.concat import concatenate
from onnx_wgsl.kernels.contraction import matmul
from onnx_wgsl.ops.arithmetic import Mod
from onnx_wgsl.ops.gathering import Gather
from onnx_wgsl.registry import MICROSOFT, operator
from onnx_wgsl.tensor import Tensor

_FP4 = [sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]


@operator(domain=MICROSOFT)
def MatMulBnb4(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    """Blocks run across the rows of the [N, K] weights. A byte holds its first code in the high bits."""
    if not transB:
        raise Unsupported("transB = 0 is not implemented")
    if quant_type not in (0, 1) or a.shape[-1:] != (K,) or packed.size != -(-N * K // 2):
        raise InvalidInput(f"quant_type = {quant_type}, K = {K} and N = {N} do not fit the inputs")
    pairs, base = packed.reshape(-1, 1).reinterpret(INT32), Tensor.from_host(16, INT32)
    codes = concatenate(pairs / base, Mod(pairs, base), axis=1).reshape(-1)[: N * K]
    factors = scales.reshape(-1, 1).expand((scales.size, block_size)).reshape(-1)[: N * K]
    weights = Gather(Tensor.from_host(_NF4 if quant_type else _FP4, FLOAT32), codes) * factors
    return matmul(a, weights.reshape(N, K).permute(1, 0))
