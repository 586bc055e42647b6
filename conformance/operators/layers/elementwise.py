"""Activations, residual sums, masks and casts."""

import math

import numpy as np
from onnx import TensorProto, helper

from conformance.core.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT8, UINT32, is_float
from conformance.operators.registry import layer, pattern
from conformance.sampling.graph import GraphBuilder
from conformance.sampling.layers import GAIN_RANGES, NORMAL_RANGES, LayerBuilder
from conformance.sampling.values import make_bounded_ranges

_TOKEN_IDS = make_bounded_ranges(0, 30_000)


@layer(
    *("Relu", "Sigmoid", "Tanh", "Elu", "Selu", "Celu", "HardSwish", "Mish", "Softplus", "Softsign", "Swish"),
    *("Gelu", "com.microsoft.Gelu", "QuickGelu", "ThresholdedRelu", "Shrink", "Erf", "Neg", "Abs", "Sign"),
    *("Floor", "Ceil", "Round", "Atan", "Asinh", "IsNaN", "IsInf", "Identity", "Dropout"),
)
def build_activation(graph: LayerBuilder) -> None:
    graph.add_operator(graph.draw_input(graph.draw_activation_shape()))


def _register_bounded_function(*labels: str, low: float, high: float) -> None:
    @layer(*labels)
    def build_bounded_function(graph: LayerBuilder) -> None:
        graph.add_operator(graph.draw_input(graph.draw_activation_shape(), make_bounded_ranges(low, high)))


_register_bounded_function("Exp", "Expm1", "Sinh", "Cosh", low=-9, high=4)
_register_bounded_function("Sqrt", "Log", "Log1p", "Reciprocal", low=1e-3, high=40)
_register_bounded_function("Asin", "Acos", "Atanh", "Tan", low=-0.99, high=0.99)
_register_bounded_function("Acosh", low=1, high=40)


@layer("Sin", "Cos")
def build_position_encoding(graph: LayerBuilder) -> None:
    """The angles of Snake activations, or positions times frequencies."""
    bound = graph.draw.choice(3, 77, 1000, weights=(3, 1, 1), label="max_angle")
    graph.add_operator(graph.draw_input(graph.draw_token_shape(), make_bounded_ranges(-bound, bound)))


@layer("LeakyRelu", "HardSigmoid")
def build_sloped_activation(graph: LayerBuilder) -> None:
    alphas = (0.01, 0.1, 0.2) if graph.op == "LeakyRelu" else (1 / 6, 0.2)
    x = graph.draw_input(graph.draw_activation_shape())
    graph.add_operator(x, alpha=graph.draw.choice(*alphas, label="alpha"))


@layer("Clip")
def build_clamp(graph: LayerBuilder) -> None:
    low, high = graph.draw.choice(
        (0.0, 6.0), (0.0, 1.0), (-1.0, 1.0), (1e-3, None), (None, 4.6), label="bounds"
    )
    graph.add_operator(graph.draw_input(graph.draw_activation_shape()), min=low, max=high)


@layer("PRelu")
def build_channel_slopes(graph: LayerBuilder) -> None:
    shape = graph.draw_image_shape()
    graph.add_operator(graph.draw_input(shape), graph.draw_weight([shape[1], 1, 1], label="slope"))


