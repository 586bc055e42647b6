"""Orders findings by their likely effect on users."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.reports.model import Finding, InputClass

if TYPE_CHECKING:
    from conformance.core.case import Case

LARGE_MAGNITUDE, _EXTREME_MAGNITUDE, _TINY_MAGNITUDE = 32, 1e4, 1e-20
_EXTREME_INTEGER = 2**24
_MAX_MASK_VALUE = -6e4  # attention masks hold the lowest finite float, or minus infinity
_SMALL_RELATIVE_ERROR = 0.01
_MAX_EVALUATED_SIZE = 20_000  # input elements
_PAST_INPUTS = {
    "Attention": slice(4, 6),
    "com.microsoft.Attention": slice(4, 5),
    "GroupQueryAttention": slice(3, 5),
    "MultiHeadAttention": slice(6, 8),
}
# Wrong results come first, because nothing else reports them to the user.
_VERDICT_RANKS = {Verdict.CRASH: 1, Verdict.HANG: 1, Verdict.ERROR: 2}
_INPUT_RANKS = {InputClass.ORDINARY: 0, InputClass.LARGE: 1, InputClass.EXTREME: 2, InputClass.EMPTY: 2}
# The operators that do most of the work in exported transformers and convolutional networks.
_COMMON_OPERATORS = frozenset(
    """Add Attention AveragePool BatchNormalization Cast Concat Conv ConvTranspose Div Expand FusedConv Gather
    Gelu Gemm GlobalAveragePool GroupQueryAttention InstanceNormalization LayerNormalization MatMul MatMulNBits
    MaxPool Mul MultiHeadAttention Pad Pow ReduceMean Relu Reshape Resize RotaryEmbedding Sigmoid
    SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization Slice Softmax Split Sqrt
    Sub Tanh Transpose Where""".split()  # noqa: SIM905
)


def rank_findings(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=_get_rank_key)


def _get_rank_key(finding: Finding) -> tuple[Any, ...]:
    return (
        finding.verdict not in DIVERGENCES,
        finding.known is not None,
        _INPUT_RANKS[finding.input_class],
        _VERDICT_RANKS.get(finding.verdict, 0),
        finding.confirmed is False,
        _is_small_error(finding),
        not _has_common_operator(finding),
        -finding.count,
        finding.operator,
        finding.verdict,
        finding.signature,
        finding.conditions,
        finding.known or "",
        finding.node or "",
    )


def _has_common_operator(finding: Finding) -> bool:
    return any(
        _COMMON_OPERATORS.issuperset(part.rpartition(".")[2] for part in label.split("+"))
        for label in (finding.operator, *finding.sibling_operators)
    )


def _is_small_error(finding: Finding) -> bool:
    mismatch = finding.mismatch
    if mismatch is None or isinstance(mismatch.got, str) or isinstance(mismatch.wanted, str):
        return False
    return abs(mismatch.got - mismatch.wanted) < _SMALL_RELATIVE_ERROR * max(abs(mismatch.wanted), 0.01)


def _has_empty_intermediate(case: "Case") -> bool:
    """Returns whether one node's data is an empty output of another."""
    from conformance.operators.interpreter import compute_all_tensors

    names = {name for node in case.nodes for name in node.inputs[:1] if name not in case.inputs}
    if names and case.size <= _MAX_EVALUATED_SIZE:
        with suppress(Exception):  # a model's operator may have no definition
            tensors = compute_all_tensors(case)
            return any(tensors[name].size == 0 for name in names)
    return False


def classify_inputs(case: "Case") -> InputClass:
    import numpy as np

    from conformance.core.dtypes import is_float

    # Exporters write an empty tensor for Resize's unused inputs and for "all axes". A prompt has an empty KV cache.
    has_placeholders = any(node.op == "Resize" for node in case.nodes)
    cache_names = {
        name for node in case.nodes for name in node.inputs[_PAST_INPUTS.get(node.label, slice(0))]
    }
    magnitude = 0.0
    for index, (name, tensor) in enumerate(case.inputs.items()):
        if tensor.size == 0:
            if index == 0 or not (has_placeholders or name in cache_names or tensor.dtype == np.int64):
                return InputClass.EMPTY
        elif is_float(tensor.dtype):
            tensor = tensor.astype(np.float32, copy=False) if tensor.itemsize < 4 else tensor
            values = tensor if index == 0 else tensor[~(tensor <= _MAX_MASK_VALUE)]
            peak = float(np.abs(values).max(initial=0))
            if not peak < _EXTREME_MAGNITUDE or 0 < peak < _TINY_MAGNITUDE:
                return InputClass.EXTREME
            magnitude = max(magnitude, peak)
        elif index == 0 and np.abs(tensor.astype(np.float64)).max() > _EXTREME_INTEGER:
            return InputClass.EXTREME
    if _has_empty_intermediate(case):
        return InputClass.EMPTY
    return InputClass.LARGE if magnitude > LARGE_MAGNITUDE else InputClass.ORDINARY
