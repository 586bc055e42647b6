"""Huge cases that repeat a small batch, so that the references need compute only that batch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from conformance.core.case import Case
from conformance.core.dtypes import Array
from conformance.operators import interpreter
from conformance.sampling.layers import HUGE_ELEMENT_COUNT


def repeat_batch(case: Case, count: int) -> Case:
    """Repeats every run-time input `count` times along axis 0."""
    feeds = case.feeds
    inputs = {name: np.tile(x, (count, *[1] * (x.ndim - 1))) for name, x in feeds.items()}
    tensor_specs = {
        name: replace(spec, period=feeds[name].size) if name in feeds else spec
        for name, spec in case.tensor_specs.items()
    }
    return replace(case, inputs={**case.inputs, **inputs}, tensor_specs=tensor_specs)


def tile_case(case: Case) -> Case:
    """Repeats the batch until the largest input or output has `HUGE_ELEMENT_COUNT` elements."""
    sizes = [x.size for x in case.feeds.values()] + [y.size for y in interpreter.evaluate_case(case)]
    return repeat_batch(case, -(-HUGE_ELEMENT_COUNT // max(sizes)))


def extract_tile_outputs(case: Case, tile: Case, outputs: Sequence[Array]) -> list[Array] | None:
    """Returns the first repetition of each of `outputs`, or None unless all repetitions have the same bits.

    A scalar output, such as a quantiser's scale, is not repeated.
    """
    name, first = next(iter(tile.feeds.items()))
    count, results = len(case.inputs[name]) // len(first), []
    for output in outputs:
        if output.ndim:
            if len(output) % count:
                return None
            bits = np.ascontiguousarray(output).reshape(-1).view(f"u{output.itemsize}")
            period = bits.size // count
            if not np.array_equal(bits[period:], bits[: bits.size - period]):
                return None
            output = output[: len(output) // count]
        results.append(output)
    return results
