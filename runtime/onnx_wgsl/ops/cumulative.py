"""Running sums and products."""

from onnx_wgsl.kernels.reduce import Fold, get_identity
from onnx_wgsl.kernels.scan import scan
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, read_scalar


def _accumulate(fold: Fold, x: Tensor, axis: int, exclusive: int, reverse: int) -> Tensor:
    result = Tensor.empty(x.shape, x.dtype)
    source, into = (view.move_axis(axis, 0)[:: -1 if reverse else 1] for view in (x, result))
    if exclusive:
        into[:1] = get_identity(fold, x.dtype)
        source, into = source[:-1], into[1:]
    scan(fold, source, 0, into)
    return result


@operator()
def CumSum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _accumulate("sum", x, read_scalar(axis), exclusive, reverse)


@operator()
def CumProd(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _accumulate("product", x, read_scalar(axis), exclusive, reverse)


@operator()
def LogCumSumExp(x: Tensor, *, axis: int = 0) -> Tensor:
    return scan("log_sum", x, axis)
