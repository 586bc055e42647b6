"""Features: coarse facts about a case, for coverage guidance and for the conditions of format 1.

Known-failure files store features as conditions, so a feature's text and meaning must not change.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx

from conformance.core.case import Case, Node
from conformance.core.conditions import Features, Quantities, parse_condition
from conformance.core.dtypes import BOOL, FLOAT32, INT64, Array, get_dtype_name, is_float
from conformance.core.verdicts import RACE_MESSAGE, Verdict
from conformance.operators import interpreter
from conformance.operators.registry import get_operators
from conformance.triage.quantities import AFTER_OTHER_CASES, compute_quantities

_COUNT_THRESHOLDS = (2, 3, 5, 8, 16, 32)
_DIMENSION_THRESHOLDS = (2, 3, 4, 5, 9, 17, 33, 65, 257, 2049, 65_536)
_SIZE_THRESHOLDS = (65, 65_537, 4_194_241)
_MAGNITUDES = (("10", 10), ("100", 100), ("1e4", 1e4), ("2^31", 2**31))
_MAX_INSPECTED_ELEMENTS = 4096
_DESCRIBED_INPUT_COUNT = 3  # the shapes of later inputs mostly follow from these, unless indices or empty


class CaseFeatures:
    """The set of all conditions that hold for `case`. In a graph, they describe the node labelled `operator`."""

    def __init__(self, case: Case, operator: str = "") -> None:
        self._case, self._operator = case, operator

    def __contains__(self, text: object) -> bool:
        condition = parse_condition(str(text))
        if not condition.comparison:
            return condition.holds_for(self._input_quantities) or text in self._features
        is_defined = all(name in self._input_quantities for name in condition.names)
        return condition.holds_for(self._input_quantities if is_defined else self._all_quantities)

    def meets_all(self, conditions: Iterable[object]) -> bool:
        return all(condition in self for condition in conditions)

    @cached_property
    def _features(self) -> Features:
        return extract_features(self._case, self._operator)

    @cached_property
    def _input_quantities(self) -> Quantities:
        return compute_quantities(self._case, self._operator, with_outputs=False)

    @cached_property
    def _all_quantities(self) -> Quantities:
        return compute_quantities(self._case, self._operator)


def extract_features(case: Case, operator: str = "") -> Features:
    """In a graph, a node's features are prefixed with its op type. Those of `operator` also appear unprefixed."""
    tensors = case.inputs
    features = {
        f"type {case.element_type}",
        *_describe_settings(case),
        *_describe_shapes([*tensors.values()]),
    }
    if len(case.nodes) > 1 and operator:
        with suppress(Exception):
            tensors = interpreter.compute_all_tensors(case)
    for node in case.nodes:
        node_features = list(_describe_node(node, case.opsets.get(node.domain, 1), tensors))
        if len(case.nodes) > 1:
            features.update(f"{node.op} {feature}" for feature in node_features)
        if len(case.nodes) == 1 or node.label == operator:
            features.update(node_features)
    return frozenset(features)


def _describe_settings(case: Case) -> Iterator[str]:
    flags = {
        "optimised": case.optimize,
        "constant inputs": case.constants,
        "open shapes": case.declared != "static",
        "repeated": case.repeats > 1,
        AFTER_OTHER_CASES: case.history,
    }
    yield from (feature for feature, holds in flags.items() if holds)
    if len(case.nodes) > 1:
        yield from (f"with {node.label}" for node in case.nodes)


def _describe_shapes(tensors: list[Array]) -> Iterator[str]:
    rank = max((x.ndim for x in tensors), default=0)
    max_dimension = max((size for x in tensors for size in x.shape), default=0)
    yield from (f"rank>={bound}" for bound in range(1, rank + 1))
    yield from (f"rank<={bound}" for bound in range(rank, 5))
    yield from (f"a side>={bound}" for bound in _DIMENSION_THRESHOLDS if max_dimension >= bound)
    yield from (f"sides<={bound}" for bound in (1, 3) if max_dimension <= bound)
    yield from (f"elements>={bound}" for bound in _SIZE_THRESHOLDS if any(x.size >= bound for x in tensors))


