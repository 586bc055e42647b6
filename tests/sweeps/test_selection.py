"""`--type` and `--opset`, and learning what a target refuses."""

from itertools import chain

import pytest

import conformance
from conformance import UserError, Verdict
from conformance.core.outcome import Outcome
from conformance.generation.constraints import Constraints
from conformance.sweeps.batches import split_batches
from conformance.sweeps.plan import make_plan
from conformance.sweeps.settings import RunSettings


class InProcessWorker:
    """Stands for a worker and its case executor, with a verdict that `is_supported` decides."""

    batch_size = 1
    poisons_buffers = False

    def __init__(self, is_supported=lambda case: True):
        self.is_supported, self.cases = is_supported, []

    def stream(self, function, *arguments):
        return function(self, *arguments)

    def evaluate_batch(self, cases):
        return {}

    def try_run_on_gpu(self, case):
        return None

    def evaluate(self, case):
        self.cases.append(case)
        return Outcome(Verdict.PASS if self.is_supported(case) else Verdict.UNSUPPORTED)


def execute_batches(worker, operator, example_count, selection=Constraints()):  # noqa: B008
    batches = list(split_batches(operator, 0, example_count, 0.25, selection))
    return batches, list(chain.from_iterable(batch.execute(worker) for batch in batches))


@pytest.mark.parametrize(
    ("operator", "element_type", "opset"),
    [
        ("Conv", "float16", 13),
        ("Cast", "int8", 9),
        ("DequantizeLinear", "uint8", 21),
        ("FastGelu", "float16", 14),
    ],
)
def test_both_engines_draw_only_the_selected_type_and_opset(operator, element_type, opset):
    worker = InProcessWorker()
    _, records = execute_batches(
        worker, operator, 48, Constraints(frozenset({element_type}), frozenset({opset}))
    )
    assert {record.engine for record in records} == {"sampler", "hypothesis"}
    assert [(case.element_type, case.opsets[""]) for case in worker.cases] == [(element_type, opset)] * 48


def test_operators_without_the_type_or_opset_are_skipped():
    operators = ["Add", "And", "Gelu", "Upsample"]
    assert make_plan(RunSettings(operators=operators, opsets=[13], source="generated")).generated == [
        "Add",
        "And",
    ]
    plan = make_plan(RunSettings(operators=operators, element_types=["float16"], source="generated"))
    assert sorted(plan.generated) == ["Add", "Gelu", "Upsample"]


def test_the_selection_applies_to_files_and_generated_cases(tmp_path):
    report = conformance.run(op="ReduceMean", type="float16", examples=4, jobs=1, out=tmp_path)
    assert {name: list(results.types) for name, results in report.operators.items()} == {
        "ReduceMean": ["float16"]
    }
    assert len(report.files) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "float17"}, "unknown element type 'float17'"),
        ({"opset": 3}, "must be from 7"),
        ({"opset": "latest"}, "takes version numbers"),
        ({"op": "Gelu", "opset": 13}, "no case matches --op Gelu --opset 13"),
    ],
)
def test_a_bad_selection_is_a_user_error(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        conformance.run(out=tmp_path, **options)


def is_plain_float32_attention(case):
    node = next(node for node in case.nodes if node.op == "GroupQueryAttention")
    has_extras = node.attributes.keys() & {"do_rotary", "softcap", "local_window_size"} or not node.inputs[1]
    return case.element_type == "float32" and not has_extras


def test_later_cases_avoid_what_the_target_refuses_and_can_be_rebuilt():
    worker = InProcessWorker(is_plain_float32_attention)
    (batch,), records = execute_batches(worker, "GroupQueryAttention", 160)
    refusals = [record.verdict == Verdict.UNSUPPORTED for record in records]
    assert sum(refusals[:16]) >= 8
    assert 0 < sum(refusals[80:]) <= 16
    assert [batch.get_case(index).case.serialized for index in range(100, 160)] == [
        case.serialized for case in worker.cases[100:]
    ]
