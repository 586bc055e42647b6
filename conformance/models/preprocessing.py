"""Converts text, images and audio to model inputs, with the tokenizer and preprocessor stored beside the model."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from conformance.core.dtypes import Array, is_float
from conformance.core.errors import UserError
from conformance.models.graph import Declaration
from conformance.models.variants import import_extra

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_AUDIO_SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".mp3")


def find_config_directory(model_path: Path, file_names: tuple[str, ...]) -> Path | None:
    """The model's directory or, as in the layout `onnx/model.onnx`, its parent."""
    directories = model_path.absolute().parents[:2]
    return next((each for each in directories if any((each / name).is_file() for name in file_names)), None)


def read_sliding_window(model_path: Path) -> int:
    """The attention window that config.json declares, or 0."""
    if directory := find_config_directory(model_path, ("config.json",)):
        with suppress(OSError, ValueError, TypeError, AttributeError):
            config = json.loads((directory / "config.json").read_bytes())
            config = config.get("text_config") or config
            return int(config.get("sliding_window") or 0) if config.get("use_sliding_window", True) else 0
    return 0


def tokenize_text(text: str, model_path: Path) -> dict[str, Array]:
    if (directory := find_config_directory(model_path, _TOKENIZER_FILES)) is None:
        raise UserError(
            f"--text needs the model's tokenizer.json beside {model_path} or in the directory above"
        )
    with _convert_errors(f"cannot tokenize --text with the tokenizer in {directory}"):
        tokenizer = _load_pretrained("AutoTokenizer", directory, "--text")
        arrays = dict(tokenizer(text, return_tensors="np", truncation=True))
    if not arrays["input_ids"].size:
        raise UserError("--text has no tokens")
    return arrays


def load_input_file(path: Path, declaration: Declaration, model_path: Path) -> tuple[Array, str]:
    """The array, and a description of its source that does not name the file."""
    if not path.is_file():
        raise UserError(f"cannot read {path}: {'it is a directory' if path.is_dir() else 'no such file'}")
    if path.suffix.lower() == ".npy":
        with _convert_errors(f"{path} is not an .npy file of numbers"), path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False), "an .npy file"
    directory = find_config_directory(model_path, _PREPROCESSOR_FILES)
    load = _load_audio if path.suffix.lower() in _AUDIO_SUFFIXES else _load_image
    return load(path, declaration, directory)


def _load_image(path: Path, declaration: Declaration, config_directory: Path | None) -> tuple[Array, str]:
    image_module, image_ops = (
        import_extra(f"PIL.{name}", "an image input") for name in ("Image", "ImageOps")
    )
    with _convert_errors(f"{path} is not an .npy, image or audio file"), image_module.open(path) as file:
        image = image_ops.exif_transpose(file)
        if image.mode.startswith("I;16"):  # `convert` would clip 16-bit samples to 255
            image = image_module.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGB")
    if config_directory is not None:
        with _convert_errors(f"cannot apply the image preprocessor in {config_directory}"):
            processor = _load_pretrained("AutoImageProcessor", config_directory, "an image input")
            arrays = processor(image, return_tensors="np")
            return arrays.get(declaration.name, arrays["pixel_values"]), "an image, preprocessed"
    dimensions = declaration.dimensions or []
    if len(dimensions) not in (3, 4) or declaration.dtype is None:
        raise UserError(f"the input {declaration.name!r} has the shape {dimensions}, which is not an image's")
    is_channels_last = dimensions[-1] in (1, 3) and dimensions[-3] not in (1, 3)
    height, width, channel_count = dimensions[-3:] if is_channels_last else (*dimensions[-2:], dimensions[-3])
    size = [fixed if isinstance(fixed, int) else own for fixed, own in zip((width, height), image.size)]
    pixels = np.atleast_3d(image.convert("L" if channel_count == 1 else "RGB").resize(size))
    pixels = (pixels if is_channels_last else pixels.transpose(2, 0, 1))[(None,) * (len(dimensions) - 3)]
    if is_float(declaration.dtype):
        return pixels / 255, "an image, scaled to [0, 1], as the model has no preprocessor_config.json"
    return pixels, "an image"


def _load_audio(path: Path, declaration: Declaration, config_directory: Path | None) -> tuple[Array, str]:
    soundfile, soxr = (import_extra(name, "an audio input") for name in ("soundfile", "soxr"))
    with _convert_errors(f"{path} is not an audio file"):
        channels, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    if not channels.size:
        raise UserError(f"{path} has no samples")
    samples = channels.mean(axis=1)
    if config_directory is None:
        description = f"audio at {sample_rate} Hz, as the model has no preprocessor_config.json"
        return samples[(None,) * (len(declaration.dimensions or "_") - 1)], description
    with _convert_errors(f"cannot apply the audio preprocessor in {config_directory}"):
        extractor = _load_pretrained("AutoFeatureExtractor", config_directory, "an audio input")
        samples = soxr.resample(samples, sample_rate, extractor.sampling_rate)
        arrays = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="np")
        return arrays.get(declaration.name, arrays[extractor.model_input_names[0]]), "audio, preprocessed"


def _load_pretrained(class_name: str, directory: Path, purpose: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # otherwise it warns that PyTorch is missing
    loader = getattr(import_extra("transformers", purpose), class_name)
    return loader.from_pretrained(directory, local_files_only=True, trust_remote_code=False)


@contextmanager
def _convert_errors(context: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{context}: {' '.join(str(error).split())[:300]}") from None
