"""Reshaping, slicing and joining, and the shape arithmetic that exporters write."""

import numpy as np

from conformance.core.dtypes import BOOL, FLOAT32, FLOATS, INT64
from conformance.operators.registry import layer, pattern
from conformance.sampling.draw import Scale, as_int64
from conformance.sampling.layers import HUGE_ELEMENT_COUNT, NORMAL_RANGES, LayerBuilder

_END = 2**63 - 1  # how exporters write an open slice


@layer("Reshape")
def build_head_split(graph: LayerBuilder) -> None:
    batch, heads, length, size = graph.draw_head_shape()
    shapes = [[batch, length, heads * size], [batch, length, heads, size]]
    source, target = shapes[:: graph.draw.choice(1, -1, label="direction")]
    leading = ([0, 0], [-1, length], [batch, -1], [batch, length])[
        : 2 if graph.draw.scale == Scale.HUGE else 4
    ]
    graph.add_operator(graph.draw_input(source), [*graph.draw.choice(*leading, label="leading"), *target[2:]])


@layer("Transpose")
def build_layout_change(graph: LayerBuilder) -> None:
    perm = graph.draw.choice([0, 2, 1, 3], [0, 2, 3, 1], [0, 3, 1, 2], [0, 1, 3, 2], [0, 2, 1], label="perm")
    if len(perm) == 3:
        shape = graph.draw_token_shape()
    else:
        shape = graph.draw_image_shape() if graph.draw.boolean(label="is_image") else graph.draw_head_shape()
    graph.add_operator(graph.draw_input(shape), perm=perm)


@pattern("Transpose")
def build_channel_shuffle(graph: LayerBuilder) -> None:
    batch, channels, *spatial = graph.draw_image_shape()
    x = graph.add_node("Reshape", graph.draw_input([batch, 2 * channels, *spatial]), [0, 2, -1, *spatial])
    graph.add_node("Reshape", graph.add_operator(x, perm=[0, 2, 1, 3, 4]), [0, -1, *spatial])


@pattern("Transpose")
def build_window_partition(graph: LayerBuilder) -> None:
    batch, window = graph.draw_batch_size(), graph.draw.choice(4, 7, label="window")
    channels = graph.draw_channels(graph.budget / batch / window**2)
    x = graph.draw_input([batch, 2 * window, 2 * window, channels])
    x = graph.add_node("Reshape", x, [0, 2, window, 2, window, channels])
    graph.add_node("Reshape", graph.add_operator(x, perm=[0, 1, 3, 2, 4, 5]), [-1, window**2, channels])


@layer("Flatten")
def build_flatten(graph: LayerBuilder) -> None:
    graph.add_operator(graph.draw_input(graph.draw_image_shape()), axis=1)


