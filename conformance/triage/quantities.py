"""The quantities of a case that conditions compare, named after the operator's schema.

Known-failure files store these names, so a name's meaning must not change.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, helper

from conformance.casefile.errors import ValidationError
from conformance.casefile.schemas import find_schema
from conformance.core.case import Case, Node
from conformance.core.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT32,
    INT64,
    Array,
    DType,
    get_dtype_name,
    is_float,
)
from conformance.operators import interpreter
from conformance.triage.operator_quantities import describe_operator

AFTER_OTHER_CASES = "after other cases"
# These say whether a pass is evidence, and are never conditions.
IS_OUTPUT_VACUOUS, HAS_FLOAT16 = "is_output_vacuous", "has_float16"

type _Items = Iterator[tuple[str, Any]]

_MAX_PARAMETER_SIZE = 16  # a list or a rank-1 input up to this size is described element by element
# Lists whose default length depends on the input. Only their `min` and `max` have a default.
_LIST_DEFAULTS = {"strides": 1, "dilations": 1, "steps": 1, "pads": 0, "output_padding": 0}
_FLOAT_LIMITS = {dtype: float(np.finfo(dtype).max) for dtype in (FLOAT16, FLOAT32)}


class _Signature(NamedTuple):
    since_version: int
    inputs: Sequence[str]
    optional_inputs: frozenset[str]
    has_variadic_input: bool
    outputs: Sequence[str]
    optional_attributes: Mapping[str, Any]  # with their defaults, or None


def find_subject(case: Case, operator: str = "") -> Node:
    """Returns the node that conditions describe: the first labelled `operator`, or else the first node."""
    label = operator.partition("+")[0]
    return next((node for node in case.nodes if node.label == label), case.nodes[0])


def get_first_input_name(case: Case, operator: str) -> str:
    """Returns the name by which conditions refer to the subject's first input."""
    node = find_subject(case, operator)
    return next(iter(_get_signature(node.op, node.domain, case.opsets.get(node.domain, 1)).inputs), "")


def compute_quantities(case: Case, operator: str = "", *, with_outputs: bool = True) -> dict[str, Any]:
    """Without `with_outputs`, a single node is not evaluated and its output shapes are left undefined."""
    node, tensors = find_subject(case, operator), case.inputs
    if with_outputs or len(case.nodes) > 1:
        with suppress(Exception):
            tensors = interpreter.compute_all_tensors(case)
    signature = _get_signature(node.op, node.domain, case.opsets.get(node.domain, 1))
    resolved = fill_default_attributes(case, node)
    quantities: dict[str, Any] = {
        f"{name} is {'given' if name in node.attributes else 'omitted'}": True
        for name in signature.optional_attributes
    }
    quantities.update(_describe_attributes(resolved))
    quantities.update(_describe_inputs(case, node, signature, tensors, quantities.get("axis")))
    quantities.update(_describe_all_inputs([tensors[name] for name in node.inputs if name in tensors]))
    quantities.update(_describe_settings(case, node))
    for name, default in _LIST_DEFAULTS.items():
        if f"{name} is omitted" in quantities:
            quantities[f"min({name})"] = quantities[f"max({name})"] = default
    quantities.update(describe_operator(resolved, [tensors.get(name) for name in node.inputs]))
    quantities["opset"] = signature.since_version
    quantities["len(outputs)"] = sum(map(bool, node.outputs))
    for name, value_name in zip_longest(signature.outputs[1:], node.outputs[1 : len(signature.outputs)]):
        if name != "output":
            quantities[f"{name} is {'given' if value_name else 'omitted'}"] = True
    if node.outputs and node.outputs[0] in tensors:
        output = tensors[node.outputs[0]]
        quantities.update(describe_shape(signature.outputs[0], output, None))
        outputs = (tensors[name] for name in node.outputs if name)
        quantities[IS_OUTPUT_VACUOUS] = not any((x == x).any() for x in outputs)  # empty, or all NaN
    return quantities


