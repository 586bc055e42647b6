"""Strict ONNX Runtime JSONC, for its directory js/web/test/data/ops."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import GraphProto

from conformance.casefile.layout import format_json
from conformance.casefile.writer import Writer, is_single_operator_case
from conformance.core.case import DEFAULT_OPSET, Case
from conformance.core.dtypes import EMULATED_FLOATS, is_float


def iter_unsupported_features(case: Case) -> Iterator[str]:
    """Yields the features of `case` that the format cannot express."""
    if not is_single_operator_case(case):
        yield "a graph"
    if any(x.dtype in EMULATED_FLOATS for x in (*case.inputs.values(), *case.expected.values())):
        yield "bfloat16 or a smaller float"
    values = [value for node in case.nodes for value in node.attributes.values()]
    if any(isinstance(value, np.ndarray | GraphProto) for value in values):
        yield "a tensor or graph attribute"
    numbers = [np.asarray(value) for value in values if isinstance(value, float | list)]
    tensors = [*numbers, *case.inputs.values(), *case.expected.values()]
    if any(is_float(x.dtype) and not np.isfinite(x).all() for x in tensors):
        yield "NaN or an infinity"


def list_dropped_keys(case: Case) -> list[str]:
    """Returns the keys that export drops. The outputs stay correct, but a bug may no longer reproduce."""
    used = {
        "constant": case.constants,
        "optimize": case.optimize,
        "repeats": case.repeats > 1,
        "outputDefinitions": case.declared_outputs,
    }
    return [key for key, value in used.items() if value]


def format_ort_jsonc(cases: Sequence[Case]) -> bytes:
    """Needs every expected output. Adjacent cases with the same model become one group."""
    groups: list[dict[str, Any]] = []
    for case in cases:
        group = Writer().serialize_group(_remove_extensions(case))
        if groups and _get_model_key(groups[-1]) == _get_model_key(group):
            groups[-1]["cases"] += group["cases"]
        else:
            groups.append(group)
    return (format_json(groups) + "\n").encode()


def _remove_extensions(case: Case) -> Case:
    opsets = {"": DEFAULT_OPSET} | {node.domain: case.opsets[node.domain] for node in case.nodes}
    declared = case.declared
    if not isinstance(declared, str):
        declared = {
            name: [f"{name}_dim_{axis}" for axis in range(x.ndim)]
            if declared.get(name) is None
            else declared[name]
            for name, x in case.inputs.items()
        }
    return replace(
        case,
        opsets=opsets,
        declared=declared,
        constants=frozenset(),
        tensor_specs={},
        optimize=False,
        repeats=1,
        history=(),
        declared_outputs={},
        real_data=False,
    )


def _get_model_key(group: dict[str, Any]) -> object:
    """ONNX Runtime's runner builds a group's model from its first case."""
    (first, *_), static = group["cases"], "inputShapeDefinitions" in group
    tensors = [
        [(x["type"], x["data"] is None, static and x.get("dims")) for x in first[role]]
        for role in ("inputs", "outputs")
    ]
    return group | {"cases": tensors}
