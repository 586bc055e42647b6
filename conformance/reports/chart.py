"""The geometry of the chart of a model's accumulated error, on a logarithmic scale."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from conformance.reports.model_results import ErrorPoint, ModelResults

WIDTH, HEIGHT = 1000, 220
_MIN_EXPONENT, _MAX_EXPONENT = -9, 3


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    point: ErrorPoint
    style: str


@dataclass(frozen=True)
class Chart:
    dots: list[Dot]
    grid_lines: list[tuple[float, str]]  # the y coordinate and label of each


def make_error_chart(model: ModelResults, failing_nodes: Collection[str]) -> Chart:
    """An error of 0 is on the lowest grid line, and an infinite one on the highest."""

    def compute_exponent(error: float) -> float:
        return min(max(math.log10(error), _MIN_EXPONENT), _MAX_EXPONENT) if error > 0 else _MIN_EXPONENT

    max_exponent = max([-5, *(math.ceil(compute_exponent(point.error)) for point in model.errors)])

    def compute_y(exponent: float) -> float:
        return round(HEIGHT * (max_exponent - exponent) / (max_exponent - _MIN_EXPONENT), 1)

    styles = {point.node: "jump" for point in model.jumps} | dict.fromkeys(failing_nodes, "failing")
    dots = [
        Dot(
            round(WIDTH * (index + 0.5) / len(model.errors), 1),
            compute_y(compute_exponent(point.error)),
            point,
            styles.get(point.node, ""),
        )
        for index, point in enumerate(model.errors)
    ]
    exponents = range(_MIN_EXPONENT + 1, max_exponent + 1)
    grid_lines = [(compute_y(exponent), f"1e{exponent}" if exponent else "1") for exponent in exponents]
    return Chart(sorted(dots, key=lambda dot: bool(dot.style)), [(HEIGHT, "0"), *grid_lines])
