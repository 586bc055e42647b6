"""Parses an ONNX file without its weights, which stay on disk until a node reads them."""

import math
import mmap
import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from conformance.core.errors import UserError
from conformance.models.tensors import FileRange, Origin, Tensor, get_packed_bit_count, store_tensor

_GRAPH_FIELD, _INITIALIZER_FIELD, _RAW_DATA_FIELD = 7, 5, 9  # field numbers in onnx.proto
_VARINT_WIRE_TYPE, _BYTES_WIRE_TYPE = 0, 2
_SIZES_BY_WIRE_TYPE = {1: 8, 5: 4}
_LFS_POINTER_PREFIX = b"version https://git-lfs"

type ByteRange = tuple[int, int]


class _TruncatedError(ValueError):
    pass


class ModelFile:
    def __init__(self, path: Path, temporary_directory: Path) -> None:
        self.path, self._temporary_directory = path.absolute(), temporary_directory
        self.raw_data: dict[str, FileRange] = {}  # of the main graph's initializers; `proto` omits it
        prefix = b""
        try:
            with path.open("rb") as file:
                prefix = file.read(len(_LFS_POINTER_PREFIX))
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    self.proto = self._parse_model(data)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, DecodeError) as error:
            raise UserError(f"{path} {_describe_parse_error(prefix, error)}") from None

    def _parse_model(self, data: mmap.mmap) -> onnx.ModelProto:
        other_fields, graphs = _extract_field(data, (0, len(data)), _GRAPH_FIELD)
        model = onnx.ModelProto.FromString(other_fields)
        for graph in graphs:
            other_fields, initializers = _extract_field(data, graph, _INITIALIZER_FIELD)
            model.graph.MergeFromString(other_fields)
            for initializer in initializers:
                other_fields, raw_data = _extract_field(data, initializer, _RAW_DATA_FIELD)
                (tensor := model.graph.initializer.add()).MergeFromString(other_fields)
                for start, end in raw_data:
                    self.raw_data[tensor.name] = FileRange(self.path, start, end - start)
        if not (graphs and model.ir_version):
            raise ValueError
        if not model.opset_import and model.ir_version >= 3:  # it is serialized after the graph
            raise _TruncatedError
        return model

    def open_weight(self, proto: TensorProto, file_range: FileRange | None = None) -> Tensor:
        try:
            shape, dtype = tuple(proto.dims), helper.tensor_dtype_to_np_dtype(proto.data_type)
            length = -(-math.prod(shape) * (get_packed_bit_count(dtype) or 8 * dtype.itemsize) // 8)
            if proto.data_location == TensorProto.EXTERNAL:
                file_range = self._resolve_external_data(proto, length)
            if file_range is None:
                return store_tensor(numpy_helper.to_array(proto), Origin.WEIGHT, self._temporary_directory)
            if file_range.length != length or min(shape, default=0) < 0:
                raise ValueError(f"it has {file_range.length:,} bytes for the shape {list(shape)}")
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{self.path}: the weight {proto.name!r} is malformed: {error}") from None
        tensor = Tensor(shape, dtype, Origin.WEIGHT, file_range)
        return Tensor(shape, dtype, Origin.WEIGHT, tensor.read().copy()) if tensor.is_small else tensor

    def _resolve_external_data(self, proto: TensorProto, length: int) -> FileRange:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location, offset = entries["location"], int(entries.get("offset", 0))
        file = Path(os.path.realpath(self.path.parent / location))
        # In a download cache, the model and its data are symbolic links into one other directory.
        is_inside = (
            file.is_relative_to(self.path.parent.resolve()) or file.parent == self.path.resolve().parent
        )
        if not is_inside or Path(location).is_absolute() or ".." in Path(location).parts:
            raise UserError(f"{self.path}: its external data {location!r} is outside the model's directory")
        if not (file.is_file() and os.access(file, os.R_OK)):
            raise UserError(
                f"{self.path}: cannot read its external data {location!r}; put it beside the model"
            )
        if not 0 <= offset <= file.stat().st_size - length:
            raise UserError(f"{file} is truncated: it ends before the weight {proto.name!r} does")
        return FileRange(file, offset, int(entries.get("length", 0)) or length)


def _describe_parse_error(prefix: bytes, error: Exception) -> str:
    if prefix == _LFS_POINTER_PREFIX:
        return "is a Git LFS pointer, not the model; run `git lfs pull`"
    if prefix[4:8] == b"ORTM":
        return "is in ONNX Runtime's own format; pass the .onnx file that it was converted from"
    if isinstance(error, _TruncatedError) and prefix.startswith(b"\x08"):
        return "is truncated: it ends in the middle of the model"
    return "is not an ONNX model" if prefix else "is empty"


def _extract_field(data: mmap.mmap, message: ByteRange, field_number: int) -> tuple[bytes, list[ByteRange]]:
    """The protobuf `message` without the field `field_number`, and the byte range of each value of that field."""
    (offset, end), other_fields, values = message, [], []
    while offset < end:
        tag, value_offset = _read_varint(data, offset)
        if tag & 7 == _BYTES_WIRE_TYPE:
            length, value_offset = _read_varint(data, value_offset)
        elif tag & 7 == _VARINT_WIRE_TYPE:
            length = _read_varint(data, value_offset)[1] - value_offset
        elif (length := _SIZES_BY_WIRE_TYPE.get(tag & 7, 0)) == 0:
            raise ValueError
        if value_offset + length > end:
            raise _TruncatedError
        if tag == field_number << 3 | _BYTES_WIRE_TYPE:
            values.append((value_offset, value_offset + length))
        elif tag >> 3:
            other_fields.append(data[offset : value_offset + length])
        else:
            raise ValueError
        offset = value_offset + length
    return b"".join(other_fields), values


def _read_varint(data: mmap.mmap, offset: int) -> tuple[int, int]:
    """The value, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise _TruncatedError
