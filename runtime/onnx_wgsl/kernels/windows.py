"""Window geometry of convolution and pooling operators."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx_wgsl.errors import InvalidInput

_SAME = ("SAME_UPPER", "SAME_LOWER")


class Axis(NamedTuple):
    """Tap `t` of window `w` reads index `w * stride + t * dilation - before`; outside `dimension` it is padding."""

    dimension: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int  # with `ceil_mode`, the last window may extend past this padding
    windows: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def compute_window_axes(
    dimensions: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Axis]:
    """Returns an `Axis` for each spatial input dimension. `windows` is the output dimension."""
    axes = []
    for axis in _parse_axes(dimensions, kernel_shape, strides, dilations, pads, auto_pad):
        if auto_pad in _SAME:
            windows = -(-axis.dimension // axis.stride)
            axis = _split_padding(
                axis, max((windows - 1) * axis.stride + axis.span - axis.dimension, 0), auto_pad
            )
        else:
            slack = axis.before + axis.dimension + axis.after - axis.span
            windows = slack // axis.stride + 1
            if ceil_mode and auto_pad != "VALID":
                windows += slack % axis.stride > 0
                windows -= (windows - 1) * axis.stride >= axis.before + axis.dimension
        if windows < 0:
            raise InvalidInput(f"a window of {axis.span} does not fit a padded side of {axis.dimension}")
        axes.append(axis._replace(windows=windows))
    return axes


def compute_transposed_axes(
    dimensions: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> list[Axis]:
    """For transposed convolution: `windows` is the input dimension, and `dimension` the output dimension."""
    rank, axes = len(dimensions), []
    extras = _get_attribute_list("output_padding", output_padding, rank, 0)
    if output_shape:
        output_shape = _get_attribute_list(
            "output_shape", output_shape[2:] if len(output_shape) == rank + 2 else output_shape, rank, 0
        )
    for index, axis in enumerate(_parse_axes(dimensions, kernel_shape, strides, dilations, pads, auto_pad)):
        full = (axis.dimension - 1) * axis.stride + axis.span + extras[index]
        dimension = full - axis.before - axis.after
        if output_shape or auto_pad in _SAME:
            dimension = output_shape[index] if output_shape else axis.dimension * axis.stride
            axis = _split_padding(axis, max(full - dimension, 0), auto_pad)
        axes.append(axis._replace(dimension=dimension, windows=axis.dimension))
    return axes


def _split_padding(axis: Axis, padding: int, auto_pad: str) -> Axis:
    before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
    return axis._replace(before=before, after=padding - before)


def _parse_axes(
    dimensions: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> list[Axis]:
    if auto_pad not in ("", "NOTSET", "VALID", *_SAME):
        raise InvalidInput(f"unknown auto_pad {auto_pad!r}")
    rank = len(dimensions)
    pads = _get_attribute_list("pads", () if auto_pad == "VALID" else pads, 2 * rank, 0)
    columns = zip(
        dimensions,
        _get_attribute_list("kernel_shape", kernel_shape, rank, 1),
        _get_attribute_list("strides", strides, rank, 1),
        _get_attribute_list("dilations", dilations, rank, 1),
        pads[:rank],
        pads[rank:],
        [0] * rank,
    )
    return [Axis(*column) for column in columns]


def _get_attribute_list(name: str, values: Sequence[int], count: int, minimum: int) -> Sequence[int]:
    """Validates an attribute of `count` integers. `minimum` is also the default value."""
    if values and (len(values) != count or min(values) < minimum):
        raise InvalidInput(f"{name} is {list(values)}, but must be {count} numbers of at least {minimum}")
    return values or [minimum] * count
