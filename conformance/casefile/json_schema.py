"""The JSON Schema of case files, for completion in editors."""

import json
from typing import Any

from conformance.casefile.definitions import RECORDS, Key, Record


def format_json_schema() -> str:
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Case file for conformance",
        "allowComments": True,
        "allowTrailingCommas": True,
        "type": "array",
        "minItems": 1,
        "items": _make_reference("group"),
        "definitions": {
            kind.replace(" ", "_"): _make_record_schema(record) for kind, record in RECORDS.items()
        },
    }
    return json.dumps(schema, indent=2) + "\n"


def _make_reference(kind: str) -> dict[str, str]:
    return {"$ref": f"#/definitions/{kind.replace(' ', '_')}"}


def _make_record_schema(record: Record) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {name: _make_key_schema(key) for name, key in record.keys.items()},
        "required": [name for name, key in record.keys.items() if key.required],
        "additionalProperties": False,
    }


def _make_key_schema(key: Key) -> dict[str, Any]:
    alternatives = [_make_type_schema(key, kind) for kind in key.types.split()]
    annotations = {"description": key.description} if key.description else {}
    return annotations | ({"anyOf": alternatives} if len(alternatives) > 1 else alternatives[0])


def _make_type_schema(key: Key, kind: str) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": kind}
    if kind == "object":
        return _make_reference(key.record)
    if kind == "array" and (key.items or key.record):
        schema["items"] = _make_key_schema(key.items) if key.items else _make_reference(key.record)
    if kind == "string" and key.choices:
        schema["enum"] = key.choices
    if kind == "integer" and key.bounds:
        schema["minimum"], schema["maximum"] = key.bounds
    return schema
