"""Layers that carry a state from one chunk of a sequence to the next."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.core.dtypes import FLOAT32, Array
from conformance.operators import attention_steps as steps
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding.functions import cast, combine, concatenate, exp, sigmoid
from conformance.rounding.recurrence import run_recurrence
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.values import SMALL_RANGES, STRESS_RANGES, make_bounded_ranges

_MAX_TOKENS = {Scale.SMALL: 6, Scale.TILED: 20, Scale.LARGE: 130, Scale.HUGE: 600}


def draw_linear_attention(draw: Draw) -> Call:
    rule = draw.choice("linear", None, "gated", "delta", "gated_delta", label="rule")
    kv_heads, group = (
        draw.dimension(empty=False, max_size=3, label="kv_heads"),
        draw.dimension(empty=False, max_size=3, label="group"),
    )
    has_v_num_heads = draw.opset >= 29 and draw.boolean(
        0.6, label="has_v_num_heads"
    )  # V, not Q, has more heads than K
    q_heads, heads = (kv_heads, kv_heads * group) if has_v_num_heads else (kv_heads * group, kv_heads)
    batch = draw.dimension(empty=False, max_size=3, label="batch")
    tokens = min(draw.dimensions(1, empty=draw.opset >= 29, label="tokens")[0], _MAX_TOKENS[draw.scale])
    size, value_size = steps.draw_head_size(draw), steps.draw_head_size(draw)
    value_size = min(value_size, max(3000 // (batch * heads * size * (1 + tokens // 16)), 1))
    bound = 1 / 2 ** (size.bit_length() // 2)  # the delta rule is stable for keys of norm at most about 1
    state = (
        draw.tensor(
            (batch, heads, size, value_size),
            draw.choice(draw.dtype, FLOAT32, label="state.dtype"),
            SMALL_RANGES,
            label="state",
        )
        if draw.boolean(label="has_state")
        else None
    )
    gated, delta = ("gated" in (rule or "gated"), "delta" in (rule or "delta"))
    inputs = [
        draw.tensor((batch, tokens, q_heads * size), values=SMALL_RANGES, label="query"),
        draw.tensor((batch, tokens, kv_heads * size), values=make_bounded_ranges(-bound, bound), label="key"),
        draw.tensor((batch, tokens, heads * value_size), values=steps.VALUE_RANGES, label="value"),
        state,
        draw.tensor(
            (batch, tokens, heads * draw.choice(1, size, label="decay.size")),
            values=make_bounded_ranges(-1, 0),
            label="decay",
        )
        if gated
        else None,
        draw.tensor(
            (batch, tokens, draw.choice(heads, 1, label="beta.size")),
            values=make_bounded_ranges(0.1, 1),
            label="beta",
        )
        if delta
        else None,
    ]
    attributes = {
        "q_num_heads": q_heads,
        "kv_num_heads": kv_heads,
        "v_num_heads": heads if has_v_num_heads else None,
        "update_rule": rule,
        "scale": steps.draw_scale(draw),
        "chunk_size": draw.optional(draw.choice(2, 16, label="chunk_size"), 0.15, label="has_chunk_size"),
    }
    return Call(inputs, attributes, 3 if draw.opset >= 29 and draw.boolean(label="has_history_output") else 2)


@operator(draw_linear_attention)
def LinearAttention(
    query: Approx,
    key: Approx,
    value: Approx,
    past_state: Approx | None = None,
    decay: Approx | None = None,
    beta: Approx | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
) -> list[Approx]:
    """Computes in float32 for every input dtype."""
    if update_rule != ("_".join(["gated"] * bool(decay) + ["delta"] * bool(beta)) or "linear"):
        raise ValueError(f"update_rule {update_rule} does not match the decay and beta inputs")
    heads, output_heads = v_num_heads or kv_num_heads, v_num_heads or q_num_heads

    def split_by_token(x: Approx, input_heads: int, target_heads: int = heads) -> Approx:
        """Returns the shape [tokens, batch, heads, 1, size]."""
        split = steps.repeat_heads(target_heads, steps.split_heads(x.with_dtype(FLOAT32), input_heads))
        return split.transpose(2, 0, 1, 3)[..., None, :]

    q, k, v = (
        split_by_token(query, q_num_heads, output_heads),
        split_by_token(key, kv_num_heads),
        split_by_token(value, heads),
    )
    (tokens, batch), size, value_size = q.shape[:2], q.shape[-1], v.shape[-1]
    retention = decay and exp(split_by_token(decay, heads)).transpose(0, 1, 2, 4, 3)
    rate = beta and split_by_token(beta, beta.shape[2])

    def step(token: int, states: Sequence[Approx], _: Sequence[Array]) -> list[Approx]:
        state = states[0] * retention[token] if retention else states[0]
        update = rate[token] * (v[token] - k[token] @ state) if rate else v[token]
        return [state + k[token].transpose(0, 1, 3, 2) * update]

    shape = (batch, heads, size, value_size)
    initial = (past_state or Approx.exact(np.zeros(shape), query.dtype)).reshape(*shape)
    history = combine(
        np.stack, [state for (state,) in run_recurrence(step, [initial.with_dtype(FLOAT32)], tokens)]
    )
    grouped = q.reshape(tokens, batch, heads, output_heads // heads, size)
    read = (grouped @ history[1:]) * (scale or 1 / math.sqrt(size))
    output = read.reshape(tokens, batch, output_heads * value_size).transpose(1, 0, 2)
    history = cast(history, initial.dtype)
    return [cast(output, query.dtype), history[-1], history[1:].transpose(1, 0, 2, 3, 4)]


def draw_causal_conv(draw: Draw) -> Call:
    kernel_size = draw.choice(1, 2, 3, 4, 5, 9, weights=(1, 2, 3, 4, 1, 1), label="kernel_size")
    dilation = (
        draw.optional(draw.integer(1, 3, label="dilation"), 0.8, label="has_dilation")
        if draw.opset >= 29
        else None
    )
    batch = draw.dimension(empty=False, max_size=3, label="batch")
    channels, length = (
        min(dimension, 70_000) for dimension in draw.dimensions(2, empty=False, label="dimensions")
    )
    length *= not (draw.opset >= 29 and draw.allow_empty and draw.boolean(label="is_empty"))
    history = (batch, channels, (kernel_size - 1) * (dilation or 1))
    inputs = [
        draw.tensor((batch, channels, length), values=STRESS_RANGES, label="input"),
        draw.tensor((channels, 1, kernel_size), values=SMALL_RANGES, label="weight"),
        draw.tensor([channels], values=SMALL_RANGES, label="bias")
        if draw.boolean(label="has_bias")
        else None,
        draw.tensor(history, values=SMALL_RANGES, label="past_state")
        if draw.boolean(0.6, label="has_past_state")
        else None,
    ]
    return Call(
        inputs,
        {"activation": draw.choice(None, "silu", "swish", "none", label="activation"), "dilation": dilation},
        2,
    )


@operator(draw_causal_conv)
def CausalConvWithState(
    x: Approx,
    weight: Approx,
    bias: Approx | None = None,
    past_state: Approx | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Approx]:
    (batch, channels, length), kernel_size = x.shape, weight.shape[2]
    history = (batch, channels, (kernel_size - 1) * dilation)
    padded = concatenate([(past_state or x.make_constant(np.zeros(history))).reshape(*history), x], 2)
    windows = padded[..., np.arange(length)[:, None] + dilation * np.arange(kernel_size)]
    y = (windows @ weight.reshape(channels, kernel_size, 1))[..., 0]
    if bias is not None:
        y = y + bias.reshape(channels, 1).add_rounding_error(2)
    return [
        y * sigmoid(y) if {"none": False, "silu": True, "swish": True}[activation] else y,
        padded[..., length:],
    ]
