"""Layers that carry a state from one chunk of a sequence to the next."""

from onnx_wgsl.dtypes import FLOAT32
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.kernels.attention import compute_default_scale, split_heads
from onnx_wgsl.kernels.checks import check_shape
from onnx_wgsl.kernels.concat import concatenate
from onnx_wgsl.kernels.contraction import contract
from onnx_wgsl.launch import MAX_LOOP_ITERATIONS, launch_kernel
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply

# Whether each update rule takes `decay` and `beta`.
_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@operator()
def LinearAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # only a hint
    outputs: int,
) -> list[Tensor]:
    if _RULES.get(update_rule) != (decay is not None, beta is not None):
        raise InvalidInput(f"update_rule {update_rule!r} does not go with these inputs")
    heads, output_heads = v_num_heads or kv_num_heads, v_num_heads or q_num_heads
    split = split_heads("query", query, q_num_heads)
    batch, _, tokens, key_size = split.shape
    value_size = check_shape("value", split_heads("value", value, heads), batch, heads, tokens, None)[3]
    check_shape("key", key, batch, tokens, kv_num_heads * key_size)
    if kv_num_heads <= 0 or output_heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise InvalidInput(
            f"{q_num_heads} query, {kv_num_heads} key and {heads} value heads do not go together"
        )
    for name, x, widths in (("decay", decay, (heads, heads * key_size)), ("beta", beta, (1, heads))):
        if x is not None and check_shape(name, x, batch, tokens, None)[2] not in widths:
            raise InvalidInput(f"{name} is {x.shape[2]} wide, not {widths[0]} or {widths[1]}")
    shape = (batch, heads, key_size, value_size)
    past_state = past_state or Tensor.full(shape, 0, query.dtype)
    check_shape("past_state", past_state, *shape)
    state = past_state.widen().copy()
    output = Tensor.empty((batch, tokens, output_heads * value_size), query.dtype)
    trace = Tensor.empty((batch, tokens if outputs > 2 else 0, *shape[1:]), FLOAT32)
    stride = MAX_LOOP_ITERATIONS // ((key_size + 2) * (output_heads // heads + 2))
    if stride == 0:
        raise Unsupported(f"keys of {key_size} elements are too long")
    for first in range(0, tokens, stride):
        launch_kernel(
            "linear_attention",
            threads=batch * heads * value_size,
            first_token=first,
            end_token=min(first + stride, tokens),
            tokens=tokens,
            heads=heads,
            query_heads=q_num_heads,
            key_heads=kv_num_heads,
            output_heads=output_heads,
            key_size=key_size,
            value_size=value_size,
            decay_width=decay.shape[2] if decay else 0,
            beta_width=beta.shape[2] if beta else 0,
            has_trace=outputs > 2,
            scale=scale or compute_default_scale(split),
            output=output,
            state=state,
            trace=trace,
            query=query,
            key=key,
            value=value,
            decay=decay,
            beta=beta,
        )
    return [output, state.cast(past_state.dtype), trace.cast(past_state.dtype)]


@operator()
def CausalConvWithState(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    batch, channels, length = check_shape("input", x, None, None, None)
    taps = check_shape("weight", weight, channels, 1, None)[2]
    if activation not in ("none", "silu", "swish") or min(taps, dilation) < 1:
        raise InvalidInput(f"activation {activation!r} with {taps} taps at dilation {dilation} is not valid")
    history = (batch, channels, (taps - 1) * dilation)
    past_state = past_state or Tensor.full(history, 0, x.dtype)
    check_shape("past_state", past_state, *history)
    padded = concatenate(past_state, x, axis=2)
    windows = padded.widen().view((*x.shape, taps), (*padded.strides, dilation))
    y = contract(windows, weight.widen(), 1, bias and bias.widen().reshape(channels, 1))
    y = y.cast(x.dtype) if activation == "none" else apply("swish", y, dtype=x.dtype, alpha=1.0)
    return y, padded[..., length:]
