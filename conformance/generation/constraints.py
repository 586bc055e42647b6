"""Which generated cases a run wants: those that the user selects, and that the target does not refuse."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from conformance.core.case import Case
from conformance.core.dtypes import get_dtype_name

# Opsets at which runtimes' support ends, in steps coarse enough to learn from a few cases.
_OPSET_THRESHOLDS = (19, 20, 22, 23, 24, 25, 28)


@dataclass(frozen=True)
class Constraints:
    """An empty set constrains nothing."""

    element_types: frozenset[str] = frozenset()  # `--type`
    opsets: frozenset[int] = frozenset()  # `--opset`, of the standard domain
    refused_features: frozenset[str] = frozenset()  # see `extract_support_features`

    def is_selected(self, case: Case) -> bool:
        return (not self.element_types or case.element_type in self.element_types) and (
            not self.opsets or case.opsets[""] in self.opsets
        )

    def is_refused(self, case: Case, operator: str) -> bool:
        return bool(self.refused_features) and not self.refused_features.isdisjoint(
            extract_support_features(case, operator)
        )


UNCONSTRAINED = Constraints()
type ConstraintSource = Callable[[int], Constraints]  # by case index


def get_no_constraints(index: int) -> Constraints:
    return UNCONSTRAINED


def extract_support_features(case: Case, operator: str) -> Iterator[str]:
    """Yields the properties by which runtimes decide whether they run a node of `operator`."""
    opset = case.opsets[""]
    yield from (f"type {case.element_type}", f"opset {opset}")
    yield from (f"opset>={threshold}" for threshold in _OPSET_THRESHOLDS if opset >= threshold)
    for node in case.nodes:
        if node.label != operator:
            yield f"with {node.label}"
            continue
        for name, value in node.attributes.items():
            yield from (f"{name} is set", f"{name}={_summarize_attribute(value)}")
        yield from (f"has output {index}" for index, name in enumerate(node.outputs) if name)
        for index, name in enumerate(node.inputs):
            yield f"has input {index}" if name else f"omits input {index}"
            if (tensor := case.inputs.get(name)) is not None:
                yield f"input {index} is {get_dtype_name(tensor.dtype)}"
                yield f"input {index} has rank {tensor.ndim}"
                yield f"input {index} is {'constant' if name in case.constants else 'fed'}"
                if not tensor.size:
                    yield f"input {index} is empty"


def _summarize_attribute(value: Any) -> str:
    if isinstance(value, str):
        return value
    items = value if isinstance(value, list) else [value]
    if items and isinstance(items[0], int):
        return "negative" if min(items) < 0 else ("0", "1", "more")[min(max(items), 2)]
    return "other"
