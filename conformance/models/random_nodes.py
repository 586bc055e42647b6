"""Replaces each random node with a model input, so that the target and the CPU get the same noise.

The shape of the noise can depend on the data, as in Piper, so the input is a fixed table that the graph tiles.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from conformance.casefile.attributes import iter_subgraphs
from conformance.core.dtypes import Array
from conformance.models.derived_models import read_proto, write_derived_model
from conformance.models.graph import Model, ModelNode, UncheckableModel
from conformance.models.loading import load_model

NOISE_PREFIX = "conformance_noise_"  # of the added inputs, nodes and tensors
_TABLE_SIZE = 16_381  # a prime, so that no dimension repeats with it
_MIN_OPSET = 10  # Slice takes its bounds as inputs
_RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial")

# Computes `noise`, which has the shape `shape`, from `table`.
_READ_TABLE = f"""
    zero = Constant<value = int64[1] {{0}}>()  one = Constant<value = int64[1] {{1}}>()
    table_size = Constant<value = int64[1] {{{_TABLE_SIZE}}}>()
    scalar_size = Size(template)  size = Reshape(scalar_size, one)  shape = Shape(template)
    quotient = Div(size, table_size)  repeats = Add(quotient, one)
    tiled = Tile(table, repeats)  flat = Slice(tiled, zero, size)  noise = Reshape(flat, shape)
