"""Tensors on the GPU. As in NumPy, a tensor is a strided view; making a view moves no data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from onnx_wgsl.device import Device
from onnx_wgsl.dtypes import (
    BOOL,
    FLOAT32,
    INT32,
    Array,
    DType,
    count_bytes,
    decode_words,
    get_bits_type,
    get_storage_type,
    is_float,
)
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.launch import MAP_ENTRIES, launch_kernel
from onnx_wgsl.layout import (
    Shape,
    broadcast_shapes,
    compute_strides,
    encode_walk,
    normalize_axes,
    normalize_axis,
    resolve_slice,
)
from onnx_wgsl.recording import Map, active_recording, inspect_host
from onnx_wgsl.storage import Storage, read_storages
from onnx_wgsl.symbolic import get_value, is_symbol

type Operand = Tensor | float
type Index = int | slice | EllipsisType | None


class Tensor:
    __slots__ = ("_dense", "dtype", "offset", "shape", "size", "storage", "strides")

    def __init__(
        self, storage: Storage, dtype: DType, shape: Shape, strides: Shape | None = None, offset: int = 0
    ) -> None:
        self.storage, self.dtype, self.shape, self.offset = storage, dtype, shape, offset
        self.strides = compute_strides(shape) if strides is None else strides
        self.size = math.prod(shape)
        self._dense: Tensor | None = None

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: DType) -> Tensor:
        if min(shape, default=0) < 0:
            raise InvalidInput(f"the output would have the shape {list(shape)}")
        return cls(Storage.for_elements(math.prod(shape), dtype), dtype, tuple(shape))

    @classmethod
    def empty_packed(cls, shape: Sequence[int], dtype: DType) -> Tensor:
        """Whatever its size, its elements are not widened."""
        return cls(Storage(count_bytes(shape, dtype, dtype), None, dtype), dtype, tuple(shape))

    @classmethod
    def from_host(cls, values: Any, dtype: DType | None = None) -> Tensor:
        """Wraps an array, a number or a sequence of numbers. It is uploaded when a kernel first needs it."""
        items = values if isinstance(values, list | tuple) else [values]
        if any(map(is_symbol, items)):
            result = cls.from_host(np.array([get_value(item) for item in items]).astype(dtype))
            result.storage.symbols = items
            for symbol in filter(is_symbol, items):
                symbol.trace.expose(symbol)
            return result.reshape() if is_symbol(values) else result
        array = np.asarray(values, dtype)
        return cls(Storage.from_host(array, array.size), array.dtype, array.shape)

    @classmethod
    def arange(cls, count: int, dtype: DType = INT32) -> Tensor:
        """Returns 0, 1, ..., `count` - 1, computed on the GPU."""
        result = cls.empty([count], dtype)
        launch_kernel("progression.indices", {"T": dtype}, threads=count, result=result)
        return result

    @classmethod
    def full(cls, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        """Returns a read-only broadcast of `value`."""
        return cls.from_host(value, dtype).expand(shape)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_contiguous(self) -> bool:
        step = 1
        for dimension, stride in zip(reversed(self.shape), reversed(self.strides)):
            if dimension != 1 and stride != step:
                return self.size == 0
            step *= dimension
        return True

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Tensor:
        return Tensor(self.storage, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def reinterpret(self, dtype: DType) -> Tensor:
        """Returns the same stored words as another element type."""
        return Tensor(self.storage, dtype, self.shape, self.strides, self.offset)

    def widen(self) -> Tensor:
        """Views any float as float32 without a copy, for intermediate results that must not round or overflow."""
        return self.reinterpret(FLOAT32) if is_float(self.dtype) else self

    def reshape(self, *shape: int) -> Tensor:
        if -1 in shape:
            known = -math.prod(shape)
            shape = tuple(
                self.size // known if dimension == -1 and known > 0 else dimension for dimension in shape
            )
        if math.prod(shape) != self.size or min(shape, default=0) < 0:
            raise InvalidInput(f"cannot reshape {list(self.shape)} to {list(shape)}")
        strides = self._find_strides(shape)
        return self.to_dense().reshape(*shape) if strides is None else self.view(shape, strides)

    def _find_strides(self, shape: Shape) -> Sequence[int] | None:
        """Returns strides that give `shape` without a copy, or None."""
        if self.is_contiguous:
            return compute_strides(shape)
        old = [(dimension, stride) for dimension, stride in zip(self.shape, self.strides) if dimension != 1]
        # `remaining` is the unassigned size of the current run of old axes, and `step` its stride.
        strides, remaining, step = [], 1, 0
        for dimension in reversed(shape):
            while remaining % dimension:
                outer_dimension, outer_stride = old.pop()
                if remaining == 1:
                    step = outer_stride
                elif outer_stride != step * remaining:
                    return None
                remaining *= outer_dimension
            strides.append(step)
            remaining, step = remaining // dimension, step * dimension
        return strides[::-1]

    def permute(self, *order: int) -> Tensor:
        axes = normalize_axes(order, self.ndim)
        if sorted(axes) != list(range(self.ndim)):
            raise InvalidInput(f"{list(order)} is not a permutation of {self.ndim} axes")
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = list(range(self.ndim))
        order.insert(normalize_axis(destination, self.ndim), order.pop(normalize_axis(source, self.ndim)))
        return self.permute(*order)

    def expand(self, shape: Sequence[int]) -> Tensor:
        if self.shape == shape:
            return self
        added = len(shape) - self.ndim
        if added < 0 or any(dimension not in (1, new) for dimension, new in zip(self.shape, shape[added:])):
            raise InvalidInput(f"cannot broadcast {list(self.shape)} to {list(shape)}")
        kept = (stride if dimension != 1 else 0 for dimension, stride in zip(self.shape, self.strides))
        return self.view(shape, (*[0] * added, *kept))

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Tensor:
        """NumPy's basic indexing."""
        items = list(key) if isinstance(key, tuple) else [key]
        index = items.index(...) if ... in items else len(items)
        items[index : index + 1] = [slice(None)] * (
            self.ndim - sum(item not in (None, ...) for item in items)
        )
        axes = iter(zip(self.shape, self.strides))
        shape, strides, shift = [], [], 0
        for item in items:
            dimension, stride = (1, 0) if item is None else next(axes)
            if item is None or isinstance(item, slice):
                start, count, step = (0, 1, 1) if item is None else resolve_slice(item, dimension)
                shape.append(count)
                strides.append(stride * step if count > 1 else 0)
                shift += start * stride if count else 0
            elif item is not ...:
                if not -dimension <= item < dimension:
                    raise IndexError(f"index {item} is out of range for a dimension of {dimension}")
                shift += (item + dimension if item < 0 else item) * stride
        return self.view(shape, strides, shift)

    def slice_axis(self, axis: int, item: int | slice) -> Tensor:
        return self[(*[slice(None)] * normalize_axis(axis, self.ndim), item)]

    def __setitem__(self, key: Index | tuple[Index, ...], source: Operand) -> None:
        """Only for a tensor that the caller allocated, and from a different storage."""
        copy_view(self._to_tensor(source), self[key])

    def copy(self) -> Tensor:
        result, bits_type = Tensor.empty(self.shape, self.dtype), get_bits_type(self.dtype)
        if result.size:
            copy_view(self, result)
            _record_map({"FUNCTION": "convert", "R": bits_type, "T": bits_type}, [self])
        return result

    def to_dense(self) -> Tensor:
        """Returns the elements in row-major order from the start of a buffer. Copies only if necessary."""
        if self.offset == 0 and self.is_contiguous:
            return self
        if self._dense is None:
            self._dense = self.copy()
        return self._dense

    def cast(self, dtype: DType) -> Tensor:
        if dtype == self.dtype or (dtype == FLOAT32 and is_float(self.dtype)):
            return self.reinterpret(dtype)
        return apply("nonzero" if dtype == BOOL else "convert", self, dtype=dtype)

    def to_numpy(self) -> Array:
        """Returns the values of a parameter, such as a scale. Waits for the GPU unless they came from the host."""
        return np.array(_read_values(self, predict=False), self.dtype).reshape(tuple(map(int, self.shape)))

    def _to_tensor(self, other: Operand) -> Tensor:
        return other if isinstance(other, Tensor) else Tensor.from_host(other, self.dtype)

    def __add__(self, other: Operand) -> Tensor:
        return apply("add", self, self._to_tensor(other))

    def __sub__(self, other: Operand) -> Tensor:
        return apply("sub", self, self._to_tensor(other))

    def __rsub__(self, other: float) -> Tensor:
        return self._to_tensor(other) - self

    def __mul__(self, other: Operand) -> Tensor:
        return apply("mul", self, self._to_tensor(other))

    def __truediv__(self, other: Operand) -> Tensor:
        return apply("div", self, self._to_tensor(other))

    def __rtruediv__(self, other: float) -> Tensor:
        return self._to_tensor(other) / self

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    __radd__ = __add__
    __rmul__ = __mul__


