"""Small codes packed into words, and the packed blocks of GGUF."""

import math
from typing import Any

import numpy as np
from onnx import helper

from conformance.core.dtypes import FLOAT32, FLOATS, UINT8, UINT32, UINT64, Array, DType
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding import functions as f
from conformance.rounding.formats import MIN_NORMAL
from conformance.sampling.draw import Call, Draw, Scale, as_int64
from conformance.sampling.values import make_bounded_ranges

_MAX_GROUP_SIZE = {
    radix: next(size for size in range(62, 0, -1) if radix**size < 2**63) for radix in range(2, 257)
}
# The elements and the bytes in a block of each GGUF format.
_GGUF_BLOCKS = {
    "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34), "q8_1": (32, 36),
    "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210),
    "q8_k": (256, 292), "iq2_xxs": (256, 66), "iq2_xs": (256, 74), "iq3_xxs": (256, 98), "iq1_s": (256, 50),
    "iq4_nl": (32, 18), "iq3_s": (256, 110), "iq2_s": (256, 82), "iq4_xs": (256, 136), "iq1_m": (256, 56),
    "tq1_0": (256, 54), "tq2_0": (256, 66), "mxfp4": (32, 17), "nvfp4": (64, 36), "q1_0": (128, 18),
    "q2_0": (64, 18),
}  # fmt: skip


def _resolve_grouping(bits: int = 0, radix: int = 0, group_size: int = 0) -> tuple[int, int, int]:
    """Returns the radix, the codes per group and the bits per group."""
    if bool(bits) == bool(radix or group_size):
        raise ValueError("give either bits, or radix and group_size")
    radix, group_size = (2**bits, 1) if bits else (radix, group_size)
    if not 0 < group_size <= _MAX_GROUP_SIZE.get(radix, 0):
        raise ValueError(f"groups of {group_size} codes of radix {radix} are not allowed")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _split_digits(numbers: Array, base: int, count: int) -> Array:
    """Replaces each number in the last axis by `count` digits, the least significant first."""
    digits = numbers.astype(UINT64)[..., None] // base ** np.arange(count, dtype=UINT64) % base
    return digits.reshape(*numbers.shape[:-1], numbers.shape[-1] * count)


