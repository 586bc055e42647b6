"""The keys and limits of the format. The reader and the JSON Schema both follow these tables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from conformance.casefile.errors import find_closest_name, format_unknown_name, format_value
from conformance.core.dtypes import DTYPES_BY_NAME, EMULATED_FLOATS
from conformance.core.tensor_specs import DISTRIBUTIONS

MAX_FILE_BYTES = 64 << 20
MAX_NESTING = 32
MAX_RANK = 32
MAX_ELEMENTS = 1 << 28  # in a tensor, and in all the inputs of a case
MAX_REPEATS = 10_000
TENSOR_TYPES = DTYPES_BY_NAME | {dtype.name: dtype for dtype in EMULATED_FLOATS}

# JSON Schema type name -> its description in messages, and the Python types.
_JSON_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "string": ("a string", (str,)),
    "integer": ("an integer", (int,)),
    "number": ("a number", (int, float)),
    "boolean": ("true or false", (bool,)),
    "array": ("a list [...]", (list,)),
    "object": ("an object {...}", (dict,)),
    "null": ("null", (type(None),)),
}


@dataclass(frozen=True)
class Key:
    """`items`, `choices` and `bounds` constrain lists, strings and integers. `record` names an object's type."""

    types: str
    description: str = ""
    required: bool = False
    items: "Key | None" = None
    choices: tuple[str, ...] = ()
    bounds: tuple[int, int] | None = None
    record: str = ""

    def check_value(self, name: str, value: Any) -> str | None:
        """Returns an error message if `value` is not valid for this key."""
        kinds = [_JSON_TYPES[kind] for kind in self.types.split()]
        if not any(type(value) in accepted for _, accepted in kinds):
            return f"{name} must be {' or '.join(description for description, _ in kinds)}, not {format_value(value)}"
        if type(value) is str and self.choices and value not in self.choices:
            return format_unknown_name(name.strip('"'), value, self.choices)
        if type(value) is str and re.search("[\ud800-\udfff]", value):
            return f"{name} holds half of a surrogate pair"
        if type(value) is int and self.bounds and not self.bounds[0] <= value <= self.bounds[1]:
            return f"{name} must be from {self.bounds[0]} to {self.bounds[1]:,}, not {format_value(value)}"
        if type(value) is list and self.items:
            messages = (self.items.check_value(f"each item of {name}", item) for item in value)
            return next(filter(None, messages), None)
        return None


@dataclass(frozen=True)
class Record:
    keys: Mapping[str, Key]
    synonyms: Mapping[str, str] = field(default_factory=dict)  # common wrong name -> key

    def suggest_key(self, unknown_key: str) -> str | None:
        return self.synonyms.get(unknown_key.lower()) or find_closest_name(unknown_key, self.keys, cutoff=0.7)


_DIMENSION = Key("integer", bounds=(0, 2**31 - 1))
_NAMES = Key("string")
_ATTRIBUTES = Key("array", "The operator's attributes.", record="attribute")
ATTRIBUTE_TYPES = ("int", "ints", "float", "floats", "string", "strings", "tensor", "graph", "graph-base64")

