"""Convolutions, pooling and resampling."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from conformance.core.dtypes import FLOAT32, INT64
from conformance.operators.layers.elementwise import add_erf_gelu, add_silu
from conformance.operators.layers.normalization import draw_batch_norm_parameters
from conformance.operators.registry import NHWC, layer, pattern
from conformance.operators.windows import compute_windows
from conformance.sampling.draw import Scale
from conformance.sampling.layers import CHANNELS, HUGE_ELEMENT_COUNT, NORMAL_RANGES, LayerBuilder
from conformance.sampling.values import Range, ValueRanges, make_bounded_ranges

# Grey, RGB, RGBA or latents, two frames, latents with a mask and a masked image, and a space-to-depth stem.
_IMAGE_CHANNELS = (1, 3, 4, 5, 6, 9, 12)
# Sums of these are exact in any order, so a correct target has the CPU's bits, which is cheap to check.
_EXACT_RANGES = ValueRanges((Range("integers", -3, 3),), ())


class ConvShape(NamedTuple):
    input: list[int]
    weight: list[int]
    attributes: dict[str, Any]

    def compute_output_shape(self) -> list[int]:
        names = ("kernel_shape", "strides", "dilations", "pads")
        windows = compute_windows(self.input[2:], **{name: self.attributes[name] for name in names})
        return [self.input[0], self.weight[0], *windows.output_shape]


def _make_attributes(rank: int, kernel: int, stride: int, pad: int, dilation: int = 1) -> dict[str, Any]:
    """Exporters write every attribute, even at its default."""
    sizes = {"kernel_shape": kernel, "strides": stride, "dilations": dilation}
    return {name: [size] * rank for name, size in sizes.items()} | {"pads": [pad] * 2 * rank}


def _draw_channel_pair(graph: LayerBuilder, max_channels: float, kernel_size: int) -> tuple[int, int]:
    """Draws the channel counts of a stem, a head, a layer between them, or a filter from image to image."""
    position = graph.draw.choice("inner", "stem", "head", "filter", weights=(5, 4, 1, 2), label="position")
    max_weights = graph.weight_budget / kernel_size
    if position == "filter":
        return (graph.draw.choice(3, 1, 4, label="image_channels"),) * 2
    if position == "inner":
        channels = graph.draw_channels(min(max_channels, max_weights / 8))
        if channels**2 <= max_weights and graph.draw.boolean(0.6, label="keeps_channels"):
            return channels, channels
    else:
        channels = graph.draw.choice(*_IMAGE_CHANNELS, label="image_channels")
    other = graph.draw_channels(min(max_channels, max_weights / channels), label="output_channels")
    return (other, channels) if position == "head" else (channels, other)


def draw_conv_shape(graph: LayerBuilder, rank: int | None = None) -> ConvShape:
    draw = graph.draw
    rank = rank or draw.choice(2, 1, 3, weights=(14, 5, 1), label="spatial_rank")
    kind = draw.choice("same", "pointwise", "depthwise", "patches", weights=(9, 4, 3, 1), label="kind")
    kind = "pointwise" if draw.scale == Scale.HUGE else kind
    stride, dilation = draw.choice((1, 1), (2, 1), (1, 2), (1, 3), weights=(12, 5, 1, 1), label="steps")
    kernels = ((3, 5, 7, 11), (3, 5, 7), (3,))[rank - 1]
    kernel = draw.choice(*kernels, weights=(9, 1, 1, 1)[: len(kernels)], label="kernel")
    if kind == "pointwise":
        kernel = dilation = 1
    elif kind == "patches":
        kernel, dilation = draw.choice(*(2, 4, 8)[: 4 - rank], label="patch_size"), 1
        stride = kernel
    batch, budget = graph.draw_batch_size(), 3 * graph.budget
    group, max_channels = 1, budget / batch / 16
    if kind == "depthwise":
        channels = output_channels = group = graph.draw_channels(max_channels)
    else:
        channels, output_channels = _draw_channel_pair(graph, max_channels, kernel**rank)
        if channels % 4 == output_channels % 4 == 0 and draw.boolean(0.1, label="is_grouped"):
            group = draw.choice(2, 4, label="group")
    spatial = graph.draw_spatial_shape(rank, budget / batch / max(channels, output_channels))
    if kind == "patches":
        spatial = [max(size, kernel) for size in spatial]
    pad = 0 if kind == "patches" else dilation * (kernel // 2)
    return ConvShape(
        [batch, channels, *spatial],
        [output_channels, channels // group, *[kernel] * rank],
        _make_attributes(rank, kernel, stride, pad, dilation) | {"group": group},
    )


def _draw_photo_shape(graph: LayerBuilder, channels: int, scale: int = 1) -> list[int]:
    """Draws one image that is huge once its height and width are multiplied by `scale`."""
    width = graph.draw.choice(1920, 2048, 1280, 1023, label="width")
    return [1, channels, -(-HUGE_ELEMENT_COUNT // (channels * width * scale)), -(-width // scale)]


def _to_layout(graph: LayerBuilder, shape: Sequence[int]) -> list[int]:
    return [shape[0], *shape[2:], shape[1]] if graph.domain == NHWC else list(shape)


def _draw_conv_operands(graph: LayerBuilder, shape: ConvShape, output_channels: int) -> list[str | None]:
    is_huge = graph.draw.scale == Scale.HUGE
    layout = _to_layout(graph, shape.input)
    x = graph.draw_input(layout, _EXACT_RANGES) if is_huge else graph.draw_input(layout)
    values = _EXACT_RANGES if is_huge else math.prod(shape.weight) // output_channels
    operands: list[str | None] = [x, graph.draw_weight(shape.weight, values, label="W"), None]
    if graph.draw.boolean(0.75, label="has_bias"):
        operands[2] = graph.draw_weight([output_channels], values, label="B")
    return operands


@layer("Conv", weight=30, huge="direct")
@layer("FusedConv", f"{NHWC}.Conv")
def build_conv(graph: LayerBuilder) -> None:
    if graph.draw.scale == Scale.HUGE and not graph.domain:  # a filter over a photo of two megapixels
        photo = _draw_photo_shape(graph, 2)
        photo[1] = graph.draw.integer(1, 2, label="channels")
        weight = [graph.draw.integer(2, 3, label="output_channels"), photo[1], 3, 3]
        shape = ConvShape(photo, weight, _make_attributes(2, 3, 1, 1))
    else:
        shape = draw_conv_shape(graph)
    activation: dict[str, Any] = {}
    if graph.op == "FusedConv":
        name, parameters = graph.draw.choice(("Relu", None), ("Clip", [0.0, 6.0]), label="activation")
        activation = {"activation": name, "activation_params": parameters}
    graph.add_operator(*_draw_conv_operands(graph, shape, shape.weight[0]), **shape.attributes, **activation)


type _Epilogue = Callable[[LayerBuilder, str, list[int]], object]


def _register_conv_pattern(name: str, add_epilogue: _Epilogue, min_opset: int = 11) -> None:
    def build(graph: LayerBuilder) -> None:
        shape = draw_conv_shape(graph, graph.draw.choice(2, 1, weights=(4, 1), label="spatial_rank"))
        y = graph.add_operator(*_draw_conv_operands(graph, shape, shape.weight[0]), **shape.attributes)
        add_epilogue(graph, y, shape.compute_output_shape())

    build.__name__ = f"build_conv_{name}"
    pattern("Conv", min_opset=min_opset)(build)


def _make_activation(op: str, **parameters: float) -> _Epilogue:
    return lambda graph, y, shape: graph.add_node(op, y, **parameters)


def _make_channel_operation(op: str) -> _Epilogue:
    return lambda graph, y, shape: graph.add_node(
        op, y, graph.draw_weight([shape[1], *[1] * (len(shape) - 2)], NORMAL_RANGES, label="per_channel")
    )


def _add_batch_norm(graph: LayerBuilder, y: str, shape: list[int]) -> None:
    graph.add_node(
        "Relu", graph.add_node("BatchNormalization", y, *draw_batch_norm_parameters(graph, shape[1]))
    )


def _add_residual(graph: LayerBuilder, y: str, shape: list[int]) -> None:
    graph.add_node("Relu", graph.add_node("Add", y, graph.draw_input(shape, label="residual")))


_register_conv_pattern("relu", _make_activation("Relu"))
_register_conv_pattern("sigmoid", _make_activation("Sigmoid"))
_register_conv_pattern("tanh", _make_activation("Tanh"))
_register_conv_pattern("elu", _make_activation("Elu"))
_register_conv_pattern("leaky_relu", _make_activation("LeakyRelu", alpha=0.1))
_register_conv_pattern("clip", _make_activation("Clip", min=0.0, max=6.0))
_register_conv_pattern("hard_sigmoid", _make_activation("HardSigmoid", alpha=1 / 6, beta=0.5))
_register_conv_pattern("hard_swish", _make_activation("HardSwish"), 14)
_register_conv_pattern("softplus", _make_activation("Softplus"))
_register_conv_pattern("thresholded_relu", _make_activation("ThresholdedRelu"))
_register_conv_pattern("gelu", _make_activation("Gelu"), 20)
_register_conv_pattern("erf_gelu", lambda graph, y, shape: add_erf_gelu(graph, y))
_register_conv_pattern("silu", lambda graph, y, shape: add_silu(graph, y))
_register_conv_pattern("add", _make_channel_operation("Add"))
_register_conv_pattern("mul", _make_channel_operation("Mul"))
_register_conv_pattern("batch_norm", _add_batch_norm)
_register_conv_pattern("residual", _add_residual)


def _register_stem(channels: int) -> None:
    """Kernels derive their vector width from the channel count, so a run has a stem for each kind of image."""

    def build(graph: LayerBuilder) -> None:
        kernel, stride = graph.draw.choice((3, 1), (3, 2), (7, 2), (5, 1), weights=(4, 3, 2, 1), label="form")
        batch, max_channels = graph.draw_batch_size(), min(graph.weight_budget / channels / kernel**2, 128)
        output_channels = graph.draw_size(CHANNELS, max_channels, label="output_channels")
        spatial = graph.draw_spatial_shape(2, 3 * graph.budget / batch / max(channels, output_channels))
        attributes = _make_attributes(2, kernel, stride, kernel // 2) | {"group": 1}
        shape = ConvShape(
            [batch, channels, *spatial], [output_channels, channels, kernel, kernel], attributes
        )
        graph.add_operator(*_draw_conv_operands(graph, shape, output_channels), **attributes)

    build.__name__ = f"build_stem_{channels:02}"
    pattern("Conv")(build)


for _channels in _IMAGE_CHANNELS:
    _register_stem(_channels)


@pattern("Pad")
def build_padded_conv(graph: LayerBuilder) -> None:
    """Explicit padding, as TensorFlow exports it, which optimisers move into the next node."""
    shape = draw_conv_shape(graph, 2)
    x, weight, bias = _draw_conv_operands(graph, shape, shape.weight[0])
    graph.add_node(
        "Conv", graph.add_operator(x, pads=[0, 0, 0, 0, 0, 0, 1, 1]), weight, bias, **shape.attributes
    )


@pattern("MaxPool", "AveragePool")
def build_padded_pool(graph: LayerBuilder) -> None:
    padded = graph.add_node("Pad", graph.draw_input(graph.draw_image_shape()), pads=[0, 0, 1, 1, 0, 0, 1, 1])
    graph.add_operator(padded, kernel_shape=[3, 3], strides=[2, 2])


@layer("ConvTranspose", f"{NHWC}.ConvTranspose", huge="direct")
def build_upsampling_conv(graph: LayerBuilder) -> None:
    """The decoders of U-Nets, GANs and vocoders."""
    draw = graph.draw
    if draw.scale == Scale.HUGE:
        rank, (kernel, stride, pad, output_padding) = 2, (2, 2, 0, 0)
        input_shape, output_channels = _draw_photo_shape(graph, 1, stride), 1
    else:
        rank = draw.choice(2, 1, 3, weights=(6, 3, 1), label="spatial_rank")
        forms = [(2, 2, 0, 0), (4, 2, 1, 0), (3, 2, 1, 1), (3, 1, 1, 0), (16, 8, 4, 0), (20, 10, 5, 0)]
        kernel, stride, pad, output_padding = draw.choice(*forms[: (6, 4, 1)[rank - 1]], label="form")
        batch = graph.draw_batch_size()
        budget = 3 * graph.budget / batch / stride**rank
        channels, output_channels = _draw_channel_pair(graph, budget / 16, kernel**rank)
        input_shape = [
            batch,
            channels,
            *graph.draw_spatial_shape(rank, budget / max(channels, output_channels)),
        ]
    attributes = _make_attributes(rank, kernel, stride, pad) | {"group": 1}
    attributes["output_padding"] = [output_padding] * rank if output_padding else None
    shape = ConvShape(input_shape, [input_shape[1], output_channels, *[kernel] * rank], attributes)
    graph.add_operator(*_draw_conv_operands(graph, shape, output_channels), **attributes)


@layer("ConvTranspose", huge=None)
def build_score_upsampling(graph: LayerBuilder) -> None:
    """Doubles the resolution and keeps the channels, as in segmentation heads and feature pyramids."""
    batch = graph.draw_batch_size()
    channels = graph.draw_channels((graph.weight_budget / 16) ** 0.5)
    kernel, pad = graph.draw.choice((4, 1), (2, 0), label="form")
    input_shape = [batch, channels, *graph.draw_spatial_shape(2, graph.budget / batch / channels)]
    shape = ConvShape(input_shape, [channels, channels, kernel, kernel], _make_attributes(2, kernel, 2, pad))
    graph.add_operator(*_draw_conv_operands(graph, shape, channels), **shape.attributes)


@layer("DeformConv")
def build_deformable_conv(graph: LayerBuilder) -> None:
    batch, channels = graph.draw_batch_size(), graph.draw_channels(16)
    spatial = graph.draw_spatial_shape(2, graph.budget / batch / 18)
    channels = 1 if graph.draw.scale == Scale.HUGE else channels
    x = graph.draw_input([batch, channels, *spatial])
    weight = graph.draw_weight([channels, channels, 3, 3], 9 * channels, label="W")
    offsets = graph.draw_input([batch, 18, *spatial], make_bounded_ranges(-2, 2), label="offset")
    graph.add_operator(x, weight, offsets, **_make_attributes(2, 3, 1, 1))


@layer("CausalConvWithState")
def build_state_space_conv(graph: LayerBuilder) -> None:
    batch, length, channels = graph.draw_token_shape()
    x = graph.draw_input([batch, channels, length])
    weight, bias = graph.draw_weight([channels, 1, 4], 4, label="W"), graph.draw_weight([channels], label="B")
    state = graph.draw_input([batch, channels, 3], label="past_state")
    graph.add_operator(x, weight, bias, state, activation="silu", outputs=2)


@layer("MaxPool", "AveragePool", "LpPool")
def build_pool(graph: LayerBuilder) -> None:
    shape = graph.draw_image_shape(graph.draw.choice(2, 1, 3, weights=(8, 2, 1), label="spatial_rank"))
    forms = [(3, 2, 1), (3, 1, 1), (5, 1, 2), *[(2, 2, 0)] * 2 * (min(shape[2:]) > 1)]
    attributes = _make_attributes(len(shape) - 2, *graph.draw.choice(*forms, label="form"))
    if graph.op != "MaxPool":
        del attributes["dilations"]
    if graph.op == "AveragePool":
        attributes["count_include_pad"] = graph.draw.choice(1, 0, label="count_include_pad")
    if graph.op != "LpPool":
        attributes["ceil_mode"] = int(graph.draw.boolean(0.2, label="ceil_mode"))
    graph.add_operator(graph.draw_input(shape), **attributes)


@layer("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def build_global_pool(graph: LayerBuilder) -> None:
    graph.add_operator(graph.draw_input(graph.draw_image_shape()))


@pattern("GlobalAveragePool")
def build_squeeze_excitation(graph: LayerBuilder) -> None:
    x = graph.draw_input(graph.draw_image_shape())
    graph.add_node("Mul", x, graph.add_node("Sigmoid", graph.add_operator(x)))


@layer("MaxUnpool", huge="direct")
def build_unpool(graph: LayerBuilder) -> None:
    shape = _draw_photo_shape(graph, 1, 2) if graph.draw.scale == Scale.HUGE else graph.draw_image_shape()
    batch, channels, height, width = shape
    rows, columns = 2 * np.indices((batch * channels * height, width))
    row_offsets, column_offsets = graph.draw.random_generator(label="indices").integers(
        2, size=(2, *rows.shape)
    )
    indices = ((rows + row_offsets) * 2 * width + columns + column_offsets).reshape(shape)
    x = graph.draw_input(shape)
    graph.add_operator(x, graph.add_activation(indices, shape), kernel_shape=[2, 2], strides=[2, 2])


@layer("Col2Im")
def build_fold(graph: LayerBuilder) -> None:
    batch, channels, height, width = graph.draw_image_shape()
    x = graph.draw_input([batch, channels * 4, height * width])
    graph.add_operator(x, [2 * height, 2 * width], [2, 2], strides=[2, 2])


@layer("Resize", "Upsample", min_opset=9)
def build_upsample(graph: LayerBuilder) -> None:
    """The forms of `torch.nn.functional.interpolate`."""
    draw, shape = graph.draw, graph.draw_image_shape()
    x, scales = graph.draw_input(shape), np.array([1, 1, 2, 2], FLOAT32)
    if graph.opset < 11:
        graph.add_operator(x, scales, mode=draw.choice("nearest", "linear", label="mode"))
        return
    mode, transformation = draw.choice(
        ("nearest", "asymmetric"),
        ("linear", "half_pixel"),
        ("linear", "align_corners"),
        ("linear", "pytorch_half_pixel"),
        ("cubic", "half_pixel"),
        weights=(4, 3, 2, 1, 1),
        label="mode",
    )
    omitted = np.empty(0, FLOAT32) if graph.opset < 13 else None
    operands: list[Any] = [omitted, scales]
    if draw.scale != Scale.HUGE and draw.boolean(0.4, label="has_sizes"):
        operands = [omitted, omitted, [*shape[:2], *graph.draw_spatial_shape(2, 4 * math.prod(shape[2:]))]]
    attributes: dict[str, Any] = {"coordinate_transformation_mode": transformation, "nearest_mode": "floor"}
    graph.add_operator(x, *operands, mode=mode, cubic_coeff_a=-0.75, **attributes)


@layer("GridSample")
def build_warp(graph: LayerBuilder) -> None:
    shape = graph.draw_image_shape()
    x = graph.draw_input(shape)
    grid = graph.draw_input([shape[0], *shape[2:], 2], make_bounded_ranges(-1.1, 1.1), label="grid")
    padding = graph.draw.choice("zeros", "border", label="padding_mode")
    graph.add_operator(
        x, grid, padding_mode=padding, align_corners=graph.draw.integer(0, 1, label="align_corners")
    )


@layer("AffineGrid", huge="direct")
def build_spatial_transformer(graph: LayerBuilder) -> None:
    is_huge = graph.draw.scale == Scale.HUGE
    shape = _draw_photo_shape(graph, 2) if is_huge else graph.draw_image_shape()
    graph.add_operator(graph.draw_input([shape[0], 2, 3], NORMAL_RANGES), shape)


@layer("RoiAlign", "MaxRoiPool", huge="direct")
def build_region_pool(graph: LayerBuilder) -> None:
    """Boxes in image coordinates, on a feature map of stride 4."""
    is_huge = graph.draw.scale == Scale.HUGE
    shape = _draw_photo_shape(graph, 16) if is_huge else graph.draw_image_shape()
    count, random = graph.draw.integer(1, 3, label="box_count"), graph.draw.random_generator(label="boxes")
    corners = np.sort(random.integers(0, 4 * np.array(shape[:1:-1]), (count, 2, 2)), 1).reshape(count, 4)
    x, images = graph.draw_input(shape), random.integers(0, shape[0], count, INT64)
    if graph.op == "MaxRoiPool":
        corners[:, 2:] = corners[:, :2] + (corners[:, 2:] - corners[:, :2]) % 64  # keeps the bin edges exact
        rois = graph.add_input(np.column_stack([images, corners]).astype(graph.draw.dtype))
        graph.add_operator(x, rois, pooled_shape=[7, 7], spatial_scale=0.25)
    else:
        boxes = graph.add_input(corners.astype(graph.draw.dtype)), graph.add_input(images)
        graph.add_operator(x, *boxes, output_height=7, output_width=7, sampling_ratio=2, spatial_scale=0.25)
