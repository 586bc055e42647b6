"""Serializes a case, using only ONNX Runtime's keys wherever they can express it."""

import hashlib
import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, numpy_helper

from conformance.casefile.attributes import serialize_attribute
from conformance.casefile.files import replace_file
from conformance.casefile.layout import format_comment, format_json
from conformance.casefile.tensors import SeededTensor, get_npy_dtype, has_unusual_nan, to_json_values
from conformance.core.case import DEFAULT_OPSET, Case, Node
from conformance.core.dtypes import Array, get_dtype_name
from conformance.core.tensor_specs import TensorSpec

MAX_LISTED_ELEMENTS_WITH_SPEC = 64
MAX_LISTED_ELEMENTS = 4096
OMITTED_TENSOR = {"data": None, "type": "float32"}


def write_case(case: Case, path: Path | str, comment: str = "") -> list[Path]:
    """Returns the files written: `path`, then a .npy file for each tensor not stored as text."""
    files = serialize_case_files(case, Path(path), comment)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    for file_path, content in reversed(files.items()):
        replace_file(file_path, content)
    return list(files)


def serialize_case_files(case: Case, path: Path, comment: str = "") -> dict[Path, bytes]:
    """Returns the content of each file that `write_case` writes."""
    writer = Writer(path)
    text = format_comment(comment) + format_json([writer.serialize_group(case)]) + "\n"
    return {path: text.encode(), **writer.arrays}


def dump_inline_case(case: Case, max_length: int) -> str | None:
    """Returns a self-contained case file on one line, or None if it exceeds `max_length` characters."""
    if sum(x.size for name, x in case.inputs.items() if name not in case.tensor_specs) > max_length:
        return None
    text = json.dumps([Writer().serialize_group(case)], separators=(",", ":"))
    return text if len(text) <= max_length else None


def dump_case(case: Case, comment: str = "") -> str:
    """Returns the text of a self-contained case file."""
    return format_comment(comment) + format_json([Writer().serialize_group(case)]) + "\n"


def is_single_operator_case(case: Case) -> bool:
    """Whether the case is one node whose inputs and outputs are positional."""
    if len(case.nodes) != 1:
        return False
    (node,) = case.nodes
    inputs, outputs = ([name for name in names if name] for names in (node.inputs, node.outputs))
    has_graph = any(isinstance(value, GraphProto) for value in node.attributes.values())
    return not has_graph and sorted(inputs) == sorted(case.inputs) and tuple(outputs) == case.outputs


