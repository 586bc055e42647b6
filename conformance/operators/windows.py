"""The sliding windows of convolutions and pooling operators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.core.dtypes import Array
from conformance.sampling.draw import Draw


@dataclass(frozen=True)
class Windows:
    """Each field has one entry per spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads_begin: Sequence[int]
    pads_end: Sequence[int]
    output_shape: Sequence[int]

    def get_input_indices(self, axis: int) -> Array:
        """Returns indices into the unpadded input, possibly out of range, by [window, kernel offset]."""
        starts = np.arange(self.output_shape[axis]) * self.strides[axis] - self.pads_begin[axis]
        return starts[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis]

    def gather(self, x: Array, fill: Any = 0) -> Array:
        """Returns a view [..., *output_shape, *kernel] of `x`, with `fill` outside its bounds."""
        rank = len(self.kernel)
        input_region = [
            slice(start, start + dimension) for start, dimension in zip(self.pads_begin, x.shape[-rank:])
        ]
        dimensions = [
            max(part.stop, (count - 1) * stride + span)
            for part, count, stride, span in zip(
                input_region, self.output_shape, self.strides, compute_spans(self.kernel, self.dilations)
            )
        ]
        padded = np.full((*x.shape[:-rank], *dimensions), fill, x.dtype)
        padded[(*[slice(None)] * (x.ndim - rank), *input_region)] = x
        steps = [a * b for a, b in zip(padded.strides[-rank:] * 2, (*self.strides, *self.dilations))]
        shape = (*x.shape[:-rank], *self.output_shape, *self.kernel)
        return np.lib.stride_tricks.as_strided(
            padded, shape, (*padded.strides[:-rank], *steps), writeable=False
        )


def compute_spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(kernel_size - 1) * dilation + 1 for kernel_size, dilation in zip(kernel, dilations, strict=True)]


def compute_windows(
    dimensions: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Windows:
    """Applies the formulas of MaxPool's specification to the input's spatial `dimensions`."""
    rank = len(dimensions)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if len(pads) != 2 * rank or min(pads) < 0 or min(*kernel_shape, *strides, *dilations) < 1:
        raise ValueError(f"kernel_shape, strides and dilations must be positive, with {2 * rank} pads >= 0")
    before, after, output = [0] * rank, [0] * rank, []
    for i, (dimension, stride, span) in enumerate(
        zip(dimensions, strides, compute_spans(kernel_shape, dilations), strict=True)
    ):
        if auto_pad in ("NOTSET", ""):
            before[i], after[i] = pads[i], pads[rank + i]
            count = (math.ceil if ceil_mode else math.floor)(
                (dimension + before[i] + after[i] - span) / stride + 1
            )
            if ceil_mode and (count - 1) * stride - before[i] >= dimension:
                count -= 1  # a window may not start in the padding at the end
        elif auto_pad == "VALID":
            count = math.ceil((dimension - span + 1) / stride)
        else:
            count = math.ceil(dimension / stride)
            total = max(0, (count - 1) * stride + span - dimension)
            before[i] = {"SAME_UPPER": math.floor, "SAME_LOWER": math.ceil}[auto_pad](total / 2)
            after[i] = total - before[i]
        if count < 0:
            raise ValueError("the window is larger than the padded input")
        output.append(count)
    return Windows(kernel_shape, strides, dilations, before, after, output)


def draw_windows(
    draw: Draw,
    dimensions: Sequence[int],
    *,
    dilations: bool = True,
    ceil_mode: bool = False,
    pooling: bool = False,
) -> dict[str, Any]:
    """Attributes for `compute_windows` that give at least one window on `dimensions`, which must not be 0.

    `dilations` and `ceil_mode` say whether the operator has those attributes. For `pooling`, pads are
    smaller than the kernel and each window holds an element of the input. SAME padding comes without
    dilation, which runtimes reject, and `ceil_mode` only with explicit pads.
    """
    auto_pad = draw.choice(
        None, "SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET", weights=(12, 2, 2, 1, 1), label="auto_pad"
    )
    explicit, same = auto_pad in (None, "NOTSET"), auto_pad in ("SAME_UPPER", "SAME_LOWER")
    strided, dilated, padded = (
        draw.boolean(0.55, label="strided"),
        dilations and not same and draw.boolean(0.35, label="dilated"),
        explicit and draw.boolean(0.65, label="padded"),
    )
    max_kernel_size = (
        1 if draw.boolean(0.08, label="is_pointwise") else 30 if math.prod(dimensions) < 2000 else 9
    )
    axes = []
    for dimension in dimensions:
        kernel_size = min(
            draw.choice(1, 2, 3, 4, 5, 7, 11, weights=(3, 5, 7, 2, 2, 1, 0.5), label="kernel_size"),
            max_kernel_size,
        )
        stride = draw.choice(1, 2, 3, 4, weights=(3, 6, 2, 1), label="stride") if strided else 1
        dilation = draw.choice(1, 2, 3, weights=(1, 3, 1), label="dilation") if dilated else 1
        before, after = (
            draw.choice(0, 1, 2, 3, weights=(3, 5, 2, 1), label="pads") if padded else 0 for _ in range(2)
        )
        if pooling:
            dilation = min(dilation, dimension)
        while True:
            if pooling:
                before, after = min(before, kernel_size - 1), min(after, kernel_size - 1)
            if same or (kernel_size - 1) * dilation < before + dimension + after:
                break
            kernel_size -= 1
        if same:  # a larger stride can require negative padding, which ONNX leaves undefined
            stride = min(stride, kernel_size + 1)
        max_kernel_size //= kernel_size
        axes.append((kernel_size, stride, dilation, before, after))
    kernel, strides, steps, pads_begin, pads_end = map(list, zip(*axes))
    attributes = {
        "kernel_shape": kernel,
        "auto_pad": auto_pad,
        "strides": strides if strided else None,
        "dilations": steps if dilated else None,
        "pads": pads_begin + pads_end if padded else None,
        "ceil_mode": draw.flag(label="ceil_mode") if ceil_mode and explicit else None,
    }
    return {name: value for name, value in attributes.items() if value is not None}
