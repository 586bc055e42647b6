"""The dimensions and values of real models, from which layer generators draw.

The sizes are those of ResNet, MobileNet, YOLO, ConvNeXt, U-Net, Stable Diffusion, BERT, ViT, GPT-2, Llama,
Qwen, Phi, Gemma, Whisper, wav2vec 2.0 and VITS. A case takes those that fit its scale's element budget.
"""

import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Self

from conformance.core.dtypes import Array, DType
from conformance.sampling.draw import Draw, Scale
from conformance.sampling.graph import GraphBuilder, Operand
from conformance.sampling.values import Range, ValueRanges, make_bounded_ranges

# Just past 65,535 workgroups of 64 invocations.
HUGE_ELEMENT_COUNT = 65_536 * 65
# A huge case repeats a batch of this size. It does not divide 65,535 or a power of two, so an index that
# wraps at a dispatch limit reads a different sample.
TILE_BATCH_SIZE = 7

# Elements of an activation. At `Scale.HUGE` the budget is that of the repeated batch, whose rows are short
# so that there are more than 65,535 of them.
_BUDGETS = {Scale.SMALL: 2_000, Scale.TILED: 12_000, Scale.LARGE: 150_000, Scale.HUGE: 2_000}
# Elements of a weight. That of a huge case bounds the products summed for each of its outputs.
_WEIGHT_BUDGETS = {Scale.SMALL: 10_000, Scale.TILED: 60_000, Scale.LARGE: 750_000, Scale.HUGE: 256}
_MAX_HUGE_CHANNELS = 64

CHANNELS = (
    4,
    8,
    12,
    16,
    24,
    32,
    48,
    64,
    80,
    96,
    128,
    192,
    256,
    320,
    384,
    512,
    576,
    768,
    1024,
    1536,
    2048,
    4096,
)
LENGTHS = (1, 2, 3, 5, 8, 13, 16, 20, 32, 37, 49, 64, 77, 100, 128, 197, 257, 384, 512, 577, 1024, 1500, 4096)
RESOLUTIONS = (2, 4, 5, 7, 8, 10, 13, 14, 16, 19, 20, 26, 28, 32, 40, 56, 64, 80, 112, 128, 160, 224)
VOCABULARY_SIZES = (128_256, 151_936, 200_064, 262_144)  # each exceeds a 16-bit index
HEAD_SIZES = (16, 32, 40, 64, 80, 96, 128, 256)

ACTIVATION_RANGES = ValueRanges(
    (Range("normal", -3, 3, 6), Range("uniform", -1, 1, 2), Range("normal", -24, 24), Range("uniform", 0, 1)),
    (Range("integers", 0, 100),),
)
NORMAL_RANGES = ValueRanges(ACTIVATION_RANGES.floats[:1], ACTIVATION_RANGES.integers)
GAIN_RANGES = make_bounded_ranges(0.5, 1.5)


class Symbol(int):
    """A dimension that exporters declare by name, such as the batch size."""

    name: str

    def __new__(cls, size: int, name: str) -> Self:
        symbol = super().__new__(cls, size)
        symbol.name = name
        return symbol

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (int(self), self.name)


