"""Rotary position embeddings."""

import math

from onnx_wgsl.dtypes import INT64
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.checks import check_shape
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.registry import MICROSOFT, operator
from onnx_wgsl.tensor import Tensor


def _get_batch_and_tokens(x: Tensor) -> tuple[int, int]:
    if x.ndim not in (3, 4):
        raise InvalidInput(f"the input has rank {x.ndim}, not 3 or 4")
    return x.shape[0], x.shape[-2]


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, heads: int, rotary_size: int, interleaved: int
) -> Tensor:
    """`x` is [batch, heads, tokens, size] or [batch, tokens, heads * size]. A `rotary_size` of 0 rotates whole heads.

    `positions` is [batch, tokens], or holds the first token's position, once or per batch entry.
    """
    batch, tokens = _get_batch_and_tokens(x)
    heads = 1 if x.ndim == 4 else heads
    if heads <= 0 or x.shape[-1] % heads:
        raise InvalidInput(f"{x.shape[-1]} columns do not make {heads} heads")
    size, width = x.shape[-1] // heads, check_shape("cos_cache", cos, None, None)[1]
    check_shape("sin_cache", sin, *cos.shape)
    rotary_size = rotary_size or size
    if rotary_size % 2 or not 0 <= rotary_size <= min(size, 2 * width):
        raise InvalidInput(f"cannot turn {rotary_size} of a head's {size} elements by {width} angles")
    advance = positions.ndim < 2
    positions = positions.cast(INT64).to_dense()
    broadcast = (positions.reshape(-1, 1) if advance else positions).expand((batch, tokens))
    result = Tensor.empty(x.shape, x.dtype)
    launch_kernel(
        "rotary",
        threads=result.size,
        head_size=size,
        pairs=rotary_size // 2,
        interleaved=bool(interleaved),
        tokens=tokens,
        token_stride=x.shape[-1],
        batch_stride=math.prod(x.shape[1:]),
        position_strides=broadcast.strides,
        advance=advance,
        cache_width=width,
        result=result,
        x=x,
        cosines=cos,
        sines=sin,
        positions=positions,
    )
    return result


@operator()
def RotaryEmbedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    batch, tokens = _get_batch_and_tokens(x)
    if position_ids is None:
        width = check_shape("cos_cache", cos, None, None, None)[2]
        cos, sin = (
            cache.expand((batch, tokens, width)).reshape(batch * tokens, width) for cache in (cos, sin)
        )
        position_ids = Tensor.arange(batch, INT64) * tokens
    else:
        check_shape("position_ids", position_ids, None, tokens)
    return rotate(x, cos, sin, position_ids, num_heads, rotary_embedding_dim, interleaved)


@operator("RotaryEmbedding", domain=MICROSOFT)
def MicrosoftRotaryEmbedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,  # ONNX Runtime ignores this and `scale`
    scale: float = 1.0,
) -> Tensor:
    _get_batch_and_tokens(x)
    width = check_shape("cos_cache", cos, None, None)[1]
    heads = num_heads or x.shape[-1] // max(2 * width, 1)
    return rotate(x, cos, sin, position_ids, heads, rotary_embedding_dim or 2 * width, interleaved)
