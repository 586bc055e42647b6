"""Operator schemas: ONNX's for standard operators, ONNX Runtime's for the rest."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import onnx
from onnx import TensorProto, helper

from conformance.casefile.errors import ValidationError, find_closest_name, format_unknown_name, format_value
from conformance.core.dtypes import DTYPES_BY_NAME

# Schemas spell element types as "tensor(float)".
_TYPE_NAMES = {
    f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})": name
    for name, dtype in DTYPES_BY_NAME.items()
}


@dataclass(frozen=True)
class Parameter:
    name: str
    types: frozenset[str]  # such as "tensor(float)"
    type_variable: str  # parameters that share it have the same type; "" if heterogeneous
    optional: bool
    variadic: bool
    description: str

    @property
    def element_types(self) -> list[str]:
        """The types that a case can hold, the most common first."""
        return [name for schema_name, name in _TYPE_NAMES.items() if schema_name in self.types]


@dataclass(frozen=True)
class Schema:
    """`definition` is the schema object of ONNX or ONNX Runtime, whose attribute names differ slightly."""

    definition: Any
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attribute_types: Mapping[str, str]
    required_attributes: tuple[str, ...]

    @property
    def is_standard(self) -> bool:
        return isinstance(self.definition, onnx.defs.OpSchema)


@lru_cache(maxsize=4096)
def find_schema(op: str, domain: str, version: int) -> Schema:
    """Raises a `ValidationError` that suggests the closest operator, or the correct domain or opset."""
    if domain == "" and version > onnx.defs.onnx_opset_version():
        raise ValidationError(
            f"opset {version} does not exist; the newest is {onnx.defs.onnx_opset_version()}"
        )
    definition: Any
    if onnx.defs.has(op, version, domain):
        definition = onnx.defs.get_schema(op, version, domain)
    else:
        versions = [each for each in get_schemas_by_operator().get(op, ()) if each.domain == domain]
        available = [each for each in versions if each.since_version <= version]
        if not available:
            raise ValidationError(_explain_missing_schema(op, domain, versions))
        definition = available[-1]
    if definition.deprecated:
        raise ValidationError(
            f"{op} is deprecated in opset {definition.since_version}, and not valid in opset {version}"
        )
    attributes = definition.attributes
    return Schema(
        definition,
        tuple(map(_make_parameter, definition.inputs)),
        tuple(map(_make_parameter, definition.outputs)),
        {name: attributes[name].type.name.lower() for name in sorted(attributes)},
        tuple(name for name in sorted(attributes) if attributes[name].required),
    )


def _make_parameter(formal: Any) -> Parameter:
    if isinstance(formal, onnx.defs.OpSchema.FormalParameter):
        type_variable = formal.type_str if formal.is_homogeneous else ""
    else:
        type_variable = formal.typeStr if formal.isHomogeneous else ""
    option = formal.option.name
    return Parameter(
        formal.name,
        frozenset(formal.types),
        type_variable,
        option == "Optional",
        option == "Variadic",
        formal.description,
    )


@cache
def get_schemas_by_operator() -> Mapping[str, list[Any]]:
    """Each list is sorted by `since_version`."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    schemas = [*get_all_operator_schema(), *onnx.defs.get_all_schemas_with_history()]
    by_name = defaultdict(list)
    for definition in sorted(schemas, key=lambda each: each.since_version):
        by_name[definition.name].append(definition)
    return dict(by_name)


def _explain_missing_schema(op: str, domain: str, later_versions: list[Any]) -> str:
    if later_versions:
        return f"{op} needs opset {later_versions[0].since_version} or later"
    schemas = get_schemas_by_operator()
    domains = sorted({each.domain for versions in schemas.values() for each in versions})
    if domain not in domains:
        return format_unknown_name("domain", domain, domains)
    if op in schemas:
        actual_domain = min(each.domain for each in schemas[op])
        return f'{op} is in the domain {format_value(actual_domain)}, not {format_value(domain)}; say so in "opset"'
    domain_operators = [
        name for name, versions in schemas.items() if any(each.domain == domain for each in versions)
    ]
    return format_unknown_name(
        "operator", op, domain_operators if find_closest_name(op, domain_operators, cutoff=0.8) else schemas
    )
