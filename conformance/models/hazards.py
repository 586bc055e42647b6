"""Perturbations that simulate what a conforming target may do, and the CPU does not."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.core.dtypes import FLOAT16, FLOAT32, Array
from conformance.models.graph import ModelNode
from conformance.models.interpreter import NodeResult
from conformance.models.values import FLOAT16_MAX, Perturbation, Value


@dataclass(frozen=True)
class Float16Overflow(Perturbation):
    """At the nodes `indices`, a value beyond float16's range becomes infinite."""

    indices: Collection[int]

    def perturb_output(self, node: ModelNode, inputs: Sequence[Any], array: Array, value: Value) -> Array:
        if node.index not in self.indices or value.dtype != FLOAT16:
            return array
        with np.errstate(over="ignore"):
            return np.where(np.abs(array) > FLOAT16_MAX, array.astype(FLOAT16).astype(FLOAT32), array)


@dataclass(frozen=True)
class ReversedScatter(Perturbation):
    """The scatter nodes `indices` apply their updates in reverse order."""

    indices: Collection[int]

    def perturb_inputs(self, node: ModelNode, arrays: list[Any], values: Sequence[Value]) -> list[Any]:
        if node.index not in self.indices:
            return arrays
        data, indices, updates = arrays
        is_nd = node.node.op == "ScatterND"
        axes = tuple(range(indices.ndim - 1)) if is_nd else node.node.attributes.get("axis", 0)
        return [data, np.flip(indices, axes).copy(), np.flip(updates, axes).copy()]


def has_repeated_indices(result: NodeResult) -> bool:
    """Whether a scatter node without a reduction writes an element twice. ONNX leaves the result undefined."""
    node = result.node.node
    if node.op not in ("ScatterND", "ScatterElements") or node.attributes.get("reduction", "none") != "none":
        return False
    data, indices = (result.inputs[key].arrays[0] for key in node.inputs[:2])
    if not (indices.size and data.size):
        return False
    if node.op == "ScatterND":
        columns = tuple(indices.reshape(-1, indices.shape[-1]).T)
        positions, axis = np.ravel_multi_index(columns, data.shape[: indices.shape[-1]], mode="wrap"), 0
    else:
        positions = indices % data.shape[axis := node.attributes.get("axis", 0)]
    return not np.diff(np.sort(positions, axis), axis=axis).all()