class DeviceArray:
    """An output that stayed on the GPU. It is immutable, and any session of the same `Device` takes it as an input."""

    __slots__ = ("device", "dtype", "shape", "storage")

    def __init__(self, device: Device, storage: Storage, dtype: DType, shape: Shape) -> None:
        self.device, self.storage, self.dtype, self.shape = device, storage, dtype, shape

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)})"

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.to_numpy(), dtype)

    def to_numpy(self) -> Array:
        with self.device.activate():
            return download_tensors([Tensor(self.storage, self.dtype, self.shape)])[0]


def apply(
    function: str,
    *operands: Tensor,
    dtype: DType | None = None,
    stored_dtype: DType | None = None,
    alpha: float = 0.0,
    beta: float = 0.0,
) -> Tensor:
    """Maps a library function, such as "add" for `f32_add`, over one to three broadcast operands.

    The first operand's type selects the function and, unless `dtype` is given, is that of the result.
    With `stored_dtype`, the result's bits are elements of that type, and are stored and returned as such.
    """
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    dtype = operands[0].dtype if dtype is None else dtype
    stored = Tensor.empty(shape, dtype if stored_dtype is None else stored_dtype)
    if not stored.size:
        return stored
    result = stored if stored_dtype is None else stored.reinterpret(dtype)
    views = [operand.expand(shape) for operand in operands]
    names = {"FUNCTION": function} | {
        name: get_storage_type(x.dtype).wgsl for name, x in zip("RTUV", (result, *views))
    }
    buffers: dict[str, Any] = {name: operand.storage for name, operand in zip("abc", operands)}
    launch_kernel(
        f"map.{MAP_ENTRIES[len(views) - 1]}",
        names,
        threads=result.size,
        walks=[encode_walk(*views)],
        alpha=alpha,
        beta=beta,
        result=result,
        **buffers,
    )
    _record_map(names, views, alpha, beta, get_storage_type(dtype).narrow)
    return stored


