"""Einsum."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.core.dtypes import FLOAT64, Array, is_float
from conformance.operators.registry import NodeInvocation, operator
from conformance.rounding import Approx
from conformance.rounding.formats import MIN_NORMAL
from conformance.rounding.summation import compute_summation_error
from conformance.sampling.draw import Call, Draw
from conformance.sampling.values import SMALL_RANGES

_COMMON_EQUATIONS = (
    *("ij->ji", "ij->i", "i,i->", "i,j->ij", "ij,jk->ik", "ij,kj->ik", "ii->i", "ii->", "bij,bjk->bik"),
    *("bhqd,bhkd->bhqk", "bhwc,hkc->bhwk", "bqc,bchw->bqhw", "ij,jk,kl->il"),
)
_MIN_OPTIMIZED_SIZE = 2000  # from this input size, NumPy's contraction path search saves time


def _draw_terms(draw: Draw) -> tuple[list[str], str]:
    if not draw.boolean(0.6, label="is_random_equation"):
        left, output = draw.choice(*_COMMON_EQUATIONS, label="equation").split("->")
        return left.split(","), output
    letters = draw.choice("ijkl", "zaqb", "iJkL", weights=(5, 3, 1), label="letters")
    terms = []
    for _ in range(draw.choice(1, 2, 3, 4, weights=(3, 6, 2, 0.5), label="term_count")):
        term = [
            letters[i]
            for i in draw.permutation(4, label="term_labels")[
                : draw.choice(1, 2, 3, 4, 0, weights=(3, 5, 4, 1, 0.5), label="term_rank")
            ]
        ]
        if term and draw.boolean(0.1, label="has_diagonal"):
            term.insert(draw.integer(0, len(term), label="diagonal_index"), term[0])
        terms.append("".join(term))
    used = sorted(set("".join(terms)))
    return terms, "".join(used[i] for i in draw.axes(len(used), negative=False, label="output_labels"))


def draw_einsum(draw: Draw) -> Call:
    terms, output = _draw_terms(draw)
    labels = sorted(set("".join(terms)))
    diagonal = any(len(set(term)) < len(term) for term in terms)
    batch = (
        [draw.dimension(max_size=3, label="batch") for _ in range(draw.integer(0, 2, label="batch_rank"))]
        if draw.boolean(0.3, label="has_batch")
        else None
    )
    dimensions = dict(zip(labels, draw.dimensions(len(labels), grow=not diagonal, label="dimensions")))
    shapes = [[dimensions[label] for label in term] for term in terms]
    if batch is not None:
        for i, term in enumerate(terms):
            if i == 0 or draw.boolean(0.8, label="has_ellipsis"):
                ellipsis_index = (
                    draw.integer(0, len(term), label="ellipsis_index")
                    if draw.boolean(0.3, label="has_ellipsis_index")
                    else 0
                )
                terms[i] = f"{term[:ellipsis_index]}...{term[ellipsis_index:]}"
                shapes[i][ellipsis_index:ellipsis_index] = [
                    1 if i and draw.boolean(0.25, label="is_broadcast") else dimension for dimension in batch
                ]
        output = f"{output}..." if draw.boolean(0.3, label="has_trailing_ellipsis") else f"...{output}"
    implicit = (
        all(map(str.islower, labels)) and any(terms) and draw.boolean(0.2, label="implicit")
    )  # ONNX does not define the order of upper and lower case
    comma, arrow = draw.choice((",", "->"), (", ", " -> "), weights=(5, 1), label="spacing")
    equation = comma.join(terms) + ("" if implicit else arrow + output)
    return Call(
        [draw.tensor(shape, values=SMALL_RANGES, label="input") for shape in shapes], {"equation": equation}
    )


def _find_empty_operand_fault(invocation: NodeInvocation) -> str | None:
    empty = any(x is not None and not x.size for x in invocation.inputs)
    return "ONNX Runtime CPU can crash with a division by zero on an empty operand" if empty else None


@operator(draw_einsum, cpu_fault=_find_empty_operand_fault)
def Einsum(*inputs: Approx, equation: str) -> Approx:
    dtype, product_count = inputs[0].dtype, len(inputs) - 1

    def evaluate(arrays: Sequence[Array]) -> Array:
        optimize = is_float(arrays[0].dtype) and sum(x.size for x in arrays) > _MIN_OPTIMIZED_SIZE
        return np.asarray(np.einsum(equation.replace(" ", ""), *arrays, optimize=optimize))

    terms = int(evaluate([np.ones(x.shape) for x in inputs]).max(initial=0))
    if len(inputs) == 2 and is_float(dtype):
        return inputs[0].sum_products(inputs[1], lambda a, b: evaluate([a, b]), terms)
    value, magnitudes = evaluate([x.value for x in inputs]), [np.abs(x.value, dtype=FLOAT64) for x in inputs]
    magnitude = evaluate(magnitudes)
    error = np.zeros(value.shape)
    if any(x.error.any() for x in inputs):
        error = np.abs(evaluate([absolute + x.error for absolute, x in zip(magnitudes, inputs)]) - magnitude)
    if is_float(dtype) and (product_count or terms > 1):
        error = (
            error
            + product_count * inputs[0].epsilon * magnitude
            + compute_summation_error(value, magnitude, terms, dtype)
        )
    if is_float(dtype) and product_count > 1:  # a partial product may be flushed to zero before it is scaled
        error = error + MIN_NORMAL[dtype] * terms * math.prod(
            sorted(max(x.max(initial=0), 1) for x in magnitudes)[2:]
        )
    return Approx(value, error, dtype)
