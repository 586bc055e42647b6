"""Searches for a patched model file: rewritten nodes, a float32 region, or relaxed declarations."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

from onnx import ModelProto

from conformance.core.text import format_count
from conformance.core.verdicts import Verdict
from conformance.execution.worker import Worker
from conformance.models.check import ModelCheck
from conformance.models.loading import load_model
from conformance.models.verification import verify_candidate
from conformance.reports.fix_results import Workaround
from conformance.workarounds.candidates import Candidate, Evaluator, run_stage
from conformance.workarounds.editing import assign_runtime_names, relax_shape_declarations, replace_nodes
from conformance.workarounds.failures import FailingRegion, has_overflow, list_failing_regions
from conformance.workarounds.patching import Patcher
from conformance.workarounds.precision import PrecisionPlanner

_MAX_ROUNDS = 3


def search_patches(
    evaluator: Evaluator, regions: Sequence[FailingRegion], known_names: Collection[str]
) -> Workaround | None:
    """A failure can hide others, so a patched model that still fails is diagnosed and patched in turn."""
    pipeline, check = evaluator.pipeline, evaluator.check
    patcher, previous = Patcher(evaluator.diagnosis, check.path), Candidate([])
    for round_number in range(1, _MAX_ROUNDS + 1):
        candidate = run_stage(
            pipeline, "patching", partial(_patch_model, evaluator, patcher, regions, previous)
        )
        if candidate is None or candidate.path is None:
            return None
        verify = partial(evaluator.verify_with_options, candidate=candidate)
        workaround, verification = run_stage(pipeline, "verifying the patched model", verify)
        if workaround or verification is None or candidate.options or round_number == _MAX_ROUNDS:
            return workaround
        model = load_model(candidate.path, check.directory)
        recheck = ModelCheck(check.settings, "", "", check.path, model, check.user_inputs, check.directory)
        recheck.execute_cases(pipeline)
        assert recheck.diagnosis is not None
        patcher, previous = Patcher(recheck.diagnosis, candidate.path), candidate
        regions = list_failing_regions(recheck.diagnosis, check.settings.fail_on, known_names)
    return None


def _patch_model(
    evaluator: Evaluator,
    patcher: Patcher,
    regions: Sequence[FailingRegion],
    previous: Candidate,
    worker: Worker,
) -> Candidate | None:
    """Rewrites the failing nodes, and puts those that no rewrite repairs on the CPU."""
    diagnosis, model = patcher.diagnosis, deepcopy(patcher.proto)
    require_gpu = Verdict.FALLBACK in evaluator.check.settings.fail_on
    plan = patcher.plan_rewrites(worker, regions, require_gpu=require_gpu)
    changes, options = plan.list_changes(), {}
    if plan.unresolved_names:
        names, _ = assign_runtime_names(model, plan.unresolved_names)
        options = evaluator.make_cpu_option(names)
        if not (changes or previous.changes) or not evaluator.accepts_options(options):
            problem = f"no rewrite repairs {', '.join(plan.unresolved_names[:3])}"
            evaluator.reject(Candidate(["Equivalent rewrites"]), problem)
            return None
        changes.append(f"{format_count(len(names), 'node')} on the CPU")
    replace_nodes(model, {name: each.nodes for name, each in plan.replacements.items()})
    stays_on_gpu = previous.stays_on_gpu and plan.stays_on_gpu and not options
    candidate = Candidate([*previous.changes, *changes], options=options, stays_on_gpu=stays_on_gpu)
    needs_precision = not options and (
        has_overflow(diagnosis) or (diagnosis.wrong_comparisons and not regions)
    )
    if needs_precision and (promoted := _promote_precision(evaluator, worker, patcher, model, candidate)):
        return promoted
    if not regions and not has_overflow(diagnosis) and relax_shape_declarations(model):
        changes.append("The declared shapes of intermediate tensors removed")
    if not changes:
        return None
    return replace(candidate, changes=[*previous.changes, *changes], path=evaluator.save_model(model))


def _promote_precision(
    evaluator: Evaluator, worker: Worker, patcher: Patcher, model: ModelProto, base: Candidate
) -> Candidate | None:
    """The smallest region with which the end-to-end runs pass."""
    planner = PrecisionPlanner(model)
    for reason, region in patcher.iter_float32_regions(planner):
        promoted = deepcopy(model)
        if count := planner.promote_region(promoted, region):
            changes = [*base.changes, f"{format_count(count, 'node')} in float32: {reason}"]
            candidate = replace(base, changes=changes, path=evaluator.save_model(promoted))
            verification = verify_candidate(evaluator.check, worker, candidate.path, check_nodes=False)
            if verification.passed:
                return candidate
            evaluator.reject(candidate, verification.problem)
    return None
