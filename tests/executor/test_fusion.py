"""A replay runs elementwise maps in chains, and gives the same bits as an unfused run."""

import random
from functools import reduce

import numpy as np
import onnx
import pytest

import onnx_wgsl
from onnx_wgsl.device import Device
from planting import plant


@pytest.fixture(scope="module")
def device():
    return Device(poison=True)


def parse_model(feeds, body, outputs="y", weights=""):
    inputs = ", ".join(
        f"{onnx.TensorProto.DataType.Name(get_element_type(x)).lower()}[] {name}" for name, x in feeds.items()
    )
    weights = weights and f"<{weights}>"
    return onnx.parser.parse_model(
        f'<opset_import: ["": 19]> g ({inputs}) => ({outputs}) {weights} {{ {body} }}'
    )


def get_element_type(x):
    return onnx.helper.np_dtype_to_tensor_dtype(x.dtype)


def draw_normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(0, 3, shape).astype(dtype)


def check_replay(device, proto, feeds, **options):
    """Checks a replay against the first run. Returns the outputs and the number of replayed dispatches."""
    session, counts = onnx_wgsl.Session(proto, device=device, **options), []
    first, _ = session.run(feeds), session.run({name: np.flip(x) for name, x in feeds.items()})
    with pytest.MonkeyPatch.context() as patch:
        enqueue = device.enqueue
        patch.setattr(
            device, "enqueue", lambda dispatches: counts.append(len(dispatches)) or enqueue(dispatches)
        )
        for actual, expected in zip(session.run(feeds), first, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
    return first, sum(counts)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
@pytest.mark.parametrize("shape", [(), (1, 1), (3, 7), (5, 8), (2, 3, 1), (9, 4, 260)])
def test_broadcast_operands_and_rounding_between_steps(device, shape, dtype):
    shapes = {"x": shape, "row": shape[-1:], "column": (*shape[:-1], 1)[: len(shape)]}
    feeds = {name: draw_normal(*dimensions, dtype=dtype) for name, dimensions in shapes.items()}
    proto = parse_model(feeds, "a = Mul(x, row)  b = Add(a, column)  c = Mul(b, b)  y = Sub(c, a)", "y, b")
    assert check_replay(device, proto, feeds)[1] == 1
    assert check_replay(device, proto, feeds, optimize=False)[1] == 4


def test_each_step_keeps_its_own_types_and_attributes(device):
    feeds = {"x": draw_normal(6, 5)}
    body = """a = Selu<alpha = 0.5, gamma = 3.0>(x)  b = HardSigmoid<alpha = 0.1, beta = 0.3>(a)  c = Pow(b, two)
        d = Less(c, half)  e = Where(d, a, c)  f = Cast<to = 3>(e)  y = Cast<to = 10>(f)"""
    assert (
        check_replay(device, parse_model(feeds, body, weights="int32 two = {2}, float half = {0.1}"), feeds)[
            1
        ]
        == 1
    )


@pytest.mark.parametrize("size", [65_535, 65_536, 300_001])
def test_single_map_around_the_vectorization_threshold(device, size):
    feeds = {"x": draw_normal(size)}
    np.testing.assert_array_equal(
        check_replay(device, parse_model(feeds, "y = Neg(x)"), feeds)[0][0], -feeds["x"]
    )


def test_more_steps_and_operands_than_fit_a_chain(device):
    feeds = {f"x{i}": draw_normal(*(2 if i + 1 >> axis & 1 else 1 for axis in range(4))) for i in range(15)}
    terms = [*reversed(feeds), *(f"w{i}" for i in range(20)), *["x14"] * 20]
    weights = ", ".join(f"float w{i} = {{{i}.1}}" for i in range(20))
    (total,), count = check_replay(
        device, parse_model(feeds, f"y = Sum({', '.join(terms)})", weights=weights), feeds
    )
    values = feeds | {f"w{i}": np.float32(i + 0.1) for i in range(20)}
    np.testing.assert_array_equal(total, reduce(np.add, map(values.get, terms)))
    assert 3 < count < 10


STEPS = (
    *("Add({}, {})", "Sub({}, {})", "Max({}, {})", "Neg({})", "Transpose({})", "CumSum({}, zero)"),
    *("ReduceMax({}, axes)", "Slice({}, back, before, axes, back)"),
)


@pytest.mark.parametrize("seed", range(12))
def test_graphs_with_views_branches_and_other_kernels(device, seed):
    draw, names, lines = random.Random(seed), ["x", "z"], []
    for index in range(14):
        step = draw.choice(STEPS).format(draw.choice(names[-3:]), draw.choice(names))
        names.append(f"v{index}")
        lines.append(f"{names[-1]} = {step}")
    dimension = draw.choice([4, 5])
    feeds = {"x": draw_normal(dimension, dimension), "z": draw_normal(1, dimension)}
    weights = "int64 zero = {0}, int64[1] axes = {1}, int64[1] back = {-1}, int64[1] before = {-9}"
    outputs = ", ".join([names[-1], *draw.sample(names[2:-1], 2)])
    check_replay(device, parse_model(feeds, " ".join(lines), outputs, weights), feeds)


def test_views_that_start_inside_a_quad_or_skip_some(device):
    feeds = {"x": draw_normal(4, 12), "line": draw_normal(19)}
    body = """a, b, c = Split<axis = 1>(x, sizes)  d, e = Split(line, halves)  f = Reshape(e, square)
        g = Add(a, f)  y = Mul(g, g)  h = Neg(c)  z = Neg(h)"""
    weights = "int64[3] sizes = {4, 3, 5}, int64[2] halves = {3, 16}, int64[2] square = {4, 4}"
    assert check_replay(device, parse_model(feeds, body, "y, z", weights), feeds)[1] == 2


def test_a_chain_calls_an_overridden_library_function(tmp_path):
    device = Device(shaders=plant(tmp_path / "edits", ("scalar", "{ return a + b; }", "{ return a - b; }")))
    feeds = {"x": draw_normal(7)}
    (y,), count = check_replay(device, parse_model(feeds, "a = Abs(x)  y = Add(a, x)"), feeds)
    np.testing.assert_array_equal(y, abs(feeds["x"]) - feeds["x"])
    assert count == 1
