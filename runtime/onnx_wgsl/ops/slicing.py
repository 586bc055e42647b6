"""Concatenation, slicing, splitting and padding."""

from collections.abc import Sequence
from itertools import accumulate

from onnx_wgsl.dtypes import get_bits_type
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.kernels.concat import concatenate
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import MAX_RANK, normalize_axis
from onnx_wgsl.ops.shaping import read_dimensions, read_distinct_axes
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, read_ints

_PAD_MODES = ("constant", "edge", "wrap", "reflect")  # as in pad.wgsl


operator("Concat")(concatenate)


@operator()
def Slice(
    x: Tensor,
    starts: Tensor | Sequence[int],
    ends: Tensor | Sequence[int],
    axes: Tensor | Sequence[int] | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    first_indices, stops = read_ints(starts), read_ints(ends)
    selected = read_distinct_axes(range(len(first_indices)) if axes is None else axes, x.ndim)
    strides = [1] * len(first_indices) if steps is None else read_ints(steps)
    if not len(first_indices) == len(stops) == len(selected) == len(strides) or 0 in strides:
        raise InvalidInput("starts, ends, axes and steps must be equally long, and no step may be 0")
    for axis, first, stop, stride in zip(selected, first_indices, stops, strides):
        # With a negative step, a start before index 0 selects element 0 in ONNX and nothing in Python.
        x = x.slice_axis(axis, slice(max(first, -x.shape[axis]), stop, stride))
    return x


@operator()
def Split(
    x: Tensor,
    split: Tensor | Sequence[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Tensor]:
    dimension, count = x.shape[normalize_axis(axis, x.ndim)], num_outputs or outputs
    # Only `num_outputs` allows a shorter last part.
    even = -(-dimension // count) if num_outputs else dimension // count
    sizes = (
        [min(even, max(dimension - part * even, 0)) for part in range(count)]
        if split is None
        else read_dimensions(split)
    )
    if sum(sizes) != dimension or len(sizes) < outputs:
        raise InvalidInput(f"cannot split a side of {dimension} into {sizes} for {outputs} outputs")
    return [x.slice_axis(axis, slice(end - size, end)) for size, end in zip(sizes, accumulate(sizes))]


@operator()
def Pad(
    x: Tensor,
    pads: Tensor | Sequence[int],
    constant_value: Tensor | None = None,
    axes: Tensor | Sequence[int] | None = None,
    *,
    mode: str = "constant",
    value: float = 0,
) -> Tensor:
    amounts, selected = read_ints(pads), read_distinct_axes(axes, x.ndim)
    if len(amounts) != 2 * len(selected) or mode not in _PAD_MODES:
        raise InvalidInput(f"cannot pad {len(selected)} axes by {amounts} in mode {mode!r}")
    if x.ndim > MAX_RANK:
        raise Unsupported(f"rank {x.ndim} is past the {MAX_RANK} that the kernel takes")
    shape, margins = list(x.shape), [0] * x.ndim
    for axis, before, after in zip(selected, amounts, amounts[len(selected) :]):
        shape[axis] += before + after
        margins[axis] = max(before, 0)
        x = x.slice_axis(axis, slice(max(-before, 0), after if after < 0 else None))
    result = Tensor.empty(shape, x.dtype)
    if result.size and not x.size and mode != "constant":
        raise InvalidInput(f"mode {mode!r} has no elements to pad with")
    rows = [row for row in zip(shape, margins, x.shape, x.strides) if row[:3] != (1, 0, 1)]
    launch_kernel(
        "pad",
        {"T": get_bits_type(x.dtype)},
        threads=result.size,
        mode=_PAD_MODES.index(mode),
        rank=len(rows),
        offset=x.offset,
        axes=rows,
        result=result,
        data=x.storage,
        fill_value=(constant_value or Tensor.from_host(value, x.dtype)).reshape(),
    )
    return result


@operator()
def CenterCropPad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    selected, dimensions = read_distinct_axes(axes, x.ndim), read_dimensions(shape)
    if len(dimensions) != len(selected):
        raise InvalidInput(f"shape {dimensions} does not suit {len(selected)} axes")
    size_changes = [dimension - x.shape[axis] for axis, dimension in zip(selected, dimensions)]
    leading_pads = [int(size_change / 2) for size_change in size_changes]
    return Pad(
        x,
        leading_pads + [size_change - before for size_change, before in zip(size_changes, leading_pads)],
        axes=selected,
    )
