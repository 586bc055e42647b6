"""Attention of one new token over a KV cache, in one dispatch and without reading anything back."""

from dataclasses import dataclass

from onnx_wgsl.device import active_device
from onnx_wgsl.dtypes import FLOAT16
from onnx_wgsl.kernels.attention import Scoring
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.tensor import Tensor

_MAX_HEAD_SIZE, _BINDING_COUNT = 256, 13  # as in decode_attention.wgsl
_MAX_SOFTWARE_CAPACITY = 8192  # keeps a thread within lavapipe's loop iteration limit


@dataclass(frozen=True)
class DecodeStep:
    """`q`, `k` and `v` are [batch, 1, heads * size], and the past is [batch, kv_heads, length, size]."""

    q: Tensor
    k: Tensor
    v: Tensor
    past_key: Tensor
    past_value: Tensor
    positions: Tensor  # int32: the index of each batch entry's new token in the present cache
    heads: int
    capacity: int  # the length of the present cache
    rotary_tables: tuple[Tensor, Tensor] | None  # cosines and sines
    interleaved: bool
    scoring: Scoring

    @property
    def is_supported(self) -> bool:
        """If not, the general kernels run the step, or report what is invalid."""
        batch, kv_heads, _, size = self.past_key.shape
        if self.rotary_tables is not None:
            cos, sin = self.rotary_tables
            if cos.ndim != 2 or cos.shape != sin.shape or not 0 < 2 * cos.shape[1] <= size:
                return False
        bias, sinks, device = self.scoring.bias, self.scoring.sinks, active_device.get()
        return (
            min(batch, kv_heads, size, self.heads) > 0
            and size % 4 == 0
            and size <= _MAX_HEAD_SIZE
            and self.heads % kv_heads == 0
            and self.q.shape == (batch, 1, self.heads * size)
            and self.k.shape == self.v.shape == (batch, 1, kv_heads * size)
            and self.past_value.shape == self.past_key.shape
            and self.q.dtype == self.k.dtype == self.v.dtype == self.past_key.dtype == self.past_value.dtype
            and self.positions.size == batch
            and (bias is None or (bias.ndim > 0 and bias.shape[-1] >= self.capacity))
            and (sinks is None or sinks.size == self.heads)
            and device.max_binding_count >= _BINDING_COUNT
            and (not device.is_software or self.capacity <= _MAX_SOFTWARE_CAPACITY)
        )

    def run(self) -> list[Tensor]:
        """Returns the output, the present key and the present value."""
        batch, kv_heads, past_length, size = self.past_key.shape
        dtype, scoring, quads = self.q.dtype, self.scoring, size // 4
        allocate = Tensor.empty_packed if dtype == FLOAT16 else Tensor.empty
        key, value = (allocate((batch, kv_heads, self.capacity, size), dtype) for _ in range(2))
        cos, sin = self.rotary_tables or (None, None)
        result = Tensor.empty(self.q.shape, dtype)
        bias = scoring.bias and scoring.bias.expand((batch, self.heads, 1, scoring.bias.shape[-1]))
        threads = 64 if active_device.get().is_software else 256
        launch_kernel(
            "decode_attention",
            {"THREADS": f"{threads}u"},
            workgroups=batch * self.heads + -(-key.size // (4 * threads)),
            batch_size=batch,
            heads=self.heads,
            kv_heads=kv_heads,
            quads=quads,
            past_length=past_length,
            capacity=self.capacity,
            window=scoring.before + 1 if 0 <= scoring.before < 2**31 else self.capacity,
            scale=scoring.scale,
            softcap=scoring.softcap,
            has_sinks=scoring.sinks is not None,
            has_bias=bias is not None,
            pairs=cos.shape[1] if cos else 0,
            interleaved=self.interleaved,
            max_position=min(self.capacity - 1, past_length),
            views=[(x.offset, x.strides[0], x.strides[2]) for x in (self.q, self.k, self.v)],
            bias_view=(bias.offset, *bias.strides[:2], bias.strides[3]) if bias else (),
            result=result,
            present_key=key.storage,
            present_value=value.storage,
            q=self.q.storage,
            k=self.k.storage,
            v=self.v.storage,
            positions=self.positions,
            cosines=cos,
            sines=sin,
            past_key=self.past_key,
            past_value=self.past_value,
            bias=bias and bias.storage,
            sinks=scoring.sinks,
        )
        return [result, key, value]
