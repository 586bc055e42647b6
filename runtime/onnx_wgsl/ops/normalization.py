"""Layer, instance, group, batch and local response normalization."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_wgsl.device import active_device
from onnx_wgsl.dtypes import DType, get_dtype
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.kernels.reduce import Residual, reduce, standardize
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import normalize_axis
from onnx_wgsl.registry import MICROSOFT, NHWC, operator
from onnx_wgsl.tensor import Tensor, apply

_MAX_WINDOW_SIZE = 60_000  # within lavapipe's loop iteration limit


def _get_trailing_axes(axis: int, x: Tensor) -> range:
    return range(normalize_axis(axis, x.ndim), x.ndim)


@operator()
def LayerNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> list[Tensor]:
    result, *statistics = standardize(x, _get_trailing_axes(axis, x), epsilon, scale, bias)[:outputs]
    return [result, *(each.cast(get_dtype(stash_type)) for each in statistics)]


@operator()
@operator("SimplifiedLayerNormalization")
def RMSNormalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, outputs: int = 1
) -> list[Tensor]:
    normalized = standardize(
        x, _get_trailing_axes(axis, x), epsilon, scale, centered=False, dtype=scale.dtype
    )
    return [
        normalized.result,
        *([normalized.inverse_deviation.cast(get_dtype(stash_type))] if outputs > 1 else []),
    ]


def _normalize_with_skip(
    x: Tensor,
    skip: Tensor,
    bias: Tensor | None,
    epsilon: float,
    outputs: int,
    *factors: Tensor | None,
    centered: bool,
) -> list[Tensor]:
    # One kernel does the usual form. It takes all eight default bindings, so each tensor must fit one.
    if bias is None and skip.shape == x.shape and 4 * x.size <= active_device.get().segment_bytes:
        sums = Tensor.empty(x.shape, x.dtype) if outputs > 3 else None
        normalized = standardize(x, [-1], epsilon, *factors, centered=centered, residual=Residual(skip, sums))
        return [*normalized[:3], *filter(None, [sums])]
    skip = skip.expand(x.shape)
    total = (
        x.widen() + skip
        if bias is None
        else apply("add_skip_and_bias", x.widen(), skip, bias.expand(x.shape))
    )
    normalized = standardize(total, [-1], epsilon, *factors, centered=centered, dtype=x.dtype)
    return [*normalized[:3], *([total.cast(x.dtype)] if outputs > 3 else [])]


@operator(domain=MICROSOFT)
def SkipLayerNormalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> list[Tensor]:
    return _normalize_with_skip(x, skip, bias, epsilon, outputs, gamma, beta, centered=True)


@operator(domain=MICROSOFT)
def SkipSimplifiedLayerNormalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> list[Tensor]:
    return _normalize_with_skip(x, skip, bias, epsilon, outputs, gamma, centered=False)


def _get_channel_count(x: Tensor, axis: int = 1) -> int:
    if x.ndim < 2:
        raise InvalidInput(f"an input of shape {list(x.shape)} has no channels")
    return x.shape[axis]


def _normalize_groups(
    x: Tensor, scale: Tensor, bias: Tensor, groups: int, epsilon: float, channels_last: bool, dtype: DType
) -> Tensor:
    channels = _get_channel_count(x, -1 if channels_last else 1)
    if x.size == 0:
        return x.reinterpret(dtype)
    if groups < 1 or channels % groups:
        raise InvalidInput(f"{channels} channels do not divide into {groups} groups")
    split, plane = (groups, channels // groups), x.size // (x.shape[0] * channels)
    grouped = x.reshape(-1, plane, *split) if channels_last else x.reshape(-1, *split, plane)
    axes = (1, 3) if channels_last else (2, 3)
    factors = (each.reshape(*split, *[1] * (not channels_last)) for each in (scale, bias))
    return standardize(grouped, axes, epsilon, *factors, dtype=dtype).result.reshape(*x.shape)


@operator()
def InstanceNormalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _normalize_groups(x, scale, bias, _get_channel_count(x), epsilon, False, x.dtype)


@operator("InstanceNormalization", domain=NHWC)
def InstanceNormalization_NHWC(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _normalize_groups(x, scale, bias, _get_channel_count(x, -1), epsilon, True, x.dtype)


@operator()
def GroupNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Tensor:
    if opset < 21 and num_groups > 0:  # one scale and bias for each group
        scale, bias = (
            each[:, None].expand((num_groups, _get_channel_count(x) // num_groups)) for each in (scale, bias)
        )
    return _normalize_groups(x, scale, bias, num_groups, epsilon, False, x.dtype)


@operator(domain=MICROSOFT)
def GroupNorm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    dtype = x.widen().dtype if activation else x.dtype
    result = _normalize_groups(x, gamma, beta, groups, epsilon, bool(channels_last), dtype)
    return apply("swish", result, alpha=1, dtype=x.dtype) if activation else result


@operator()
def BatchNormalization(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int = 1,
) -> list[Tensor]:
    shape = x.shape[1:2] if spatial else x.shape[1:]
    if any(each.size != math.prod(shape) for each in parameters):
        raise InvalidInput(f"scale, bias, mean and variance must have the shape {list(shape or [1])}")
    scale, bias, mean, variance = (
        each.reshape(*shape, *[1] * (x.ndim - 1 - len(shape))) for each in parameters
    )
    if not training_mode and outputs == 1:  # before opset 14, extra outputs select training mode
        scores = apply("standardize", x.widen(), mean, variance, alpha=epsilon)
        return [apply("scale_and_shift", scores, scale, bias, dtype=x.dtype)]
    normalized = standardize(x, [0, *range(1 + len(shape), x.ndim)], epsilon, scale, bias)
    running = (
        apply("update_average", old, current.reshape(*old.shape), alpha=momentum)
        for old, current in zip(parameters[2:], (normalized.mean, normalized.variance))
    )
    saved = (each.reshape(*parameters[2].shape).cast(x.dtype) for each in normalized[1 : max(outputs - 2, 1)])
    return [normalized.result, *running, *saved]


@operator("BatchNormalization", domain=NHWC)
def BatchNormalization_NHWC(x: Tensor, *parameters: Tensor, **attributes: Any) -> list[Tensor]:
    if unknown := attributes.keys() & {"activation", "activation_params"}:
        raise Unsupported(f"attribute {min(unknown)} is not implemented")
    channel = min(1, x.ndim - 1)
    result, *rest = BatchNormalization(x.move_axis(-1, channel), *parameters, **attributes)
    return [result.move_axis(channel, -1), *rest]


@operator()
def MeanVarianceNormalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    normalized = standardize(x, axes or range(x.ndim), 0)
    return apply("standardize", x, normalized.mean, normalized.variance, beta=epsilon)


@operator()
def LpNormalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise InvalidInput(f"p is {p}, and not 1 or 2")
    total = reduce("sum", x.widen(), [axis], True, term="square" if p == 2 else "magnitude")
    return apply("divide_by_norm", x, total, alpha=p)


@operator()
def LRN(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if size < 1:
        raise InvalidInput(f"size is {size}, and not positive")
    if min(size, _get_channel_count(x)) > _MAX_WINDOW_SIZE:
        raise Unsupported(f"a window of more than {_MAX_WINDOW_SIZE} channels is not implemented")
    result = Tensor.empty(x.shape, x.dtype)
    launch_kernel(
        "lrn",
        threads=x.size,
        channels=x.shape[1],
        plane=math.prod(x.shape[2:]),
        size=size,
        alpha=alpha,
        beta=beta,
        bias=bias,
        result=result,
        x=x,
    )
    return result
