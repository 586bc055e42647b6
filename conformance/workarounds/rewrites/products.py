"""Rewrites of matrix products and attention."""

import string
from collections.abc import Sequence
from functools import reduce

import numpy as np

from conformance.core.dtypes import INT64, is_float
from conformance.workarounds.builder import Builder, Value, require
from conformance.workarounds.registry import rewrite

_MASKED_LOGIT = -3e38


@rewrite("MatMul")
def promote_vectors_to_matrices(b: Builder, left: Value, right: Value) -> Value:
    """Matrices instead of the vector operands."""
    require(1 in (left.rank, right.rank))
    rank = max(left.rank, right.rank, 2)
    y = b.MatMul(b.unsqueeze(left, *[0] * (left.rank == 1)), b.unsqueeze(right, *[1] * (right.rank == 1)))
    return b.squeeze(y, *[rank - 2] * (left.rank == 1), *[rank - 1] * (right.rank == 1))


@rewrite("Gemm")
def expand_gemm(
    b: Builder,
    left: Value,
    right: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """MatMul, Mul and Add."""
    require(is_float(left.dtype) and left.rank == right.rank == 2)
    operands = (b.transpose(x.widen(), [flag, 1 - flag]) for x, flag in ((left, transA), (right, transB)))
    y = b.add_barrier(b.MatMul(*operands)) * alpha
    return (y + bias.widen() * beta if bias and beta else y).cast(left.dtype)


def _expand_ellipses(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Returns the labels of each input and of the output, with digits for the axes of an ellipsis."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    counts = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks)]
    digits = string.digits[: max(counts)]
    if not arrow:
        output = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    labels = [term.replace("...", digits[len(digits) - count :]) for term, count in zip(terms, counts)]
    return labels, output.replace("...", digits)


def _sum_unused_axes(b: Builder, x: Value, labels: str, used: str) -> tuple[Value, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in used]
    remaining = "".join(label for label in labels if label in used)
    return b.apply_with_axes("ReduceSum", x, axes, keepdims=0), remaining


def _contract_pair(b: Builder, operands: Sequence[tuple[Value, str]], used: str) -> tuple[Value, str]:
    """One batched MatMul that sums over the labels that are not in `used`."""
    (left, left_labels), (right, right_labels) = operands
    left, left_labels = _sum_unused_axes(b, left, left_labels, used + right_labels)
    right, right_labels = _sum_unused_axes(b, right, right_labels, used + left_labels)
    batch = [x for x in left_labels if x in right_labels and x in used]
    inner = [x for x in left_labels if x not in used]
    rows, columns = (
        [x for x in left_labels if x not in right_labels],
        [x for x in right_labels if x not in left_labels],
    )

    def get_dimensions(x: Value, labels: str, selected: list[str]) -> list[Value]:
        return [x.get_dimension([labels.index(label)]) for label in selected]

    def flatten_to_matrices(x: Value, labels: str, *groups: list[str]) -> Value:
        one = b.add_constant(np.ones(1, INT64))
        sizes = [reduce(b.Mul, get_dimensions(x, labels, group), one) for group in groups]
        transposed = b.transpose(x, [labels.index(label) for group in (batch, *groups) for label in group])
        return b.reshape(transposed, *get_dimensions(x, labels, batch), *sizes)

    y = b.MatMul(
        flatten_to_matrices(left, left_labels, rows, inner),
        flatten_to_matrices(right, right_labels, inner, columns),
    )
    shape = [y.get_dimension([axis]) for axis in range(len(batch))]
    shape += get_dimensions(left, left_labels, rows) + get_dimensions(right, right_labels, columns)
    return b.reshape(y, *shape) if shape else b.Reshape(y, []), "".join(batch + rows + columns)


@rewrite("Einsum")
def expand_einsum(b: Builder, *inputs: Value, equation: str) -> Value:
    """Transpose, ReduceSum and MatMul."""
    terms, output = _expand_ellipses(equation, [x.rank for x in inputs])
    require(is_float(inputs[0].dtype) and all(len(set(term)) == len(term) for term in terms))
    require(all(label in output for term in terms for label in term if label.isdigit()))
    result = inputs[0].widen(), terms[0]
    for index in range(1, len(inputs)):
        used = output + "".join(terms[index + 1 :])
        result = _contract_pair(b, [result, (inputs[index].widen(), terms[index])], used)
    y, labels = _sum_unused_axes(b, *result, output)
    return b.transpose(y, [labels.index(label) for label in output]).cast(inputs[0].dtype)


def _split_heads(b: Builder, x: Value, head_count: int) -> Value:
    shape = b.Concat(x.get_dimension([0, 1]), [head_count], x.get_dimension([2]) / head_count, axis=0)
    return b.transpose(b.reshape(x, shape), [0, 2, 1, 3])


def _compute_attention(
    b: Builder, heads: Sequence[Value], bias: Value | None, scale: float, is_causal: int
) -> Value:
    """`heads` are the query, key and value, each [batch, head, position, channel]."""
    query, key, value = heads
    logits = b.MatMul(query, b.transpose(key, [0, 1, 3, 2]))
    logits = logits * scale if scale else logits / b.Sqrt(query.get_dimension(3).cast(query.dtype))
    logits = logits + bias.widen() if bias else logits
    if is_causal:
        query_count, key_count = query.get_dimension(2), key.get_dimension(2)
        positions = b.unsqueeze(b.Range(key_count - query_count, key_count, 1), 1)
        logits = b.Where(b.Greater(b.Range(0, key_count, 1), positions), _MASKED_LOGIT, logits)
    y = b.transpose(b.MatMul(b.Softmax(logits, axis=3), value), [0, 2, 1, 3])
    return b.reshape(y, y.get_dimension([0, 1]), y.get_dimension([2]) * y.get_dimension([3]))


@rewrite("MultiHeadAttention")
def expand_multi_head_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    *past: Value | None,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = 0.0,
) -> list[Value]:
    """MatMul and Softmax."""
    require(key and value and not mask and query.rank == 3 and key.rank == value.rank and key.rank in (3, 4))
    require(not past or (len(past) == 2 and len(b.source.outputs) == 3))
    operands = [x.widen() for x in (query, key, value)]
    if bias is not None:
        require(key.rank == 3)
        width = query.get_dimension([2])
        bounds = [[0], width, width * 2, b.Shape(bias)]
        operands = [x + b.Slice(bias.widen(), *bounds[i : i + 2]) for i, x in enumerate(operands)]
    heads = [x if i and key.rank == 4 else _split_heads(b, x, num_heads) for i, x in enumerate(operands)]
    for index, cache in enumerate(past, 1):
        heads[index] = b.Concat(cache.widen(), heads[index], axis=2) if cache else heads[index]
    y = _compute_attention(b, heads, attention_bias, scale, unidirectional)
    return [each.cast(query.dtype) for each in (y, *heads[1:])]


@rewrite("com.microsoft.Attention")
def expand_projected_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = 0.0,
) -> Value:
    """MatMul and Softmax."""
    require(not mask and not past)
    projected = b.MatMul(x.widen(), weights.widen())
    projected = projected + bias.widen() if bias else projected
    bounds = np.cumsum([0, *(qkv_hidden_sizes or [weights.shape[1] // 3] * 3)]).tolist()
    parts = (b.Slice(projected, [bounds[index]], [bounds[index + 1]], [2]) for index in range(3))
    heads = [_split_heads(b, part, num_heads) for part in parts]
    return _compute_attention(b, heads, attention_bias, scale, unidirectional).cast(x.dtype)
