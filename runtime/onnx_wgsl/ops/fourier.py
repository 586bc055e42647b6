"""Discrete Fourier transforms. An intermediate complex number is stored as one 64-bit element."""

from onnx_wgsl.dtypes import FLOAT32, INT32, UINT64
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import normalize_axis
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply, read_scalar

_FORWARD, _INVERSE = -1.0, 1.0  # the sign of the angles
_MAX_SINGLE_PASS_LENGTH = 32  # one pass computes a transform of up to this length
_MAX_RADIX = 127  # a length with a larger prime factor uses Bluestein's algorithm


def _to_complex(parts: Tensor, length: int) -> Tensor:
    """Converts rows [..., n, 1 or 2] to complex rows, truncated or zero-padded to `length`."""
    parts = parts[..., :length, :].widen()
    if parts.shape[-2:] != (length, 2):
        provided, parts = parts, Tensor.full((*parts.shape[:-2], length, 2), 0, FLOAT32).copy()
        parts[..., : provided.shape[-2], : provided.shape[-1]] = provided
    return Tensor(parts.to_dense().storage, UINT64, parts.shape[:-1])


def _to_components(rows: Tensor) -> Tensor:
    return Tensor(rows.to_dense().storage, FLOAT32, (*rows.shape, 2))


def _compute_twiddles(count: int, length: int, direction: float, *, chirp: bool = False) -> Tensor:
    result = Tensor.empty([count], UINT64)
    launch_kernel(
        "fourier.roots",
        threads=count,
        length=length,
        direction=direction,
        chirp=chirp,
        done=0,
        radix=0,
        kept=0,
        result=result,
    )
    return result


def _factor_length(length: int) -> list[int] | None:
    radices = []
    while length > _MAX_SINGLE_PASS_LENGTH:
        radix = next((r for r in (*range(8, 1, -1), *range(9, _MAX_RADIX + 1)) if length % r == 0), None)
        if radix is None:
            return None
        radices.append(radix)
        length //= radix
    return [*radices, length] if length > 1 or not radices else radices


def _transform(rows: Tensor, direction: float, kept: int) -> Tensor:
    """Returns the first `kept` outputs of each row's unnormalized transform."""
    length = rows.shape[-1]
    radices = _factor_length(length)
    if radices is None:
        return _transform_by_convolution(rows, direction, kept)
    twiddles, done = _compute_twiddles(length, length, direction), 1
    for radix in radices:
        result = Tensor.empty((*rows.shape[:-1], kept if done * radix == length else length), UINT64)
        launch_kernel(
            "fourier.combine",
            threads=result.size,
            length=length,
            direction=direction,
            chirp=False,
            done=done,
            radix=radix,
            kept=result.shape[-1],
            result=result,
            input=rows,
            twiddles=twiddles,
        )
        rows, done = result, done * radix
    return rows


def _transform_by_convolution(rows: Tensor, direction: float, kept: int) -> Tensor:
    """Bluestein's algorithm: nk = (n² + k² - (k - n)²) / 2."""
    length = rows.shape[-1]
    padded = 1 << (2 * length - 2).bit_length()
    chirp, opposite = (
        _compute_twiddles(length, 2 * length, sign, chirp=True) for sign in (direction, -direction)
    )
    kernel = _to_complex(_to_components(opposite), padded)
    kernel[:-length:-1] = opposite[1:]
    signal = _to_complex(_to_components(apply("multiply_complex", rows, chirp)), padded)
    spectra = (
        _transform(x, _FORWARD, padded)
        for x in (signal, _to_complex(_to_components(kernel) / padded, padded))
    )
    return apply(
        "multiply_complex", _transform(apply("multiply_complex", *spectra), _INVERSE, kept), chirp[:kept]
    )


@operator(since=20)
def DFT(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = normalize_axis(-2 if axis is None else read_scalar(axis), x.ndim)
    if along == x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise InvalidInput("the last axis must hold just a real and perhaps an imaginary part")
    rows, to_real = x.move_axis(along, -2).widen(), inverse and onesided
    n = read_scalar(length) if length is not None else 2 * (x.shape[along] - 1) if to_real else x.shape[along]
    if n < 1:
        raise InvalidInput(f"a transform cannot have the length {n}")
    if to_real:  # a bin counts twice for its conjugate, except at 0 and the Nyquist frequency
        rows = rows[..., : n // 2 + 1, :]
        rows = apply(
            "double_paired_bin", rows, Tensor.arange(rows.shape[-2])[:, None], Tensor.from_host(n, INT32)
        )
    kept = n // 2 + 1 if onesided and not inverse else n
    result = _to_components(_transform(_to_complex(rows, n), _INVERSE if inverse else _FORWARD, kept))
    if inverse:
        result = result[..., : 1 if to_real else 2] / n
    return result.move_axis(-2, along).cast(x.dtype)


@operator("DFT")
def DFT_17(
    x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return DFT(x, length, axis, inverse=inverse, onesided=onesided)


@operator()
def STFT(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if signal.ndim == 2:  # as exporters write a real signal
        signal = signal[..., None]
    batch, samples, parts = signal.shape
    step = read_scalar(frame_step)
    length = (
        read_scalar(frame_length) if frame_length is not None else samples if window is None else window.size
    )
    if step < 1 or not 0 < length <= samples or (window is not None and window.shape != (length,)):
        raise InvalidInput(f"frames of {length} at steps of {step} do not fit the signal or the window")
    batch_stride, stride, part_stride = signal.strides
    frames = signal.widen().view(
        (batch, (samples - length) // step + 1, length, parts),
        (batch_stride, min(step, samples) * stride, stride, part_stride),
    )
    return DFT(frames if window is None else frames * window[:, None], onesided=onesided).cast(signal.dtype)
