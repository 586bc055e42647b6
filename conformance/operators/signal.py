"""Fourier transforms, windows and mel filters."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper

from conformance.core.dtypes import FLOAT32, FLOATS, INT32, INT64, INTEGERS, Array
from conformance.operators.registry import NodeInvocation, operator
from conformance.rounding import Approx
from conformance.rounding import functions as f
from conformance.sampling.draw import Call, Draw, Scale, as_int64
from conformance.sampling.values import SMALL_RANGES, Range, ValueRanges

_SIGNAL_RANGES = ValueRanges((*SMALL_RANGES.floats, Range("uniform", 9, 11)), ())
# An inverse transform is a mean, so it is finite where its sums overflow float16.
_SPECTRUM_RANGES = ValueRanges((*_SIGNAL_RANGES.floats, Range("uniform", 2e4, 6e4)), ())
_TWIDDLE_ERROR = 2.0**-11  # that of WGSL's sine and cosine


def _draw_dft(draw: Draw) -> Call:
    draw.scale = min(draw.scale, Scale.LARGE)
    shape, inverse, onesided = (
        draw.shape(1, 4, empty=False, label="shape"),
        draw.flag(label="inverse"),
        draw.flag(label="onesided"),
    )
    axis = draw.integer(0, len(shape) - 1, label="axis")
    if draw.scale > Scale.SMALL:
        axis = shape.index(max(shape))
    elif draw.boolean(0.15, label="is_multipass"):  # lengths that take several passes, and primes
        shape = [min(dimension, 2) for dimension in shape]
        shape[axis] = draw.choice(64, 37, 100, 131, 143, 262, 400, label="multipass_length")
    to_real = bool(inverse and onesided)
    length = None
    if draw.boolean(0.4, label="has_dft_length") or (to_real and shape[axis] == 1):
        # ONNX does not define the effect of excess bins in a one-sided spectrum.
        dft_length = (
            2 * shape[axis] + draw.integer(-2, 1, label="dft_length")
            if to_real
            else shape[axis] + draw.integer(-4, 4, label="length_offset")
        )
        length = np.array(max(dft_length, 1), draw.choice(INT64, INT32, label="length"))
    x = draw.tensor(
        [*shape, 1 + to_real if onesided else draw.choice(1, 2, label="component_count")],
        values=_SPECTRUM_RANGES if inverse else _SIGNAL_RANGES,
        label="input",
    )
    default = axis == (1 if draw.opset < 20 else x.ndim - 2)
    explicit_value = (
        None
        if default and draw.boolean(label="omits_axis")
        else axis - x.ndim * draw.boolean(0.3, label="is_axis_negative")
    )
    attributes = {"inverse": inverse, "onesided": onesided}
    if draw.opset < 20:
        return Call([x, length], attributes | {"axis": explicit_value})
    return Call([x, length, None if explicit_value is None else as_int64(explicit_value)], attributes)


def _compute_dft(x: Approx, axis: int, length: int, *, inverse: bool, onesided: bool) -> Approx:
    """Every input contributes to every output's error, through twiddle factors and a tree of sums."""
    if x.shape[-1] not in (1, 2) or axis == x.ndim - 1:
        raise ValueError(
            "the last dimension must be 1 (real) or 2 (complex), and cannot be the transform axis"
        )
    to_real = inverse and onesided
    x = x[(*[slice(None)] * axis, slice(length // 2 + 1 if to_real else length))]
    signal = x.value @ np.array([1, 1j][: x.shape[-1]])
    result: Array = (np.fft.irfft if to_real else np.fft.ifft if inverse else np.fft.fft)(
        signal, length, axis
    )
    if onesided and not inverse:
        result = result.take(range(length // 2 + 1), axis)
    relative = _TWIDDLE_ERROR + x.epsilon * (1 + math.log2(length) / 2)
    error = (relative * np.abs(x.value) + x.error).sum((axis, -1), keepdims=True)
    value = result[..., None] if to_real else np.stack([result.real, result.imag], -1)
    return Approx(value, error * (1 + to_real) / (length if inverse else 1), x.dtype).add_rounding_error()


def _find_nyquist_fault(invocation: NodeInvocation) -> str | None:
    x, length, axis = (*invocation.inputs, None, None)[:3]
    if (
        not (invocation.attributes.get("inverse") and invocation.attributes.get("onesided"))
        or x is None
        or length is None
    ):
        return None
    bins = x.shape[
        invocation.attributes.get("axis", 1) if invocation.opset < 20 else -2 if axis is None else axis.item()
    ]
    return (
        "its inverse real transform takes a short spectrum's last bin for the Nyquist bin"
        if bins <= length.item() // 2
        else None
    )


@operator(_draw_dft, cpu_fault=_find_nyquist_fault)
def DFT(
    x: Approx,
    length: Approx | None = None,
    axis: Approx | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Approx:
    explicit_value = axis.value.item() if isinstance(axis, Approx) else axis
    axis_index = range(x.ndim)[(1 if opset < 20 else -2) if explicit_value is None else explicit_value]
    default = 2 * (x.shape[axis_index] - 1) if inverse and onesided else x.shape[axis_index]
    return _compute_dft(
        x,
        axis_index,
        default if length is None else length.value.item(),
        inverse=bool(inverse),
        onesided=bool(onesided),
    )


def _draw_stft(draw: Draw) -> Call:
    batch, length = (
        draw.dimension(empty=False, max_size=3, label="batch"),
        draw.choice(
            draw.dimension(empty=False, label="small_length"), 16, 20, weights=(4, 1, 1), label="length"
        ),
    )
    if draw.scale > Scale.SMALL:
        length = draw.choice(length, 64, 131, 400, 512, label="large_length")
    step = draw.integer(1, length + 2, label="step")
    frames = draw.integer(
        1, {Scale.SMALL: 5, Scale.TILED: 2000 // length + 2}.get(draw.scale, 20_000 // length), label="frames"
    )
    onesided, integer_dtype = draw.flag(label="onesided"), draw.choice(INT64, INT32, label="integer_dtype")
    component_count = draw.choice(2, 1, label="component_count") if onesided == 0 else 1
    signal = draw.tensor(
        [
            batch,
            length + (frames - 1) * step + draw.integer(0, step - 1, label="tail_length"),
            component_count,
        ],
        values=_SIGNAL_RANGES,
        label="signal",
    )
    window = draw.optional(
        draw.tensor([length], values=SMALL_RANGES, label="window"), 0.6, label="has_window"
    )
    explicit_value = (
        np.array(length, integer_dtype)
        if window is None or draw.boolean(label="has_explicit_value")
        else None
    )
    return Call([signal, np.array(step, integer_dtype), window, explicit_value], {"onesided": onesided})


@operator(_draw_stft)
def STFT(
    signal: Approx,
    frame_step: Approx,
    window: Approx | None = None,
    frame_length: Approx | None = None,
    *,
    onesided: int = 1,
) -> Approx:
    signal = signal[..., None] if signal.ndim == 2 else signal  # as exporters write a real signal
    default = signal.shape[1] if window is None else window.size
    length, step = default if frame_length is None else frame_length.value.item(), frame_step.value.item()
    if step < 1:
        raise ValueError("frame_step must be positive")
    frames = signal.rearrange(lambda x: sliding_window_view(x, length, 1)[:, ::step].swapaxes(2, 3))
    if window is not None:
        frames = frames * window.reshape(length, 1)
    return _compute_dft(frames, 2, length, inverse=False, onesided=bool(onesided))


def _draw_output_type(draw: Draw) -> int | None:
    dtype = (
        draw.choice(*INTEGERS, label="dtype") if draw.boolean(0.1, label="is_output_integer") else draw.dtype
    )
    return (
        None
        if dtype == FLOAT32 and not draw.boolean(0.3, label="has_output_datatype")
        else helper.np_dtype_to_tensor_dtype(dtype)
    )


def _draw_window(draw: Draw) -> Call:
    periodic = draw.flag(label="periodic")
    size = np.array(
        draw.dimensions(1, empty=False, label="length")[0] + (periodic == 0),
        draw.choice(INT64, INT32, label="size"),
    )
    attributes = {"periodic": periodic, "output_datatype": _draw_output_type(draw)}
    if draw.opset >= 29:
        return Call(
            [size],
            attributes
            | {
                "alpha": draw.choice(None, 0.5, 0.75, label="alpha"),
                "beta": draw.choice(None, 0.25, 0.4, label="beta"),
            },
        )
    return Call([size], attributes)


def _compute_cosine_window(
    size: Approx, periodic: int, output_datatype: int, constant: float, *cosines: float
) -> Approx:
    count = size.value.item()
    if count < 0:
        raise ValueError(f"size {count} is negative")
    angle = Approx.exact(
        2 * np.pi * np.arange(count) / np.float64(count - (not periodic)), FLOAT32
    ).add_rounding_error(4)
    total = sum(
        (f.cos(angle * order) * weight for order, weight in enumerate(cosines, 1)),
        angle.make_constant(constant),
    )
    return f.cast(total, helper.tensor_dtype_to_np_dtype(output_datatype))


@operator(_draw_window, types=FLOATS)
def HannWindow(size: Approx, *, periodic: int = 1, output_datatype: int = 1) -> Approx:
    return _compute_cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@operator(_draw_window, types=FLOATS)
def HammingWindow(
    size: Approx,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = 1,
    opset: int,
) -> Approx:
    alpha, beta = (alpha, beta) if opset >= 29 else (25 / 46, 21 / 46)
    return _compute_cosine_window(size, periodic, output_datatype, alpha, -beta)


@operator(_draw_window, types=FLOATS)
def BlackmanWindow(size: Approx, *, periodic: int = 1, output_datatype: int = 1) -> Approx:
    return _compute_cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


def _draw_mel(draw: Draw) -> Call:
    integer_dtype, rate = (
        draw.choice(INT64, INT32, label="integer_dtype"),
        draw.choice(8000, 16000, 22050, 44100, label="rate"),
    )
    bands = draw.dimension(empty=False, label="bands") * (1 if draw.scale == Scale.SMALL else 7)
    length = (
        draw.choice(16, 7, 33, 64, label="length")
        if draw.scale == Scale.SMALL
        else draw.choice(256, 400, 1023, label="large_length")
    )
    hertz = (
        draw.choice(0, 20, 333.5, label="lower_edge_hertz"),
        rate * draw.choice(0.48, 0.3, 0.11, label="upper_edge_hertz"),
    )
    inputs = [
        *(np.array(value, integer_dtype) for value in (bands, length, rate)),
        *(np.array(value, FLOAT32) for value in hertz),
    ]
    return Call(inputs, {"output_datatype": _draw_output_type(draw)})


@operator(_draw_mel, types=FLOATS)
def MelWeightMatrix(*parameters: Approx, output_datatype: int = 1) -> Approx:
    """Band edges are integer bins. A band is undefined if rounding could move one of its edges."""
    bands, length, rate, lower_edge, upper_edge = (x.value.item() for x in parameters)
    first, last = (2595 * math.log10(1 + edge / 700) for edge in (lower_edge, upper_edge))
    mels = np.linspace(first, last, bands + 3)[:-1]
    hertz = 700 * (10 ** (mels / 2595) - 1)
    error_bound = 2.0**-19 * (hertz + 700) * (hertz > 0)
    corners, low, high = (
        np.floor((length + 1) * (hertz + shift) / rate) for shift in (0, -error_bound, error_bound)
    )
    if corners.max() > length // 2 + 1 or corners.min() < 0:
        raise ValueError("the bands lie outside the spectrum")
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = Approx.exact(np.where(bins == peak, 1, np.maximum(slopes, 0)), FLOAT32)
    weights = f.where(weights.value % 1 == 0, weights, weights.add_rounding_error(2.5))
    is_uncertain = sliding_window_view(low != high, 3).any(1)
    return f.cast(weights.mask_undefined(is_uncertain), helper.tensor_dtype_to_np_dtype(output_datatype))
