"""Hypothesis strategies for valid cases."""

from dataclasses import replace
from functools import lru_cache

from hypothesis import strategies as st
from hypothesis.lowlevel import weighted_booleans

from conformance.core.case import Case
from conformance.generation.cases import generate_case
from conformance.generation.search import MAX_SCALE
from conformance.operators.registry import get_operators, resolve_labels
from conformance.sampling.choices import make_engine_source
from conformance.sampling.hypothesis_engine import HypothesisEngine


@lru_cache(maxsize=4096)
def _get_boolean_strategy(probability: float) -> st.SearchStrategy[bool]:
    return weighted_booleans(p=probability)


def cases(operator: str, *, layers: bool = False) -> st.SearchStrategy[Case]:
    """Returns a strategy for cases of `operator`, from the generator that `conformance run` uses.

    Hypothesis makes every choice of shape, attribute, dtype and value range, so it can shrink and target them.
    `layers` adds layers of real models, which keep their realistic sizes when they shrink.
    """
    entry = replace(get_operators()[resolve_labels([operator])[0]], uses_layers=layers)

    @st.composite
    def draw_case(draw: st.DrawFn) -> Case:
        engine = HypothesisEngine(lambda probability: draw(_get_boolean_strategy(probability)))
        return generate_case(entry, make_engine_source(engine), max_scale=MAX_SCALE).case

    return draw_case()
