from pathlib import Path

import numpy as np
import pytest

from conformance.casefile import read_cases
from conformance.core.case import Case
from conformance.core.verdicts import Verdict
from conformance.operators import interpreter
from conformance.oracle.cpu import run_on_cpu
from onnx_wgsl import backend
from onnx_wgsl.errors import InvalidInput

HIDDEN, STEPS = 48, 150


def make_long_lstm(op, gate_order=(0, 1, 2, 3)):
    random = np.random.default_rng(0)
    x = random.normal(size=(STEPS, 1, HIDDEN)).astype("float32")
    w, r = random.integers(-127, 128, (2, 2, HIDDEN, 4, HIDDEN), "int8")
    w, r = w.reshape(2, HIDDEN, -1), r[:, :, gate_order].reshape(2, HIDDEN, -1)
    scale, attributes = np.full(2, 0.003, "float32"), {"hidden_size": HIDDEN, "direction": "bidirectional"}
    if op == "LSTM":
        return Case.single(
            op, [x, *((m * scale[0]).transpose(0, 2, 1) for m in (w, r))], attributes, opset=14
        )
    inputs = [x, w, r, *[None] * 5, *[scale, np.zeros(2, "int8")] * 2]
    return Case.single(op, inputs, attributes, opset=1, domain="com.microsoft")


@pytest.mark.parametrize(("op", "max_tolerance"), [("LSTM", 1e-4), ("DynamicQuantizeLSTM", 0.05)])
def test_a_long_sequence_passes_and_swapped_gates_do_not(case_executor, op, max_tolerance):
    case = make_long_lstm(op)
    assert np.median(interpreter.evaluate_case(case)[0].error) < max_tolerance
    assert case_executor.evaluate(case).verdict == Verdict.PASS
    swapped = run_on_cpu(make_long_lstm(op, (1, 0, 2, 3)))
    assert case_executor.compute_references(case).classify_outputs(swapped).verdict == Verdict.VALUE


def run_step_counter(steps, lengths=None, **attributes):
    """An RNN whose state counts the steps."""
    one = np.ones((1, 1, 1), "float32")
    inputs = [np.ones((steps, 1, 1), "float32"), one, one, None, lengths]
    attributes = {"hidden_size": 1, "activations": ["Relu"], **attributes}
    case = Case.single("RNN", inputs, attributes, opset=14, outputs=2)
    return backend.prepare(case.to_model()).run(list(case.feeds.values()))


def test_more_steps_than_one_dispatch_may_loop():
    y, last = run_step_counter(40_001)
    assert y.ravel().tolist() == list(range(1, 40_002))
    assert last.item() == 40_001


def test_a_reversed_short_sequence_starts_at_its_own_end():
    y, last = run_step_counter(5, np.array([3], "int32"), direction="reverse")
    assert (y.ravel().tolist(), last.item()) == ([3, 2, 1, 0, 0], 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": np.array([4], "int32")}, "sequence_lens"),
        ({"direction": "backward"}, "direction"),
        ({"activations": ["Gelu"]}, "activations"),
        ({"hidden_size": 2}, "R has the shape"),
    ],
)
def test_invalid_input_is_rejected(arguments, message):
    with pytest.raises(InvalidInput, match=message):
        run_step_counter(3, **arguments)


def test_one_element_of_a_quantised_state_may_take_another_level(case_executor):
    (case,) = read_cases(Path(__file__).with_name("lone-flipped-level.jsonc"))
    outcome = case_executor.evaluate(case)
    assert outcome.verdict == Verdict.PASS and outcome.tolerance_ratio < 1
