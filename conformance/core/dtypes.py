"""Element types, under the names that case files use."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type DType = np.dtype[Any]

FLOAT16, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("float16", "float32", "float64"))
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
INT4: DType = np.dtype(ml_dtypes.int4)
UINT4: DType = np.dtype(ml_dtypes.uint4)
BOOL = np.dtype(bool)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT8_E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
# Floats that WGSL lacks, and that ONNX Runtime's bindings cannot feed or return.
EMULATED_FLOATS: tuple[DType, ...] = (
    BFLOAT16,
    FLOAT8_E8M0,
    *(np.dtype(f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
    np.dtype(ml_dtypes.float4_e2m1fn),
)
ALL_FLOATS = frozenset({FLOAT16, FLOAT32, FLOAT64, *EMULATED_FLOATS})

FLOATS: tuple[DType, ...] = (FLOAT32, FLOAT16)
INTEGERS: tuple[DType, ...] = (INT32, INT64, UINT32, UINT8, INT8, INT16, UINT16, UINT64)
# The types that generators draw from, simplest first.
GENERATED_DTYPES: tuple[DType, ...] = (*FLOATS, *INTEGERS, BOOL)
DTYPES_BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in (*GENERATED_DTYPES, FLOAT64, INT4, UINT4)}
# `dtype.name` is computed on each access, which shows in a profile.
DTYPE_NAMES: dict[DType, str] = {dtype: name for name, dtype in DTYPES_BY_NAME.items()}


def get_dtype_name(dtype: DType) -> str:
    return DTYPE_NAMES.get(dtype) or dtype.name


def is_float(dtype: DType) -> bool:
    return dtype in ALL_FLOATS


def get_integer_range(dtype: DType) -> tuple[int, int]:
    """Returns the minimum and maximum of an integer or boolean type."""
    if dtype == BOOL:
        return 0, 1
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)
