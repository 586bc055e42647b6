"""Counting n-grams of integer tokens."""

from collections.abc import Sequence
from itertools import pairwise

from onnx_wgsl.dtypes import BOOL, FLOAT32, INT64, UINT32
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor


@operator()
def TfIdfVectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int],
    weights: Sequence[float] = (),
) -> Tensor:
    """As in ONNX's reference and ONNX Runtime, `weights` is indexed by output column."""
    spans = list(enumerate(pairwise([*ngram_counts, len(pool_int64s)]), 1))
    grams = [pool_int64s[index : index + length] for length, span in spans for index in range(*span, length)]
    if x.ndim not in (1, 2) or mode not in ("TF", "IDF", "TFIDF") or max_skip_count < 0:
        raise InvalidInput("the input's rank, the mode or max_skip_count is not valid")
    if len(grams) != len(ngram_indexes) or min(ngram_indexes, default=-1) < 0:
        raise InvalidInput(f"ngram_indexes must give a column for each of the pool's {len(grams)} n-grams")
    columns, tokens = max(ngram_indexes) + 1, x.cast(INT64)
    counts = Tensor.full((*x.shape[:-1], columns), 0, UINT32).copy()
    for length in range(max(min_gram_length, 1), min(max_gram_length, len(spans)) + 1):
        pool = sorted([*gram, column] for gram, column in zip(grams, ngram_indexes) if len(gram) == length)
        spacings = min(max_skip_count + 1, x.shape[-1]) if length > 1 else 1
        launch_kernel(
            "ngrams",
            threads=x.size * spacings,
            row_length=x.shape[-1],
            gram_length=length,
            spacings=spacings,
            pool_size=len(pool),
            count_columns=columns,
            counts=counts,
            tokens=tokens,
            pool=Tensor.from_host(pool, INT64),
        )
    scores = (counts.cast(BOOL) if mode == "IDF" else counts).cast(FLOAT32)
    return scores * Tensor.from_host(weights[:columns], FLOAT32) if weights and mode != "TF" else scores
