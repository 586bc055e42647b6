"""Parses case files. Parsing continues after an error, so that one pass reports all of them."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from conformance.casefile.definitions import MAX_ELEMENTS, TENSOR_TYPES
from conformance.casefile.errors import JsonPath, ValidationError, format_value
from conformance.casefile.fields import FieldReader, Fields
from conformance.casefile.graphs import Graph, read_graph
from conformance.casefile.schemas import find_schema
from conformance.casefile.source import ParseError, Source
from conformance.casefile.tensors import LazyTensors, SeededTensor
from conformance.casefile.validity import find_errors, get_read_names
from conformance.core.case import Case, Node, ShapeDeclaration, get_operator_label
from conformance.core.dtypes import Array, DType
from conformance.core.errors import UserError
from conformance.core.tensor_specs import TensorSpec
from conformance.core.text import escape_line


@dataclass(frozen=True)
class Problem:
    """A case, or a whole file, that cannot run."""

    origin: str  # "path:line" of the first error
    name: str
    operator: str  # "" if unknown
    message: str


@dataclass(frozen=True)
class Entry:
    """A case of a file. `case` is None if there are errors."""

    json_path: JsonPath
    name: str
    operator: str
    case: Case | None
    errors: list[ValidationError]


def read_cases(path: Path | str) -> list[Case | Problem]:
    """Returns the file's cases in order, with a `Problem` for each invalid one. Never raises on bad input."""
    path = Path(path)
    try:
        file = CaseFile(path)
    except ParseError as error:
        return [Problem(f"{path}:{error.line}", path.name, "", error.message)]
    return [entry.case or file.to_problem(entry) for entry in file.entries]


def parse_inline_case(text: str, origin: str) -> Case:
    """The inverse of `dump_inline_case`. Raises `UserError`, naming `origin`, if `text` is not one valid case."""
    try:
        file = CaseFile(Path(os.devnull, "inline"), text)
    except ParseError as error:
        raise UserError(f"{origin}: {error.message}") from None
    entry, *other_entries = file.entries
    if other_entries or entry.case is None:
        raise UserError(
            f"{origin}: {'expected one case' if other_entries else file.to_problem(entry).message}"
        )
    return replace(entry.case, origin=origin)


@dataclass
class _Tensors:
    """The inputs or outputs of a case. The name of an omitted one is ""."""

    names: list[str] = field(default_factory=list)
    values: dict[str, Array | SeededTensor] = field(default_factory=dict)
    tensor_specs: dict[str, TensorSpec] = field(default_factory=dict)
    constants: set[str] = field(default_factory=set)
    json_paths: dict[JsonPath, JsonPath] = field(default_factory=dict)


