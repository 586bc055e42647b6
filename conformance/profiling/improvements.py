"""Finds the rewrites and options that keep the nodes which force transfers on the GPU, and measures their gain."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace

from conformance.core.dtypes import INT64
from conformance.core.text import format_count
from conformance.execution.worker import Worker
from conformance.models.end_to_end import run_session
from conformance.models.loading import load_model
from conformance.models.random_nodes import replace_random_nodes
from conformance.profiling.schedule import Schedule
from conformance.profiling.trace import analyze_trace
from conformance.reports.fix_results import Transfer, Workaround
from conformance.workarounds.candidates import Candidate, Evaluator
from conformance.workarounds.editing import replace_nodes
from conformance.workarounds.failures import load_node_regions
from conformance.workarounds.patching import Patcher


def _iter_candidates(worker: Worker, evaluator: Evaluator, indices: Sequence[int]) -> Iterator[Candidate]:
    diagnosis, options = evaluator.diagnosis, {"enableInt64": "1"}
    steps = [diagnosis.nodes.steps[index] for index in indices]
    has_int64 = any(each.dtype == INT64 for step in steps for each in step.inputs.values())
    if has_int64 and "enableInt64" not in evaluator.spec.options and evaluator.accepts_options(options):
        yield Candidate(["The session option enableInt64 = 1"], options=options)
    patcher = Patcher(diagnosis, evaluator.check.path)
    plan = patcher.plan_rewrites(worker, load_node_regions(diagnosis, indices), require_gpu=True)
    if plan.replacements:
        model = deepcopy(patcher.proto)
        replace_nodes(model, {name: each.nodes for name, each in plan.replacements.items()})
        yield Candidate(plan.list_changes(), evaluator.save_model(model))


def _count_transfers(worker: Worker, evaluator: Evaluator, candidate: Candidate) -> int | None:
    """In one run; None if the candidate does not run."""
    check, baseline = evaluator.check, evaluator.diagnosis.baseline
    model = baseline.model
    if candidate.path is not None:
        model = load_model(candidate.path, check.directory)
        model, _ = replace_random_nodes(model, check.settings.seed, check.directory)
    with worker.override_options({**candidate.options, "enableProfiling": "1"}):
        session = run_session(
            worker, model, Schedule.from_baseline(baseline).warmup, check.directory, collect_trace=True
        )
    breakdown = analyze_trace(session.trace, -1, {})
    return None if breakdown is None else len(breakdown.transfers)


def find_improvements(
    worker: Worker, evaluator: Evaluator, transfers: Sequence[Transfer]
) -> list[Workaround]:
    """Each has fewer transfers than `transfers`, and passes the full check."""
    baseline, names = evaluator.diagnosis.baseline, {each.node for each in transfers if each.node}
    indices = [i for i in evaluator.diagnosis.nodes.steps if baseline.model.nodes[i].runtime_name in names]
    improvements = []
    for candidate in _iter_candidates(worker, evaluator, indices) if indices else ():
        count = _count_transfers(worker, evaluator, candidate)
        if count is not None and count < len(transfers):
            changes = [
                *candidate.changes,
                f"{format_count(count, 'transfer')} instead of {len(transfers):,}",
            ]
            workaround, _ = evaluator.verify_with_options(worker, replace(candidate, changes=changes))
            improvements += [workaround] if workaround else []
    return sorted(improvements, key=lambda each: each.median_ms or 0)
