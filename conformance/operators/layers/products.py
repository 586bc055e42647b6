"""Linear layers and attention products, in floats and quantised."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from conformance.core.dtypes import FLOAT32, INT8, INT64, UINT4, UINT8
from conformance.operators.layers.convolution import draw_conv_shape
from conformance.operators.layers.elementwise import add_erf_gelu, add_silu
from conformance.operators.layers.normalization import draw_batch_norm_parameters
from conformance.operators.registry import MICROSOFT, layer, pattern
from conformance.sampling.draw import Scale
from conformance.sampling.layers import CHANNELS, GAIN_RANGES, HUGE_ELEMENT_COUNT, NORMAL_RANGES, LayerBuilder
from conformance.sampling.values import make_bounded_ranges

_BYTES = make_bounded_ranges(-128, 255)
_SCALES = make_bounded_ranges(0.002, 0.02)
_BLOCK_ALIGNED_CHANNELS = [size for size in CHANNELS if size % 32 == 0]


def _draw_linear_shapes(graph: LayerBuilder, *, is_flat: bool = False) -> tuple[list[int], list[int]]:
    """Returns the shapes of the input and of the [K, N] weight."""
    batch, length, hidden = graph.draw_token_shape()
    columns = graph.draw_channels(
        min(graph.weight_budget / hidden, 2 * graph.budget / batch / length), label="N"
    )
    return [batch * length, hidden] if is_flat else [batch, length, hidden], [hidden, columns]


def _draw_linear(graph: LayerBuilder, *, is_flat: bool = False, has_bias: bool = False) -> tuple[str, int]:
    """Adds a MatMul, and returns its output and N."""
    shape, weight = _draw_linear_shapes(graph, is_flat=is_flat)
    y = graph.add_node("MatMul", graph.draw_input(shape), graph.draw_weight(weight, weight[0], label="B"))
    return graph.add_node("Add", graph.draw_weight(weight[1:], label="bias"), y) if has_bias else y, weight[1]


@layer("MatMul", weight=10)
def build_linear(graph: LayerBuilder) -> None:
    _draw_linear(graph)


@layer("MatMul", "FusedMatMul", "Einsum")
def build_attention_product(graph: LayerBuilder) -> None:
    """Queries times keys, or probabilities times values."""
    batch, heads, length, size = shape = graph.draw_head_shape()
    queries = graph.draw.choice(length, 1, weights=(3, 1), label="query_count")
    if graph.draw.boolean(label="is_value_product"):
        left = graph.draw_input([batch, heads, queries, length], make_bounded_ranges(0, 2 / length))
        attributes: dict[str, dict[str, Any]] = {"Einsum": {"equation": "bhqk,bhkd->bhqd"}}
    else:
        left = graph.draw_input([batch, heads, queries, size], NORMAL_RANGES)
        shape = [batch, heads, size, length] if graph.op == "MatMul" else shape
        attributes = {
            "Einsum": {"equation": "bhqd,bhkd->bhqk"},
            "FusedMatMul": {"transB": 1, "alpha": size**-0.5},
        }
    graph.add_operator(left, graph.draw_input(shape, label="B"), **attributes.get(graph.op, {}))


@pattern("MatMul")
def build_linear_bias(graph: LayerBuilder) -> None:
    _draw_linear(graph, has_bias=True)


@pattern("MatMul")
def build_classifier(graph: LayerBuilder) -> None:
    graph.add_node("Relu", _draw_linear(graph, is_flat=True, has_bias=True)[0])


@pattern("MatMul")
def build_feed_forward(graph: LayerBuilder) -> None:
    add_erf_gelu(graph, _draw_linear(graph, has_bias=True)[0])


@pattern("MatMul")
def build_linear_batch_norm(graph: LayerBuilder) -> None:
    y, columns = _draw_linear(graph, is_flat=True)
    graph.add_node("BatchNormalization", y, *draw_batch_norm_parameters(graph, columns))


@pattern("MatMul")
def build_scaled_scores(graph: LayerBuilder) -> None:
    shape = graph.draw_head_shape()
    query, key = graph.draw_input(shape, NORMAL_RANGES), graph.draw_input(shape, NORMAL_RANGES, label="key")
    scores = graph.add_operator(query, graph.add_node("Transpose", key, perm=[0, 1, 3, 2]))
    graph.add_node("Div", scores, math.sqrt(shape[-1]))


@layer("Gemm")
def build_gemm(graph: LayerBuilder) -> str:
    shape, weight = _draw_linear_shapes(graph, is_flat=True)
    x, bias = graph.draw_input(shape), graph.draw_weight(weight[1:], label="C")
    is_transposed = graph.draw.choice(1, 0, weights=(2, 1), label="transB")
    b = graph.draw_weight(weight[:: -1 if is_transposed else 1], weight[0], label="B")
    return graph.add_operator(x, b, bias, alpha=1.0, beta=1.0, transB=is_transposed)


@pattern("Gemm")
def build_gemm_activation(graph: LayerBuilder) -> None:
    y = build_gemm(graph)
    graph.add_node(graph.draw.choice("Relu", "Tanh", "Sigmoid", "LeakyRelu", label="activation"), y)


@pattern("Gemm")
def build_transposed_gemm_sum(graph: LayerBuilder) -> None:
    (rows, inner_size), weight = _draw_linear_shapes(graph, is_flat=True)
    x = graph.add_node("Transpose", graph.draw_input([inner_size, rows]), perm=[1, 0])
    y = graph.add_operator(x, graph.draw_weight(weight, inner_size, label="B"))
    graph.add_node("Sum", y, graph.draw_input([rows, weight[1]], label="residual"))


@layer("GroupedMatMul")
def build_experts(graph: LayerBuilder) -> None:
    shape, weight = _draw_linear_shapes(graph, is_flat=True)
    x, weights = graph.draw_input(shape), graph.draw_weight([4, *weight], weight[0], label="experts")
    graph.add_operator(
        x, weights, graph.draw_input([shape[0], 2], make_bounded_ranges(0, 3), INT64, label="routes")
    )


@layer("Det")
def build_jacobian_determinant(graph: LayerBuilder) -> None:
    batch, size = graph.draw_batch_size(), graph.draw.choice(3, 2, 4, label="size")
    shape = [batch, graph.draw_length(graph.budget / batch / size**2), size, size]
    graph.add_operator(graph.draw_input(shape, NORMAL_RANGES))


def _draw_decoder_input(graph: LayerBuilder) -> tuple[str, list[int]]:
    """Returns the hidden states of a prompt or of one step, and their shape."""
    batch = graph.draw_batch_size()
    inner_size = graph.draw_size(_BLOCK_ALIGNED_CHANNELS, graph.budget / batch / 4, label="K")
    is_prompt = graph.draw.boolean(label="is_prompt")
    shape = [batch, graph.draw_length(2 * graph.budget / batch / inner_size) if is_prompt else 1, inner_size]
    return graph.draw_input(shape), shape


def _add_quantized_projection(
    graph: LayerBuilder, x: str, inner_size: int, columns: int = 0
) -> tuple[str, int]:
    """Adds a MatMulNBits with the blocks that ONNX Runtime's quantiser writes. Returns its output and N."""
    draw = graph.draw
    max_columns = inner_size if draw.scale == Scale.HUGE else graph.weight_budget / inner_size
    columns = columns or graph.draw_channels(max_columns, label="N")
    if earlier := next(
        (node for node in graph.nodes if node.op == graph.op), None
    ):  # one quantiser wrote both
        attributes, has_zero_points = dict(earlier.attributes), len(earlier.inputs) > 3
    else:
        block_sizes = (size for size in (32, 128, 64) if inner_size % size == 0)
        attributes = {
            "K": inner_size,
            "bits": draw.choice(4, 8, weights=(4, 1), label="bits"),
            "block_size": draw.choice(*block_sizes, label="block_size"),
            "accuracy_level": draw.optional(4, 0.3, label="accuracy_level"),
        }
        has_zero_points = draw.boolean(0.3, label="has_zero_points")
    bits, block_size = attributes["bits"], attributes["block_size"]
    blocks = inner_size // block_size
    codes = graph.draw_weight([columns, blocks, block_size * bits // 8], _BYTES, UINT8, label="B")
    scales = graph.draw_weight([columns, blocks], _SCALES, label="scales")
    zero_points = None
    if has_zero_points:
        zero_points = graph.draw_weight([columns, -(-blocks * bits // 8)], _BYTES, UINT8, label="zero_points")
    return graph.add_operator(x, codes, scales, zero_points, **attributes | {"N": columns}), columns


@layer("MatMulNBits")
def build_quantized_linear(graph: LayerBuilder) -> tuple[str, int]:
    x, shape = _draw_decoder_input(graph)
    return _add_quantized_projection(graph, x, shape[-1])


@pattern("MatMulNBits")
def build_quantized_linear_bias(graph: LayerBuilder) -> None:
    y, columns = build_quantized_linear(graph)
    graph.add_node("Add", y, graph.draw_weight([columns], label="bias"))


@pattern("MatMulNBits")
def build_normalized_projections(graph: LayerBuilder) -> None:
    """An RMS norm before a decoder's query, key and value projections, or its gate and up projections."""
    x, shape = _draw_decoder_input(graph)
    scale = graph.draw_weight(shape[-1:], GAIN_RANGES, label="norm_scale")
    x = graph.add_node("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=1e-6)
    for _ in range(graph.draw.integer(1, 3, label="projection_count")):
        _add_quantized_projection(graph, x, shape[-1])


@pattern("MatMulNBits")
def build_gated_projections(graph: LayerBuilder) -> None:
    """The first half of a decoder's feed-forward block."""
    x, shape = _draw_decoder_input(graph)
    first, columns = _add_quantized_projection(graph, x, shape[-1])
    second, _ = _add_quantized_projection(graph, x, shape[-1], columns)
    gate, up = (second, first) if graph.draw.boolean(0.3, label="is_up_first") else (first, second)
    graph.add_node("Mul", add_silu(graph, gate), up)


@pattern("MatMulNBits")
def build_projection_residual(graph: LayerBuilder) -> None:
    """A decoder's output or down projection, and its residual sum, which the next norm may include."""
    x, shape = _draw_decoder_input(graph)
    y, columns = _add_quantized_projection(graph, x, shape[-1])
    residual = graph.draw_input([*shape[:-1], columns], label="residual")
    if graph.draw.boolean(label="has_norm"):
        scale, outputs = (
            graph.draw_weight([columns], GAIN_RANGES, label="norm_scale"),
            (True, False, False, True),
        )
        graph.add_multi_output_node(
            "SkipSimplifiedLayerNormalization", outputs, residual, y, scale, domain=MICROSOFT, epsilon=1e-5
        )
    else:
        graph.add_node("Add", residual, y)


@layer("GatherBlockQuantized")
def build_quantized_embedding(graph: LayerBuilder) -> None:
    batch, row_count = graph.draw_batch_size(), 37
    hidden = graph.draw_size(_BLOCK_ALIGNED_CHANNELS, graph.weight_budget / row_count, label="hidden")
    dtype, width = graph.draw.choice((UINT8, hidden // 2), (UINT4, hidden), label="storage")
    table = graph.draw.tensor([row_count, width], dtype, _BYTES, label="data")
    shape = [batch, graph.draw_length(graph.budget / batch / hidden)]
    operands = [
        graph.add_constant(table),
        graph.draw_input(shape, make_bounded_ranges(0, row_count - 1), INT64),
    ]
    scales = graph.draw.tensor([row_count, hidden // 32], values=_SCALES, label="scales")
    graph.add_operator(*operands, scales, bits=4, block_size=32, gather_axis=0, quantize_axis=1)


def _draw_zero_point(graph: LayerBuilder) -> str:
    return graph.draw_weight([], make_bounded_ranges(100, 127), label="zero_point")


@layer("MatMulInteger", "QLinearMatMul", "ConvInteger", "QLinearConv", dtypes=(UINT8, INT8))
def build_integer_product(graph: LayerBuilder) -> None:
    """8-bit activations times symmetric int8 weights."""
    if "Conv" in graph.op:
        shape, weight_shape, attributes = draw_conv_shape(graph)
        term_count = math.prod(weight_shape[1:])
    else:
        (shape, weight_shape), attributes = _draw_linear_shapes(graph), {}
        term_count = weight_shape[0]
    x, zero_point = graph.draw_input(shape, _BYTES), _draw_zero_point(graph)
    weight, weight_zero = graph.draw_weight(weight_shape, _BYTES, INT8, label="W"), np.array(0, INT8)
    if graph.op.endswith("Integer"):
        graph.add_operator(x, weight, zero_point, weight_zero, **attributes)
        return
    scale, weight_scale, output_scale = (
        np.array(value, FLOAT32) for value in (0.02, 0.01, 0.03 * term_count**0.5)
    )
    quantized = (x, scale, zero_point, weight, weight_scale, weight_zero)
    graph.add_operator(*quantized, output_scale, _draw_zero_point(graph), **attributes)


@pattern("MatMulInteger", dtypes=[UINT8])
def build_dynamic_quantized_linear(graph: LayerBuilder) -> None:
    """What dynamic quantisation makes of a linear layer."""
    shape, weight = _draw_linear_shapes(graph)
    x = graph.draw_input(shape, NORMAL_RANGES, FLOAT32)
    codes, scale, zero_point = graph.add_multi_output_node("DynamicQuantizeLinear", 3, x)
    sums = graph.add_operator(
        codes, graph.draw_weight(weight, _BYTES, INT8, label="W"), zero_point, np.array(0, INT8)
    )
    factor = graph.add_node("Mul", scale, np.array(0.004, FLOAT32))
    graph.add_node("Mul", graph.add_node("Cast", sums, to=TensorProto.FLOAT), factor)


@layer("QuantizeLinear", "DequantizeLinear", dtypes=[FLOAT32], min_opset=13)
def build_quantizer(graph: LayerBuilder) -> None:
    """Per tensor, or per channel."""
    shape = graph.draw_activation_shape()
    dtype = graph.draw.choice(UINT8, INT8, label="code_dtype")
    x = graph.draw_input(shape) if graph.op == "QuantizeLinear" else graph.draw_input(shape, _BYTES, dtype)
    parameter_shape = graph.draw.choice([], shape[1:2], weights=(2, 1), label="parameter_shape")
    scale = graph.draw_weight(parameter_shape, make_bounded_ranges(0.02, 0.1), label="scale")
    graph.add_operator(x, scale, graph.draw_weight(parameter_shape, _BYTES, dtype, label="zero_point"))


@pattern("DequantizeLinear", dtypes=[FLOAT32], min_opset=13)
def build_dequantized_weight(graph: LayerBuilder) -> None:
    shape, weight = _draw_linear_shapes(graph)
    x, codes = graph.draw_input(shape), graph.draw_weight(weight, _BYTES, INT8, label="W")
    graph.add_node(
        "MatMul", x, graph.add_operator(codes, graph.draw_weight(weight[1:], _SCALES, label="scale"))
    )


@pattern("QuantizeLinear", dtypes=[FLOAT32], min_opset=13)
def build_fake_quantized_relu(graph: LayerBuilder) -> None:
    x = graph.add_node("Relu", graph.draw_input(graph.draw_image_shape()))
    parameters = graph.add_constant(np.array(1 / 32, FLOAT32)), graph.add_constant(np.array(0, UINT8))
    graph.add_node("DequantizeLinear", graph.add_operator(x, *parameters), *parameters)


@layer("DynamicQuantizeLinear", dtypes=[FLOAT32])
def build_dynamic_quantizer(graph: LayerBuilder) -> None:
    graph.add_operator(graph.draw_input(graph.draw_token_shape()), outputs=3)


@layer("Pack", "Unpack", dtypes=[UINT8])
def build_nibbles(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    if graph.op == "Pack":
        graph.add_operator(graph.draw_input(shape, make_bounded_ranges(0, 15)), bits=4)
    else:
        graph.add_operator(graph.draw_input(shape, _BYTES), np.array(2 * shape[-1], INT64), bits=4)


@layer("DequantizePacked", huge="direct")
def build_gguf_weight(graph: LayerBuilder) -> None:
    name, block_bytes = graph.draw.choice(("q8_0", 34), ("q4_0", 18), label="format")
    columns = graph.draw_size(_BLOCK_ALIGNED_CHANNELS, graph.budget / 8, label="K")
    rows = (
        HUGE_ELEMENT_COUNT // columns + 1
        if graph.draw.scale == Scale.HUGE
        else graph.draw_channels(graph.budget / columns)
    )
    blocks = graph.draw_input([rows * columns // 32 * block_bytes], make_bounded_ranges(4, 63), UINT8)
    output_dtype = helper.np_dtype_to_tensor_dtype(graph.draw.dtype)
    graph.add_operator(blocks, format=f"gguf:{name}", shape=[rows, columns], output_dtype=output_dtype)
