"""Fills the runtime's buffer pool with a marker value, so that an unwritten output element is detected."""

from contextlib import closing

import numpy as np

from conformance.core.case import Case, Node
from conformance.targets.protocol import Target

# Finite as float32 (1.5e16) and as float16 (203.25), like the stale data of an earlier model.
POISON_BYTE = 0x5A


def poison_buffer_pool(target: Target) -> None:
    """The inputs of a graph are all on the GPU at once, and Flatten compiles no shader."""
    sizes = [16, 32, 48, 64, *(2**power for power in range(7, 17))] * 4
    inputs = {
        f"x{i}": np.full((1, size), POISON_BYTE, np.uint8).view(np.float32) for i, size in enumerate(sizes)
    }
    nodes = tuple(Node("Flatten", (name,), (f"{name}_flat",)) for name in inputs)
    case = Case("poison", nodes, inputs, nodes[0].outputs, {"": 13})
    with closing(target.load(case.serialized, optimize=False)) as session:
        session.run(case.feeds)
        session.run(case.feeds)  # JSEP pools a run's buffers only during the next
