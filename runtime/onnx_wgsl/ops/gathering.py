"""The gather operators."""

from collections.abc import Sequence

from onnx_wgsl.dtypes import INT32, INT64, Array, get_bits_type
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import MAX_RANK, encode_walk, normalize_axis
from onnx_wgsl.recording import inspect_host
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor


def check_indices(tuples: Tensor, dimensions: Sequence[int]) -> int:
    """Validates index tuples, which lie along the last axis, and returns the number of words per index.

    Indices that a kernel computed are not read back. The kernels clamp them.
    """
    if tuples.dtype not in (INT32, INT64):
        raise InvalidInput(f"indices must be int32 or int64, not {tuples.dtype}")
    if len(dimensions) > MAX_RANK:
        raise Unsupported(f"index tuples of {len(dimensions)} are past the {MAX_RANK} that the kernels take")
    if tuples.size and 0 in dimensions:
        raise InvalidInput("an index points into an empty axis")
    if tuples.storage.host is not None and tuples.is_contiguous and tuples.size:
        inspect_host(tuples.storage, _check_range, tuples.offset, tuples.size, *dimensions)
    return tuples.dtype.itemsize // 4


def _check_range(flat: Array, offset: int, size: int, *dimensions: int) -> None:
    rows = flat[offset : offset + size].reshape(-1, len(dimensions))
    for dimension, minimum, maximum in zip(dimensions, rows.min(0).tolist(), rows.max(0).tolist()):
        if minimum < -dimension or maximum >= dimension:
            raise InvalidInput(
                f"index {maximum if maximum >= dimension else minimum} is out of range for a side of {dimension}"
            )


def view_at_index_zero(data: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Returns the elements that GatherElements or ScatterElements would address if every index were 0."""
    if indices.ndim != data.ndim or any(
        dimension > data.shape[other] for other, dimension in enumerate(indices.shape) if other != axis
    ):
        raise InvalidInput(f"indices of shape {list(indices.shape)} do not fit data of {list(data.shape)}")
    return data.view(indices.shape, (*data.strides[:axis], 0, *data.strides[axis + 1 :]))


def _gather(data: Tensor, first_axis: int, tuples: Tensor, origins: Tensor, strides: Sequence[int]) -> Tensor:
    """`origins` views the data at index 0 in the result's shape. `strides` map that shape to the index tuples."""
    axes = range(first_axis, first_axis + tuples.shape[-1])
    result = Tensor.empty(origins.shape, data.dtype)
    launch_kernel(
        "gather",
        {"T": get_bits_type(data.dtype)},
        threads=result.size,
        index_words=check_indices(tuples, [data.shape[axis] for axis in axes]),
        tuple_length=len(axes),
        axes=[(data.shape[axis], data.strides[axis], i * tuples.strides[-1]) for i, axis in enumerate(axes)],
        walks=[encode_walk(origins, tuples.view(origins.shape, strides))] if result.size else [],
        result=result,
        data=data.storage,
        indices=tuples.storage,
    )
    return result


@operator()
def Gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    origins = data.view(
        (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]),
        (*data.strides[:axis], *[0] * indices.ndim, *data.strides[axis + 1 :]),
    )
    strides = (*[0] * axis, *indices.strides, *[0] * (data.ndim - axis - 1))
    return _gather(data, axis, indices[..., None], origins, strides)


@operator()
def GatherElements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    return _gather(data, axis, indices[..., None], view_at_index_zero(data, indices, axis), indices.strides)


@operator()
def GatherND(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if (
        not 0 <= batch_dims < indices.ndim
        or not batch_dims < (rest := batch_dims + indices.shape[-1]) <= data.ndim
        or indices.shape[:batch_dims] != data.shape[:batch_dims]
    ):
        raise InvalidInput(f"indices of shape {list(indices.shape)} do not fit data of {list(data.shape)}")
    origins = data.view(
        (*indices.shape[:-1], *data.shape[rest:]),
        (*data.strides[:batch_dims], *[0] * (indices.ndim - 1 - batch_dims), *data.strides[rest:]),
    )
    return _gather(data, batch_dims, indices, origins, (*indices.strides[:-1], *[0] * (data.ndim - rest)))
