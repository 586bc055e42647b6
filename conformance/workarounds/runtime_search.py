"""Searches for session options, and for another build, with which the model passes."""

from collections.abc import Iterator, Sequence
from functools import cache

from conformance.core.dtypes import INT64
from conformance.core.errors import ContextLost, UserError
from conformance.core.text import format_count
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.worker import Worker
from conformance.models.verification import verify_candidate
from conformance.reports.fix_results import Workaround
from conformance.targets import split_name
from conformance.workarounds.builds import find_passing_builds, list_releases
from conformance.workarounds.candidates import Candidate, Evaluator
from conformance.workarounds.editing import assign_runtime_names
from conformance.workarounds.failures import FailingRegion, is_layout_dependent
from conformance.workarounds.graphs import load_model
from conformance.workarounds.screening import screen_case

_MAX_SCREENED_REGIONS = 8


def _passes_screening(evaluator: Evaluator, regions: Sequence[FailingRegion], worker: Worker) -> bool:
    """Whether a sample of the failing regions passes; without any, whether the end-to-end runs do."""
    if not regions:
        return verify_candidate(evaluator.check, worker, check_nodes=False).passed
    one_per_operator = {region.case.operator: region.case for region in regions}.values()
    cases = list(dict.fromkeys([*one_per_operator, *(region.case for region in regions)]))
    return all(screen_case(worker, case, case) is not None for case in cases[:_MAX_SCREENED_REGIONS])


def _iter_relevant_options(
    evaluator: Evaluator, regions: Sequence[FailingRegion]
) -> Iterator[tuple[str, list[str]]]:
    """Yields each option that can affect the failure, with its values in order of cost."""
    options, steps = evaluator.spec.options, [step for region in regions for step in region.steps]
    if not steps or any(map(is_layout_dependent, steps)):
        yield "preferredLayout", ["NHWC" if options.get("preferredLayout") == "NCHW" else "NCHW"]
    if any(each.dtype == INT64 for step in steps for each in step.outputs.values()):
        yield "enableInt64", ["0" if options.get("enableInt64") in ("1", "true") else "1"]
    if not evaluator.diagnosis.nodes.find_indices(DIVERGENCES):
        yield "graphOptimizationLevel", ["extended", "basic", "disabled"]


def search_options(
    evaluator: Evaluator, regions: Sequence[FailingRegion], worker: Worker
) -> Iterator[Workaround]:
    for name, values in _iter_relevant_options(evaluator, regions):
        for value in values if evaluator.accepts_options({name: values[0]}) else ():
            candidate = Candidate([f"The session option {name} = {value}"], options={name: value})
            with worker.override_options(candidate.options):
                passes = _passes_screening(evaluator, regions, worker)
                workaround = evaluator.verify(worker, candidate)[0] if passes else None
            if workaround:
                yield workaround
                break
    if candidate_on_cpu := _force_nodes_to_cpu(evaluator, regions):
        yield from filter(None, [evaluator.verify_with_options(worker, candidate_on_cpu)[0]])


def _force_nodes_to_cpu(evaluator: Evaluator, regions: Sequence[FailingRegion]) -> Candidate | None:
    diagnosis, check = evaluator.diagnosis, evaluator.check
    indices = {step.index for region in regions for step in region.steps}
    indices.update(index for each in diagnosis.explanations for index in each.node_indices)
    is_allowed = Verdict.FALLBACK not in check.settings.fail_on
    if not (indices and is_allowed and evaluator.accepts_options(evaluator.make_cpu_option(["node"]))):
        return None
    model = load_model(check.path)
    names, is_renamed = assign_runtime_names(model, (diagnosis.baseline.model.nodes[i].name for i in indices))
    change = f"{format_count(len(names), 'node')} on the CPU" + ", named in the file" * is_renamed
    path = evaluator.save_model(model) if is_renamed else None
    return Candidate([change], path, evaluator.make_cpu_option(names), stays_on_gpu=False)


def search_builds(evaluator: Evaluator, regions: Sequence[FailingRegion], _: Worker) -> Iterator[Workaround]:
    """Yields the first build that passes the full check. The user's own tab cannot change its build."""
    workers: dict[str, Worker] = {}

    @cache
    def is_passing(target: str) -> bool:
        """The worker of a build that passes stays open, for the full check."""
        try:
            workers[target] = evaluator.add_build_worker(target)
            if not (passes := _passes_screening(evaluator, regions, workers[target])):
                workers.pop(target).close()
        except ContextLost:
            raise
        except UserError:  # the version lacks the bundle or an option, or does not start in this browser
            return False
        return passes

    if evaluator.spec.browser == "none":
        return
    try:
        for target in find_passing_builds(*split_name(evaluator.spec.name), list_releases, is_passing):
            candidate = Candidate([f"The build {target}"], target=target)
            if workaround := evaluator.verify(workers[target], candidate)[0]:
                yield workaround
                break
    except ContextLost:
        raise
    except UserError as error:  # npm cannot list the versions
        evaluator.reject(Candidate(["Another build"]), str(error))
    for worker in workers.values():
        worker.close()
