"""Reduction and normalization kernels over arbitrary axes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from onnx_wgsl.device import active_device
from onnx_wgsl.dtypes import BOOL, FLOAT32, DType, is_float
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import Shape, encode_walk, normalize_axes
from onnx_wgsl.tensor import Tensor

Fold = Literal["sum", "product", "max", "min"]
Term = Literal["value", "magnitude", "square"]
FOLDS: Sequence[Fold] = ("sum", "product", "max", "min")  # as in folds.wgsl
_TERMS: Sequence[Term] = ("value", "magnitude", "square")  # as in reduce.wgsl

CHUNK_SIZE = 64  # the maximum number of elements that one thread reduces
_MIN_GROUP_SIZE, _MAX_GROUP_SIZE = 16, 256  # the maximum is the workgroup size in teams.wgsl
_MIN_GROUPED_SIZE = 1024
_MAX_ALTERNATED_SIZE = 1 << 17
_SATURATING_THREAD_COUNT = 1 << 17  # saturates a large GPU


@dataclass(slots=True)
class _View:
    shape: Shape
    strides: Shape
    offset: int


class Rows:
    """Equally shaped views, split into rows that span `axes`. See shares.wgsl."""

    def __init__(self, axes: Iterable[int], *views: Tensor) -> None:
        x = views[0]
        along = sorted(set(normalize_axes(axes, x.ndim)))
        kept = [axis for axis in range(x.ndim) if axis not in along]
        self.shape = tuple(x.shape[axis] for axis in kept)
        self.kept_shape = tuple(1 if axis in along else dimension for axis, dimension in enumerate(x.shape))
        self.count = math.prod(self.shape)
        dimensions = tuple(x.shape[axis] for axis in along)
        self.width = math.prod(dimensions)
        self._walks = [
            encode_walk(
                *(_View(self.shape, tuple(v.strides[axis] for axis in kept), v.offset) for v in views)
            ),
            encode_walk(*(_View(dimensions, tuple(v.strides[axis] for axis in along), 0) for v in views)),
        ]
        self._interleave_rows = not any(x.strides[axis] == 1 < x.shape[axis] for axis in along)
        self._is_float = is_float(x.dtype)

    def choose_group_size(self) -> int:
        """Returns the number of threads that reduce a row in workgroup memory, or 1 for none.

        Barriers are slow on a software adapter, which uses thread groups only when poisoned, for half of the shapes.
        """
        device, size = active_device.get(), self.count * self.width
        if self._interleave_rows or not self._is_float or (device.is_software and not device.poison):
            return 1
        if self.width < _MIN_GROUP_SIZE or (self.width <= CHUNK_SIZE and size < _MIN_GROUPED_SIZE):
            return 1
        alternated = device.poison and size <= _MAX_ALTERNATED_SIZE
        if (self.count + self.width) % 2 if alternated else device.is_software:
            return 1
        preferred = max(_SATURATING_THREAD_COUNT // self.count, 2 * self.width // CHUNK_SIZE, _MIN_GROUP_SIZE)
        return 1 << min(preferred, self.width, _MAX_GROUP_SIZE).bit_length() - 1

    def get_params(self, parts: int, group_size: int = 1) -> dict[str, Any]:
        return {
            "threads": self.count * parts,
            "workgroups": -(-self.count * parts // _MAX_GROUP_SIZE) if group_size > 1 else 0,
            "group_size": group_size,
            "parts": parts,
            "width": self.width,
            "interleave_rows": self._interleave_rows,
            "walks": self._walks,
        }


def get_identity(fold: Fold, dtype: DType) -> float:
    """Returns the result of `fold` over no elements."""
    if fold in ("sum", "product"):
        return int(fold == "product")
    if is_float(dtype):
        return -math.inf if fold == "max" else math.inf
    if dtype == BOOL:
        return fold == "min"
    return int(np.iinfo(dtype).min if fold == "max" else np.iinfo(dtype).max)


def reduce(
    fold: Fold,
    x: Tensor,
    axes: Iterable[int],
    keepdims: bool = False,
    *,
    term: Term = "value",
    divisor: float = 1,
) -> Tensor:
    """Folds `term` of each element. Floats run in float32, and are divided and rounded only at the end."""
    rows, dtype = Rows(axes, x), x.dtype
    shape = rows.kept_shape if keepdims else rows.shape
    if x.size == 0:
        return Tensor.full(shape, get_identity(fold, dtype) if divisor else math.nan, dtype)
    while True:
        group_size = rows.choose_group_size()
        parts = -(-rows.width // (CHUNK_SIZE * group_size))
        result = Tensor.empty((rows.count, parts), dtype if parts == 1 else x.widen().dtype)
        launch_kernel(
            "reduce.grouped" if group_size > 1 else "reduce",
            {"T": dtype},
            **rows.get_params(parts * group_size, group_size),
            fold=FOLDS.index(fold),
            term=_TERMS.index(term),
            divisor=divisor if parts == 1 else 1,
            result=result,
            x=x.storage,
        )
        if parts == 1:
            return result.reshape(*shape)
        x, rows, term = result, Rows([1], result), "value"


def compute_mean(x: Tensor, axes: Iterable[int], keepdims: bool = False) -> Tensor:
    axes = set(normalize_axes(axes, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    if is_float(x.dtype):
        return reduce("sum", x, axes, keepdims, divisor=count)
    wide = x.cast(np.dtype(f"{x.dtype.kind}8"))
    return (reduce("sum", wide, axes, keepdims) / max(count, 1)).cast(x.dtype)


class Residual(NamedTuple):
    """`skip` is added to the input in float32. `sums` receives the rounded sums. Both have the input's shape."""

    skip: Tensor
    sums: Tensor | None


