"""Rotary position embeddings."""

from typing import Any

import numpy as np

from conformance.core.dtypes import INT64, Array
from conformance.operators.attention_steps import VALUE_RANGES, mask_if_uncertain, merge_heads, split_heads
from conformance.operators.registry import MICROSOFT, operator
from conformance.rounding import Approx
from conformance.rounding.functions import combine, concatenate
from conformance.sampling.draw import Call, Draw, as_int64
from conformance.sampling.values import make_bounded_ranges


def draw_caches(draw: Draw, *shape: int) -> list[Array]:
    return [draw.tensor(shape, values=make_bounded_ranges(-1, 1), label="rotary_cache") for _ in range(2)]


def _draw_input(draw: Draw) -> tuple[Array, int, dict[str, Any]]:
    """Returns the input, the number of rotated pairs, and the attributes."""
    batch, heads, tokens, half_size = draw.dimensions(4, empty=False, label="shape")
    pairs = (
        draw.integer(1, half_size, label="rotary_embedding_dim")
        if draw.boolean(0.35, label="is_partial")
        else None
    )
    is_rank_3 = draw.boolean(label="is_rank_3")
    shape = (batch, tokens, heads * 2 * half_size) if is_rank_3 else (batch, heads, tokens, 2 * half_size)
    attributes = {
        "interleaved": draw.flag(label="interleaved"),
        "rotary_embedding_dim": pairs and 2 * pairs,
        "num_heads": heads,
    }
    return draw.tensor(shape, values=VALUE_RANGES, label="X"), pairs or half_size, attributes


def draw_rotary(draw: Draw) -> Call:
    x, pairs, attributes = _draw_input(draw)
    if x.ndim == 4 and not draw.boolean(0.3, label="has_num_heads"):
        del attributes["num_heads"]
    batch, tokens = x.shape[0], x.shape[-2]
    if draw.boolean(0.3, label="omits_position_ids"):
        return Call([x, *draw_caches(draw, batch, tokens, pairs)], attributes)
    rows = tokens + draw.integer(0, 6, label="cache_margin")
    positions = draw.tensor((batch, tokens), INT64, make_bounded_ranges(0, rows - 1), label="position_ids")
    return Call([x, *draw_caches(draw, rows, pairs), positions], attributes)


def draw_microsoft_rotary(draw: Draw) -> Call:
    x, pairs, attributes = _draw_input(draw)
    if attributes["rotary_embedding_dim"] is None and not draw.boolean(label="has_num_heads"):
        del attributes["num_heads"]
    batch, tokens, margin = x.shape[0], x.shape[-2], draw.integer(0, 6, label="cache_margin")
    if draw.boolean(label="has_position_for_each_token"):
        positions = draw.tensor(
            (batch, tokens), INT64, make_bounded_ranges(0, tokens + margin - 1), label="position_ids"
        )
    else:
        positions = as_int64([draw.integer(0, margin, label="position_offset")])
    return Call([x, positions, *draw_caches(draw, tokens + margin, pairs)], attributes)


def rotate_pairs(x: Approx, cos: Approx, sin: Approx, interleaved: int) -> Approx:
    """`x` is [batch, heads, tokens, size]; `cos` and `sin` are [batch, tokens, pairs]."""
    pairs, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    rotated = x[..., : 2 * pairs]
    real, imaginary = (
        (rotated[..., ::2], rotated[..., 1::2]) if interleaved else (x[..., :pairs], rotated[..., pairs:])
    )
    parts = [cos * real - sin * imaginary, sin * real + cos * imaginary]
    stacked = combine(lambda arrays: np.stack(arrays, -1 if interleaved else -2), parts)
    return concatenate([stacked.reshape(*x.shape[:3], 2 * pairs), x[..., 2 * pairs :]], 3)


def gather_cache_rows(cache: Approx, positions: Array) -> Approx:
    if (positions < 0).any():
        raise ValueError("position_ids must be non-negative")
    return cache[positions]


@operator(draw_rotary)
def RotaryEmbedding(
    x: Approx,
    cos: Approx,
    sin: Approx,
    positions: Approx | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Approx]:
    heads = split_heads(x, num_heads)
    if 2 * cos.shape[-1] != (rotary_embedding_dim or heads.shape[3]):
        raise ValueError("cos_cache and sin_cache must have one column for each rotated pair")
    if positions is not None:
        cos, sin = gather_cache_rows(cos, positions.value), gather_cache_rows(sin, positions.value)
    y = rotate_pairs(heads, cos, sin, interleaved)
    return mask_if_uncertain([y if x.ndim == 4 else merge_heads(y)], positions)


@operator(draw_microsoft_rotary, "RotaryEmbedding", domain=MICROSOFT)
def MicrosoftRotaryEmbedding(
    x: Approx,
    positions: Approx,
    cos: Approx,
    sin: Approx,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> list[Approx]:
    """The CPU kernel ignores `is_packed_batching` and `scale`."""
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + np.arange(x.shape[-2])
    rotary_size = rotary_embedding_dim or 2 * cos.shape[1]
    heads = num_heads or x.shape[-1] // rotary_size
    return RotaryEmbedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_size
    )
