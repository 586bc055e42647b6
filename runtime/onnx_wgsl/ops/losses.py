"""Losses over class labels."""

import math

from onnx_wgsl.dtypes import FLOAT32, INT64
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.reduce import reduce, softmax
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply


@operator()
def NegativeLogLikelihoodLoss(
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    if x.ndim < 2 or labels.shape != (x.shape[0], *x.shape[2:]):
        raise InvalidInput(f"labels of shape {list(labels.shape)} do not fit scores of shape {list(x.shape)}")
    if reduction not in ("none", "sum", "mean"):
        raise InvalidInput(f"reduction is {reduction!r}, and not none, sum or mean")
    samples = Tensor.empty((labels.size, 2), FLOAT32)
    launch_kernel(
        "likelihood",
        threads=labels.size,
        classes=x.shape[1],
        plane=math.prod(x.shape[2:]),
        has_ignore_index=ignore_index is not None,
        ignore_label=divmod((ignore_index or 0) % 2**64, 2**32)[::-1],
        result=samples,
        x=x,
        labels=labels.cast(INT64),
        weights=(weights or Tensor.from_host(1, FLOAT32)).expand(x.shape[1:2]),
    )
    if reduction == "none":
        return samples[:, 0].reshape(*labels.shape).cast(x.dtype)
    totals = reduce("sum", samples, [0])
    return (
        totals[0].cast(x.dtype) if reduction == "sum" else apply("div", totals[0], totals[1], dtype=x.dtype)
    )


@operator()
def SoftmaxCrossEntropyLoss(
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    outputs: int,
) -> list[Tensor]:
    logarithms = softmax(x.widen(), [1], logarithm=True)
    loss = NegativeLogLikelihoodLoss(
        logarithms, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return [result.cast(x.dtype) for result in (loss, logarithms)[:outputs]]
