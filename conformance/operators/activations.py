"""Activations, with their biased and gated forms."""

import math
from collections.abc import Callable

import numpy as np

from conformance.core.dtypes import FLOAT32, is_float
from conformance.operators.registry import MICROSOFT, operator
from conformance.rounding import Approx
from conformance.rounding import functions as f
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.elements import inject_values, make_unary_generator
from conformance.sampling.values import (
    FULL_RANGES,
    SMALL_RANGES,
    STRESS_RANGES,
    Range,
    ValueRanges,
    make_bounded_ranges,
)

_INPUT_RANGES = ValueRanges(
    (*STRESS_RANGES.floats, Range("uniform", -12, 12, 4), Range("signed-magnitudes", 1e-20, 1e30)),
    STRESS_RANGES.integers,
)
_NEAR_OVERFLOW_RANGES = make_bounded_ranges(-6e4, 6e4)  # the sum of two such values may overflow float16
_FACTORS = (2.0, 0.5, 0.1, 1.7, 1.0)
_SLOPES = (*_FACTORS, -0.75, 0.0)
_APPROXIMATIONS = ("tanh", "none")


@operator(make_unary_generator(ValueRanges(_INPUT_RANGES.floats, FULL_RANGES.integers)))
def Relu(x: Approx) -> Approx:
    return f.maximum(x, 0)


def _select_by_sign(x: Approx, negative: Approx, non_negative: Approx) -> Approx:
    return f.where(f.compare(np.less, x, 0), negative, non_negative)


def _draw_prelu(draw: Draw) -> Call:
    shape = draw.shape(label="X.shape")
    return Call(
        [
            draw.tensor(shape, values=_INPUT_RANGES, label="X"),
            draw.tensor(
                draw.broadcastable_shape(shape, label="slope.shape"), values=SMALL_RANGES, label="slope"
            ),
        ]
    )


@operator(_draw_prelu)
def PRelu(x: Approx, slope: Approx) -> Approx:
    return _select_by_sign(x, x * slope.broadcast_to(x.shape), x)


@operator(make_unary_generator(_INPUT_RANGES, alpha=_SLOPES))
def LeakyRelu(x: Approx, *, alpha: float = 0.01) -> Approx:
    return _select_by_sign(x, x * alpha, x)


@operator(make_unary_generator(_INPUT_RANGES, *_SLOPES, alpha=_SLOPES))
def ThresholdedRelu(x: Approx, *, alpha: float = 1.0) -> Approx:
    return f.where(f.compare(np.greater, x, alpha), x, 0)


@operator(make_unary_generator(_INPUT_RANGES, alpha=_SLOPES))
def Elu(x: Approx, *, alpha: float = 1.0) -> Approx:
    return _select_by_sign(x, (f.exp(x) - 1) * alpha, x)


