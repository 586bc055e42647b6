"""Quantities that need the meaning of an operator's attributes. Known-failure files store their names."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from conformance.core.case import Node
from conformance.core.dtypes import Array
from conformance.operators.registry import NHWC
from conformance.operators.resizing import is_cropped_to_same_size

type _Items = Iterator[tuple[str, Any]]
type _Inputs = Sequence[Array | None]

_ELLIPSIS = "..."


def describe_operator(node: Node, inputs: _Inputs) -> _Items:
    """`node` has its default attributes filled in. An input is None if it is omitted or was not computed."""
    for describe in (
        _describe_pads,
        _describe_dilation,
        _describe_crop,
        _describe_equation,
        _describe_statistics,
    ):
        # Quantities are undefined for a node that violates its definition.
        with suppress(ValueError, TypeError, IndexError, KeyError, ZeroDivisionError):
            yield from describe(node, inputs)


def _describe_pads(node: Node, inputs: _Inputs) -> _Items:
    pads = node.attributes.get("pads", ())
    if node.op == "Pad" and not pads and inputs[1] is not None:
        pads = inputs[1].tolist()
    if pads:
        yield "max(pads.begin)", max(pads[: len(pads) // 2])
        yield "max(pads.end)", max(pads[len(pads) // 2 :])


def _describe_dilation(node: Node, inputs: _Inputs) -> _Items:
    """A dilation has no effect on an axis where the kernel has one element."""
    if dilations := node.attributes.get("dilations"):
        weights = inputs[3 if node.op == "QLinearConv" else 1] if "Conv" in node.op else None
        kernel_shape = node.attributes.get("kernel_shape", () if weights is None else weights.shape[2:])
        if any(min(pair) > 1 for pair in zip(kernel_shape, dilations)):
            yield "the kernel is dilated", True


def _describe_crop(node: Node, inputs: _Inputs) -> _Items:
    if is_cropped_to_same_size(node.attributes, inputs):
        yield "a cropped axis keeps its size", True


def _describe_equation(node: Node, inputs: _Inputs) -> _Items:
    if (equation := node.attributes.get("equation")) is None:
        return
    for token in (_ELLIPSIS, "->"):
        yield f"equation {'contains' if token in equation else 'lacks'} '{token}'", True
    left, _, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if any(len(set(labels := re.findall(r"\w", term))) < len(labels) for term in terms):
        yield "equation repeats an index in one operand", True
    shapes = [
        x.shape[term.index(_ELLIPSIS) :][: x.ndim - len(term) + len(_ELLIPSIS)]
        for term, x in zip(terms, inputs)
        if _ELLIPSIS in term and x is not None
    ]
    if shapes:
        yield "ellipsis.rank", max(map(len, shapes))
        yield "ellipsis.size", max(map(math.prod, shapes))
        facts = {
            "equation broadcasts its ellipsis": len(set(shapes)) > 1,
            "equation has an operand without an ellipsis": len(shapes) < len(terms),
            "equation has an index before an input ellipsis": any(term.find(_ELLIPSIS) > 0 for term in terms),
            "equation has an index before the output ellipsis": output.find(_ELLIPSIS) > 0,
        }
        yield from (item for item in facts.items() if item[1])


def _describe_statistics(node: Node, inputs: _Inputs) -> _Items:
    """A variance from the mean of squares loses the square of mean/std in accuracy. An RMS norm has no mean."""
    rows = _get_normalized_rows(node, inputs)
    if rows is None or inputs[0] is None or not rows.size:
        return
    rows, is_centered = rows.astype(np.float64, copy=False), not re.search("RMS|Simplified", node.op)
    with np.errstate(all="ignore"):
        variance = (rows.var(axis=1) if is_centered else (rows**2).mean(axis=1)) + node.attributes["epsilon"]
        ratio = float((np.abs(rows.mean(axis=1)) / np.sqrt(variance)).max())
    if is_centered and not math.isnan(ratio):
        yield "max(abs(mean)/std)", ratio
    if variance.min() < np.finfo(inputs[0].dtype).smallest_subnormal:
        yield "variance + epsilon underflows", True


def _get_normalized_rows(node: Node, inputs: _Inputs) -> Array | None:
    """Returns a row for each set of elements that share their statistics; None for any other operator."""
    x, attributes = inputs[0], node.attributes
    if "Norm" not in node.op or x is None:
        return None
    if node.domain == NHWC or attributes.get("channels_last"):
        x = np.moveaxis(x, -1, 1)
    match node.op:
        case "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization":
            return x.reshape(math.prod(x.shape[: attributes["axis"]]), -1)
        case "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization":
            bias = inputs[3:4] if "Simplified" in node.op else inputs[4:5]
            total = x.astype(np.float64) + sum(each for each in (inputs[1], *bias) if each is not None)
            return total.reshape(-1, x.shape[-1])
        case "InstanceNormalization":
            return x.reshape(math.prod(x.shape[:2]), -1)
        case "GroupNorm" | "GroupNormalization":
            return x.reshape(len(x) * (attributes.get("groups") or attributes["num_groups"]), -1)
    return None
