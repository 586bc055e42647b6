"""Normalisation of channels: by instance, by group and by batch."""

from functools import partial
from typing import Any

import numpy as np

from conformance.core.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from conformance.operators.normalization import draw_epsilon
from conformance.operators.registry import MICROSOFT, NHWC, NodeInvocation, operator
from conformance.rounding import Approx
from conformance.rounding.functions import inverse_sqrt, sigmoid
from conformance.rounding.statistics import Moments, compute_moments, standardize_values
from conformance.sampling.draw import Call, Draw
from conformance.sampling.rows import STATISTICS_RANGES, draw_rows
from conformance.sampling.values import SMALL_RANGES, Range, ValueRanges

_VARIANCE_RANGES = ValueRanges(
    (Range("ramp", 1, 5), Range("uniform", 0.1, 4, 4), Range("magnitudes", 1e-4, 1e4, 2)), ()
)


def _draw_image_shape(draw: Draw, rank: int, max_row_length: int = 20_000) -> list[int]:
    return draw_rows(draw, rank, range(2, rank), empty=False, max_row_length=max_row_length)


def _draw_inputs(
    draw: Draw, shape: list[int], channels_last: bool, scale_dtype: DType | None = None
) -> list[Any]:
    x = draw.tensor(
        [shape[0], *shape[2:], shape[1]] if channels_last else shape, values=STATISTICS_RANGES, label="X"
    )
    return [x, *(draw.tensor(shape[1:2], scale_dtype, SMALL_RANGES, label="scale_or_bias") for _ in range(2))]


def _to_channels_first(x: Approx) -> Approx:
    return x.rearrange(lambda array: np.moveaxis(array, -1, min(1, x.ndim - 1)))


def _to_channels_last(x: Approx) -> Approx:
    return x.rearrange(lambda array: np.moveaxis(array, min(1, x.ndim - 1), -1))


