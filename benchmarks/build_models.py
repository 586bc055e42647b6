"""Builds the model collection of `model_table.py`: one directory for each model, in the Hugging Face layout.

usage: build_models.py DIRECTORY [NAME ...] [--random-weights]

Needs torch, transformers, timm, onnxscript and onnxruntime-genai, which the project does not depend on. With
`--random-weights` nothing is downloaded: each architecture is built from its default configuration.
"""

import argparse
import subprocess
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

# By name: the repository, and the files to download.
PUBLISHED_MODELS = {
    "minilm": (
        "Xenova/all-MiniLM-L6-v2",
        ["*.json", "onnx/model.onnx", "onnx/model_quantized.onnx"],
    ),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", ["*.json", "onnx/model.onnx"]),
    "piper": ("rhasspy/piper-voices", ["en/en_US/ljspeech/medium/*.onnx*"]),
}
DECODER_NAME, DECODER_REPOSITORY = "smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Architecture:
    repository: str
    model_class: str
    input_kind: str  # "text", "image", "waveform" or "spectrogram"
    submodule: str = ""
    configuration: dict[str, Any] = field(default_factory=dict)  # for random weights


ARCHITECTURES = {
    "flan-t5-encoder": Architecture("google/flan-t5-small", "T5EncoderModel", "text"),
    "resnet": Architecture("microsoft/resnet-50", "ResNetForImageClassification", "image"),
    "distilbert": Architecture(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "DistilBertForSequenceClassification",
        "text",
    ),
    "dinov2": Architecture("facebook/dinov2-small", "Dinov2Model", "image"),
    "distilgpt2": Architecture(
        "distilbert/distilgpt2", "GPT2LMHeadModel", "text", configuration={"n_layer": 6}
    ),
    "whisper-encoder": Architecture("openai/whisper-tiny", "WhisperModel", "spectrogram", "encoder"),
    "mpnet": Architecture("sentence-transformers/all-mpnet-base-v2", "MPNetModel", "text"),
    "wav2vec2": Architecture("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", "waveform"),
    "roberta": Architecture("FacebookAI/roberta-base", "RobertaModel", "text"),
    "vit": Architecture("google/vit-base-patch16-224", "ViTForImageClassification", "image"),
    "albert": Architecture(
        "albert/albert-base-v2",
        "AlbertModel",
        "text",
        configuration={"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072},
    ),
    "convnext": Architecture("facebook/convnext-tiny-224", "ConvNextForImageClassification", "image"),
    "swin": Architecture("microsoft/swin-tiny-patch4-window7-224", "SwinForImageClassification", "image"),
}


def download_model(name: str, directory: Path) -> None:
    from huggingface_hub import snapshot_download

    repository, patterns = PUBLISHED_MODELS[name]
    snapshot_download(repository, allow_patterns=patterns, local_dir=directory)
    if name == "minilm":
        convert_to_float16(directory / "onnx" / "model.onnx")


def build_decoder(directory: Path) -> None:
    """In q4f16, with the operators that browsers get."""
    from huggingface_hub import snapshot_download

    source = snapshot_download(DECODER_REPOSITORY, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    options = ["-i", source, "-o", directory, "-c", directory / ".cache", "-p", "int4", "-e", "webgpu"]
    subprocess.run([*builder, *map(str, options)], check=True)


def make_example_inputs(input_kind: str) -> tuple[dict[str, Any], dict[str, dict[int, str]]]:
    """The inputs to trace with, and their dynamic axes."""
    import torch

    batch = {0: "batch_size"}
    if input_kind == "text":
        inputs = {"input_ids": torch.randint(5, 99, (2, 9)), "attention_mask": torch.ones(2, 9).long()}
        return inputs, dict.fromkeys(inputs, batch | {1: "sequence_length"})
    name, shape, axes = {
        "image": ("pixel_values", (2, 3, 224, 224), batch),
        "waveform": ("input_values", (2, 8000), batch | {1: "sample_count"}),
        "spectrogram": ("input_features", (2, 80, 3000), batch),
    }[input_kind]
    return {name: torch.randn(shape)}, {name: axes}


def export_architecture(architecture: Architecture, directory: Path, random_weights: bool) -> None:
    import torch
    import transformers

    model_class = getattr(transformers, architecture.model_class)
    if random_weights:
        torch.manual_seed(0)
        configuration = model_class.config_class(attn_implementation="eager", **architecture.configuration)
        model = model_class(configuration)
    else:
        model = model_class.from_pretrained(architecture.repository, attn_implementation="eager")
        transformers.AutoProcessor.from_pretrained(architecture.repository).save_pretrained(directory)
    model.config.use_cache = False
    model.config.save_pretrained(directory)
    inputs, dynamic_axes = make_example_inputs(architecture.input_kind)

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.get_submodule(architecture.submodule)

        def forward(self, *values: Any) -> Any:
            return self.model(**dict(zip(inputs, values)))[0]

    path = directory / "onnx" / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        FirstOutput().eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["output"],
        dynamic_axes=dynamic_axes,
        opset_version=17,
        dynamo=False,
    )
    convert_to_float16(path)


def convert_to_float16(path: Path) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(onnx.load(path))
    converted.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    converted.save_model_to_file(str(path.with_name("model_fp16.onnx")))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--random-weights", action="store_true")
    arguments = parser.parse_args()
    downloads = [] if arguments.random_weights else [*PUBLISHED_MODELS, DECODER_NAME]
    failure_count = 0
    for name in arguments.names or [*downloads, *ARCHITECTURES]:
        directory = arguments.directory / name
        try:
            if name in PUBLISHED_MODELS:
                download_model(name, directory)
            elif name == DECODER_NAME:
                build_decoder(directory)
            else:
                export_architecture(ARCHITECTURES[name], directory, arguments.random_weights)
            print(f"built {name}", flush=True)
        except Exception:
            failure_count += 1
            print(f"failed {name}\n{traceback.format_exc()}", flush=True)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
