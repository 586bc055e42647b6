"""The interface through which an operator's generator makes its choices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from conformance.core.case import Node
from conformance.core.dtypes import FLOAT32, INT64, Array, DType
from conformance.core.tensor_specs import TensorSpec
from conformance.sampling.choices import SEED_COUNT, Chooser, Engine
from conformance.sampling.values import STRESS_RANGES, ValueRanges, clip_ranges_to_dtype


class Scale(IntEnum):
    SMALL = 0
    TILED = 1  # dimensions near tile and workgroup sizes
    LARGE = 2  # many workgroups, and sums too long for float16
    HUGE = 3  # more than 65,535 workgroups


_MAX_ELEMENTS = {Scale.SMALL: 400, Scale.TILED: 12_000, Scale.LARGE: 70_000, Scale.HUGE: 65_536 * 65}
_SMALL_DIMENSION_WEIGHTS = {1: 3, 2: 3, 3: 3, 4: 3, 5: 2, 6: 1, 7: 1, 8: 2, 9: 1, 12: 1}
_TILE_SIZES = (16, 16, 32, 32, 64, 64, 128, 256, 512, 1024, 2048, 4096)
_TILE_OFFSETS = (0, 0, -1, 1, 4, None)  # None: anywhere in the tile's upper half
_HUGE_TENSOR_PERIOD = 10_007  # prime, so that no likely indexing error reads an equal value
_RANK_WEIGHTS = (2, 6, 8, 8, 8, 3, 1.5, 0.5, 0.5)


@dataclass(frozen=True)
class Call:
    """A generator's result. None omits an input or attribute; False in `outputs` omits an output."""

    inputs: Sequence[Array | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    outputs: int | Sequence[bool] = 1
    captures: Mapping[str, Array] = field(default_factory=dict)  # inputs that graph attributes read by name
    constants: Sequence[int] = ()  # indices of the inputs that must be initializers
    # A graph instead of the single node. It reads `captures`, and its last node gives the outputs.
    nodes: Sequence[Node] = ()


def as_int64(values: Any) -> Array:
    return np.array(values, INT64)


@cache
def _get_dimension_weights(max_size: int) -> list[float]:
    """Returns cumulative weights for sizes 1 to `max_size`. Larger sizes wrap around."""
    weights = [0.0] * max_size
    for size, weight in _SMALL_DIMENSION_WEIGHTS.items():
        weights[(size - 1) % max_size] += weight
    return list(accumulate(weights))


class Draw:
    """A generator's only source of randomness. Shrinking moves each method toward its simplest result.

    `label` names a choice; draws that share a label are numbered in order. `opset`, `dtype` (of the
    operator's main input), `scale` and `allow_empty` are set before the generator runs.
    """

    def __init__(self, chooser: Chooser) -> None:
        self._choose = chooser.choose
        self.opset = 0
        self.dtype: DType = FLOAT32
        self.scale = Scale.SMALL
        self.allow_empty = False  # whether a dimension may be 0
        self.tensor_specs: dict[int, tuple[Array, TensorSpec]] = {}  # by `id(tensor)`
        self._element_count = 1  # the product of the non-zero dimensions drawn so far
        self._has_grown = False

    def choice[T](self, *options: T, weights: Sequence[float] | None = None, label: str) -> T:
        """The first option is the simplest."""
        count = len(options)
        if weights is None:
            return options[self._choose(label, count, lambda engine: engine.draw_index(count))]
        cumulative = list(accumulate(weights))
        return options[self._choose(label, count, lambda engine: engine.draw_weighted_index(cumulative))]

    def boolean(self, probability: float = 0.5, *, label: str) -> bool:
        """False is the simplest."""
        return bool(self._choose(label, 2, lambda engine: engine.draw_boolean(probability)))

    def optional[T](self, value: T, probability: float = 0.5, *, label: str) -> T | None:
        return value if self.boolean(probability, label=label) else None

    def flag(self, *, label: str) -> int | None:
        """Draws an optional attribute that is 0 or 1."""
        return self.choice(None, 1, 0, weights=(2, 3, 1), label=label)

    def integer(self, low: int, high: int, *, label: str) -> int:
        """Both bounds are inclusive. The value nearest to zero is the simplest, then positive before negative."""
        count, simplest = high - low + 1, min(max(low, 0), high)
        offset = self._choose(label, count, lambda engine: engine.draw_index(count))
        return simplest + offset if simplest + offset <= high else high - offset

    def integers(self, count: int, low: int, high: int, *, label: str) -> list[int]:
        return [self.integer(low, high, label=label) for _ in range(count)]

    def permutation(self, count: int, *, label: str) -> list[int]:
        remaining = list(range(count))
        return [remaining.pop(self.integer(0, len(remaining) - 1, label=label)) for _ in range(count)]

    def axis(self, rank: int, *, negative: bool = True, label: str) -> int:
        axis = self.integer(0, rank - 1, label=label)
        return axis - rank if negative and self.boolean(0.35, label=f"{label}.is_negative") else axis

    def axes(self, rank: int, min_count: int = 0, *, negative: bool = True, label: str) -> list[int]:
        """Draws distinct axes, in any order."""
        axes = self.permutation(rank, label=label)[: self.integer(min_count, rank, label=f"{label}.count")]
        return [
            axis - rank if negative and self.boolean(0.3, label=f"{label}.is_negative") else axis
            for axis in axes
        ]

    def rank(self, min_rank: int = 0, max_rank: int = 8, *, label: str) -> int:
        min_rank = max(min_rank, min(max_rank, int(self.scale > Scale.SMALL)))
        weights = _RANK_WEIGHTS[min_rank : max_rank + 1]
        return self.choice(*range(min_rank, max_rank + 1), weights=weights, label=label)

    def dimension(self, *, empty: bool = True, max_size: int = 12, label: str) -> int:
        """Draws a small dimension. Its upper bound falls as the product of the earlier ones grows."""
        if empty and self.allow_empty and self.boolean(0.3, label=f"{label}.is_empty"):
            return 0
        capacity = _MAX_ELEMENTS[Scale.SMALL] // self._element_count
        max_size = min(max_size, max(2 if self._element_count < 100_000 else 1, capacity))
        size = 1 + self._choose(
            label, max_size, lambda engine: engine.draw_weighted_index(_get_dimension_weights(max_size))
        )
        self._element_count *= size
        return size

    def dimensions(self, count: int, *, empty: bool = True, grow: bool = True, label: str) -> list[int]:
        """Above `Scale.SMALL`, the first call with `grow` makes one to three of its dimensions large.

        So draw the dimensions that may be large in one call, after all others. Their product is bounded.
        """
        # A random order, so that the last axis does not always get the smallest upper bound.
        order = self.permutation(count, label=f"{label}.order") if count > 3 else range(count)
        sizes = [0] * count
        for axis in order:
            sizes[axis] = self.dimension(empty=empty, label=label)
        if grow and count and self.scale > Scale.SMALL and not self._has_grown:
            self._has_grown = True
            axes = self.permutation(count, label=f"{label}.large_axis")
            axes = axes[: self.integer(1, min(count, 3), label=f"{label}.large_axis_count")]
            for axis in axes:
                fill = self.scale > Scale.TILED and axis == axes[-1]
                sizes[axis] = self._grow_dimension(sizes[axis], fill=fill, label=f"{label}.large_size")
        return sizes

    def _grow_dimension(self, size: int, *, fill: bool, label: str) -> int:
        """Returns a replacement for `size`: near a tile size or, with `fill`, near the scale's element limit."""
        other_elements = self._element_count // max(size, 1)
        capacity = max(_MAX_ELEMENTS[self.scale] // other_elements, 1)

        def sample_size(engine: Engine) -> int:
            tiles = (
                [capacity + 1] if fill else [tile for tile in _TILE_SIZES if tile <= capacity] or [capacity]
            )
            tile = tiles[engine.draw_index(len(tiles))]
            offset = _TILE_OFFSETS[engine.draw_index(len(_TILE_OFFSETS))]
            return max(tile - 1 + (-engine.draw_index(tile // 2 + 1) if offset is None else offset), 0)

        size = 1 + self._choose(label, capacity + 6, sample_size)
        self._element_count = other_elements * size
        return size

    def shape(
        self, min_rank: int = 0, max_rank: int = 8, *, empty: bool = True, grow: bool = True, label: str
    ) -> list[int]:
        rank = self.rank(min_rank, max_rank, label=f"{label}.rank")
        return self.dimensions(rank, empty=empty, grow=grow, label=label)

    def broadcastable_shape(self, shape: Sequence[int], *, label: str) -> list[int]:
        """Draws a shape that broadcasts to `shape`. `shape` itself is the simplest."""
        if not self.boolean(0.55, label=f"{label}.is_broadcast"):
            return list(shape)
        if self.boolean(label=f"{label}.has_lower_rank"):
            shape = shape[self.integer(0, len(shape), label=f"{label}.dropped_axes") :]
        return [1 if self.boolean(0.4, label=f"{label}.is_one") else size for size in shape]

    def tensor(
        self,
        shape: Sequence[int],
        dtype: DType | None = None,
        values: ValueRanges = STRESS_RANGES,
        *,
        label: str,
    ) -> Array:
        """Draws a read-only tensor. A reproducer stores it as a tensor spec if it is used unchanged."""
        dtype = self.dtype if dtype is None else dtype
        ranges, weights = clip_ranges_to_dtype(values, dtype)
        distribution, low, high, _ = self.choice(*ranges, weights=weights, label=f"{label}.range")
        tensor_count = len(self.tensor_specs)
        if distribution == "ramp":  # offset, so that two ramps differ
            low = min(low + 10 * tensor_count, (low + high) // 2)
        tensor_spec = TensorSpec(distribution, low, high, self.seed(label=f"{label}.seed") + tensor_count)
        if self.scale == Scale.HUGE and math.prod(shape) > _MAX_ELEMENTS[Scale.LARGE]:
            tensor_spec = replace(tensor_spec, period=_HUGE_TENSOR_PERIOD)
        return self.make_tensor(tensor_spec, shape, dtype)

    def make_tensor(self, tensor_spec: TensorSpec, shape: Sequence[int], dtype: DType) -> Array:
        """Makes no choice, but remembers the spec for `get_tensor_specs`."""
        tensor = tensor_spec.make_tensor(shape, dtype)
        self.tensor_specs[id(tensor)] = tensor, tensor_spec
        return tensor

    def get_tensor_specs(self, tensors: Mapping[str, Array]) -> dict[str, TensorSpec]:
        """Returns the specs of those `tensors` that were drawn here and are unchanged."""
        return {
            name: self.tensor_specs[id(x)][1] for name, x in tensors.items() if id(x) in self.tensor_specs
        }

    def seed(self, *, label: str) -> int:
        return self._choose(label, SEED_COUNT, lambda engine: engine.draw_seed())

    def random_generator(self, *, label: str) -> np.random.Generator:
        """For bulk values with their own structure, such as distinct indices."""
        return np.random.default_rng(self.seed(label=label))

    def is_within_size_limit(self, *dimensions: int) -> bool:
        """Returns whether a derived shape, such as an output's, is small enough for this case's scale."""
        return math.prod(dimensions) <= max(4 * _MAX_ELEMENTS[self.scale], 20_000)
