"""The random operators. ONNX specifies a distribution and no values, so outputs are checked against that."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from conformance.core.dtypes import BOOL, FLOATS, INT32, INT64, DType, is_float
from conformance.operators.registry import operator
from conformance.operators.softmax import Softmax
from conformance.rounding import Approx
from conformance.rounding.distributions import BernoulliApprox, CategoricalApprox, ContinuousApprox
from conformance.sampling.draw import Call, Draw
from conformance.sampling.values import SMALL_RANGES, make_bounded_ranges

# A normal variate is farther from its mean with a probability of 1e-15.
_MAX_DEVIATIONS = 8
# A class whose logit is this far below the maximum has a probability below 1e-26.
_IMPOSSIBLE_LOGIT_GAP = 60


def _draw_seed(draw: Draw) -> float | None:
    return draw.optional(draw.choice(1.0, 0.0, 2.5, label="seed"), label="has_seed")


def _draw_uniform_attributes(draw: Draw) -> dict[str, Any]:
    low, high = draw.choice((None, None), (-3.0, -2.0), (5.0, 5.5), (None, 0.01), (0.75, None), label="range")
    return {"low": low, "high": high, "seed": _draw_seed(draw)}


def _draw_normal_attributes(draw: Draw) -> dict[str, Any]:
    mean, scale = draw.choice(None, 20.0, -300.0, label="mean"), draw.choice(None, 0.01, 2.0, label="scale")
    return {"mean": mean, "scale": scale, "seed": _draw_seed(draw)}


def _draw_from_shape(draw: Draw, attributes: dict[str, Any]) -> Call:
    shape = draw.shape(1, label="shape")
    return Call([], attributes | {"shape": shape, "dtype": helper.np_dtype_to_tensor_dtype(draw.dtype)})


def _draw_from_tensor(draw: Draw, attributes: dict[str, Any]) -> Call:
    dtype = draw.optional(
        helper.np_dtype_to_tensor_dtype(draw.choice(*FLOATS, label="dtype")), label="has_dtype"
    )
    return Call(
        [draw.tensor(draw.shape(label="shape"), values=SMALL_RANGES, label="input")],
        attributes | {"dtype": dtype},
    )


def _get_dtype(element_type: int | None, default: DType) -> DType:
    return helper.tensor_dtype_to_np_dtype(element_type) if element_type else default


def _make_interval(shape: Sequence[int], center: float, radius: float, dtype: DType) -> Approx:
    if not is_float(dtype):
        raise ValueError(f"dtype is {dtype}, and must be a float type")
    rounding_error = 2 * float(np.finfo(dtype).eps) * (abs(center) + abs(radius))
    return Approx(np.full(shape, center), abs(radius) + rounding_error, dtype)


@operator(lambda draw: _draw_from_shape(draw, _draw_uniform_attributes(draw)), types=FLOATS)
def RandomUniform(
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
) -> Approx:
    support = _make_interval(
        shape, (low + high) / 2, (high - low) / 2, helper.tensor_dtype_to_np_dtype(dtype)
    )
    return ContinuousApprox(support, (high - low) / 12**0.5)


@operator(lambda draw: _draw_from_shape(draw, _draw_normal_attributes(draw)), types=FLOATS)
def RandomNormal(
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
) -> Approx:
    support = _make_interval(shape, mean, _MAX_DEVIATIONS * scale, helper.tensor_dtype_to_np_dtype(dtype))
    return ContinuousApprox(support, scale)


@operator(lambda draw: _draw_from_tensor(draw, _draw_uniform_attributes(draw)), types=FLOATS)
def RandomUniformLike(x: Approx, *, dtype: int = 0, **attributes: Any) -> Approx:
    return RandomUniform(shape=x.shape, dtype=dtype or helper.np_dtype_to_tensor_dtype(x.dtype), **attributes)


@operator(lambda draw: _draw_from_tensor(draw, _draw_normal_attributes(draw)), types=FLOATS)
def RandomNormalLike(x: Approx, *, dtype: int = 0, **attributes: Any) -> Approx:
    return RandomNormal(shape=x.shape, dtype=dtype or helper.np_dtype_to_tensor_dtype(x.dtype), **attributes)


def _draw_bernoulli(draw: Draw) -> Call:
    """Two thirds of the probabilities are 0 or 1, for which the result is exact."""
    x = draw.tensor(draw.shape(label="shape"), values=make_bounded_ranges(-1, 2), label="input")
    dtype = helper.np_dtype_to_tensor_dtype(draw.choice(*FLOATS, INT32, BOOL, label="dtype"))
    return Call(
        [np.asarray(np.clip(x, 0, 1))],
        {"dtype": draw.optional(dtype, label="has_dtype"), "seed": _draw_seed(draw)},
    )


_INVERTED_BERNOULLI = "ONNX Runtime runs ONNX's function body, which gives 1 with probability 1 - p and not p"


@operator(_draw_bernoulli, types=FLOATS, cpu_fault=lambda invocation: _INVERTED_BERNOULLI)
def Bernoulli(x: Approx, *, dtype: int = 0, seed: float = 0.0) -> Approx:
    return BernoulliApprox(
        Approx.exact(np.ones(x.shape), _get_dtype(dtype, x.dtype)),
        x.map_monotonic(lambda p: np.clip(p, 0, 1)),
    )


def _draw_multinomial(draw: Draw) -> Call:
    """In each row, only a short run of classes is possible."""
    batch, classes = draw.dimensions(2, empty=False, label="shape")
    random = draw.random_generator(label="logits")
    distance = np.arange(classes) - random.integers(0, classes, (batch, 1))
    is_possible = (distance >= 0) & (distance < draw.choice(1, 2, 5, label="run_length"))
    logits = (
        random.normal(draw.choice(0, 200, label="logit_offset"), 1, (batch, classes)) - 100 * ~is_possible
    )
    attributes = {
        "dtype": draw.choice(None, TensorProto.INT64, label="dtype"),
        "sample_size": draw.choice(None, 3, 17, *[500] * (batch < 20), label="sample_size"),
        "seed": _draw_seed(draw),
    }
    return Call([logits.astype(draw.dtype)], attributes)


@operator(_draw_multinomial, types=FLOATS)
def Multinomial(x: Approx, *, dtype: int = 0, sample_size: int = 1, seed: float = 0.0) -> Approx:
    """A sample lies from the first to the last class whose probability is not negligible."""
    (batch, classes), result_dtype = x.shape, _get_dtype(dtype, INT32)
    if result_dtype not in (INT32, INT64):
        raise ValueError(f"dtype is {result_dtype}, and must be int32 or int64")
    is_possible = ~(x.value + x.error < (x.value - x.error).max(1, keepdims=True) - _IMPOSSIBLE_LOGIT_GAP)
    first, last = is_possible.argmax(1), classes - 1 - is_possible[:, ::-1].argmax(1)
    center = (first + last) // 2
    support = Approx(center[:, None], (last - center)[:, None], result_dtype)
    return CategoricalApprox(support.broadcast_to((batch, sample_size)), Softmax(x, axis=1, opset=13))
