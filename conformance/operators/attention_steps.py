"""The computation steps and size generators of the attention operators.

Tensors have the layout [batch, heads, tokens, size].
"""

import math
from typing import Any, NamedTuple

import numpy as np

from conformance.core.dtypes import FLOAT16, Array
from conformance.rounding import Approx
from conformance.rounding.functions import concatenate, exp, limit_probability_error, tanh, where
from conformance.sampling.draw import Draw, Scale
from conformance.sampling.values import Range, ValueRanges

# Most ranges spread the weight over several keys. The wide ones give logits whose exponentials overflow.
_QUERY_RANGES = ValueRanges(
    (
        Range("uniform", -1, 1, 3),
        Range("normal", -3, 3, 6),
        Range("uniform", -12, 12, 2),
        Range("uniform", 9, 11),
    ),
    (),
)
_FLOAT16_QUERY_RANGES = ValueRanges(_QUERY_RANGES.floats[:2], ())
VALUE_RANGES = ValueRanges((Range("ramp", 1, 97), Range("normal", -3, 3, 5), Range("uniform", -120, 120)), ())
_MAX_LOGIT_COUNTS = {Scale.SMALL: 2_000, Scale.TILED: 12_000, Scale.LARGE: 50_000, Scale.HUGE: 1_000_000}


class AttentionSizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int  # excluding the past
    past: int
    size: int
    value_size: int


def draw_head_size(draw: Draw) -> int:
    return (
        draw.choice(16, 32, 64, 80, 128, 20, 33, label="typical_head_size")
        if draw.boolean(0.5 if draw.scale else 0.08, label="has_typical_head_size")
        else draw.integer(1, 9, label="small_head_size")
    )


def draw_sizes(draw: Draw, *, grouped: bool, cross: bool) -> AttentionSizes:
    batch, kv_heads = (
        draw.dimension(empty=False, max_size=3, label="batch_size_and_kv_num_heads") for _ in range(2)
    )
    heads = kv_heads * (draw.dimension(empty=False, max_size=4, label="group_size") if grouped else 1)
    queries, keys = (
        min(length, 4100) for length in draw.dimensions(2, empty=False, label="sequence_lengths")
    )
    capacity = _MAX_LOGIT_COUNTS[draw.scale] // (batch * heads)
    past = (
        0 if draw.boolean(0.15, label="has_empty_past") else draw.integer(1, 5, label="past_sequence_length")
    )
    if not cross or not draw.boolean(0.6, label="is_cross_attention"):
        queries = min(queries, math.isqrt(capacity))
        keys, past = queries, past if keys <= 12 else keys
    size = draw_head_size(draw)
    return AttentionSizes(
        batch,
        heads,
        kv_heads,
        queries,
        keys,
        past,
        size,
        draw_head_size(draw) if draw.boolean(0.35, label="has_value_head_size") else size,
    )


def draw_queries(draw: Draw, *shape: int) -> Array:
    """Draws queries or keys. float16 mostly gets small values, since large logits make the tolerance useless."""
    return draw.tensor(
        shape,
        values=_FLOAT16_QUERY_RANGES
        if draw.dtype == FLOAT16 and not draw.boolean(0.1, label="has_large_logits")
        else _QUERY_RANGES,
        label="query_or_key",
    )


def draw_scale(draw: Draw) -> float | None:
    return draw.optional(draw.choice(0.25, 1.0, 0.03, label="scale"), 0.3, label="has_scale")


def split_heads(x: Approx, heads: Any) -> Approx:
    """Reshapes [batch, tokens, heads * size] to [batch, heads, tokens, size]. A rank-4 `x` is unchanged."""
    if x.ndim == 4:
        return x
    batch, tokens, hidden = x.shape
    return x.reshape(batch, tokens, heads, hidden // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Approx) -> Approx:
    batch, heads, tokens, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * size)


def append_to_past(past: Approx | None, new: Approx) -> Approx:
    return new if past is None else concatenate([past, new], 2)


def repeat_heads(heads: int, x: Approx) -> Approx:
    """Repeats each key or value head of `x` for the adjacent query heads that share it."""
    if heads % x.shape[1]:
        raise ValueError(f"{heads} heads cannot share {x.shape[1]}")
    return x.rearrange(lambda array: array.repeat(heads // x.shape[1], 1))


def compute_logits(query: Approx, key: Approx, scale: float | None) -> Approx:
    """The tolerance admits scaling either operand, both by the square root of `scale`, or the product."""
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    return (query * scale).add_rounding_error(3) @ repeat_heads(query.shape[1], key).transpose(0, 1, 3, 2)


def apply_softcap(logits: Approx, softcap: float) -> Approx:
    return tanh(logits / softcap) * softcap if softcap > 0 else logits


def reshape_per_batch(values: Any) -> Array:
    return np.reshape(values, (-1, 1, 1, 1))


def compute_window_mask(logits: Approx, position: Any, before: int, after: int) -> Array:
    """Returns which keys each query attends to. `position` is the first query's; a negative limit is unbounded."""
    queries, keys = logits.shape[2:]
    offsets = np.arange(keys) - np.arange(queries)[:, None] - reshape_per_batch(position)
    return ((before < 0) | (-offsets <= before)) & ((after < 0) | (offsets <= after))


def compute_weights(logits: Approx, visible: Array | bool = True, sink: Approx | None = None) -> Approx:
    """Returns the softmax over the `visible` keys and the optional `sink` logit. A fully masked row is zero."""
    visible = visible & ~np.isneginf(logits.value)
    maximum = np.max(logits.value, -1, keepdims=True, where=visible, initial=-np.inf)
    shift = Approx.exact(maximum if sink is None else np.maximum(maximum, sink.value), logits.dtype)
    exponentials = where(visible, exp(logits - shift), 0)
    total = exponentials.sum(-1, keepdims=True)
    weights = (exponentials / (total if sink is None else total + exp(sink - shift))).add_rounding_error()
    if not weights.error.max(initial=0) < 1:
        is_defined = np.all(np.isfinite(logits.value + logits.error), -1, keepdims=True, where=visible)
        weights = limit_probability_error(weights, is_defined & np.isfinite(shift.value))
    return where(visible, weights, 0)


def apply_weights(weights: Approx, value: Approx) -> Approx:
    return weights @ repeat_heads(weights.shape[1], value)


def mask_if_uncertain(results: list[Approx], *selectors: Approx | None) -> list[Approx]:
    """Marks `results` undefined if any of `selectors`, which select keys or positions, is inexact."""
    if any(x is not None and x.error.any() for x in selectors):
        return [x.mask_undefined(np.array(True)) for x in results]
    return results
