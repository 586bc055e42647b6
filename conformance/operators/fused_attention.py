"""The com.microsoft attention operators, as defined by ONNX Runtime's documentation and CPU kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.core.dtypes import INT32, Array
from conformance.operators import attention_steps as steps
from conformance.operators.registry import MICROSOFT, operator
from conformance.rounding import Approx
from conformance.rounding.functions import combine, where
from conformance.sampling.draw import Call, Draw
from conformance.sampling.values import SMALL_RANGES, make_bounded_ranges


def draw_attention_bias(draw: Draw, sizes: steps.AttentionSizes, keys: int) -> Array | None:
    if not draw.boolean(0.3, label="has_attention_bias"):
        return None
    shape = (
        *(
            1 if draw.boolean(0.4, label="attention_bias.is_broadcast") else length
            for length in (sizes.batch, sizes.heads)
        ),
        sizes.queries,
        keys,
    )
    return draw.tensor(shape, values=make_bounded_ranges(-3, 3), label="attention_bias")


def _draw_padding_mask(
    draw: Draw, sizes: steps.AttentionSizes, keys: int, *, causal: int | None, starts: bool
) -> Array | None:
    """Draws a key padding mask that leaves each query at least one key."""
    if not draw.boolean(0.25, label="has_mask"):
        return None
    if draw.boolean(0.6, label="mask.is_dense"):
        mask = (
            draw.random_generator(label="mask").random(
                (sizes.batch, sizes.queries, keys)
                if draw.boolean(0.4, label="mask.is_rank_3")
                else (sizes.batch, keys)
            )
            < 0.6
        )
        mask[..., 0] |= ~mask.any(-1) | bool(causal)
        return mask.astype(INT32)
    ends = draw.integers(sizes.batch, 1, keys, label="mask.ends")
    if starts and not causal and draw.boolean(0.7, label="mask.has_starts"):
        ends += [draw.integer(0, end - 1, label="mask.starts") for end in ends]
    return np.array(ends, INT32)


def _draw_attributes(draw: Draw, sizes: steps.AttentionSizes) -> dict[str, Any]:
    return {
        "num_heads": sizes.heads,
        "scale": steps.draw_scale(draw),
        "mask_filter_value": draw.optional(
            draw.choice(-2.0, -5e4, label="mask_filter_value"), 0.2, label="has_mask_filter_value"
        ),
        "unidirectional": draw.flag(label="unidirectional") if sizes.queries == sizes.keys else None,
    }


def draw_multi_head_attention(draw: Draw) -> Call:
    sizes = steps.draw_sizes(draw, grouped=False, cross=True)
    attributes = _draw_attributes(draw, sizes)
    form = draw.choice("plain", "past", "present", "split", weights=(4, 4, 1, 1.5), label="form")
    keys, has_split_heads = sizes.keys + sizes.past * (form == "past"), form == "split"
    sizes = sizes if form == "plain" else sizes._replace(value_size=sizes.size)

    def get_shape(size: int) -> tuple[int, ...]:
        return (
            (sizes.batch, sizes.heads, sizes.keys, size)
            if has_split_heads
            else (sizes.batch, sizes.keys, sizes.heads * size)
        )

    has_bias, past = draw.boolean(0.4, label="has_bias"), (sizes.batch, sizes.heads, sizes.past, sizes.size)
    inputs = [
        steps.draw_queries(draw, sizes.batch, sizes.queries, sizes.heads * sizes.size),
        steps.draw_queries(draw, *get_shape(sizes.size)),
        draw.tensor(get_shape(sizes.value_size), values=steps.VALUE_RANGES, label="value"),
        draw.tensor(
            [sizes.heads * (2 * sizes.size + sizes.value_size)],
            values=make_bounded_ranges(-1, 1),
            label="bias",
        )
        if has_bias
        else None,
        _draw_padding_mask(draw, sizes, keys, causal=attributes["unidirectional"], starts=False),
        draw_attention_bias(draw, sizes, keys),
        steps.draw_queries(draw, *past) if form == "past" else None,
        draw.tensor(past, values=steps.VALUE_RANGES, label="past_value") if form == "past" else None,
    ]
    return Call(inputs, attributes, 3 if form in ("past", "present") else 1)


def draw_projected_attention(draw: Draw) -> Call:
    sizes, input_size = steps.draw_sizes(draw, grouped=False, cross=False), steps.draw_head_size(draw)
    attributes, has_equal_head_sizes = _draw_attributes(draw, sizes), sizes.size == sizes.value_size
    past = has_equal_head_sizes and draw.boolean(0.3, label="has_past")
    keys, widths = (
        sizes.keys + sizes.past * past,
        [sizes.heads * size for size in (sizes.size, sizes.size, sizes.value_size)],
    )
    inputs = [
        steps.draw_queries(draw, sizes.batch, sizes.queries, input_size),
        draw.tensor(
            (input_size, sum(widths)),
            values=make_bounded_ranges(*((-1, 1) if input_size <= 9 else (-0.25, 0.25))),
            label="weights",
        ),
        draw.tensor([sum(widths)], values=make_bounded_ranges(-1, 1), label="bias"),
        _draw_padding_mask(draw, sizes, keys, causal=attributes["unidirectional"], starts=True),
        draw.tensor((2, sizes.batch, sizes.heads, sizes.past, sizes.size), values=SMALL_RANGES, label="past")
        if past
        else None,
        None if past else draw_attention_bias(draw, sizes, keys),
    ]
    attributes["qkv_hidden_sizes"] = (
        draw.optional(widths, 0.2, label="qkv_hidden_sizes") if has_equal_head_sizes else widths
    )
    return Call(
        inputs,
        attributes,
        2 if past or (has_equal_head_sizes and draw.boolean(0.2, label="has_present")) else 1,
    )


def split_qkv(x: Approx, widths: Sequence[int]) -> list[Approx]:
    """Splits the last axis into query, key and value, with the sizes in `widths`."""
    first, second, third = widths
    if first + second + third != x.shape[-1]:
        raise ValueError(f"{x.shape[-1]} columns do not split into {list(widths)}")
    return [x[..., :first], x[..., first : first + second], x[..., first + second :]]


def _decode_padding_mask(mask: Array, batch: int, keys: int) -> Array:
    if mask.ndim > 1:
        return mask.reshape(batch, 1, -1, keys) > 0
    starts = mask[batch:] if mask.size == 2 * batch else 0
    return (np.arange(keys) >= steps.reshape_per_batch(starts)) & (
        np.arange(keys) < steps.reshape_per_batch(mask[:batch])
    )


@operator(draw_multi_head_attention, domain=MICROSOFT)
def MultiHeadAttention(
    q: Approx,
    k: Approx,
    v: Approx,
    bias: Approx | None = None,
    mask: Approx | None = None,
    attention_bias: Approx | None = None,
    past_key: Approx | None = None,
    past_value: Approx | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> list[Approx]:
    """The past is ignored without present outputs. A query with only masked keys is undefined: kernels differ."""
    query, key, value = (steps.split_heads(x, num_heads) for x in (q, k, v))
    if bias is not None:
        widths = [num_heads * x.shape[3] for x in (query, key, value)]
        biases = [part.reshape(num_heads, 1, -1) for part in split_qkv(bias, widths)]
        query = query + biases[0]
        if k.ndim == 3:
            key, value = key + biases[1], value + biases[2]
    new_keys = key.shape[2]
    if outputs > 1:
        key, value = steps.append_to_past(past_key, key), steps.append_to_past(past_value, value)
    logits = steps.compute_logits(query, key, scale or None)
    batch, _, queries, keys = logits.shape
    if attention_bias is not None:
        logits = logits + attention_bias[..., :keys]
    attended = visible = steps.compute_window_mask(
        logits, keys - new_keys, -1, 0 if unidirectional and queries > 1 else -1
    )
    if mask is not None:
        unpadded = _decode_padding_mask(mask.value, batch, keys)
        logits, attended = where(unpadded, logits, logits + mask_filter_value), visible & unpadded
    attended = attended & ~np.isneginf(logits.value)
    y = steps.apply_weights(steps.compute_weights(logits, visible), value).mask_undefined(
        np.asarray(~attended.any(-1, keepdims=True))
    )
    return steps.mask_if_uncertain([steps.merge_heads(y), key, value], mask)


@operator(draw_projected_attention, "Attention", domain=MICROSOFT)
def ProjectedAttention(
    x: Approx,
    weights: Approx,
    bias: Approx | None = None,
    mask: Approx | None = None,
    past: Approx | None = None,
    attention_bias: Approx | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    outputs: int,
    **attributes: Any,
) -> list[Approx]:
    projected = x @ weights if bias is None else x @ weights + bias.add_rounding_error(2)
    q, k, v = split_qkv(projected, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    cache = (None, None) if past is None else (past[0], past[1])
    y, key, value = MultiHeadAttention(q, k, v, None, mask, attention_bias, *cache, outputs=3, **attributes)
    return [y] if outputs < 2 else [y, combine(np.stack, [key, value])]
