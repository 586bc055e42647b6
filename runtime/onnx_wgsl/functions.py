"""Operators that ONNX or a model defines as functions of other operators."""

import copy
from collections.abc import Iterable, Mapping, Sequence

import onnx
from onnx import defs, helper

from onnx_wgsl.dtypes import DType
from onnx_wgsl.layout import Shape


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy of `model` with its local functions inlined."""
    from onnx.inliner import inline_local_functions

    model = copy.deepcopy(model)
    defaults = {
        (local.domain, local.name, local.overload): local.attribute_proto for local in model.functions
    }

    def add_default_attributes(nodes: Iterable[onnx.NodeProto]) -> None:  # the inliner drops them
        for node in nodes:
            for attribute in node.attribute:
                add_default_attributes(attribute.g.node)
            provided = {attribute.name for attribute in node.attribute}
            known = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(default for default in known if default.name not in provided)

    for body in (model.graph, *model.functions):
        add_default_attributes(body.node)
    return inline_local_functions(model)


def has_body(domain: str, name: str, opset: int) -> bool:
    if not defs.has(name, opset, domain):
        return False
    schema = defs.get_schema(name, opset, domain)
    return schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]


def expand_function(
    node: onnx.NodeProto, domain: str, opsets: Mapping[str, int], inputs: Sequence[tuple[DType, Shape] | None]
) -> tuple[onnx.GraphProto, dict[str, int]]:
    """Returns the node's function body as a graph of the outputs that the node uses, and the body's opsets."""
    schema = defs.get_schema(node.op_type, opsets[domain], domain)
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x[0]), x[1])
            if x
            else onnx.TypeProto()
            for x in inputs
        ]
        types += [onnx.TypeProto()] * (len(node.input) - len(types))
        serialized = schema.get_context_dependent_function(  # type: ignore[attr-defined]
            node.SerializeToString(), [kind.SerializeToString() for kind in types]
        )
        function = onnx.FunctionProto.FromString(serialized)
    else:
        function = schema.function_body
    defaults = {name: declared.default_value for name, declared in schema.attributes.items()}
    _resolve_references(function.node, defaults | {attribute.name: attribute for attribute in node.attribute})
    graph = onnx.GraphProto(
        node=function.node,
        input=[onnx.ValueInfoProto(name=name) for name in function.input],
        output=[onnx.ValueInfoProto(name=name) for name, used in zip(function.output, node.output) if used],
    )
    return graph, {**opsets, **{opset.domain: opset.version for opset in function.opset_import}}


def _resolve_references(nodes: Iterable[onnx.NodeProto], provided: Mapping[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for attribute in list(node.attribute):
            if not attribute.ref_attr_name:
                _resolve_references(attribute.g.node, provided)
            elif provided[attribute.ref_attr_name].type:
                name = attribute.name
                attribute.CopyFrom(provided[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
