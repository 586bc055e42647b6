"""Simulates a correct GPU: each node's result gets the typical rounding error of a correct kernel."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from conformance.core.case import Node
from conformance.core.dtypes import FLOAT16, FLOAT32, Array
from conformance.models.graph import ModelNode
from conformance.models.values import Perturbation, Value

# The float32 unit is 4 ULP, because WGSL allows several ULP in division and in most built-in functions.
ROUNDING_UNITS = {FLOAT16: 2.0**-10, FLOAT32: 2.0**-21}

# Standard deviations, in rounding units.
_RESULT_ERROR = 0.29  # that of a uniform error of half a unit
_ACCUMULATION_ERROR = (
    0.15  # of the result's RMS, for the square root of each term; products accumulate in float16
)
_FUNCTION_ERROR = 1.0  # of a function or a fused operator, and of the intermediate values inside it

_EXACT_OPERATORS = frozenset(
    """Abs Ceil Clip Compress Concat ConstantOfShape DepthToSpace Dropout Expand EyeLike Flatten Floor Gather
    GatherElements GatherND GlobalMaxPool Identity Max MaxPool Min Neg OneHot Pad ReduceMax ReduceMin Relu Reshape
    ReverseSequence Round ScatterElements ScatterND SequenceAt Sign Slice SpaceToDepth Split Squeeze Tile TopK
    Transpose Trilu Unique Unsqueeze Where""".split()  # noqa: SIM905
)
_ARITHMETIC_OPERATORS = frozenset(
    {
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Sqrt",
        "Reciprocal",
        "Cast",
        "CastLike",
        "LeakyRelu",
        "PRelu",
        "Range",
        "Sum",
    }
    | {"DequantizeLinear", "GatherBlockQuantized", "DynamicQuantizeLinear"}
)
# Their kernels round scaled or summed inputs before an ill-conditioned step.
_INPUT_ROUNDING_WORDS = ("Attention", "Normalization", "Norm", "Quantize", "LSTM", "GRU", "RNN", "Sin", "Cos")
# A quarter of the absolute error that WGSL allows the float32 functions that they are built from.
_ABSOLUTE_ERRORS = dict.fromkeys(("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"), 2.0**-13) | dict.fromkeys(
    (
        "Tanh",
        "Erf",
        "Log",
        "Softplus",
        "Gelu",
        "FastGelu",
        "BiasGelu",
        "Elu",
        "Selu",
        "Mish",
        "LSTM",
        "GRU",
        "RNN",
    ),
    2.5e-6,
)
# Of a spectrum's RMS, in every bin. It covers the CPU's own residue in a bin that is truly 0, whose sign sets a phase.
_FOURIER_ERROR = 2.0**-17
_MAX_REDUCTION_TERMS = 256  # a workgroup reduces longer axes as a tree
_INT8_BLOCK_SIZE = 128  # the elements that share a scale where MatMulNBits may quantise its input
_MAGNITUDE_BLOCK_SIZE = 32
_MASK_MAGNITUDE = 1e30
_TABLE_SIZE, _CHUNK_SIZE = 1 << 19, 1 << 16


def may_quantize_input(node: Node) -> bool:
    return node.op == "MatMulNBits" and node.attributes.get("accuracy_level") == 4


class RoundingNoise(Perturbation):
    def __init__(self, seed: int, amplitude: float = 1.0, *, has_int8_inputs: bool = False) -> None:
        """`has_int8_inputs` simulates a target that quantises wherever `may_quantize_input` allows it."""
        self._has_int8_inputs = has_int8_inputs
        self._random, self._amplitude = np.random.default_rng(seed), amplitude

    def perturb_inputs(self, node: ModelNode, arrays: list[Any], values: Sequence[Value]) -> list[Any]:
        op = node.node.op
        if not arrays or values[0].dtype not in ROUNDING_UNITS or not arrays[0].size:
            return arrays
        if self._has_int8_inputs and may_quantize_input(node.node):
            return [self._add_noise(arrays[0], 0, _compute_int8_error(arrays[0])), *arrays[1:]]
        if any(word in op for word in _INPUT_ROUNDING_WORDS):
            error = _FUNCTION_ERROR if "Attention" in op else _RESULT_ERROR
            return [self._add_noise(arrays[0], error * ROUNDING_UNITS[values[0].dtype], 0), *arrays[1:]]
        return arrays

    def perturb_output(self, node: ModelNode, inputs: Sequence[Any], array: Array, value: Value) -> Array:
        op, unit = node.node.op, ROUNDING_UNITS.get(value.dtype)
        if (
            op in _EXACT_OPERATORS
            or unit is None
            or not array.size
            or (op == "Cast" and value.dtype == FLOAT32)
        ):
            return array
        if op not in _ABSOLUTE_ERRORS and _is_exact(array, value):
            return array
        term_count = _count_terms(node.node, inputs, array)
        relative = (_RESULT_ERROR if op in _ARITHMETIC_OPERATORS or term_count else _FUNCTION_ERROR) * unit
        absolute: Any = _ABSOLUTE_ERRORS.get(op, 0)
        has_extremes = not value.is_finite or value.magnitude >= _MASK_MAGNITUDE
        ordinary = np.where(np.abs(array) < _MASK_MAGNITUDE, array, 0) if has_extremes else array
        if op in ("DFT", "STFT"):
            absolute = max(_FOURIER_ERROR, unit) * _compute_spectrum_rms(node.node, inputs, ordinary)
        elif term_count:
            # The partial sums run from 0 to the element's value, and wander by a typical element's magnitude.
            accumulation = _ACCUMULATION_ERROR * unit * math.sqrt(term_count)
            relative = math.hypot(relative, accumulation * math.sqrt(2 / 3))
            absolute += accumulation * _compute_typical_magnitude(ordinary, "Conv" not in op)
        elif value.dtype == FLOAT16 and op in ("Sin", "Cos"):
            absolute = unit
        noisy = self._add_noise(ordinary, relative, absolute)
        return np.where(np.abs(array) < _MASK_MAGNITUDE, noisy, array) if has_extremes else noisy

    @np.errstate(all="ignore")
    def _add_noise(self, array: Array, relative: float, absolute: Any) -> Array:
        """Adds normal noise whose standard deviation is about hypot(`relative` * `array`, `absolute`)."""
        flat = array.reshape(-1)
        result = np.empty_like(flat)
        for start in range(0, flat.size, _CHUNK_SIZE):
            chunk, output = flat[start : start + _CHUNK_SIZE], result[start : start + _CHUNK_SIZE]
            np.multiply(self._draw_noise(chunk.size), relative * self._amplitude, out=output)
            output *= chunk
            output += chunk
        result = result.reshape(array.shape)
        if np.any(absolute):
            chunks = [self._draw_noise(_CHUNK_SIZE) for _ in range(0, flat.size, _CHUNK_SIZE)]
            noise = np.concatenate([*chunks[1:], chunks[0][: flat.size - _CHUNK_SIZE * (len(chunks) - 1)]])
            noise = noise.reshape(array.shape)
            noise *= np.float32(self._amplitude) * absolute
            result += noise
        return result

    def _draw_noise(self, count: int) -> Array:
        start = int(self._random.random() * (_TABLE_SIZE - count))
        return _get_noise_table()[start : start + count]


@cache
def _get_noise_table() -> Array:
    return np.random.default_rng(0).standard_normal(_TABLE_SIZE, np.float32)


def _is_exact(array: Array, value: Value) -> bool:
    """Whether every element is representable, as in a mask or in index arithmetic. Rounding changes nothing then."""

    def is_representable(elements: Array) -> bool:
        if value.dtype == FLOAT32 and np.array_equal(elements, np.rint(elements)):
            return True
        return not (elements.view(np.uint32) & 0x1FFF).any()  # the fraction bits that float16 lacks

    flat = array.reshape(-1)
    return is_representable(flat[:: flat.size // 61 + 1]) and is_representable(flat)


def _count_terms(node: Node, inputs: Sequence[Any], output: Array) -> int:
    """The number of terms that one element of `output` accumulates, or 0 if the operator has no long sum."""
    op, first = node.op, inputs[0] if inputs else None
    if not isinstance(first, np.ndarray) or not first.ndim:
        return 0
    if "Conv" in op and len(inputs) > 1:
        return int(inputs[1].size // max(output.shape[1], 1))
    if "MatMul" in op or "Gemm" in op:
        return int(first.shape[-2 if node.attributes.get("transA") else -1])
    if "Attention" in op or op in ("Einsum", "LSTM", "GRU", "RNN"):
        return int(max(first.shape))
    if op == "CumSum":
        return int(first.shape[inputs[1].item()])
    if op.startswith("Reduce") or "Pool" in op:
        window_size = math.prod(node.attributes.get("kernel_shape", ()))
        return min(max(first.size // output.size, window_size), _MAX_REDUCTION_TERMS)
    return _MAX_REDUCTION_TERMS // 16 if "Norm" in op else 0


def _compute_typical_magnitude(array: Array, by_row: bool) -> Any:
    """By block of a row where rows are long: tokens, channels and packed projections differ widely in scale."""
    if by_row and array.ndim and (length := array.shape[-1]) >= _MAGNITUDE_BLOCK_SIZE // 2:
        starts = np.arange(max(length // _MAGNITUDE_BLOCK_SIZE, 1)) * _MAGNITUDE_BLOCK_SIZE
        sizes = np.diff(starts, append=length)
        return np.repeat(
            np.add.reduceat(np.abs(array), starts, axis=-1) / sizes.astype(array.dtype), sizes, axis=-1
        )
    magnitudes = np.abs(array.reshape(-1)[:: array.size // 1021 | 1])
    return np.median(magnitudes[magnitudes > 0]) if magnitudes.any() else 0


def _compute_spectrum_rms(node: Node, inputs: Sequence[Any], array: Array) -> Array:
    """For each transform of a DFT or STFT, the RMS over its bins."""
    has_axis_input = node.op == "DFT" and len(node.inputs) > 2 and node.inputs[2]
    axis = inputs[-1].item() if has_axis_input else node.attributes.get("axis", -2)
    return np.sqrt(np.mean(np.square(array), (axis, -1), keepdims=True))


def _compute_int8_error(array: Array) -> Array:
    """The standard deviation of each element's error, if blocks of a row are quantised to int8."""
    length = array.shape[-1]
    block_maxima = np.maximum.reduceat(np.abs(array), range(0, length, _INT8_BLOCK_SIZE), axis=-1)
    return np.repeat(block_maxima / (127 * math.sqrt(12)), _INT8_BLOCK_SIZE, axis=-1)[..., :length]
