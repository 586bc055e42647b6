"""Tensors whose elements depend on their position: triangles, diagonals and one-hot vectors."""

from onnx_wgsl.dtypes import INT32, INT64, UINT32, UINT64, get_bits_type, get_dtype
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.layout import normalize_axis
from onnx_wgsl.ops.gathering import Gather
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply, read_scalar


@operator()
def Trilu(x: Tensor, k: Tensor | int | None = None, *, upper: int = 1) -> Tensor:
    if x.ndim < 2:
        raise InvalidInput(f"the input has rank {x.ndim}, and must have 2 or more")
    height, width = x.shape[-2:]
    shift = min(max(read_scalar(k or 0), -height), width)
    diagonal = (Tensor.arange(height) + shift)[:, None]  # the diagonal's column in each row
    columns = Tensor.arange(width)
    bits = x.reinterpret(UINT32 if get_bits_type(x.dtype) == "u32" else UINT64)
    low, high = (diagonal, columns) if upper else (columns, diagonal)
    return apply("mask_triangle", bits, low, high, stored_dtype=x.dtype)


@operator()
def EyeLike(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    if x.ndim != 2:
        raise InvalidInput(f"the input has rank {x.ndim}, and must have 2")
    result = Tensor.full(x.shape, 0, get_dtype(dtype) if dtype else x.dtype).copy()
    corner = result[max(-k, 0) :, max(k, 0) :]
    corner.view([min(corner.shape)], [x.shape[1] + 1])[...] = 1
    return result


@operator()
def OneHot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, opset: int) -> Tensor:
    if depth.size != 1 or (count := int(read_scalar(depth))) < 0 or values.size != 2:
        raise InvalidInput("depth must be one number that is not negative, and values must be two")
    classes = Tensor.arange(count, INT64)
    negative_classes = classes - count if opset >= 11 else classes
    axis = normalize_axis(axis, indices.ndim + 1)
    hot = apply("matches_class", indices.cast(INT64)[..., None], classes, negative_classes, dtype=INT32)
    return Gather(values.reshape(2), hot.move_axis(-1, axis))
