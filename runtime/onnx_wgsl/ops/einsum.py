"""Einsum, as a sequence of pairwise contractions."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.kernels.contraction import contract
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Operand(NamedTuple):
    tensor: Tensor
    labels: Sequence[str]

    def arrange_axes(self, order: Sequence[str]) -> Tensor:
        """Views the axes in `order`. A repeated label selects a diagonal; an absent one gets dimension 1."""
        x, shape, strides = self.tensor, [], []
        for label in order:
            axes = [axis for axis, own in enumerate(self.labels) if own == label]
            if len({x.shape[axis] for axis in axes}) > 1:
                raise InvalidInput(f"the axes {label} of {list(x.shape)} differ in length")
            shape.append(x.shape[axes[0]] if axes else 1)
            strides.append(sum(x.strides[axis] for axis in axes))
        return x.view(shape, strides)


@operator()
def Einsum(*inputs: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs):
        raise InvalidInput(f"{equation!r} does not have {len(inputs)} operand(s)")
    operands = [_Operand(x.widen(), _parse_labels(term, x.ndim)) for term, x in zip(terms, inputs)]
    used = {label for x in operands for label in x.labels}
    if not arrow:
        right = "..." + "".join(sorted(label for label in used if left.count(label) == 1 and label.isalpha()))
    output = _parse_labels(
        right, len(right.replace("...", "")) + ("..." in right) * sum(map(str.isdigit, used))
    )
    if len(set(output)) < len(output) or not used.issuperset(output):
        raise InvalidInput(f"the output of {equation!r} has a repeated or unknown label")

    def get_needed_labels(others: Sequence[_Operand]) -> list[str]:
        return [*output, *(label for x in others for label in x.labels)]

    one = _Operand(Tensor.from_host(1, operands[0].tensor.dtype), ())
    for index, x in enumerate(operands):
        needed = get_needed_labels(operands[:index] + operands[index + 1 :])
        if not set(needed).issuperset(x.labels):
            operands[index] = _contract_pair(x, one, needed)
    while len(operands) > 1:
        operands[:2] = [_contract_pair(operands[0], operands[1], get_needed_labels(operands[2:]))]
    return operands[0].arrange_axes(output).cast(inputs[0].dtype)


def _parse_labels(term: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from its end, so that they broadcast."""
    parts = _TERM.fullmatch(term)
    ellipsis_rank = rank - len(term.replace("...", ""))
    if parts is None or ellipsis_rank < 0 or (ellipsis_rank and not parts[2]):
        raise InvalidInput(f"{term!r} does not describe a tensor of rank {rank}")
    return [*parts[1], *map(str, reversed(range(ellipsis_rank))), *parts[3]]


def _contract_pair(a: _Operand, b: _Operand, needed: Collection[str]) -> _Operand:
    present = dict.fromkeys([*a.labels, *b.labels])
    kept = [label for label in dict.fromkeys(needed) if label in present]
    order = kept + [label for label in present if label not in needed]
    return _Operand(contract(a.arrange_axes(order), b.arrange_axes(order), len(order) - len(kept)), kept)
