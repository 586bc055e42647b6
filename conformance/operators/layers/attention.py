"""Attention layers, with their masks, rotary embeddings and KV caches."""

import math
from typing import NamedTuple

import numpy as np
from onnx import helper

from conformance.core.dtypes import INT32, INT64, Array
from conformance.operators.layers.normalization import add_decomposed_layer_norm
from conformance.operators.registry import layer, pattern
from conformance.sampling.draw import Scale
from conformance.sampling.layers import NORMAL_RANGES, LayerBuilder, Symbol
from conformance.sampling.values import make_bounded_ranges

_UNIT_RANGES = make_bounded_ranges(-1, 1)


class _Step(NamedTuple):
    """One run of a decoder: a prompt, or tokens that follow a past."""

    batch: int
    heads: int
    kv_heads: int
    head_size: int
    length: int
    past_length: int

    @property
    def total_length(self) -> int:
        return self.past_length + self.length


def _draw_step(graph: LayerBuilder, *, is_grouped: bool) -> _Step:
    batch, heads, length, size = graph.draw_head_shape()
    groups = [group for group in (1, 2, 3, 4, 8) if heads % group == 0] if is_grouped else [1]
    kv_heads = heads // graph.draw_size(groups, heads, label="group_size")
    phase = graph.draw.choice("prompt", "token", "chunk", weights=(3, 4, 1), label="phase")
    if phase == "prompt" or graph.draw.scale == Scale.HUGE:
        return _Step(batch, heads, kv_heads, size, length, Symbol(0, "past_length"))
    batch, length = (batch, Symbol(1, "sequence_length")) if phase == "token" else (1, length)
    past_length = graph.draw_length(4 * graph.budget / batch / heads / max(size, length), label="past_length")
    return _Step(batch, heads, kv_heads, size, length, past_length)


def _draw_qkv(graph: LayerBuilder, step: _Step) -> list[str | None]:
    return [
        graph.draw_input([step.batch, step.length, heads * step.head_size], NORMAL_RANGES, label=name)
        for name, heads in (("query", step.heads), ("key", step.kv_heads), ("value", step.kv_heads))
    ]


def _draw_cache(graph: LayerBuilder, step: _Step, capacity: int) -> list[str]:
    shape = [step.batch, step.kv_heads, capacity, step.head_size]
    return [graph.draw_input(shape, NORMAL_RANGES, label=name) for name in ("past_key", "past_value")]


def _draw_visibility(
    graph: LayerBuilder, batch: int, queries: int, keys: int, *, allow_empty_rows: bool
) -> Array:
    """Draws a [batch, 1, queries, keys] mask: causal, padded or both. Left padding leaves causal rows empty."""
    kinds = ("causal", "padded", "causal, padded", *["causal, left-padded"] * 3 * allow_empty_rows)
    kind, positions = graph.draw.choice(*kinds, label="mask.kind"), np.arange(keys)
    is_visible = np.ones((batch, 1, queries, keys), bool)
    if "causal" in kind:
        is_visible &= positions <= np.arange(keys - queries, keys)[:, None]
    if "padded" in kind:
        lengths = np.reshape(graph.draw.integers(batch, 1, keys, label="mask.lengths"), (-1, 1, 1, 1))
        is_visible &= positions >= keys - lengths if "left" in kind else positions < lengths
    return is_visible


def _draw_additive_mask(graph: LayerBuilder, batch: int, queries: int, keys: int) -> str:
    """In float16 the lowest value plus a negative score overflows, so no row is masked in full."""
    fill = graph.draw.choice(-1e4, float(np.finfo(graph.draw.dtype).min), -math.inf, label="mask.fill")
    mask = np.where(_draw_visibility(graph, batch, queries, keys, allow_empty_rows=False), 0, fill)
    return graph.add_activation(mask.astype(graph.draw.dtype), [batch, 1, queries, keys])


