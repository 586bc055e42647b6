"""Reads a model file one weight at a time, so that no second copy of all weights is ever in memory."""

import copy
import math
import mmap
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import helper, numpy_helper

from onnx_wgsl.dtypes import Array
from onnx_wgsl.external import resolve_external_data

MIN_LARGE_WEIGHT_BYTES = 1 << 16
_VARINT, _LENGTH_DELIMITED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


class ModelFile:
    """`proto` omits the data of the main graph's large initializers, which `read_tensor` takes from the file."""

    def __init__(self, path: Path) -> None:
        self.path, self.proto = path, onnx.ModelProto()
        self._offsets: dict[str, int] = {}  # by initializer name
        with path.open("rb") as file:
            if path.stat().st_size < MIN_LARGE_WEIGHT_BYTES:
                self.proto.MergeFromString(file.read())
                return
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                for graph in _merge_other_fields(
                    self.proto, data, range(len(data)), onnx.ModelProto.GRAPH_FIELD_NUMBER
                ):
                    for initializer in _merge_other_fields(
                        self.proto.graph, data, graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER
                    ):
                        self._add_initializer(data, initializer)

    def _add_initializer(self, data: mmap.mmap, extent: range) -> None:
        tensor = self.proto.graph.initializer.add()
        if len(extent) < MIN_LARGE_WEIGHT_BYTES:
            tensor.MergeFromString(data[extent.start : extent.stop])
            return
        for raw_data in _merge_other_fields(tensor, data, extent, onnx.TensorProto.RAW_DATA_FIELD_NUMBER)[
            -1:
        ]:
            item_bytes = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            if len(raw_data) == math.prod(tensor.dims) * item_bytes:
                self._offsets[tensor.name] = raw_data.start
            else:  # several elements to a byte, or malformed
                tensor.raw_data = data[raw_data.start : raw_data.stop]

    def read_tensor(self, tensor: onnx.TensorProto, *, is_main_initializer: bool) -> Array:
        if tensor.data_location == tensor.EXTERNAL:
            # onnx keeps the data in the proto that it is given.
            return numpy_helper.to_array(*resolve_external_data(copy.copy(tensor), self.path))
        if not is_main_initializer or tensor.name not in self._offsets:
            return numpy_helper.to_array(tensor)
        dtype, offset = helper.tensor_dtype_to_np_dtype(tensor.data_type), self._offsets[tensor.name]
        return np.fromfile(self.path, dtype, math.prod(tensor.dims), offset=offset).reshape(
            tuple(tensor.dims)
        )


def _merge_other_fields(message: Message, data: mmap.mmap, extent: range, field_number: int) -> list[range]:
    """Merges `data[extent]` into `message`, except for one field. Returns the extent of each value of that field."""
    values, other_fields, offset = [], [], extent.start
    while offset < extent.stop:
        tag, start = _read_varint(data, offset)
        number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_DELIMITED:
            length, start = _read_varint(data, start)
        elif wire_type == _VARINT:
            length = _read_varint(data, start)[1] - start
        else:
            length = _FIXED_SIZES.get(wire_type, extent.stop)
        if not number or start + length > extent.stop:
            raise DecodeError(f"the field at byte {offset:,} of the model is truncated or malformed")
        if (number, wire_type) == (field_number, _LENGTH_DELIMITED):
            values.append(range(start, start + length))
        else:
            other_fields.append(data[offset : start + length])
        offset = start + length
    message.MergeFromString(b"".join(other_fields))
    return values


def _read_varint(data: mmap.mmap, offset: int) -> tuple[int, int]:
    """Returns the value, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise DecodeError(f"the number at byte {offset:,} of the model is truncated or malformed")
