"""Reads the model of a group: nodes, attributes and opsets."""

from dataclasses import dataclass
from typing import Any

from conformance.casefile.attributes import read_attribute
from conformance.casefile.errors import JsonPath, ValidationError, format_value
from conformance.casefile.fields import FieldReader, Fields
from conformance.casefile.tensors import SeededTensor
from conformance.core.case import DEFAULT_OPSET, Node


@dataclass
class Graph:
    """With `is_single_node`, the node has no input or output names yet."""

    nodes: list[Node]
    json_paths: dict[JsonPath, JsonPath]  # from the paths of `find_errors` to those in the file
    opsets: dict[str, int]
    is_single_node: bool
    is_checkable: bool  # false if earlier errors make schema validation meaningless
    invalid_attributes: set[str]  # names of attributes whose values could not be parsed


def read_graph(reader: FieldReader, group: Fields) -> Graph:
    values = group.values
    opsets, is_checkable = {}, True
    for opset in reader.iter_fields("opset", group, "opset"):
        is_checkable &= not opset.has_errors
        opsets[_get_domain(opset)] = opset.values.get("version", DEFAULT_OPSET)
    graph = Graph([], {}, {"": DEFAULT_OPSET} | opsets, "nodes" not in values, is_checkable, set())
    if ("operator" in values) == bool(values.get("nodes")) or (
        not graph.is_single_node and values.keys() & {"operator", "attributes"}
    ):
        graph.is_checkable = False
        if not group.has_errors:
            reader.add_error(
                group.json_path, 'a group needs either "operator" and its "attributes", or "nodes"'
            )
    elif graph.is_single_node:
        attributes = _read_attributes(reader, group, graph)
        graph.nodes.append(Node(values["operator"], (), (), attributes, next(iter(opsets), "")))
    else:
        for node in reader.iter_fields("node", group, "nodes"):
            graph.is_checkable &= not node.has_errors
            get = node.values.get
            tensor_names = tuple(get("inputs", ())), tuple(get("outputs", ()))
            attributes = _read_attributes(reader, node, graph)
            graph.nodes.append(
                Node(get("operator", ""), *tensor_names, attributes, _get_domain(node), get("name", ""))
            )
    return graph


def _read_attributes(reader: FieldReader, owner: Fields, graph: Graph) -> dict[str, Any]:
    """Reads the attributes of the next node of `graph`."""
    node: JsonPath = ("node", len(graph.nodes))
    graph.json_paths[node] = owner.json_path
    attributes: dict[str, Any] = {}
    for attribute in reader.iter_fields("attribute", owner, "attributes"):
        name, data_path = attribute.values.get("name", ""), (*attribute.json_path, "data")
        graph.json_paths[*node, "attributes", name] = attribute.json_path
        if name in attributes:
            reader.add_error(attribute.json_path, f"the attribute {format_value(name)} is given twice")
        value = None
        if not attribute.has_errors and attribute.values["type"] == "tensor":
            tensor, _ = reader.read_tensor(reader.read_fields("tensor", attribute.values["data"], data_path))
            value = tensor.make_tensor() if isinstance(tensor, SeededTensor) else tensor
        elif not attribute.has_errors:
            try:
                value = read_attribute(attribute.values["type"], attribute.values["data"])
            except ValidationError as error:
                reader.add_error(data_path, error.message)
        if value is None:
            graph.invalid_attributes.add(name)
        else:
            attributes[name] = value
    return attributes


def _get_domain(fields: Fields) -> str:
    domain = fields.values.get("domain", "")
    return "" if domain == "ai.onnx" else domain
