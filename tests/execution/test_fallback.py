"""Graphs that a target runs partly on its CPU provider."""

from types import SimpleNamespace

import numpy as np
import pytest

from conformance.core.case import Case, Node
from conformance.execution.executor import CaseExecutor
from conformance.operators.interpreter import evaluate_case
from conformance.targets.protocol import PlacedNode

SATURATED_PRODUCT = 131_068  # of eight terms of 255 * 127 on x86 without VNNI; the exact sum is 259,080


@pytest.mark.parametrize(("cpu_op", "expected"), [("MatMulInteger", "fallback"), ("Neg", "value")])
def test_a_product_that_saturates_on_the_cpu_is_not_a_gpu_fault(cpu_op, expected):
    nodes = (Node("MatMulInteger", ("a", "b"), ("product",)), Node("Neg", ("product",), ("y",)))
    inputs = {"a": np.full((1, 8), 255, np.uint8), "b": np.full((8, 1), 127, np.int8)}
    session = SimpleNamespace(
        cpu_nodes=[PlacedNode(cpu_op)], run=lambda feeds: [np.int32([[-SATURATED_PRODUCT]])]
    )
    executor = CaseExecutor(SimpleNamespace(load=lambda model, optimize: session))
    assert executor.evaluate(Case("graph", nodes, inputs, ("y",), {"": 17})).verdict == expected


@pytest.mark.parametrize(
    ("cpu_nodes", "error_ratio", "expected"),
    [([PlacedNode("Exp")], 1.5, "fallback"), ([PlacedNode("Exp")], 3, "value"), ([], 1.5, "value")],
)
def test_the_cpu_provider_and_the_gpu_may_each_use_the_tolerance(cpu_nodes, error_ratio, expected):
    nodes = (Node("Exp", ("x",), ("power",)), Node("Neg", ("power",), ("y",)))
    case = Case("graph", nodes, {"x": np.float32([9])}, ("y",), {"": 17})
    (bounds,) = evaluate_case(case)
    session = SimpleNamespace(
        cpu_nodes=cpu_nodes, run=lambda feeds: [np.float32(bounds.value + error_ratio * bounds.error)]
    )
    executor = CaseExecutor(SimpleNamespace(load=lambda model, optimize: session))
    assert executor.evaluate(case).verdict == expected


def make_graph_with_unsupported_convolution():
    """ONNX Runtime's CPU kernel rejects a zero point for each channel."""
    nodes = (Node("ConvInteger", ("x", "w", "", "zero"), ("sum",)), Node("Neg", ("sum",), ("y",)))
    inputs = {"x": np.ones((1, 1, 1), np.uint8), "w": np.ones((2, 1, 1), np.uint8), "zero": np.uint8([0, 1])}
    return Case("graph", nodes, inputs, ("y",), {"": 17})


@pytest.mark.parametrize(
    ("cpu_op", "is_cpu_alive", "expected"),
    [
        ("ConvInteger", True, "fallback"),
        ("Neg", True, "error"),
        ("ConvInteger", False, "fallback"),
        ("Neg", False, "error"),
        ("FusedNeg", False, "fallback"),
    ],
)
def test_a_failure_of_the_cpu_provider_is_not_a_gpu_fault(cpu_op, is_cpu_alive, expected):
    def run(feeds):
        raise RuntimeError("a kernel failed")

    session = SimpleNamespace(cpu_nodes=[PlacedNode(cpu_op)], run=run)
    executor = CaseExecutor(SimpleNamespace(load=lambda model, optimize: session))
    assert executor.evaluate(make_graph_with_unsupported_convolution(), is_cpu_alive).verdict == expected
