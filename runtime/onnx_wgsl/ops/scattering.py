"""The scatter operators. Indices are first converted to destination rows; see scatter.wgsl."""

import math
from typing import Any

from onnx_wgsl.device import active_device
from onnx_wgsl.dtypes import BOOL, INT64, UINT32, UINT64, get_bits_type, is_float
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.sort import argsort
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import MAX_RANK, encode_walk, normalize_axis
from onnx_wgsl.ops.gathering import check_indices, view_at_index_zero
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply

_REDUCTIONS = ("add", "mul", "max", "min", "none")  # as in scatter.wgsl
_FAN_IN = 16  # as in scatter.wgsl


def _reduce(data: Tensor, destinations: Tensor, order: Tensor, updates: Tensor, reduction: str) -> Tensor:
    result, partials, span = data.copy(), updates.widen().copy(), 1
    while span < max(destinations.size, 2):
        launch_kernel(
            "scatter.fold",
            {"T": data.dtype},
            threads=updates.size,
            width=updates.size // destinations.size,
            reduction=_REDUCTIONS.index(reduction),
            span=span,
            result=result,
            destinations=destinations,
            order=order,
            partials=partials,
        )
        span *= _FAN_IN
    return result


def _scatter_mean(data: Tensor, destinations: Tensor, order: Tensor, updates: Tensor) -> Tensor:
    wide = data.widen().dtype if is_float(data.dtype) or data.dtype == UINT64 else INT64
    totals = _reduce(data.cast(wide), destinations, order, updates.cast(wide), "add")
    ones = [Tensor.full(x.shape, 1, UINT32) for x in (data, updates)]
    return apply("divide_by_count", totals, _reduce(ones[0], destinations, order, ones[1], "add")).cast(
        data.dtype
    )


def _scatter(data: Tensor, destinations: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", *_REDUCTIONS) or (reduction, data.dtype) == ("mean", BOOL):
        raise InvalidInput(f"there is no reduction {reduction!r} of {data.dtype}")
    if updates.dtype != data.dtype:
        raise InvalidInput(f"the updates are {updates.dtype} and the data {data.dtype}")
    if not updates.size:
        return data
    if reduction == "mean":
        return _scatter_mean(data, destinations, argsort(destinations), updates)
    width = updates.size // destinations.size
    last_rows = Tensor.full([data.size // width], 0, UINT32)
    if (
        reduction != "none" or 4 * last_rows.size > active_device.get().segment_bytes
    ):  # atomics need one binding
        is_logical_or = (reduction, data.dtype) == ("add", BOOL)
        return _reduce(
            data, destinations, argsort(destinations), updates, "max" if is_logical_or else reduction
        )
    result, last_rows = data.copy(), last_rows.copy()
    params: dict[str, Any] = {"width": width, "reduction": 0, "span": 0, "destinations": destinations}
    launch_kernel("scatter.claim", threads=destinations.size, claims=last_rows, **params)
    launch_kernel(
        "scatter.replace",
        {"T": get_bits_type(data.dtype)},
        threads=updates.size,
        result=result,
        updates=updates,
        last_rows=last_rows,
        **params,
    )
    return result


@operator()
def ScatterND(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if (
        indices.ndim == 0
        or (length := indices.shape[-1]) > data.ndim
        or updates.shape != indices.shape[:-1] + data.shape[length:]
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (data, indices, updates))
        raise InvalidInput(f"the shapes of data, indices and updates do not fit: {shapes}")
    destinations = Tensor.empty([math.prod(indices.shape[:-1])], UINT32)
    launch_kernel(
        "scatter_nd",
        threads=destinations.size,
        index_words=check_indices(indices, data.shape[:length]),
        tuple_length=length,
        dimensions=[(dimension,) for dimension in data.shape[:MAX_RANK]],
        destinations=destinations,
        indices=indices,
    )
    return _scatter(data, destinations, updates, reduction)


@operator("Scatter")
@operator()
def ScatterElements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    if updates.shape != indices.shape:
        raise InvalidInput(f"updates of shape {list(updates.shape)} have indices of {list(indices.shape)}")
    axis = normalize_axis(axis, data.ndim)
    layout = Tensor.empty(data.shape, data.dtype)  # supplies the result's strides; never allocated
    origins = view_at_index_zero(layout, indices, axis)
    destinations = Tensor.empty([indices.size], UINT32)
    launch_kernel(
        "scatter_elements",
        threads=destinations.size,
        index_words=check_indices(indices[..., None], [data.shape[axis]]),
        dimension=data.shape[axis],
        stride=layout.strides[axis],
        walks=[encode_walk(origins, indices)] if destinations.size else [],
        destinations=destinations,
        indices=indices.storage,
    )
    return _scatter(data, destinations, updates, reduction)


@operator()
def TensorScatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = normalize_axis(axis, cache.ndim)
    if axis == 0 or mode not in ("linear", "circular"):
        raise InvalidInput(f"cannot write along axis {axis} in mode {mode!r}")
    if update.ndim != cache.ndim or update.shape != cache.slice_axis(axis, slice(update.shape[axis])).shape:
        raise InvalidInput(
            f"an update of shape {list(update.shape)} does not fit a cache of {list(cache.shape)}"
        )
    if not update.size:
        return cache
    positions = Tensor.arange(update.shape[axis], INT64).reshape(-1, *[1] * (cache.ndim - axis - 1))
    if write_indices is not None:
        if mode == "linear":
            check_indices(write_indices[..., None], [cache.shape[axis] - update.shape[axis] + 1])
        positions += write_indices.reshape(cache.shape[0], *[1] * (cache.ndim - 1))
    if mode == "circular":
        positions = apply("rem", positions, Tensor.from_host(cache.shape[axis], INT64))
    return ScatterElements(cache, positions.expand(update.shape), update, axis=axis)
