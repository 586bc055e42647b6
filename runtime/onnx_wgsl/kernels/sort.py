"""Sorting and argmin/argmax kernels."""

from onnx_wgsl.dtypes import INT32, INT64, DType, get_bits_type, get_storage_type
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.reduce import CHUNK_SIZE, Rows
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.tensor import Tensor

_MERGE_FAN_IN = 4


def get_sort_order(dtype: DType, descending: bool = False) -> tuple[int, int]:
    """Returns `p.order` of order.wgsl."""
    return "uif".index(get_storage_type(dtype).dtype.kind), 0xFFFFFFFF * descending


def find_extreme_index(x: Tensor, axes: list[int], *, largest: bool, last: bool = False) -> Tensor:
    """Returns the row-major index within `axes` of the first or last extreme element, keeping the axes."""
    rows = Rows(axes, x)
    if rows.count and not rows.width:
        raise InvalidInput("an empty axis has no extreme element")
    candidates, width = None, rows.width
    while True:
        parts = max(-(-width // CHUNK_SIZE), 1)
        result = Tensor.empty((rows.count, parts), INT64)
        launch_kernel(
            "extreme",
            {"T": get_bits_type(x.dtype)},
            **rows.get_params(parts) | {"width": width},
            has_candidates=candidates is not None,
            prefer_last=last,
            order=get_sort_order(x.dtype, largest),
            result=result,
            x=x.storage,
            candidates=candidates,
        )
        if parts == 1:
            return result.reshape(*rows.kept_shape)
        candidates, width = result, parts


def _launch_sort(
    entry: str, x: Tensor, result: Tensor, indices: Tensor | None, run: int, descending: bool
) -> Tensor:
    launch_kernel(
        f"sort.{entry}",
        {"T": get_bits_type(x.dtype)},
        threads=result.size,
        width=x.shape[-1],
        run=run,
        merged_run=run * _MERGE_FAN_IN,
        order=get_sort_order(x.dtype, descending),
        result=result,
        x=x,
        indices=indices,
    )
    return result


def argsort(x: Tensor, *, descending: bool = False) -> Tensor:
    """Returns the int32 indices of a stable sort along the last axis."""
    indices, run = None, 1
    while indices is None or run < x.shape[-1]:
        indices = _launch_sort("merge", x, Tensor.empty(x.shape, INT32), indices, run, descending)
        run *= _MERGE_FAN_IN
    return indices


def find_equal_ranges(x: Tensor, indices: Tensor) -> Tensor:
    """Returns, in a new last axis, the range of the sorted row that equals each element."""
    return _launch_sort("bounds", x, Tensor.empty((*x.shape, 2), INT32), indices, x.shape[-1], False)
