"""Parses and serializes attribute values."""

import base64
import re
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, TensorProto, helper, numpy_helper

from conformance.casefile.definitions import MAX_NESTING, Key
from conformance.casefile.errors import ValidationError, format_value
from conformance.casefile.tensors import read_float, read_integer, to_json_values


def read_attribute(kind: str, data: Any) -> Any:
    """Parses an attribute of any type except "tensor"."""
    if kind == "graph":
        return _parse_graph("\n".join(map(_read_string, data if isinstance(data, list) else [data])))
    if kind == "graph-base64":
        try:
            return GraphProto.FromString(base64.b64decode(_read_string(data)))
        except (ValueError, DecodeError):
            raise ValidationError("this is not a GraphProto in base64") from None
    read = _READERS[kind.removesuffix("s")]
    if kind.endswith("s") != isinstance(data, list):
        raise ValidationError(
            f'the type "{kind}" takes {"a list" if kind.endswith("s") else "one value"}, not {format_value(data)}'
        )
    return [read(item) for item in data] if isinstance(data, list) else read(data)


def _read_int64(value: Any) -> int:
    number = read_integer(value)
    if not -(2**63) <= number < 2**63:
        raise ValidationError(f"{format_value(number)} does not fit int64")
    return number


def _read_float32(value: Any) -> float:
    number = read_float(value)
    if 3.4028235677e38 < abs(number) < np.inf:
        raise ValidationError(f"{format_value(number)} does not fit float32")
    return float(number)


def _read_string(value: Any) -> str:
    if message := Key("string").check_value('"data"', value):
        raise ValidationError(message)
    return value


_READERS: dict[str, Callable[[Any], Any]] = {
    "int": _read_int64,
    "float": _read_float32,
    "string": _read_string,
}


def _parse_graph(text: str) -> GraphProto:
    depths = accumulate(1 if bracket in "({" else -1 for bracket in re.findall(r"[(){}]", text))
    if max(depths, default=0) > MAX_NESTING:
        raise ValidationError(f"the graph is nested deeper than the limit of {MAX_NESTING}")
    try:
        return onnx.parser.parse_graph(text)
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError, DecodeError) as error:
        detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise ValidationError(
            f"the graph is not in ONNX's text syntax: {' '.join(detail.split())[:300]}"
        ) from None


def serialize_attribute(attribute: AttributeProto) -> tuple[str, Any]:
    """Returns the "type" and "data" of an attribute of any type except "tensor"."""
    kind = AttributeProto.AttributeType.Name(attribute.type).lower()
    value = helper.get_attribute_value(attribute)
    if kind == "graph":
        return _serialize_graph(value)
    items = value if isinstance(value, list) else [value]
    if kind in ("string", "strings"):
        items = [item.decode() for item in items]
    elif kind in ("int", "ints", "float", "floats"):
        items = to_json_values(np.array(items, np.int64 if "int" in kind else np.float32))
    else:
        raise ValueError(f"a case file cannot hold the {kind} attribute {attribute.name}")
    return kind, items if isinstance(value, list) else items[0]


def _serialize_graph(graph: GraphProto) -> tuple[str, Any]:
    """Uses ONNX's text syntax if the graph round-trips through it, and base64 otherwise."""
    try:
        lines = onnx.printer.to_text(graph).split("\n")
        if _canonicalize_graph(read_attribute("graph", lines)) == _canonicalize_graph(graph):
            return "graph", lines
    except (ValidationError, ValueError):
        pass
    return "graph-base64", base64.b64encode(graph.SerializeToString()).decode()


def _canonicalize_graph(graph: GraphProto) -> bytes:
    """Serializes `graph` in a canonical form, so that equivalent encodings compare equal."""
    copy = GraphProto.FromString(graph.SerializeToString())
    for tensor in iter_stored_tensors(copy):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    for subgraph in iter_subgraphs(copy):
        for node in subgraph.node:
            node.domain, node.name, node.overload, node.doc_string = node.domain, "", node.overload, ""
    return copy.SerializeToString()


def iter_subgraphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yields `graph` and its subgraphs at any depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from iter_subgraphs(subgraph)


def iter_stored_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    for subgraph in iter_subgraphs(graph):
        attributes = [attribute for node in subgraph.node for attribute in node.attribute]
        yield from subgraph.initializer
        yield from (attribute.t for attribute in attributes if attribute.HasField("t"))
        sparse = [attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor")]
        for tensor in (*subgraph.sparse_initializer, *sparse):
            yield from (tensor.values, tensor.indices)
