"""ONNX Runtime's attention operators."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from onnx_wgsl.dtypes import FLOAT32, INT32, INT64
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.kernels.attention import (
    Scoring,
    compute_default_scale,
    compute_products,
    merge_heads,
    prepend_past,
    split_heads,
    sum_weighted_values,
)
from onnx_wgsl.kernels.checks import check_lengths, check_shape
from onnx_wgsl.kernels.concat import concatenate
from onnx_wgsl.kernels.contraction import matmul
from onnx_wgsl.kernels.decoding import DecodeStep
from onnx_wgsl.ops.rotary import rotate
from onnx_wgsl.recording import inspect_host
from onnx_wgsl.registry import MICROSOFT, operator
from onnx_wgsl.tensor import Tensor, read_ints, read_scalar


def _reject_unsupported(**features: object) -> None:
    for name, provided in features.items():
        if provided:
            raise Unsupported(f"{name} is not implemented")


def _split_qkv(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """Splits the last axis into query, key and value."""
    if len(widths) != 3 or x.shape[-1:] != (sum(widths),):
        raise InvalidInput(f"the shape {list(x.shape)} does not end in the three widths {list(widths)}")
    return [x[..., sum(widths[:part]) : sum(widths[: part + 1])] for part in range(3)]


def _add_padding_mask(scoring: Scoring, mask: Tensor | None, batch: int) -> Scoring:
    """`mask` is 0 for each excluded key, or lists the sequences' end indices and optionally their start indices."""
    if mask is None:
        return scoring
    if mask.ndim in (2, 3):
        return replace(scoring, mask=mask[:, None, None] if mask.ndim == 2 else mask[:, None])
    _reject_unsupported(**{"a mask of rank 4": mask.ndim == 4})
    if mask.shape not in ((batch,), (2 * batch,), (3 * batch + 2,)):
        raise InvalidInput(f"a mask of shape {list(mask.shape)} does not fit a batch of {batch}")
    bounds = read_ints(mask)
    return replace(scoring, end=bounds[:batch], start=bounds[batch:] if mask.size == 2 * batch else 0)