@layer("Softmax", weight=6, min_opset=13, huge=None)
def build_masked_softmax(graph: LayerBuilder) -> None:
    batch, heads, length, _ = graph.draw_head_shape()
    shape = [batch, heads, length, length]
    scores = graph.draw.tensor(shape, values=NORMAL_RANGES, label="scores")
    lowest = float(np.finfo(scores.dtype).min)
    fill = graph.draw.choice(lowest, -math.inf, -1e4, weights=(3, 1, 1), label="mask.fill")
    is_visible = _draw_visibility(graph, batch, length, length, allow_empty_rows=math.isfinite(fill))
    graph.add_operator(
        graph.add_activation(np.where(is_visible, scores, scores.dtype.type(fill)), shape), axis=-1
    )


@layer("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "LogCumSumExp", min_opset=13)
def build_class_scores(graph: LayerBuilder) -> None:
    """Over the classes of each token or pixel."""
    shape = graph.draw_activation_shape()
    graph.add_operator(graph.draw_input(shape), axis=-1 if len(shape) == 3 else 1)


@layer("ArgMax", "TopK", "Softmax", "LogSoftmax", "ReduceMax", weight=1, huge=None, is_large=True)
def build_token_selection(graph: LayerBuilder) -> None:
    """The last step of a decoder: a few very long rows."""
    *_, vocabulary_size = shape = graph.draw_logits_shape()
    logits = graph.draw_input(shape)
    if graph.op == "TopK":
        k = graph.draw_size((1, 5, 40, 50), vocabulary_size, label="k")
        graph.add_operator(logits, [k], axis=-1, outputs=2)
    elif graph.op == "ReduceMax":
        graph.add_operator(logits, axes=[-1])
    else:
        graph.add_operator(logits, axis=-1)


@layer("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
def build_token_loss(graph: LayerBuilder) -> None:
    batch, length, classes = graph.draw_token_shape()
    scores = graph.draw_input([batch, classes, length])
    labels = graph.draw_input([batch, length], make_bounded_ranges(0, classes - 1), INT64, label="labels")
    reduction = (
        "none" if graph.draw.scale == Scale.HUGE else graph.draw.choice("mean", "none", label="reduction")
    )
    graph.add_operator(scores, labels, ignore_index=-100, reduction=reduction)


def _add_attention(graph: LayerBuilder, query: str, key: str, value: str, size: int, mask: str | None) -> str:
    """`key` is transposed."""
    scores = graph.add_node("Div", graph.add_node("MatMul", query, key), math.sqrt(size))
    scores = scores if mask is None else graph.add_node("Add", scores, mask)
    return graph.add_node("MatMul", graph.add_node("Softmax", scores, axis=3), value)


@pattern("Softmax")
def build_decomposed_attention(graph: LayerBuilder) -> None:
    batch, _, length, size = shape = graph.draw_head_shape()
    query, key, value = (
        graph.draw_input(shape, NORMAL_RANGES, label=name) for name in ("query", "key", "value")
    )
    mask = _draw_additive_mask(graph, batch, length, length)
    _add_attention(graph, query, graph.add_node("Transpose", key, perm=[0, 1, 3, 2]), value, size, mask)


@pattern("Softmax")
def build_cached_attention(graph: LayerBuilder) -> None:
    """A decoder that grows its cache with Concat, from an empty one."""
    step = _draw_step(graph, is_grouped=False)
    shape = [step.batch, step.heads, step.length, step.head_size]
    query, *new = (graph.draw_input(shape, NORMAL_RANGES, label=name) for name in ("query", "key", "value"))
    key, value = (
        graph.add_node("Concat", *pair, axis=2)
        for pair in zip(_draw_cache(graph, step, step.past_length), new)
    )
    _add_attention(
        graph, query, graph.add_node("Transpose", key, perm=[0, 1, 3, 2]), value, step.head_size, None
    )


@layer("Softmax", weight=1, max_opset=12, huge=None)
def build_bert_attention(graph: LayerBuilder) -> None:
    """From one layer normalisation to the next residual sum, in the form and opsets that ONNX Runtime fuses."""
    batch, heads, size = graph.draw_batch_size(), graph.draw.choice(2, 4, label="heads"), 8
    hidden, length = heads * size, graph.draw_length(16)

    def add_projection(x: str) -> str:
        y = graph.add_node("MatMul", x, graph.draw_weight([hidden, hidden], hidden, label="W"))
        return graph.add_node("Add", y, graph.draw_weight([hidden], label="B"))

    def add_heads(perm: list[int]) -> str:
        return graph.add_node(
            "Transpose", graph.add_node("Reshape", add_projection(x), [0, 0, heads, size]), perm=perm
        )

    x = graph.draw_input([batch, length, hidden], NORMAL_RANGES)
    x = add_decomposed_layer_norm(graph, x, hidden)
    graph.needs_symbols = True
    is_visible = _draw_visibility(graph, batch, 1, length, allow_empty_rows=False)[:, 0, 0].astype(INT64)
    mask = graph.add_activation(is_visible, [batch, length])
    mask = graph.add_node("Unsqueeze", graph.add_node("Unsqueeze", mask, axes=[1]), axes=[2])
    mask = graph.add_node("Cast", mask, to=helper.np_dtype_to_tensor_dtype(graph.draw.dtype))
    mask = graph.add_node("Mul", graph.add_node("Sub", 1.0, mask), -1e4)
    y = _add_attention(
        graph, add_heads([0, 2, 1, 3]), add_heads([0, 2, 3, 1]), add_heads([0, 2, 1, 3]), size, mask
    )
    y = graph.add_node("Reshape", graph.add_node("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, hidden])
    graph.add_node("Add", add_projection(y), x)


@layer("GroupQueryAttention")
def build_decoder_attention(graph: LayerBuilder) -> None:
    """The cache grows by the new tokens, or has a fixed capacity."""
    draw, step = graph.draw, _draw_step(graph, is_grouped=True)
    total = step.total_length
    if draw.boolean(0.25, label="is_packed"):
        width = (step.heads + 2 * step.kv_heads) * step.head_size
        operands = [graph.draw_input([step.batch, step.length, width], NORMAL_RANGES), None, None]
    else:
        operands = _draw_qkv(graph, step)
    is_static = draw.scale != Scale.HUGE and draw.boolean(0.2, label="is_cache_static")
    operands += _draw_cache(graph, step, total + 8 - total % 8 if is_static else step.past_length)
    operands.append(graph.add_activation(np.full(step.batch, total - 1, INT32), [step.batch]))
    total_length = np.full(draw.choice((), (1,), label="total_length.shape"), total, INT32)
    operands.append((graph.add_constant if draw.scale == Scale.HUGE else graph.add_input)(total_length))
    attributes = {"num_heads": step.heads, "kv_num_heads": step.kv_heads}
    if step.head_size % 16 == 0 and draw.boolean(0.35, label="do_rotary"):
        operands += _draw_rotary_caches(graph, total, step.head_size)
        attributes["do_rotary"] = 1
    graph.add_operator(
        *operands, outputs=3, scale=draw.optional(step.head_size**-0.5, label="scale"), **attributes
    )


@layer("MultiHeadAttention", "Attention")
def build_fused_attention(graph: LayerBuilder) -> None:
    is_standard = graph.op == "Attention"
    step = _draw_step(graph, is_grouped=is_standard)
    operands, mask = _draw_qkv(graph, step), None
    if graph.draw.boolean(0.6, label="has_mask"):
        mask = _draw_additive_mask(graph, step.batch, step.length, step.total_length)
    has_cache = step.past_length > 0 or graph.draw.boolean(0.3, label="has_empty_cache")
    cache = _draw_cache(graph, step, step.past_length) if has_cache else []
    is_causal = int(mask is None and step.past_length == 0 and graph.draw.boolean(label="is_causal"))
    if is_standard:
        attributes = {"q_num_heads": step.heads, "kv_num_heads": step.kv_heads, "is_causal": is_causal}
    else:
        operands += [None, None]
        attributes = {"num_heads": step.heads, "unidirectional": is_causal}
    graph.add_operator(*operands, mask, *cache, outputs=1 + len(cache), **attributes)


@layer("com.microsoft.Attention")
def build_encoder_attention(graph: LayerBuilder) -> None:
    batch, heads, length, size = graph.draw_head_shape()
    size = min(size, 8 if graph.draw.scale == Scale.HUGE else 32)
    length = 1 if graph.draw.scale == Scale.HUGE else length
    heads = min(heads, max(math.isqrt(graph.weight_budget // 3) // size, 1))
    hidden = heads * size
    x = graph.draw_input([batch, length, hidden], NORMAL_RANGES)
    weights = (
        graph.draw_weight([hidden, 3 * hidden], hidden, label="W"),
        graph.draw_weight([3 * hidden], label="B"),
    )
    mask = None
    if graph.draw.boolean(0.4, label="has_mask"):
        mask = graph.draw_input([batch], make_bounded_ranges(1, length), INT32, label="mask_index")
    graph.add_operator(x, *weights, mask, num_heads=heads)


@layer("FlexAttention")
def build_flex_attention(graph: LayerBuilder) -> None:
    shape = graph.draw_head_shape()
    graph.add_operator(
        *(graph.draw_input(shape, NORMAL_RANGES, label=name) for name in ("query", "key", "value"))
    )


@layer("LinearAttention")
def build_gated_delta_net(graph: LayerBuilder) -> None:
    batch, heads, size = graph.draw_batch_size(), 2, 16
    length = graph.draw_length(graph.budget / batch / 200)
    operands = [
        graph.draw_input([batch, length, heads * size], values, label=name)
        for name, values in (
            ("query", NORMAL_RANGES),
            ("key", make_bounded_ranges(-0.25, 0.25)),
            ("value", NORMAL_RANGES),
        )
    ]
    operands.append(graph.draw_input([batch, heads, size, size], _UNIT_RANGES, label="past_state"))
    operands.append(graph.draw_input([batch, length, heads], make_bounded_ranges(-1, 0), label="decay"))
    operands.append(graph.draw_input([batch, length, heads], make_bounded_ranges(0.1, 1), label="beta"))
    graph.add_operator(*operands, outputs=2, q_num_heads=heads, kv_num_heads=heads)


def _draw_rotary_caches(graph: LayerBuilder, length: int, head_size: int) -> list[str]:
    return [graph.draw_weight([length, head_size // 2], _UNIT_RANGES, label=name) for name in ("cos", "sin")]


@layer("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
def build_rotary_embedding(graph: LayerBuilder) -> None:
    step = _draw_step(graph, is_grouped=False)
    x = graph.draw_input([step.batch, step.length, step.heads * step.head_size])
    positions = np.tile(np.arange(step.past_length, step.total_length, dtype=INT64), (step.batch, 1))
    ids = graph.add_activation(positions, [step.batch, step.length])
    caches = _draw_rotary_caches(graph, step.total_length, step.head_size)
    if graph.domain:
        graph.add_operator(x, ids, *caches, interleaved=0)
    else:
        graph.add_operator(x, *caches, ids, num_heads=step.heads)


@pattern("Neg")
def build_rotate_half(graph: LayerBuilder) -> None:
    *_, length, size = shape = graph.draw_head_shape()
    x = graph.draw_input(shape)
    first, second = (
        graph.add_node("Slice", x, [start], [end], [3])
        for start, end in ((0, size // 2), (size // 2, 2**63 - 1))
    )
    rotated = graph.add_node("Concat", graph.add_operator(second), first, axis=-1)
    cos, sin = (graph.draw_weight([1, 1, length, size], _UNIT_RANGES, label=name) for name in ("cos", "sin"))
    graph.add_node("Add", graph.add_node("Mul", x, cos), graph.add_node("Mul", rotated, sin))


@layer("Concat", "TensorScatter")
def build_cache_update(graph: LayerBuilder) -> None:
    step = _draw_step(graph, is_grouped=False)
    capacity = step.past_length if graph.op == "Concat" else step.total_length + 3
    cache, new = (
        graph.draw_input([step.batch, step.heads, length, step.head_size], label=name)
        for name, length in (("past", capacity), ("new", step.length))
    )
    starts = None if graph.op == "Concat" else graph.add_input(np.full(step.batch, step.past_length, INT64))
    graph.add_operator(cache, new, starts, axis=-2)
