"""Layer generators: their schedule, their validity and the huge cases made from them."""

import pickle
from random import Random

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from conformance import Verdict
from conformance.casefile import read_cases, validate_case, write_case
from conformance.generation.cases import GENERATOR_KEY, SCALE_KEY, generate_case
from conformance.generation.stream import HUGE_CASE_INDEX, generate_cases
from conformance.generation.tiling import extract_tile_outputs, repeat_batch
from conformance.operators.interpreter import evaluate_case
from conformance.operators.registry import get_operators
from conformance.sampling.choices import Choice, choose_simplest, make_sampler_source
from conformance.sampling.draw import Scale
from conformance.sweeps.batches import _evaluate_case

OPERATORS = get_operators()
DISPATCH_LIMIT = 65_535 * 64


def generate_one(label, index, seed=0):
    return next(generate_cases(OPERATORS[label], seed, [index]))


def list_scheduled_layers(label):
    indices = [index for index in range(52) if index % 4 in (1, 2)][: len(OPERATORS[label].layers)]
    return list(generate_cases(OPERATORS[label], 0, indices))


def test_no_layer_has_an_empty_graph_as_its_history():
    for label, entry in OPERATORS.items():
        for number in range(1, len(entry.layers) + 1):
            choices = {GENERATOR_KEY: Choice(number, number + 1), ("graph.has_history", 0): Choice(1, 2)}
            case = generate_case(entry, choose_simplest, choices).case
            assert all(earlier.nodes for earlier in case.history), label


def test_every_layer_can_be_sent_to_a_worker():
    for label in OPERATORS:
        for generated in list_scheduled_layers(label):
            assert pickle.loads(pickle.dumps(generated.case)).serialized == generated.case.serialized, label


def test_every_layer_is_among_the_first_cases_and_is_valid():
    for label, entry in OPERATORS.items():
        scheduled = list_scheduled_layers(label)
        assert [generated.choices[GENERATOR_KEY].value for generated in scheduled] == [
            *range(1, len(entry.layers) + 1)
        ]
        for generated in scheduled:
            assert label in generated.case.operator.split("+")
            assert validate_case(generated.case) == [], generated.case.origin


@pytest.mark.parametrize(
    ("label", "fused_ops"),
    [
        ("Conv", {"FusedConv"}),
        ("Erf", {"Gelu", "BiasGelu"}),
        ("Tanh", {"FastGelu"}),
        ("Sigmoid", {"QuickGelu"}),
        ("ReduceMean", {"LayerNormalization", "SimplifiedLayerNormalization", "SkipLayerNormalization"}),
        ("MatMul", {"Gemm", "FusedGemm", "FusedMatMul"}),
        ("MatMulInteger", {"DynamicQuantizeMatMul"}),
        ("Softmax", {"Attention"}),
    ],
)
def test_onnx_runtime_fuses_the_patterns(tmp_path, label, fused_ops):
    options, found = ort.SessionOptions(), set()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    for generated in list_scheduled_layers(label):
        assert generated.case.optimize
        if any(node.attributes.get("to") == onnx.TensorProto.BFLOAT16 for node in generated.case.nodes):
            continue  # the CPU provider has few bfloat16 kernels
        ort.InferenceSession(generated.case.serialized, options, ["CPUExecutionProvider"])
        found |= {node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node}
    assert fused_ops <= found


def test_a_tiled_case_is_huge_and_repeats_the_outputs_of_its_tile():
    for label, entry in OPERATORS.items():
        if next((layer.huge for layer in entry.layers if layer.huge), None) != "tiled":
            continue
        generated = generate_one(label, HUGE_CASE_INDEX)
        tile, doubled = generated.tile, repeat_batch(generated.tile, 2)
        expected = evaluate_case(tile)
        for once, twice in zip(expected, evaluate_case(doubled)):
            repeated = np.concatenate([once.value] * 2) if once.ndim else once.value
            np.testing.assert_allclose(twice.value, repeated, atol=1e-9, err_msg=label)
        largest = max(x.size for x in (*tile.feeds.values(), *expected))
        name = next(iter(tile.feeds))
        assert largest * len(generated.case.inputs[name]) // len(tile.inputs[name]) > DISPATCH_LIMIT, label


def test_one_wrong_element_in_any_repetition_leaves_the_fast_check():
    generated = generate_one("Neg", HUGE_CASE_INDEX)
    (x,), (tile_x,) = generated.case.feeds.values(), generated.tile.feeds.values()
    np.testing.assert_array_equal(extract_tile_outputs(generated.case, generated.tile, [-x])[0], -tile_x)
    assert extract_tile_outputs(generated.case, generated.tile, [-x[1:]]) is None
    for index in (0, x.size // 2, x.size - 1):
        y = -x
        y.flat[index] += 1
        assert extract_tile_outputs(generated.case, generated.tile, [y]) is None


def test_a_huge_case_is_stored_as_a_seed(tmp_path):
    case = generate_one("Relu", HUGE_CASE_INDEX).case
    write_case(case, tmp_path / "huge.jsonc")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2000
    (restored,) = read_cases(tmp_path / "huge.jsonc")
    np.testing.assert_array_equal(*restored.inputs.values(), *case.inputs.values())


def test_lrn_runs_with_even_sizes_and_other_ranks(case_executor):
    overrides = {GENERATOR_KEY: Choice(2, 3), SCALE_KEY: Choice(Scale.SMALL, 3)}
    source = make_sampler_source(Random(0))
    cases = [generate_case(OPERATORS["LRN"], source, overrides).case for _ in range(30)]
    assert {case.inputs["input_0"].ndim for case in cases} >= {2, 3, 5}
    assert {node.attributes["size"] % 2 for case in cases for node in case.nodes if node.op == "LRN"} == {
        0,
        1,
    }
    assert {case_executor.evaluate(case).verdict for case in cases} <= {Verdict.PASS, Verdict.INDETERMINATE}


def test_a_correct_tiled_case_needs_only_the_references_of_its_tile(case_executor, monkeypatch):
    monkeypatch.delattr(type(case_executor), "evaluate")
    generated = generate_one("Sigmoid", HUGE_CASE_INDEX)
    assert _evaluate_case(case_executor, generated.case, generated.tile).verdict == Verdict.PASS


@pytest.mark.parametrize("label", ["ArgMax", "TopK", "Softmax", "LogSoftmax", "ReduceMax"])
def test_every_run_has_a_row_as_long_as_a_vocabulary(case_executor, label):
    cases = (generated.case for generated in list_scheduled_layers(label))
    case = max(cases, key=lambda each: each.inputs["input_0"].shape[-1])
    assert case.inputs["input_0"].shape[-1] > 2**16
    assert case_executor.evaluate(case).verdict == Verdict.PASS