@operator(make_unary_generator(_INPUT_RANGES, alpha=_FACTORS, gamma=_FACTORS))
def Selu(
    x: Approx, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Approx:
    return Elu(x, alpha=alpha) * gamma


@operator(make_unary_generator(_INPUT_RANGES, alpha=_FACTORS))
def Celu(x: Approx, *, alpha: float = 1.0) -> Approx:
    return _select_by_sign(
        x, (f.exp(x / alpha) - 1) * alpha, x.add_rounding_error(4)
    )  # the ONNX function body also divides non-negative elements


@operator(make_unary_generator(_INPUT_RANGES, 2.5, -2.5, alpha=_SLOPES, beta=(0.25, 0.6, 0.0, -1.0)))
def HardSigmoid(x: Approx, *, alpha: float = 0.2, beta: float = 0.5) -> Approx:
    return f.maximum(f.minimum(x * alpha + beta, 1), 0)


@operator(make_unary_generator(_INPUT_RANGES, 3, -3))
def HardSwish(x: Approx) -> Approx:
    return (x * f.maximum(f.minimum(x / 6 + 0.5, 1), 0)).add_rounding_error(2.5)  # a kernel may divide last


def _draw_shrink(draw: Draw) -> Call:
    """Integer inputs are small, so that the result neither wraps nor loses precision in float32."""
    x = draw.tensor(
        draw.shape(label="input.shape"),
        values=ValueRanges(_INPUT_RANGES.floats, SMALL_RANGES.integers),
        label="input",
    )
    lambd = draw.choice(None, 1.5, 2.0, 0.0, label="lambd")
    if is_float(draw.dtype):
        x = inject_values(draw, x, (0.5, -0.5, 1.5, -1.5, 2, -2), 0.2)
    return Call([x], {"lambd": lambd, "bias": draw.choice(None, 1.0, 0.25, -1.5, label="bias")})


@operator(_draw_shrink)
def Shrink(x: Approx, *, bias: float = 0.0, lambd: float = 0.5) -> Approx:
    if not is_float(x.dtype):
        as_float = f.cast(x, FLOAT32)
        shrunk = Shrink(as_float, bias=bias, lambd=lambd)
        is_exact = (as_float.error == 0) & (shrunk.value.astype(FLOAT32) == shrunk.value)
        return f.cast(f.where(is_exact, Approx.exact(shrunk.value, FLOAT32), shrunk), x.dtype)
    above = f.where(f.compare(np.greater, x, lambd), x - bias, 0)
    return f.where(f.compare(np.less, x, -lambd), x + bias, above)


operator(make_unary_generator(_INPUT_RANGES), "Sigmoid")(f.sigmoid)


@operator(make_unary_generator(_INPUT_RANGES))
def Softsign(x: Approx) -> Approx:
    return x / (1 + abs(x))


@operator(make_unary_generator(_INPUT_RANGES))
def Softplus(x: Approx) -> Approx:
    """The tolerance admits a direct log(1 + exp(x)), provided that it does not overflow."""
    return (f.maximum(x, 0) + f.log(1 + f.exp(-abs(x)))).add_rounding_error(4)


@operator(make_unary_generator(_INPUT_RANGES))
def Mish(x: Approx) -> Approx:
    return x * f.tanh(Softplus(x))


@operator(make_unary_generator(_INPUT_RANGES, alpha=_SLOPES))
def Swish(x: Approx, *, alpha: float = 1.0) -> Approx:
    return x * f.sigmoid(x * alpha)


@operator(make_unary_generator(_INPUT_RANGES, alpha=_SLOPES), domain=MICROSOFT)
def QuickGelu(x: Approx, *, alpha: float = 1.702) -> Approx:
    return Swish(x, alpha=alpha)


@operator(make_unary_generator(_INPUT_RANGES, approximate=_APPROXIMATIONS))
@operator(make_unary_generator(_INPUT_RANGES), domain=MICROSOFT)
def Gelu(x: Approx, *, approximate: str = "none") -> Approx:
    if approximate not in _APPROXIMATIONS:
        raise ValueError(f"approximate is {approximate!r}")
    if approximate == "tanh":
        return x * 0.5 * (1 + f.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + f.erf(x / math.sqrt(2)))


def _add_bias(x: Approx, bias: Approx) -> Approx:
    if bias.shape != x.shape[-1:]:
        raise ValueError("bias must have the size of the input's last dimension")
    return x + bias


def _draw_bias_call(draw: Draw, *, optional: bool = False) -> Call:
    shape = draw.shape(1, label="X.shape")
    ranges = draw.choice(
        (_INPUT_RANGES, SMALL_RANGES),
        (_NEAR_OVERFLOW_RANGES, _NEAR_OVERFLOW_RANGES),
        weights=(9, 1),
        label="value_ranges",
    )
    x, bias = (
        draw.tensor(shape, values=ranges[0], label="X"),
        draw.tensor(shape[-1:], values=ranges[1], label="bias"),
    )
    return Call([x, draw.optional(bias, 0.6, label="has_bias") if optional else bias])


@operator(lambda draw: _draw_bias_call(draw, optional=True), domain=MICROSOFT)
def FastGelu(x: Approx, bias: Approx | None = None) -> Approx:
    """The schema does not constrain the length of `bias`. onnxruntime-web tiles it over the flattened `x`."""
    if bias is not None:
        x = x + bias.rearrange(lambda values: values.ravel()[np.arange(x.size) % bias.size].reshape(x.shape))
    return Gelu(x, approximate="tanh")


@operator(_draw_bias_call, domain=MICROSOFT)
def BiasGelu(x: Approx, bias: Approx) -> Approx:
    return Gelu(_add_bias(x, bias))


def _draw_diffusion_shape(draw: Draw, *channels: int) -> list[int]:
    """The kernels of these operators accept only Stable Diffusion's channel counts."""
    channel_count = draw.choice(*channels, weights=(4, 1, 1), label="channel_count")
    row_count = draw.integer(1, 2 if draw.scale == Scale.SMALL else 9, label="row_count")
    return [draw.dimension(max_size=2, label="batch_size"), row_count, channel_count]


def _draw_bias_add(draw: Draw) -> Call:
    shape = _draw_diffusion_shape(draw, 320, 640, 1280)
    return Call(
        [
            draw.tensor(shape, label="X"),
            draw.tensor(shape[-1:], label="bias"),
            draw.tensor(shape, label="skip"),
        ]
    )


@operator(_draw_bias_add, domain=MICROSOFT)
def BiasAdd(x: Approx, bias: Approx, skip: Approx) -> Approx:
    _check_same_shape(x, skip)
    return (_add_bias(x, bias) + skip).add_rounding_error(
        0, x.epsilon * np.abs(skip.value)
    )  # summed in any order


def _draw_bias_split(draw: Draw) -> Call:
    shape = _draw_diffusion_shape(draw, 2560, 5120, 10240)
    return Call([draw.tensor(shape, label="X"), draw.tensor(shape[-1:], values=SMALL_RANGES, label="bias")])


@operator(_draw_bias_split, domain=MICROSOFT)
def BiasSplitGelu(x: Approx, bias: Approx) -> Approx:
    biased, half = _add_bias(x, bias), x.shape[-1] // 2
    return GeGLU(biased[..., half:], biased[..., :half])


def _check_same_shape(a: Approx, b: Approx) -> None:
    if a.shape != b.shape:
        raise ValueError(f"shapes {list(a.shape)} and {list(b.shape)} differ")


def _make_gated_generator(draw_gate: Callable[[Draw], Call]) -> Callable[[Draw], Call]:
    def draw_call(draw: Draw) -> Call:
        gate = draw_gate(draw)
        a = np.asarray(gate.inputs[0])
        return Call([a, draw.tensor(a.shape, values=SMALL_RANGES, label="B")], gate.attributes)

    return draw_call


@operator(_make_gated_generator(make_unary_generator(_INPUT_RANGES, approximate=_APPROXIMATIONS)))
def GeGLU(a: Approx, b: Approx, *, approximate: str = "none") -> Approx:
    _check_same_shape(a, b)
    return Gelu(a, approximate=approximate) * b


@operator(_make_gated_generator(make_unary_generator(_INPUT_RANGES, alpha=_SLOPES)))
def SwiGLU(a: Approx, b: Approx, *, alpha: float = 1.0) -> Approx:
    _check_same_shape(a, b)
    return Swish(a, alpha=alpha) * b
