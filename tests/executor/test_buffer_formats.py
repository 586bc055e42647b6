"""Packed and segmented buffers give the same bits as plain ones."""

import numpy as np
import pytest
from executor_helpers import is_random
from onnx import TensorProto

import onnx_wgsl
from conformance import Case
from conformance.generation.stream import generate_cases
from conformance.operators.registry import get_operators
from conformance.sampling.draw import Scale
from onnx_wgsl import adapters, storage

# One operator for each way of addressing a buffer.
OPERATORS = "Add Where Concat Pad Gather ScatterND MatMul Conv ReduceSum Softmax TopK DFT LSTM RoiAlign"
NARROW_OPERATORS = "Where Greater Trilu ScatterElements MaxPool Resize CumSum GroupQueryAttention"
CASE_COUNT = 3


@pytest.fixture(scope="module")
def small_segment_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapters, "_MAX_SEGMENT_BYTES", 256)
        return onnx_wgsl.Device(poison=True)


@pytest.fixture(scope="module")
def plain_device():
    """Poisoned too, so that it selects the same kernels."""
    return onnx_wgsl.Device(poison=True)


@pytest.fixture(scope="module")
def default_limits_device():
    return onnx_wgsl.Device(default_limits=True)


def run_three_times(case, device):
    """The third run is a replay."""
    session = onnx_wgsl.Session(case.serialized, device=device)
    return [output for _ in range(3) for output in session.run(case.feeds)]


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_on_packed_and_segmented_buffers(name, plain_device, small_segment_device, monkeypatch):
    compared_count = 0
    for generated in generate_cases(get_operators()[name], 3, range(30)):
        case = generated.case
        if generated.scale >= Scale.LARGE or is_random(case) or not 20 < case.size < 500:
            continue
        monkeypatch.undo()
        expected = run_three_times(case, plain_device)
        monkeypatch.setattr(storage, "_MIN_PACKED_SIZE", 2)
        try:
            actual = run_three_times(case, small_segment_device)
        except onnx_wgsl.Unsupported as error:
            assert "maxStorageBufferBindingSize" in str(error)
            continue
        for x, y in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(x, y, err_msg=case.origin, strict=True)
        if (compared_count := compared_count + 1) == CASE_COUNT:
            break
    assert compared_count


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int16", "uint16", "int8", "uint8", "int4", "bool"])
def test_large_tensors_are_packed_without_loss(dtype, default_limits_device, monkeypatch):
    """Every bit pattern is stored, by threads that share words and by the chain of a replay."""
    device, x = default_limits_device, np.arange(257 * 259).astype(np.uint16).reshape(257, 259)
    x = x.view(dtype) if "16" in dtype else x.astype(dtype)
    sizes, allocate = [], device.allocate
    monkeypatch.setattr(device, "allocate", lambda size, data: sizes.append(size) or allocate(size, data))
    for actual in run_three_times(Case.single("Transpose", [x], opset=21), device):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(actual.astype(np.float32), x.T.astype(np.float32))
    assert max(sizes) <= device.get_capacity(x.nbytes)


@pytest.mark.parametrize("name", NARROW_OPERATORS.split())
def test_packed_results_equal_widened_results(name, plain_device, monkeypatch):
    generated_cases = generate_cases(get_operators()[name], 3, range(60))
    cases = (x.case for x in generated_cases if x.scale < Scale.LARGE and 20 < x.case.size < 2000)
    case = next(case for case in cases if any(x.dtype == np.float16 for x in case.feeds.values()))
    expected = run_three_times(case, plain_device)
    monkeypatch.setattr(storage, "_MIN_PACKED_SIZE", 1)
    for x, y in zip(run_three_times(case, plain_device), expected, strict=True):
        np.testing.assert_array_equal(x, y, err_msg=case.origin, strict=True)


def test_partial_results_are_not_rounded_to_a_packed_type(plain_device, monkeypatch):
    monkeypatch.setattr(storage, "_MIN_PACKED_SIZE", 1)
    values = np.repeat(np.float16([60_000, -60_000, 1]), 400)
    interleaved = np.tile(np.float16([60_000, -60_000]), 64)[:, None].repeat(2, axis=1)
    total = Case.single("ReduceSum", [interleaved, np.array([0])], opset=21)
    indices = np.zeros((values.size, 1), np.int64)
    scatter = Case.single("ScatterND", [np.float16([0]), indices, values], {"reduction": "add"}, opset=21)
    assert run_three_times(total, plain_device)[0].tolist() == [[0, 0]]
    assert run_three_times(scatter, plain_device)[0].tolist() == [400]


def test_nan_with_a_short_payload_stays_nan_when_packed(plain_device):
    x = np.full(65_537, 0x7F800001, np.uint32).view(np.float32)
    for element_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
        for y in run_three_times(Case.single("Cast", [x], {"to": element_type}, opset=21), plain_device):
            assert np.isnan(y.astype(np.float32)).all()


@pytest.mark.parametrize("default_limits", [False, True])
def test_a_weight_past_128_mib(default_limits):
    table = np.arange(33_000 * 1024, dtype=np.int32).reshape(-1, 1024)
    indices = np.array([0, 32_767, 32_768, -1])
    case = Case.single("Gather", [table, indices])
    session = onnx_wgsl.Session(case.serialized, device=onnx_wgsl.Device(default_limits=default_limits))
    np.testing.assert_array_equal(session.run(case.feeds)[0], table[indices])


def test_default_limits_decline_more_than_eight_bindings_by_name():
    case = Case.single("Expand", [np.float32([1]), np.array([9 << 25])])
    session = onnx_wgsl.Session(case.serialized, device=onnx_wgsl.Device(default_limits=True))
    with pytest.raises(onnx_wgsl.Unsupported, match="maxStorageBufferBindingSize of 134,217,728"):
        session.run(case.feeds)
