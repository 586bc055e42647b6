"""Conditions: statements about a case under which a fault occurs.

Known-failure files store conditions as text, so the syntax and meaning must not change. A condition is either a
feature, such as `optimised` or format 1's `rank>=3`, or a comparison of named quantities, with spaces around its
operators: `group > 1`, `W.shape[1] % 3 == 0`, `mode == 'cubic'`, `query.shape[1] > local_window_size`.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

type Features = frozenset[str]
type Quantities = Mapping[str, Any]  # a feature that holds is a key with the value True

COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt}
_COMPARISON = re.compile(r"(\S+)(?: % (\S+))? (==|!=|<|>) ('.*'|\S+)", re.DOTALL)
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")
# Format 1 features that the simplest case has too, so surviving shrinking does not show that they matter.
_DEFAULT_FEATURE = re.compile(
    r"type float32|<=|is not set|is a scalar|has one element|last side is|=0$|opset is usual"
)
_THRESHOLD_FEATURE = re.compile(r"(.*(?:>=|<=|>|reaches ))(\d[\d.e^]*)")


class Condition(NamedTuple):
    """`left [% modulus] comparison right`, or the feature `left`. An operand is a literal or a quantity's name."""

    left: str
    comparison: str = ""
    right: str = ""
    modulus: str = ""

    def __str__(self) -> str:
        modulus = f" % {self.modulus}" if self.modulus else ""
        return f"{self.left}{modulus} {self.comparison} {self.right}" if self.comparison else self.left

    @property
    def names(self) -> list[str]:
        """The quantities that it refers to."""
        return [
            text for text in (self.left, self.modulus, self.right) if text and _parse_literal(text) is None
        ]

    def holds_for(self, quantities: Quantities) -> bool:
        """False if a quantity is undefined, as `B.rank` is when B is omitted."""
        if not self.comparison:
            return quantities.get(self.left) is True
        left, right = (_get_operand(text, quantities) for text in (self.left, self.right))
        try:
            if self.modulus:
                left = left % _get_operand(self.modulus, quantities) if isinstance(left, int) else None
            return left is not None and right is not None and bool(COMPARISONS[self.comparison](left, right))
        except (TypeError, ZeroDivisionError):
            return False


@lru_cache(maxsize=4096)
def parse_condition(text: str) -> Condition:
    match = _COMPARISON.fullmatch(text)
    return Condition(match[1], match[3], match[4], match[2] or "") if match else Condition(text)


def evaluate_condition(text: str, quantities: Quantities) -> bool:
    return parse_condition(text).holds_for(quantities)


def format_literal(value: str | float) -> str:
    if isinstance(value, str):
        return f"'{value}'"
    return "0" if value == 0 else repr(value).removesuffix(".0")  # never "-0"


@lru_cache(maxsize=4096)
def _parse_literal(text: str) -> str | float | None:
    if text.startswith("'"):
        return text[1:-1]
    match = _NUMBER.fullmatch(text)
    return None if match is None else float(text) if any(match.groups()) else int(text)


def _get_operand(text: str, quantities: Quantities) -> Any:
    literal = _parse_literal(text)
    return quantities.get(text) if literal is None else literal


def remove_default_features(features: Features) -> Features:
    return frozenset(feature for feature in features if not _DEFAULT_FEATURE.search(feature))


def remove_implied_conditions(conditions: Collection[str]) -> list[str]:
    """Removes the format 1 features that others imply, such as `rank>=1` beside `rank>=3`."""
    strongest: dict[str, tuple[float, str]] = {}
    for condition in conditions:
        parts = _THRESHOLD_FEATURE.fullmatch(condition)
        subject, bound = (parts[1], float(parts[2].replace("2^31", "2e9"))) if parts else (condition, 0)
        ranked = (-bound if "<=" in subject else bound, condition)
        strongest[subject] = max(strongest.get(subject, ranked), ranked)
    kept = [condition for _, condition in strongest.values()]
    subjects = {re.split(r"[<>=]| is (?!set)", condition)[0] for condition in kept}
    return sorted(c for c in kept if not (c.endswith(" is set") and c.removesuffix(" is set") in subjects))