@operator(domain=MICROSOFT, max_outputs=3)
def MultiHeadAttention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> list[Tensor]:
    _reject_unsupported(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if k is None or v is None:
        raise Unsupported("packed keys and values are not implemented")
    inputs = [split_heads(name, x, num_heads) for name, x in zip(("query", "key", "value"), (q, k, v))]
    if bias is not None:
        partitions = _split_qkv(bias, [num_heads * x.shape[3] for x in inputs])
        for part in range(1 if k.ndim == 4 else 3):  # rank-4 keys and values already include their bias
            inputs[part] += partitions[part].reshape(num_heads, 1, -1)
    query, key, value = inputs
    if outputs > 1:  # as in ONNX Runtime, the past is ignored unless the present is an output
        key, value = prepend_past(key, value, past_key, past_value)
    scoring = Scoring(
        scale or compute_default_scale(query),
        bias=attention_bias,
        fill_value=mask_filter_value,
        position=key.shape[2] - inputs[1].shape[2],
        after=0 if unidirectional and query.shape[2] > 1 else -1,
    )
    weights = _add_padding_mask(scoring, key_padding_mask, query.shape[0]).compute_weights(
        compute_products(query, key)
    )
    return [merge_heads(sum_weighted_values(weights, value, q.dtype)), key, value]


@operator("Attention", domain=MICROSOFT)
def ProjectedAttention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
) -> list[Tensor]:
    _reject_unsupported(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    width = check_shape("weights", weights, check_shape("input", x, None, None, None)[2], None)[1]
    q, k, v = _split_qkv(matmul(x, weights, bias), qkv_hidden_sizes or [width // 3] * 3)
    if past is not None:
        check_shape("past", past, 2, None, None, None, None)
    y, key, value = MultiHeadAttention(
        q,
        k,
        v,
        None,
        mask,
        attention_bias,
        past and past[0],
        past and past[1],
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        outputs=3,
    )
    return [y] if outputs < 2 else [y, concatenate(key[None], value[None], axis=0)]


def _append_to_cache(
    past: Tensor | None, new: Tensor, capacity: int, spans: Sequence[tuple[int, int]]
) -> Tensor:
    """Returns the present cache: per batch entry, the past before its span, the new tokens in it, then zeros."""
    batch, heads, _, size = new.shape
    past = new[:, :, :0] if past is None else past
    check_shape("the past", past, batch, heads, None, size)
    present, first = Tensor.empty((batch, heads, capacity, size), new.dtype), 0
    for (start, end), equal_spans in groupby(spans):
        if start > past.shape[2]:
            raise InvalidInput(f"seqlens_k asks for {start} past tokens, and there are {past.shape[2]}")
        rows = slice(first, first + len(list(equal_spans)))
        present[rows, :, :start] = past[rows, :, :start]
        present[rows, :, start:end] = new[rows, :, : end - start]
        present[rows, :, end:] = 0
        first = rows.stop
    return present


def _is_in_range(seqlens_k: Tensor, past_length: int, capacity: int) -> bool:
    """Checks values from the host. Those that a kernel computed are not read back, and the kernel clamps them."""
    return seqlens_k.storage.host is None or inspect_host(
        seqlens_k.storage,
        lambda flat, limit: bool(flat.min() >= 0 and flat.max() <= limit),
        min(past_length, capacity),
    )


@operator(domain=MICROSOFT, max_outputs=3)
def GroupQueryAttention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *later: Tensor | None,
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
) -> list[Tensor]:
    _reject_unsupported(qk_output=qk_output, **{"an input after head_sink": later})
    batch, tokens, hidden = check_shape("query", q, None, None, None)
    if k is None or v is None:
        size = hidden // max(num_heads + 2 * kv_num_heads, 1)
        q, k, v = _split_qkv(q, [heads * size for heads in (num_heads, kv_num_heads, kv_num_heads)])
    for name, x in (("key", k), ("value", v)):
        _reject_unsupported(**{f"a {name} that is not as long as the query": x.shape[1:2] != (tokens,)})
    total = read_scalar(total_sequence_length)
    capacity = max(total, 0 if past_key is None else check_shape("past_key", past_key, *[None] * 4)[2])
    if do_rotary and (cos is None or sin is None):
        raise InvalidInput("do_rotary needs cos_cache and sin_cache")
    rotary_tables = (cos, sin) if do_rotary and cos and sin else None
    scoring = Scoring(
        scale or 1 / math.sqrt(max(q.shape[2] // max(num_heads, 1), 1)),
        softcap,
        attention_bias,
        before=local_window_size - 1,
        after=0 if causal else -1,
        sinks=head_sink or (Tensor.from_host([0] * num_heads, FLOAT32) if smooth_softmax == 1 else None),
    )
    if tokens == 1 < total and past_key and past_value and not position_ids and seqlens_k.dtype == INT32:
        step = DecodeStep(
            q,
            k,
            v,
            past_key,
            past_value,
            seqlens_k,
            num_heads,
            capacity,
            rotary_tables,
            bool(rotary_interleaved),
            scoring,
        )
        if (
            past_key.shape[1] == kv_num_heads
            and step.is_supported
            and _is_in_range(seqlens_k, past_key.shape[2], capacity)
        ):
            return step.run()
    # ONNX Runtime's own cases give a prompt's length in seqlens_k, and not the length minus 1.
    ends = [min(last + 1, capacity) for last in check_lengths("seqlens_k", seqlens_k, batch, capacity)]
    starts = [0 if tokens == total else max(end - tokens, 0) for end in ends]
    spans = [(start, min(end, start + tokens)) for start, end in zip(starts, ends)]
    if rotary_tables:
        positions = position_ids or Tensor.from_host(starts, INT64)
        if position_ids is not None and tokens == total:
            positions = position_ids.reshape(-1)[:1]
        q, k = (
            rotate(x, *rotary_tables, positions, heads, 2 * rotary_tables[0].shape[-1], rotary_interleaved)
            for x, heads in ((q, num_heads), (k, kv_num_heads))
        )
    query = split_heads("query", q, num_heads)
    key = _append_to_cache(past_key, split_heads("key", k, kv_num_heads), capacity, spans)
    value = _append_to_cache(past_value, split_heads("value", v, kv_num_heads), capacity, spans)
    scoring = replace(scoring, end=ends, position=starts)
    used = max(ends, default=0)
    weights = scoring.compute_weights(compute_products(query, key[:, :, :used]))
    return [merge_heads(sum_weighted_values(weights, value[:, :, :used], q.dtype)), key, value]
