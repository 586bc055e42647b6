"""Enumerates the conditions from which a rule is built, and assigns each its complexity in nats."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import Any

import numpy as np

from conformance.core.conditions import COMPARISONS, Condition, Quantities, format_literal
from conformance.core.dtypes import Array
from conformance.triage.quantities import HAS_FLOAT16, IS_OUTPUT_VACUOUS

type _Block = tuple[Sequence[Condition], Any]  # with a mask [condition, sample] of the samples that meet each

_DIVISORS = (2, 3, 4, 8, 16, 32, 64)
_FREE_FORM_NAMES = ("equation", "activations")  # differing from one of their many values explains nothing
_MAX_THRESHOLDS = 10  # above the anchor's value, and below it
_FLOAT_THRESHOLDS = sorted(
    {0.0}
    | {sign * float(f"{digit}e{power}") for sign in (1, -1) for digit in (1, 2, 5) for power in range(-6, 5)}
    | {
        sign * bound
        for sign in (1, -1)
        for bound in (1e-30, 1e-15, 65504.0, 2.0**24, 2.0**31, 1e15, 1e19, 1e30)
    }
)
# The first match gives a quantity's complexity. Names that a kernel author would look at first cost least.
_NAME_COSTS = (
    (r"^len\(nodes", 6.0),
    (r"is not constant|not optimised|static shapes", 5.0),
    (r" is omitted|^opset$", 3.6),
    (r" is given", 2.95),
    (r"^input .* differ$|\(inputs\[\*\]\)", 3.7),
    (r"^equation (has|broadcasts)|^ellipsis", 3.3),
    (r" (over|under)flows$|^equation ", 3.0),
    (r"^the kernel |\(pads\.", 3.7),
    (r"\.dtype$|\.rank$", 2.8),
    (r"\.shape\[(0|1|-1|axis)\]$", 3.0),
    (r"\.size$", 3.1),
    (r"\.size\)$|^prod", 3.2),
    (r"\.shape", 3.4),
    (r"\[(0|-1)\]$", 4.0),
    (r"\[\d+\]$", 5.0),
    (r"^len\(", 3.0),
    (r"^max\(abs", 2.9),
    (r"", 2.7),
)
_MAX_TINY_MAGNITUDE = 0.01
_RELATION_COST = 3.0
_MIN_VARIED_SHARE = 0.1
_VALUE_RANGE_COST = 1.0
_EXACT_DIMENSION_COST = 5.0  # kernels branch on divisors and thresholds of a dimension, seldom on one value
# Failing samples derive from a shrunk case, so they are smaller than passing samples whatever the bug is.
_UPPER_BOUND_COST = 8.0
_MAGNITUDE_NAME = re.compile(r"\.shape|\.size|\.rank|^len\(|^max\(")


@cache
def _get_name_cost(name: str) -> float:
    return next(cost for pattern, cost in _NAME_COSTS if re.search(pattern, name))


@lru_cache(maxsize=100_000)
def get_complexity(condition: Condition) -> float:
    names = condition.names
    cost = max(map(_get_name_cost, names))
    if len(names) > 1:
        if all(name.endswith("[-1]") for name in names):  # both describe the same axis
            cost = min(map(_get_name_cost, names)) - 0.1
        return cost + (0.5 if names[0].endswith(".shape") else _RELATION_COST + bool(condition.modulus))
    if condition.modulus:
        return cost + (1.5 if condition.right == "0" else 3.0)
    if not condition.comparison or condition.right.startswith("'"):
        return cost + 0.3 * (condition.comparison == "!=" or condition.right == "'float32'")
    if condition.comparison == "<" and float(condition.right) > 0 and _MAGNITUDE_NAME.search(names[0]):
        return cost + (1.0 if names[0].endswith(".rank") else _UPPER_BOUND_COST)
    if condition.comparison in ("<", ">"):
        return cost + (0.29 if condition.right == "0" else 0.3)
    is_special = condition.right in ("0", "1")
    if condition.comparison == "==" and not is_special and ".shape" in names[0]:
        return cost + _EXACT_DIMENSION_COST
    return cost + {"==": (1.5, 0.2), "!=": (3.0, 0.6)}[condition.comparison][is_special]


def iter_candidates(
    samples: Sequence[Quantities], is_failing: Array, required_count: int
) -> Iterator[tuple[Condition, float, Array]]:
    """Yields the conditions that the first `required_count` samples meet, with their complexities and masks."""
    for (conditions, masks), extra_cost in _iter_blocks(samples, is_failing):
        masks = np.asarray(masks, bool).reshape(len(conditions), len(samples))
        is_useful = masks[:, :required_count].all(axis=1) & ~masks.all(axis=1)
        for index in np.flatnonzero(is_useful).tolist():
            yield conditions[index], get_complexity(conditions[index]) + extra_cost, masks[index]


def _iter_blocks(samples: Sequence[Quantities], is_failing: Array) -> Iterator[tuple[_Block, float]]:
    dimensions, symbols = {}, {}
    for order, (name, value) in enumerate(samples[0].items()):
        values = [sample.get(name) for sample in samples]
        # Of equivalent conditions, the one on an attribute or an earlier input wins.
        extra_cost = order * 1e-4 + _VALUE_RANGE_COST * (isinstance(value, float) and "(" in name)
        if isinstance(value, bool):
            if name not in (IS_OUTPUT_VACUOUS, HAS_FLOAT16):
                yield ([Condition(name)], values), extra_cost
        elif isinstance(value, str | tuple):
            symbols[name] = values
            if isinstance(value, str):
                yield _list_string_conditions(name, values), extra_cost
        else:
            column = _make_column(values)
            for block in _iter_number_conditions(name, column, is_failing, is_integer=isinstance(value, int)):
                yield block, extra_cost
            if isinstance(value, int) and _is_relatable(name) and len(set(values) - {None}) > 1:
                dimensions[name] = column
    for block in (*_iter_relations(dimensions, is_failing), *_iter_symbol_relations(symbols)):
        yield block, 0


def _make_column(values: Sequence[Any]) -> Array:
    """NaN stands for an undefined quantity."""
    try:
        return np.array(values, float)
    except ValueError:  # in a graph, one name can be a string attribute of another operator
        return np.array([x if isinstance(x, int | float) else math.nan for x in values], float)


@cache
def _is_relatable(name: str) -> bool:
    return not re.search(
        r"^opset$|^len\((nodes|outputs)|^max\((abs|.*shape)|shape\[[3-9]|(?<!shape)\[[1-9]", name
    )


@cache
def _are_comparable(first: str, second: str) -> bool:
    """A rank or a length compares only with another, or with an axis."""
    return not re.search(r"\.rank|len\(", first + second) or all(
        re.search(r"\.rank|^len|^(m..\()?ax[ie]s", name) for name in (first, second)
    )


def _list_string_conditions(name: str, values: Sequence[Any]) -> _Block:
    conditions, masks = [], []
    options = sorted({value for value in values if isinstance(value, str)})
    for option in options if len(options) > 1 else ():  # else it only says that the quantity is given
        comparison = "==" if option == values[0] else "!="
        if comparison == "!=" and name in _FREE_FORM_NAMES:
            continue
        conditions.append(Condition(name, comparison, format_literal(option)))
        masks.append([value is not None and COMPARISONS[comparison](value, option) for value in values])
    return conditions, masks


def _iter_number_conditions(
    name: str, column: Array, is_failing: Array, *, is_integer: bool
) -> Iterator[_Block]:
    value, is_defined = float(column[0]), ~np.isnan(column)
    observed = np.unique(column[is_defined]).tolist()
    if len(observed) < 2 or math.isnan(value):
        return
    is_discrete = is_integer or "(" not in name  # a float attribute takes few values
    thresholds = [x for x in observed if abs(x) < 2**53] if is_discrete else _FLOAT_THRESHOLDS
    if is_integer and observed[0] < 0:
        thresholds = sorted({*thresholds, 0.0})
    for comparison, candidates in (
        (">", [x for x in reversed(thresholds) if observed[0] <= x < value]),
        ("<", [x for x in thresholds if value < x <= observed[-1]]),
    ):
        if not is_discrete:
            candidates = [x for x in candidates if _is_value_trigger(name, comparison, x)]
        step = max(len(candidates) // (4 * _MAX_THRESHOLDS), 1)
        bounds = [*candidates[:_MAX_THRESHOLDS], *candidates[_MAX_THRESHOLDS::step]][::-1]
        conditions = [Condition(name, comparison, format_literal(bound)) for bound in bounds]
        yield conditions, COMPARISONS[comparison](column, np.array(bounds)[:, None])
    if not is_discrete or abs(value) >= 2**53:
        return
    conditions, masks = [Condition(name, "==", format_literal(value))], [column == value]
    for other in {0, 1} - {value}:
        conditions.append(Condition(name, "!=", str(other)))
        masks.append(is_defined & (column != other))
    is_divisible = is_integer and value != 0 and _is_relatable(name) and not name.endswith(".rank")
    for divisor in _DIVISORS if is_divisible and observed[-1] < 2**53 else ():
        remainders = column % divisor
        is_congruent = remainders == remainders[0]
        # A remainder that only one failing value has would stand for that value, at a lower cost.
        if remainders[0] == 0 or (is_congruent & is_failing & (column != value)).any():
            conditions.append(Condition(name, "==", str(int(remainders[0])), str(divisor)))
            masks.append(is_congruent)
        conditions.append(Condition(name, "!=", "0", str(divisor)))
        masks.append(remainders > 0)
    yield conditions, masks


def _is_value_trigger(name: str, comparison: str, bound: float) -> bool:
    """A bug needs large values, tiny ones or a sign. That values are moderate only makes its error visible."""
    if name.startswith("max(abs") and bound <= _MAX_TINY_MAGNITUDE:
        return True
    return bound == 0 or (bound if comparison == ">" else -bound) >= 1


def _iter_relations(columns: dict[str, Array], is_failing: Array) -> Iterator[_Block]:
    distinct = {column.tobytes(): name for name, column in reversed(columns.items())}
    anchor = {name: float(columns[name][0]) for name in reversed(distinct.values())}
    pairs = [
        (second, first) if anchor[first] < anchor[second] else (first, second)
        for first, second in combinations(anchor, 2)
        if _are_comparable(first, second)
    ]
    equal = [(a, b) for a, b in pairs if anchor[a] == anchor[b]]
    unequal = [(a, b) for a, b in pairs if anchor[a] != anchor[b]]
    indivisible = [(a, b) for a, b in unequal if anchor[b] > 1 and anchor[a] % anchor[b]]
    for selected, comparison in ((equal, "=="), (unequal, ">"), (unequal, "!="), (indivisible, "%")):
        if not selected:
            continue
        left, right = (np.array([columns[pair[side]] for pair in selected]) for side in (0, 1))
        is_defined = ~np.isnan(left + right)
        with np.errstate(invalid="ignore"):
            masks = np.abs(left % right) > 0 if comparison == "%" else COMPARISONS[comparison](left, right)
        # A relation that holds wherever it is defined only says that both quantities are given.
        is_informative = (is_defined & ~masks).any(axis=1)
        # If a side seldom varies among the failures, the relation stands for a condition on each side.
        support = masks & is_defined & is_failing
        for side in (left, right):
            varied_count = (support & (side != side[:, :1])).sum(axis=1)
            is_informative &= varied_count > _MIN_VARIED_SHARE * support.sum(axis=1)
        indices = np.flatnonzero(is_informative)
        conditions = [
            Condition(a, "!=", "0", b) if comparison == "%" else Condition(a, comparison, b)
            for a, b in map(selected.__getitem__, indices)
        ]
        yield conditions, (masks & is_defined)[indices]


def _iter_symbol_relations(columns: dict[str, list[Any]]) -> Iterator[_Block]:
    """Compares whole shapes, and dtypes."""
    for suffix in (".shape", ".dtype"):
        for left, right in combinations([name for name in columns if name.endswith(suffix)], 2):
            is_equal = columns[left][0] == columns[right][0]
            results = [
                None if a is None or b is None else (a == b) == is_equal
                for a, b in zip(columns[left], columns[right])
            ]
            if False in results:
                yield [Condition(left, "==" if is_equal else "!=", right)], results
