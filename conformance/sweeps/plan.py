"""Selects the cases of a run, and divides them into batches."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

import onnx

from conformance.casefile import BUNDLED_CASES_DIRECTORY, Problem, find_case_files, read_cases
from conformance.core.case import Case
from conformance.core.dtypes import DTYPES_BY_NAME
from conformance.core.errors import UserError
from conformance.core.text import escape_line
from conformance.generation.constraints import Constraints
from conformance.generation.stream import can_select
from conformance.operators.registry import OLDEST_OPSET, get_operators, resolve_labels
from conformance.sweeps.batches import Batch, split_batches
from conformance.sweeps.settings import RunSettings
from conformance.targets import import_target_module
from conformance.targets.protocol import TargetSpec

# By default the operators share this many generated cases, within these bounds for each.
_DEFAULT_CASE_COUNT, _MIN_EXAMPLES, _MAX_EXAMPLES = 20_000, 100, 1000
_TYPE_ALIASES = {"float": "float32", "fp32": "float32", "f32": "float32", "fp16": "float16", "f16": "float16"}


@dataclass(frozen=True)
class Plan:
    file_batches: list[Batch]
    problems: list[Problem]
    generated: list[str]  # operators
    examples: int
    hypothesis_share: float
    constraints: Constraints
    selection: dict[str, Any]

    def iter_generated_batches(self, seed: int) -> Iterator[Batch]:
        for label in self.generated:
            yield from split_batches(label, seed, self.examples, self.hypothesis_share, self.constraints)

    @property
    def case_count(self) -> int:
        file_case_count = sum(len(batch.indices) for batch in self.file_batches) + len(self.problems)
        return file_case_count + self.examples * len(self.generated)


def _get_hypothesis_share(target: TargetSpec) -> float:
    """Half on a slow target, where Hypothesis's own cost does not matter, else a quarter.

    Firefox is slow only without batching, which a climb cannot use: each case depends on the last result.
    """
    is_slow = hasattr(import_target_module(target), "MOST_EXAMPLES")
    return 0.5 if is_slow and target.browser != "firefox" else 0.25


def make_plan(settings: RunSettings, priority_operators: Sequence[str] = ()) -> Plan:
    """Operators in `priority_operators` go first."""
    if settings.paths and settings.source == "generated":
        raise UserError("--source generated runs no files; drop it, or the paths")
    constraints = _make_constraints(settings)
    files = [] if settings.source == "generated" else _read_case_files(settings.paths)
    selected = resolve_labels(settings.operators, also=[entry.operator for _, entry in files])
    labels = [] if settings.paths or settings.source == "cases" else selected or list(get_operators())
    labels = [
        label
        for label in labels
        if label in get_operators() and can_select(get_operators()[label], constraints)
    ]
    max_examples = getattr(import_target_module(settings.target), "MOST_EXAMPLES", _MAX_EXAMPLES)
    examples = settings.examples
    if examples is None:
        examples = min(max(_DEFAULT_CASE_COUNT // max(len(labels), 1), _MIN_EXAMPLES), max_examples)
    files = [item for item in files if not selected or _uses_any_operator(item[1], selected)]
    files = [item for item in files if isinstance(item[1], Problem) or constraints.is_selected(item[1])]
    if not files and not labels:
        raise UserError(_describe_empty_selection(selected, constraints))
    names = sorted({*labels, *(entry.operator for _, entry in files)})
    index, count = settings.shard or (1, 1)
    shard_operators = set(names[index - 1 :: count])
    files = [item for item in files if item[1].operator in shard_operators]
    return Plan(
        file_batches=list(_iter_file_batches(files)),
        problems=[entry for _, entry in files if isinstance(entry, Problem)],
        generated=sorted(
            _interleave_families(shard_operators.intersection(labels)),
            key=lambda label: label not in priority_operators,
        ),
        examples=examples,
        hypothesis_share=_get_hypothesis_share(settings.target),
        constraints=constraints,
        selection={
            **({"types": sorted(constraints.element_types)} if constraints.element_types else {}),
            **({"opsets": sorted(constraints.opsets)} if constraints.opsets else {}),
            "paths": [str(path) for path in settings.paths],
            "source": settings.source,
            "operators": selected,
            "examples": examples if labels else 0,
            "time": settings.seconds,
            "checksum of operators": zlib.crc32(" ".join(names).encode()),
        },
    )


def _make_constraints(settings: RunSettings) -> Constraints:
    names = [_TYPE_ALIASES.get(name, name) for name in map(str.lower, settings.element_types)]
    for name in names:
        if name not in DTYPES_BY_NAME:
            raise UserError(f"--type: unknown element type {name!r}; use one of {', '.join(DTYPES_BY_NAME)}")
    newest_opset = onnx.defs.onnx_opset_version()
    for opset in settings.opsets:
        if not OLDEST_OPSET <= opset <= newest_opset:
            raise UserError(f"--opset must be from {OLDEST_OPSET} to {newest_opset}, not {opset}")
    return Constraints(frozenset(names), frozenset(settings.opsets))


def _describe_empty_selection(operators: Sequence[str], constraints: Constraints) -> str:
    if not constraints.element_types and not constraints.opsets:
        return f"none of the case files has a case of {', '.join(operators)}"
    options = {"--op": operators, "--type": constraints.element_types, "--opset": constraints.opsets}
    return "no case matches " + " ".join(
        f"{name} {','.join(sorted(map(str, values)))}" for name, values in options.items() if values
    )


def _interleave_families(labels: Collection[str]) -> list[str]:
    """Alternates operator families, so that two workers seldom compile the same shader concurrently."""
    families = defaultdict(list)
    for label in sorted(labels):
        families[get_operators()[label].family].append(label)
    return [label for group in zip_longest(*families.values()) for label in group if label]


def _read_case_files(paths: Sequence[Path]) -> list[tuple[Path, Case | Problem]]:
    """Bundled cases get an origin that is the same on every machine."""
    entries = [
        (file, entry)
        for file in find_case_files(paths or [BUNDLED_CASES_DIRECTORY])
        for entry in read_cases(file)
    ]
    if not any(isinstance(entry, Case) or file.is_file() for file, entry in entries):
        # A mistyped path must not replace the last run's report and reproducers.
        raise UserError(
            "; ".join(escape_line(f"{file}: {e.message}") for file, e in entries if isinstance(e, Problem))
        )
    if paths:
        return entries
    return [
        (file, replace(e, origin=e.origin.replace(str(BUNDLED_CASES_DIRECTORY), "cases", 1)))
        for file, e in entries
    ]


def _uses_any_operator(entry: Case | Problem, labels: Sequence[str]) -> bool:
    """A problem whose operator is unknown may hide cases of any."""
    return not entry.operator or any(label in labels for label in entry.operator.split("+"))


def _iter_file_batches(files: Sequence[tuple[Path, Case | Problem]]) -> Iterator[Batch]:
    """A file's cases run in order in one context, since one may depend on the state that another leaves."""
    for _, group in groupby(files, key=lambda item: item[0]):
        if cases := [entry for _, entry in group if isinstance(entry, Case)]:
            yield Batch("", range(len(cases)), file_cases=cases)
