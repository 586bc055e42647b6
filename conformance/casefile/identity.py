"""The identity of a case. Known-failure files store it, so the digest of a case must never change."""

import hashlib
import json
from typing import Any

import numpy as np
from onnx import GraphProto

from conformance.core.case import Case


def compute_case_digest(case: Case) -> str:
    """Hashes what the target executes. The case's name, origin and expected outputs have no effect."""
    return hashlib.sha256(json.dumps(_describe_case(case), default=_describe_value).encode()).hexdigest()[:16]


def _describe_case(case: Case) -> list[Any]:
    return [
        [(n.op, n.domain, n.inputs, n.outputs, sorted(n.attributes.items())) for n in case.nodes],
        sorted(case.inputs.items()),
        case.outputs,
        sorted(case.opsets.items()),
        sorted(case.constants),
        case.declared if isinstance(case.declared, str) else sorted(case.declared.items()),
        sorted((name, dtype.name, list(shape)) for name, (dtype, shape) in case.declared_outputs.items()),
        case.optimize,
        list(map(_describe_case, case.history)),
    ]


def _describe_value(value: Any) -> Any:
    if isinstance(value, GraphProto):
        return hashlib.sha256(value.SerializeToString(deterministic=True)).hexdigest()
    tensor = np.asarray(value)
    return tensor.dtype.name, tensor.shape, hashlib.sha256(tensor.tobytes()).hexdigest()
