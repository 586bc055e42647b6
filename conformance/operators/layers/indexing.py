"""Embedding lookups, indexed assignment, and the selection steps of detectors and samplers."""

import numpy as np

from conformance.core.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64
from conformance.operators.registry import layer, pattern
from conformance.sampling.draw import Scale, as_int64
from conformance.sampling.layers import HUGE_ELEMENT_COUNT, LayerBuilder
from conformance.sampling.values import make_bounded_ranges

_DECAYS = make_bounded_ranges(0.98, 1)


def _draw_indices(graph: LayerBuilder, shape: list[int], size: int) -> str:
    return graph.draw_input(shape, make_bounded_ranges(0, size - 1), INT64, label="indices")


def _draw_unbatched_tokens(graph: LayerBuilder) -> list[int]:
    """Draws [batch, sequence, hidden] for a layer whose batch cannot be repeated."""
    if graph.draw.scale == Scale.HUGE:
        return [1, HUGE_ELEMENT_COUNT // 1024, 1024]
    return graph.draw_token_shape()


@layer("Gather")
def build_embedding(graph: LayerBuilder) -> None:
    batch, length, hidden = graph.draw_token_shape()
    row_count = graph.draw_channels(graph.weight_budget / hidden, label="vocabulary_size")
    graph.add_operator(
        graph.draw_weight([row_count, hidden], label="table"),
        _draw_indices(graph, [batch, length], row_count),
    )


@layer("Gather", weight=2)
def build_token_selection(graph: LayerBuilder) -> None:
    """The class token, or the last one."""
    x = graph.draw_input(graph.draw_token_shape())
    graph.add_operator(x, as_int64(graph.draw.choice(0, -1, label="index")), axis=1)


@pattern("Gather")
def build_qkv_unbind(graph: LayerBuilder) -> None:
    """Three Gather nodes, which optimisers turn into one Split."""
    x = graph.draw_input([3, *graph.draw_head_shape()])
    for index in range(3):
        graph.add_operator(x, as_int64(index), axis=0)


@layer("GatherElements")
def build_query_selection(graph: LayerBuilder) -> None:
    batch, length, hidden = shape = graph.draw_token_shape()
    x = graph.draw_input(shape)
    graph.add_operator(x, _draw_indices(graph, [batch, length // 2 + 1, hidden], length), axis=1)


@layer("GatherND", min_opset=12)
def build_position_lookup(graph: LayerBuilder) -> None:
    batch, length, _ = shape = graph.draw_token_shape()
    x = graph.draw_input(shape)
    graph.add_operator(x, _draw_indices(graph, [batch, length, 1], length), batch_dims=1)


@layer("ScatterND", huge="direct")
def build_index_put(graph: LayerBuilder) -> None:
    """`x[:, positions] = updates`."""
    batch, length, hidden = shape = _draw_unbatched_tokens(graph)
    positions = graph.draw.random_generator(label="positions").permutation(length)[: length // 2 + 1]
    indices = np.stack(np.meshgrid(np.arange(batch), positions, indexing="ij"), -1).astype(INT64)
    x, updates = graph.draw_input(shape), graph.draw_input([batch, len(positions), hidden], label="updates")
    graph.add_operator(x, graph.add_input(indices), updates)


@layer("ScatterND", weight=1, huge=None)
def build_repeated_index_put(graph: LayerBuilder) -> None:
    """`table[labels] = updates` with recurring labels. ONNX leaves the order open, but models rely on the CPU's."""
    row_count, hidden = graph.draw.integer(2, 8, label="row_count"), graph.draw_channels(8)
    count = graph.draw.integer(row_count + 1, graph.budget // hidden, label="update_count")
    x, updates = graph.draw_input([row_count, hidden]), graph.draw_input([count, hidden], label="updates")
    graph.add_operator(x, _draw_indices(graph, [count, 1], row_count), updates)


@layer("ScatterElements", weight=1, huge=None)
def build_repeated_scatter(graph: LayerBuilder) -> None:
    *rows, hidden = shape = graph.draw_token_shape()
    x, updates = graph.draw_input([*rows, 4]), graph.draw_input([*rows, hidden], label="updates")
    graph.add_operator(x, _draw_indices(graph, shape, 4), updates, axis=2)


@layer("ScatterElements", "Scatter", min_opset=9)
def build_top_k_scatter(graph: LayerBuilder) -> None:
    """Writes a few distinct elements of each row, as expert routing does."""
    *rows, _ = shape = graph.draw_token_shape()
    indices = graph.draw.random_generator(label="indices").random(shape).argsort(-1)[..., :2].astype(INT64)
    x, updates = graph.draw_input(shape), graph.draw_input([*rows, 2], label="updates")
    graph.add_operator(x, graph.add_activation(indices, [*rows, 2]), updates, axis=2)


@layer("OneHot")
def build_class_encoding(graph: LayerBuilder) -> None:
    *rows, classes = graph.draw_token_shape()
    graph.add_operator(
        _draw_indices(graph, rows, classes), [classes], np.array([0, 1], graph.draw.dtype), axis=-1
    )


@layer("TopK")
def build_top_k(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    k = graph.draw_size((1, 2, 5, 50, 300), shape[-1], label="k")
    graph.add_operator(graph.draw_input(shape), [k], axis=-1, largest=1, sorted=1, outputs=2)


@layer("CumSum", "CumProd", dtypes=(*FLOATS, INT64, INT32))
def build_running_total(graph: LayerBuilder) -> None:
    """Positions from a mask, or a total along time."""
    batch, length, hidden = graph.draw_token_shape()
    values = make_bounded_ranges(0, 1) if graph.op == "CumSum" or graph.draw.dtype not in FLOATS else _DECAYS
    shape = graph.draw.choice([batch, length, hidden], [batch, length], label="shape")
    graph.add_operator(
        graph.draw_input(shape, values), np.array(1, graph.draw.choice(INT64, INT32, label="axis.dtype"))
    )


@layer("NonZero", dtypes=(BOOL, INT64), huge="direct")
def build_mask_positions(graph: LayerBuilder) -> None:
    batch, length, hidden = _draw_unbatched_tokens(graph)
    graph.add_operator(graph.draw_input([batch, length * hidden], make_bounded_ranges(0, 1)))


@layer("Compress", huge="direct")
def build_token_pruning(graph: LayerBuilder) -> None:
    shape = _draw_unbatched_tokens(graph)
    graph.add_operator(
        graph.draw_input(shape), graph.draw_input(shape[1:2], dtype=BOOL, label="condition"), axis=1
    )


@layer("Unique", dtypes=[INT64], huge=None)
def build_distinct_tokens(graph: LayerBuilder) -> None:
    graph.add_operator(graph.draw_input([graph.draw_length(graph.budget)]), sorted=1, outputs=4)


@layer("ReverseSequence")
def build_backward_direction(graph: LayerBuilder) -> None:
    shape = graph.draw_token_shape()
    x = graph.draw_input(shape)
    lengths = graph.draw_input(shape[:1], make_bounded_ranges(1, shape[1]), INT64, label="sequence_lens")
    graph.add_operator(x, lengths, batch_axis=0, time_axis=1)


@layer("NonMaxSuppression", dtypes=[FLOAT32], huge=None)
def build_detection_filter(graph: LayerBuilder) -> None:
    """Integer corners keep every IoU away from the threshold."""
    count, classes = graph.draw_length(graph.budget / 40), graph.draw.choice(1, 3, label="class_count")
    corners = np.sort(graph.draw.random_generator(label="boxes").integers(0, 20, (1, count, 2, 2)), 2)
    boxes = graph.add_input(corners.reshape(1, count, 4).astype(FLOAT32))
    scores = graph.draw_input([1, classes, count], make_bounded_ranges(0, 1), label="scores")
    graph.add_operator(boxes, scores, [100], np.array([461 / 1024], FLOAT32), np.array([0.25], FLOAT32))


@layer("TfIdfVectorizer", dtypes=[INT64])
def build_bag_of_words(graph: LayerBuilder) -> None:
    batch, vocabulary = graph.draw_batch_size(), list(range(graph.draw_channels(64)))
    ids = _draw_indices(graph, [batch, graph.draw_length(graph.budget / batch / 4)], len(vocabulary) + 4)
    lengths = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
    graph.add_operator(
        ids, mode="TF", ngram_counts=[0], ngram_indexes=vocabulary, pool_int64s=vocabulary, **lengths
    )
