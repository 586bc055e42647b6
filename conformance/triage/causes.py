"""A cause: the failures that one bug explains, with its reproducer and conditions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from onnx import GraphProto

from conformance.casefile import dump_inline_case
from conformance.core.case import Case, Node
from conformance.core.conditions import format_literal, parse_condition
from conformance.core.dtypes import INT32, INT64, get_dtype_name
from conformance.reports.model import ConditionSupport, Finding, NodeSummary
from conformance.triage.experiments import Experiment
from conformance.triage.failing_case import Reproducer
from conformance.triage.failures import Failure, FailureSignature
from conformance.triage.rules import Rule, Sample, matches_rule

OPTIMIZER = "optimizer"
_MAX_CONTROL_LENGTH = 4000  # characters
_MAX_SUMMARIZED_VALUES = 8
_RULE_DISTANCE_WEIGHT = 8
_MAX_DIFFERENCE = 1e30  # also stands for an infinite or NaN difference
_PASSING_CASE_COUNT = 4  # for each condition, and inside the rule


@dataclass(eq=False)
class Cause:
    signature: FailureSignature
    reproducer: Reproducer
    conditions: Sequence[str]
    known: str | None = None  # the reason from the known-failure file
    failures: list[Failure] = field(default_factory=list)
    known_note: str = ""  # why it is known, if its failures are outside the entry's conditions
    support: ConditionSupport | None = None
    sibling_operators: list[str] = field(default_factory=list)
    component: str = ""
    passing_cases: list[Case] = field(default_factory=list)  # the nearest neighbour first
    notes: list[str] = field(default_factory=list)
    # Set if the conditions come from experiments. The samples are the reproducer's, then the members'.
    experiment: Experiment | None = None
    samples: list[Sample] = field(default_factory=list)
    failing_variants: list[Sample] = field(default_factory=list)  # of the reproducer

    @property
    def rule(self) -> Rule:
        return tuple(map(parse_condition, self.conditions))

    def set_rule(self, rule: Rule) -> None:
        if rule != self.rule:
            self.conditions, self.support = [str(condition) for condition in rule], None

    def absorb(self, other: "Cause") -> None:
        self.failures += other.failures
        self.samples += other.samples
        self.failing_variants += other.failing_variants
        operators = {*self.sibling_operators, *other.sibling_operators, other.signature.operator}
        self.sibling_operators = sorted(operators - {self.signature.operator})

    def select_passing_cases(self) -> None:
        """Selects the nearest passes that violate each condition, then those that match all conditions."""
        assert self.experiment is not None
        anchor, rule = self.samples[0].quantities, self.rule

        def get_distance(sample: Sample) -> tuple[int, int, int]:
            """By violated conditions, then by how many quantities differ and how far those of the rule do."""
            other = sample.quantities
            distance = sum(anchor.get(name) != other.get(name) for name in anchor.keys() | other.keys())
            for a, b in ((anchor.get(name), other.get(name)) for each in rule for name in each.names):
                if isinstance(a, int | float) and isinstance(b, int | float):
                    distance += round(_RULE_DISTANCE_WEIGHT * math.log1p(min(_MAX_DIFFERENCE, abs(a - b))))
            return sum(not each.holds_for(other) for each in rule), distance, sample.size

        evidence = self.experiment.select_samples(self.samples[0], [])
        passing = sorted((sample for sample in evidence if not sample.is_failing), key=get_distance)
        groups = [
            [s for s in passing if not each.holds_for(s.quantities)][:_PASSING_CASE_COUNT] for each in rule
        ]
        neighbours = sorted(dict.fromkeys(sample for group in groups for sample in group), key=get_distance)
        inside = [sample for sample in passing if matches_rule(rule, sample.quantities)][:_PASSING_CASE_COUNT]
        self.passing_cases = [sample.load_case().case for sample in (*neighbours, *inside)]
        if neighbours:
            self.notes = [_describe_violation(rule, neighbours[0])]

    def to_finding(self, reproducer_key: str) -> Finding:
        case, outcome = self.reproducer.case, self.reproducer.outcome
        candidates = [each for each in self.passing_cases if not each.real_data]
        controls = (dump_inline_case(replace(each, expected={}), _MAX_CONTROL_LENGTH) for each in candidates)
        return Finding(
            operator=self.signature.operator,
            verdict=self.signature.verdict,
            count=sum(failure.count for failure in self.failures) or 1,
            reproducer=reproducer_key,
            conditions=list(self.conditions),
            signature=self.signature.message,
            message=outcome.message,
            nodes=summarize_nodes(case),
            mismatch=outcome.mismatch,
            origin=case.origin,
            size=case.size,
            history=len(case.history),
            confirmed=self.reproducer.confirmed,
            known=self.known,
            notes=[*self.notes, *filter(None, [self.known_note])],
            sibling_operators=self.sibling_operators,
            support=self.support,
            nearest_passing=summarize_nodes(self.passing_cases[0]) if self.passing_cases else [],
            component=self.component,
            controls=list(filter(None, controls)),
            file_cases=sorted(failure.digest for failure in self.failures if failure.digest),
        )


def _describe_violation(rule: Rule, sample: Sample) -> str:
    """A node summary shows neither settings nor most values, so this names what differs."""
    differences = []
    for condition in (each for each in rule if not each.holds_for(sample.quantities)):
        values = {name: sample.quantities.get(name) for name in condition.names}
        is_private = any(isinstance(x, float) for x in values.values()) and sample.load_case().case.real_data
        if condition.comparison and None not in values.values() and not is_private:
            differences += [
                f"{name} == {format_literal(value)}" for name, value in values.items() if value is not None
            ]
        else:
            differences.append(f'"{condition}" false')
    return f"the nearest passing case has {', '.join(dict.fromkeys(differences))}"


def summarize_nodes(case: Case) -> list[NodeSummary]:
    return [summarize_node(case, node) for node in case.nodes]


def summarize_node(case: Case, node: Node) -> NodeSummary:
    def format_input(name: str) -> str:
        x = case.inputs.get(name)
        if x is None:
            return name or "-"
        is_parameter = name != node.inputs[0] and x.dtype in (INT32, INT64) and x.ndim <= 1
        has_values = is_parameter and 0 < x.size <= _MAX_SUMMARIZED_VALUES and not case.real_data
        return f"{get_dtype_name(x.dtype)}{list(x.shape)}" + (f"={x.tolist()}" if has_values else "")

    def format_attribute(value: object) -> str:
        if isinstance(value, GraphProto):
            return f"graph({', '.join(inner.op_type for inner in value.node)})"
        return " ".join(str(value).split())

    attributes = {name: format_attribute(value)[:200] for name, value in node.attributes.items()}
    inputs = list(map(format_input, node.inputs))
    return NodeSummary(node.label, case.opsets.get(node.domain, 1), attributes, inputs)
