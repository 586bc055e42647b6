"""The CPU interpreter, the simulated rounding noise and the distances."""

import math

import numpy as np
import onnxruntime
import pytest
from small_models import make_normal, save_model

from conformance.core.dtypes import FLOAT16, FLOAT32, INT64
from conformance.models.distances import measure_distance
from conformance.models.interpreter import Interpreter
from conformance.models.loading import load_model
from conformance.models.rounding_noise import RoundingNoise
from conformance.models.tensors import Origin
from conformance.models.values import make_value


def interpret_model(path, **feeds):
    """The outputs, each with its reference and one noisy result."""
    interpreter = Interpreter(model := load_model(path, path.parent))
    inputs = {model.input_keys[name]: make_value(x, Origin.DATA, 2) for name, x in feeds.items()}
    list(interpreter.run_model(inputs, [RoundingNoise(0)]))
    return [interpreter.get_value(key) for key in model.graph.outputs]


@pytest.mark.parametrize("count", [0, 5])
def test_control_flow_matches_onnx_runtime(tmp_path, count):
    text = """g (float[3] x, float[3, 4] columns, int64 count)
        => (float[3] z, float[n, 3] all, float[3] s, float[3, 4] t)
        <bool yes = {1}, int64 last = {2}> {
        z, all = Loop (count, yes, x) <body = l (int64 i, bool c, float[3] v) => (bool d, float[3] u, float[3] e) {
            d = Less (i, last)  u = Sin (v)  e = Add (u, x)
        }>
        s, t = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
            body = b (float[3] h, float[3] column) => (float[3] k, float[3] o) { k = Sub (column, h)  o = Exp (k) }
        > (z, columns)
    }"""
    feeds = {"x": make_normal(3), "columns": make_normal(3, 4), "count": np.array(count)}
    expected = onnxruntime.InferenceSession(path := save_model(tmp_path, text)).run(None, feeds)
    for value, array in zip(interpret_model(path, **feeds), expected, strict=True):
        np.testing.assert_array_equal(value.arrays[0], array, strict=True)
        np.testing.assert_allclose(value.arrays[1], array, atol=0.01)


def test_float16_is_computed_in_float32(tmp_path):
    text = """g (float[2] x) => (float16[2] y, float[2] z) {
        h = Cast <to = 10> (x)  y = Mul (h, h)  z = Cast <to = 1> (y)
    }"""
    y, z = interpret_model(save_model(tmp_path, text), x=np.float32([1, 1000]))
    assert (y.dtype, y.magnitude, y.overflows) == (FLOAT16, 1e6, True)
    assert (z.dtype, z.magnitude, z.overflows) == (FLOAT32, 1e6, False)


def test_exact_results_get_no_noise(tmp_path):
    """The window mask of Swin compares differences of small integers with zero."""
    text = "g (float16[500] x) => (float16[500] y) { a = Mul (x, x)  y = Sub (a, x) }"
    (y,) = interpret_model(save_model(tmp_path, text), x=(np.arange(500) % 9).astype("float16"))
    np.testing.assert_array_equal(*y.arrays)


@pytest.mark.parametrize("term_count", [64, 1024])
def test_noise_floor_matches_float16_accumulation(tmp_path, term_count):
    x, w = make_normal(8, term_count).astype("float16"), make_normal(term_count, 64).astype("float16")
    text = f"g (float16[8, {term_count}] x) => (float16[8, 64] y) {{ y = MatMul (x, w) }}"
    (y,) = interpret_model(save_model(tmp_path, text, w=w), x=x)
    accumulated = np.add.accumulate(x[:, :, None] * w, axis=1)[:, -1]
    actual, simulated = (
        measure_distance(each, y.arrays[0], FLOAT16).l2 for each in (accumulated, y.arrays[1])
    )
    assert 0.7 < simulated / actual < 1.5


def test_mask_values_neither_hide_errors_nor_raise_alarms():
    expected = np.float32([1, 2, -np.inf, np.finfo("float32").min])
    assert measure_distance(np.float32([1, 2, -np.inf, -np.inf]), expected, FLOAT32).l2 == 0
    assert measure_distance(np.float32([1, 3, -np.inf, -np.inf]), expected, FLOAT32).l2 == pytest.approx(
        5**-0.5
    )
    assert math.isinf(measure_distance(np.float32([1, 2, 0, -np.inf]), expected, FLOAT32).l2)


def test_large_integers_that_differ_have_a_distance():
    assert measure_distance(np.int64([2**60 + 1]), np.int64([2**60]), INT64).l2 > 0


def test_outputs_have_the_types_that_onnx_runtime_infers(tmp_path):
    text = """g (float16[1, 2, 4] x) => (float16[1, 2, 4] y, float16[1, 2, 4] sum, float[1, 2, 1] mean) {
        y, , , sum = com.microsoft.SkipSimplifiedLayerNormalization (x, x, scale)
        normalized, mean = LayerNormalization (x, scale)
    }"""
    path = save_model(tmp_path, text, scale=np.ones(4, "float16"))
    outputs = interpret_model(path, x=make_normal(1, 2, 4).astype("float16"))
    assert [value.dtype for value in outputs] == [FLOAT16, FLOAT16, FLOAT32]