@layer("BiasGelu", "FastGelu")
def build_biased_activation(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    graph.add_operator(graph.draw_input(shape), graph.draw_weight(shape[-1:], label="bias"))


@layer("BiasAdd", "BiasSplitGelu")
def build_diffusion_bias(graph: LayerBuilder) -> None:
    channels = graph.draw.choice(320, 640, 1280, weights=(4, 1, 1), label="channels")
    channels *= 1 if graph.op == "BiasAdd" else 8
    batch = graph.draw_batch_size()
    shape = [batch, graph.draw_length(graph.budget / batch / channels), channels]
    x, bias = graph.draw_input(shape), graph.draw_weight([channels], label="bias")
    graph.add_operator(x, bias, graph.draw_input(shape, label="skip") if graph.op == "BiasAdd" else None)


@layer("GeGLU", "SwiGLU", "Sum", "Mean")
def build_two_branches(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    graph.add_operator(graph.draw_input(shape), graph.draw_input(shape, label="other"))


@layer("Add", "Sub", "Mul", "Div", "Max", "Min", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
def build_broadcast(graph: LayerBuilder) -> None:
    """With a residual, a scalar, a bias, a position table, a per-token statistic or a per-channel gate."""
    draw, shape = graph.draw, graph.draw_activation_shape()
    x = graph.draw_input(shape)
    values = GAIN_RANGES if graph.op == "Div" else NORMAL_RANGES
    if draw.boolean(label="is_constant"):
        per_channel = shape[-1:] if len(shape) == 3 else [shape[1], 1, 1]
        other_shape = draw.choice(
            per_channel, [], [1], [1, *shape[1:]], [1, *per_channel], label="other.shape"
        )
        other = graph.draw_weight(other_shape, values, label="other")
    else:
        statistic = [*shape[:2], *[1] * (len(shape) - 2)]
        other_shape = draw.choice(shape, statistic, [shape[0], 1, *shape[2:]], label="other.shape")
        other = graph.draw_input(other_shape, values, label="other")
    graph.add_operator(
        *[x, other][:: -1 if graph.op != "Div" and draw.boolean(0.3, label="is_swapped") else 1]
    )


@layer("Equal", "Mod", dtypes=(INT64, INT32))
@layer("Add", "Sub", "Mul", "Div", "Less", "Greater", "Min", weight=1, dtypes=(INT64, INT32), huge=None)
def build_token_arithmetic(graph: LayerBuilder) -> None:
    """Token ids or positions, with a padding id, an offset or a grid width."""
    batch = graph.draw_batch_size()
    values = graph.draw.choice(make_bounded_ranges(0, 9), _TOKEN_IDS, label="ids")
    ids = graph.draw_input([batch, graph.draw_length(graph.budget / batch)], values)
    graph.add_operator(ids, np.array(graph.draw.choice(1, 2, 80, label="operand"), graph.draw.dtype))


@layer("Pow")
def build_power(graph: LayerBuilder) -> None:
    exponent = graph.draw.choice(2.0, 3.0, 0.5, -0.5, weights=(5, 2, 1, 1), label="exponent")
    values = NORMAL_RANGES if exponent > 1 else GAIN_RANGES
    graph.add_operator(graph.draw_input(graph.draw_token_shape(), values), exponent)


@layer("Not", "And", "Or", "Xor", dtypes=[BOOL])
def build_mask_logic(graph: LayerBuilder) -> None:
    batch, _, length, _ = graph.draw_head_shape()
    masks = [graph.draw_input([batch, 1, length, length])]
    if graph.op != "Not":
        masks.append(graph.draw_input([batch, 1, 1, length], label="padding"))
    graph.add_operator(*masks)


@layer("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift", dtypes=(UINT8, UINT32, INT32))
def build_bit_unpacking(graph: LayerBuilder) -> None:
    words = graph.draw_input(graph.draw_token_shape(), make_bounded_ranges(0, 2**31 - 1))
    if graph.op == "BitShift":
        direction = graph.draw.choice("RIGHT", "LEFT", label="direction")
        graph.add_operator(words, np.array(4, graph.draw.dtype), direction=direction)
    else:
        graph.add_operator(words, None if graph.op == "BitwiseNot" else np.array(15, graph.draw.dtype))


@layer("Where")
def build_masked_fill(graph: LayerBuilder) -> None:
    batch, heads, length, _ = graph.draw_head_shape()
    scores = graph.draw_input([batch, heads, length, length])
    rows = graph.draw.choice(1, length, label="mask.rows")
    mask = graph.draw_input([batch, 1, rows, length], dtype=BOOL, label="mask")
    fill = graph.draw.choice(-1e4, float(np.finfo(graph.draw.dtype).min), -math.inf, 0.0, label="fill")
    is_inverted = graph.draw.boolean(label="is_inverted")
    graph.add_operator(mask, scores if is_inverted else fill, fill if is_inverted else scores)


@layer("Cast", "CastLike", dtypes=(FLOAT32, FLOAT16, INT64, BOOL, INT32, UINT8))
def build_cast(graph: LayerBuilder) -> None:
    """Between the precisions of a mixed model, or from a mask or an image."""
    dtype = graph.draw.dtype
    targets = (FLOAT16, FLOAT32, INT64, BOOL) if is_float(dtype) else (FLOAT32, FLOAT16, INT32, INT64, BOOL)
    target = graph.draw.choice(*(other for other in targets if other != dtype), label="to")
    x = graph.draw_input(graph.draw_activation_shape())
    if graph.op == "Cast":
        graph.add_operator(x, to=helper.np_dtype_to_tensor_dtype(target))
    else:
        graph.add_operator(x, np.ones(1, target))


@layer("BitCast", dtypes=[FLOAT32])
def build_float_bits(graph: LayerBuilder) -> None:
    graph.add_operator(graph.draw_input(graph.draw_token_shape()), to=TensorProto.INT32)


def add_erf_gelu(graph: GraphBuilder, x: str) -> str:
    gate = graph.add_node("Add", graph.add_node("Erf", graph.add_node("Div", x, math.sqrt(2))), 1.0)
    if graph.draw.boolean(0.3, label="gelu.halves_first"):
        return graph.add_node("Mul", graph.add_node("Mul", x, 0.5), gate)
    return graph.add_node("Mul", graph.add_node("Mul", x, gate), 0.5)


def add_tanh_gelu(graph: GraphBuilder, x: str) -> str:
    cubic = graph.add_node("Add", x, graph.add_node("Mul", graph.add_node("Pow", x, 3.0), 0.044715))
    gate = graph.add_node("Tanh", graph.add_node("Mul", cubic, math.sqrt(2 / math.pi)))
    return graph.add_node("Mul", graph.add_node("Mul", x, 0.5), graph.add_node("Add", gate, 1.0))


def add_silu(graph: GraphBuilder, x: str) -> str:
    return graph.add_node("Mul", x, graph.add_node("Sigmoid", x))


def _draw_tokens(graph: LayerBuilder, *, has_bias: bool = False) -> str:
    shape = graph.draw_token_shape()
    x = graph.draw_input(shape, NORMAL_RANGES)
    return graph.add_node("Add", x, graph.draw_weight(shape[-1:], label="bias")) if has_bias else x


@pattern("Erf")
def build_gelu(graph: LayerBuilder) -> None:
    add_erf_gelu(graph, _draw_tokens(graph))


@pattern("Erf")
def build_bias_gelu(graph: LayerBuilder) -> None:
    add_erf_gelu(graph, _draw_tokens(graph, has_bias=True))


@pattern("Tanh")
def build_fast_gelu(graph: LayerBuilder) -> None:
    # ONNX Runtime fuses it only if its result is not an output of the graph.
    graph.add_node("Neg", add_tanh_gelu(graph, _draw_tokens(graph)))


@pattern("Tanh")
def build_bias_fast_gelu(graph: LayerBuilder) -> None:
    graph.add_node("Neg", add_tanh_gelu(graph, _draw_tokens(graph, has_bias=True)))


@pattern("Sigmoid")
def build_quick_gelu(graph: LayerBuilder) -> None:
    x = _draw_tokens(graph)
    graph.add_node("Mul", x, graph.add_node("Sigmoid", graph.add_node("Mul", x, 1.702)))


@pattern("Sigmoid")
def build_swiglu(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    graph.add_node("Mul", add_silu(graph, graph.draw_input(shape)), graph.draw_input(shape, label="up"))


@pattern("HardSigmoid")
def build_hard_swish(graph: LayerBuilder) -> None:
    x = graph.draw_input(graph.draw_image_shape())
    graph.add_node("Mul", x, graph.add_operator(x, alpha=1 / 6, beta=0.5))


@pattern("Clip")
def build_relu_clip(graph: LayerBuilder) -> None:
    graph.add_operator(graph.add_node("Relu", graph.draw_input(graph.draw_image_shape())), min=-1.0, max=6.0)


@pattern("Div")
def build_reciprocal_product(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    reciprocal = graph.add_operator(1.0, graph.draw_input(shape, GAIN_RANGES))
    graph.add_node("Mul", reciprocal, graph.draw_input(shape, label="other"))


@pattern("Where")
def build_inverted_mask(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    x = graph.draw_input(shape)
    graph.add_operator(graph.add_node("Not", graph.draw_input(shape, dtype=BOOL, label="mask")), x, 0.0)
