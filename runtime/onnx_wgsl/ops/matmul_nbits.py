"""MatMulNBits: products with block-quantized weights."""

from typing import Any

from onnx import TensorProto

from onnx_wgsl.device import active_device
from onnx_wgsl.dtypes import FLOAT32, UINT8
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.kernels.contraction import matmul
from onnx_wgsl.launch import GROUP_SIZE, MAX_LOOP_ITERATIONS, launch_kernel
from onnx_wgsl.ops.activations import Swish
from onnx_wgsl.ops.normalization import RMSNormalization
from onnx_wgsl.ops.quantization import Pack
from onnx_wgsl.registry import MICROSOFT, operator
from onnx_wgsl.tensor import Tensor

_MAX_MATVEC_ROWS = 16  # with more rows, dequantizing the weights once is faster
_CHUNK_BITS = 128  # as in quantized_matvec.wgsl
_BIAS, _RESIDUAL = 1, 2  # as in quantized_matvec.wgsl
_SATURATING_LANE_COUNT = 1 << 19  # over all columns; a thread has four columns


@operator(domain=MICROSOFT)
def MatMulNBits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    block_indices: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_scale: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
    epsilon: float = 0,
    gate_half: int | None = None,
) -> Tensor:
    """node_fusion.py adds the parameters that the schema lacks.

    `norm_scale` and `epsilon` are those of an RMS norm of `a`, and `residual` is added to the rounded result.
    With `gate_half`, the result is the SiLU of that half of the columns times the other half.
    """

    def finish(product: Tensor) -> Tensor:
        if gate_half is not None:
            halves = product[..., : N // 2], product[..., N // 2 :]
            product = Swish(halves[gate_half].widen()) * halves[1 - gate_half].widen()
        return product.cast(a.dtype) if residual is None else product.cast(a.dtype) + residual

    if bits not in (2, 4, 8) or weight_prepacked:
        raise Unsupported("only weights of 2, 4 or 8 bits that are not prepacked are implemented")
    if block_size < 16 or block_size.bit_count() != 1 or a.shape[-1:] != (K,):
        raise InvalidInput(
            f"K = {K} and block_size = {block_size} do not fit an input of shape {list(a.shape)}"
        )
    is_matvec = (
        packed.size
        and a.size <= _MAX_MATVEC_ROWS * K
        and bits > 2
        and block_indices is None
        and K * bits % _CHUNK_BITS == block_size * bits % _CHUNK_BITS == 0
        and K * bits // _CHUNK_BITS <= MAX_LOOP_ITERATIONS
    )
    if norm_scale and not (is_matvec and (norm_scale.dtype, norm_scale.shape) == (a.dtype, (K,))):
        (a,), norm_scale = RMSNormalization(a, norm_scale, epsilon=epsilon), None
    if not packed.size:  # an empty tensor means that all weights are zero
        return finish(matmul(a[..., :0], Tensor.empty((0, N), a.dtype), bias))
    blocks = -(-K // block_size)
    zero_point_format = 0 if zeros is None else 1 if zeros.dtype == UINT8 else 2
    codes = packed.reshape(N, blocks, block_size * bits // 8)
    arguments: dict[str, Any] = {
        "bits": bits,
        "blocks": blocks,
        "zero_point_format": zero_point_format,
        "scales": scales.reshape(N, blocks),
        "zeros": zeros and zeros.reshape(N, -(-blocks * bits // 8) if zero_point_format == 1 else blocks),
    }
    if is_matvec:
        arguments |= {"norm_scale": norm_scale, "epsilon": epsilon}
        shape = (*a.shape[:-1], N if gate_half is None else N // 2)
        if bias is None and (residual is None or (residual.dtype, residual.shape) == (a.dtype, shape)):
            return _multiply_packed(a, codes, arguments, residual, _RESIDUAL, gate_half)
        return finish(_multiply_packed(a, codes, arguments, bias and bias.expand([N]), _BIAS, None))
    weights = Tensor.empty((N, K), FLOAT32)
    weights.storage.is_transient = True
    launch_kernel(
        "unpack_weights",
        threads=weights.size,
        depth=K,
        block_size=block_size,
        has_block_indices=block_indices is not None,
        result=weights,
        bytes=codes,
        block_indices=block_indices,
        **arguments,
    )
    return finish(matmul(a, weights.permute(1, 0), bias))


def _multiply_packed(
    a: Tensor,
    codes: Tensor,
    arguments: dict[str, Any],
    addend: Tensor | None,
    addend_kind: int,
    gate_half: int | None,
) -> Tensor:
    (columns, _, block_bytes), depth, bits = codes.shape, a.shape[-1], arguments["bits"]
    rows, chunks, codes = a.size // depth, depth * bits // _CHUNK_BITS, codes.to_dense()
    if codes.storage.packed is None:
        codes = Pack(codes.reshape(-1, 4), bits=8, output_type=TensorProto.UINT32)
    device = active_device.get()
    # A poisoned device alternates, so that every adapter tests both entry points.
    is_direct = (columns + chunks) % 2 if device.poison else device.is_software
    max_lanes = min(1 << max(_SATURATING_LANE_COUNT // columns, 8).bit_length() - 1, GROUP_SIZE)
    lanes = 1 if is_direct else min(max(1 << (chunks - 1).bit_length(), 4), max_lanes)
    row_workgroups = -(-columns * lanes // (4 * GROUP_SIZE))
    gate_start = up_start = 0
    if gate_half is not None:
        columns //= 2
        gate_start, up_start = gate_half * columns, (1 - gate_half) * columns
    result = Tensor.empty((*a.shape[:-1], columns), a.dtype)
    launch_kernel(
        "quantized_matvec.direct" if is_direct else "quantized_matvec.split",
        {
            "CODE": "nibbles" if bits == 4 else "bytes",
            "ZERO": "explicit" if arguments["zeros"] else "implicit",
            "INPUT": "normalized" if arguments["norm_scale"] else "plain",
        },
        workgroups=rows * row_workgroups,
        columns=columns,
        gate_columns=(gate_start, gate_start, up_start, up_start),
        row_workgroups=row_workgroups,
        lanes=lanes,
        chunks=chunks,
        chunk_quads=_CHUNK_BITS // bits // 4,
        block_shift=(8 * block_bytes // _CHUNK_BITS).bit_length() - 1,
        addend_kind=0 if addend is None else addend_kind,
        result=result,
        a=a,
        packed_codes=codes,
        addend=addend,
        **arguments,
    )
    return result
