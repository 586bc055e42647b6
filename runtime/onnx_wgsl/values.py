"""Converts a graph's inputs and outputs between the caller's types and the operators' types."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnx_wgsl.device import active_device
from onnx_wgsl.dtypes import FLOAT16, count_bytes
from onnx_wgsl.layout import Shape
from onnx_wgsl.storage import Storage
from onnx_wgsl.symbolic import get_value
from onnx_wgsl.tensor import DeviceArray, Tensor, copy_view, download_tensors

_MIN_PACKED_OUTPUT_SIZE = 1 << 14  # from here on, a dispatch converts to float16 faster than NumPy does


@dataclass(frozen=True)
class TensorSequence:
    """An ONNX sequence. An optional needs no class: it is its value, or None."""

    tensors: tuple[Tensor, ...]


def import_tensor(value: Any, shape: Shape) -> Tensor:
    """`value` is an array or a `DeviceArray`. `shape` is its shape, and may be symbolic."""
    if isinstance(value, DeviceArray):
        storage = value.storage.create_alias(count_bytes(shape, value.dtype, value.storage.packed))
    else:
        storage = Storage.from_host(value, math.prod(shape))
    return Tensor(storage, value.dtype, shape)


def import_value(value: Any) -> Tensor | TensorSequence | None:
    if isinstance(value, list):
        return TensorSequence(tuple(import_tensor(x, x.shape) for x in value))
    return None if value is None else import_tensor(value, value.shape)


def prepare_output(x: Tensor, stays_on_device: bool) -> Tensor:
    """Makes `x` dense. An output that stays on the device must also fill a buffer that no input shares."""
    if stays_on_device and (
        x.storage.is_borrowed or x.storage.nbytes != count_bytes(x.shape, x.dtype, x.storage.packed)
    ):
        return x.copy()
    if x.dtype == FLOAT16 and x.storage.packed is None and get_value(x.size) >= _MIN_PACKED_OUTPUT_SIZE:
        packed = Tensor.empty_packed(x.shape, FLOAT16)
        copy_view(x, packed)
        return packed
    return x.to_dense()


def export_values(values: Sequence[Any], stays_on_device: Sequence[bool]) -> list[Any]:
    """Returns arrays or device arrays, lists of them for sequences, and None for empty optionals."""
    groups = [
        [
            prepare_output(x, stays)
            for x in (value.tensors if isinstance(value, TensorSequence) else filter(None, [value]))
        ]
        for value, stays in zip(values, stays_on_device)
    ]
    arrays = iter(
        download_tensors([x for group, stays in zip(groups, stays_on_device) if not stays for x in group])
    )
    results: list[Any] = []
    for value, group, stays in zip(values, groups, stays_on_device):
        items = [_export_to_device(x) if stays else next(arrays) for x in group]
        results.append(items if isinstance(value, TensorSequence) else items[0] if items else None)
    return results


def _export_to_device(x: Tensor) -> DeviceArray:
    storage = x.storage.create_alias(get_value(x.storage.nbytes))
    return DeviceArray(active_device.get(), storage, x.dtype, tuple(map(get_value, x.shape)))
