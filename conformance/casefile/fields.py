"""Reads JSON objects against their record definitions, collecting validation errors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.casefile.definitions import RECORDS
from conformance.casefile.errors import JsonPath, ValidationError, format_value
from conformance.casefile.source import Source
from conformance.casefile.tensors import SeededTensor, read_tensor
from conformance.core.dtypes import Array
from conformance.core.tensor_specs import TensorSpec


@dataclass
class Fields:
    """The valid keys of an object. `has_errors` is true if any other key was invalid."""

    json_path: JsonPath
    values: dict[str, Any] = field(default_factory=dict)
    has_errors: bool = False


@dataclass
class FieldReader:
    source: Source
    directory: Path
    errors: list[ValidationError] = field(default_factory=list)
    warnings: list[ValidationError] = field(default_factory=list)  # for ignored keys

    def add_error(self, json_path: JsonPath, message: str) -> None:
        self.errors.append(ValidationError(message, json_path))

    def read_fields(self, kind: str, value: Any, json_path: JsonPath) -> Fields:
        record, fields, error_count = RECORDS[kind], Fields(json_path), len(self.errors)
        if not isinstance(value, dict):
            self.add_error(json_path, f"expected {kind} as an object {{...}}, not {format_value(value)}")
            return Fields(json_path, has_errors=True)
        self.errors += self.source.repeated_keys.get(json_path, ())
        present_keys = set(value)
        for name, item in value.items():
            item_path = (*json_path, name)
            if name in record.keys:
                if message := record.keys[name].check_value(f'"{name}"', item):
                    self.add_error(item_path, message)
                else:
                    fields.values[name] = item
            elif owner := next((other for other in RECORDS if name in RECORDS[other].keys), None):
                self.add_error(item_path, f'"{name}" belongs in the {owner}, not in the {kind}')
            elif suggestion := record.suggest_key(name):
                present_keys.add(suggestion)
                self.add_error(item_path, f'unknown key {format_value(name)}; did you mean "{suggestion}"?')
            else:
                self.warnings.append(
                    ValidationError(f"unknown key {format_value(name)} is ignored", item_path)
                )
        for name, key in record.keys.items():
            if key.required and name not in present_keys:
                self.add_error(json_path, f'the {kind} has no "{name}"')
        fields.has_errors = len(self.errors) > error_count
        return fields

    def iter_fields(self, kind: str, parent: Fields, key: str) -> Iterator[Fields]:
        value = parent.values.get(key, [])
        if isinstance(value, dict):
            yield self.read_fields(kind, value, (*parent.json_path, key))
        else:
            yield from (
                self.read_fields(kind, item, (*parent.json_path, key, i)) for i, item in enumerate(value)
            )

    def read_tensor(self, fields: Fields) -> tuple[Array | SeededTensor | None, TensorSpec | None]:
        try:
            if fields.values.get("data", ()) is None:
                raise ValidationError('"data" cannot be null here', ("data",))
            if not fields.has_errors:
                return read_tensor(fields.values, self.directory)
        except ValidationError as error:
            self.add_error((*fields.json_path, *error.json_path), error.message)
        return None, None
