"""The target protocol, on real builds of ONNX Runtime."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import pytest
from runtimes import JSEP, NATIVE, OLD_BUILD, list_cpu_nodes, run_case, start_target

from conformance.core.case import Case, Node
from conformance.core.dtypes import GENERATED_DTYPES, INT4
from conformance.targets.protocol import Declined, RunRequest

X = np.array([1, -2, 3], np.float32)


def make_case(op, inputs, attributes=None, opset=17, **rest):
    return Case.single(op, inputs, attributes, opset=opset, **rest)


@pytest.fixture(scope="module", params=["ort-webgpu", OLD_BUILD, JSEP, NATIVE, f"{NATIVE} firefox"])
def target(request):
    name, _, browser = request.param.partition(" ")
    with start_target(name, browser=browser or None) as target:
        yield target


def test_tensors_round_trip_unchanged(target):
    tensors = [np.arange(6).reshape(2, 3).astype(dtype).T for dtype in GENERATED_DTYPES]
    tensors += [np.array(-0.0, np.float32), np.array([2**53 + 1, -(2**63)]), np.zeros((2, 0), np.int64)]
    tensors.append(np.arange(1_000_003, dtype=np.float32))
    for x in tensors:
        (y,) = run_case(target, make_case("Identity", [x]))
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())


def test_four_bit_inputs_are_packed(target):
    case = make_case("DequantizeLinear", [np.array([1, -8, 7], INT4), np.array(2, np.float32)], opset=21)
    if target.info.version == "1.17.1":
        with pytest.raises(Declined):
            run_case(target, case)
    else:
        assert run_case(target, case)[0].tolist() == [2, -16, 14]


def test_placement_names_only_the_models_own_cpu_nodes(target):
    nodes = (Node("Neg", ("x",), ("y",), name="first"), Node("Det", ("y",), ("z",), name="a (odd) name"))
    mixed = Case("mixed", nodes, {"x": np.eye(2, dtype=np.float32)}, ("z",), {"": 17})
    assert list_cpu_nodes(target, mixed) == [("Det", "a (odd) name")]
    assert list_cpu_nodes(target, make_case("Neg", [X])) == []
    assert list_cpu_nodes(target, make_case("Det", [np.eye(2, dtype=np.float16)])) == [("Det", "")]


def test_placement_of_optimised_models_does_not_depend_on_the_previous_one(target, tmp_path):
    def make_graph(*op_types):
        nodes = tuple(Node(op, (f"x{i}",), (f"x{i + 1}",), name=op) for i, op in enumerate(op_types))
        return Case(
            "graph", nodes, {"x0": np.eye(2, dtype=np.float32)}, nodes[-1].outputs, {"": 17}, optimize=True
        )

    for op_types, cpu_op_types in [
        (["Det"], ["Det"]),
        (["Neg", "Det"], ["Det"]),
        (["Neg", "Shape"], ["Neg", "Shape"]),  # constant-folded
        (["Abs"], []),
    ]:
        case = replace(make_graph(*op_types), declared="static")
        assert list_cpu_nodes(target, make_graph("Neg")) == []
        assert [op for op, _ in list_cpu_nodes(target, case)] == cpu_op_types
        (path := tmp_path / "model.onnx").write_bytes(case.serialized)
        for _ in range(2):
            with closing(target.load(path, optimize=True)) as session:
                assert [node.op for node in session.cpu_nodes] == cpu_op_types


def test_a_graph_that_is_constant_folded_ran_on_the_cpu(target):
    case = make_case("Add", [X, X], constants=frozenset({"input_0", "input_1"}))
    assert list_cpu_nodes(target, case) == []
    assert list_cpu_nodes(target, replace(case, optimize=True)) == [("Add", "")]


@pytest.mark.parametrize(
    "case",
    [
        make_case("Neg", [X], opset=onnx.defs.onnx_opset_version() + 50),
        make_case("Relu", [X.astype(np.int16)]),
        replace(make_case("NoSuch", [X], domain="com.microsoft"), opsets={"": 17, "com.microsoft": 1}),
        Case(
            "graph",
            (
                Node("Neg", ("x",), ("y",)),
                Node("MaxRoiPool", ("y", "rois"), ("z",), {"pooled_shape": [1, 1]}),
            ),
            {"x": np.ones((1, 1, 2, 2), np.float16), "rois": np.zeros((1, 5), np.float16)},
            ("z",),
            {"": 22},
        ),
    ],
    ids=["opset", "type", "operator", "after a GPU node"],
)
def test_what_the_runtime_lacks_is_declined(target, case):
    with pytest.raises(Declined):
        run_case(target, case)


def test_a_failed_run_is_an_error_and_affects_no_other_session(target):
    good = make_case("Neg", [X])
    with closing(target.load(good.serialized, optimize=False)) as session:
        with pytest.raises(RuntimeError, match=r"broadcast|binary op") as raised:
            run_case(target, make_case("Add", [X, X[:2]], declared="none"))
        assert ".cc:" not in str(raised.value)
        assert session.run(good.feeds)[0].tolist() == [-1, 2, -3]


def test_float16_is_correct_or_declined(target):
    case = make_case("Neg", [X.astype(np.float16)])
    for _ in range(2):
        if "shader-f16" not in target.info.features:
            assert not target.info.browser.startswith("Firefox")
            with pytest.raises(Declined, match="--browser firefox" if target.info.browser else "shader-f16"):
                run_case(target, case)
        else:
            assert run_case(target, case)[0].tolist() == [-1, 2, -3]


def test_a_model_with_external_data(target, tmp_path):
    weights = np.arange(600, dtype=np.float32)
    case = make_case("Add", [weights, weights], constants=frozenset({"input_1"}))
    path = tmp_path / "a model.onnx"
    onnx.save(case.to_model(), path, save_as_external_data=True, location="größe #1.bin")
    with closing(target.load(path, optimize=True)) as session:
        assert np.array_equal(session.run(case.feeds)[0], 2 * weights)


def test_a_batch_gives_each_case_its_own_outputs_and_placement(target):
    def run_batch(cases):
        return target.run_batch([RunRequest(case.serialized, case.feeds, case.optimize) for case in cases])

    cases = [
        make_case("Neg", [X], declared="rankOnly"),
        make_case("Det", [np.eye(2, dtype=np.float32)]),
        make_case("Split", [X[:2], np.array([1, 1])], outputs=2, declared="rankOnly"),
        make_case("Add", [X, X], constants=frozenset({"input_1"})),
        make_case("Abs", [X], optimize=True),
    ]
    negated, determinant, split, added, optimized = run_batch(cases)
    assert [[x.tolist() for x in result.outputs] for result in (negated, split, added)] == [
        [[-1, 2, -3]],
        [[1], [-2]],
        [[2, -4, 6]],
    ]
    assert [node.op for node in determinant.cpu_nodes] == ["Det"] and not negated.cpu_nodes
    assert optimized is None
    assert run_batch([*cases, make_case("Add", [X, X[:2]], declared="none")]) == [None] * 6


def test_a_refusal_after_the_provider_took_the_node_is_an_error(target):
    """The messages of these kernels say "not supported" or "not implemented"."""
    if target.info.version == "1.17.1":
        pytest.skip("the build lacks opset 19")
    inputs = [np.ones((1, 1, 8, 8), np.float32), None, np.float32([1, 1, 0.5, 0.5])]
    resize = make_case("Resize", inputs, {"mode": "linear", "antialias": 1}, opset=19)
    pool = make_case("MaxPool", inputs[:1], {"kernel_shape": [3, 3], "ceil_mode": 1, "storage_order": 1})
    with pytest.raises(RuntimeError, match=r"support|NOT implemented"):
        run_case(target, pool if target.info.name == "ort-web-jsep" else resize)


@pytest.mark.parametrize("name", ["ort-webgpu", NATIVE])
def test_session_options_are_applied(name):
    nodes = (
        Node("Neg", ("x",), ("y",), name="forced"),
        Node("Identity", ("y",), ("z",)),
        Node("Abs", ("z",), ("w",), name="also forced"),
        Node("Add", ("i", "i"), ("j",)),
    )
    case = Case("options", nodes, {"x": X, "i": np.array([1])}, ("w", "j"), {"": 17})
    options = {"forceCpuNodeNames": "forced,also forced", "enableInt64": "true", "enableProfiling": "1"}
    with start_target(name, options={**options, "graphOptimizationLevel": "disabled"}) as target:
        session = target.load(case.serialized, optimize=True)
        assert {"forced", "also forced"} == {node.name for node in session.cpu_nodes} - {""}
        assert "Add" not in {node.op for node in session.cpu_nodes}
        session.run(case.feeds)
        operators = {event["args"].get("op_name") for event in session.end_profiling()}
        assert {"Neg", "Identity", "Add"} <= operators


@pytest.mark.parametrize("name", ["ort-webgpu", JSEP])
def test_the_cpu_provider_of_the_same_build(name):
    case = make_case("Neg", [X])
    with start_target(name, options={"executionProvider": "cpu", "enableProfiling": "1"}) as target:
        session = target.load(case.serialized, optimize=True)
        assert (session.cpu_nodes, session.run(case.feeds)[0].tolist()) == ([], [-1, 2, -3])
        providers = {event["args"].get("provider") for event in session.end_profiling()}
        assert providers - {None} == {"CPUExecutionProvider"}


def test_jsep_reports_the_gpu_time_of_each_kernel():
    case = make_case("Neg", [X])
    with start_target(JSEP, options={"enableProfiling": "1"}) as target:
        session = target.load(case.serialized, optimize=True)
        session.run(case.feeds)
        session.run(case.feeds)
        assert [
            event["args"]["op_name"] for event in session.end_profiling() if event["cat"] == "Kernel"
        ] == ["Neg"] * 2


def test_the_plugin_runs_every_node_of_a_history_although_it_fetches_one_output():
    nodes = (Node("Neg", ("x",), ("first",)), Node("Add", ("x", "y"), ("second",)))
    case = Case("graph", nodes, {"x": X, "y": X}, ("first", "second"), {"": 17}, declared="none")
    with start_target("ort-webgpu") as target:
        session = target.load(case.serialized, optimize=False)
        session.run_for_state(case.feeds)
        with pytest.raises(Exception, match="Add"):
            session.run_for_state({"x": X, "y": X[:2]})