"""
# By operator: the nodes before `_READ_TABLE`, which compute `template`, and the nodes after it.
_FIXED_SHAPE = "sizes = Constant<value = int64[{rank}] {{{shape}}}>()  template = ConstantOfShape(sizes)"
_BODIES = {
    "RandomNormal": (_FIXED_SHAPE, "y0 = Identity(noise)"),
    "RandomUniform": (_FIXED_SHAPE, "y0 = Identity(noise)"),
    "RandomNormalLike": ("", "y0 = Identity(noise)"),
    "RandomUniformLike": ("", "y0 = Identity(noise)"),
    "Bernoulli": ("", "hit = Less(noise, x0)  y0 = Cast<to = {dtype}>(hit)"),
    "Multinomial": (
        "sizes = Constant<value = int64[3] {{{sample_size}, 1, 1}}>()  template = Expand(x0, sizes)",
        "scores = Add(template, noise)  best = ArgMax<axis = 2, keepdims = 0>(scores)"
        "  rows = Transpose(best)  y0 = Cast<to = {dtype}>(rows)",
    ),
    "Dropout": (
        "",
        "ratio = Cast<to = {input_type}>(x1)  dropped = Less(noise, ratio)  y1 = Not(dropped)"
        "  kept = Cast<to = {input_type}>(y1)  masked = Mul(x0, kept)  float_one = Cast<to = {input_type}>(one)"
        "  kept_ratio = Sub(float_one, ratio)  scaled = Div(masked, kept_ratio)  y0 = Reshape(scaled, shape)",
    ),
}


def list_random_nodes(model: Model) -> list[ModelNode]:
    return [each for each in model.nodes.values() if _is_random(model, each)]


def is_noise_node(node: ModelNode) -> bool:
    """Whether `replace_random_nodes` added it."""
    return node.runtime_name.startswith(NOISE_PREFIX)


def _is_random(model: Model, model_node: ModelNode) -> bool:
    node = model_node.node
    if node.op == "Dropout" and all(node.inputs) and len(node.inputs) == 3:
        return node.inputs[2] in model.weights and bool(model.weights[node.inputs[2]].read().any())
    return not node.domain and node.op.startswith(_RANDOM_PREFIXES)


def replace_random_nodes(model: Model, seed: int, directory: Path) -> tuple[Model, dict[str, Array]]:
    """The edited model, or `model` itself if it has no random node, and the values of the new inputs."""
    if not (random_nodes := list_random_nodes(model)):
        return model, {}
    if model.opsets[""] < _MIN_OPSET:
        raise UncheckableModel(
            f"{model.path} has random nodes and an opset below {_MIN_OPSET}; convert it to a newer one"
        )
    proto = read_proto(model)
    if proto.functions:
        from onnx.inliner import inline_local_functions

        proto = inline_local_functions(proto)
    training_outputs = {model.tensor_names[each.writes[0]].rpartition("/")[2] for each in random_nodes}
    # Inference copies the weights twice, and a node that names its `dtype` does not need its input's.
    has_types = all(
        each.node.op.startswith("Random") and "dtype" in each.node.attributes for each in random_nodes
    )
    element_types = {} if has_types else _infer_element_types(proto)
    tables: dict[str, Array] = {}
    for graph in list(iter_subgraphs(proto.graph)):
        for index in reversed(range(len(graph.node))):
            node = graph.node[index]
            is_training = node.op_type == "Dropout" and node.output[0].rpartition("/")[2] in training_outputs
            if is_training or node.op_type.startswith(_RANDOM_PREFIXES):
                name = f"{NOISE_PREFIX}{len(tables)}"
                random = np.random.default_rng([seed % 2**64, len(tables)])
                tables[name], replacement = _make_replacement(node, name, element_types, random)
                del graph.node[index]
                for offset, new_node in enumerate(replacement):
                    graph.node.insert(index + offset, new_node)
    for name, table in tables.items():
        data_type = helper.np_dtype_to_tensor_dtype(table.dtype)
        proto.graph.input.append(helper.make_tensor_value_info(name, data_type, table.shape))
    return load_model(write_derived_model(proto, model.path, directory), directory, model), tables


def _infer_element_types(proto: onnx.ModelProto) -> dict[str, int]:
    return {
        value.name: value.type.tensor_type.elem_type
        for graph in iter_subgraphs(onnx.shape_inference.infer_shapes(proto).graph)
        for value in (*graph.input, *graph.value_info, *graph.output)
    } | {tensor.name: tensor.data_type for tensor in proto.graph.initializer}


def _make_replacement(
    node: onnx.NodeProto, name: str, element_types: Mapping[str, int], random: np.random.Generator
) -> tuple[Array, list[onnx.NodeProto]]:
    attributes: dict[str, Any] = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    input_type = (node.input and element_types.get(node.input[0])) or TensorProto.FLOAT
    dtype = attributes.get("dtype", TensorProto.INT32 if node.op_type == "Multinomial" else input_type)
    if node.op_type.startswith("RandomNormal"):
        values = random.normal(attributes.get("mean", 0), attributes.get("scale", 1), _TABLE_SIZE)
    elif node.op_type == "Multinomial":
        values = random.gumbel(size=_TABLE_SIZE)
    else:
        values = random.uniform(attributes.get("low", 0), attributes.get("high", 1), _TABLE_SIZE)
    table_type = dtype if node.op_type.startswith("Random") else input_type
    shape = attributes.get("shape", ())
    fields = {"dtype": dtype, "input_type": input_type, "sample_size": attributes.get("sample_size", 1)}
    fields |= {"rank": len(shape), "shape": ", ".join(map(str, shape))}
    prologue, epilogue = (text.format(**fields) for text in _BODIES[node.op_type])
    nodes = list(onnx.parser.parse_graph(f"g () => () {{ {prologue} {_READ_TABLE} {epilogue} }}").node)
    names = {f"x{index}": each for index, each in enumerate(node.input)} | {"table": name}
    names |= {f"y{index}": each for index, each in enumerate(node.output) if each}
    names |= {} if prologue else {"template": node.input[0]}
    for new_node in nodes:
        new_node.name = f"{name}/{new_node.output[0]}"
        for tensor_names in (new_node.input, new_node.output):
            tensor_names[:] = [names.get(each, f"{name}/{each}") for each in tensor_names]
    return values.astype(helper.tensor_dtype_to_np_dtype(table_type)), nodes
