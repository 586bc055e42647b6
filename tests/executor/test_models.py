"""Real models run to the end, and a replay gives the first run's outputs."""

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import onnx_wgsl
from benchmarks.inference import WORKLOADS

MINILM, KOKORO = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"


def run_on_cpu(model, feeds):
    return onnxruntime.InferenceSession(model).run(None, feeds)


def make_token_feeds(seed):
    ids = np.random.default_rng(seed).integers(1000, 20000, (2, 13))
    mask = np.int64(np.arange(13) < [[13], [7 + seed]])
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


# In the quantized model, the last bit of a sum can move an activation by a whole step.
@pytest.mark.parametrize(("file", "tolerance"), [("model", 1e-4), ("model_quantized", 0.5)])
def test_minilm(file, tolerance):
    path = hf_hub_download(MINILM, f"onnx/{file}.onnx")
    session = onnx_wgsl.Session(path)
    runs = [session.run(make_token_feeds(seed))[0] for seed in (0, 1, 0)]
    for seed in (0, 1):
        np.testing.assert_allclose(
            runs[seed], run_on_cpu(path, make_token_feeds(seed))[0], rtol=0, atol=tolerance
        )
    np.testing.assert_array_equal(runs[2], runs[0])


def synthesize_speech(model):
    feeds = WORKLOADS["Kokoro"]()[1] | {"speed": np.float32([3])}
    session = onnx_wgsl.Session(model)
    first = session.run(feeds)
    for actual, expected in zip(session.run(feeds), first):
        np.testing.assert_array_equal(actual, expected)
    return feeds, first


def test_kokoro():
    """The model takes the phase of bins that are only rounding noise, so the CPU run is fed the GPU's spectrum."""
    model = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
    (transform,) = (node for node in model.graph.node if node.op_type == "STFT")
    name = transform.output[0]
    model.graph.output.add(name=name)
    feeds, (waveform, spectrum) = synthesize_speech(model)
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    transform.output[0] = model.graph.output[1].name = "own spectrum"
    expected = run_on_cpu(model.SerializeToString(), feeds | {name: spectrum})
    for actual, reference in zip((waveform, spectrum), expected):
        np.testing.assert_allclose(actual, reference, rtol=0, atol=0.01)


def test_quantized_kokoro():
    """A step of quantization can change a sound's duration, so the waveforms cannot be compared."""
    path = hf_hub_download(KOKORO, "onnx/model_quantized.onnx")
    feeds, (waveform,) = synthesize_speech(path)
    assert waveform.size == pytest.approx(run_on_cpu(path, feeds)[0].size, rel=0.25)
