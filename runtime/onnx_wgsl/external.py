"""Resolves a tensor's external data."""

from pathlib import Path

import onnx


def resolve_external_data(tensor: onnx.TensorProto, model: Path) -> tuple[onnx.TensorProto, str]:
    """Returns a tensor and a base directory for onnx, which follows no symlink and stays inside that directory.

    In a download cache, the model and its data are symlinks into one other directory.
    """
    for position, entry in enumerate(tensor.external_data):
        file = model.parent / entry.value
        if entry.key == "location" and file.is_symlink() and file.resolve().parent == model.resolve().parent:
            tensor = onnx.TensorProto.FromString(tensor.SerializeToString())
            tensor.external_data[position].value = file.resolve().name
            return tensor, str(file.resolve().parent)
    return tensor, str(model.parent)
