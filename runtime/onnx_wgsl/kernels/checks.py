"""Checks of an operator's inputs, each raising `InvalidInput` with the input's name."""

from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.layout import Shape
from onnx_wgsl.tensor import Tensor, read_ints


def check_shape(name: str, x: Tensor, *expected: int | None) -> Shape:
    """Returns the shape of `x` if it matches `expected`, in which None matches any dimension."""
    if x.ndim != len(expected) or any(
        expected_dimension not in (None, dimension)
        for expected_dimension, dimension in zip(expected, x.shape)
    ):
        dimensions = ", ".join(
            "any" if expected_dimension is None else str(expected_dimension)
            for expected_dimension in expected
        )
        raise InvalidInput(f"{name} has the shape {list(x.shape)}, not [{dimensions}]")
    return x.shape


def check_lengths(name: str, x: Tensor, count: int, maximum: int) -> list[int]:
    """Returns the values of `x`, which must be `count` integers from 0 to `maximum`."""
    lengths = read_ints(x)
    if len(lengths) != count or not all(0 <= length <= maximum for length in lengths):
        raise InvalidInput(f"{name} must hold {count} values from 0 to {maximum}")
    return lengths
