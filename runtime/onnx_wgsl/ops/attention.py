"""ONNX's scaled dot-product attention."""

from dataclasses import replace

from onnx_wgsl.dtypes import BOOL, FLOAT16, FLOAT32
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.graph import Subgraph
from onnx_wgsl.kernels.attention import (
    Scoring,
    compute_default_scale,
    compute_products,
    merge_heads,
    prepend_past,
    split_heads,
    sum_weighted_values,
)
from onnx_wgsl.kernels.checks import check_lengths
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor

_FLOAT16_CODE = 10


@operator()
def Attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,  # softmax always runs in float32
    outputs: int,
) -> list[Tensor]:
    if qk_matmul_output_mode not in range(4):
        raise InvalidInput(f"qk_matmul_output_mode is {qk_matmul_output_mode}, not 0 to 3")
    query, new_key = split_heads("Q", q, q_num_heads), split_heads("K", k, kv_num_heads)
    key, value = prepend_past(new_key, split_heads("V", v, kv_num_heads), past_key, past_value)
    batch, keys = query.shape[0], key.shape[2]
    ends, positions = [keys] * batch, [keys - new_key.shape[2]] * batch
    if nonpad_kv_seqlen is not None:
        ends = check_lengths("nonpad_kv_seqlen", nonpad_kv_seqlen, batch, keys)
        positions = [end - query.shape[2] for end in ends] if past_key is None else positions
    plain = Scoring(compute_default_scale(query) if scale is None else scale)
    capped = replace(plain, softcap=softcap)
    after = 0 if is_causal else right_window_size
    scoring = replace(capped, end=ends, position=positions, before=left_window_size, after=after)
    if mask is not None:
        mask = mask if mask.ndim else mask.expand([keys])
        scoring = replace(scoring, end=[min(end, mask.shape[-1]) for end in ends])
        scoring = (
            replace(scoring, mask=mask) if mask.dtype == BOOL else replace(scoring, bias=mask.cast(FLOAT32))
        )
    raw = compute_products(query, key)
    weights = scoring.compute_weights(raw)
    y = sum_weighted_values(weights, value, q.dtype)
    results = [y if q.ndim == 4 else merge_heads(y), key, value]
    if outputs < 4:
        return results
    if qk_matmul_output_mode < 3:
        weights = (plain, capped, scoring)[qk_matmul_output_mode].compute_logits(raw)[..., :-1]
    return [*results, weights.cast(q.dtype)]


@operator(domain="ai.onnx.preview")
def FlexAttention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    softmax_precision: int | None = None,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
) -> Tensor:
    def apply_modifier(x: Tensor, modifier: Subgraph | None) -> Tensor:
        dtype = FLOAT16 if softmax_precision == _FLOAT16_CODE else FLOAT32
        return x if modifier is None else modifier(x.cast(dtype))[0].widen()

    scores = apply_modifier(
        compute_products(q, k) * (compute_default_scale(q) if scale is None else scale), score_mod
    )
    return sum_weighted_values(apply_modifier(Scoring(1.0).compute_weights(scores), prob_mod), v, q.dtype)
