"""A history that exposes reads of stale GPU memory."""

import math
from collections.abc import Iterable

import numpy as np

from conformance.core.case import Case, Node
from conformance.core.dtypes import Array, DType
from conformance.sampling.draw import as_int64


def make_mask_case(tensors: Iterable[Array], dtype: DType) -> Case:
    """Returns a case that leaves masks of minus infinity in pooled buffers of the sizes that `tensors` need.

    A kernel that reads past a tensor's end, and multiplies what it finds by zero, then gives NaN.
    """
    sizes = {1 << max(x.size, 16).bit_length() + shift for x in tensors for shift in (0, 1)}
    shapes = {f"shape_{size}": as_int64([size]) for size in sorted(sizes)}
    nodes = [
        Node("Expand", ("fill", shape), (f"mask_{copy}_{shape}",)) for shape in shapes for copy in range(2)
    ]
    inputs = {"fill": np.full(1, -math.inf, dtype), **shapes}
    return Case("masks", tuple(nodes), inputs, tuple(node.outputs[0] for node in nodes), {"": 17}, repeats=2)
