"""DequantizePacked. A format is a formula over the bit fields of its blocks."""

import math
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from onnx_wgsl.dtypes import FLOAT32, UINT32, Array, get_dtype
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor

_BYTE = np.arange(256)
_E = np.arange(256)  # an element's index in its block; shorter blocks use a prefix
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FLOAT4 = np.outer((1, -1), (0, 0.5, 1, 1.5, 2, 3, 4, 6)).ravel()
_INT8 = _BYTE.astype(np.int8)
_SIGN = (1, -1)
# The eighth sign makes the number of negative signs even.
_SEVEN_SIGNS = 1 - 2 * (_BYTE[:128, None] >> np.arange(7) & 1)
_EVEN_SIGNS = np.column_stack([_SEVEN_SIGNS, _SEVEN_SIGNS.prod(1)])
# Unsigned floats with four exponent and three mantissa bits. NaN decodes as zero.
_FLOAT8 = np.ldexp(_BYTE % 8 + 8.0 * (_BYTE % 128 >= 8), np.maximum(_BYTE // 8 % 16, 1) - 10) * (_BYTE != 127)


def _locate_bits(byte: Any, width: int, bit: Any = 0) -> Array:
    """Returns each element's positions of `width` consecutive bits."""
    return np.reshape(8 * byte + bit, (-1, 1)) + np.arange(width)


def _locate_planes(start: int, width: int, run: int, index: Array = _E) -> Array:
    """Locates fields that fill the lowest bits of `run` bytes, then the next higher bits, then the next `run` bytes."""
    plane, per_byte = index // run, 8 // width
    return _locate_bits(start + plane // per_byte * run + index % run, width, plane % per_byte * width)


@cache
def _load_codebook(name: str) -> Array:
    codebook = tomllib.loads(Path(__file__).with_name("gguf_codebooks.toml").read_text("utf-8"))[name]
    return np.take(codebook["levels"], [list(map(int, row)) for row in codebook["rows"].split()])


@dataclass(frozen=True)
class _Blocks:
    data: Tensor  # a row of bytes for each block
    elements: int

    def read_field(self, *pieces: Array, table: Any = None, offset: float = 0) -> Tensor:
        """Concatenates `pieces`, least significant first. The value indexes `table`, or is reduced by `offset`."""
        positions = np.hstack([piece[: self.elements] for piece in pieces])
        elements, width = positions.shape
        rows = np.asarray(_BYTE - offset if table is None else table)
        result = Tensor.empty((self.data.shape[0], elements), FLOAT32)
        launch_kernel(
            "block_field",
            threads=result.size,
            elements=elements,
            block_bytes=self.data.shape[1],
            width=width,
            lanes=rows.size // len(rows),
            result=result,
            bytes=self.data,
            positions=Tensor.from_host(positions, UINT32),
            table=Tensor.from_host(rows, FLOAT32),
        )
        return result

    def read_half(self, byte: int) -> Tensor:
        return self.read_field(_locate_bits(byte, 16))


def _decode_q4_k(b: _Blocks, *codes: Array) -> Tensor:
    """A block has eight 6-bit scales and minima. The last four of each are stored in two pieces."""
    part = _E // 32

    def read_six_bits(start: int, bit: int) -> Tensor:
        split = np.hstack([_locate_bits(8 + part, 4, bit), _locate_bits(start - 4 + part, 2, 6)])
        return b.read_field(np.where(part[:, None] < 4, _locate_bits(start + part, 6), split))

    return b.read_half(0) * read_six_bits(4, 0) * b.read_field(*codes) - b.read_half(2) * read_six_bits(8, 4)


def _decode_tq1_0(b: _Blocks) -> Tensor:
    """A byte is a fraction whose leading base-3 digits belong to elements that are `run` apart."""
    section = (_E >= 160).astype(int) + (_E >= 240)
    start, run, index = (
        np.take((0, 32, 48), section),
        np.take((32, 16, 4), section),
        _E - np.take((0, 160, 240), section),
    )
    digits = _BYTE[:, None] * 3 ** (index // run) % 256 * 3 // 256 - 1
    return b.read_half(52) * b.read_field(_locate_bits(start + index % run, 8), table=digits)


def _decode_signed_grid(
    b: _Blocks, name: str, index: Sequence[Array], signs: Array, scale: Array, unit: float
) -> Tensor:
    """Odd multiples of `unit` times a codebook's rows, with one sign bit for each element or seven for eight."""
    magnitude = (
        b.read_half(0)
        * b.read_field(scale, table=(2 * _BYTE + 1) * unit)
        * b.read_field(*index, table=_load_codebook(name))
    )
    return magnitude * b.read_field(signs, table=_SIGN if signs.shape[1] == 1 else _EVEN_SIGNS)


def _decode_shifted_grid(
    b: _Blocks, factor: Tensor, index: Sequence[Array], shift: Array, scale: Array
) -> Tensor:
    value = b.read_field(*index, table=_load_codebook("iq1s")) + b.read_field(shift, table=(0.125, -0.125))
    return factor * b.read_field(scale, table=2 * _BYTE + 1) * value


# The group of 8 elements, its index within 32 elements, and the group of 32.
_OCTET, _LANE, _PART = _E // 8, _E // 8 % 4, _E // 32

# Elements per block, bytes per block, and the decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Tensor]]] = {
    "q1_0": (128, 18, lambda b: b.read_half(0) * b.read_field(_locate_planes(2, 1, 1), table=(-1, 1))),
    "q2_0": (64, 18, lambda b: b.read_half(0) * b.read_field(_locate_planes(2, 2, 1), offset=1)),
    "q4_0": (32, 18, lambda b: b.read_half(0) * b.read_field(_locate_planes(2, 4, 16), offset=8)),
    "q4_1": (32, 20, lambda b: b.read_half(0) * b.read_field(_locate_planes(4, 4, 16)) + b.read_half(2)),
    "q5_0": (
        32,
        22,
        lambda b: b.read_half(0) * b.read_field(_locate_planes(6, 4, 16), _locate_planes(2, 1, 1), offset=16),
    ),
    "q5_1": (
        32,
        24,
        lambda b: (
            b.read_half(0) * b.read_field(_locate_planes(8, 4, 16), _locate_planes(4, 1, 1)) + b.read_half(2)
        ),
    ),
    "q8_0": (32, 34, lambda b: b.read_half(0) * b.read_field(_locate_bits(2 + _E, 8), table=_INT8)),
    "q8_1": (32, 36, lambda b: b.read_half(0) * b.read_field(_locate_bits(4 + _E, 8), table=_INT8)),
    "q2_k": (
        256,
        84,
        lambda b: (
            b.read_half(80)
            * b.read_field(_locate_bits(_E // 16, 4))
            * b.read_field(_locate_planes(16, 2, 32))
            - b.read_half(82) * b.read_field(_locate_bits(_E // 16, 4, 4))
        ),
    ),
    "q3_k": (
        256,
        110,
        lambda b: (
            b.read_half(108)
            * b.read_field(_locate_planes(96, 4, 8, _E // 16), _locate_planes(104, 2, 4, _E // 16), offset=32)
            * b.read_field(_locate_planes(32, 2, 32), _locate_planes(0, 1, 32), offset=4)
        ),
    ),
    "q4_k": (256, 144, lambda b: _decode_q4_k(b, _locate_planes(16, 4, 32))),
    "q5_k": (256, 176, lambda b: _decode_q4_k(b, _locate_planes(48, 4, 32), _locate_planes(16, 1, 32))),
    "q6_k": (
        256,
        210,
        lambda b: (
            b.read_half(208)
            * b.read_field(_locate_bits(192 + _E // 16, 8), table=_INT8)
            * b.read_field(_locate_planes(0, 4, 64), _locate_planes(128, 2, 32), offset=32)
        ),
    ),
    "q8_k": (
        256,
        292,
        lambda b: b.read_field(_locate_bits(0, 32)) * b.read_field(_locate_bits(4 + _E, 8), table=_INT8),
    ),
    "tq1_0": (256, 54, _decode_tq1_0),
    "tq2_0": (256, 66, lambda b: b.read_half(64) * b.read_field(_locate_planes(0, 2, 32), offset=1)),
    "mxfp4": (
        32,
        17,
        lambda b: (
            b.read_field(_locate_bits(0, 8), table=2.0 ** (_BYTE - 128))
            * b.read_field(_locate_planes(1, 4, 16), table=2 * _FLOAT4)
        ),
    ),
    "nvfp4": (
        64,
        36,
        lambda b: (
            b.read_field(_locate_bits(_E // 16, 8), table=_FLOAT8)
            * b.read_field(_locate_planes(4, 4, 8), table=_FLOAT4)
        ),
    ),
    "iq4_nl": (32, 18, lambda b: b.read_half(0) * b.read_field(_locate_planes(2, 4, 16), table=_NONLINEAR)),
    "iq4_xs": (
        256,
        136,
        lambda b: (
            b.read_half(0)
            * b.read_field(_locate_bits(4, 4, 4 * _PART), _locate_bits(2, 2, 2 * _PART), offset=32)
            * b.read_field(_locate_planes(8, 4, 16), table=_NONLINEAR)
        ),
    ),
    "iq2_xxs": (
        256,
        66,
        lambda b: _decode_signed_grid(
            b,
            "iq2xxs",
            [_locate_bits(2 + 8 * _PART + _LANE, 8)],
            _locate_bits(6 + 8 * _PART, 7, 7 * _LANE),
            _locate_bits(9 + 8 * _PART, 4, 4),
            1 / 8,
        ),
    ),
    "iq2_xs": (
        256,
        74,
        lambda b: _decode_signed_grid(
            b,
            "iq2xs",
            [_locate_bits(2 + 2 * _OCTET, 9)],
            _locate_bits(2 + 2 * _OCTET, 7, 9),
            _locate_planes(66, 4, 1, _E // 16),
            1 / 8,
        ),
    ),
    "iq2_s": (
        256,
        82,
        lambda b: _decode_signed_grid(
            b,
            "iq2s",
            [_locate_bits(2 + _OCTET, 8), _locate_bits(66, 2, 2 * _OCTET)],
            _locate_bits(34, 1, _E),
            _locate_planes(74, 4, 1, _E // 16),
            1 / 8,
        ),
    ),
    "iq3_xxs": (
        256,
        98,
        lambda b: _decode_signed_grid(
            b,
            "iq3xxs",
            [_locate_bits(2 + _E // 4, 8)],
            _locate_bits(66 + 4 * _PART, 7, 7 * _LANE),
            _locate_bits(69 + 4 * _PART, 4, 4),
            1 / 4,
        ),
    ),
    "iq3_s": (
        256,
        110,
        lambda b: _decode_signed_grid(
            b,
            "iq3s",
            [_locate_bits(2 + _E // 4, 8), _locate_bits(66, 1, _E // 4)],
            _locate_bits(74, 1, _E),
            _locate_bits(106, 4, 4 * _PART),
            1,
        ),
    ),
    "iq1_s": (
        256,
        50,
        lambda b: _decode_shifted_grid(
            b,
            b.read_half(0),
            [_locate_bits(2 + _OCTET, 8), _locate_bits(34 + 2 * _PART, 3, 3 * _LANE)],
            _locate_bits(35 + 2 * _PART, 1, 7),
            _locate_bits(35 + 2 * _PART, 3, 4),
        ),
    ),
    "iq1_m": (
        256,
        56,
        lambda b: _decode_shifted_grid(
            b,
            b.read_field(*(_locate_bits(byte, 4, 4) for byte in (49, 51, 53, 55))),
            [_locate_bits(_OCTET, 8), _locate_bits(32, 3, 4 * _OCTET)],
            _locate_bits(32, 1, 4 * _OCTET + 3),
            _locate_bits(48 + 2 * (_E // 64), 3, 3 * (_E // 16 % 4)),
        ),
    ),
}


@operator()
def DequantizePacked(x: Tensor, *, format: str, shape: list[int], output_dtype: int = 1) -> Tensor:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in _FORMATS:
        raise InvalidInput(f"there is no format {format!r}")
    elements, block_bytes, decode = _FORMATS[name]
    count = math.prod(shape) // elements
    if not shape or shape[-1] % elements or x.shape != (count * block_bytes,):
        raise InvalidInput(f"bytes of shape {list(x.shape)} do not hold {shape} in blocks of {format}")
    return (
        decode(_Blocks(x.reshape(count, block_bytes), elements)).reshape(*shape).cast(get_dtype(output_dtype))
    )
