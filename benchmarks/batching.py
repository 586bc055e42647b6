"""Counts the published findings that a merged graph would hide. It exits 1 if there is one.

usage: python -m benchmarks.batching reports/ort-webgpu-0.6.0
"""

import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any, cast

from benchmarks.workarounds import get_target
from conformance import Case, load_report
from conformance.core.verdicts import DIVERGENCES
from conformance.execution.executor import CaseExecutor
from conformance.execution.worker import Worker
from conformance.processes.supervisor import ProcessTerminated
from conformance.reports.reproducers import read_reproducer
from conformance.targets import prepare_target
from conformance.targets.protocol import RunRequest

_COPY_COUNT = 4  # the case's neighbours in the graph are copies, so that they have its opsets
_HIDDEN = "hidden"


def run_merged(executor: CaseExecutor, case: Case) -> str:
    requests = [RunRequest(case.serialized, case.feeds, case.optimize)] * _COPY_COUNT
    results = cast(Any, executor.target).run_batch(requests)
    references = executor.compute_references(case)
    if None in results or references.run_count > 1:  # as `CaseExecutor.run_and_classify` decides
        return "run alone"
    if all(
        len(result.cpu_nodes) < len(case.nodes)
        and references.classify_outputs(result.outputs).verdict in DIVERGENCES
        for result in results
    ):
        return "fail when merged"
    return _HIDDEN if executor.evaluate(case).verdict in DIVERGENCES else "pass alone too"


def main(directory: Path) -> bool:
    report, counts = load_report(directory / "findings.json"), Counter[str]()
    with closing(Worker(prepare_target(get_target(report)))) as worker:
        for finding in report.findings:
            case = read_reproducer(directory / str(finding.reproducer))
            try:
                outcome = "have a history" if case.history else worker.call(run_merged, case)
            except ProcessTerminated:
                outcome = "run alone"
            counts[outcome] += 1
            if outcome == _HIDDEN:
                print(f"{finding.reproducer}: {outcome}", flush=True)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"{directory.name}, {counts.total()} findings: {summary}")
    return _HIDDEN in counts


if __name__ == "__main__":
    from benchmarks import batching  # the worker imports `run_merged` by its module's name

    sys.exit(batching.main(Path(sys.argv[1])))