@layer("Squeeze", "Unsqueeze", dtypes=(*FLOATS, INT64))
def build_unit_axis(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    axis = graph.draw.choice(1, -1, 2, label="axis")
    if graph.op == "Squeeze":
        shape.insert(axis % 4, 1)
    # Some exporters write one axis as a scalar, which runtimes accept for Unsqueeze.
    is_scalar = graph.op == "Unsqueeze" and graph.opset >= 13 and graph.draw.boolean(0.4, label="is_scalar")
    graph.add_operator(graph.draw_input(shape), axes=as_int64(axis) if is_scalar else [axis])


@layer("Shape", "Size", huge="direct")
def build_shape_query(graph: LayerBuilder) -> None:
    is_huge = graph.draw.scale == Scale.HUGE
    graph.add_operator(graph.draw_input([HUGE_ELEMENT_COUNT] if is_huge else graph.draw_activation_shape()))


@pattern("Shape", "Reshape", "Unsqueeze")
def build_dynamic_reshape(graph: LayerBuilder) -> None:
    """`x.view(x.size(0), x.size(1), -1)`, as PyTorch traces it."""
    x = graph.draw_input(graph.draw_image_shape())
    sizes = [graph.add_node("Gather", graph.add_node("Shape", x), as_int64(axis), axis=0) for axis in (0, 1)]
    target = graph.add_node(
        "Concat", *(graph.add_node("Unsqueeze", size, axes=[0]) for size in sizes), [-1], axis=0
    )
    graph.add_node("Reshape", x, target)


@layer("Concat")
def build_skip_connection(graph: LayerBuilder) -> None:
    """Feature maps along the channels, or tokens along the sequence."""
    shape, inputs = graph.draw_activation_shape(), []
    for _ in range(graph.draw.choice(2, 3, 4, weights=(4, 1, 1), label="input_count")):
        size = graph.draw.choice(shape[1], 1, shape[1] // 2 + 1, weights=(3, 1, 1), label="axis_size")
        inputs.append(graph.draw_input([shape[0], size, *shape[2:]]))
    graph.add_operator(*inputs, axis=1)


@layer("Split")
def build_projection_split(graph: LayerBuilder) -> None:
    """Gate and value, or queries, keys and values."""
    batch, length, hidden = graph.draw_token_shape()
    part = hidden // 2
    sizes = graph.draw.choice([part] * 2, [part] * 3, [3 * part, part, part], label="split")
    x = graph.draw_input([batch, length, sum(sizes)])
    graph.add_operator(x, split=sizes, axis=graph.draw.choice(-1, 2, label="axis"), outputs=len(sizes))


@layer("Slice")
def build_slice(graph: LayerBuilder) -> None:
    """A half, all but the first, the last, every other element, or a flip."""
    shape = graph.draw_activation_shape()
    axis = graph.draw.integer(1, len(shape) - 1, label="axis")
    half = (shape[axis] + 1) // 2
    forms = (
        (0, half, 1),
        (shape[axis] // 2, _END, 1),
        (1, _END, 1),
        (-1, _END, 1),
        (0, _END, 2),
        (-1, -_END, -1),
    )
    start, end, step = graph.draw.choice(*forms, label="form")
    graph.add_operator(graph.draw_input(shape), [start], [end], [axis], [step])


@pattern("Slice")
def build_chunks(graph: LayerBuilder) -> None:
    """`x.chunk(2, -1)`, which optimisers turn into one Split."""
    batch, length, hidden = graph.draw_token_shape()
    x = graph.draw_input([batch, length, 2 * hidden])
    gate, value = (graph.add_operator(x, [start], [start + hidden], [2]) for start in (0, hidden))
    graph.add_node("Mul", graph.add_node("Sigmoid", gate), value)


@layer("Pad")
def build_spatial_padding(graph: LayerBuilder) -> None:
    rank = graph.draw.choice(2, 1, label="spatial_rank")
    shape = graph.draw_image_shape(rank)
    mode = graph.draw.choice("constant", "reflect", "edge", weights=(3, 2, 1), label="mode")
    pads = graph.draw.choice((1, 1), (0, 1), (3, 3), (3, 0), label="pads")
    begin, end = (min(pad, min(shape[2:]) - 1) if mode == "reflect" else pad for pad in pads)
    graph.add_operator(graph.draw_input(shape), pads=[0, 0, *[begin] * rank, 0, 0, *[end] * rank], mode=mode)


@layer("CenterCropPad")
def build_center_crop(graph: LayerBuilder) -> None:
    shape = graph.draw_image_shape()
    graph.add_operator(graph.draw_input(shape), [size * 7 // 8 for size in shape[2:]], axes=[2, 3])


@layer("Expand", "Tile", dtypes=(*FLOATS, INT64, BOOL))
def build_repeat(graph: LayerBuilder) -> None:
    """Keys for each head of a group, or a padding mask for each query."""
    batch, heads, length, size = graph.draw_head_shape()
    shape, repeats = graph.draw.choice(
        ([batch, heads, 1, length, size], [1, 1, 3, 1, 1]),
        ([batch, 1, 1, length], [1, 1, length, 1]),
        label="form",
    )
    if graph.op == "Expand" and graph.draw.scale != Scale.HUGE:
        repeats = [size * count for size, count in zip(shape, repeats)]
    graph.add_operator(graph.draw_input(shape), repeats)


@layer("DepthToSpace", "SpaceToDepth")
def build_pixel_shuffle(graph: LayerBuilder) -> None:
    batch, size = graph.draw_batch_size(), graph.draw.choice(2, 3, 4, weights=(4, 1, 1), label="blocksize")
    channels = graph.draw.choice(3, 1, 4, 16, label="channels")
    height, width = graph.draw_spatial_shape(2, graph.budget / batch / channels / size**2)
    if graph.op == "DepthToSpace":
        x = graph.draw_input([batch, channels * size**2, height, width])
        graph.add_operator(x, blocksize=size, mode=graph.draw.choice("CRD", "DCR", label="mode"))
    else:
        graph.add_operator(graph.draw_input([batch, channels, height * size, width * size]), blocksize=size)


def _draw_mask_length(graph: LayerBuilder) -> int:
    if graph.draw.scale == Scale.HUGE:
        return int(HUGE_ELEMENT_COUNT**0.5) + 1
    return graph.draw_length(graph.budget**0.5)


@layer("Trilu", "EyeLike", huge="direct")
def build_causal_mask(graph: LayerBuilder) -> None:
    length = _draw_mask_length(graph)
    x = graph.draw_input([length, length])
    if graph.op == "EyeLike":
        graph.add_operator(x)
    else:
        upper = graph.draw.integer(0, 1, label="upper")
        graph.add_operator(x, as_int64(upper), upper=upper)


@layer("ConstantOfShape", dtypes=(*FLOATS, INT64), huge="direct")
def build_filled_mask(graph: LayerBuilder) -> None:
    dtype, length = graph.draw.dtype, _draw_mask_length(graph)
    value = graph.draw.choice(1, 0, *[np.finfo(dtype).min] if dtype in FLOATS else [], label="value")
    graph.add_operator(graph.add_input(as_int64([length, length])), value=np.array([value], dtype))


@layer("Constant", huge=None)
def build_constant_operand(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    x = graph.draw_input(shape)
    value = graph.draw.tensor(
        graph.draw.choice([], shape[-1:], label="value.shape"), values=NORMAL_RANGES, label="value"
    )
    graph.add_node("Mul", x, graph.add_operator(value=value))


@layer("Range", dtypes=(INT64, FLOAT32), huge="direct")
def build_positions(graph: LayerBuilder) -> None:
    count = HUGE_ELEMENT_COUNT if graph.draw.scale == Scale.HUGE else graph.draw_length(graph.budget)
    start = graph.draw.choice(0, 37, label="past_length")
    bounds = (graph.add_input(np.array(value, graph.draw.dtype)) for value in (start, start + count))
    graph.add_operator(*bounds, np.array(1, graph.draw.dtype))
