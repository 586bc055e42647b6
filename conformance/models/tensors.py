"""Tensor handles. A large tensor stays in a file, so passing it to a worker copies nothing."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from conformance.core.dtypes import Array, DType, get_dtype_name
from conformance.core.errors import UserError

MAX_INLINE_ELEMENTS = 64
OBJECT = np.dtype(object)  # the type of strings, sequences and optionals


class Origin(IntEnum):
    """What a tensor depends on. A node's outputs have at least the maximum of its inputs' origins."""

    WEIGHT = 0
    FOLDED = 1  # weights only
    SHAPE = 2  # input shapes too
    DATA = 3  # input values


class FileRange(NamedTuple):
    path: Path
    offset: int
    length: int

    def read(self, shape: tuple[int, ...], dtype: DType) -> Array:
        if self.length and self.length == math.prod(shape) * dtype.itemsize:
            padding = self.offset % mmap.ALLOCATIONGRANULARITY
            with self.path.open("rb", buffering=0) as file:
                data = mmap.mmap(
                    file.fileno(),
                    padding + self.length,
                    access=mmap.ACCESS_READ,
                    offset=self.offset - padding,
                )
            array = np.frombuffer(data, dtype, offset=padding).reshape(shape)
            return array if array.flags.aligned else array.copy()
        packed = np.fromfile(self.path, np.uint8, self.length, offset=self.offset).tobytes()
        data_type = helper.np_dtype_to_tensor_dtype(dtype)
        return numpy_helper.to_array(TensorProto(dims=shape, data_type=data_type, raw_data=packed))


@dataclass(frozen=True, eq=False)
class Tensor:
    """`content` is a `FileRange`, the value itself, or None for zeros."""

    shape: tuple[int, ...]
    dtype: DType
    origin: Origin
    content: Any = None

    def __str__(self) -> str:
        return f"{get_dtype_name(self.dtype)}{list(self.shape)}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_small(self) -> bool:
        return self.size <= MAX_INLINE_ELEMENTS and self.dtype != OBJECT

    def read(self) -> Array:
        if isinstance(self.content, FileRange):
            return self.content.read(self.shape, self.dtype)
        is_zeros = self.content is None and self.dtype != OBJECT
        return np.zeros(self.shape, self.dtype) if is_zeros else self.content

    def drop_content(self) -> Tensor:
        """A handle that keeps no temporary file alive."""
        return self if self.is_small or self.origin == Origin.WEIGHT else replace(self, content=None)


def get_packed_bit_count(dtype: DType) -> int:
    """The bits per element of a type that is narrower than a byte; otherwise 0."""
    if dtype.kind != "V":
        return 0
    return 4 if dtype.name.endswith(("int4", "e2m1fn")) else 2 if dtype.name.endswith("int2") else 0


def store_tensor(value: Any, origin: Origin, directory: Path) -> Tensor:
    """Writes a large array to a new file in `directory`. See `delete_when_unreferenced`."""
    value = np.asarray(value) if isinstance(value, np.generic) else value
    if not isinstance(value, np.ndarray):
        return Tensor((), OBJECT, origin, value)
    if value.size <= MAX_INLINE_ELEMENTS or value.dtype.kind in "OU" or get_packed_bit_count(value.dtype):
        return Tensor(value.shape, value.dtype, origin, value)
    try:
        descriptor, name = tempfile.mkstemp(dir=directory)
        with os.fdopen(descriptor, "wb") as file:
            file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    except OSError as error:
        raise UserError(f"cannot write a tensor to {directory}: {error.strerror}; set TMPDIR") from None
    return Tensor(value.shape, value.dtype, origin, FileRange(Path(name), 0, value.nbytes))


def delete_when_unreferenced(tensor: Tensor) -> Tensor:
    """Ties the file of a tensor from `store_tensor` to the lifetime of this handle. Weights keep their files."""
    if isinstance(tensor.content, FileRange) and tensor.origin != Origin.WEIGHT:
        weakref.finalize(tensor, _delete_file, tensor.content.path).atexit = False
    return tensor


def _delete_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
