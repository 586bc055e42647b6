"""`conformance ops`: measures which operators, element types and opsets a target runs on its GPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import groupby, islice
from random import Random

from conformance.core.case import Case
from conformance.core.dtypes import DTYPE_NAMES, DType, get_dtype_name
from conformance.core.text import escape_line, format_count
from conformance.core.verdicts import DIVERGENCES, GPU_VERDICTS, Verdict
from conformance.execution.worker import Worker
from conformance.generation.cases import generate_case
from conformance.operators.registry import Operator, get_operators, resolve_labels
from conformance.pipeline.pipeline import Pipeline
from conformance.pipeline.settings import PipelineSettings
from conformance.sampling.choices import choose_simplest, make_sampler_source
from conformance.sampling.draw import Scale
from conformance.targets.protocol import TargetInfo, TargetSpec

_MAX_CASES_PER_CELL = 4  # a single refusal or failure may depend on an attribute


class Support(StrEnum):
    """Ordered from best to worst."""

    GPU = "gpu"
    FAILS = "fails"
    CPU = "cpu"
    NO = "no"
    UNKNOWN = "unknown"


_LEGEND = (
    "gpu: runs on the GPU   fails: on the GPU, and no case passed   cpu: falls back",
    "no: declined   ?: no valid case   blank: not a type of the operator",
    "Each opset is one at which the operator's definition changes.",
)


@dataclass(frozen=True)
class SupportTable:
    target: TargetInfo
    operators: dict[str, dict[int, dict[str, Support]]]  # by operator, opset and element type
    format: int = 1


def measure_support(
    spec: TargetSpec,
    names: Sequence[str],
    jobs: int | None,
    timeout: float,
    on_progress: Callable[[int, int], None] = lambda done_count, total_count: None,
) -> SupportTable:
    labels = resolve_labels(names) or list(get_operators())
    results = {}

    def measure_operator(worker: Worker, label: str) -> None:
        operator = get_operators()[label]
        results[label] = {
            opset: {
                get_dtype_name(dtype): _measure_cell(worker, operator, opset, dtype)
                for dtype in operator.get_dtypes(opset)
            }
            for opset in sorted(operator.opsets)
        }

    with Pipeline(PipelineSettings(target=spec, jobs=jobs, timeout=timeout, out=None)).open_workers() as pool:
        pool.run_tasks(labels, measure_operator, lambda: on_progress(len(results), len(labels)))
        return SupportTable(pool.info, dict(sorted(results.items())))


def _iter_simple_cases(operator: Operator, opset: int, dtype: DType) -> Iterator[Case]:
    """The simplest case, then small ones of one node that have no empty tensor."""
    restricted = replace(operator, uses_layers=False, explicit_opsets=[opset], explicit_dtypes=[dtype])
    yield generate_case(restricted, choose_simplest).case
    for seed in range(10 * _MAX_CASES_PER_CELL):
        generated = generate_case(restricted, make_sampler_source(Random(seed)))
        case = generated.case
        is_simple = generated.scale == Scale.SMALL and len(case.nodes) == 1 and not case.optimize
        if is_simple and all(x.size for x in case.inputs.values()):
            yield case


def _measure_cell(worker: Worker, operator: Operator, opset: int, dtype: DType) -> Support:
    observed = set()
    for case in islice(_iter_simple_cases(operator, opset, dtype), _MAX_CASES_PER_CELL):
        verdict = worker.evaluate(case).verdict
        if verdict in GPU_VERDICTS - DIVERGENCES:
            return Support.GPU
        if verdict in DIVERGENCES:
            worker.reset_context()  # an earlier case may be the cause
        if verdict == Verdict.FALLBACK and Support.CPU in observed:
            break
        observed.add(Support.FAILS if verdict in DIVERGENCES else _SUPPORT_BY_VERDICT[verdict])
    return min(observed, key=list(Support).index)


_SUPPORT_BY_VERDICT = {
    Verdict.FALLBACK: Support.CPU,
    Verdict.UNSUPPORTED: Support.NO,
    Verdict.INVALID: Support.UNKNOWN,
}


def format_support_table(table: SupportTable) -> Iterator[str]:
    """Consecutive opsets with the same results share a row."""
    used_types = {name for by_opset in table.operators.values() for row in by_opset.values() for name in row}
    types = [name for name in DTYPE_NAMES.values() if name in used_types]
    rows = [["operator", "opsets", *types]]
    for label, by_opset in table.operators.items():
        for i, (results, opsets) in enumerate(groupby(by_opset, key=by_opset.__getitem__)):
            cells = [results.get(name, "").replace(Support.UNKNOWN, "?") for name in types]
            rows.append(["" if i else label, ",".join(map(str, opsets)), *cells])
    widths = [max(map(len, column)) for column in zip(*rows)]
    gpu_operator_count = sum(
        any(Support.GPU in row.values() for row in by_opset.values()) for by_opset in table.operators.values()
    )
    yield escape_line(f"{table.target.name} {table.target.version} on {table.target.adapter}")
    yield ""
    yield from (" ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    yield ""
    yield f"On the GPU for at least one type: {gpu_operator_count} of {format_count(len(table.operators), 'operator')}"
    yield from _LEGEND
