"""Static analysis, graph edits, float32 regions and the order of builds. None of these needs a GPU."""

import numpy as np
import onnx
import onnxruntime
import pytest

from conformance.core.case import Node
from conformance.reports.fix_results import Workaround
from conformance.workarounds.builds import find_passing_builds
from conformance.workarounds.editing import publish_model, relax_shape_declarations, replace_nodes
from conformance.workarounds.inference import StaticAnalysis
from conformance.workarounds.precision import PrecisionPlanner
from conformance.workarounds.search import sort_by_cost

INT64, FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


def parse_model(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')


def run_model(model, **feeds):
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def test_only_proven_dimensions_and_ranges_are_reported():
    analysis = StaticAnalysis(
        parse_model("""g(float[n, 3] x, int64[2] ids) => (int64[?, ?] y) <float[5, 3] traced> {
            traced = Relu(x)  indices = NonZero(traced)  y = Transpose(indices)  mixed = Gather(ids, indices)
        }""")
    )
    assert analysis.describe_tensor("traced", FLOAT32, (5, 3)).shape == (None, 3)
    fits = [analysis.describe_tensor(name, INT64, (2, 2)).fits_int32 for name in ("y", "ids", "mixed")]
    assert fits == [True, False, False]


def test_nodes_are_replaced_at_any_depth():
    model = parse_model("""g(bool c, float[1] x) => (float[1] y) {
        a = Neg(x)
        y = If(c) <then_branch = t() => (float[1] b) { b = Neg(a) }, else_branch = e() => (float[1] d) { d = Neg(a) }>
    }""")
    doubling = [Node("Identity", ("x",), ("copy",)), Node("Add", ("copy", "x"), ("a",))]
    replace_nodes(model, {"Neg#0": doubling, "If#1/then_branch/Neg#0": [Node("Mul", ("a", "a"), ("b",))]})
    outputs = [run_model(model, c=np.array(each), x=np.float32([3])).item() for each in (True, False)]
    assert outputs == [36, -6]


def test_relaxed_declarations_repair_buffer_reuse():
    model = parse_model("""g(float[n] x) => (float[n] y) <float[n] a, float[n] b, float[n] c, float[n] d> {
        a = Neg(x)  b = Abs(a)  c = Concat<axis = 0>(b, b)  d = Neg(c)  y = Sqrt(c)
    }""")
    with pytest.raises(Exception, match="re-use buffer"):
        run_model(model, x=np.float32([4]))
    assert relax_shape_declarations(model)
    assert run_model(model, x=np.float32([4])).tolist() == [2, 2]


def test_region_covers_residual_stream_but_not_mask():
    model = parse_model("""g(float16[2, 2] x, float16[2, 2] keep) => (float16[2, 2] y)
    <float16[2, 2] w = {15360, 0, 0, 15360}, float16 lowest = {64511}> {
        mask = Mul(keep, lowest)  scores = MatMul(x, w)  masked = Add(scores, mask)  weights = Softmax(masked)
        term = MatMul(weights, w)  embedded = Relu(x)  first = Add(embedded, term)
        hidden = Tanh(first)  last_term = MatMul(hidden, w)  last = Add(first, last_term)
        squares = Mul(last, last)  mean = ReduceMean(squares)  root = Sqrt(mean)  unit = Div(last, root)
        y = MatMul(unit, w)
    }""")
    planner = PrecisionPlanner(model)
    region = planner.select_overflowing({"squares": 2e4, "mask": 65504, "masked": 65504}, {"squares"})
    assert region >= {"term", "first", "last_term", "last", "squares", "mean", "root", "unit"}
    assert region.isdisjoint({"mask", "scores", "masked", "y"})
    feeds = {"x": np.float16([[900, 1], [2, 3]]), "keep": np.float16([[0, 1], [0, 0]])}
    expected = run_model(model, **feeds)
    planner.promote_region(model, region)
    np.testing.assert_allclose(run_model(model, **feeds), expected, rtol=2e-3)
    narrowed = {
        node.output[0] for node in model.graph.node if node.op_type == "Cast" and node.attribute[0].i == 10
    }
    assert narrowed.isdisjoint({"last", "squares", "mean"})


def test_region_reaches_into_subgraphs():
    model = parse_model("""g(bool c, float16[1] x) => (float16[1] y) {
        big = Mul(x, x)
        y = If(c) <then_branch = t() => (float16[1] b) { b = Sqrt(big) },
                   else_branch = e() => (float16[1] d) { d = Neg(x) }>
    }""")
    planner = PrecisionPlanner(model)
    assert planner.promote_region(model, planner.select_overflowing({"big": 1e6}, {"big"})) == 2
    assert run_model(model, c=np.array(True), x=np.float16([1000])).item() == 1000


def test_publishing_never_overwrites(tmp_path):
    def publish(contents):
        (directory := tmp_path / "candidate").mkdir(exist_ok=True)
        (directory / "model.onnx").write_text(contents)
        return publish_model(directory / "model.onnx", [], tmp_path)

    assert [publish(each) for each in "aba"] == ["fixed/model.onnx", "fixed-2/model.onnx", "fixed/model.onnx"]
    assert (tmp_path / "fixed/model.onnx").read_text() == "a"


@pytest.mark.parametrize(
    ("current", "passing", "expected"),
    [
        ("ort-web@1.21.0-dev.1", {"ort-web@1.22.0", "ort-web@1.23.0", "ort-web@1.24.0"}, "ort-web@1.22.0"),
        ("ort-web-jsep@1.23.0", {"ort-web@1.23.0", "ort-web-jsep@1.24.0"}, "ort-web@1.23.0"),
        ("ort-web@1.24.0", {"ort-web@1.22.0"}, "ort-web@1.22.0"),
        ("ort-web@1.24.0", set(), None),
        ("ort-webgpu@0.5.0", {"ort-webgpu"}, "ort-webgpu"),
    ],
)
def test_nearest_passing_build_is_first(current, passing, expected):
    releases = ["1.20.1", "1.21.0", "1.22.0", "1.23.0", "1.24.0"]
    assert (
        next(find_passing_builds(*current.split("@"), lambda: releases, passing.__contains__), None)
        == expected
    )


def test_cost_order_ignores_timing_noise():
    on_cpu, slow = Workaround(median_ms=100, stays_on_gpu=False), Workaround(median_ms=300)
    on_gpu = Workaround(median_ms=110)
    assert sort_by_cost([slow, on_cpu, on_gpu]) == [on_gpu, on_cpu, slow]