def _normalize(
    kind: str,
    x: Tensor,
    axes: Iterable[int],
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: DType | None = None,
    residual: Residual | None = None,
    **options: float,
) -> tuple[Tensor, Tensor]:
    """Returns the result, and four float32 statistics per row in a last axis. See normalize.wgsl."""
    x = x.to_dense()
    rows = Rows(axes, x, *(x if factor is None else factor.expand(x.shape) for factor in (scale, bias)))
    result = Tensor.empty(x.shape, x.dtype if dtype is None else dtype)
    if x.size == 0:
        return result, Tensor.full((*rows.kept_shape, 4), math.nan, FLOAT32)
    # Each thread merges all partial summaries of its row, so `parts` must stay below the chunk length.
    group_size = rows.choose_group_size() if rows.width <= CHUNK_SIZE * _MAX_GROUP_SIZE else 1
    parts = group_size if group_size > 1 or rows.width <= CHUNK_SIZE else math.isqrt(rows.width // 3)
    arguments = {
        "logarithm": 0,
        "centered": 0,
        "epsilon": 0,
        **options,
        **rows.get_params(parts, group_size),
        "x": x,
        "skip": residual and residual.skip,
        "sums": residual and residual.sums,
        "has_sums": bool(residual and residual.sums),
    }
    placeholders = {"KIND": kind, "INPUT": "residual" if residual else "plain"}
    arguments |= {"scaled": scale is not None, "has_bias": bias is not None}
    partials, statistics = None, Tensor.empty((*rows.kept_shape, 4), FLOAT32)
    if parts > group_size:
        partials = Tensor.empty((rows.count, parts, 4), FLOAT32)
        launch_kernel("normalize.summarize", placeholders, **arguments, statistics=partials)
    launch_kernel(
        "normalize.grouped" if group_size > 1 else "normalize",
        placeholders,
        **arguments,
        result=result,
        statistics=statistics,
        partials=partials,
        scale=scale and scale.storage,
        bias=bias and bias.storage,
    )
    return result, statistics


def softmax(x: Tensor, axes: Iterable[int], *, logarithm: bool = False) -> Tensor:
    return _normalize("softmax", x, axes, logarithm=logarithm)[0]


def compute_log_sum_exp(x: Tensor, axes: Iterable[int]) -> Tensor:
    """Returns log(sum(exp(x))) in float32, with `axes` kept as dimensions of 1."""
    if x.size == 0:
        return reduce("max", x.widen(), axes, True)
    return _normalize("softmax", x, axes)[1][..., 3]


class Standardized(NamedTuple):
    """The statistics are float32, with the reduced axes kept as dimensions of 1."""

    result: Tensor
    mean: Tensor
    inverse_deviation: Tensor
    variance: Tensor


def standardize(
    x: Tensor,
    axes: Iterable[int],
    epsilon: float,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    centered: bool = True,
    dtype: DType | None = None,
    residual: Residual | None = None,
) -> Standardized:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias. Unless `centered`, the mean is taken to be 0."""
    result, statistics = _normalize(
        "moments", x, axes, scale, bias, dtype, residual, epsilon=epsilon, centered=centered
    )
    shape, strides = statistics.shape[:-1], statistics.strides[:-1]
    return Standardized(
        result, *(statistics.view(shape, strides, i * statistics.strides[-1]) for i in range(3))
    )
