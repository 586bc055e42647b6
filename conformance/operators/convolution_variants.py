"""The convolutions that ONNX Runtime's optimiser creates: with a fused activation, or in NHWC layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from conformance.core.dtypes import FLOATS
from conformance.operators.convolution import (
    Conv,
    ConvSpec,
    ConvTranspose,
    draw_conv_call,
    draw_conv_spec,
    draw_conv_transpose_spec,
)
from conformance.operators.registry import MICROSOFT, NHWC, operator
from conformance.operators.windows import compute_windows
from conformance.rounding import Approx
from conformance.rounding.functions import maximum, minimum, sigmoid, tanh
from conformance.rounding.products import add_bias
from conformance.sampling.draw import Call, Draw
from conformance.sampling.values import SMALL_RANGES


def _clip(y: Approx, minimum_value: float, maximum_value: float) -> Approx:
    return minimum(maximum(y, minimum_value), maximum_value)


_ACTIVATIONS: dict[str, Callable[..., Approx]] = {
    "": lambda y: y,
    "Relu": lambda y: maximum(y, 0),
    "Tanh": tanh,
    "Sigmoid": sigmoid,
    "Clip": _clip,
    "LeakyRelu": lambda y, alpha: maximum(y, 0) + minimum(y, 0) * alpha,
    "HardSigmoid": lambda y, alpha, beta: _clip(y * alpha + beta, 0, 1),
    "HardSwish": lambda y: y * _clip(y / 6 + 0.5, 0, 1),
}


def _draw_activation(draw: Draw, spec: ConvSpec) -> ConvSpec:
    name, parameters = draw.choice(
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("Clip", draw.choice([0.0, 6.0], [-1.5, 2.25], [-40.0, -0.5], label="clip_params")),
        ("LeakyRelu", draw.choice([0.125], [0.01], [2.0], [-0.5], label="leaky_relu_params")),
        ("HardSigmoid", draw.choice([0.2, 0.5], [0.0625, 0.25], [-2.0, 0.75], label="hard_sigmoid_params")),
        label="activation",
    )
    return replace(spec, attributes=spec.attributes | {"activation": name, "activation_params": parameters})


def draw_fused_conv(draw: Draw) -> Call:
    spec = draw_conv_spec(draw)
    call = draw_conv_call(draw, _draw_activation(draw, spec))
    if not draw.boolean(0.15, label="has_skip"):
        return call
    window_attributes = {
        name: value for name, value in spec.attributes.items() if name not in ("group", "kernel_shape")
    }
    dimensions = compute_windows(
        spec.input_shape[2:], spec.weight_shape[2:], **window_attributes
    ).output_shape
    return replace(
        call,
        inputs=[
            *call.inputs,
            draw.tensor(
                [spec.input_shape[0], spec.output_channels, *dimensions], values=SMALL_RANGES, label="skip"
            ),
        ],
    )


@operator(draw_fused_conv, domain=MICROSOFT)
def FusedConv(
    x: Approx,
    w: Approx,
    bias: Approx | None = None,
    skip: Approx | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Approx:
    y = add_bias(Conv(x, w, bias, **attributes), skip, w.size // max(w.shape[0], 1))
    return _ACTIVATIONS[activation](y, *activation_params)


def _draw_nhwc_call(draw: Draw, spec: ConvSpec) -> Call:
    batch, channels, *dimensions = spec.input_shape
    return draw_conv_call(draw, replace(spec, input_shape=[batch, *dimensions, channels]))


def draw_nhwc_conv(draw: Draw) -> Call:
    spec = draw_conv_spec(draw, (5, 12, 2))
    return _draw_nhwc_call(
        draw, _draw_activation(draw, spec) if draw.boolean(0.3, label="has_activation") else spec
    )


def _make_nhwc_definition(convolve: Callable[..., Approx]) -> Callable[..., Approx]:
    def define(
        x: Approx,
        w: Approx,
        bias: Approx | None = None,
        *,
        activation: str = "",
        activation_params: Sequence[float] = (),
        **attributes: Any,
    ) -> Approx:
        y = convolve(x.transpose(0, -1, *range(1, x.ndim - 1)), w, bias, **attributes)
        return _ACTIVATIONS[activation](y, *activation_params).transpose(0, *range(2, x.ndim), 1)

    return define


operator(draw_nhwc_conv, "Conv", domain=NHWC, types=FLOATS, opsets=(11, 1))(_make_nhwc_definition(Conv))
operator(
    lambda draw: _draw_nhwc_call(draw, draw_conv_transpose_spec(draw)),
    "ConvTranspose",
    domain=NHWC,
    types=FLOATS,
    opsets=(11, 1),
)(_make_nhwc_definition(ConvTranspose))
