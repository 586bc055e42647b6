"""The fused, global and NHWC variants of an operator, and the conversion of a case between related operators."""

import re
from dataclasses import replace
from functools import partial

import numpy as np

from conformance.casefile.schemas import find_schema
from conformance.core.case import Case, Node
from conformance.operators.interpreter import compute_all_tensors
from conformance.operators.registry import NHWC, get_operators
from conformance.triage.quantities import find_subject
from conformance.triage.shrink_structure import extract_subgraph
from conformance.triage.variants import apply_edit

_GLOBAL = "Global"
_VARIANT_PREFIX = re.compile(rf"^(?:[a-z.]+\.)?(?:Nhwc)?(?:Fused|{_GLOBAL})?")


def get_base_operator(label: str) -> str:
    """Returns Conv for FusedConv, NhwcFusedConv and com.ms.internal.nhwc.Conv, and MaxPool for GlobalMaxPool."""
    return _VARIANT_PREFIX.sub("", label)


def convert_to_operator(case: Case, label: str, new_label: str) -> Case | None:
    """Returns the node `label` of `case` alone, as the operator `new_label`; None if that is invalid.

    The node gets that operator's layout, and loses the attributes that it lacks.
    """
    return apply_edit(partial(_replace_operator, case, find_subject(case, label), new_label), evaluate=False)


def _replace_operator(case: Case, node: Node, label: str) -> Case:
    if len(case.nodes) > 1:
        case = extract_subgraph(case, [node], compute_all_tensors(case))
    entry = get_operators()[label]
    inputs, attributes, opsets = dict(case.inputs), node.attributes, case.opsets
    if (node.domain == NHWC) != (entry.domain == NHWC):
        source, destination = (-1, 1) if node.domain == NHWC else (1, -1)
        name = node.inputs[0]
        inputs[name] = np.ascontiguousarray(np.moveaxis(inputs[name], source, destination))
        case = replace(case, tensor_specs={}, declared_outputs={})
        if {node.domain, entry.domain} == {"", NHWC}:  # the NHWC domain mirrors the standard opsets
            opsets = {**opsets, entry.domain: opsets[node.domain]}
    if opsets.get(entry.domain, 0) < min(entry.opsets):
        opsets = {**opsets, entry.domain: entry.opsets[0]}
    if node.op == _GLOBAL + entry.name:
        attributes = {"kernel_shape": list(inputs[node.inputs[0]].shape[2:])}
    declared = find_schema(entry.name, entry.domain, opsets[entry.domain]).definition.attributes
    attributes = {name: value for name, value in attributes.items() if name in declared}
    node = replace(node, op=entry.name, domain=entry.domain, attributes=attributes)
    return replace(case, name=entry.name, nodes=(node,), inputs=inputs, opsets=opsets)