def fill_default_attributes(case: Case, node: Node) -> Node:
    """Returns `node` with each omitted attribute that has a default in its schema."""
    signature = _get_signature(node.op, node.domain, case.opsets.get(node.domain, 1))
    attributes = {**signature.optional_attributes, **node.attributes}
    return replace(node, attributes={name: x for name, x in attributes.items() if x is not None})


@lru_cache(maxsize=4096)
def _get_signature(op: str, domain: str, opset: int) -> _Signature:
    try:
        schema = find_schema(op, domain, opset)
    except ValidationError:
        return _Signature(opset, ["inputs"], frozenset(), True, ["output"], {})

    def get_default(attribute: Any) -> Any:
        proto = (
            attribute.default_value
            if schema.is_standard
            else AttributeProto.FromString(attribute._default_value)
        )
        value = helper.get_attribute_value(proto) if proto.type else None
        return value.decode() if isinstance(value, bytes) else value

    inputs = [parameter.name.replace(" ", "_") for parameter in schema.inputs]
    outputs = [parameter.name.replace(" ", "_") for parameter in schema.outputs]
    return _Signature(
        schema.definition.since_version,
        inputs,
        frozenset(name for name, parameter in zip(inputs, schema.inputs) if parameter.optional),
        any(parameter.variadic for parameter in schema.inputs),
        ["output" if name in inputs else name for name in outputs] or ["output"],
        {
            name: get_default(attribute)
            for name, attribute in sorted(schema.definition.attributes.items())
            if not attribute.required
        },
    )


def _describe_settings(case: Case, node: Node) -> _Items:
    yield "optimised" if case.optimize else "not optimised", True
    yield "static shapes" if case.declared == "static" else "open shapes", True
    yield "len(nodes)", len(case.nodes)
    yield from ((f"with {other.label}", True) for other in case.nodes if other is not node)
    if node.inputs and not node.inputs[-1]:
        yield "the last input has an empty name", True
    if case.declared_outputs:
        yield "declared output shapes", True
    if case.repeats > 1:
        yield "repeated", True
    if case.history:
        yield AFTER_OTHER_CASES, True


def _describe_attributes(node: Node) -> _Items:
    for name, value in node.attributes.items():
        if isinstance(value, list | tuple):
            yield from _describe_list(name, value)
        elif isinstance(value, float):
            yield name, float(str(np.float32(value)))  # the same before and after serialization
        elif isinstance(value, int | str):
            yield name, int(value) if isinstance(value, bool) else value


def _describe_list(name: str, items: Sequence[Any]) -> _Items:
    yield f"len({name})", len(items)
    if items and all(isinstance(item, str) for item in items):
        yield name, ",".join(items)
    elif items and all(isinstance(item, int | float) for item in items):
        yield from ((f"min({name})", min(items)), (f"max({name})", max(items)))
        if len(items) <= _MAX_PARAMETER_SIZE:
            yield from ((f"{name}[{index}]", items[index]) for index in (*range(len(items)), -1))


def _describe_inputs(
    case: Case, node: Node, signature: _Signature, tensors: Mapping[str, Array], axis: Any
) -> _Items:
    named_count = len(signature.inputs) - signature.has_variadic_input
    for index, name in enumerate(signature.inputs[:named_count]):
        value_name = node.inputs[index] if index < len(node.inputs) else ""
        if name in signature.optional_inputs:
            yield f"{name} is {'given' if value_name else 'omitted'}", True
        if value_name in tensors:
            tensor = tensors[value_name]
            yield f"{name} is {'constant' if value_name in case.constants else 'not constant'}", True
            yield from describe_shape(name, tensor, axis)
            yield from _describe_values(name, tensor, is_main=index == 0)
    if not signature.has_variadic_input:
        yield (
            "min(inputs[*].size)",
            min((tensors[name].size for name in node.inputs if name in tensors), default=1),
        )
    else:
        name, members = signature.inputs[-1], [tensors[n] for n in node.inputs[named_count:] if n in tensors]
        yield f"len({name})", len(node.inputs[named_count:])
        for index in (0, -1) if members else ():
            yield from describe_shape(f"{name}[{index}]", members[index], axis)
            yield from _describe_values(f"{name}[{index}]", members[index], is_main=True)
        for function in (min, max) if members else ():
            yield f"{function.__name__}({name}[*].size)", function(x.size for x in members)
            yield f"{function.__name__}({name}[*].rank)", function(x.ndim for x in members)


