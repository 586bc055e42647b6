"""ONNX's official node tests."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from conformance.core.case import Case, Node
from conformance.operators import interpreter

HERE = Path(__file__).parent
# The tests whose inputs and outputs are float32, float16, integer or bool tensors.
CORE_NAMES = (HERE / "onnx-core-node-tests.txt").read_text().split()
# The others, except those with float64 or string inputs or outputs.
EXTENDED_NAMES = (HERE / "onnx-extended-node-tests.txt").read_text().split()
BFLOAT16_RTOL = 2**-6  # as in ONNX's runner


@cache
def load_node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {test.name: test for test in collect_testcases(None)}


def to_arrays(values):
    """Converts tensors, and those in sequences. An empty optional stays None."""
    return [
        to_arrays(x) if isinstance(x, list)
        else numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto)
        else None if x is None else np.asarray(x)
        for x in values
    ]  # fmt: skip


def assert_outputs(test, actual_outputs, expected_outputs, masks=None):
    """Compares as ONNX's runner does, at the test's tolerances. `masks` select the elements to compare."""
    for index, (actual, expected) in enumerate(zip(actual_outputs, expected_outputs, strict=True)):
        if expected is None:
            assert actual is None
        elif isinstance(expected, list):
            assert_outputs(test, actual, expected)
        else:
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            rtol = max(test.rtol, BFLOAT16_RTOL) if expected.dtype.name == "bfloat16" else test.rtol
            if expected.dtype.type.__module__ == "ml_dtypes":
                actual, expected = actual.astype(np.float32), expected.astype(np.float32)
            mask = ... if masks is None else masks[index]
            np.testing.assert_allclose(actual[mask], expected[mask], rtol=rtol, atol=test.atol)


def check_backend(test, backend):
    prepared = backend.prepare(test.model)
    for inputs, outputs in test.data_sets:
        assert_outputs(test, prepared.run(to_arrays(inputs)), to_arrays(outputs))


def check_definition(test):
    """The tester's definition gives the official outputs, within its error bound or the test's tolerance."""
    graph = test.model.graph
    opsets = {"": 21} | {opset.domain: opset.version for opset in test.model.opset_import}
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes, names = tuple(map(Node.from_proto, graph.node)), tuple(value.name for value in graph.output)
    for inputs, outputs in test.data_sets:
        feeds = dict(zip((value.name for value in graph.input), to_arrays(inputs)))
        defined = interpreter.evaluate_case(Case(test.name, nodes, weights | feeds, names, opsets))
        expected = to_arrays(outputs)
        assert [(x.dtype, x.shape) for x in defined] == [(x.dtype, x.shape) for x in expected]
        with np.errstate(all="ignore"):
            is_outside_bound = [
                np.abs(x.value.astype(float) - y.astype(float)) > x.error for x, y in zip(defined, expected)
            ]
            assert_outputs(test, [x.value.astype(x.dtype) for x in defined], expected, is_outside_bound)
