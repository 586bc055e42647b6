"""Writes edited copies of a model file to a temporary directory.

The edits are made on the protobuf messages: importing `onnx_ir` takes longer than checking a small model.
"""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from conformance.casefile.attributes import iter_stored_tensors
from conformance.models.graph import Model


def read_proto(model: Model) -> onnx.ModelProto:
    return onnx.load(model.path, "protobuf", load_external_data=False)


def write_derived_model(proto: onnx.ModelProto, original_path: Path, temporary_directory: Path) -> Path:
    """Copies the external data too, because runtimes refuse links. `load_model` has validated its locations."""
    directory = Path(tempfile.mkdtemp(dir=temporary_directory))
    external_tensors = filter(uses_external_data, iter_stored_tensors(proto.graph))
    for location in {ExternalDataInfo(tensor).location for tensor in external_tensors}:
        (directory / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original_path.parent / location, directory / location)
    (path := directory / original_path.name).write_bytes(proto.SerializeToString())
    return path


def write_truncated_model(model: Model, keys: Sequence[str], temporary_directory: Path) -> Path:
    """The part of `model` that computes the tensors `keys`, with those as its outputs."""
    required_keys = set(keys)
    for node in reversed(model.graph.nodes):
        if not required_keys.isdisjoint(node.writes):
            required_keys.update(node.reads)
    required_names = {model.tensor_names[key] for key in required_keys & model.main_graph_keys}
    proto = read_proto(model)
    for index in reversed(range(len(proto.graph.node))):
        node_proto = proto.graph.node[index]
        if node_proto.op_type != "Constant" and required_names.isdisjoint(node_proto.output):
            del proto.graph.node[index]
    proto.graph.ClearField("output")
    proto.graph.output.extend(onnx.ValueInfoProto(name=model.tensor_names[key]) for key in keys)
    return write_derived_model(proto, model.path, temporary_directory)
