"""GroupQueryAttention: decoder attention with a KV cache whose length differs between sequences."""

import numpy as np

from conformance.core.dtypes import INT32, INT64, Array
from conformance.operators import attention_steps as steps
from conformance.operators.fused_attention import draw_attention_bias, split_qkv
from conformance.operators.registry import MICROSOFT, operator
from conformance.operators.rotary import draw_caches, gather_cache_rows, rotate_pairs
from conformance.rounding import Approx
from conformance.rounding.functions import where
from conformance.sampling.draw import Call, Draw
from conformance.sampling.values import make_bounded_ranges


def _draw_lengths(draw: Draw, sizes: steps.AttentionSizes) -> tuple[steps.AttentionSizes, list[int]]:
    """Draws a prefill, a decode step or a chunk for one sequence. The lengths include the new tokens."""
    phase = draw.choice("prompt", "token", "chunk", weights=(2, 2, 1), label="phase")
    if phase == "prompt":
        sizes = sizes._replace(past=0)
    else:
        sizes = sizes._replace(past=sizes.past + 1, **({"queries": 1} if phase == "token" else {"batch": 1}))
    total = sizes.past + sizes.queries
    lengths = [
        draw.integer(1, total, label="seqlens_k") if draw.boolean(0.4, label="is_padded") else total
        for _ in range(sizes.batch)
    ]
    lengths[draw.integer(0, sizes.batch - 1, label="longest_sequence")] = total
    return sizes, lengths


def draw_group_query_attention(draw: Draw) -> Call:
    sizes, lengths = _draw_lengths(draw, steps.draw_sizes(draw, grouped=True, cross=False))
    rotary, total = draw.boolean(0.35, label="do_rotary"), max(lengths)
    size = draw.choice(1, 2, 3, 4, 8, weights=(8, 3, 1, 1, 1), label="head_size") * (16 if rotary else 8)
    tokens = (sizes.batch, sizes.queries)
    if draw.boolean(0.3, label="is_packed_qkv"):
        inputs: list[Array | None] = [
            steps.draw_queries(draw, *tokens, (sizes.heads + 2 * sizes.kv_heads) * size),
            None,
            None,
        ]
    else:
        inputs = [steps.draw_queries(draw, *tokens, heads * size) for heads in (sizes.heads, sizes.kv_heads)]
        inputs.append(draw.tensor((*tokens, sizes.kv_heads * size), values=steps.VALUE_RANGES, label="value"))
    past = (
        sizes.batch,
        sizes.kv_heads,
        total + draw.integer(0, 3, label="cache_margin")
        if draw.boolean(0.3, label="has_shared_buffer")
        else sizes.past,
        size,
    )
    has_past = sizes.past > 0 or draw.boolean(0.7, label="has_past")
    inputs += (
        [steps.draw_queries(draw, *past), draw.tensor(past, values=steps.VALUE_RANGES, label="past_value")]
        if has_past
        else [None, None]
    )
    inputs += [np.array(lengths, INT32) - 1, np.array([total], INT32)]
    if rotary:
        rows = total + draw.integer(0, 4, label="rotary_cache_margin")
        inputs += draw_caches(
            draw, rows, size // 2 - 8 * draw.integer(0, min(size // 16 - 1, 1), label="is_partial_rotary")
        )
        inputs.append(
            draw.tensor(tokens, INT64, make_bounded_ranges(0, rows - 1), label="position_ids")
            if sizes.past and draw.boolean(0.3, label="has_position_ids")
            else None
        )
    else:
        inputs += [None] * 3
    inputs.append(draw_attention_bias(draw, sizes, total))
    inputs.append(
        draw.tensor([sizes.heads], values=make_bounded_ranges(-2, 3), label="head_sink")
        if draw.boolean(0.15, label="has_head_sink")
        else None
    )
    causal = draw.choice(None, 0, weights=(9, 1), label="causal")
    attributes = {
        "num_heads": sizes.heads,
        "kv_num_heads": sizes.kv_heads,
        "causal": causal,
        "scale": steps.draw_scale(draw),
        "softcap": draw.optional(draw.choice(2.0, 30.0, 0.5, label="softcap"), 0.2, label="has_softcap"),
        "local_window_size": draw.optional(
            draw.integer(1, 6, label="local_window_size"), 0.3, label="has_local_window_size"
        )
        if causal is None
        else None,
        "smooth_softmax": draw.optional(1, 0.12, label="smooth_softmax"),
        "do_rotary": 1 if rotary else None,
        "rotary_interleaved": draw.flag(label="rotary_interleaved") if rotary else None,
    }
    return Call(inputs, attributes, 3)