def _join_digits(digits: Array, base: int, count: int) -> Array:
    """The inverse of `_split_digits`. Pads the last number with zeros."""
    total = -(-digits.shape[-1] // count)
    padded = np.zeros((*digits.shape[:-1], total * count), UINT64)
    padded[..., : digits.shape[-1]] = digits
    return padded.reshape(*digits.shape[:-1], total, count) @ base ** np.arange(count, dtype=UINT64)


def _pack_codes(codes: Array, axis: int, word_dtype: DType, **grouping: int) -> Array:
    radix, size, width = _resolve_grouping(**grouping)
    bits = _split_digits(_join_digits(np.moveaxis(codes, axis, -1), radix, size), 2, width)
    return np.moveaxis(_join_digits(bits, 2, 8 * word_dtype.itemsize), -1, axis).astype(word_dtype, order="C")


def _draw_codes(draw: Draw) -> tuple[Array, int, DType, dict[str, int]]:
    draw.scale = min(draw.scale, Scale.LARGE)
    grouping = {"bits": draw.integer(1, 8, label="bits")}
    if draw.boolean(label="uses_radix"):
        radix = draw.choice(3, 2, 5, 10, 256, draw.integer(2, 256, label="any_radix"), label="radix")
        grouping = {
            "radix": radix,
            "group_size": draw.integer(
                1, draw.choice(5, _MAX_GROUP_SIZE[radix], label="max_group_size"), label="group_size"
            ),
        }
    shape = draw.shape(1, 5, label="shape")
    axis = draw.choice(-1, draw.axis(len(shape), label="any_axis"), label="axis")
    if draw.scale == Scale.SMALL and draw.boolean(0.4, label="is_axis_long"):
        shape[axis] *= 7
    codes = draw.tensor(
        shape, UINT8, make_bounded_ranges(0, _resolve_grouping(**grouping)[0] - 1), label="codes"
    )
    return codes, axis, draw.choice(UINT8, UINT32, label="word_dtype"), grouping


def _draw_pack(draw: Draw) -> Call:
    codes, axis, word_dtype, grouping = _draw_codes(draw)
    attributes = {"axis": axis, "output_type": helper.np_dtype_to_tensor_dtype(word_dtype), **grouping}
    return Call([codes], _omit_defaults(draw, attributes, axis=-1, output_type=2))


def _omit_defaults(draw: Draw, attributes: dict[str, Any], **defaults: int) -> dict[str, Any]:
    return {
        name: draw.optional(value, 0.3, label=f"has_{name}") if defaults.get(name) == value else value
        for name, value in attributes.items()
    }


@operator(_draw_pack)
def Pack(x: Approx, *, axis: int = -1, output_type: int = 2, **grouping: int) -> Approx:
    if x.size and x.value.max() >= _resolve_grouping(**grouping)[0]:
        raise ValueError("a code is not below the radix")
    word_dtype = helper.tensor_dtype_to_np_dtype(output_type)
    return Approx.exact(_pack_codes(x.value, axis, word_dtype, **grouping), word_dtype).mask_undefined(
        x.error.any(axis, keepdims=True)
    )


def _draw_unpack(draw: Draw) -> Call:
    """If the radix is a power of two, every word is valid, so the padding bits are random too."""
    codes, axis, word_dtype, grouping = _draw_codes(draw)
    words = _pack_codes(codes, axis, word_dtype, **grouping)
    if _resolve_grouping(**grouping)[0].bit_count() == 1:
        words = draw.tensor(words.shape, word_dtype, make_bounded_ranges(0, 2**32 - 1), label="words")
    return Call(
        [words, as_int64(codes.shape[axis])], _omit_defaults(draw, {"axis": axis, **grouping}, axis=-1)
    )


@operator(_draw_unpack, types=[UINT8])
def Unpack(x: Approx, count: Approx, *, axis: int = -1, **grouping: int) -> Approx:
    (radix, size, width), word_bits = _resolve_grouping(**grouping), 8 * x.dtype.itemsize
    codes = count.value.item()
    used_bits = -(-codes // size) * width
    if codes < 0 or x.shape[axis] != -(-used_bits // word_bits):
        raise ValueError(f"{x.shape[axis]} words do not hold {codes} codes")
    groups = _join_digits(
        _split_digits(np.moveaxis(x.value, axis, -1), 2, word_bits)[..., :used_bits], 2, width
    )
    if (groups >= radix**size).any():
        raise ValueError("a group is out of range")
    result = Approx.exact(np.moveaxis(_split_digits(groups, radix, size)[..., :codes], -1, axis), UINT8)
    return result.mask_undefined(x.error.any(axis, keepdims=True))


def _draw_blocks(draw: Draw) -> Call:
    """Any bytes are valid. Those below 64 keep the scales finite and the values within float16."""
    name = draw.choice(*_GGUF_BLOCKS, label="name")
    elements, size = _GGUF_BLOCKS[name]
    blocks = [
        draw.dimension(max_size=2 if draw.scale == Scale.SMALL else 4, label="blocks")
        for _ in range(draw.integer(1, 3, label="rank"))
    ]
    x = draw.tensor(
        [math.prod(blocks) * size],
        UINT8,
        make_bounded_ranges(0, draw.choice(63, 255, weights=(1, 5), label="max_byte")),
        label="input",
    )
    attributes = {
        "format": f"gguf:{name}",
        "shape": [*blocks[:-1], blocks[-1] * elements],
        "output_dtype": helper.np_dtype_to_tensor_dtype(draw.dtype),
    }
    return Call([x], _omit_defaults(draw, attributes, output_dtype=1))


@operator(_draw_blocks, types=FLOATS)
def DequantizePacked(x: Approx, *, output_dtype: int = 1, **layout: Any) -> Approx:
    """Decodes with onnx.reference. A subnormal scale, multiplied by at most 128, may be flushed to zero."""
    from onnx.reference import ReferenceEvaluator

    node = helper.make_node("DequantizePacked", ["x"], ["y"], output_dtype=1, **layout)
    (values,) = ReferenceEvaluator(node).run(None, {"x": x.value})
    result = (
        Approx.exact(values, FLOAT32)
        .add_rounding_error(2, 128 * MIN_NORMAL[FLOAT32])
        .mask_undefined(x.error.any())
    )
    return f.cast(result, helper.tensor_dtype_to_np_dtype(output_dtype))
