"""How elements are stored on the GPU.

Kernels see each element as one 32-bit word, or two for the 64-bit integers. Narrower types are widened, so five
WGSL types serve every ONNX type. A kernel narrows each value that it stores. Large tensors are packed in memory, and
are converted as a kernel loads and stores them; see accessors.py.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import helper

from onnx_wgsl.errors import Unsupported

type Array = NDArray[Any]
type DType = np.dtype[Any]

FLOAT16, FLOAT32, BOOL = np.dtype("float16"), np.dtype("float32"), np.dtype(bool)
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INT2, UINT2, INT4, UINT4 = (np.dtype(name) for name in ("int2", "uint2", "int4", "uint4"))
FLOAT8_E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
# Floats of at most 8 bits. ONNX only converts and moves them.
MINIFLOATS = frozenset(
    np.dtype(f"float{name}")
    for name in (
        *("8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz", "8_e8m0fnu"),
        *("6_e2m3fn", "6_e3m2fn", "4_e2m1fn"),
    )
)


class StorageType(NamedTuple):
    wgsl: str
    dtype: DType
    narrow: int  # `Params.narrow`: the unused high bits of an integer, or a format code of `f32_narrow`
    packed: DType | None = None  # the element type in memory when the tensor is packed


_STORAGE_TYPES: dict[DType, StorageType] = {
    FLOAT32: StorageType("f32", FLOAT32, 0),
    FLOAT16: StorageType("f32", FLOAT32, 16, FLOAT16),
    BFLOAT16: StorageType("f32", FLOAT32, 8, BFLOAT16),
    **dict.fromkeys(MINIFLOATS, StorageType("f32", FLOAT32, 0, BFLOAT16)),
    INT64: StorageType("int64", INT64, 0),
    INT32: StorageType("i32", INT32, 0),
    INT16: StorageType("i32", INT32, 16, INT16),
    INT8: StorageType("i32", INT32, 24, INT8),
    INT4: StorageType("i32", INT32, 28, INT8),
    INT2: StorageType("i32", INT32, 30, INT8),
    UINT64: StorageType("uint64", UINT64, 0),
    UINT32: StorageType("u32", UINT32, 0),
    UINT16: StorageType("u32", UINT32, 16, UINT16),
    UINT8: StorageType("u32", UINT32, 24, UINT8),
    UINT4: StorageType("u32", UINT32, 28, UINT8),
    UINT2: StorageType("u32", UINT32, 30, UINT8),
    BOOL: StorageType("u32", UINT32, 31, UINT8),
}


def get_storage_type(dtype: DType) -> StorageType:
    try:
        return _STORAGE_TYPES[dtype]
    except KeyError:
        name = "string" if dtype.kind in "OU" else dtype.name
        raise Unsupported(f"element type {name} is not implemented") from None


def is_float(dtype: DType) -> bool:
    return get_storage_type(dtype).wgsl == "f32"


def count_bytes(shape: Sequence[int], dtype: DType, packed: DType | None = None) -> int:
    """Returns the size on the GPU, which is a whole number of words."""
    if packed is not None:
        return -(-math.prod(shape) * packed.itemsize // 4) * 4
    return math.prod(shape) * get_storage_type(dtype).dtype.itemsize


def encode_words(array: Array, packed: DType | None = None) -> Array:
    element_type = get_storage_type(array.dtype).dtype if packed is None else packed
    flat = np.ascontiguousarray(array, element_type).reshape(-1)
    if padding := -flat.nbytes % 4:
        flat = np.append(flat.view(np.uint8), np.zeros(padding, np.uint8))
    return flat.view(np.uint32)


def decode_words(words: Array, dtype: DType, shape: Sequence[int], packed: DType | None = None) -> Array:
    if packed is not None:
        elements = words.view(packed)[: math.prod(shape)]
        return (
            elements.reshape(shape) if packed == dtype else decode_words(encode_words(elements), dtype, shape)
        )
    with np.errstate(all="ignore"):  # the poison pattern overflows float16
        return words.view(get_storage_type(dtype).dtype).astype(dtype, copy=False).reshape(shape)


def get_bits_type(dtype: DType) -> str:
    """Returns the WGSL type for kernels that only move elements, so that two pipelines serve all types."""
    return "u32" if get_storage_type(dtype).dtype.itemsize == 4 else "uint64"


def get_dtype(element_type: int) -> DType:
    """Converts a `TensorProto.DataType`. Raises `Unsupported` for a type that the executor lacks."""
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    get_storage_type(dtype)
    return dtype