@cache
def _get_schema_facts(op: str, domain: str, opset: int) -> tuple[int, bool, int, dict[str, bool]]:
    """Returns `since_version`, whether inputs are variadic, their minimum count, and which attributes are required."""
    if not onnx.defs.has(op, opset, domain):
        return opset, False, 1, {}
    schema = onnx.defs.get_schema(op, opset, domain)
    variadic = any(
        each.option == onnx.defs.OpSchema.FormalParameterOption.Variadic for each in schema.inputs[:1]
    )
    return (
        schema.since_version,
        variadic,
        schema.min_input,
        {k: v.required for k, v in schema.attributes.items()},
    )


def _describe_node(node: Node, opset: int, values: Mapping[str, Array]) -> Iterator[str]:
    since, variadic, required, attributes = _get_schema_facts(node.op, node.domain, opset)
    entry = get_operators().get(node.label)
    is_default_opset = entry is None or since == _get_schema_facts(node.op, node.domain, entry.opsets[0])[0]
    yield "opset is usual" if is_default_opset else f"opset {since}"
    yield from (f"{name} is not set" for name in attributes if name not in node.attributes)
    for name, value in node.attributes.items():
        if not attributes.get(name):
            yield f"{name} is set"
        yield from _describe_attribute(name, value)
    yield from (f"outputs>={bound}" for bound in _COUNT_THRESHOLDS if sum(map(bool, node.outputs)) >= bound)
    tensors = [values.get(name) for name in node.inputs]
    if variadic:
        yield from (f"inputs>={bound}" for bound in _COUNT_THRESHOLDS if len(tensors) >= bound)
        yield from (f"inputs<={bound}" for bound in (1, 2) if len(tensors) <= bound)
    first = next((x for x in tensors if x is not None), None)
    for index, tensor in enumerate(tensors):
        if not variadic and index >= required and node.inputs[index]:
            yield f"has input {index}"
        if (
            tensor is not None
            and first is not None
            and (variadic or index < _DESCRIBED_INPUT_COUNT or tensor.size == 0 or tensor.dtype == INT64)
        ):
            yield from (
                f"{'an input' if variadic else f'input {index}'} {feature}"
                for feature in _describe_tensor(tensor, first)
            )


def _describe_attribute(name: str, value: Any) -> Iterator[str]:
    items = value if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(item, str) for item in items):
        yield f"{name}={','.join(items)}"
    elif items and all(isinstance(item, int) for item in items):
        tests = {"<0": min(items) < 0, "=0": not any(items), ">0": max(items) > 0, ">1": max(items) > 1}
        tests[" is uneven"] = len(set(items)) > 1
        yield from (name + test for test, holds in tests.items() if holds)
        if name in ("to", "output_dtype", "dtype") and value in onnx.TensorProto.DataType.values():
            yield f"{name} is {onnx.TensorProto.DataType.Name(value).lower()}"


def _describe_tensor(tensor: Array, first: Array) -> Iterator[str]:
    if tensor.dtype not in (first.dtype, FLOAT32, INT64):
        yield f"is {get_dtype_name(tensor.dtype)}"
    if tensor.dtype == first.dtype and tensor.shape != first.shape:
        yield "differs in shape from the first"
    if tensor.size == 0:
        yield "is empty"
        return
    if tensor.size == 1:
        yield from ("is a scalar", "has one element")[tensor.ndim > 0 :]
    else:
        yield "has several elements"
        yield (
            "last side is a multiple of 4"
            if tensor.shape[-1] % 4 == 0
            else "last side is not a multiple of 4"
        )
    if tensor.dtype != BOOL:
        values = tensor.reshape(-1)[:_MAX_INSPECTED_ELEMENTS].astype(np.float64)
        low, high = values.min(), values.max()
        if is_float(tensor.dtype) and not np.isfinite([low, high]).all():
            yield "is not finite"
        if low < 0:
            yield "has negatives"
        yield from (f"reaches {text}" for text, bound in _MAGNITUDES if max(high, -low) >= bound)


def normalize_message(verdict: Verdict, message: str) -> str:
    """Returns the first line of an error message, without the numbers, names and types that vary among cases."""
    if verdict == Verdict.VALUE and message.startswith(RACE_MESSAGE):
        return RACE_MESSAGE
    if verdict not in (Verdict.ERROR, Verdict.CRASH, Verdict.UNSUPPORTED, Verdict.INVALID):
        return ""
    line = message.strip().partition("\n")[0]
    line = re.sub(
        r"'[^']*'|\"[^\"]*\"|\[[-\d, ]*\]|\{[-\d, ]*\}|\b(?:u?int|float|[fiu])\d+\b|\d[\d,.]*", "…", line
    )
    return re.sub(r"…(?:\W*…)+", "…", line)[:160]
