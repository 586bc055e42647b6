"""Selects the kernel of a contraction and the depth of its partial sums."""

import math
from typing import NamedTuple

from onnx_wgsl.device import active_device
from onnx_wgsl.dtypes import DType, get_storage_type

MAX_PART_DEPTH = 8192  # keeps a thread within lavapipe's loop iteration limit
_MIN_PART_DEPTH = 64
_SATURATING_THREAD_COUNT = 1 << 16  # saturates a large GPU
_MIN_TILED_WORK = 1 << 14  # in multiplications
_MAX_ALTERNATED_WORK = 1 << 23
_MAX_PADDING_FACTOR = 12  # the ratio of tile elements to output elements


class Tiling(NamedTuple):
    """An entry point of contract_tiles.wgsl."""

    entry: str
    rows: int
    columns: int
    threads: int

    def count_tiles(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-columns // self.columns)


DIRECT = Tiling("direct", 16, 64, 8)
STAGED = Tiling("staged", 64, 128, 256)


def choose_tiling(dtype: DType, batches: int, rows: int, columns: int, depth: int) -> Tiling | None:
    """Returns None for the untiled kernel. A poisoned device alternates, so that every adapter tests both tilings."""
    work, kind, device = batches * rows * columns * depth, get_storage_type(dtype).wgsl, active_device.get()
    if work < _MIN_TILED_WORK or depth < 2 or kind not in ("f32", "i32"):
        return None
    candidates = [DIRECT if device.is_software else STAGED]
    if device.poison and kind == "f32" and work <= _MAX_ALTERNATED_WORK:
        candidates = [STAGED, DIRECT] if (rows + columns + depth) % 3 else [DIRECT]
    for tiling in candidates:
        if (
            math.prod(tiling.count_tiles(rows, columns)) * tiling.rows * tiling.columns
            <= _MAX_PADDING_FACTOR * rows * columns
        ):
            return tiling
    return None


def choose_part_depth(tiling: Tiling | None, batches: int, rows: int, columns: int, depth: int) -> int:
    """Splits long sums when the GPU would have too few threads, at the cost of a second dispatch.

    A software adapter gains nothing, so it splits only small sums on a poisoned device, to test that path.
    """
    device = active_device.get()
    if depth < 4 * _MIN_PART_DEPTH:
        return MAX_PART_DEPTH
    if device.is_software and not (
        device.poison and batches * rows * columns * depth <= _MAX_ALTERNATED_WORK
    ):
        return MAX_PART_DEPTH
    threads = (
        rows * columns if tiling is None else math.prod(tiling.count_tiles(rows, columns)) * tiling.threads
    )
    parts = max(_SATURATING_THREAD_COUNT // (batches * threads), 1)
    return min(-(-depth // (parts * _MIN_PART_DEPTH)) * _MIN_PART_DEPTH, MAX_PART_DEPTH)
