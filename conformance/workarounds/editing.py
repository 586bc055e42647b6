"""Applies changes to a copy of a model, and saves it with the original's external-data layout."""

import filecmp
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto, helper

from conformance.core.case import Node
from conformance.workarounds.builder import EXACT_CAST_SUFFIX
from conformance.workarounds.graphs import Body, iter_graphs, iter_node_locations, remove_unused_nodes

_DIRECTORY_NAME = "fixed"


def replace_nodes(model: ModelProto, replacements: Mapping[str, Sequence[Node]]) -> None:
    """`replacements` has the new nodes by the name of each node to replace."""
    locations = {id(each.node): each for each in iter_node_locations(model) if each.name in replacements}
    for location in locations.values():
        nodes = location.bodies[0].node
        index = next(index for index, node in enumerate(nodes) if node is location.node)
        del nodes[index]
        for offset, node in enumerate(replacements[location.name]):
            nodes.insert(index + offset, node.to_proto())
    for body in {id(each.bodies[0]): each.bodies[0] for each in locations.values()}.values():
        _bypass_exact_casts(body)


def _bypass_exact_casts(body: Body) -> None:
    """Removes the round trips from float32 through an integer type that adjacent rewrites leave."""
    sources = {node.output[0]: node.input[0] for node in body.node if node.name.endswith(EXACT_CAST_SUFFIX)}
    for node in body.node:
        if (
            node.op_type == "Cast"
            and node.input[0] in sources
            and helper.get_node_attr_value(node, "to") == TensorProto.FLOAT
        ):
            node.op_type, node.input[0] = "Identity", sources[node.input[0]]
            del node.attribute[:]
    if sources:
        remove_unused_nodes(body, set(sources))


def assign_runtime_names(model: ModelProto, names: Iterable[str]) -> tuple[list[str], bool]:
    """Returns a name for each node that `forceCpuNodeNames` accepts, and whether `model` had to change."""
    selected, runtime_names, is_changed = set(names), [], False
    for index, location in enumerate(list(iter_node_locations(model))):
        if location.name in selected:
            if not location.node.name or not {",", "\n"}.isdisjoint(location.node.name):
                location.node.name, is_changed = f"{location.node.op_type}_on_cpu_{index}", True
            runtime_names.append(location.node.name)
    return list(dict.fromkeys(runtime_names)), is_changed


def relax_shape_declarations(model: ModelProto) -> bool:
    """Removes the declared shapes of intermediate tensors, and the names of output dimensions.

    A runtime reuses the buffer of a tensor for another whose declared shape is the same. Returns whether
    `model` changed.
    """
    is_changed = False
    for graph in iter_graphs(model.graph):
        for value in graph.value_info:
            if value.type.tensor_type.HasField("shape"):
                value.type.tensor_type.ClearField("shape")
                is_changed = True
        for dimension in (each for value in graph.output for each in value.type.tensor_type.shape.dim):
            if dimension.dim_param:
                dimension.ClearField("dim_param")
                is_changed = True
    return is_changed


def _iter_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    for each in iter_graphs(graph):
        yield from each.initializer
        yield from (attribute.t for node in each.node for attribute in node.attribute)


def list_external_files(model: ModelProto) -> list[str]:
    """The locations of the external data, relative to the model file."""
    entries = (entry for tensor in _iter_tensors(model.graph) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def get_total_size(path: Path, external_files: Iterable[str]) -> int:
    return sum((path.parent / name).stat().st_size for name in (path.name, *external_files))


def save_model(model: ModelProto, original_path: Path, directory: Path) -> Path:
    """Writes `model` under the original's file name, beside copies of the original's external data."""
    directory.mkdir(parents=True, exist_ok=True)
    for location in list_external_files(model):
        (directory / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original_path.parent / location, directory / location)
    (directory / original_path.name).write_bytes(model.SerializeToString())
    return directory / original_path.name


def publish_model(path: Path, external_files: Sequence[str], output_directory: Path) -> str:
    """Moves the directory of `path` to `fixed` or `fixed-N`, and returns the model's new relative path.

    An existing directory is reused if it has the same files, and is never overwritten.
    """
    names = [path.name, *external_files]
    for number in itertools.count(1):
        destination = output_directory / (_DIRECTORY_NAME + f"-{number}" * (number > 1))
        if not os.path.lexists(destination):
            shutil.move(path.parent, destination)
            break
        if filecmp.cmpfiles(path.parent, destination, names, shallow=False)[0] == names:
            break
    return f"{destination.name}/{path.name}"
