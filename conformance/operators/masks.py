"""Tensors whose elements depend on their position: triangles, diagonals and one-hot vectors."""

import numpy as np
from onnx import helper

from conformance.core.dtypes import FLOAT16, FLOAT32, GENERATED_DTYPES, INT32, INT64, INTEGERS, is_float
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding.functions import cast, where
from conformance.sampling.draw import Call, Draw, as_int64
from conformance.sampling.values import FULL_RANGES, make_bounded_ranges


def _draw_diagonal(draw: Draw, rows: int, columns: int) -> int | None:
    """Draws the diagonal offset `k`: usually near 0, and sometimes outside the matrix."""
    near_offset, any_offset = (
        draw.integer(-2, 2, label="near_offset"),
        draw.integer(-rows - 1, columns + 1, label="any_offset"),
    )
    return draw.choice(None, near_offset, any_offset, weights=(2, 3, 3), label="k")


def draw_trilu(draw: Draw) -> Call:
    shape = draw.shape(2, label="shape")
    k = (
        draw.choice(2**32, -(2**32), label="k")
        if draw.boolean(0.05, label="is_k_huge")
        else _draw_diagonal(draw, *shape[-2:])
    )
    upper = draw.choice(None, 0, 1, weights=(1, 2, 1), label="upper")
    return Call(
        [draw.tensor(shape, values=FULL_RANGES, label="input"), None if k is None else as_int64(k)],
        {"upper": upper},
    )


@operator(draw_trilu)
def Trilu(x: Approx, k: Approx | None = None, *, upper: int = 1) -> Approx:
    rows, columns = np.indices(x.shape[-2:], sparse=True)
    diagonal = 0 if k is None else k.value.item()
    return where(columns - rows >= diagonal if upper else columns - rows <= diagonal, x, 0)


def draw_eye_like(draw: Draw) -> Call:
    shape = draw.dimensions(2, label="shape")
    dtype = draw.optional(
        helper.np_dtype_to_tensor_dtype(
            draw.choice(*GENERATED_DTYPES, weights=(8, 2, 3, 3, *[0.5] * 7), label="dtype")
        ),
        label="has_dtype",
    )
    return Call(
        [draw.tensor(shape, values=FULL_RANGES, label="input")],
        {"dtype": dtype, "k": _draw_diagonal(draw, *shape)},
    )


@operator(draw_eye_like)
def EyeLike(x: Approx, *, dtype: int = 0, k: int = 0) -> Approx:
    rows, columns = x.shape
    return Approx.exact(
        np.eye(rows, columns, k), helper.tensor_dtype_to_np_dtype(dtype) if dtype else x.dtype
    )


def draw_one_hot(draw: Draw) -> Call:
    *shape, depth = draw.shape(2, 6, label="shape")
    depth = max(depth, 1)
    index_type, depth_type = draw.choice(
        (INT64, INT64), (INT32, INT32), (FLOAT32, FLOAT32), weights=(4, 2, 1), label="index_dtypes"
    )
    if depth < 100 and draw.boolean(0.15, label="has_rare_dtypes"):
        index_type, depth_type = (
            draw.choice(*INTEGERS, FLOAT32, FLOAT16, label="rare_dtype") for _ in range(2)
        )
    out_of_range_margin = 2 * draw.boolean(0.4, label="has_out_of_range")
    # Before opset 11 a negative index is out of range, but runtimes still count it from the end.
    min_index = (
        -depth - out_of_range_margin
        if draw.opset >= 11 and index_type.kind != "u" and draw.boolean(label="has_min_index")
        else 0
    )
    indices = draw.tensor(
        shape,
        INT64 if is_float(index_type) else index_type,
        make_bounded_ranges(min_index, depth - 1 + out_of_range_margin),
        label="indices",
    )
    inputs = [
        indices.astype(index_type, copy=False),
        np.full(draw.choice((), (1,), label="depth.shape"), depth, depth_type),
        draw.tensor([2], values=FULL_RANGES, label="values"),
    ]
    return Call(
        inputs,
        {
            "axis": draw.optional(
                draw.axis(len(shape) + 1, negative=draw.opset >= 11, label="axis"), 0.7, label="has_axis"
            )
        },
    )


@operator(draw_one_hot, types=GENERATED_DTYPES)
def OneHot(indices: Approx, depth: Approx, values: Approx, *, axis: int = -1, opset: int) -> Approx:
    count, integer_indices = int(depth.value.item()), cast(indices, INT64)[..., None]
    off, on = (values.reshape(2)[i] for i in (0, 1))
    wrapped = np.where(
        (integer_indices.value < 0) & (opset >= 11), integer_indices.value + count, integer_indices.value
    )
    result = where(wrapped == np.arange(count), on, off).mask_undefined(integer_indices.error != 0)
    return result.rearrange(lambda array: np.moveaxis(array, -1, axis))
