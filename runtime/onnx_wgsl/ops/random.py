"""The random operators and Dropout. ONNX specifies their distributions, but not their generator.

With a `seed`, each session gives the same sequence of results, and each call of a node the next result in it.
"""

import secrets
import struct
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from onnx_wgsl.dtypes import BOOL, FLOAT32, UINT32, Array, DType, get_dtype, is_float
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.checks import check_shape
from onnx_wgsl.kernels.reduce import softmax
from onnx_wgsl.kernels.scan import scan
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply, read_scalar


def _draw_samples(
    entry: str,
    shape: Sequence[int],
    seed: float | None,
    call_counter: Iterator[int],
    dtype: DType = FLOAT32,
    offset: float = 0.0,
    scale: float = 1.0,
) -> Tensor:
    """`entry` is an entry point of random.wgsl."""
    if not is_float(dtype):
        raise InvalidInput(f"the output type is {dtype}, and must be a float type")

    def generate_state() -> Array:
        key = secrets.token_bytes(8) if seed is None else struct.pack("<d", seed)
        return np.frombuffer(key + struct.pack("<Q", next(call_counter)), "<u4")

    state, result = Tensor.from_host(generate_state()), Tensor.empty(shape, dtype)
    state.storage.generate = generate_state
    launch_kernel(
        f"random.{entry}", threads=result.size, offset=offset, scale=scale, result=result, state=state
    )
    return result


@operator()
def RandomUniform(
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    call_counter: Iterator[int],
) -> Tensor:
    return _draw_samples("uniform_range", shape, seed, call_counter, get_dtype(dtype), low, high - low)


@operator()
def RandomNormal(
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    call_counter: Iterator[int],
) -> Tensor:
    return _draw_samples("normal", shape, seed, call_counter, get_dtype(dtype), mean, scale)


@operator()
def RandomUniformLike(
    x: Tensor,
    *,
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    call_counter: Iterator[int],
) -> Tensor:
    result_dtype = get_dtype(dtype) if dtype else x.dtype
    return _draw_samples("uniform_range", x.shape, seed, call_counter, result_dtype, low, high - low)


@operator()
def RandomNormalLike(
    x: Tensor,
    *,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    call_counter: Iterator[int],
) -> Tensor:
    result_dtype = get_dtype(dtype) if dtype else x.dtype
    return _draw_samples("normal", x.shape, seed, call_counter, result_dtype, mean, scale)


@operator()
def Bernoulli(x: Tensor, *, dtype: int = 0, seed: float | None = None, call_counter: Iterator[int]) -> Tensor:
    fractions = _draw_samples("uniform_range", x.shape, seed, call_counter)
    return apply("less", fractions, x, dtype=BOOL).cast(get_dtype(dtype) if dtype else x.dtype)


@operator()
def Multinomial(
    x: Tensor,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
    call_counter: Iterator[int],
) -> Tensor:
    """`x` holds unnormalized log-probabilities."""
    batch, classes = check_shape("the input", x, None, None)
    result = Tensor.empty((batch, sample_size), UINT32)
    if result.size and not classes:
        raise InvalidInput("the input has no classes to sample from")
    launch_kernel(
        "multinomial",
        threads=result.size,
        samples=sample_size,
        classes=classes,
        result=result,
        fractions=_draw_samples("uniform_range", result.shape, seed, call_counter),
        cumulative=scan("sum", softmax(x.widen(), [1]), 1),
    )
    return result.cast(get_dtype(dtype))


@operator()
def Dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    opset: int,
    call_counter: Iterator[int],
) -> tuple[Tensor, Tensor]:
    is_training = training_mode is not None and read_scalar(training_mode)
    rate = read_scalar(0.5 if ratio is None else ratio) if is_training else 0
    if not 0 <= rate < 1:
        raise InvalidInput(f"ratio is {rate}, and must be at least 0 and below 1")
    if rate == 0:
        return x, Tensor.full(x.shape, 1, BOOL if opset >= 10 else x.dtype)
    fractions = _draw_samples("uniform_range", x.shape, seed, call_counter)
    mask = apply("less_or_equal", Tensor.from_host(rate, FLOAT32), fractions, dtype=BOOL)
    return apply("drop_element", x, mask, alpha=rate), mask