def describe_shape(name: str, tensor: Array, axis: Any) -> _Items:
    shape, rank = tensor.shape, tensor.ndim
    yield f"{name}.dtype", get_dtype_name(tensor.dtype)
    yield f"{name}.rank", rank
    yield f"{name}.size", tensor.size
    yield f"{name}.shape", shape
    yield f"max({name}.shape)", max(shape, default=1)
    yield from ((f"{name}.shape[{index}]", shape[index]) for index in range(-min(rank, 2), rank))
    if isinstance(axis, int) and -rank <= axis < rank:
        yield f"{name}.shape[axis]", shape[axis]
        yield f"prod({name}.shape[axis:])", math.prod(shape[axis:])
    elif rank > 2:
        yield f"prod({name}.shape[2:])", math.prod(shape[2:])


def _describe_values(name: str, tensor: Array, *, is_main: bool) -> _Items:
    if tensor.dtype in (INT32, INT64, BOOL) and not is_main and tensor.ndim == 0:
        yield from ((name, int(tensor)), (f"max(abs({name}))", abs(int(tensor))))
    elif tensor.dtype in (INT32, INT64) and not is_main and tensor.ndim == 1:
        yield from _describe_list(name, tensor.tolist())
        if tensor.size:
            yield f"max(abs({name}))", max(map(abs, tensor.tolist()))
    elif tensor.size and tensor.dtype != BOOL and tensor.dtype.kind not in "OSU":
        values = tensor.astype(np.float64)
        if is_float(tensor.dtype) and not np.isfinite(values).all():
            yield f"{name} is not finite", True
            values = values[~np.isnan(values)]
        if values.size:
            low, high = float(values.min()), float(values.max())
            yield from ((f"min({name})", low), (f"max({name})", high), (f"max(abs({name}))", max(high, -low)))
            yield from _describe_overflow(name, max(high, -low), tensor.dtype)
            if values.size > 1 and np.abs(values).sum() > _FLOAT_LIMITS.get(tensor.dtype, math.inf):
                yield f"sum(abs({name})) overflows", True


def _describe_overflow(name: str, magnitude: float, dtype: DType) -> _Items:
    limit = _FLOAT_LIMITS.get(dtype, math.inf)
    if magnitude > math.sqrt(limit):
        yield f"square({name}) overflows", True
    if magnitude > math.log(limit):
        yield f"exp(abs({name})) overflows", True


def _describe_all_inputs(inputs: Sequence[Array]) -> _Items:
    """For a bug that any of several inputs triggers."""
    yield HAS_FLOAT16, any(x.dtype == FLOAT16 for x in inputs)
    if len(inputs) > 1 and len({x.shape for x in inputs}) > 1:
        yield "input shapes differ", True
    floats = [x for x in inputs if x.dtype in _FLOAT_LIMITS and x.size]
    if len({x.dtype for x in inputs if is_float(x.dtype)}) > 1:
        yield "input float types differ", True
    if len(inputs) > 1 and floats:
        magnitudes = [float(np.fmax.reduce(np.abs(x), axis=None, initial=0)) for x in floats]
        yield "max(abs(inputs[*]))", max(magnitudes)
        yield from _describe_overflow("inputs[*]", max(magnitudes), floats[0].dtype)
        if sum(magnitudes) > _FLOAT_LIMITS[floats[0].dtype]:
            yield "sum of input maxima overflows", True
