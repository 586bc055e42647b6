"""The steps of every attention operator, in float32. Tensors are [batch, heads, tokens, size]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx_wgsl.dtypes import FLOAT32, INT32, DType
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.checks import check_shape
from onnx_wgsl.kernels.concat import concatenate
from onnx_wgsl.kernels.contraction import matmul
from onnx_wgsl.kernels.reduce import softmax
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.tensor import Tensor

_UNBOUNDED = 2**31 - 1
_NO_SINK = float(np.finfo(FLOAT32).min)


@dataclass(frozen=True)
class Scoring:
    """Converts query-key products to logits. A sequence-valued field has one value per batch entry."""

    scale: float
    softcap: float = 0.0
    bias: Tensor | None = None
    mask: Tensor | None = None  # bool or int32; a key is attended where the mask is positive
    start: int | Sequence[int] = 0  # the range of keys that are not padding
    end: int | Sequence[int] = _UNBOUNDED
    fill_value: float = -math.inf  # added to the logits of padding and masked keys
    position: int | Sequence[int] = 0  # key index of the first query
    before: int = -1  # attention window before and after the query; negative for unbounded
    after: int = -1
    sinks: Tensor | None = None  # one extra logit per head

    def compute_logits(self, products: Tensor) -> Tensor:
        """Returns the logits, with an extra last column for the sink."""
        batch, heads, queries, keys = products.shape
        result = Tensor.empty((batch, heads, queries, keys + 1), FLOAT32)
        mask, bias = (self._broadcast(x, products) for x in (self.mask, self.bias))
        columns = (
            [x] * batch if not isinstance(x, Sequence) else x for x in (self.position, self.start, self.end)
        )
        launch_kernel(
            "attention_logits",
            threads=result.size,
            heads=heads,
            queries=queries,
            keys=keys,
            scale=self.scale,
            softcap=self.softcap,
            fill_value=self.fill_value,
            has_mask=self.mask is not None,
            has_bias=self.bias is not None,
            window=[
                radius if 0 <= radius < _UNBOUNDED else _UNBOUNDED for radius in (self.before, self.after)
            ],
            mask_strides=mask.strides,
            bias_strides=bias.strides,
            offsets=(mask.offset, bias.offset),
            logits=result,
            products=products,
            mask=mask.storage,
            bias=bias.storage,
            sinks=(self.sinks or Tensor.from_host([_NO_SINK] * heads, FLOAT32)).reshape(heads),
            spans=Tensor.from_host([value for span in zip(*columns) for value in span], INT32),
        )
        return result

    def _broadcast(self, x: Tensor | None, products: Tensor) -> Tensor:
        """Broadcasts a mask or bias. Its last dimension must cover the keys up to `end`."""
        if x is None:
            return products
        if x.ndim == 0 or x.shape[-1] < min(
            products.shape[3], max(self.end, default=0) if isinstance(self.end, Sequence) else self.end
        ):
            raise InvalidInput(
                f"a mask or bias of shape {list(x.shape)} lacks some of {products.shape[3]} keys"
            )
        return x.expand((*products.shape[:3], x.shape[-1]))

    def compute_weights(self, products: Tensor) -> Tensor:
        return softmax(self.compute_logits(products), [3])[..., :-1]


def compute_default_scale(query: Tensor) -> float:
    return 1 / math.sqrt(max(query.shape[-1], 1))


def split_heads(name: str, x: Tensor, heads: int | None) -> Tensor:
    """Reshapes [batch, tokens, heads * size] to [batch, heads, tokens, size]. Rank 4 is returned as it is."""
    if x.ndim == 4:
        return x
    batch, tokens, hidden = check_shape(name, x, None, None, None)
    if heads is None or heads <= 0 or hidden % heads:
        raise InvalidInput(f"the {hidden} columns of {name} do not make {heads} heads")
    return x.reshape(batch, tokens, heads, hidden // heads).move_axis(2, 1)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, size = x.shape
    return x.move_axis(1, 2).reshape(batch, tokens, heads * size)


def prepend_past(
    key: Tensor, value: Tensor, past_key: Tensor | None, past_value: Tensor | None
) -> tuple[Tensor, Tensor]:
    if past_key is None and past_value is None:
        return key, value
    if past_key is None or past_value is None:
        raise InvalidInput("past_key and past_value go together")
    return concatenate(past_key, key, axis=2), concatenate(past_value, value, axis=2)


def _multiply_grouped(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """Multiplies each group of consecutive heads of `a` by one head of `b`."""
    (batch, heads, rows, inner), shared = a.shape, b.shape[1]
    if shared == 0 or heads % shared:
        raise InvalidInput(f"{heads} query heads cannot share {shared} key or value heads")
    a = a.widen().reshape(batch, shared, heads // shared, rows, inner)
    return matmul(a, b.widen()[:, :, None], dtype=dtype).reshape(batch, heads, rows, b.shape[3])


def compute_products(query: Tensor, key: Tensor) -> Tensor:
    batch, _, _, size = check_shape("the query", query, None, None, None, None)
    check_shape("the key", key, batch, None, None, size)
    return _multiply_grouped(query, key.move_axis(2, 3), FLOAT32)


def sum_weighted_values(weights: Tensor, value: Tensor, dtype: DType) -> Tensor:
    check_shape("the value", value, weights.shape[0], None, weights.shape[3], None)
    return _multiply_grouped(weights, value, dtype)