@cache
def _make_weight_ranges(fan_in: int) -> ValueRanges:
    bound = 2.0 ** (2 - (fan_in.bit_length() + 1) // 2)
    return ValueRanges((Range("normal", -bound, bound),), (Range("integers", -128, 255),))


class LayerBuilder(GraphBuilder):
    """What a layer generator builds on. `op` and `domain` name the operator under test."""

    def __init__(self, draw: Draw, opsets: Mapping[str, int], op: str, domain: str) -> None:
        super().__init__(draw, opsets)
        self.op, self.domain = op, domain
        self.budget = _BUDGETS[draw.scale]
        self.weight_budget = _WEIGHT_BUDGETS[draw.scale]
        self.weights: set[str] = set()  # the constants that may be fed at run time instead
        self.symbolic_shapes: dict[str, list[int | str]] = {}
        self.needs_symbols = False  # whether the pattern is fused only if its shapes are symbolic

    def add_operator(self, *inputs: Operand, outputs: int | Sequence[bool] = 1, **parameters: Any) -> str:
        """Adds the operator under test, and returns its first output."""
        return self.add_multi_output_node(self.op, outputs, *inputs, domain=self.domain, **parameters)[0]

    def add_activation(self, tensor: Array, shape: Sequence[int]) -> str:
        """Adds a run-time input. `shape` is that of `tensor`, with its symbols."""
        name = self.add_input(tensor)
        self.symbolic_shapes[name] = [size.name if isinstance(size, Symbol) else size for size in shape]
        return name

    def draw_input(
        self,
        shape: Sequence[int],
        values: ValueRanges = ACTIVATION_RANGES,
        dtype: DType | None = None,
        *,
        label: str = "input",
    ) -> str:
        return self.add_activation(self.draw.tensor(shape, dtype, values, label=label), shape)

    def draw_weight(
        self, shape: Sequence[int], values: ValueRanges | int = 16, dtype: DType | None = None, *, label: str
    ) -> str:
        """An integer for `values` is a fan-in, and gives the values of a trained layer that has it."""
        ranges = _make_weight_ranges(values) if isinstance(values, int) else values
        name = self.add_constant(self.draw.tensor(shape, dtype, ranges, label=label))
        self.weights.add(name)
        return name

    def draw_size(self, sizes: Sequence[int], max_size: float, *, label: str) -> int:
        """Draws one of the ascending `sizes`, up to `max_size` if any is that small. Larger ones are likelier."""
        count = max(bisect(sizes, max_size), 1)
        return self.draw.choice(*sizes[:count], weights=range(count, 2 * count), label=label)

    def draw_batch_size(self) -> int:
        if self.draw.scale == Scale.HUGE:
            return Symbol(TILE_BATCH_SIZE, "batch_size")
        return Symbol(self.draw.choice(1, 2, 3, 4, weights=(5, 3, 1, 1), label="batch_size"), "batch_size")

    def draw_channels(self, max_size: float, *, label: str = "channels") -> int:
        """Draws a usual channel count or, sometimes, a neighbour: a class token, a mask or a pitch added."""
        max_size = min(max_size, _MAX_HUGE_CHANNELS - 2) if self.draw.scale == Scale.HUGE else max_size
        offset = self.draw.choice(0, 1, -1, 2, weights=(14, 3, 2, 1), label=f"{label}.offset")
        return self.draw_size(CHANNELS, max_size, label=label) + offset

    def draw_length(self, max_size: float, *, label: str = "sequence_length") -> int:
        return Symbol(self.draw_size(LENGTHS, max_size, label=label), label)

    def draw_token_shape(self) -> list[int]:
        """Draws [batch, sequence, hidden]."""
        batch = self.draw_batch_size()
        if self.draw.scale != Scale.HUGE and self.draw.boolean(0.3, label="is_sequence_long"):
            length = self.draw_length(self.budget / batch / 8)
            return [batch, length, self.draw_channels(self.budget / batch / length)]
        hidden = self.draw_channels(self.budget / batch / 2)
        return [batch, self.draw_length(self.budget / batch / hidden), hidden]

    def draw_spatial_shape(self, rank: int, max_positions: float) -> list[int]:
        """Draws the length of a signal, or the usually equal dimensions of an image or volume."""
        if rank == 1:
            return [self.draw_length(max_positions)]
        max_size = max_positions ** (1 / rank)
        sizes = [self.draw_size(RESOLUTIONS, max_size, label="resolution")] * rank
        if self.draw.boolean(0.3, label="is_rectangular"):
            sizes[-1] = self.draw_size(RESOLUTIONS, max_size, label="width")
        return [Symbol(size, name) for size, name in zip(sizes, ("depth", "height", "width")[-rank:])]

    def draw_image_shape(self, rank: int = 2) -> list[int]:
        """Draws [batch, channels, *spatial]."""
        batch = self.draw_batch_size()
        channels = self.draw_channels(self.budget / batch / 4**rank)
        return [batch, channels, *self.draw_spatial_shape(rank, self.budget / batch / channels)]

    def draw_activation_shape(self) -> list[int]:
        """Draws the shape of tokens or of feature maps."""
        return (
            self.draw_image_shape() if self.draw.boolean(0.4, label="is_image") else self.draw_token_shape()
        )

    def draw_logits_shape(self) -> list[int]:
        """Draws [batch, vocabulary] for one step of a decoder. Below `Scale.LARGE`, that of a classifier."""
        batch = self.draw_batch_size()
        if self.draw.scale < Scale.LARGE:
            return [batch, self.draw_channels(self.budget / batch)]
        return [batch, self.draw.choice(*VOCABULARY_SIZES, label="vocabulary_size")]

    def draw_head_shape(self) -> list[int]:
        """Draws [batch, heads, sequence, head size], with a sequence short enough for its attention scores."""
        batch, budget = self.draw_batch_size(), 2 * self.budget
        size = self.draw_size(HEAD_SIZES, budget / batch / 16, label="head_size")
        heads = self.draw_size((1, 2, 3, 4, 6, 8, 9, 12, 16), budget / batch / size / 12, label="heads")
        rows = budget / batch / heads
        if self.draw.scale == Scale.HUGE:
            return [batch, heads, Symbol(2, "sequence_length"), size]
        return [batch, heads, self.draw_length(min(rows / size, math.sqrt(rows))), size]
