"""Concatenation along an axis."""

import math
from itertools import accumulate
from typing import Any

from onnx_wgsl.dtypes import get_bits_type
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import normalize_axis
from onnx_wgsl.tensor import Tensor

_CONCAT_SLOTS = 4  # as in concat.wgsl


def concatenate(*inputs: Tensor, axis: int) -> Tensor:
    first = inputs[0]
    axis = normalize_axis(axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    if any(x.ndim != first.ndim or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after) for x in inputs):
        raise InvalidInput(f"shapes {[list(x.shape) for x in inputs]} differ outside axis {axis}")
    if any(x.dtype != first.dtype for x in inputs):
        raise InvalidInput(f"the inputs have different types: {[x.dtype.name for x in inputs]}")
    result = Tensor.empty((*before, sum(x.shape[axis] for x in inputs), *after), first.dtype)
    widths = [x.shape[axis] * math.prod(after) for x in inputs]
    column = 0
    for start in range(0, len(inputs), _CONCAT_SLOTS):
        slots = range(start, start + _CONCAT_SLOTS)
        ends = list(accumulate(widths[slot] if slot < len(inputs) else 0 for slot in slots))
        buffers: dict[str, Any] = {
            f"input{slot - start}": inputs[min(slot, len(inputs) - 1)] for slot in slots
        }
        launch_kernel(
            "concat",
            {"T": get_bits_type(first.dtype)},
            threads=math.prod(before) * ends[-1],
            ends=ends,
            first_column=column,
            result_width=math.prod(result.shape[axis:]),
            result=result,
            **buffers,
        )
        column += ends[-1]
    return result
