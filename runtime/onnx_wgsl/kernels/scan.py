"""Prefix scans and stream compaction."""

from typing import Literal

from onnx_wgsl.dtypes import BOOL, INT32
from onnx_wgsl.kernels.reduce import CHUNK_SIZE, FOLDS, Fold, Rows
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.tensor import Tensor, read_scalar


def scan(fold: Fold | Literal["log_sum"], x: Tensor, axis: int, into: Tensor | None = None) -> Tensor:
    """Computes the inclusive scan along `axis`, into the writable view `into` if it is given."""
    result = into or Tensor.empty(x.shape, x.dtype)
    rows = Rows([axis], x, result)
    parts = -(-rows.width // CHUNK_SIZE)

    def run(destination: Tensor, carries: Tensor | None, totals_only: bool) -> Tensor:
        launch_kernel(
            "scan",
            {"T": x.dtype, "FOLD": "log_fold" if fold == "log_sum" else "fold"},
            **rows.get_params(parts),
            block=CHUNK_SIZE,
            fold=0 if fold == "log_sum" else FOLDS.index(fold),
            totals_only=totals_only,
            result=destination,
            x=x.storage,
            carries=carries,
        )
        return destination

    if parts <= 1:
        return run(result, None, False)
    totals = run(Tensor.empty((rows.count, parts), x.widen().dtype), None, True)
    return run(result, scan(fold, totals, 1), False)


def find_nonzero(x: Tensor) -> Tensor:
    """Returns the row-major int32 indices of the nonzero elements. Reads their count back from the GPU."""
    flags = x.cast(BOOL).reshape(x.size).reinterpret(INT32)
    counts = scan("sum", flags, 0)
    result = Tensor.empty([read_scalar(counts[-1]) if x.size else 0], INT32)
    launch_kernel("compact", threads=x.size, result=result, flags=flags, counts=counts)
    return result
