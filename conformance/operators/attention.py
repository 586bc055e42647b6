"""ONNX's scaled dot-product attention."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from conformance.core.dtypes import BOOL, FLOAT16, FLOAT32, Array
from conformance.operators import attention_steps as steps
from conformance.operators.registry import NodeInvocation, operator
from conformance.rounding import Approx
from conformance.rounding.candidates import AmbiguousApprox
from conformance.rounding.formats import MAX_FINITE
from conformance.rounding.functions import cast, where
from conformance.sampling.draw import Call, Draw, as_int64
from conformance.sampling.values import make_bounded_ranges

_SOFTMAX_EPSILONS = {TensorProto.FLOAT16: 2.0**-10, TensorProto.BFLOAT16: 2.0**-7}


def _draw_mask(draw: Draw, sizes: steps.AttentionSizes, keys: int) -> Array:
    shape = [
        1 if draw.boolean(0.3, label="attn_mask.is_broadcast") else length
        for length in (sizes.batch, sizes.heads)
    ][draw.integer(0, 2, label="attn_mask.omitted_axes") :]
    shape += [sizes.queries, keys]
    if draw.boolean(label="attn_mask.is_boolean"):
        return draw.random_generator(label="boolean_mask").random(shape) < 0.7
    bias = draw.tensor(shape, values=make_bounded_ranges(-3, 3), label="attn_mask")
    if not draw.boolean(0.3, label="has_excluded_keys"):
        return bias
    excluded = draw.random_generator(label="excluded_keys").random(shape) < 0.3
    excluded[..., 0] = False
    return np.where(excluded, draw.dtype.type(draw.choice(-1e4, -np.inf, label="mask_value")), bias)


def draw_attention(draw: Draw) -> Call:
    sizes, is_rank_3 = steps.draw_sizes(draw, grouped=True, cross=True), draw.boolean(label="is_rank_3")
    cache = draw.choice(None, "past", *["lengths"] * (draw.opset >= 24), label="cache")
    keys = sizes.keys + sizes.past * (cache == "past")

    def get_shape(heads: int, tokens: int, size: int) -> tuple[int, ...]:
        return (sizes.batch, tokens, heads * size) if is_rank_3 else (sizes.batch, heads, tokens, size)

    lengths = draw.integers(sizes.batch, 1, keys, label="nonpad_kv_seqlen") if cache == "lengths" else None
    past = (sizes.batch, sizes.kv_heads, sizes.past)
    inputs = [
        steps.draw_queries(draw, *get_shape(sizes.heads, sizes.queries, sizes.size)),
        steps.draw_queries(draw, *get_shape(sizes.kv_heads, sizes.keys, sizes.size)),
        draw.tensor(
            get_shape(sizes.kv_heads, sizes.keys, sizes.value_size), values=steps.VALUE_RANGES, label="V"
        ),
        _draw_mask(
            draw, sizes, max(lengths) if lengths and draw.boolean(0.25, label="has_short_mask") else keys
        )
        if draw.boolean(label="has_attn_mask")
        else None,
        steps.draw_queries(draw, *past, sizes.size) if cache == "past" else None,
        draw.tensor((*past, sizes.value_size), values=steps.VALUE_RANGES, label="past_value")
        if cache == "past"
        else None,
        as_int64(lengths) if lengths else None,
    ]
    causal, mode, has_window_attributes = (
        draw.flag(label="is_causal"),
        draw.optional(draw.integer(0, 3, label="qk_matmul_output_mode"), 0.3, label="has_qk_matmul_output"),
        draw.opset >= 25,
    )
    attributes = {
        "q_num_heads": sizes.heads if is_rank_3 else None,
        "kv_num_heads": sizes.kv_heads if is_rank_3 else None,
        "is_causal": causal,
        "scale": steps.draw_scale(draw),
        "softcap": draw.optional(draw.choice(2.0, 30.0, 0.5, label="softcap"), 0.25, label="has_softcap"),
        "softmax_precision": draw.optional(TensorProto.FLOAT, 0.1, label="softmax_precision"),
        "qk_matmul_output_mode": mode,
        "left_window_size": draw.optional(
            draw.integer(-1, 4, label="left_window_size"), 0.7, label="has_left_window_size"
        )
        if has_window_attributes
        else None,
        "right_window_size": draw.optional(
            draw.integer(-1, 3, label="right_window_size"), 0.7, label="has_right_window_size"
        )
        if has_window_attributes and not causal
        else None,
    }
    present = cache == "past" or (cache is None and draw.boolean(0.2, label="has_present"))
    return Call(inputs, attributes, [True, present, present, mode is not None])


def _compute_weights_at_precision(precision: Any, logits: Approx, visible: Array | bool = True) -> Approx:
    ulps = _SOFTMAX_EPSILONS.get(precision, 0) / logits.epsilon
    if ulps <= 1:
        return steps.compute_weights(logits, visible)
    return steps.compute_weights(logits.add_rounding_error(ulps), visible).add_rounding_error(
        16 * ulps, 2.0**-14
    )


def _admit_lowest_for_infinity(logits: Approx) -> Approx:
    """Runtimes store a masked logit as minus infinity or as the lowest finite value."""
    masked = np.flatnonzero(np.isneginf(logits.value))
    return AmbiguousApprox(
        logits, masked, Approx.exact(np.full(masked.size, -MAX_FINITE[logits.dtype]), logits.dtype)
    )


def _find_causal_mask_fault(invocation: NodeInvocation) -> str | None:
    q, k, _, _, past = (*invocation.inputs, None, None)[:5]
    if not invocation.attributes.get("is_causal") or q is None or k is None or past is None:
        return None
    is_single_query = q.shape[-2] == 1 and k.shape[-2] > 1 and past.shape[2] > 0
    return "it omits the causal mask for a single query with a non-empty past" if is_single_query else None


@operator(draw_attention, cpu_fault=_find_causal_mask_fault)
def Attention(
    q: Approx,
    k: Approx,
    v: Approx,
    mask: Approx | None = None,
    past_key: Approx | None = None,
    past_value: Approx | None = None,
    lengths: Approx | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> list[Approx]:
    key = steps.append_to_past(past_key, steps.split_heads(k, kv_num_heads))
    value = steps.append_to_past(past_value, steps.split_heads(v, kv_num_heads))
    products = steps.compute_logits(steps.split_heads(q, q_num_heads), key, scale)
    logits = capped_logits = steps.apply_softcap(products, softcap)
    queries, keys = logits.shape[2:]
    key_ends = steps.reshape_per_batch(keys if lengths is None else lengths.value)
    position = past_key.shape[2] if past_key is not None else 0 if lengths is None else key_ends - queries
    visible = steps.compute_window_mask(
        logits, position, left_window_size, 0 if is_causal else right_window_size
    )
    visible = visible & (np.arange(keys) < key_ends)
    if mask is not None:
        mask = mask if mask.ndim else mask.broadcast_to([keys])
        visible = visible & (np.arange(keys) < mask.shape[-1])
        padding = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        mask = mask.rearrange(lambda x: np.pad(x, padding)).broadcast_to(logits.shape)
        if mask.dtype == BOOL:
            visible = visible & mask.value
        else:
            logits = logits + cast(mask, q.dtype)
    weights = _compute_weights_at_precision(softmax_precision, logits, visible)
    y = steps.apply_weights(weights, value.with_dtype(q.dtype))
    qk_output = (products, capped_logits, where(visible, logits, -np.inf), weights)[qk_matmul_output_mode]
    if qk_matmul_output_mode == 2:
        qk_output = _admit_lowest_for_infinity(qk_output)
    results = [y if q.ndim == 4 else steps.merge_heads(y), key, value, qk_output]
    return steps.mask_if_uncertain(
        results, lengths, mask if mask is not None and mask.dtype == BOOL else None
    )


def _draw_modifier(draw: Draw, name: str, *ops: str, shape: list[int]) -> GraphProto | None:
    if not draw.boolean(label="has_modifier"):
        return None
    operand = draw.tensor(
        draw.broadcastable_shape(shape, label="modifier.operand.shape"),
        FLOAT32,
        make_bounded_ranges(0.25, 2),
        label="modifier.operand",
    )
    x, y, weight = (f"{name}_{part}" for part in ("in", "out", "operand"))
    declarations = (
        [helper.make_tensor_value_info(value_name, TensorProto.FLOAT, [None] * 4)] for value_name in (x, y)
    )
    nodes = [helper.make_node(draw.choice(*ops, label="modifier.operator"), [x, weight], [y])]
    return helper.make_graph(
        nodes, name, next(declarations), next(declarations), [numpy_helper.from_array(operand, weight)]
    )


def draw_flex_attention(draw: Draw) -> Call:
    sizes = steps.draw_sizes(draw, grouped=True, cross=True)
    inputs = [
        steps.draw_queries(draw, sizes.batch, sizes.heads, sizes.queries, sizes.size),
        steps.draw_queries(draw, sizes.batch, sizes.kv_heads, sizes.keys, sizes.size),
        draw.tensor(
            (sizes.batch, sizes.kv_heads, sizes.keys, sizes.value_size), values=steps.VALUE_RANGES, label="V"
        ),
    ]
    shape = [sizes.heads, *(length if length <= 12 else 1 for length in (sizes.queries, sizes.keys))]
    attributes = {
        "scale": steps.draw_scale(draw),
        "softmax_precision": draw.optional(TensorProto.FLOAT, 0.2, label="softmax_precision"),
        "score_mod": _draw_modifier(draw, "score", "Add", "Mul", shape=shape),
        "prob_mod": _draw_modifier(draw, "prob", "Mul", "Add", shape=shape),
    }
    return Call(inputs, attributes)


@operator(draw_flex_attention, domain="ai.onnx.preview")
def FlexAttention(
    q: Approx,
    k: Approx,
    v: Approx,
    *,
    scale: float | None = None,
    softmax_precision: int | None = None,
    score_mod: GraphProto | None = None,
    prob_mod: GraphProto | None = None,
    run_graph: Callable[..., list[Approx]],
) -> Approx:
    def apply_modifier(x: Approx, modifier: GraphProto | None) -> Approx:
        return x if modifier is None else run_graph(modifier, x)[0]

    dtype = FLOAT16 if softmax_precision == TensorProto.FLOAT16 else FLOAT32
    logits = apply_modifier(cast(steps.compute_logits(q, k, scale), dtype), score_mod)
    weights = apply_modifier(_compute_weights_at_precision(softmax_precision, logits), prob_mod)
    return cast(steps.apply_weights(weights, cast(v, dtype)), q.dtype)
