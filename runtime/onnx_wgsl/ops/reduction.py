"""The Reduce operators, global pooling, ArgMax and ArgMin."""

from collections.abc import Callable, Sequence
from functools import partial

from onnx_wgsl.dtypes import FLOAT32
from onnx_wgsl.kernels.reduce import compute_log_sum_exp, compute_mean, reduce
from onnx_wgsl.kernels.sort import find_extreme_index
from onnx_wgsl.layout import normalize_axes
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply, read_ints

# Takes the input, the axes and keepdims.
Reduction = Callable[[Tensor, Sequence[int], bool], Tensor]


def _reduce_l2(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return apply("exact_sqrt", reduce("sum", x.cast(FLOAT32), axes, keepdims, term="square")).cast(x.dtype)


def _reduce_log_sum(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return apply("log", reduce("sum", x.cast(FLOAT32), axes, keepdims)).cast(x.dtype)


def _reduce_log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    result = compute_log_sum_exp(x.cast(FLOAT32), axes).cast(x.dtype)
    return result if keepdims else result.reshape(*(n for i, n in enumerate(x.shape) if i not in axes))


def _register(name: str, reduction: Reduction) -> None:
    @operator(name)
    def run(
        x: Tensor,
        provided: Tensor | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        selected = normalize_axes(read_ints(provided or axes), x.ndim)
        return reduction(x, selected if selected or noop_with_empty_axes else range(x.ndim), bool(keepdims))


_register("ReduceSum", partial(reduce, "sum"))
_register("ReduceProd", partial(reduce, "product"))
_register("ReduceMax", partial(reduce, "max"))
_register("ReduceMin", partial(reduce, "min"))
_register("ReduceL1", partial(reduce, "sum", term="magnitude"))
_register("ReduceSumSquare", partial(reduce, "sum", term="square"))
_register("ReduceMean", compute_mean)
_register("ReduceL2", _reduce_l2)
_register("ReduceLogSum", _reduce_log_sum)
_register("ReduceLogSumExp", _reduce_log_sum_exp)


@operator()
def GlobalAveragePool(x: Tensor) -> Tensor:
    return compute_mean(x, range(2, x.ndim), True)


@operator()
def GlobalMaxPool(x: Tensor) -> Tensor:
    return reduce("max", x, range(2, x.ndim), True)


@operator()
def GlobalLpPool(x: Tensor, *, p: float = 2) -> Tensor:
    axes = range(2, x.ndim)
    if x.size == 0:
        return reduce("sum", x, axes, True)
    largest = reduce("max", x, axes, True, term="magnitude")
    total = reduce("sum", apply("scale_norm_term", x.widen(), largest, alpha=p), axes, True)
    return apply("finish_norm", total, largest, alpha=p, dtype=x.dtype)


def _find_extreme(x: Tensor, axis: int, keepdims: int, last: int, *, largest: bool) -> Tensor:
    indices = find_extreme_index(x, [axis], largest=largest, last=bool(last))
    return indices if keepdims else indices.slice_axis(axis, 0)


@operator()
def ArgMax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _find_extreme(x, axis, keepdims, select_last_index, largest=True)


@operator()
def ArgMin(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _find_extreme(x, axis, keepdims, select_last_index, largest=False)
