"""Property test: on generated cases, each rewrite gives outputs that the original node's references accept."""

from dataclasses import replace
from functools import cache
from itertools import accumulate

import numpy as np
import pytest

from conformance.core.case import Case
from conformance.core.verdicts import DIVERGENCES
from conformance.generation.stream import generate_cases
from conformance.operators.interpreter import evaluate_case
from conformance.operators.registry import get_operators
from conformance.oracle.cpu import NoOutput, run_on_cpu
from conformance.oracle.references import References
from conformance.workarounds.builder import NotApplicable, TensorInfo
from conformance.workarounds.registry import apply_rewrite, get_rewrites

CASE_COUNT = 40
MAX_PAGES = 40  # further pages are used until a rewrite has applied to enough cases
MIN_REWRITTEN_COUNT = 5
MAX_CASE_SIZE = 3000
GENERIC_REWRITE_OPERATORS = {
    "compute_in_float32": ["ReduceMean", "LayerNormalization", "TopK", "Conv", "Less"],
    "expand_function_body": ["Gelu", "HardSwish", "Mish", "NegativeLogLikelihoodLoss", "ThresholdedRelu"],
}
MAX_MAGNITUDES = {"reduce_angle": 4e5}


@cache
def load_references(label, page):
    """The references of the single-node cases among the operator's `page`-th `CASE_COUNT` cases."""
    indices = range(page * CASE_COUNT, (page + 1) * CASE_COUNT)
    cases = (each.case for each in generate_cases(get_operators()[label], 0, indices))
    cases = [case for case in cases if len(case.nodes) == 1 and case.size <= MAX_CASE_SIZE]
    candidates = [References(case, run_on_cpu(case)) for case in cases]
    return [each for each in candidates if not isinstance(each.specification_outputs, NoOutput)]


def describe_tensors(references, is_dynamic):
    """With `is_dynamic`, input 0 has only a rank, so a rewrite cannot depend on its dimensions."""
    case = references.case
    tensors = {name: TensorInfo(y.dtype) for name, y in zip(case.outputs, references.specification_outputs)}
    for index, (name, x) in enumerate(case.inputs.items()):
        fits_int32 = x.dtype == np.int64 and np.array_equal(x, x.astype(np.int32))
        shape = (None,) * x.ndim if is_dynamic and index == 0 else x.shape
        tensors[name] = TensorInfo(x.dtype, shape, x if index and is_dynamic else None, fits_int32)
    return tensors


def check_equivalence(label, page, outer, inner=None):
    """Returns the number of cases that were rewritten."""
    rewritten_count = 0
    for index, references in enumerate(load_references(label, page)):
        case = references.case
        limit = MAX_MAGNITUDES.get(outer.function.__name__)
        if limit and not all((np.abs(x.astype(float)) <= limit).all() for x in case.inputs.values()):
            continue
        try:
            tensors = describe_tensors(references, is_dynamic=index % 3 > 0)
            replacement = apply_rewrite(case.nodes[0], tensors, case.opsets, outer, inner)
        except NotApplicable:
            continue
        rewritten = replace(case, nodes=replacement.nodes)
        outputs = run_on_cpu(rewritten)
        if isinstance(outputs, NoOutput):  # the CPU lacks a kernel
            outputs = [y.to_array() for y in evaluate_case(rewritten)]
        outcome = references.classify_outputs(outputs)
        assert outcome.verdict not in DIVERGENCES, (case.origin, case.nodes, outcome)
        rewritten_count += 1
    return rewritten_count


@pytest.mark.parametrize("rewrite", get_rewrites(), ids=lambda each: each.function.__name__)
def test_rewrite_is_equivalent(rewrite):
    labels = rewrite.operators or GENERIC_REWRITE_OPERATORS[rewrite.function.__name__]
    counts = (sum(check_equivalence(label, page, rewrite) for label in labels) for page in range(MAX_PAGES))
    assert any(total >= MIN_REWRITTEN_COUNT for total in accumulate(counts))


@pytest.mark.parametrize(
    "outer", [each for each in get_rewrites() if each.emits], ids=lambda each: each.function.__name__
)
def test_composed_rewrites_are_equivalent(outer):
    inner_rewrites = [each for each in get_rewrites() if set(each.operators) & set(outer.emits)]
    counts = [
        check_equivalence(label, 0, outer, inner) for label in outer.operators for inner in inner_rewrites
    ]
    assert sum(counts) > 0


def test_cropping_resize_is_rewritten():
    (rewrite,) = (each for each in get_rewrites() if each.function.__name__ == "interpolate_with_gather")
    x, roi = np.arange(20, dtype=np.float32).reshape(4, 5) ** 2, np.float32([-0.3, 0.4, 0.6, 0.7])
    attributes = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    for sizes in ([4, 5], [1, 9]):
        inputs = [x, roi, None, np.array(sizes)]
        case = Case.single("Resize", inputs, attributes | {"extrapolation_value": 10.0}, opset=19)
        references = References(case, run_on_cpu(case))
        replacement = apply_rewrite(case.nodes[0], describe_tensors(references, False), case.opsets, rewrite)
        (y,) = run_on_cpu(replace(case, nodes=replacement.nodes))
        np.testing.assert_allclose(y, evaluate_case(case)[0].to_array(), rtol=1e-5)
