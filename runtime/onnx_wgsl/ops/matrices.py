"""Matrix products and determinants."""

from typing import Any

import numpy as np

from onnx_wgsl.dtypes import FLOAT32, INT32, UINT32
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.contraction import matmul
from onnx_wgsl.kernels.tiling import MAX_PART_DEPTH
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.ops.gathering import Gather
from onnx_wgsl.registry import MICROSOFT, operator
from onnx_wgsl.tensor import Tensor


@operator()
def MatMul(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@operator()
def Gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise InvalidInput(f"B has the shape {list(b.shape)}, which is not a matrix's")
    return _multiply_scaled(
        _transpose_operand(a, transA), _transpose_operand(b, transB), alpha, c if beta else None, beta
    )


@operator(domain=MICROSOFT)
def FusedMatMul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    return _multiply_scaled(
        _transpose_operand(a, transA, transBatchA), _transpose_operand(b, transB, transBatchB), alpha
    )


def _transpose_operand(x: Tensor, transposed: int, batch_transposed: int = 0) -> Tensor:
    x = x.move_axis(0, -2) if batch_transposed else x
    return x.move_axis(-1, -2) if transposed and x.ndim > 1 else x


def _multiply_scaled(
    a: Tensor, b: Tensor, alpha: float, c: Tensor | None = None, beta: float = 1.0
) -> Tensor:
    if alpha == 1 and (beta == 1 or c is None):
        return matmul(a, b, c)
    product = matmul(a.widen(), b)
    working = product.dtype if alpha % 1 == beta % 1 == 0 else FLOAT32  # integer factors keep integers exact

    def apply_scale(x: Tensor, factor: float) -> Tensor:
        return x.cast(working) * Tensor.from_host(
            np.array(factor if working == FLOAT32 else int(factor)).astype(working)
        )

    total = apply_scale(product, alpha)
    return (total if c is None else total + apply_scale(c, beta).expand(total.shape)).cast(a.dtype)


@operator()
def GroupedMatMul(
    tokens: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    weights = weights.permute(0, 2, 1) if transB else weights
    if (tokens.ndim, weights.ndim, groups.ndim) != (2, 3, 2) or tokens.shape != (
        groups.shape[0],
        weights.shape[1],
    ):
        raise InvalidInput(f"shapes {[list(x.shape) for x in (tokens, weights, groups)]} do not fit together")
    total = bias and Gather(bias.widen(), groups)
    for start in range(0, max(tokens.shape[1], 1), MAX_PART_DEPTH):
        part = weights[:, start : start + MAX_PART_DEPTH]
        result = Tensor.empty((*groups.shape, part.shape[2]), FLOAT32)
        launch_kernel(
            "grouped_matmul",
            threads=result.size,
            depth=part.shape[1],
            columns=part.shape[2],
            choices=groups.shape[1],
            group_count=part.shape[0],
            offset=part.offset,
            strides=part.strides,
            result=result,
            tokens=tokens[:, start : start + MAX_PART_DEPTH],
            weights=part.storage,
            groups=groups.cast(INT32),
        )
        total = result if total is None else total + result
    return (total or result).cast(tokens.dtype)


@operator()
def Det(x: Tensor) -> Tensor:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise InvalidInput(f"{list(x.shape)} is not the shape of square matrices")
    batch, matrices = x.shape[:-2], x
    products, pivot_rows = Tensor.full(batch, 1, FLOAT32), Tensor.empty(batch, UINT32)
    for dimension in range(x.shape[-1], 0, -1):
        step: dict[str, Any] = {
            "dimension": dimension,
            "matrices": matrices,
            "pivot_rows": pivot_rows,
            "products": products,
        }
        products, matrices = (
            Tensor.empty(batch, FLOAT32),
            Tensor.empty((*batch, dimension - 1, dimension - 1), FLOAT32),
        )
        launch_kernel("determinant.choose_pivot", threads=products.size, result=products, **step)
        launch_kernel("determinant.eliminate", threads=matrices.size, result=matrices, **step)
    return products.cast(x.dtype)
