"""Validates a case against the operator schemas and ONNX's shape inference."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, TensorProto, TypeProto, helper, numpy_helper

from conformance.casefile.attributes import iter_stored_tensors, iter_subgraphs
from conformance.casefile.definitions import TENSOR_TYPES
from conformance.casefile.errors import JsonPath, ValidationError, format_unknown_name, format_value
from conformance.casefile.schemas import Parameter, Schema, find_schema
from conformance.casefile.tensors import LazyTensors, SeededTensor, check_shape_limits
from conformance.core.case import Case, Node
from conformance.core.dtypes import Array, get_dtype_name
from conformance.core.text import escape_line

_MAX_INFERENCE_ELEMENTS = 256  # shape inference reads the values of shapes and axes


def validate_case(case: Case) -> list[str]:
    """Returns the validation errors of `case`; empty if it is valid ONNX."""
    inputs = case.inputs.sources if isinstance(case.inputs, LazyTensors) else case.inputs
    return [error.message for error in find_errors(case.nodes, inputs, case.outputs, case.opsets)]


def find_errors(
    nodes: Sequence[Node],
    inputs: Mapping[str, Array | SeededTensor | None],
    outputs: Sequence[str],
    opsets: Mapping[str, int],
    invalid_attributes: Collection[str] = (),
) -> Iterator[ValidationError]:
    """An input of None is unknown. `invalid_attributes` are present, but their values are unknown.

    An error's path is ("tensor", name), or ("node", index) with an optional key and attribute name.
    """
    types = {name: _make_type_proto(tensor) for name, tensor in inputs.items()}
    values = {
        name: numpy_helper.from_array(tensor)
        for name, tensor in inputs.items()
        if isinstance(tensor, np.ndarray) and tensor.size <= _MAX_INFERENCE_ELEMENTS
    }
    for index, node in enumerate(nodes):
        inferred: dict[str, TypeProto] = {}
        errors = list(_check_tensor_names(node, types))
        try:
            schema = _find_node_schema(node, opsets)
            errors += [*_check_attributes(node, schema, invalid_attributes), *_check_arity(node, schema)]
            errors += _check_input_types(node, schema, types)
            if not errors and not invalid_attributes and schema.is_standard:
                inferred = _infer_output_types(node, schema, types, values, opsets)
        except ValidationError as error:
            errors.append(error)
        for each in errors:
            is_input_error = each.json_path[:1] == ("tensor",) and each.json_path[1] in inputs
            json_path: JsonPath = each.json_path if is_input_error else ("node", index, *each.json_path)
            yield ValidationError(each.message, json_path)
        types |= {name: inferred.get(name, TypeProto()) for name in node.outputs if name}
    for name in outputs:
        if name not in types:
            yield ValidationError(format_unknown_name("output", name, types), ("tensor", name))
        elif kind := _get_unsupported_kind(types[name]):
            yield ValidationError(
                f"the output {format_value(name)} is a {kind}, which a case cannot hold", ("tensor", name)
            )
    if not outputs:
        yield ValidationError("the case has no output")


def _get_unsupported_kind(declared: TypeProto) -> str:
    """Returns a name such as "sequence" or "string tensor"; "" for a supported or unknown type."""
    kind, element = declared.WhichOneof("value"), declared.tensor_type.elem_type
    if element and helper.tensor_dtype_to_np_dtype(element).name not in TENSOR_TYPES:
        return f"{TensorProto.DataType.Name(element).lower()} tensor"
    return "" if kind in (None, "tensor_type") else kind.removesuffix("_type")


def _make_type_proto(tensor: Array | SeededTensor | None) -> TypeProto:
    if tensor is None:
        return TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)


def _find_node_schema(node: Node, opsets: Mapping[str, int]) -> Schema:
    if node.domain not in opsets:
        raise ValidationError(
            f'"opset" gives no version for the domain {format_value(node.domain)}', ("domain",)
        )
    try:
        return find_schema(node.op, node.domain, opsets[node.domain])
    except ValidationError as error:
        raise ValidationError(error.message, ("operator",)) from None


def _check_tensor_names(node: Node, types: Mapping[str, TypeProto]) -> Iterator[ValidationError]:
    for name in node.inputs:
        if name and name not in types:
            yield ValidationError(
                f"no input or earlier node produces it: {format_unknown_name('tensor', name, types)}",
                ("inputs",),
            )
    for name in dict.fromkeys(node.outputs):
        if name and (name in types or node.outputs.count(name) > 1):
            yield ValidationError(f"there are two tensors named {format_value(name)}", ("outputs",))


def _check_attributes(
    node: Node, schema: Schema, invalid_attributes: Collection[str]
) -> Iterator[ValidationError]:
    for attribute in node.to_proto().attribute:
        name, json_path = attribute.name, ("attributes", attribute.name)
        actual, expected = (
            AttributeProto.AttributeType.Name(attribute.type).lower(),
            schema.attribute_types.get(name),
        )
        if expected is None:
            yield ValidationError(
                format_unknown_name(f"{node.op} attribute", name, schema.attribute_types), json_path
            )
        elif actual != expected:
            yield ValidationError(
                f'the attribute "{name}" of {node.op} has the type "{expected}", not "{actual}"', json_path
            )
        elif actual == "graph" and any(map(_is_external, iter_stored_tensors(attribute.g))):
            yield ValidationError("a graph attribute may not refer to external data", json_path)
    for name in schema.required_attributes:
        if name not in node.attributes and name not in invalid_attributes:
            yield ValidationError(f'{node.op} needs the attribute "{name}" ({schema.attribute_types[name]})')


def _is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _check_arity(node: Node, schema: Schema) -> Iterator[ValidationError]:
    definition = schema.definition
    for role, names, parameters, min_count, max_count in (
        ("input", node.inputs, schema.inputs, definition.min_input, definition.max_input),
        ("output", node.outputs, schema.outputs, definition.min_output, definition.max_output),
    ):
        if not min_count <= len(names) <= max_count:
            span = (
                min_count
                if min_count == max_count
                else f"{min_count} or more"
                if max_count > 1000
                else f"{min_count} to {max_count}"
            )
            listing = ", ".join(parameter.name for parameter in parameters)
            message = f"{node.op} has {span} {role}{'s' * (max_count != 1)} ({listing}), not {len(names)}"
            yield ValidationError(message, (f"{role}s",))
            continue
        for name, parameter in zip(names, parameters):
            if not name and not parameter.optional and not parameter.variadic:
                yield ValidationError(
                    f"the {role} {parameter.name} of {node.op} is not optional", (f"{role}s",)
                )


def _check_input_types(
    node: Node, schema: Schema, types: Mapping[str, TypeProto]
) -> Iterator[ValidationError]:
    bound: dict[str, tuple[Parameter, str]] = {}
    variadic = [parameter for parameter in schema.inputs[-1:] if parameter.variadic]
    for name, parameter in zip(node.inputs, [*schema.inputs, *variadic * len(node.inputs)]):
        if name not in types or not (element := types[name].tensor_type.elem_type):
            continue
        actual = get_dtype_name(helper.tensor_dtype_to_np_dtype(element))
        first, expected = bound.get(parameter.type_variable, (parameter, actual))
        subject = f"the input {parameter.name} of {node.op}"
        if f"tensor({TensorProto.DataType.Name(element).lower()})" not in parameter.types:
            listing = ", ".join(parameter.element_types or sorted(parameter.types)[:3])
            yield ValidationError(f"{subject} cannot be {actual}; it takes {listing}", ("tensor", name))
        elif actual != expected:
            yield ValidationError(
                f"{subject} is {actual}, but must match {first.name}: {expected}", ("tensor", name)
            )
        elif parameter.type_variable:
            bound.setdefault(parameter.type_variable, (parameter, actual))


def _infer_output_types(
    node: Node,
    schema: Schema,
    types: dict[str, TypeProto],
    values: dict[str, TensorProto],
    opsets: Mapping[str, int],
) -> dict[str, TypeProto]:
    """Returns the node's output types; none if the type of an input is unknown."""
    known = {name: each for name, each in types.items() if each.WhichOneof("value")}
    if any(name in types and name not in known for name in get_read_names(node)):
        return {}
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema.definition, node.to_proto(), known, values, opset_imports=imports
        )
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        ValueError,
        RuntimeError,
        IndexError,
    ) as error:
        if values and "ParseData type mismatch" in str(error):  # it reads int32 axes as int64
            return _infer_output_types(node, schema, types, {}, opsets)
        detail = " ".join(str(error).split("] ", 1)[-1].split())
        raise ValidationError(
            f"{node.op} cannot take these inputs: {escape_line(detail[:300])}", ("inputs",)
        ) from None
    for each in inferred.values():
        if each.tensor_type.elem_type not in TensorProto.DataType.values():
            raise ValidationError(f"{each.tensor_type.elem_type} is not the number of an ONNX element type")
        if message := check_shape_limits([max(dim.dim_value, 0) for dim in each.tensor_type.shape.dim]):
            raise ValidationError(f"the output of {node.op} is too large: {message}", ("inputs",))
    return inferred


def get_read_names(node: Node) -> set[str]:
    """Returns the node's inputs, and every name that its subgraphs read."""
    names = set(node.inputs)
    for value in node.attributes.values():
        for graph in iter_subgraphs(value) if isinstance(value, GraphProto) else ():
            names.update(*(subgraph_node.input for subgraph_node in graph.node))
    return names - {""}
