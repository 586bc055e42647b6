import numpy as np
import pytest
from report_samples import make_finding

from conformance.core.case import Case, Node
from conformance.reports.model import InputClass
from conformance.reports.ranking import classify_inputs, rank_findings

X = np.float32([1, 2])


def test_silent_errors_on_ordinary_inputs_rank_first():
    expected = [
        make_finding("Softmax"),
        make_finding("Acos", count=50),
        make_finding("Conv", "crash"),
        make_finding("Add", "error"),
        make_finding("Add", input_class=InputClass.LARGE),
        make_finding("Add", input_class=InputClass.EXTREME),
        make_finding("Add", "error", input_class=InputClass.EMPTY, count=500),
        make_finding("Add", known="old"),
        make_finding("Add", "fallback"),
    ]
    assert rank_findings(reversed(expected)) == expected


@pytest.mark.parametrize(
    ("operator", "inputs", "expected"),
    [
        ("Add", [X, X], "ordinary"),
        ("Add", [X, np.float32([0, -np.inf])], "ordinary"),
        ("Slice", [X, np.int64([0]), np.int64([2**63 - 1])], "ordinary"),
        ("Resize", [X, X[:0], X[:1]], "ordinary"),
        ("Add", [X, X * 100], "large"),
        ("Abs", [X * 1e6], "extreme"),
        ("Abs", [X * np.nan], "extreme"),
        ("Abs", [np.int64([2**40])], "extreme"),
        ("Concat", [X, X[:0]], "empty"),
        ("Attention", [X, X, X, None, X[:0], X[:0]], "ordinary"),
        ("Attention", [X, X[:0], X[:0]], "empty"),
    ],
)
def test_classify_inputs(operator, inputs, expected):
    assert classify_inputs(Case.single(operator, inputs)) == expected


@pytest.mark.parametrize(("start", "expected"), [(1, "ordinary"), (2, "empty")])
def test_a_graph_that_computes_an_empty_tensor_has_empty_inputs(start, expected):
    nodes = (Node("Slice", ("x", "starts", "ends"), ("part",)), Node("Abs", ("part",), ("y",)))
    inputs = {"x": X, "starts": np.int64([start]), "ends": np.int64([2])}
    assert classify_inputs(Case("graph", nodes, inputs, ("y",), {"": 17})) == expected