class CaseFile:
    """Raises `ParseError` if the file is not JSONC. `warnings` names the ignored keys."""

    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path = path
        self.source = Source.read(path) if text is None else Source(text)
        self._reader = FieldReader(self.source, path.parent)
        self.warnings = self._reader.warnings
        groups = self.source.value
        if not isinstance(groups, list) or not groups:
            raise ParseError("a case file is a list of one or more groups: [{...}]", self.source.get_line(()))
        self.entries = [entry for i, group in enumerate(groups) for entry in self._read_group(group, (i,))]

    def to_problem(self, entry: Entry) -> Problem:
        (line, first), *rest = sorted(
            (self.source.get_line(error.json_path), error.message) for error in entry.errors
        )
        message = "; ".join([first, *(f"line {line}: {message}" for line, message in rest[:4])])
        return Problem(f"{self.path}:{line}", entry.name, entry.operator, escape_line(message))

    def _read_group(self, value: Any, json_path: JsonPath) -> list[Entry]:
        outer_errors, self._reader.errors = self._reader.errors, []
        group = self._reader.read_fields("group", value, json_path)
        graph = read_graph(self._reader, group)
        operator = "+".join(dict.fromkeys(get_operator_label(node.op, node.domain) for node in graph.nodes))
        title = group.values.get("name", "")
        if group.values.get("cases") == []:
            self._reader.add_error((*json_path, "cases"), '"cases" is empty')
        group_errors, entries = self._reader.errors, []
        for index, item in enumerate(group.values.get("cases", ())):
            self._reader.errors = list(group_errors)
            fields = self._reader.read_fields("case", item, (*json_path, "cases", index))
            name = _make_case_name(title, operator, fields.values.get("name") or f"case {index + 1}")
            case = self._read_case(name, group, graph, fields)
            entries.append(Entry(fields.json_path, name, operator, case, self._reader.errors))
        self._reader.errors = outer_errors
        return entries or [
            Entry(json_path, title or operator or self.path.name, operator, None, group_errors)
        ]

    def _read_tensors(self, case: Fields, role: str, is_single_node: bool) -> _Tensors:
        tensors = _Tensors()
        for index, fields in enumerate(self._reader.iter_fields("tensor", case, f"{role}s")):
            if is_single_node and fields.values.get("data", ()) is None:
                tensors.names.append("")
                continue
            name = f"{role}_{index}" if is_single_node else fields.values.get("name", "")
            if not name or ("tensor", name) in tensors.json_paths:
                self._reader.add_error(
                    fields.json_path, f'with "nodes", each {role} needs a "name" of its own'
                )
            tensors.names.append(name)
            tensors.json_paths["tensor", name] = fields.json_path
            if role == "output" and fields.values.keys() <= {"name"}:
                continue
            if (
                role == "output"
                and not fields.has_errors
                and not fields.values.keys() & {"data", "seed", "file"}
            ):
                self._reader.add_error(
                    fields.json_path,
                    'this output has no "data"; to store no values, remove "dims" and "type" too',
                )
                continue
            value, tensor_spec = self._reader.read_tensor(fields)
            if value is not None:
                tensors.values[name] = value
            if tensor_spec:
                tensors.tensor_specs[name] = tensor_spec
            if fields.values.get("constant"):
                tensors.constants.add(name)
        if sum(math.prod(value.shape) for value in tensors.values.values()) > MAX_ELEMENTS:
            self._reader.add_error(
                case.json_path, f"the {role}s exceed the limit of {MAX_ELEMENTS:,} elements in total"
            )
        return tensors

    def _read_case(self, name: str, group: Fields, graph: Graph, fields: Fields) -> Case | None:
        inputs, outputs = (
            self._read_tensors(fields, role, graph.is_single_node) for role in ("input", "output")
        )
        declared = self._read_shape_declaration(group, inputs)
        history = self._read_history(fields)
        if not graph.is_checkable or "inputs" not in fields.values:
            return None
        nodes = tuple(graph.nodes)
        if graph.is_single_node:
            (node,) = nodes
            names = outputs.names or [
                f"output_{i}" for i in range(_get_output_count(node, inputs, graph.opsets))
            ]
            nodes = (Node(node.op, tuple(inputs.names), tuple(names), node.attributes, node.domain),)
        output_names = tuple(filter(None, outputs.names)) if outputs.names else find_unused_outputs(nodes)
        json_paths = graph.json_paths | outputs.json_paths | inputs.json_paths
        if graph.is_single_node:
            json_paths |= {("node", 0, key): (*fields.json_path, key) for key in ("inputs", "outputs")}
        input_tensors = {name: inputs.values.get(name) for name in inputs.names if name}
        for error in find_errors(nodes, input_tensors, output_names, graph.opsets, graph.invalid_attributes):
            self._reader.add_error(
                _translate_path(error.json_path, json_paths) or fields.json_path, error.message
            )
        declared_outputs = self._read_output_definitions(
            group, nodes[0].outputs if graph.is_single_node else output_names
        )
        if self._reader.errors:
            return None
        return Case(
            name,
            nodes,
            _make_tensor_mapping(inputs.values),
            output_names,
            graph.opsets,
            _make_tensor_mapping(outputs.values),
            frozenset(inputs.constants),
            inputs.tensor_specs,
            declared,
            group.values.get("optimize", False),
            group.values.get("repeats", 1),
            history,
            f"{self.path}:{self.source.get_line(fields.json_path)}",
            declared_outputs=declared_outputs,
            real_data=group.values.get("realData", False),
        )

    def _read_output_definitions(
        self, group: Fields, names: Sequence[str]
    ) -> dict[str, tuple[DType, list[int | str]]]:
        definitions = list(self._reader.iter_fields("output definition", group, "outputDefinitions"))
        if definitions and len(definitions) != len(names):
            message = f'"outputDefinitions" lists {len(definitions)} outputs, but a case has {len(names)}'
            self._reader.add_error((*group.json_path, "outputDefinitions"), message)
        declared = {}
        for name, definition in zip(names, definitions):
            if name and definition.values.keys() == {"dims", "type"}:
                declared[name] = TENSOR_TYPES[definition.values["type"]], definition.values["dims"]
            elif definition.values and not definition.has_errors:
                self._reader.add_error(definition.json_path, 'a defined output needs "dims" and "type"')
        return declared

    def _read_shape_declaration(self, group: Fields, inputs: _Tensors) -> ShapeDeclaration:
        definitions = group.values.get("inputShapeDefinitions", "none")
        if not isinstance(definitions, list):
            return definitions
        if len(definitions) != len(inputs.names):
            message = (
                f'"inputShapeDefinitions" lists {len(definitions)} inputs, but a case has {len(inputs.names)}'
            )
            self._reader.add_error((*group.json_path, "inputShapeDefinitions"), message)
            return "none"
        declared = {name: dimensions for name, dimensions in zip(inputs.names, definitions) if name}
        for name, tensor in inputs.values.items():
            dimensions, shape = declared.get(name), list(tensor.shape)
            if dimensions is not None and (
                len(dimensions) != len(shape)
                or any(a != b for a, b in zip(dimensions, shape) if isinstance(a, int))
            ):
                message = f'dims {shape} do not fit {format_value(dimensions)} of "inputShapeDefinitions"'
                self._reader.add_error(inputs.json_paths["tensor", name], message)
        return declared

    def _read_history(self, case: Fields) -> tuple[Case, ...]:
        cases: list[Case] = []
        for index, group in enumerate(case.values.get("history", ())):
            for entry in self._read_group(group, (*case.json_path, "history", index)):
                self._reader.errors += entry.errors
                cases += [*entry.case.history, entry.case] if entry.case else []
        return tuple(cases)