RECORDS = {
    "group": Record(
        {
            "name": Key("string", "What the cases of this group test."),
            "operator": Key("string", 'The ONNX operator. Give either this or "nodes".'),
            "attributes": _ATTRIBUTES,
            "nodes": Key("array", 'A graph, in topological order, instead of "operator".', record="node"),
            "opset": Key(
                "object array",
                "The operator's domain and version, or a list of them. The default is standard opset 21.",
                record="opset",
            ),
            "inputShapeDefinitions": Key(
                "string array",
                "How the model declares its input shapes: none (the default), rankOnly, static, "
                "or a list of dimensions and symbols for each input.",
                choices=("none", "rankOnly", "static"),
                items=Key("array null", items=Key("integer string", bounds=_DIMENSION.bounds)),
            ),
            "outputDefinitions": Key(
                "array",
                "What the model declares for each output; {} for nothing.",
                record="output definition",
            ),
            "realData": Key("boolean", "Whether the tensors hold private data, which export then refuses."),
            "platformCondition": Key("string", "For ONNX Runtime's runner. Here every case runs everywhere."),
            "optimize": Key("boolean", "Whether the target may rewrite the graph. The default is false."),
            "repeats": Key("integer", "Runs in one session; each must pass.", bounds=(1, MAX_REPEATS)),
            "cases": Key("array", "Sets of inputs for this operator or graph.", True, record="case"),
        },
        {"op": "operator", "op_type": "operator", "attrs": "attributes", "tests": "cases", "graph": "nodes"},
    ),
    "opset": Record(
        {
            "domain": Key("string", 'Such as "com.microsoft". The default, "", is standard ONNX.'),
            "version": Key("integer", "The version of that domain.", True, bounds=(1, 1000)),
        }
    ),
    "attribute": Record(
        {
            "name": Key("string", "The attribute's name in the operator's schema.", True),
            "data": Key(
                "number boolean string array object",
                "The value. A graph is in ONNX's text syntax, as one string or a list of lines.",
                True,
                items=Key("number boolean string"),
                record="tensor",
            ),
            "type": Key("string", "The kind of value.", True, choices=ATTRIBUTE_TYPES),
        },
        {"value": "data"},
    ),
    "node": Record(
        {
            "name": Key("string", "The node's name."),
            "operator": Key("string", "The ONNX operator.", True),
            "domain": Key("string", 'The operator\'s domain, which "opset" must list. The default is "".'),
            "attributes": _ATTRIBUTES,
            "inputs": Key("array", 'Tensor names; "" omits an optional input.', True, _NAMES),
            "outputs": Key("array", 'Tensor names; "" omits an optional output.', True, _NAMES),
        },
        {"op": "operator", "op_type": "operator", "attrs": "attributes"},
    ),
    "case": Record(
        {
            "name": Key("string", "What this case tests."),
            "inputs": Key("array", "The input tensors, in the operator's order.", True, record="tensor"),
            "outputs": Key(
                "array", "The expected outputs. {} is an output without stored values.", record="tensor"
            ),
            "history": Key("array", "Groups that run first, in the same context, unchecked.", record="group"),
        },
        {"expected": "outputs", "expect": "outputs", "result": "outputs", "results": "outputs"},
    ),
    "tensor": Record(
        {
            "name": Key("string", 'The name by which "nodes" refers to this tensor.'),
            "data": Key(
                "array null",
                'The elements, flat and row-major; also "NaN", "Infinity" and "-Infinity". '
                "null omits an optional input or output.",
            ),
            "dims": Key("array", "The shape; [] is a scalar.", items=_DIMENSION),
            "type": Key("string", "The element type.", choices=tuple(TENSOR_TYPES)),
            "seed": Key("integer", 'Instead of "data": the seed of random values.', bounds=(0, 2**32 - 1)),
            "distribution": Key("string", "Of the values; uniform by default.", choices=tuple(DISTRIBUTIONS)),
            "low": Key("number", "The minimum random value. The default is -1, or 0 for an unsigned type."),
            "high": Key("number", "The maximum random value. The default is 1."),
            "period": Key(
                "integer", "The number of random values, which then repeat. The default is no repetition."
            ),
            "file": Key("string", 'Instead of "data": a .npy file in or under the directory of this file.'),
            "constant": Key("boolean", "Whether this input is an initializer of the model."),
        },
        {"shape": "dims", "dtype": "type", "values": "data", "value": "data", "min": "low", "max": "high"},
    ),
    "output definition": Record(
        {
            "dims": Key(
                "array",
                "Sizes and symbols, which may be wrong.",
                items=Key("integer string", bounds=_DIMENSION.bounds),
            ),
            "type": Key("string", "The element type.", choices=tuple(TENSOR_TYPES)),
        }
    ),
}
