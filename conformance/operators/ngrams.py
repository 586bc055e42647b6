"""Counting n-grams of integer tokens."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from conformance.core.dtypes import FLOAT32, INT32, INT64
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.indices import draw_flat_indices
from conformance.sampling.values import make_bounded_ranges


def draw_tf_idf_vectorizer(draw: Draw) -> Call:
    shape = (
        [draw.dimension(empty=False, max_size=4, label="batch")]
        if draw.boolean(0.6, label="has_batch")
        else []
    )
    (length,) = draw.dimensions(1, grow=draw.scale < Scale.HUGE, label="length")
    # A small vocabulary, so that n-grams recur.
    vocabulary_size, first_token = (
        draw.integer(2, 4, label="vocabulary_size"),
        draw.choice(0, -2, 2**32 - 2 if draw.dtype == INT64 else 1000, label="first_token"),
    )
    x = draw.tensor(
        [*shape, length and length + 2],
        values=make_bounded_ranges(
            first_token, first_token + vocabulary_size - draw.boolean(0.7, label="lacks_unknown_token")
        ),
        label="input",
    )
    max_pool_gram_length, pools = draw.integer(1, 3, label="max_pool_gram_length"), []
    for n in range(1, max_pool_gram_length + 1):
        count = draw.integer(int(n == max_pool_gram_length), min(vocabulary_size**n, 6), label="count")
        grams = np.unravel_index(
            draw_flat_indices(draw, count, vocabulary_size**n, distinct=True), [vocabulary_size] * n
        )
        pools.append(np.stack(grams, -1) + first_token)
    gram_count, max_gram_length = (
        sum(map(len, pools)),
        max_pool_gram_length
        - draw.integer(0, max_pool_gram_length - 1, label="max_gram_length")
        * draw.boolean(0.3, label="has_shorter_grams"),
    )
    # The specification indexes weights by n-gram, and onnx.reference by column. With weights, the orders match.
    weighted = draw.boolean(label="weighted")
    columns = (
        range(gram_count)
        if weighted
        else [column + column // 4 for column in draw.permutation(gram_count, label="ngram_indexes")]
    )
    attributes = {
        "max_gram_length": max_gram_length,
        "max_skip_count": draw.integer(0, 3, label="max_skip_count"),
        "min_gram_length": draw.integer(1, max_gram_length, label="min_gram_length"),
        "mode": draw.choice("TF", "IDF", "TFIDF", label="mode"),
        "ngram_counts": [0, *accumulate(pool.size for pool in pools[:-1])],
        "ngram_indexes": list(columns),
        "pool_int64s": np.concatenate(pools, None).tolist(),
        "weights": draw.tensor([gram_count], FLOAT32, make_bounded_ranges(0.1, 4), label="weights").tolist()
        if weighted
        else None,
    }
    return Call([x], attributes)


@operator(draw_tf_idf_vectorizer, types=(INT32, INT64))
def TfIdfVectorizer(
    x: Approx,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int],
    weights: Sequence[float] | None = None,
) -> Approx:
    rows = np.atleast_2d(x.value).tolist()
    counts, columns = np.zeros((len(rows), max(ngram_indexes) + 1)), iter(ngram_indexes)
    for n, pool in enumerate(np.split(np.array(pool_int64s), ngram_counts[1:]), 1):
        column_by_gram = dict(zip(map(tuple, pool.reshape(-1, n).tolist()), columns))
        if not min_gram_length <= n <= max_gram_length:
            continue
        for row, tokens in zip(counts, rows):
            for spacing in range(1, max_skip_count + 2) if n > 1 else [1]:
                for gram, count in Counter(zip(*(tokens[item * spacing :] for item in range(n)))).items():
                    if gram in column_by_gram:
                        row[column_by_gram[gram]] += count
    scores = Approx.exact({"TF": counts, "TFIDF": counts, "IDF": counts > 0}[mode], FLOAT32)
    if weights and mode != "TF":  # a kernel may add the weight once for each occurrence
        scores = (scores * np.array(weights[: counts.shape[1]])).add_rounding_error(scores.value / 2)
    return scores.reshape(*x.shape[:-1], counts.shape[1]).mask_undefined(np.asarray(x.error.any()))
