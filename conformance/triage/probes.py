"""Selects the fresh cases that test a rule. It executes none, so a worker process can do it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import NamedTuple

from conformance.core.case import Case
from conformance.core.conditions import Quantities
from conformance.operators.registry import Operator
from conformance.triage.failing_case import TracedCase
from conformance.triage.failures import FailureSignature
from conformance.triage.features import extract_features
from conformance.triage.quantities import compute_quantities
from conformance.triage.rules import MAX_SAMPLE_SIZE, Rule, Sample, list_rival_rules, matches_rule
from conformance.triage.variants import draw_fresh_case, draw_single_change, draw_variant, is_defined

EXTRA_PROBE_SHARE = 0.4  # added to a round, for cases that decide between rules or have a masked feature
_MAX_UNMASKING_PROBES = 6
_CANDIDATES_PER_CASE = 10  # generated, to find one that a round needs
_MAX_REJECTED_CANDIDATES = 80  # consecutive ones, which end a round
_NEAR_COPY_SHARE = 0.5  # of the candidates
_FRESH_SHARE = 0.3  # of the other candidates; the rest are variants of failing samples


class Probe(NamedTuple):
    traced: TracedCase
    quantities: Quantities | None = None  # if they have been computed


def describe_cases(cases: Sequence[Case], operator: str) -> list[Quantities]:
    return [compute_quantities(case, operator, with_outputs=case.size <= MAX_SAMPLE_SIZE) for case in cases]


@dataclass(frozen=True)
class ProbeSelector:
    signature: FailureSignature
    entry: Operator | None
    rule: Rule
    other_rules: Sequence[Rule]  # of other bugs
    anchor: Sample
    evidence: Sequence[Sample]
    bases: Sequence[TracedCase]  # failing cases that match `rule`
    masked_features: frozenset[str]
    count: int
    max_size: int
    elements_per_cost: int
    random: Random

    def select_probes(self) -> tuple[list[Probe], frozenset[str]]:
        """Returns the probes, and the masked features that none of them has."""
        masked, probes, remaining = set(self.masked_features), [], self.count * (1 + EXTRA_PROBE_SHARE)
        for probe in self._iter_probes(masked):
            probes.append(probe)
            if (remaining := remaining - 1 - probe.traced.case.size // self.elements_per_cost) < 0:
                break  # the round's budget could execute no more
        return probes, frozenset(masked)

    def _iter_probes(self, masked_features: set[str]) -> Iterator[Probe]:
        """Yields cases that match the rule, and neighbours that violate exactly one of its conditions.

        It prefers values that the conditions' quantities have not had yet, and avoids other bugs' rules. It adds
        the cases that decide between the rule and another that fits the samples equally well, and those outside
        the rule that have one of `masked_features`, which it then removes.
        """
        rule, count, operator = self.rule, self.count, self.signature.operator
        quotas: dict[tuple[int, ...], int] = {(index,): count // 2 // len(rule) for index in range(len(rule))}
        remaining = Counter({**quotas, (): count - sum(quotas.values())})
        names = [name for condition in rule for name in condition.names]
        unmask_count = 0
        seen: Counter[tuple[object, ...]] = Counter()
        # Computing the outputs is most of a candidate's cost.
        input_names = compute_quantities(self.bases[0].case, operator, with_outputs=False)
        needs_outputs = any(name not in input_names for name in names)
        rivals = [
            rival
            for rival in list_rival_rules(rule, self.anchor, self.evidence)
            if needs_outputs or all(name in input_names for each in rival for name in each.names)
        ]
        candidates = self._iter_candidates(lambda: remaining.total() > remaining[()])
        last_yield_index = 0
        for position, (traced, is_near_copy) in enumerate(islice(candidates, count * _CANDIDATES_PER_CASE)):
            if position - last_yield_index > _MAX_REJECTED_CANDIDATES:
                return
            if traced is None or traced.case.size > self.max_size:
                continue
            if not self.signature.is_subject_in(case := traced.case):
                continue
            quantities = (
                describe_cases([case], operator)[0]
                if needs_outputs
                else compute_quantities(case, operator, with_outputs=False)
            )
            violated = tuple(index for index, each in enumerate(rule) if not each.holds_for(quantities))
            if is_near_copy and not violated:  # it would fail as its base did, which is no evidence
                continue
            values = (violated, *(quantities.get(name) for name in names))
            undecided = [rival for rival in rivals if matches_rule(rival, quantities) != bool(violated)]
            is_decisive = len(undecided) < len(rivals)
            is_needed = remaining[violated] > 0 and self.random.random() <= max(0.5 ** seen[values], 0.25)
            can_unmask = violated and masked_features and unmask_count < _MAX_UNMASKING_PROBES
            if can_unmask and (features := masked_features & extract_features(case)):
                masked_features -= features
                unmask_count, is_decisive = unmask_count + 1, True
            if not (is_needed or is_decisive):
                continue
            if is_near_copy and traced.entry is None and not is_defined(case):
                continue
            quantities = quantities if needs_outputs else describe_cases([case], operator)[0]
            is_visible = self.anchor.is_visible_in(quantities)
            if is_visible and not any(matches_rule(other, quantities) for other in self.other_rules):
                remaining[violated] -= is_needed
                seen[values] += 1
                rivals, last_yield_index = undecided, position
                yield Probe(traced, quantities)
            if remaining.total() == 0 and not (rivals or masked_features):
                return

    def _iter_candidates(
        self, needs_neighbours: Callable[[], bool]
    ) -> Iterator[tuple[TracedCase | None, bool]]:
        """Yields each with whether it differs from a failing sample in one respect only."""
        random = self.random
        while True:
            if needs_neighbours() and random.random() < _NEAR_COPY_SHARE:
                yield draw_single_change(random.choice(self.bases), random), True
            elif self.entry is not None and random.random() < _FRESH_SHARE:
                yield draw_fresh_case(self.entry, random), False
            else:
                yield draw_variant(random.choice(self.bases), random), False