@dataclass
class Writer:
    """Builds the JSON values of a file. If `path` is given, large tensors go to .npy files next to it."""

    path: Path | None = None
    arrays: dict[Path, bytes] = field(default_factory=dict)

    def save_arrays(self) -> None:
        for path, content in self.arrays.items():
            replace_file(path, content)

    def serialize_group(self, case: Case) -> dict[str, Any]:
        is_single_node, node = is_single_operator_case(case), case.nodes[0]
        group: dict[str, Any] = {"name": case.operator}
        opsets = dict(case.opsets)
        if is_single_node:
            group |= {"operator": node.op, "attributes": self._serialize_attributes(node)}
            opsets = {node.domain: opsets[node.domain]} | (
                {} if opsets[""] == DEFAULT_OPSET else {"": opsets[""]}
            )
        else:
            group["nodes"] = [self._serialize_node(each) for each in case.nodes]
        imports = [{"domain": domain, "version": version} for domain, version in opsets.items()]
        group["opset"] = imports if len(imports) > 1 else imports[0]
        inputs, outputs = (
            (node.inputs, node.outputs) if is_single_node else (tuple(case.inputs), case.outputs)
        )
        if case.declared != "none":
            group["inputShapeDefinitions"] = _serialize_shape_definitions(case, inputs)
        if declared := case.declared_outputs:
            group["outputDefinitions"] = [
                {
                    "dims": [d if isinstance(d, str) else int(d) for d in declared[name][1]],
                    "type": get_dtype_name(declared[name][0]),
                }
                if name in declared
                else {}
                for name in outputs
            ]
        if case.real_data:
            group["realData"] = True
        if case.optimize:
            group["optimize"] = True
        if case.repeats != 1:
            group["repeats"] = case.repeats
        entry: dict[str, Any] = {"name": case.name}
        if case.history:
            entry["history"] = [self.serialize_group(earlier) for earlier in case.history]
        for key, names, serialize in (
            ("inputs", inputs, self._serialize_input),
            ("outputs", outputs, self._serialize_output),
        ):
            entry[key] = [
                ({} if is_single_node else {"name": name}) | serialize(case, name)
                if name
                else dict(OMITTED_TENSOR)
                for name in names
            ]
        if entry["outputs"] == [{}]:
            del entry["outputs"]
        return group | {"cases": [entry]}

    def serialize_tensor(self, tensor: Array, *, binary: bool = False) -> dict[str, Any]:
        if self.path is None or (tensor.size <= MAX_LISTED_ELEMENTS and not binary):
            return {"data": to_json_values(tensor)} | _serialize_type(tensor)
        stream = io.BytesIO()
        np.save(stream, tensor.astype(get_npy_dtype(tensor.dtype), copy=False), allow_pickle=False)
        content = stream.getvalue()
        # The name includes a content hash, so a write never changes a file that another case reads.
        path = self.path.with_name(f"{self.path.stem}.{hashlib.sha256(content).hexdigest()[:12]}.npy")
        self.arrays[path] = content
        return {"file": path.name} | _serialize_type(tensor)

    def _serialize_input(self, case: Case, name: str) -> dict[str, Any]:
        tensor, tensor_spec = case.inputs[name], case.tensor_specs.get(name)
        constant = {"constant": True} if name in case.constants else {}
        if (
            tensor_spec
            and tensor.size > MAX_LISTED_ELEMENTS_WITH_SPEC
            and _is_generated_by(tensor_spec, tensor)
        ):
            low, high = (
                x.item() if isinstance(x, np.generic) else x for x in (tensor_spec.low, tensor_spec.high)
            )
            seeded = {
                "seed": int(tensor_spec.seed),
                "distribution": tensor_spec.distribution,
                "low": low,
                "high": high,
                **({"period": tensor_spec.period} if 0 < tensor_spec.period < tensor.size else {}),
            }
            return seeded | _serialize_type(tensor) | constant
        return self.serialize_tensor(tensor, binary=has_unusual_nan(tensor)) | constant

    def _serialize_output(self, case: Case, name: str) -> dict[str, Any]:
        return self.serialize_tensor(case.expected[name]) if name in case.expected else {}

    def _serialize_node(self, node: Node) -> dict[str, Any]:
        fields = {
            "name": node.name,
            "operator": node.op,
            "domain": node.domain,
            "attributes": self._serialize_attributes(node),
        }
        present = {key: value for key, value in fields.items() if value}
        return present | {"inputs": list(node.inputs), "outputs": list(node.outputs)}

    def _serialize_attributes(self, node: Node) -> list[dict[str, Any]]:
        serialized = []
        for attribute in node.to_proto().attribute:
            if attribute.type == AttributeProto.TENSOR:
                kind, data = "tensor", self.serialize_tensor(numpy_helper.to_array(attribute.t))
            else:
                kind, data = serialize_attribute(attribute)
            serialized.append({"name": attribute.name, "data": data, "type": kind})
        return serialized


def _serialize_type(tensor: Array) -> dict[str, Any]:
    return {"dims": list(tensor.shape), "type": get_dtype_name(tensor.dtype)}


def _is_generated_by(tensor_spec: TensorSpec, tensor: Array) -> bool:
    return SeededTensor(tensor_spec, tensor.shape, tensor.dtype).make_tensor().tobytes() == tensor.tobytes()


def _serialize_shape_definitions(case: Case, inputs: tuple[str, ...]) -> Any:
    """ONNX Runtime's runner rejects "static" and "rankOnly" when an input is omitted."""
    if isinstance(case.declared, str) and all(inputs):
        return case.declared
    definitions: dict[str, list[int | str] | None] = {"": []}
    for value in case.to_model().graph.input:
        tensor_type = value.type.tensor_type
        dimensions = [dim.dim_param or dim.dim_value for dim in tensor_type.shape.dim]
        definitions[value.name] = dimensions if tensor_type.HasField("shape") else None
    return [definitions[name] if name in definitions else list(case.inputs[name].shape) for name in inputs]
