"""Every operator has a kernel, a generator, a reference and an error bound, and they agree."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, find, given, settings
from hypothesis import strategies as st

from conformance import Verdict
from conformance.casefile import validate_case
from conformance.core.case import get_operator_label
from conformance.generation.cases import generate_case
from conformance.generation.stream import generate_cases
from conformance.operators import interpreter
from conformance.operators.registry import get_operators
from conformance.sampling.choices import choose_simplest
from conformance.sampling.draw import Scale
from conformance.strategies import cases
from onnx_wgsl import functions, registry

NON_FAILING_VERDICTS = (Verdict.PASS, Verdict.INDETERMINATE, Verdict.DISPUTED)
SEEDED = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}


def test_every_executor_operator_has_a_generator_and_a_definition():
    implemented = {get_operator_label(name, domain) for domain, name in registry.load_implementations()}
    assert implemented - set(get_operators()) == set()


@pytest.mark.parametrize("entry", get_operators().values(), ids=get_operators())
def test_operator(case_executor, entry):
    for opset in entry.opsets:
        key = entry.domain, entry.name, opset
        assert registry.find_implementation(*key) or functions.has_body(*key)
    simplest_case = generate_case(entry, choose_simplest).case
    assert case_executor.evaluate(simplest_case).verdict == Verdict.PASS
    verdicts = Counter()
    for generated in generate_cases(entry, 1, range(32)):
        case = generated.case
        if generated.scale < Scale.HUGE:
            assert validate_case(case) == [], case.origin
            assert len(interpreter.evaluate_case(case)) == len(case.outputs)
            outcome = case_executor.evaluate(case)
            assert outcome.verdict in NON_FAILING_VERDICTS, (case.origin, outcome)
            verdicts[outcome.verdict] += 1
    assert verdicts[Verdict.PASS] >= 26


@settings(max_examples=150, **SEEDED)
@given(st.sampled_from(list(get_operators())).flatmap(cases))
def test_hypothesis_strategies_give_valid_cases(case):
    assert validate_case(case) == []


def test_hypothesis_shrinks_a_strategys_cases():
    case = find(cases("Add"), lambda case: case.size > 3, settings=settings(**SEEDED))
    assert len(case.nodes) == 1
    assert case.size <= 16
