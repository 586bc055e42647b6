"""Matrix products and determinants."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.core.dtypes import FLOAT16, FLOAT32, INT32, INT64, Array, is_float
from conformance.operators.registry import MICROSOFT, NodeInvocation, operator
from conformance.rounding import Approx
from conformance.rounding.functions import cast
from conformance.rounding.products import add_bias
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.values import SMALL_RANGES, Range, ValueRanges, make_bounded_ranges

# For one operand of a product whose other operand has `SMALL_RANGES`.
FACTOR_RANGES = ValueRanges(
    (
        *SMALL_RANGES.floats,
        Range("uniform", -120, 120),
        Range("uniform", 0, 1),
        Range("signed-magnitudes", 1e-3, 1e3),
    ),
    (*SMALL_RANGES.integers, Range("integers", -1000, 1000), Range("integers", 2**32 - 4, 2**32 + 4)),
)
_DET_RANGES = ValueRanges((Range("integers", -2, 2, 2), Range("normal", -3, 3, 6), Range("ramp", 1, 5)), ())
_TILE_SIZES = (8, 16, 32, 64, 128)


def draw_tile_dimension(draw: Draw, max_tile_size: int) -> int:
    """Draws a dimension equal to, next to or between common tile sizes."""
    tiles = [tile for tile in _TILE_SIZES if tile <= max_tile_size]
    tile = draw.choice(*tiles, weights=[1, *[2] * len(tiles[1:])], label="tile")
    return tile + draw.choice(
        0, 1, -1, 4, -4, tile // 2 + 1, tile // 4 - 1, weights=(3, 2, 2, 1, 1, 1, 1), label="tile_offset"
    )


def draw_product_dimensions(draw: Draw, max_batch_rank: int = 6) -> tuple[list[int], int, int, int]:
    """Returns the batch shape, M, K and N."""
    rank = draw.choice(
        *range(max_batch_rank + 1), weights=(8, 5, 4, 1.2, 0.5, 0.2, 0.2)[: max_batch_rank + 1], label="rank"
    )
    if draw.scale == Scale.TILED and draw.boolean(0.7, label="is_tile_aligned"):
        batch = draw.integers(min(rank, 2), 1, 2, label="batch")
        rows, columns = (draw_tile_dimension(draw, 64 if math.prod(batch) > 2 else 128) for _ in range(2))
        return (
            batch,
            rows,
            draw_tile_dimension(draw, 64)
            * (8 if rows * columns < 2500 and draw.boolean(label="is_inner_long") else 1),
            columns,
        )
    rows, inner_size, columns, *batch = draw.dimensions(3 + rank, empty=False, label="dimensions")
    if draw.scale == Scale.SMALL and draw.boolean(0.15, label="is_vec4"):  # selects vec4 kernels
        inner_size, columns = (
            4 * draw.integer(1, 3, label="inner_size"),
            4 * draw.integer(1, 3, label="columns"),
        )
    dimensions = [inner_size, rows, columns, *batch]
    if draw.allow_empty:
        dimensions[
            draw.choice(
                *range(len(dimensions)), weights=(3, 1.5, 1.5, *[1 / max(rank, 1)] * rank), label="empty_axis"
            )
        ] = 0
        dimensions = [
            0 if draw.boolean(0.1, label="is_also_empty") else dimension for dimension in dimensions
        ]
    elif draw.scale == Scale.SMALL and draw.boolean(
        0.05, label="is_inner_empty"
    ):  # K = 0, where the output is not empty
        dimensions[0] = 0
    inner_size, rows, columns, *batch = dimensions
    return batch, rows, inner_size, columns


def draw_product_shapes(draw: Draw) -> tuple[list[int], list[int]]:
    batch, rows, inner_size, columns = draw_product_dimensions(draw)
    left = (
        [inner_size]
        if draw.boolean(0.08, label="A.is_vector")
        else [*draw.broadcastable_shape(batch, label="A.batch"), rows, inner_size]
    )
    right = (
        [inner_size]
        if draw.boolean(0.08, label="B.is_vector")
        else [*draw.broadcastable_shape(batch, label="B.batch"), inner_size, columns]
    )
    return left, right


def draw_factors(
    draw: Draw, left: Sequence[int], right: Sequence[int], alpha: float | None = None
) -> list[Array]:
    """In float16, the product sometimes overflows unless `alpha` is applied first."""
    if draw.dtype == FLOAT16 and alpha and abs(alpha) < 1 and draw.boolean(label="may_overflow"):
        return [
            draw.tensor(left, values=make_bounded_ranges(5e3, 2e4), label="large_A"),
            draw.tensor(right, values=make_bounded_ranges(1, 4), label="large_B"),
        ]
    return [
        draw.tensor(left, values=FACTOR_RANGES, label="A"),
        draw.tensor(right, values=SMALL_RANGES, label="B"),
    ]


def draw_matmul(draw: Draw) -> Call:
    return Call(draw_factors(draw, *draw_product_shapes(draw)))


def _find_matmul_fault(invocation: NodeInvocation) -> str | None:
    a = invocation.inputs[0]
    if a is not None and a.dtype.kind == "u" and a.shape[-1:] == (0,):
        return "ONNX Runtime CPU fails on unsigned operands with K = 0"
    return None


@operator(draw_matmul, cpu_fault=_find_matmul_fault)
def MatMul(a: Approx, b: Approx) -> Approx:
    return a @ b


def _draw_coefficient(draw: Draw) -> float | None:
    """Draws `alpha` or `beta`. ONNX does not define integer rounding after a fractional coefficient."""
    if not draw.boolean(label="has_coefficient"):
        return None
    return draw.choice(
        2.0,
        1.0,
        0.0,
        *{"f": (-1.0, 0.5, -0.35, 0.125), "i": (-1.0, 3.0), "u": (3.0,)}[draw.dtype.kind],
        label="coefficient",
    )


def draw_gemm(draw: Draw) -> Call:
    batch, rows, inner_size, columns = draw_product_dimensions(draw, 3 if draw.opset >= 29 else 0)
    trans_a, trans_b = draw.flag(label="trans_a"), draw.flag(label="trans_b")
    left, output = [*batch, *[rows, inner_size][:: -1 if trans_a else 1]], [*batch, rows, columns]
    if draw.opset >= 29 and draw.boolean(0.15, label="A.is_vector"):
        left, output = [inner_size], [columns]
    alpha = _draw_coefficient(draw)
    a, b = draw_factors(draw, left, [inner_size, columns][:: -1 if trans_b else 1], alpha)
    c = None
    if draw.opset < 11 or draw.boolean(0.7, label="has_C"):
        shape = draw.choice(
            [columns], output, [*[1] * len(output[1:]), columns], [*output[:-1], 1], [], [1], label="shape"
        )
        c = draw.tensor(shape, values=FACTOR_RANGES, label="c")
    return Call(
        [a, b, c], {"transA": trans_a, "transB": trans_b, "alpha": alpha, "beta": _draw_coefficient(draw)}
    )


def _transpose_operand(x: Approx, transposed: int, batch_transposed: int = 0) -> Approx:
    order = [*range(1, x.ndim - 1), 0, x.ndim - 1] if batch_transposed else list(range(x.ndim))
    return x.transpose(*order[:-2], *order[-2:][:: -1 if transposed else 1])


def _scale(x: Approx, factor: float) -> Approx:
    if factor == 1:
        return x
    return x * (factor if is_float(x.dtype) else np.array(int(factor)).astype(x.dtype))


@operator(draw_gemm)
def Gemm(
    a: Approx,
    b: Approx,
    c: Approx | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Approx:
    if b.ndim != 2:
        raise ValueError(f"B must have rank 2, not {b.ndim}")
    a, b = _transpose_operand(a, transA), _transpose_operand(b, transB)
    product, dtype = a @ b, a.dtype
    if not is_float(dtype) and (alpha % 1 or beta % 1):
        product, c = (
            product.with_dtype(FLOAT32).add_rounding_error(),
            c and c.with_dtype(FLOAT32).add_rounding_error(),
        )
    total = add_bias(_scale(product, alpha), _scale(c, beta) if c and beta else None, a.shape[-1])
    return cast(total, dtype)


def draw_fused_matmul(draw: Draw) -> Call:
    attributes: dict[str, float | None] = {"alpha": _draw_coefficient(draw)}
    shapes = draw_product_shapes(draw)
    for name, shape in zip("AB", shapes):
        if min(map(len, shapes)) > 1 and (transposed := draw.flag(label=f"trans{name}")) is not None:
            attributes[f"trans{name}"] = transposed
            if transposed:
                shape[-2:] = shape[-1], shape[-2]
        if len(shapes[0]) == len(shapes[1]) > 2 and draw.boolean(0.3, label=f"transBatch{name}"):
            attributes[f"transBatch{name}"] = 1
            shape.insert(0, shape.pop(-2))
    return Call(draw_factors(draw, shapes[0], shapes[1], attributes["alpha"]), attributes)


@operator(draw_fused_matmul, domain=MICROSOFT)
def FusedMatMul(
    a: Approx,
    b: Approx,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Approx:
    return _scale(
        _transpose_operand(a, transA, transBatchA) @ _transpose_operand(b, transB, transBatchB), alpha
    )


def draw_grouped_matmul(draw: Draw) -> Call:
    groups, groups_per_token, transposed = (
        draw.dimension(empty=False, max_size=5, label="groups"),
        draw.dimension(max_size=3, label="groups_per_token"),
        draw.flag(label="transposed"),
    )
    rows, inner_size, columns = draw.dimensions(3, label="dimensions")
    tokens, weights = draw_factors(
        draw, [rows, inner_size], [groups, *[inner_size, columns][:: -1 if transposed else 1]]
    )
    group_indices = draw.tensor(
        [rows, groups_per_token],
        draw.choice(INT64, INT32, label="group_indices.dtype"),
        make_bounded_ranges(0, groups - 1),
        label="group_indices",
    )
    bias = (
        draw.tensor([groups, columns], values=FACTOR_RANGES, label="bias")
        if draw.boolean(label="has_bias")
        else None
    )
    return Call([tokens, weights, group_indices, bias], {"transB": transposed})


@operator(draw_grouped_matmul)
def GroupedMatMul(
    tokens: Approx, weights: Approx, groups: Approx, bias: Approx | None = None, *, transB: int = 0
) -> Approx:
    weights, group_indices = weights.transpose(0, 2, 1) if transB else weights, groups.value
    if ((group_indices < 0) | (group_indices >= weights.shape[0])).any() or len(
        group_indices
    ) != tokens.shape[0]:
        raise ValueError("the group indices are out of range, or do not match the token count")

    def multiply(left: Array, right: Array) -> Array:
        result = np.zeros((*group_indices.shape, right.shape[2]))
        for group in np.unique(group_indices):
            rows, slots = np.nonzero(group_indices == group)
            result[rows, slots] = left[rows] @ right[group]
        return result

    inner_size = tokens.shape[1]
    result = add_bias(
        tokens.sum_products(weights, multiply, inner_size), bias and bias[group_indices], inner_size
    )
    return result.mask_undefined(groups.error[..., None] != 0)


def draw_det(draw: Draw) -> Call:
    """The matrix size is limited so that the determinant stays within the range of the dtype."""
    dimensions = (1, 2, 3, 4, 5, 6) if draw.dtype == FLOAT16 else (1, 2, 3, 4, 5, 6, 8, 9, 16, 17)
    dimension = draw.choice(*dimensions[: 2 if draw.scale == Scale.HUGE else None], label="dimension")
    batch = draw.shape(0, 6, label="batch")
    while dimension > 1 and not draw.is_within_size_limit(*batch, dimension, dimension):
        dimension -= 1
    return Call([draw.tensor([*batch, dimension, dimension], values=_DET_RANGES, label="input")])


@operator(draw_det)
def Det(x: Approx) -> Approx:
    """Elimination is backward stable, so the error follows from perturbing the singular values."""
    is_finite = np.isfinite(x.value + x.error).all((-2, -1))
    matrices, dimension = np.where(is_finite[..., None, None], x.value, 0), x.shape[-1]
    singular = np.linalg.svd(matrices, compute_uv=False) if dimension > 1 else np.abs(matrices).sum(-1)
    perturbation = (
        np.sqrt((x.error**2).sum((-2, -1)))[..., None] + (dimension - 1) * x.epsilon * singular[..., :1]
    )
    error = np.prod(singular + perturbation, -1) - np.prod(singular, -1)
    return (
        Approx(np.linalg.det(matrices), error, x.dtype)
        .add_rounding_error(dimension)
        .mask_undefined(~is_finite)
    )
