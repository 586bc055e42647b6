"""Windows and mel filters."""

from onnx_wgsl.dtypes import FLOAT32, INT32, get_dtype
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, read_scalar


def _compute_window(size: Tensor, periodic: int, output_datatype: int, *coefficients: float) -> Tensor:
    result = Tensor.empty([read_scalar(size)], FLOAT32)
    period = result.size - (not periodic)
    launch_kernel(
        "spectral_weights.cosine_window",
        threads=result.size,
        period=period,
        coefficients=coefficients,
        bands=0,
        result=result,
    )
    return result.cast(get_dtype(output_datatype))


@operator()
def HannWindow(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _compute_window(size, periodic, output_datatype, 0.5, 0.5)


@operator()
def HammingWindow(
    size: Tensor,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = 1,
    opset: int,
) -> Tensor:
    return _compute_window(
        size, periodic, output_datatype, *((alpha, beta) if opset >= 29 else (25 / 46, 21 / 46))
    )


@operator()
def BlackmanWindow(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _compute_window(size, periodic, output_datatype, 0.42, 0.5, 0.08)


@operator()
def MelWeightMatrix(*parameters: Tensor, output_datatype: int = 1) -> Tensor:
    bands, length, sample_rate, lowest, highest = map(read_scalar, parameters)
    if sample_rate <= 0 or not 0 <= lowest <= highest:
        raise InvalidInput(f"no bands lie from {lowest} to {highest} Hz at a sample rate of {sample_rate}")
    result = Tensor.empty((length // 2 + 1, bands), FLOAT32)
    edges = Tensor.empty([bands + 2], INT32)
    launch_kernel(
        "mel_edges",
        threads=edges.size,
        fft_length=length,
        sample_rate=sample_rate,
        lowest=lowest,
        highest=highest,
        result=edges,
    )
    launch_kernel(
        "spectral_weights.mel_triangles",
        threads=result.size,
        period=0,
        coefficients=(),
        bands=bands,
        edges=edges,
        result=result,
    )
    return result.cast(get_dtype(output_datatype))
