"""Schedules triage on the workers: attributes graph failures to nodes, finds causes, and merges siblings."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from conformance.core.conditions import remove_default_features, remove_implied_conditions
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.worker import Worker
from conformance.pipeline.results import ResultStore
from conformance.pipeline.source import CaseSource, TaskRunner
from conformance.reports.known import KnownFailures
from conformance.triage.cause_search import CauseSearch
from conformance.triage.causes import OPTIMIZER, Cause
from conformance.triage.confirmation import is_optimizer_failure
from conformance.triage.failing_case import FailingCase, Reproducer
from conformance.triage.failures import Failure, match_known_failure
from conformance.triage.features import extract_features
from conformance.triage.minimization import isolate_nodes, minimize_failure
from conformance.triage.rules import MAX_CONDITIONS
from conformance.triage.sibling_probes import probe_siblings
from conformance.triage.siblings import merge_sibling_causes
from conformance.triage.trials import ShrinkBudget

_NON_FAILING_BUDGET = ShrinkBudget(trials=10, confirm=False)
_OVERTIME_BUDGET = ShrinkBudget(trials=40, round_size=8, investigations=2, max_history_length=200)
_UNSHRUNK_VERDICTS = (Verdict.FALLBACK, Verdict.UNSUPPORTED)  # unless they fail the run


@dataclass(frozen=True)
class Grouper:
    known: KnownFailures
    shrink: bool
    deadline: float  # of a campaign, on the monotonic clock; after it, triage has a smaller budget

    def triage_failures(self, source: CaseSource, runner: TaskRunner) -> None:
        """Adds a cause to `source.results` for each failure that has none."""
        results = source.results
        if self.shrink and source.isolates_nodes:
            groups = [
                g for g in _group_failures(results) if g[0].signature.verdict in results.failing_verdicts
            ]
            runner.run_tasks(groups, partial(self._attribute_to_nodes, source), lambda: "shrinking")
        groups, finished = _group_failures(results), list[None]()

        def triage_group(worker: Worker, failures: Sequence[Failure]) -> None:
            causes = self._find_causes(source, worker, failures)
            for cause in causes:
                cause.component = OPTIMIZER if is_optimizer_failure(worker, cause.reproducer) else ""
            results.add_causes(causes)
            finished.append(None)

        def get_note() -> str:
            return f"shrinking {min(len(finished) + 1, len(groups))}/{len(groups)}"

        runner.run_tasks(groups, triage_group, get_note)
        if self.shrink and source.generated_operators:
            groups += (sibling_groups := self._find_sibling_failures(source, runner))
            runner.run_tasks(sibling_groups, triage_group, get_note)
        if groups and self.shrink:
            results.causes = _merge_siblings(results.causes, runner)

    def list_causes(self, results: ResultStore) -> list[Cause]:
        """Failures that an interrupt left without triage are grouped as they were found."""
        pending = [cause for group in _group_failures(results) for cause in self._group_by_known_entry(group)]
        return _sort_causes([*results.causes, *pending])

    def _find_sibling_failures(self, source: CaseSource, runner: TaskRunner) -> list[list[Failure]]:
        results, labels = source.results, source.generated_operators
        causes = _sort_causes(results.causes)
        failures: list[Failure] = []

        def probe_cause(worker: Worker, cause: Cause) -> None:
            if time.monotonic() < self.deadline:
                failures.extend(list(probe_siblings(worker, cause, causes, labels)))

        runner.run_tasks(
            [each for each in causes if each.experiment], probe_cause, lambda: "sibling operators"
        )
        return _group_failures(results, failures)

    def _attribute_to_nodes(self, source: CaseSource, worker: Worker, failures: Sequence[Failure]) -> None:
        """Refiles a failing graph under the operators of its smallest failing subgraph.

        A generated graph stays with its generator, which shrinks it better, if that subgraph has its operator.
        Conditions describe one node, so that does not hold for a graph with several nodes of the operator.
        """
        for failure in failures:
            if not any(feature.startswith("with ") for feature in failure.features):
                continue
            failing, signature = failure.load_case(), failure.signature
            if match_known_failure(self.known, signature, failing.case, failure.digest):
                continue
            subgraph = isolate_nodes(worker, source.shrink_budget, failing)
            subject_count = sum(node.label == signature.operator for node in failing.case.nodes)
            if subgraph is not failing.case and (
                failing.entry is None or subject_count > 1 or not signature.is_subject_in(subgraph)
            ):
                isolated = FailingCase(subgraph, failing.outcome, load_history=failing.load_history)
                failure.signature = replace(signature, operator=subgraph.operator)
                failure.load_case = partial(replace, isolated)

    def _find_causes(self, source: CaseSource, worker: Worker, failures: Sequence[Failure]) -> list[Cause]:
        signature, is_overtime = failures[0].signature, time.monotonic() > self.deadline
        if not self.shrink:
            return self._group_by_known_entry(failures)
        if signature.verdict not in source.results.failing_verdicts:
            reproducer = None
            if signature.verdict not in _UNSHRUNK_VERDICTS and not is_overtime:
                failing = failures[0].load_case()
                if failing.entry is not None:
                    reproducer = minimize_failure(worker, _NON_FAILING_BUDGET, failing)
            return self._group_by_known_entry(failures, reproducer)
        budget = _OVERTIME_BUDGET if is_overtime else source.shrink_budget
        search = CauseSearch(
            worker,
            signature,
            self.known,
            budget,
            is_single_bug=signature.identifies_bug(worker.info.name),
            has_generated_cases=bool(source.generated_operators),
            minimize=partial(source.shrink_case, worker, budget),
        )
        return search.find_causes(failures, source.results.list_passes(signature.operator))

    def _group_by_known_entry(
        self, failures: Sequence[Failure], reproducer: Reproducer | None = None
    ) -> list[Cause]:
        """One cause for each known-failure reason, and one for the rest. `reproducer` is the first failure's.

        A cause's conditions are features that all its failures share. They are not tested.
        """
        signature = failures[0].signature
        causes: list[Cause] = []
        groups: dict[str | None, list[Failure]] = {}
        for failure in failures:
            case = failure.load_case().case if self.known.entries else None
            entry = case and match_known_failure(self.known, signature, case, failure.digest)
            groups.setdefault(entry.reason if entry else None, []).append(failure)
        for reason, group in groups.items():
            if reproducer is None or causes:
                failing = group[0].load_case()
                reproducer = Reproducer(failing.case, failing.outcome, None)
            shared = extract_features(reproducer.case).intersection(*(failure.features for failure in group))
            conditions = remove_implied_conditions(remove_default_features(shared))[:MAX_CONDITIONS]
            causes.append(Cause(signature, reproducer, conditions, reason, group))
        return causes


def _group_failures(results: ResultStore, failures: Sequence[Failure] | None = None) -> list[list[Failure]]:
    """Groups `failures`, by default those without a cause, by signature.

    Divergences come first, and of those the largest groups, which take longest. The order is independent of `--jobs`.
    """
    groups = defaultdict(list)
    for failure in results.list_pending_failures() if failures is None else failures:
        signature = failure.signature
        # Other verdicts stay apart by source operator, so that shards group them as a whole run does.
        source_operator = "" if signature.verdict in results.failing_verdicts else failure.source_operator
        key = signature.operator, signature.verdict, signature.message_key
        groups[signature.verdict not in DIVERGENCES, key, source_operator].append(failure)
    return [
        sorted(group, key=lambda f: (f.source_operator != f.signature.operator, f.rank, f.source_operator))
        for _, group in sorted(groups.items(), key=lambda item: (item[0][0], -len(item[1]), item[0]))
    ]


def _merge_siblings(causes: Sequence[Cause], runner: TaskRunner) -> list[Cause]:
    """Only causes with the same verdict and message can merge, so each such group is a task."""
    groups, merged = defaultdict(list), list[Cause]()
    for cause in _sort_causes(causes):
        groups[cause.signature.verdict, cause.signature.message_key].append(cause)
    runner.run_tasks(
        sorted(groups.values(), key=len, reverse=True),
        lambda worker, group: merged.extend(merge_sibling_causes(worker, group)),
        lambda: "grouping",
    )
    return merged


def _sort_causes(causes: Sequence[Cause]) -> list[Cause]:
    return sorted(causes, key=lambda cause: (cause.signature, cause.conditions, cause.reproducer.case.origin))
