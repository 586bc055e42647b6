"""Selects rewrites by running each on the target with the failing node's own inputs, before any full check."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from conformance.core.case import Case, Node
from conformance.core.errors import ContextLost
from conformance.core.verdicts import DIVERGENCES
from conformance.execution.executor import CaseExecutor
from conformance.execution.worker import Worker
from conformance.processes.phases import Phase
from conformance.processes.supervisor import ProcessTerminated
from conformance.workarounds.builder import Builder, NotApplicable, TensorInfo, Value
from conformance.workarounds.registry import Replacement, Rewrite, apply_rewrite, generate_replacements

_MAX_TRIALS = 24  # for one failure


@dataclass(frozen=True)
class Selection:
    replacements: Mapping[int, Replacement]  # by the index of the node in the case
    stays_on_gpu: bool


def _run_candidate(executor: CaseExecutor, original: Case, candidate: Case) -> list[str] | None:
    assert executor.target is not None
    references, cpu_nodes = executor.compute_references(original), []
    for optimize in (False, True):
        executor.on_phase(Phase.TARGET, original.size)
        try:
            session = executor.target.load(candidate.serialized, optimize=optimize)
            try:
                outputs, cpu_nodes = session.run(candidate.feeds), [each.name for each in session.cpu_nodes]
            finally:
                session.close()
        except ContextLost:
            raise
        except Exception:
            return None
        executor.on_phase(Phase.TESTER, original.size)
        if references.classify_outputs(outputs).verdict in DIVERGENCES:
            return None
    return cpu_nodes


def screen_case(worker: Worker, original: Case, candidate: Case) -> list[str] | None:
    """Runs `candidate` with and without the optimiser, and compares it with the references of `original`.

    Returns the names of the nodes that ran on the CPU, or None if it failed.
    """
    try:
        return worker.call(_run_candidate, original, candidate)
    except ProcessTerminated:
        return None


def _list_parameter_nodes(case: Case, ignores_casts: bool) -> set[str]:
    """The nodes that do no work on the elements of the first input: shape arithmetic, and optionally casts."""
    data_names, node_names = {next(iter(case.feeds), "")}, set()
    for node in case.nodes:
        if node.op in ("Shape", "Size") or data_names.isdisjoint(node.inputs):
            node_names.add(node.name)
        else:
            data_names.update(node.outputs)
            node_names.update([node.name] * (node.op == "Cast" and ignores_casts))
    return node_names


def _add_output_barriers(b: Builder, *inputs: Value | None, **attributes: object) -> list[Value]:
    """A barrier after it, against a wrong fusion."""
    outputs = zip(b.repeat_source(*inputs, **attributes), b.output_dtypes)
    return [
        b.add_barrier(replace(y, info=TensorInfo(y.dtype if dtype is None else dtype)))
        for y, dtype in outputs
    ]


_BARRIER = Rewrite(_add_output_barriers, (), ())


def _generate_candidates(
    case: Case, tensors: Mapping[str, TensorInfo], preferred: Sequence[Sequence[Rewrite]]
) -> Iterator[dict[int, Replacement]]:
    def try_rewrites(node: Node, rewrites: Sequence[Rewrite]) -> Replacement | None:
        try:
            return apply_rewrite(node, tensors, case.opsets, *rewrites)
        except NotApplicable:
            return None

    read_names = {name for node in case.nodes for name in node.inputs}
    barriers = {
        index: replacement
        for index, node in enumerate(case.nodes)
        if not read_names.isdisjoint(filter(None, node.outputs))
        and (replacement := try_rewrites(node, [_BARRIER]))
    }
    yield from ({index: each} for index, each in islice(barriers.items(), _MAX_TRIALS // 3))
    if len(barriers) > 1:
        yield barriers
    for index, node in enumerate(case.nodes):
        replacements = generate_replacements(node, tensors, case.opsets)
        yield from (
            {index: each} for each in sorted(replacements, key=lambda each: each.rewrites not in preferred)
        )


def select_rewrites(
    worker: Worker,
    case: Case,
    tensors: Mapping[str, TensorInfo],
    preferred: Sequence[Sequence[Rewrite]] = (),
    *,
    require_gpu: bool = False,
) -> Selection | None:
    """The first candidate that passes on the GPU, or else the first that passes. `preferred` are tried first.

    With `require_gpu`, only casts may run on the CPU: those between rewritten nodes cancel out in the model.
    """
    fallback = None
    for replacements in islice(_generate_candidates(case, tensors, preferred), _MAX_TRIALS):
        nodes = [replacements[i].nodes if i in replacements else [node] for i, node in enumerate(case.nodes)]
        candidate = replace(case, nodes=tuple(node for group in nodes for node in group))
        if (cpu_nodes := screen_case(worker, case, candidate)) is None:
            continue
        selection = Selection(
            replacements, _list_parameter_nodes(candidate, require_gpu).issuperset(cpu_nodes)
        )
        if selection.stays_on_gpu:
            return selection
        if not require_gpu and all(each.rewrites in preferred for each in replacements.values()):
            return selection
        fallback = fallback or selection
    return None if require_gpu else fallback