def _normalize_groups(
    x: Approx, scale: Approx, bias: Approx, groups: int, epsilon: float, precision: DType
) -> Approx:
    if scale.shape != x.shape[1:2] or bias.shape != scale.shape:
        raise ValueError("scale and bias must have one element per channel")
    if x.size == 0:
        return x
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, -1)
    scale, bias = (each.reshape(groups, x.shape[1] // groups, 1) for each in (scale, bias))
    return standardize_values(
        grouped, compute_moments(grouped, (2, 3), epsilon, precision), scale, bias
    ).reshape(*x.shape)


def draw_instance_norm(draw: Draw, channels_last: bool = False) -> Call:
    shape = _draw_image_shape(draw, draw.choice(4, 3, 5, weights=(5, 4, 1), label="rank"))
    return Call(_draw_inputs(draw, shape, channels_last), {"epsilon": draw_epsilon(draw)})


@operator(draw_instance_norm)
def InstanceNormalization(x: Approx, scale: Approx, bias: Approx, *, epsilon: float = 1e-5) -> Approx:
    return _normalize_groups(x, scale, bias, x.shape[1], epsilon, x.dtype)


@operator(partial(draw_instance_norm, channels_last=True), "InstanceNormalization", domain=NHWC, opsets=[17])
def NhwcInstanceNormalization(x: Approx, scale: Approx, bias: Approx, *, epsilon: float = 1e-5) -> Approx:
    return _to_channels_last(InstanceNormalization(_to_channels_first(x), scale, bias, epsilon=epsilon))


def _draw_groups(draw: Draw, rank: int) -> tuple[list[int], int]:
    group_size = draw.dimension(empty=False, max_size=8, label="group_size")
    shape = _draw_image_shape(draw, rank, 20_000 // group_size)
    groups = max(shape[1], 1)
    return [shape[0], groups * group_size, *shape[2:]], groups


def draw_group_normalization(draw: Draw) -> Call:
    draw.allow_empty = False  # the function body cannot reshape an empty tensor
    shape, groups = _draw_groups(draw, draw.choice(4, 3, 5, 2, weights=(5, 3, 1, 1), label="rank"))
    attributes = {
        "num_groups": groups,
        "epsilon": draw_epsilon(draw),
        "stash_type": draw.optional(1, 0.15, label="stash_type"),
    }
    return Call(_draw_inputs(draw, shape, False), attributes)


def _find_cancellation_fault(invocation: NodeInvocation) -> str | None:
    if (
        (x := invocation.inputs[0]) is None
        or x.size == 0
        or x.size % (len(x) * invocation.attributes["num_groups"])
    ):
        return None
    groups = x.reshape(len(x) * invocation.attributes["num_groups"], -1).astype(FLOAT64)
    if (groups.mean(1) ** 2 > 4000 * (groups.var(1) + invocation.attributes.get("epsilon", 1e-5))).any():
        return "it computes the variance as E[x²] - E[x]², which cancels for a large mean"
    return None


@operator(draw_group_normalization, cpu_fault=_find_cancellation_fault)
def GroupNormalization(
    x: Approx,
    scale: Approx,
    bias: Approx,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Approx:
    if opset < 21:  # one scale and bias for each group
        scale, bias = (
            each.rearrange(lambda array: array.repeat(x.shape[1] // num_groups)) for each in (scale, bias)
        )
    return _normalize_groups(
        x, scale, bias, num_groups, epsilon, FLOAT32 if opset >= 21 and stash_type == 1 else x.dtype
    )


def draw_group_norm(draw: Draw) -> Call:
    shape, groups = _draw_groups(draw, 4)
    channels_last = draw.choice(None, 1, 0, weights=(2, 2, 1), label="channels_last")
    attributes = {
        "groups": groups,
        "activation": draw.choice(0, 1, label="activation"),
        "channels_last": channels_last,
        "epsilon": draw_epsilon(draw),
    }
    return Call(
        _draw_inputs(draw, shape, channels_last != 0, draw.choice(draw.dtype, FLOAT32, label="gamma.dtype")),
        attributes,
    )


@operator(draw_group_norm, domain=MICROSOFT)
def GroupNorm(
    x: Approx,
    gamma: Approx,
    beta: Approx,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Approx:
    result = _normalize_groups(
        _to_channels_first(x) if channels_last else x, gamma, beta, groups, epsilon, x.dtype
    )
    result = result * sigmoid(result) if activation else result
    return _to_channels_last(result) if channels_last else result


def draw_batch_norm(draw: Draw, channels_last: bool = False) -> Call:
    training = draw.opset >= 14 and not channels_last and draw.boolean(0.2, label="training_mode")
    spatial = draw.choice(None, 0, 1, label="spatial") if draw.opset < 9 else None
    rank = draw.choice(4, 2, 3, 5, 1, weights=(6, 2, 3, 1, 0.5 * (spatial != 0)), label="rank")
    rank = max(rank, 2) if spatial == 0 else rank
    shape = (
        draw_rows(draw, rank, [0, *range(2, rank)], empty=False)
        if training
        else draw.dimensions(rank, label="X.shape")
    )
    x = draw.tensor(
        [shape[0], *shape[2:], *shape[1:2]] if channels_last else shape, values=STATISTICS_RANGES, label="X"
    )
    dimensions = shape[1:] if spatial == 0 else shape[1:2] or [1]
    scale_dtype, moment_dtype = (
        draw.choice(draw.dtype, *FLOATS, weights=(10, 1, 1), label="parameter_dtype")
        if draw.opset >= 15
        else draw.dtype
        for _ in range(2)
    )
    inputs = [
        x,
        *(draw.tensor(dimensions, scale_dtype, SMALL_RANGES, label="scale_or_bias") for _ in range(2)),
    ]
    inputs += [
        draw.tensor(dimensions, moment_dtype, SMALL_RANGES, label="input_mean"),
        draw.tensor(dimensions, moment_dtype, _VARIANCE_RANGES, label="input_var"),
    ]
    attributes = {
        "epsilon": draw_epsilon(draw),
        "momentum": draw.choice(None, 0.25, label="momentum"),
        "spatial": spatial,
        "training_mode": 1
        if training
        else draw.optional(0, 0.2, label="has_training_mode")
        if draw.opset >= 14
        else None,
    }
    return Call(inputs, attributes, 3 if training else 1)


@operator(draw_batch_norm)
def BatchNormalization(
    x: Approx,
    *parameters: Approx,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int = 1,
) -> list[Approx]:
    dimensions = x.shape[1:2] if spatial else x.shape[1:]
    scale, bias, mean, variance = (
        each.reshape(*dimensions, *[1] * (x.ndim - 1 - len(dimensions))) for each in parameters
    )
    # Kernels may fold the parameters into a factor and an offset, in the least precise of the input types.
    coarsest = max((x, *parameters), key=lambda each: each.epsilon).dtype
    if not training_mode and outputs == 1:
        moments = Moments(
            mean.with_dtype(coarsest).add_rounding_error(3),
            variance,
            inverse_sqrt(variance.with_dtype(coarsest) + epsilon),
        )
        return [standardize_values(x.with_dtype(coarsest), moments, scale, bias).with_dtype(x.dtype)]
    moments = compute_moments(x, (0, *range(1 + len(dimensions), x.ndim)), epsilon, x.dtype)
    running = [
        (
            previous * momentum
            + current.reshape(*previous.shape).with_dtype(previous.dtype)
            * (1 - previous.make_constant(momentum))
        ).add_rounding_error()
        for previous, current in zip(parameters[2:], moments)
    ]
    # Runtimes differ on the contents of saved_mean and saved_var, which exist before opset 14.
    saved = [each.mask_undefined(np.array(True)) for each in running]
    return [
        standardize_values(x.with_dtype(coarsest), moments, scale, bias).with_dtype(x.dtype),
        *running,
        *saved,
    ]


@operator(
    partial(draw_batch_norm, channels_last=True), "BatchNormalization", domain=NHWC, opsets=[15, 14, 9, 7]
)
def NhwcBatchNormalization(x: Approx, *parameters: Approx, outputs: int, **attributes: Any) -> list[Approx]:
    result, *rest = BatchNormalization(_to_channels_first(x), *parameters, outputs=outputs, **attributes)
    return [_to_channels_last(result), *rest]
