"""`conformance case new`: a valid case for an operator, with its schema in comments."""

import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from conformance.casefile.errors import ValidationError, format_unknown_name
from conformance.casefile.files import slugify
from conformance.casefile.layout import CommentedObject, format_comment, format_json
from conformance.casefile.schemas import Parameter, Schema, find_schema, get_schemas_by_operator
from conformance.casefile.validity import validate_case
from conformance.casefile.writer import Writer
from conformance.commands.case.reference_outputs import ReferenceWorker
from conformance.commands.case.samples import iter_sample_cases
from conformance.core.case import DEFAULT_OPSET, Case, get_operator_label
from conformance.core.dtypes import DTYPES_BY_NAME, Array, is_float
from conformance.core.errors import UserError
from conformance.core.shell import format_shell_command
from conformance.core.text import escape_line
from conformance.operators.registry import get_operators

_MAX_CANDIDATES = 200
_COMMENT_WIDTH = 96


def create_case(
    operator: str, path: Path | None, *, opset: int | None = None, element_type: str | None = None
) -> int:
    """The path "-" means standard output."""
    with ReferenceWorker() as worker:
        case, schema = make_starter_case(worker, operator, opset, element_type)
    path = path or Path(f"{slugify(case.operator)}.jsonc")
    if str(path) == "-":
        sys.stdout.write(format_commented_case(case, schema, "FILE"))
        return 0
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(format_commented_case(case, schema, format_shell_command([str(path)])))
    except FileExistsError:
        raise UserError(escape_line(f"{path} exists already; name another file with --output")) from None
    print(escape_line(f"wrote {path}", None))
    return 0


def make_starter_case(
    worker: ReferenceWorker, operator: str, opset: int | None, element_type: str | None
) -> tuple[Case, Schema]:
    if element_type is not None and element_type not in DTYPES_BY_NAME:
        raise UserError(format_unknown_name("type", element_type, DTYPES_BY_NAME))
    op, domain = _resolve_operator(operator)
    entry = get_operators().get(get_operator_label(op, domain))
    if opset is None:
        opset = entry.opsets[0] if entry else _get_default_opset(op, domain)
    try:
        schema = find_schema(op, domain, opset)
    except ValidationError as error:
        raise UserError(error.message) from None
    dtype = DTYPES_BY_NAME[element_type] if element_type else None
    candidates = (
        case
        for case in iter_sample_cases(schema, opset, dtype, entry)
        if not validate_case(case) and (dtype is None or any(x.dtype == dtype for x in case.inputs.values()))
    )
    if case := _select_case(worker, islice(candidates, _MAX_CANDIDATES)):
        return replace(case, name=f"a first {op} case", declared="none"), schema
    kind = f"{element_type} case" if element_type else "case"
    inputs = "; ".join(f"{each.name} ({_format_types(each)})" for each in schema.inputs)
    raise UserError(f"found no valid {kind} of {op} in opset {opset}. Its inputs: {inputs}")


def _resolve_operator(name_or_label: str) -> tuple[str, str]:
    """Without a domain, a standard operator takes precedence over a contrib one of the same name."""
    operators_by_name: dict[str, tuple[str, str]] = {}
    for op, versions in get_schemas_by_operator().items():
        for domain in sorted(
            {each.domain for each in versions}, key=lambda name: (name != "", "internal" in name, name)
        ):
            operators_by_name.setdefault(op, (op, domain))
            operators_by_name[f"{domain or 'ai.onnx'}.{op}"] = op, domain
    for candidate, operator in operators_by_name.items():
        if candidate.lower() == name_or_label.lower():
            return operator
    raise UserError(format_unknown_name("operator", name_or_label, operators_by_name))


def _get_default_opset(op: str, domain: str) -> int:
    versions = [each for each in get_schemas_by_operator()[op] if each.domain == domain]
    since_versions = [each.since_version for each in versions if not each.deprecated]
    if domain:
        return max(since_versions, default=1)
    for opset in (
        DEFAULT_OPSET,
        *(x for x in since_versions if x > DEFAULT_OPSET),
        *range(DEFAULT_OPSET, 0, -1),
    ):
        with suppress(ValidationError):
            find_schema(op, domain, opset)
            return opset
    return DEFAULT_OPSET


