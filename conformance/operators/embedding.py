"""The embedding layer of BERT models, as ONNX Runtime's optimiser fuses it."""

import numpy as np

from conformance.core.dtypes import INT32, Array
from conformance.operators.gathering import Gather
from conformance.operators.normalization import draw_epsilon
from conformance.operators.registry import MICROSOFT, operator
from conformance.rounding import Approx
from conformance.rounding.statistics import compute_moments, standardize_values
from conformance.sampling.draw import Call, Draw
from conformance.sampling.values import SMALL_RANGES, make_bounded_ranges


def draw_embed_layer_norm(draw: Draw) -> Call:
    word_count, segment_count = draw.integer(1, 40, label="words"), draw.integer(1, 3, label="segments")
    hidden = 1 + draw.dimension(empty=False, max_size=40, label="hidden")
    batch, length = draw.dimensions(2, empty=False, label="input_ids")
    position_count = min(length, 64) + draw.integer(0, 3, label="unused_positions")

    def draw_ids(count: int, label: str, rows: int = batch) -> Array:
        return draw.tensor([rows, length], INT32, make_bounded_ranges(0, count - 1), label=label)

    def draw_weights(*shape: int, label: str) -> Array:
        return draw.tensor([*shape, hidden], values=SMALL_RANGES, label=label)

    has_segments, position_ids, mask = draw.boolean(0.7, label="has_segments"), None, None
    if position_count < length or draw.boolean(0.4, label="has_position_ids"):
        position_ids = draw_ids(position_count, "position_ids", draw.choice(batch, 1, label="position_rows"))
    if draw.boolean(0.6, label="has_mask"):
        lengths = draw.random_generator(label="mask").integers(0, length + 1, (batch, 1))
        mask = (np.arange(length) < lengths).astype(INT32)
    inputs = [
        draw_ids(word_count, "input_ids"),
        draw_ids(segment_count, "segment_ids") if has_segments else None,
        draw_weights(word_count, label="word_embedding"),
        draw_weights(position_count, label="position_embedding"),
        draw_weights(segment_count, label="segment_embedding") if has_segments else None,
        draw_weights(label="gamma"),
        draw_weights(label="beta"),
    ]
    output_count = draw.choice(2, 3, label="outputs")
    weight_indices = [index for index in range(2, len(inputs)) if inputs[index] is not None]
    attributes = {"epsilon": draw_epsilon(draw)}
    return Call([*inputs, mask, position_ids], attributes, output_count, constants=weight_indices)


@operator(draw_embed_layer_norm, domain=MICROSOFT)
def EmbedLayerNormalization(
    input_ids: Approx,
    segment_ids: Approx | None,
    words: Approx,
    positions: Approx,
    segments: Approx | None,
    gamma: Approx,
    beta: Approx,
    mask: Approx | None = None,
    position_ids: Approx | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Approx, Approx, Approx]:
    batch, length = input_ids.shape
    terms = [
        Gather(words, input_ids),
        Gather(positions, position_ids or Approx.exact(np.arange(length), INT32)),
    ]
    if segments is not None and segment_ids is not None:
        terms.append(Gather(segments, segment_ids))
    # A kernel may add the terms in any order.
    total = sum(terms[1:], terms[0]).add_rounding_error(0, words.epsilon * sum(abs(x.value) for x in terms))
    normalized = standardize_values(total, compute_moments(total, -1, epsilon, words.dtype), gamma, beta)
    return (
        normalized,
        Approx.exact(np.zeros(batch) if mask is None else (mask.value == 1).sum(1), INT32),
        total,
    )
