"""Normalisations as reductions and elementwise nodes, in float32, with the variance computed in two passes."""

from collections.abc import Sequence
from typing import Any

from conformance.workarounds.builder import Builder, Value, require
from conformance.workarounds.registry import rewrite


def _standardize(
    b: Builder, x: Value, axes: Sequence[int], epsilon: float, *, is_centered: bool = True
) -> tuple[Value, Value, Value]:
    """Returns the result, the mean and the inverse deviation. With Pow for the square, ORT would fuse it again."""
    mean = b.apply_with_axes("ReduceMean", x, axes)
    deviations = x - mean if is_centered else x
    if is_centered:  # removes the rounding error of a large mean
        deviations = deviations - b.apply_with_axes("ReduceMean", deviations, axes)
    inverse = b.Reciprocal(b.Sqrt(b.apply_with_axes("ReduceMean", deviations * deviations, axes) + epsilon))
    return deviations * inverse, mean, inverse


def _apply_affine(x: Value, scale: Value, bias: Value | None) -> Value:
    return x * scale.widen() + bias.widen() if bias else x * scale.widen()


def align_channels(b: Builder, parameter: Value, rank: int) -> Value:
    """Reshapes one value for each channel so that it broadcasts along axis 1."""
    return b.Reshape(parameter, [-1, *[1] * (rank - 2)])


@rewrite("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def expand_layer_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    """ReduceMean and elementwise nodes."""
    require(stash_type == 1 and x.dtype.itemsize <= 4)
    is_centered = b.source.op == "LayerNormalization"
    axes = range(axis % x.rank, x.rank)
    y, mean, inverse = _standardize(b, x.widen(), axes, epsilon, is_centered=is_centered)
    y = _apply_affine(y, scale, bias).cast(scale.dtype)
    return [y, mean, inverse] if is_centered else [y, inverse]


@rewrite("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def expand_skip_norm(
    b: Builder, x: Value, skip: Value, scale: Value, *biases: Value | None, epsilon: float = 1e-12
) -> list[Value]:
    """Add, ReduceMean and elementwise nodes."""
    is_centered = b.source.op == "SkipLayerNormalization"
    output_bias, input_bias = [*[None] * (not is_centered), *biases, None, None][:2]
    total = x.widen() + skip.widen()
    total = total + input_bias.widen() if input_bias else total
    y, mean, inverse = _standardize(b, total, [x.rank - 1], epsilon, is_centered=is_centered)
    y = _apply_affine(y, scale, output_bias).cast(x.dtype)
    return [y, mean if is_centered else mean * 0, inverse, total.cast(x.dtype)]


@rewrite("InstanceNormalization")
def expand_instance_norm(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    """ReduceMean and elementwise nodes."""
    y = _standardize(b, x.widen(), range(2, x.rank), epsilon)[0]
    return _apply_affine(y, *(align_channels(b, each, x.rank) for each in (scale, bias))).cast(x.dtype)


@rewrite("GroupNorm")
def expand_group_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    """ReduceMean and elementwise nodes."""
    images = b.transpose(x.widen(), [0, 3, 1, 2] if channels_last else range(4))
    group_shape = [groups, scale.shape[0] // groups]
    grouped = b.reshape(images, images.get_dimension([0]), group_shape, images.get_dimension([2, 3]))
    y = b.reshape(_standardize(b, grouped, [2, 3, 4], epsilon)[0], b.Shape(images))
    y = _apply_affine(y, *(align_channels(b, each, 4) for each in (scale, bias)))
    y = y * b.Sigmoid(y) if activation else y
    return b.transpose(y, [0, 2, 3, 1] if channels_last else range(4)).cast(x.dtype)


@rewrite("BatchNormalization")
def expand_batch_norm(
    b: Builder, x: Value, *parameters: Value, epsilon: float = 1e-5, spatial: int = 1, **attributes: Any
) -> Value:
    """Sub, Mul and Add."""
    require(
        not attributes.get("training_mode") and all(each.dtype.itemsize <= 4 for each in (x, *parameters))
    )
    scale, bias, mean, variance = (
        align_channels(b, each.widen(), x.rank) if spatial else each.widen() for each in parameters
    )
    return ((x.widen() - mean) * (scale / b.Sqrt(variance + epsilon)) + bias).cast(x.dtype)