def _select_case(worker: ReferenceWorker, candidates: Iterable[Case]) -> Case | None:
    """Returns the first case with agreed, finite outputs; else the first with any outputs; else the first."""
    first_with_outputs = first = None
    rejection_reason = ""
    for case in candidates:
        first = first or case
        try:
            reference = worker.compute_outputs(case)
        except ValidationError as error:
            rejection_reason = rejection_reason or error.message
            continue
        if not reference.disagreement and all(map(_is_informative, reference.outputs.values())):
            return case
        first_with_outputs = first_with_outputs or case
    if first and not first_with_outputs:
        note = f"note: the case fits the schema, but its inputs must be edited: {rejection_reason}"
        print(escape_line(note, 600), file=sys.stderr)
    return first_with_outputs or first


def _is_informative(output: Array) -> bool:
    return output.size > 0 and (not is_float(output.dtype) or bool(np.isfinite(output).all()))


def format_commented_case(case: Case, schema: Schema, path: str) -> str:
    group = CommentedObject(Writer().serialize_group(case))
    node = next(node for node in case.nodes if node.op == schema.definition.name)  # a sequence needs a graph
    entry = group["cases"][0] = CommentedObject(group["cases"][0])
    attributes = [
        _format_description(
            f"{name} ({kind}{', required' * (name in schema.required_attributes)})",
            schema.definition.attributes[name].description,
        )
        for name, kind in schema.attribute_types.items()
    ]
    if attributes:
        usage = 'Each attribute is {"name": ..., "data": ..., "type": ...}. There are:'
        group.key_comments = {
            "attributes" if "operator" in group else "nodes": "\n".join([usage, *attributes])
        }
    usage = '"data" is flat, in row-major order. "seed": 1 instead gives random values.'
    if any(each.optional for each in schema.inputs):
        usage += '\n{"data": null} omits an optional input. A trailing one can be removed.'
    entry.key_comments = {"inputs": "\n".join([usage, *_describe_parameters(schema.inputs)])}
    usage = '"outputs" is optional: the references compute them.'
    if len(schema.outputs) > 1 or any(each.variadic for each in schema.outputs):
        usage += ' To check two without storing values: "outputs": [{}, {}].'
    entry.comment = "\n".join([usage, *_describe_parameters(schema.outputs)])
    header = [
        _format_description(f"{node.op}, opset {case.opsets[node.domain]}", schema.definition.doc or "", ""),
        "Edit the inputs, then:",
        f"  conformance case record {escape_line(path)}",
        f"  conformance run {escape_line(path)}",
    ]
    return format_comment("\n".join(header)) + format_json([group]) + "\n"


def _describe_parameters(parameters: Sequence[Parameter]) -> list[str]:
    return [
        _format_description(
            f"{each.name} ({'optional; ' * each.optional}{'one or more; ' * each.variadic}{_format_types(each)})",
            each.description,
        )
        for each in parameters
    ]


def _format_types(parameter: Parameter) -> str:
    names = parameter.element_types
    return (
        "any type"
        if set(names) >= set(DTYPES_BY_NAME) - {"int4", "uint4"}
        else ", ".join(names) or "no type that a case can hold"
    )


def _format_description(subject: str, description: str, indent: str = "  ") -> str:
    """Formats `subject` with the first sentence of `description`."""
    sentence = re.split(r"(?<!i\.e\.)(?<!e\.g\.)(?<=\.)\s|\n\s*\n", description.strip(), maxsplit=1)[0]
    text = f"{subject}: {textwrap.shorten(sentence, 200, placeholder=' ...')}".removesuffix(": ")
    return textwrap.fill(text, _COMMENT_WIDTH, initial_indent=indent, subsequent_indent=indent * 2)
