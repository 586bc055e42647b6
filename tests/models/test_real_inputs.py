"""Text, image and audio inputs, and the resolution of the model argument."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from huggingface_hub import snapshot_download
from PIL import Image
from small_models import save_model

from conformance import UserError
from conformance.models.inputs import load_user_inputs
from conformance.models.loading import load_model
from conformance.models.settings import ModelSettings
from conformance.models.variants import resolve_source


def load_arrays(path, **options):
    (inputs,) = load_user_inputs(ModelSettings(path=path, **options), [load_model(path, path.parent)])
    return inputs.arrays


def save_identity(directory, declaration, preprocessor=None):
    if preprocessor:
        (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    name = declaration.split()[-1]
    return save_model(directory / "onnx", f"g ({declaration}) => (float y) {{ y = Identity ({name}) }}")


def test_text_uses_the_tokenizer_of_the_model(tmp_path):
    repository = Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns="tokenizer*.json"))
    path = save_identity(tmp_path, "int64[batch, sequence] input_ids")
    with pytest.raises(UserError, match=r"needs the model's tokenizer\.json"):
        load_arrays(path, text="Hello world")
    for file in repository.glob("tokenizer*.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    assert load_arrays(path, text="Hello world")["input_ids"].tolist() == [[101, 7592, 2088, 102]]


@pytest.mark.parametrize(
    ("mode", "color"), [("RGB", (255, 255, 255)), ("RGBA", (255,) * 4), ("L", 255), ("I;16", 65535)]
)
def test_image_uses_the_preprocessor_settings(tmp_path, mode, color):
    preprocessor = {
        "image_processor_type": "ViTImageProcessor",
        "size": 16,
        "image_mean": 0.5,
        "image_std": 0.25,
    }
    path = save_identity(tmp_path, "float[1, 3, 16, 16] pixel_values", preprocessor)
    Image.new(mode, (40, 30), color).save(tmp_path / "photo.PNG")
    pixels = load_arrays(path, input_files={"pixel_values": tmp_path / "photo.PNG"})["pixel_values"]
    np.testing.assert_allclose(pixels, np.full((1, 3, 16, 16), 2), 1e-6)


def test_image_without_preprocessor_is_resized_to_the_declared_shape(tmp_path):
    path = save_identity(tmp_path, "float[n, 8, 6, 3] image")
    Image.new("RGB", (40, 30), (255, 0, 51)).save(tmp_path / "photo.png")
    pixels = load_arrays(path, input_files={"image": tmp_path / "photo.png"})["image"]
    np.testing.assert_allclose(pixels, np.broadcast_to([1, 0, 0.2], (1, 8, 6, 3)), 1e-6)


def test_stereo_audio_is_mixed_and_resampled(tmp_path):
    preprocessor = {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "sampling_rate": 16000,
        "do_normalize": False,
    }
    path = save_identity(tmp_path, "float[1, samples] input_values", preprocessor)
    soundfile.write(tmp_path / "speech.wav", np.tile([0.5, 0], (4410, 1)), 44100, "PCM_24")
    samples = load_arrays(path, input_files={"input_values": tmp_path / "speech.wav"})["input_values"]
    assert samples.shape == (1, 1600)
    assert samples[0, 800] == pytest.approx(0.25, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("x.npy", "not an .npy file"),
        ("x.wav", "not an audio file"),
        ("x.txt", "not an .npy, image or audio file"),
    ],
)
def test_unreadable_input_file_is_named(tmp_path, name, message):
    (tmp_path / name).write_text("text")
    with pytest.raises(UserError, match=message):
        load_arrays(save_identity(tmp_path, "float[2] x"), input_files={"x": tmp_path / name})


def test_hub_id_is_downloaded_and_a_mistyped_path_is_not(tmp_path, monkeypatch):
    downloads = []
    save_identity(tmp_path, "float[2] x")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: downloads.append(name) or tmp_path
    )
    source = resolve_source(Path("owner/name"))
    assert (source.name, list(source.files)) == ("owner/name/onnx/model.onnx", [""])
    for argument in ("onnx/typo", "missing/model.onnx"):
        assert resolve_source(Path(argument)).files == {"": Path(argument)}
    assert downloads == ["owner/name"]
