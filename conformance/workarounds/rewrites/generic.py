"""Rewrites that apply to many operators."""

from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from conformance.core.case import Node
from conformance.core.dtypes import FLOAT16, FLOAT32
from conformance.workarounds.builder import Builder, Value, require
from conformance.workarounds.registry import rewrite

# Their output types do not follow from the type of their float inputs.
_TYPE_CHANGING_OPERATORS = ("Cast", "CastLike", "BitCast", "EyeLike", "Bernoulli", "Shape", "Size")
# Their function bodies overflow, cancel or broadcast differently from the operator.
_INEXACT_FUNCTIONS = ("Celu", "GroupNormalization", "LayerNormalization", "ReduceLogSumExp", "Softplus")


@rewrite()
def compute_in_float32(b: Builder, *inputs: Value | None, **attributes: Any) -> list[Value]:
    """The node computed in float32."""
    source = b.source
    require(any(x and x.dtype == FLOAT16 for x in inputs) and source.op not in _TYPE_CHANGING_OPERATORS)
    require("dtype" not in attributes and "output_dtype" not in attributes)
    results = b.repeat_source(*(x and x.widen() for x in inputs), **attributes)
    return [
        replace(y, info=replace(y.info, dtype=FLOAT32)).cast(FLOAT16) if dtype == FLOAT16 else y
        for y, dtype in zip(results, b.output_dtypes)
    ]


def _load_function_body(b: Builder, inputs: tuple[Value | None, ...]) -> onnx.FunctionProto:
    require(not b.source.domain and onnx.defs.has(b.source.op, b.opset))
    require(b.source.op not in _INEXACT_FUNCTIONS)
    schema: Any = onnx.defs.get_schema(b.source.op, b.opset)
    if schema.has_context_dependent_function:
        types = [
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.info.shape)
            if x
            else onnx.TypeProto()
            for x in inputs
        ]
        versions = [each for each in schema.context_dependent_function_opset_versions if each <= b.opset]
        require(versions)
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions), b.source.to_proto().SerializeToString(), [x.SerializeToString() for x in types]
        )
    else:
        require(schema.has_function)
        body = schema.get_function_with_opset_version(b.opset)
    function = onnx.FunctionProto.FromString(body)
    require(function.node)
    return function


@rewrite()
def expand_function_body(b: Builder, *inputs: Value | None, **attributes: Any) -> list[Value | None]:
    """The operator's function body from the ONNX specification."""
    function, schema = _load_function_body(b, inputs), onnx.defs.get_schema(b.source.op, b.opset)
    arguments = {
        name: each.default_value for name, each in schema.attributes.items() if each.default_value.name
    }
    arguments |= {each.name: each for each in b.source.to_proto().attribute}
    values = dict(zip(function.input, inputs))
    for proto in function.node:
        for attribute in list(proto.attribute):
            require(attribute.type != onnx.AttributeProto.GRAPH)
            if (reference := attribute.ref_attr_name) in arguments:
                name = attribute.name
                attribute.CopyFrom(arguments[reference])
                attribute.name = name
            elif reference:
                proto.attribute.remove(attribute)
        node = Node.from_proto(proto)
        operands = [values.get(name) for name in node.inputs]
        values |= zip(node.outputs, b.add_node(node.op, operands, node.attributes, len(node.outputs)))
        values.pop("", None)
    return [values.get(name) for name in function.output]
