"""Collects evidence for a bug's conditions: variants of its minimal case, and fresh cases that test a rule."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, chain
from random import Random

from conformance.core.case import Case
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.execution.worker import Worker
from conformance.operators.registry import Operator
from conformance.reports.model import ConditionSupport
from conformance.triage.failing_case import FailingCase, Reproducer, TracedCase
from conformance.triage.failures import FailureSignature
from conformance.triage.features import extract_features
from conformance.triage.probes import (
    EXTRA_PROBE_SHARE,
    Probe,
    ProbeSelector,
    describe_cases,
)
from conformance.triage.projection import list_similar_cases
from conformance.triage.rules import MAX_SAMPLE_SIZE, Rule, Sample
from conformance.triage.trials import ShrinkBudget, get_elements_per_cost, get_execution_cost, hash_case
from conformance.triage.variants import (
    draw_fresh_case,
    iter_dimension_sweep,
    iter_explicit_defaults,
    iter_single_changes,
)

MAX_PROBE_SIZE = 12_000  # input elements, unless the reproducer is larger
_MIN_BACKGROUND_COUNT = 20
_MAX_BASE_COUNT = 20
_MAX_LOADED_CASES = 16


class Experiment:
    """The samples of one failure signature. `entry` generates fresh cases of its operator."""

    def __init__(
        self,
        signature: FailureSignature,
        entry: Operator | None,
        budget: ShrinkBudget,
        is_known: Callable[[Case], bool],
    ) -> None:
        self.signature, self.entry = signature, entry
        self.samples: list[Sample] = []
        self.run_failures: list[Sample] = []  # those that no experiment produced
        self.known_samples: list[Sample] = []  # failures that a known-failure entry covers
        # Features of the run's failures that no pass has. A second bug that needs one is masked by the first.
        self.masked_features: frozenset[str] = frozenset()
        self.generated_failures: list[tuple[Sample, FailingCase]] = []  # those that experiments found
        self._budget, self._is_known = budget, is_known
        self._random = Random(signature.operator)
        self._hashes: set[int] = set()
        self._needs_background = True  # without the run's passes, anything unusual looks like a cause

    def make_failing_sample(self, traced: TracedCase) -> Sample:
        (quantities,) = describe_cases([traced.case], self.signature.operator)
        return Sample(quantities, True, lambda: traced, traced.case.size)

    def add_run_results(
        self, worker: Worker, loaders: Sequence[Callable[[], FailingCase]], *, is_failing: bool
    ) -> list[Sample]:
        """The samples do not keep the tensors."""
        self._needs_background &= is_failing or len(loaders) < _MIN_BACKGROUND_COUNT
        samples = []
        for chunk in batched(loaders, _MAX_LOADED_CASES):
            cases = [load_case().case for load_case in chunk]
            descriptions = worker.compute(describe_cases, cases, self.signature.operator)
            for load_case, case, quantities in zip(chunk, cases, descriptions):
                samples.append(Sample(quantities, is_failing, partial(_load_traced, load_case), case.size))
                self._add_sample(samples[-1], case)
        self.run_failures += samples if is_failing else []
        return samples

    def _add_sample(self, sample: Sample, case: Case) -> None:
        self.samples.append(sample)
        if self.masked_features and not sample.is_failing:
            self.masked_features -= extract_features(case)

    def select_samples(self, anchor: Sample, other_rules: Iterable[Rule]) -> list[Sample]:
        """Returns the evidence about `anchor`'s bug, without the failures that `other_rules` explain."""
        rules = list(other_rules)
        return [
            sample
            for sample in self.samples
            if (
                not any(map(sample.matches_rule, rules))
                if sample.is_failing
                else anchor.is_visible_in(sample.quantities)
            )
        ]

    def add_reproducer(self, worker: Worker, reproducer: Reproducer) -> Sample:
        """Adds what shrinking executed, and returns the reproducer's sample."""
        anchor = self.make_failing_sample(TracedCase(reproducer.case))
        if self.signature.verdict == Verdict.VALUE:
            anchor = replace(anchor, error_ratio=reproducer.outcome.error_ratio)
        self.samples.append(anchor)
        self._hashes.update(hash_case(case) for case, _ in reproducer.trials)
        self._add_results(worker, [(Probe(TracedCase(case)), outcome) for case, outcome in reproducer.trials])
        if reproducer.generated is not None and reproducer.generated.entry is not None:
            self.samples.append(self.make_failing_sample(reproducer.generated))
        return anchor

    def vary_reproducer(self, worker: Worker, reproducer: Reproducer, anchor: Sample) -> list[Sample]:
        """Returns the failures that differ from `reproducer` only in explicit defaults, or in one dimension."""

        def execute_cases(cases: Iterable[TracedCase], extra_share: float = 0) -> list[Sample]:
            samples = self._execute_probes(worker, map(Probe, cases), anchor, extra_share)
            return [sample for sample in samples if sample.is_failing]

        base, entry, random = reproducer.generated, self.entry, self._random
        if base is None or base.entry is None:
            base = TracedCase(reproducer.case)
        explicit = iter_explicit_defaults(reproducer.case)
        variants = execute_cases(chain(explicit, iter_dimension_sweep(reproducer.case)))
        execute_cases(iter_single_changes(base, random))
        if entry is not None and self._needs_background:
            self._needs_background = False
            execute_cases((draw_fresh_case(entry, random) for _ in range(4 * self._budget.round_size)), 1)
        if entry is not None and base.entry is None and len(base.case.nodes) == 1:
            similar = worker.compute(list_similar_cases, entry, base.case, Random(random.random()))
            for failing in execute_cases(similar)[:1]:
                execute_cases(iter_single_changes(failing.load_case(), random))
        return variants

    def measure_support(
        self, worker: Worker, rule: Rule, anchor: Sample, other_rules: Sequence[Rule]
    ) -> ConditionSupport | None:
        """Tests `rule` on cases that played no part in fitting it."""
        selector = ProbeSelector(
            self.signature,
            self.entry,
            rule,
            other_rules,
            anchor,
            self.select_samples(anchor, other_rules),
            self._select_bases(rule, anchor),
            self.masked_features,
            self._budget.round_size,
            self._get_max_size(worker, anchor),
            get_elements_per_cost(worker),
            Random(self._random.random()),
        )
        probes, self.masked_features = worker.compute(selector.select_probes)
        samples = self._execute_probes(worker, probes, anchor, EXTRA_PROBE_SHARE)
        counts = Counter((sample.matches_rule(rule), sample.is_failing) for sample in samples)
        matching_count = counts[True, True] + counts[True, False]
        support = ConditionSupport(
            matching_count, counts[True, True], len(samples) - matching_count, counts[False, False]
        )
        return support if samples else None

    def _get_max_size(self, worker: Worker, anchor: Sample) -> int:
        """No probe may cost more than a round."""
        return min(
            max(MAX_PROBE_SIZE, 2 * anchor.size), self._budget.round_size * get_elements_per_cost(worker)
        )

    def _select_bases(self, rule: Rule, anchor: Sample) -> list[TracedCase]:
        max_size = max(MAX_SAMPLE_SIZE // 20, 2 * anchor.size)
        failing = [s for s in self.samples if s.is_failing and s.size <= max_size and s.matches_rule(rule)]
        bases = [
            each.load_case() for each in self._random.sample(failing, min(len(failing), _MAX_BASE_COUNT))
        ]
        return [base for base in bases if base.entry is not None] or bases or [anchor.load_case()]

    def _execute_probes(
        self, worker: Worker, probes: Iterable[Probe], anchor: Sample, extra_share: float
    ) -> list[Sample]:
        def iter_results() -> Iterator[tuple[Probe, Outcome]]:
            remaining = self._budget.round_size * (1 + extra_share)
            max_size = self._get_max_size(worker, anchor)
            for probe in probes:
                case = probe.traced.case
                if case.size <= max_size and (key := hash_case(case)) not in self._hashes:
                    self._hashes.add(key)
                    yield probe, (outcome := worker.evaluate(case, strict=probe.traced.entry is None))
                    if (remaining := remaining - get_execution_cost(worker, case, outcome)) <= 0:
                        return

        with worker.reduce_timeout(self.signature.verdict == Verdict.HANG):
            results = list(iter_results())
        return self._add_results(worker, results)

    def _add_results(self, worker: Worker, results: Sequence[tuple[Probe, Outcome]]) -> list[Sample]:
        """Ignores other verdicts and signatures, known failures, and graphs that lack the operator."""
        signature, samples = self.signature, []
        results = [
            (probe, outcome)
            for probe, outcome in results
            if (outcome.verdict == Verdict.PASS or signature.matches_outcome(outcome))
            and signature.is_subject_in(probe.traced.case)
        ]
        cases = [probe.traced.case for probe, _ in results if probe.quantities is None]
        descriptions = iter(worker.compute(describe_cases, cases, signature.operator) if cases else ())
        for (traced, quantities), outcome in results:
            case, is_failing = traced.case, outcome.verdict != Verdict.PASS
            sample = Sample(quantities or next(descriptions), is_failing, partial(replace, traced), case.size)
            if is_failing and self._is_known(case):
                self.known_samples.append(sample)
                continue
            samples.append(sample)
            self._add_sample(sample, case)
            if is_failing and traced.entry is not None:
                self.generated_failures.append(
                    (sample, FailingCase(case, outcome, traced.entry, traced.choices))
                )
        return samples


def _load_traced(load_case: Callable[[], FailingCase]) -> TracedCase:
    return load_case().traced
