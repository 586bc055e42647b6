"""Normalisation layers and reductions, fused and as exporters decompose them."""

from onnx import TensorProto, helper

from conformance.core.dtypes import FLOAT32, INT64
from conformance.operators.registry import NHWC, layer, pattern
from conformance.sampling.layers import GAIN_RANGES, NORMAL_RANGES, LayerBuilder
from conformance.sampling.values import make_bounded_ranges


def _draw_epsilon(graph: LayerBuilder) -> float:
    return graph.draw.choice(1e-5, 1e-6, 1e-12, label="epsilon")


def _draw_affine_parameters(graph: LayerBuilder, channels: int) -> list[str]:
    return [
        graph.draw_weight([channels], GAIN_RANGES, label="scale"),
        graph.draw_weight([channels], label="bias"),
    ]


def draw_batch_norm_parameters(graph: LayerBuilder, channels: int) -> list[str]:
    return [
        *_draw_affine_parameters(graph, channels),
        graph.draw_weight([channels], label="mean"),
        graph.draw_weight([channels], GAIN_RANGES, label="variance"),
    ]


@layer("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def build_layer_norm(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    operands = [graph.draw_input(shape), graph.draw_weight(shape[-1:], GAIN_RANGES, label="scale")]
    if graph.op == "LayerNormalization":
        operands.append(graph.draw_weight(shape[-1:], label="bias"))
    graph.add_operator(*operands, axis=-1, epsilon=_draw_epsilon(graph))


@layer("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def build_skip_norm(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    operands = [graph.draw_input(shape), graph.draw_input(shape, label="skip")]
    operands.append(graph.draw_weight(shape[-1:], GAIN_RANGES, label="gamma"))
    for _ in range((graph.op == "SkipLayerNormalization") + graph.draw.boolean(0.3, label="has_bias")):
        operands.append(graph.draw_weight(shape[-1:], label="bias"))
    has_sum = graph.draw.boolean(label="has_sum_output")
    outputs = [True, False, False, True] if has_sum else 1
    graph.add_operator(*operands, epsilon=_draw_epsilon(graph), outputs=outputs)


def _draw_residual_sum(graph: LayerBuilder, shape: list[int], *, has_bias: bool) -> str:
    x = graph.draw_input(shape)
    if has_bias:
        x = graph.add_node("Add", x, graph.draw_weight(shape[-1:], label="projection_bias"))
    return graph.add_node("Add", x, graph.draw_input(shape, label="residual"))


@pattern("LayerNormalization")
def build_residual_norm(graph: LayerBuilder, has_bias: bool = False) -> None:
    shape = graph.draw_token_shape()
    x = _draw_residual_sum(graph, shape, has_bias=has_bias)
    graph.add_operator(x, *_draw_affine_parameters(graph, shape[-1]), axis=-1, epsilon=_draw_epsilon(graph))


@pattern("LayerNormalization")
def build_bias_residual_norm(graph: LayerBuilder) -> None:
    build_residual_norm(graph, has_bias=True)


@pattern("LayerNormalization")
def build_embedding_norm(graph: LayerBuilder) -> None:
    """BERT's sum of word, position and segment embeddings."""
    batch, length, hidden = graph.draw_token_shape()
    embeddings = []
    for row_count in (8, 2):
        table = graph.draw_weight([row_count, hidden], label="table")
        ids = graph.draw_input([batch, length], make_bounded_ranges(0, row_count - 1), INT64, label="ids")
        embeddings.append(graph.add_node("Gather", table, ids))
    x = graph.add_node("Add", embeddings[0], graph.draw_weight([1, length, hidden], label="positions"))
    graph.add_operator(
        graph.add_node("Add", x, embeddings[1]), *_draw_affine_parameters(graph, hidden), axis=-1
    )


def _add_rms_division(graph: LayerBuilder, x: str) -> str:
    mean_square = graph.add_node("ReduceMean", graph.add_node("Pow", x, 2.0), axes=[-1])
    return graph.add_node("Div", x, graph.add_node("Sqrt", graph.add_node("Add", mean_square, 1e-4)))


def add_decomposed_layer_norm(graph: LayerBuilder, x: str, hidden: int) -> str:
    centered = graph.add_node("Sub", x, graph.add_node("ReduceMean", x, axes=[-1]))
    scale, bias = _draw_affine_parameters(graph, hidden)
    return graph.add_node("Add", graph.add_node("Mul", _add_rms_division(graph, centered), scale), bias)


@pattern("ReduceMean")
def build_decomposed_layer_norm(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    add_decomposed_layer_norm(graph, graph.draw_input(shape, NORMAL_RANGES), shape[-1])


@pattern("ReduceMean")
def build_decomposed_skip_norm(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    add_decomposed_layer_norm(graph, _draw_residual_sum(graph, shape, has_bias=False), shape[-1])


@pattern("ReduceMean")
def build_decomposed_rms_norm(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    normalized = _add_rms_division(graph, graph.draw_input(shape, NORMAL_RANGES))
    graph.add_node("Mul", graph.draw_weight(shape[-1:], GAIN_RANGES, label="scale"), normalized)


@pattern("Cast")
def build_upcast_softmax(graph: LayerBuilder) -> None:
    """A node that a mixed-precision model keeps in float32."""
    x = graph.add_operator(graph.draw_input(graph.draw_token_shape()), to=TensorProto.FLOAT)
    to = helper.np_dtype_to_tensor_dtype(graph.draw.dtype)
    graph.add_operator(graph.add_node("Softmax", x, axis=-1), to=to)


@layer("BatchNormalization", "InstanceNormalization")
@layer(f"{NHWC}.BatchNormalization", f"{NHWC}.InstanceNormalization")
def build_channel_norm(graph: LayerBuilder) -> None:
    shape = graph.draw_image_shape(graph.draw.choice(2, 1, weights=(3, 1), label="spatial_rank"))
    x = graph.draw_input([shape[0], *shape[2:], shape[1]] if graph.domain == NHWC else shape)
    draw_parameters = (
        draw_batch_norm_parameters if graph.op == "BatchNormalization" else _draw_affine_parameters
    )
    graph.add_operator(x, *draw_parameters(graph, shape[1]), epsilon=1e-5)


def _draw_grouped_shape(graph: LayerBuilder) -> tuple[list[int], int]:
    batch = graph.draw_batch_size()
    groups = graph.draw_size((4, 8, 32), graph.budget / batch / 32, label="groups")
    channels = groups * graph.draw_size((1, 2, 4, 10), graph.budget / batch / groups / 16, label="group_size")
    return [batch, channels, *graph.draw_spatial_shape(2, graph.budget / batch / channels)], groups


@layer("GroupNormalization", "GroupNorm")
def build_group_norm(graph: LayerBuilder) -> None:
    shape, groups = _draw_grouped_shape(graph)
    if graph.op == "GroupNormalization":
        x, attributes = graph.draw_input(shape), {"num_groups": groups}
    else:
        x = graph.draw_input([shape[0], *shape[2:], shape[1]])
        attributes = {"groups": groups, "activation": graph.draw.integer(0, 1, label="activation")}
    graph.add_operator(x, *_draw_affine_parameters(graph, shape[1]), epsilon=1e-5, **attributes)


@pattern("InstanceNormalization")
def build_decomposed_group_norm(graph: LayerBuilder) -> None:
    shape, groups = _draw_grouped_shape(graph)
    grouped = graph.add_node("Reshape", graph.draw_input(shape), [0, groups, -1])
    y = graph.add_node("Reshape", graph.add_operator(grouped, *_draw_affine_parameters(graph, groups)), shape)
    graph.add_node("Mul", y, graph.draw_weight([shape[1], 1, 1], GAIN_RANGES, label="gamma"))


@layer("LRN")
def build_alexnet_norm(graph: LayerBuilder) -> None:
    graph.add_operator(graph.draw_input(graph.draw_image_shape()), size=5, alpha=1e-4, beta=0.75, bias=1.0)


@layer("LRN", weight=3, huge=None)
def build_general_lrn(graph: LayerBuilder) -> None:
    """Even sizes and ranks other than 4, which ONNX defines and most runtimes reject."""
    draw = graph.draw
    x = graph.draw_input(draw.shape(2, 6, label="shape"))
    size = draw.choice(2, 4, 3, 6, 1, 16, label="size")
    graph.add_operator(
        x, size=size, alpha=draw.choice(1.0, 0.02, label="alpha"), beta=draw.optional(0.5, label="beta")
    )


@layer("LpNormalization")
def build_embedding_normalization(graph: LayerBuilder) -> None:
    graph.add_operator(graph.draw_input(graph.draw_token_shape()), axis=-1, p=2)


@layer("MeanVarianceNormalization", min_opset=13)
def build_feature_standardization(graph: LayerBuilder) -> None:
    graph.draw.dtype = (
        FLOAT32 if graph.opset < 29 else graph.draw.dtype
    )  # older bodies add a float32 constant
    graph.add_operator(graph.draw_input(graph.draw_image_shape(), NORMAL_RANGES), axes=[1, 2, 3])


@layer("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "ReduceSumSquare")
@layer("ReduceLogSumExp", "ReduceLogSum", "ReduceProd")
def build_reduction(graph: LayerBuilder) -> None:
    """Over the features, over the tokens or channels, or over the image."""
    shape = graph.draw_activation_shape()
    is_positive = graph.op in ("ReduceLogSum", "ReduceProd")
    x = graph.draw_input(shape, make_bounded_ranges(0.98, 1.02)) if is_positive else graph.draw_input(shape)
    axes = graph.draw.choice([-1] if len(shape) == 3 else [2, 3], [1], weights=(2, 1), label="axes")
    graph.add_operator(x, axes=axes, keepdims=graph.draw.choice(1, 0, label="keepdims"))
