"""Rewrites of convolutions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conformance.core.dtypes import INT64, Array
from conformance.workarounds.builder import Builder, Value, require
from conformance.workarounds.registry import rewrite
from conformance.workarounds.rewrites.normalization import align_channels

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_NHWC_OPERATORS = (*_CONVOLUTIONS, "BatchNormalization", "InstanceNormalization")
_VECTOR_WIDTH = 4
_MAX_SPLIT_GROUPS = 32
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda b, y: y,
    "Relu": lambda b, y: b.Relu(y),
    "Tanh": lambda b, y: b.Tanh(y),
    "Sigmoid": lambda b, y: b.Sigmoid(y),
    "Clip": lambda b, y, low, high: b.Clip(y, low, high),
    "LeakyRelu": lambda b, y, alpha: b.LeakyRelu(y, alpha=alpha),
    "HardSigmoid": lambda b, y, alpha, beta: b.HardSigmoid(y, alpha=alpha, beta=beta),
}


def _complete_attributes(w: Value, attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns `attributes` with every default stated."""
    rank = w.rank - 2
    kernel_shape = attributes.get("kernel_shape") or [w.get_static_dimension(2 + i) for i in range(rank)]
    defaults = {"kernel_shape": kernel_shape, "strides": [1] * rank, "dilations": [1] * rank, "group": 1}
    has_pads = attributes.get("auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in attributes
    return defaults | ({"pads": [0] * 2 * rank} if has_pads else {}) | attributes


def _get_spans(attributes: dict[str, Any]) -> Array:
    return (np.array(attributes["kernel_shape"], INT64) - 1) * attributes["dilations"] + 1


def _remove_padding(attributes: dict[str, Any]) -> dict[str, Any]:
    removed = dict.fromkeys(("auto_pad", "output_padding", "output_shape"))
    return attributes | removed | {"pads": [0] * 2 * len(attributes["strides"])}


def _pad_spatial_axes(b: Builder, x: Value, before: Any, after: Any) -> Value:
    return b.Pad(x, b.Concat([0, 0], before, [0, 0], after, axis=0))


@rewrite(*_CONVOLUTIONS)
def state_default_attributes(b: Builder, x: Value, w: Value, *bias: Value, **attributes: Any) -> list[Value]:
    """The default attributes stated explicitly."""
    require((complete := _complete_attributes(w, attributes)) != attributes)
    return b.repeat_source(x, w, *bias, **complete)


@rewrite("ConvTranspose")
def fold_output_padding(b: Builder, x: Value, w: Value, *bias: Value, **attributes: Any) -> Value:
    """output_padding subtracted from the end pads."""
    attributes = _complete_attributes(w, attributes)
    require("pads" in attributes and any(output_padding := attributes.pop("output_padding", ())))
    require("output_shape" not in attributes)
    pads = np.array(attributes["pads"]) - [*[0] * len(output_padding), *output_padding]
    require(pads.min() >= 0)
    return b.ConvTranspose(x, w, *bias, **attributes | {"pads": pads.tolist()})


@rewrite("Conv", emits=["Conv"])
def pad_input_explicitly(b: Builder, x: Value, w: Value, *bias: Value, **attributes: Any) -> Value:
    """A Pad before the convolution, instead of its pads."""
    attributes, rank = _complete_attributes(w, attributes), w.rank - 2
    if (auto_pad := attributes.get("auto_pad", "")).startswith("SAME"):
        dimensions, strides = x.get_dimension(range(2, w.rank)), np.array(attributes["strides"], INT64)
        last_start = ((dimensions + (strides - 1)) / strides - 1) * strides
        total = b.maximum(last_start + _get_spans(attributes) - dimensions, 0)
        before = total / 2 if auto_pad == "SAME_UPPER" else total - total / 2
        padded = _pad_spatial_axes(b, x, before, total - before)
    else:
        require(any(pads := attributes.get("pads", ())))
        padded = _pad_spatial_axes(b, x, pads[:rank], pads[rank:])
    return b.Conv(b.add_barrier(padded), w, *bias, **_remove_padding(attributes))


@rewrite("Conv")
def pad_input_channels(b: Builder, x: Value, w: Value, *bias: Value, **attributes: Any) -> Value:
    """The input channels padded with zeros to a multiple of 4."""
    attributes, pads = _complete_attributes(w, attributes), [0] * 2 * w.rank
    pads[w.rank + 1] = -w.get_static_dimension(1) % _VECTOR_WIDTH
    require(attributes["group"] == 1 and any(pads))
    return b.Conv(b.Pad(x, pads), b.Pad(w, pads), *bias, **attributes)


def _compute_output_window(b: Builder, x: Value, attributes: dict[str, Any]) -> tuple[Value, Value, Value]:
    """For ConvTranspose: the unpadded result's dimensions, and the start and size of the output within it."""
    strides = np.array(attributes["strides"], INT64)
    rank, auto_pad = len(strides), attributes.get("auto_pad", "")
    dimensions = x.get_dimension(range(2, rank + 2))
    full_size = (dimensions - 1) * strides + _get_spans(attributes)
    extended = full_size + attributes.get("output_padding", [0] * rank)
    if "output_shape" in attributes or auto_pad.startswith("SAME"):
        output_shape = attributes.get("output_shape")
        size = b.add_constant(np.array(output_shape[-rank:], INT64)) if output_shape else dimensions * strides
        excess = b.maximum(extended - size, 0)
        return full_size, excess / 2 if auto_pad == "SAME_UPPER" else excess - excess / 2, size
    before, after = np.array(attributes.get("pads", [0] * 2 * rank), INT64).reshape(2, rank)
    return full_size, b.add_constant(before), extended - (before + after)


@rewrite("ConvTranspose", emits=["ConvTranspose"])
def crop_output_explicitly(
    b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any
) -> Value:
    """Pad and Slice after the convolution, instead of its pads and output_padding."""
    attributes, axes = _complete_attributes(w, attributes), list(range(2, w.rank))
    require(any(attributes.get("pads", [1])) or any(attributes.get("output_padding", ())))
    full_size, start, size = _compute_output_window(b, x, attributes)
    y = b.ConvTranspose(x, w, **_remove_padding(attributes))
    y = _pad_spatial_axes(b, y, [0] * len(axes), b.maximum(start + size - full_size, 0))
    y = b.Slice(y, start, start + size, axes)
    return y + align_channels(b, bias, w.rank) if bias else y


@rewrite(*_CONVOLUTIONS, emits=_CONVOLUTIONS)
def split_groups(b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    """One convolution for each group."""
    attributes = _complete_attributes(w, attributes)
    require(1 < (group_count := attributes["group"]) <= _MAX_SPLIT_GROUPS)
    weight_shape = [w.shape[0] // group_count, *w.shape[1:]]
    output_count, input_count = weight_shape[:2] if b.source.op == "Conv" else weight_shape[1::-1]

    def slice_group(tensor: Value, index: int, size: int, axis: int) -> Value:
        return b.Slice(tensor, [index * size], [(index + 1) * size], [axis])

    results = [
        b.repeat_source(
            slice_group(x, index, input_count, 1),
            slice_group(w, index, weight_shape[0], 0).with_shape(weight_shape),
            bias and slice_group(bias, index, output_count, 0),
            **attributes | {"group": 1},
        )[0]
        for index in range(group_count)
    ]
    return b.concatenate(results, 1)


@rewrite(*_CONVOLUTIONS)
def convolve_in_two_dimensions(b: Builder, x: Value, w: Value, *bias: Value, **attributes: Any) -> Value:
    """A 2-D convolution of width 1."""
    require(w.rank == 3)
    attributes = _complete_attributes(w, attributes)
    neutral_values = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_shape": 1, "output_padding": 0}
    for name in neutral_values.keys() & attributes.keys():
        attributes[name] = [attributes[name][-1], neutral_values[name]]
    if "pads" in attributes:
        attributes["pads"] = [attributes["pads"][0], 0, attributes["pads"][1], 0]
    return b.squeeze(b.repeat_source(b.unsqueeze(x, 3), b.unsqueeze(w, 3), *bias, **attributes)[0], 3)


@rewrite("ConvTranspose", emits=["Conv"])
def replace_conv_transpose_with_conv(
    b: Builder, x: Value, w: Value, *bias: Value, **attributes: Any
) -> Value:
    """A Conv of the input with zeros inserted, with the weights reversed."""
    attributes = _complete_attributes(w, attributes)
    input_count, output_count, *kernel = w.shape
    group_count, rank = attributes["group"], len(kernel)
    require(not w.is_empty)
    _, starts, sizes = _compute_output_window(b, x, attributes)
    dilated = _pad_spatial_axes(b, x, [0] * rank, [1] * rank)  # the appended index reads as zero
    filters = b.Reshape(w, [group_count, input_count // group_count, output_count, -1])
    filters = b.Gather(b.transpose(filters, [0, 2, 1, 3]), np.arange(np.prod(kernel))[::-1].copy(), axis=3)
    for axis, (stride, span) in enumerate(zip(attributes["strides"], _get_spans(attributes).tolist())):
        start, size = (b.Gather(each, np.array(axis, INT64)) for each in (starts, sizes))
        positions, dimension = b.Range(start - (span - 1), start + size, 1), x.get_dimension(2 + axis)
        indices = positions / stride
        is_sample = b.And(b.Equal(indices * stride, positions), b.Greater(positions, -1))
        dilated = b.Gather(
            dilated, b.Where(is_sample, b.minimum(indices, dimension), dimension), axis=2 + axis
        )
    shape = [group_count * output_count, input_count // group_count, *kernel]
    attributes = _remove_padding(attributes) | {"strides": [1] * rank}
    return b.Conv(dilated, b.Reshape(filters, shape).with_shape(shape), *bias, **attributes)


def _apply_activation(b: Builder, y: Value, name: str, parameters: Sequence[float]) -> Value:
    require(name in _ACTIVATIONS)
    return _ACTIVATIONS[name](b, b.add_barrier(y) if name else y, *parameters)


@rewrite("FusedConv", emits=["Conv"])
def expand_fused_conv(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    """Conv and its activation as separate nodes."""
    y = b.Conv(x, w, bias, **attributes)
    return _apply_activation(b, b.add_barrier(y) + skip if skip else y, activation, activation_params)


@rewrite(*(f"com.ms.internal.nhwc.{op}" for op in _NHWC_OPERATORS), emits=_NHWC_OPERATORS)
def convert_to_channels_first(
    b: Builder,
    x: Value,
    *parameters: Value | None,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    """The standard operator between two Transpose nodes."""
    require(x.rank > 2 and attributes.pop("spatial", 1) and not attributes.pop("training_mode", 0))
    images = b.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])
    y = b.add_single_output_node(b.source.op, images, *parameters, **attributes)
    return b.transpose(_apply_activation(b, y, activation, activation_params), [0, *range(2, x.rank), 1])