def _record_map(
    placeholders: dict[str, str], views: list[Tensor], alpha: float = 0, beta: float = 0, narrow: int = 0
) -> None:
    if (recording := active_recording.get()) is not None:
        walks = [encode_walk(view) for view in views]
        recording.annotate_map(Map(placeholders, views[0].size, (alpha, beta, narrow), walks))


def copy_view(source: Tensor, destination: Tensor) -> None:
    """Broadcasts one view into another of the same element type."""
    source = source.expand(destination.shape)
    if destination.size:
        launch_kernel(
            "copy",
            {"T": get_bits_type(source.dtype)},
            threads=destination.size,
            walks=[encode_walk(source, destination)],
            source=source.storage,
            destination=destination.storage,
        )


def download_tensors(tensors: Sequence[Tensor]) -> list[Array]:
    """Reads tensors from the GPU in one round trip. A recording does not see it."""
    parts = [(x.dtype, tuple(map(get_value, x.shape)), x.to_dense().storage) for x in tensors]
    words = read_storages(
        [(storage, count_bytes(shape, dtype, storage.packed)) for dtype, shape, storage in parts]
    )
    return [
        decode_words(each, dtype, shape, storage.packed)
        for each, (dtype, shape, storage) in zip(words, parts)
    ]


def _read_values(x: Tensor, *, predict: bool) -> list[Any]:
    """Returns the flat values. With `predict`, they may be symbols."""
    storage, recording, size = x.storage, active_recording.get(), int(x.size)
    predict = predict and recording is not None and recording.trace.is_symbolic
    # An input may hold a dimension of another input. Reading it through the GPU lets the recording predict that.
    is_predicted_input = predict and recording is not None and recording.get_slot(storage).feed is not None
    if (
        storage.host is not None
        and storage.host.dtype == x.dtype
        and x.is_contiguous
        and not is_predicted_input
    ):
        if predict and storage.symbols is not None:
            return list(storage.symbols[x.offset : x.offset + size])
        return inspect_host(storage, _slice_host, x.offset, size).copy()
    x = x.to_dense()
    values = download_tensors([x])[0].reshape(-1).tolist()
    return values if recording is None else recording.add_read(x.storage, x.dtype, values, predict=predict)


def _slice_host(flat: Array, offset: int, size: int) -> list[Any]:
    return flat[offset : offset + size].tolist()


def read_ints(values: Tensor | Sequence[int]) -> list[int]:
    """Returns a parameter that is an attribute in some opsets and an input in others."""
    return (
        _read_values(values, predict=values.dtype.kind == "i") if isinstance(values, Tensor) else list(values)
    )


def read_scalar(value: Tensor | float) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.size != 1:
        raise InvalidInput(f"a scalar parameter has the shape {list(value.shape)}")
    return read_ints(value)[0]