def _compute_present(past: Approx | None, new: Approx, capacity: int, starts: Array) -> Approx:
    """Returns each sequence's past, with `new` written at index `starts`. Later rows are arbitrary."""
    joined, rows = steps.append_to_past(past, new), np.arange(capacity)[:, None]
    past_length = joined.shape[2] - new.shape[2]
    if (starts > past_length).any():
        raise ValueError("seqlens_k exceeds the length of past_key")
    source = np.minimum(np.where(rows < starts, rows, rows - starts + past_length), joined.shape[2] - 1)
    return joined.rearrange(lambda x: np.take_along_axis(x, source, 2))


@operator(draw_group_query_attention, domain=MICROSOFT)
def GroupQueryAttention(
    q: Approx,
    k: Approx | None,
    v: Approx | None,
    past_key: Approx | None,
    past_value: Approx | None,
    seqlens_k: Approx,
    total_sequence_length: Approx,
    cos: Approx | None = None,
    sin: Approx | None = None,
    position_ids: Approx | None = None,
    attention_bias: Approx | None = None,
    head_sink: Approx | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    qk_output: int = 0,
) -> list[Approx]:
    """Rows after a sequence's end are padding. ONNX Runtime's own prefill cases have seqlens_k too large by 1."""
    if k is None or v is None:
        size = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = split_qkv(q, [num_heads * size, kv_num_heads * size, kv_num_heads * size])
    query, key, value = (
        steps.split_heads(q, num_heads),
        steps.split_heads(k, kv_num_heads),
        steps.split_heads(v, kv_num_heads),
    )
    tokens, total = query.shape[2], total_sequence_length.value.item()
    capacity = max(total, 0 if past_key is None else past_key.shape[2])
    ends = steps.reshape_per_batch(seqlens_k.value.reshape(query.shape[0])) + 1
    if key.shape[2] != tokens or not ((ends > 0) & (ends <= capacity + 1)).all():
        raise ValueError("key or seqlens_k is inconsistent with query and total_sequence_length")
    ends = np.minimum(ends, tokens if tokens == total else capacity)
    starts = np.maximum(ends - tokens, 0)
    token_positions = starts + np.arange(tokens)[:, None]
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary requires cos_cache and sin_cache")
        positions = token_positions[:, 0, :, 0]
        if position_ids is not None:
            positions = positions + position_ids.value.flat[0] if tokens == total else position_ids.value
        angles = gather_cache_rows(cos, positions), gather_cache_rows(sin, positions)
        query, key = (rotate_pairs(x, *angles, rotary_interleaved) for x in (query, key))
    is_filled = np.arange(capacity)[:, None] < ends
    key, value = (
        where(is_filled, _compute_present(past, new, capacity, starts), 0)
        for past, new in ((past_key, key), (past_value, value))
    )
    key_count = int(ends.max())
    logits = steps.apply_softcap(steps.compute_logits(query, key[:, :, :key_count], scale or None), softcap)
    if attention_bias is not None:
        logits = logits + attention_bias[..., :key_count]
    visible = steps.compute_window_mask(logits, starts, local_window_size - 1, 0 if causal else -1) & (
        np.arange(key_count) < ends
    )
    sink = (
        head_sink.reshape(num_heads, 1, 1)
        if head_sink
        else q.make_constant(0)
        if smooth_softmax == 1
        else None
    )
    y = steps.apply_weights(steps.compute_weights(logits, visible, sink), value[:, :, :key_count])
    results = [
        steps.merge_heads(y.mask_undefined(token_positions >= ends)),
        *(x.mask_undefined(~is_filled) for x in (key, value)),
    ]
    return steps.mask_if_uncertain(results, seqlens_k, total_sequence_length, position_ids)
