"""Builds the `model` part of a report from a diagnosis."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from conformance.core.verdicts import Verdict
from conformance.models.baseline import Baseline
from conformance.models.comparison import Comparison
from conformance.models.diagnosis import Diagnosis
from conformance.models.error_trace import downsample_points, find_error_increases
from conformance.models.inputs import UserInputs
from conformance.models.placement import list_cpu_nodes
from conformance.models.random_nodes import NOISE_PREFIX, is_noise_node
from conformance.reports.model_results import (
    ModelInput,
    ModelOutput,
    ModelResults,
    ModelRun,
    SkippedNodes,
    TensorRange,
)

_MAX_RANGE_COUNT = 5


def summarize_model(
    results: ModelResults,
    diagnosis: Diagnosis,
    user_inputs: UserInputs,
    skip_reasons: Mapping[int, str],
    default_skip_reason: str,
) -> ModelResults:
    """An empty skip reason omits the node. `default_skip_reason` is for the nodes that no run reached."""
    baseline, nodes, session = diagnosis.baseline, diagnosis.nodes, diagnosis.session
    model, failure = baseline.model, session and session.failure
    skipped_names = defaultdict(list)
    for index, node in sorted(model.nodes.items()):
        if not is_noise_node(node) and (
            reason := skip_reasons.get(index, "" if index in nodes.steps else default_skip_reason)
        ):
            skipped_names[reason].append(node.name)
    comparisons_by_name = defaultdict(list)
    for comparison in diagnosis.comparisons:
        comparisons_by_name[comparison.name].append(comparison)
    run = baseline.runs[0] if baseline.references else None
    return replace(
        results,
        inputs=[
            ModelInput(name, str(tensor), run.descriptions.get(name), user_inputs.sources.get(name, ""))
            for name, tensor in run.feeds.items()
            if not name.startswith(NOISE_PREFIX)
        ]
        if run
        else [],
        runs=_summarize_runs(diagnosis),
        whole_verdict=(failure.verdict if failure else Verdict.PASS) if session else None,
        whole_message=failure.message if failure else "",
        cpu_objection=diagnosis.cpu_rejection,
        outputs=[_summarize_output(baseline, _select_worst(each)) for each in comparisons_by_name.values()],
        beyond_drift=bool(diagnosis.list_unexplained()),
        errors=downsample_points(diagnosis.error_points),
        jumps=find_error_increases(diagnosis.error_points),
        cpu_nodes=list_cpu_nodes(model, nodes.steps, diagnosis.get_placement()),
        unjudged=[SkippedNodes(reason, names) for reason, names in skipped_names.items()],
        represented_nodes=sum(
            index not in skip_reasons and not nodes.was_run(index) for index in nodes.steps
        ),
        float16_ranges=_list_float16_ranges(baseline),
        unchecked=diagnosis.unchecked_reasons,
    )


def _select_worst(comparisons: Sequence[Comparison]) -> Comparison:
    """The first that is wrong; otherwise the furthest from its reference."""
    return next((each for each in comparisons if each.is_wrong), None) or max(
        comparisons, key=lambda each: each.distance.l2
    )


def _summarize_output(baseline: Baseline, comparison: Comparison) -> ModelOutput:
    return ModelOutput(
        comparison.name,
        str(comparison.actual),
        str(comparison.expected),
        _round_error(comparison.distance.l2),
        close=not comparison.is_wrong,
        noise_floor=_round_error(comparison.noise_floor.l2),
        run=baseline.references[comparison.run_index].run.label,
        is_noisy=comparison.is_noisy,
        is_intermediate=comparison.is_intermediate,
    )


def _summarize_runs(diagnosis: Diagnosis) -> list[ModelRun]:
    baseline, session, runs = diagnosis.baseline, diagnosis.session, []
    for index, run in enumerate(baseline.runs):
        comparisons = [each for each in diagnosis.comparisons if each.run_index == index]
        comparisons = [each for each in comparisons if each.is_wrong or not each.is_noisy] or comparisons
        first_input = next(
            (f"{name} {x}" for name, x in run.feeds.items() if not name.startswith(NOISE_PREFIX)), ""
        )
        summary = ModelRun(run.label, first_input)
        if comparisons:
            worst = _select_worst(comparisons)
            error, noise_floor = _round_error(worst.distance.l2), _round_error(worst.noise_floor.l2)
            summary = replace(
                summary, verdict=worst.verdict, tensor=worst.name, error=error, noise_floor=noise_floor
            )
        elif session and session.failure and session.cpu_nodes is not None and index == len(session.outputs):
            summary = replace(summary, verdict=session.failure.verdict)
        runs.append(summary)
    return runs + [ModelRun(each.label, "", skip_reason=each.reason) for each in baseline.skipped_runs]


def _list_float16_ranges(baseline: Baseline) -> list[TensorRange]:
    model, magnitudes = baseline.model, baseline.get_magnitudes()
    keys = {key for reference in baseline.references for key in reference.peak_keys}
    return [
        TensorRange(
            model.tensor_names[key],
            model.producers[key].name,
            model.producers[key].node.label,
            float(f"{magnitudes[key]:.6g}"),
        )
        for key in sorted(keys, key=lambda key: (-magnitudes[key], key))[:_MAX_RANGE_COUNT]
    ]


def _round_error(error: float) -> float:
    return float(f"{error:.3g}") if math.isfinite(error) else math.inf
