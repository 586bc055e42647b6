"""Later runs replay a recording. They must give the outputs of a new session, for any inputs."""

import numpy as np
import onnx
import pytest
from executor_helpers import is_random

import onnx_wgsl
from conformance.generation.stream import generate_cases
from conformance.operators.registry import get_operators
from conformance.sampling.draw import Scale
from onnx_wgsl.graph import Graph

CASE_COUNT = 3


def parse_model(text):
    return onnx.parser.parse_model(f'<opset_import: ["": 19]> {text}')


def assert_matches_new_sessions(proto, runs):
    session = onnx_wgsl.Session(proto)
    for feeds in runs:
        for actual, expected in zip(session.run(feeds), onnx_wgsl.Session(proto).run(feeds), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_new_values_and_new_shapes():
    proto = parse_model("""g (float[n, 2] x) => (float[m] y, float[n, 2] same, int64[2] shape) <float[2] w = {2, 3}> {
        shape = Shape(x)  count = ReduceProd(shape)  squares = Mul(w, w)  scaled = Mul(x, squares)
        both = Concat<axis = 1>(scaled, x)  half = Reshape(scaled, count)  y = Neg(half)  same = Identity(x) }""")
    random = np.random.default_rng(0)
    runs = [{"x": random.random((n, 2), np.float32)} for n in (3, 3, 3, 5, 3, 5, 70, 9, 9, 9, 1, 0, 0)]
    assert_matches_new_sessions(proto, runs)


def test_shapes_and_branches_that_depend_on_values():
    proto = parse_model("""g (float[4] x, int64[1] start) => (int64[1, n] where, float[m] y) <int64[1] end = {4}> {
        where = NonZero(x)  tail = Slice(x, start, end)  total = ReduceSum<keepdims = 0>(x)  zero = Sub(total, total)
        positive = Greater(total, zero)
        y = If(positive) <then_branch = a () => (float[m] p) { p = Relu(tail) },
                          else_branch = b () => (float[m] q) { q = Neg(tail) }> }""")
    values = [[1, 0, 2, 0]] * 3 + [
        [0, 5, 0, 7],
        [1, 2, 3, 4],
        [1, 2, 3, 4],
        [-1, -2, -3, -4],
        [-1, -2, -3, -5],
    ]
    runs = [{"x": np.float32(x), "start": np.array([start])} for x in values for start in (1, 1, 2)]
    assert_matches_new_sessions(proto, runs)


def test_a_replay_still_rejects_an_index_out_of_range():
    session = onnx_wgsl.Session(
        parse_model("g (int64[1] i) => (float[1] y) <float[2] w = {5, 6}> { y = Gather(w, i) }")
    )
    assert [session.run({"i": np.array([i])})[0][0] for i in (0, 1, 0, 1)] == [5, 6, 5, 6]
    with pytest.raises(onnx_wgsl.InvalidInput, match="out of range"):
        session.run({"i": np.array([2])})


def run_or_get_error(session, feeds):
    try:
        return session.run(feeds)
    except (onnx_wgsl.InvalidInput, onnx_wgsl.Unsupported, ValueError, IndexError) as error:
        return [str(error)]


@pytest.mark.parametrize("entry", get_operators().values(), ids=get_operators())
def test_every_operator_replays_on_new_values_and_shapes(entry):
    for generated in generate_cases(entry, 2, range(CASE_COUNT)):
        case = generated.case
        if generated.scale >= Scale.LARGE or is_random(case):
            continue
        floats = {
            name: x for name, x in case.feeds.items() if name in case.tensor_specs and x.dtype.kind == "f"
        }
        flipped = case.feeds | {name: np.flip(x) for name, x in floats.items()}
        assert_matches_new_sessions(case.serialized, [case.feeds, case.feeds, flipped])
        for dimension in [n for x in floats.values() for n in x.shape if n > 1][-1:]:
            session = onnx_wgsl.Session(case.serialized)
            for size in (dimension + 1, dimension, dimension + 2, dimension - 1):
                feeds = {
                    name: np.resize(x, [size if n == dimension else n for n in x.shape])
                    for name, x in case.feeds.items()
                }
                expected = run_or_get_error(onnx_wgsl.Session(case.serialized), feeds)
                for actual, reference in zip(run_or_get_error(session, feeds), expected, strict=True):
                    np.testing.assert_array_equal(actual, reference, err_msg=case.origin, strict=True)
            assert session.replay_cache.supports_symbols, case.origin


def test_one_recording_serves_every_sequence_length(monkeypatch):
    proto = parse_model("""g (int64[1, n] ids) => (float[1, n, 6] y)
        <float[3, 6] table = {1, 2, 3, 4, 5, 6, 6, 5, 4, 3, 2, 1, 0, 1, 0, 2, 0, 3}, int64[2] heads = {2, -1}> {
        x = Gather(table, ids)  leading = Shape<end = 2>(x)  split_shape = Concat<axis = 0>(leading, heads)
        split = Reshape(x, split_shape)  q = Transpose<perm = [0, 2, 1, 3]>(split)
        k = Transpose<perm = [0, 2, 3, 1]>(split)  logits = MatMul(q, k)  weights = Softmax(logits)
        attended = MatMul(weights, q)  merged = Transpose<perm = [0, 2, 1, 3]>(attended)
        shape = Shape(x)  y = Reshape(merged, shape) }""")
    runs = [{"ids": np.arange(n)[None] % 3} for n in (7, 11, 13, 5, 15, 8)]
    expected = [onnx_wgsl.Session(proto).run(feeds)[0] for feeds in runs]
    session = onnx_wgsl.Session(proto)
    for index, feeds in enumerate(runs):
        np.testing.assert_array_equal(session.run(feeds)[0], expected[index], strict=True)
        if index == 1:
            monkeypatch.setattr(Graph, "run", None)
    monkeypatch.undo()
    with pytest.raises(onnx_wgsl.InvalidInput, match="index 3 is out of range"):
        session.run({"ids": np.array([[0] * 9 + [3]])})


def test_recording_resumes_after_many_misses(monkeypatch):
    session = onnx_wgsl.Session(parse_model("g (float[9] x) => (int64[1, n] y) { y = NonZero(x) }"))
    for count in [*range(9), *[9] * 16]:
        session.run({"x": np.float32(np.arange(9) < count)})
    monkeypatch.setattr(Graph, "run", None)
    assert session.run({"x": np.ones(9, np.float32)})[0].size == 9