def find_unused_outputs(nodes: tuple[Node, ...]) -> tuple[str, ...]:
    """Returns the outputs that no node reads."""
    read = {name for node in nodes for name in get_read_names(node)}
    return tuple(name for node in nodes for name in node.outputs if name and name not in read)


def _get_output_count(node: Node, inputs: _Tensors, opsets: Mapping[str, int]) -> int:
    """Returns the minimum number of outputs, for a case that lists none."""
    if node.op == "Split":
        sizes = inputs.values.get("input_1", node.attributes.get("split"))
        count = (
            len(sizes)
            if isinstance(sizes, list)
            else node.attributes.get("num_outputs", getattr(sizes, "size", 1))
        )
        return count if isinstance(count, int) and 0 < count <= 10_000 else 1
    try:
        return max(1, find_schema(node.op, node.domain, opsets[node.domain]).definition.min_output)
    except ValidationError:
        return 1


def _make_case_name(title: str, operator: str, name: str) -> str:
    return name if title in ("", operator, name) else f"{title}: {name}"


def _translate_path(json_path: JsonPath, json_paths: Mapping[JsonPath, JsonPath]) -> JsonPath:
    for length in range(len(json_path), 0, -1):
        if json_path[:length] in json_paths:
            return (*json_paths[json_path[:length]], *json_path[length:])
    return ()


def _make_tensor_mapping(values: Mapping[str, Array | SeededTensor]) -> Mapping[str, Array]:
    lazy = LazyTensors(values)
    return lazy if any(isinstance(value, SeededTensor) for value in values.values()) else dict(lazy)
