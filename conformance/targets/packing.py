"""ONNX Runtime's tensor memory layout: two 4-bit elements share a byte, the first in the low nibble."""

from collections.abc import Sequence
from math import prod

import numpy as np

from conformance.core.dtypes import INT4, UINT4, Array, DType

PACKED_DTYPES = (INT4, UINT4)


def to_bytes(tensor: Array) -> bytes:
    if tensor.dtype not in PACKED_DTYPES:
        return tensor.tobytes()
    nibbles = np.pad(tensor.ravel().view(np.uint8) & 0xF, (0, tensor.size % 2))
    return (nibbles[::2] | nibbles[1::2] << 4).tobytes()


def from_bytes(data: bytes | memoryview, dtype: DType, shape: Sequence[int]) -> Array:
    if dtype not in PACKED_DTYPES:
        return np.frombuffer(data, dtype).reshape(shape).copy()
    pairs = np.frombuffer(data, np.uint8)
    return np.stack([pairs & 0xF, pairs >> 4], axis=-1).ravel()[: prod(shape)].view(dtype).reshape(shape)
