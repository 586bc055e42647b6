"""Parses and serializes tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from conformance.casefile.definitions import MAX_ELEMENTS, MAX_RANK, TENSOR_TYPES
from conformance.casefile.errors import ValidationError, format_value
from conformance.core.dtypes import (
    BOOL,
    EMULATED_FLOATS,
    FLOAT32,
    INT4,
    INT8,
    UINT4,
    UINT8,
    Array,
    DType,
    get_integer_range,
    is_float,
)
from conformance.core.tensor_specs import TensorSpec

_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_MAX_SAFE_INTEGER = 2**53
_MAX_EAGER_ELEMENTS = 1 << 14  # larger seeded tensors are created on access


@dataclass(frozen=True)
class SeededTensor:
    tensor_spec: TensorSpec
    shape: tuple[int, ...]
    dtype: DType

    def make_tensor(self) -> Array:
        with np.errstate(over="ignore"):
            return self.tensor_spec.make_tensor(self.shape, self.dtype)


_make_cached_tensor = lru_cache(maxsize=8)(SeededTensor.make_tensor)


class LazyTensors(Mapping[str, Array]):
    """Creates large seeded tensors on access, so that they use no space in memory or in a pickle."""

    def __init__(self, sources: Mapping[str, Array | SeededTensor]) -> None:
        self.sources = sources

    def __getitem__(self, name: str) -> Array:
        source = self.sources[name]
        return _make_cached_tensor(source) if isinstance(source, SeededTensor) else source

    def __contains__(self, name: object) -> bool:
        return name in self.sources

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)


def read_tensor(fields: Mapping[str, Any], directory: Path) -> tuple[Array | SeededTensor, TensorSpec | None]:
    source_keys = [key for key in ("data", "seed", "file") if key in fields]
    if len(source_keys) != 1:
        raise ValidationError('a tensor needs exactly one of "data", "seed" and "file"')
    for key in ("dims", "type"):
        if key not in fields:
            raise ValidationError(f'"{key}" is missing')
    shape, dtype = tuple(fields["dims"]), TENSOR_TYPES[fields["type"]]
    if message := check_shape_limits(shape):
        raise ValidationError(message, ("dims",))
    if "seed" in fields:
        seeded = _read_seeded(fields, shape, dtype)
        return seeded if math.prod(shape) > _MAX_EAGER_ELEMENTS else seeded.make_tensor(), seeded.tensor_spec
    for key in ("distribution", "low", "high", "period"):
        if key in fields:
            raise ValidationError(f'"{key}" is valid with "seed", not with "{source_keys[0]}"', (key,))
    if "file" in fields:
        return _read_npy(directory, fields["file"], shape, dtype), None
    return _read_data(fields["data"], shape, dtype), None


def check_shape_limits(shape: Sequence[int]) -> str | None:
    if len(shape) > MAX_RANK:
        return f"rank {len(shape)} exceeds the limit of {MAX_RANK}"
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        return f"dims {list(shape)} exceed the limit of {MAX_ELEMENTS:,} elements"
    return None


def _read_seeded(fields: Mapping[str, Any], shape: tuple[int, ...], dtype: DType) -> SeededTensor:
    unsigned = not is_float(dtype) and get_integer_range(dtype)[0] == 0
    low, high = fields.get("low", 0 if unsigned else -1), fields.get("high", 1)
    tensor_spec = TensorSpec(
        fields.get("distribution", "uniform"), low, high, fields["seed"], fields.get("period", 0)
    )
    if tensor_spec.period < 0:
        raise ValidationError(f'"period" ({tensor_spec.period}) must not be negative')
    if not -math.inf < low <= high < math.inf:
        raise ValidationError(
            f'"low" ({format_value(low)}) and "high" ({format_value(high)}) must be finite and in order'
        )
    if "magnitudes" in tensor_spec.distribution and low <= 0:
        raise ValidationError(f'the distribution "{tensor_spec.distribution}" needs a "low" above 0')
    try:
        SeededTensor(tensor_spec, (1,), dtype).make_tensor()
    except (ValueError, OverflowError, TypeError):
        raise ValidationError(
            f'"{tensor_spec.distribution}" cannot range from {format_value(low)} to {format_value(high)}'
        ) from None
    return SeededTensor(tensor_spec, shape, dtype)


def _read_npy(directory: Path, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    try:
        path = (directory / name).resolve()
        if not path.is_relative_to(directory.resolve()):
            raise ValidationError(
                f"{format_value(name)} is outside the directory of the case file", ("file",)
            )
        if not path.is_file():
            raise ValidationError(f"there is no file {format_value(name)} beside the case file", ("file",))
        stored = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, RuntimeError) as error:
        raise ValidationError(
            f"{format_value(name)} is not a readable .npy file: {error}", ("file",)
        ) from None
    if stored.shape != shape or stored.dtype.name != get_npy_dtype(dtype).name:
        raise ValidationError(
            f"{format_value(name)} holds {stored.dtype.name} {list(stored.shape)}", ("file",)
        )
    return np.array(stored, dtype, order="C")


def get_npy_dtype(dtype: DType) -> DType:
    """A .npy file has no 4-bit integers, and no floats but those of IEEE 754."""
    return FLOAT32 if dtype in EMULATED_FLOATS else {INT4: INT8, UINT4: UINT8}.get(dtype, dtype)


def _read_data(data: list[Any], shape: tuple[int, ...], dtype: DType) -> Array:
    kinds = set(map(type, data))
    if list in kinds:
        raise ValidationError('"data" must be one flat list, in row-major order', ("data",))
    if len(data) != math.prod(shape):
        count = f"{math.prod(shape):,}"
        raise ValidationError(
            f'dims {list(shape)} need {count} elements, but "data" has {len(data):,}', ("data",)
        )
    try:
        if is_float(dtype):
            return _make_float_array(
                data if kinds <= {int, float} else [read_float(x) for x in data], dtype
            ).reshape(shape)
        return _make_integer_array(
            data if kinds <= {int, bool} else [read_integer(x) for x in data], dtype
        ).reshape(shape)
    except ValidationError as error:
        raise ValidationError(error.message, ("data",)) from None


def _make_float_array(data: list[float], dtype: DType) -> Array:
    try:
        with np.errstate(over="raise", under="ignore"):
            values = np.array(data, np.float64)
            if (
                dtype in EMULATED_FLOATS
                and (
                    np.abs(values[np.isfinite(values)]) > float(ml_dtypes.finfo(dtype).max) * (1 + 2**-20)
                ).any()
            ):
                raise OverflowError
            return values.astype(dtype)
    except (OverflowError, FloatingPointError):
        largest = max((x for x in data if abs(x) < math.inf), key=abs)
        raise ValidationError(
            f'{format_value(largest)} does not fit {dtype.name}; for an infinity write "Infinity"'
        ) from None


def _make_integer_array(data: list[int], dtype: DType) -> Array:
    low, high = get_integer_range(dtype)
    if dtype == UINT8:
        high = 2**32  # ONNX Runtime's files rely on JavaScript's wraparound
    for extreme in (min(data, default=0), max(data, default=0)):
        if not low <= extreme <= high:
            raise ValidationError(f"{format_value(extreme)} does not fit {dtype.name}")
    return np.array(data, np.int64 if low else np.uint64).astype(dtype)


def read_float(value: Any) -> float:
    if isinstance(value, int | float):
        return value
    if isinstance(value, str) and value in _NON_FINITE:
        return _NON_FINITE[value]
    raise ValidationError(f'{format_value(value)} is not a number, "NaN", "Infinity" or "-Infinity"')


def read_integer(value: Any) -> int:
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if isinstance(value, str) and len(value) <= 20 and value.removeprefix("-").isdecimal():
        return int(value)
    raise ValidationError(f"{format_value(value)} is not an integer")


def has_unusual_nan(tensor: Array) -> bool:
    """Whether `tensor` has a NaN with a sign or payload, which the string "NaN" would lose."""
    if not is_float(tensor.dtype):
        return False
    nans = tensor[np.isnan(tensor)]
    return nans.tobytes() != np.full_like(nans, np.nan).tobytes()


def to_json_values(tensor: Array) -> list[Any]:
    """Returns the elements as JSON values, each with the fewest digits that round-trip."""
    flat = tensor.ravel().astype(get_npy_dtype(tensor.dtype), copy=False)
    if tensor.dtype == BOOL:
        return flat.tolist()
    if not is_float(tensor.dtype):
        return [x if abs(x) <= _MAX_SAFE_INTEGER else str(x) for x in flat.tolist()]
    shortest = flat.astype(str).astype(np.float64)
    # Parsing rounds twice, through float64, so a few shortest representations do not round-trip.
    return [_to_json_float(x) for x in np.where(shortest.astype(flat.dtype) == flat, shortest, flat).tolist()]


def _to_json_float(value: float) -> float | str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return int(value) if value.is_integer() and abs(value) < 1e9 and repr(value) != "-0.0" else value
