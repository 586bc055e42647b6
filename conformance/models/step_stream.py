"""Streams the steps of a run from the reference worker, a batch at a time, to bound the temporary files."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from conformance.core.case import Node
from conformance.execution.executor import CaseExecutor
from conformance.execution.worker import Worker
from conformance.models.graph import Model
from conformance.models.interpreter import NodeResult
from conformance.models.reference_runner import RunSequence
from conformance.models.runs import Run
from conformance.models.steps import MAX_CHECKED_ITERATIONS, Step, StepWriter, adopt_files, make_step

_MAX_BATCH_STEPS, _MAX_BATCH_BYTES = 256, 64 << 20
_batches: Iterator[list[Step]] = iter(())  # in the worker: the rest of the current stream


def stream_steps(
    worker: Worker,
    model: Model,
    runs: Sequence[Run],
    run_index: int,
    directory: Path,
    checked_identities: Collection[bytes] | None = None,
) -> Iterator[Step]:
    """A worker has one stream at a time.

    With `checked_identities`, it yields the steps at any depth, and the content of those with other identities.
    Without, it yields a flat graph: a loop is one step, and an If is replaced by the branch that was taken.
    """
    worker.call(_start_stream, model, runs, run_index, directory, checked_identities)
    while batch := worker.call(_get_next_batch):
        adopt_files(batch)
        yield from batch


def _start_stream(
    executor: CaseExecutor,
    model: Model,
    runs: Sequence[Run],
    run_index: int,
    directory: Path,
    checked_identities: Collection[bytes] | None,
) -> None:
    global _batches
    results = RunSequence(executor, model, ()).iter_results(runs, run_index)
    _batches = _iter_batches(model, results, run_index, directory, checked_identities)


def _get_next_batch(executor: CaseExecutor) -> list[Step]:
    return next(_batches, [])


def _iter_batches(
    model: Model,
    results: Iterator[NodeResult],
    run_index: int,
    directory: Path,
    checked_identities: Collection[bytes] | None,
) -> Iterator[list[Step]]:
    is_flat, identities = checked_identities is None, set(checked_identities or ())
    graphs = (model.graph, *(body for node in model.nodes.values() for body in node.bodies.values()))
    released_keys = {index: keys for graph in graphs for index, keys in graph.released_keys.items()}
    batch: list[Step] = []
    writer, nbytes = StepWriter(directory), 0
    for result in results:
        if result.iterations and (is_flat or max(result.iterations) >= MAX_CHECKED_ITERATIONS):
            continue
        step = replace(make_step(result, run_index), released_keys=released_keys.get(result.node.index, ()))
        if is_flat and result.branch_keys and result.outputs:
            batch += _make_branch_copies(step, result, writer)
        elif is_flat or step.identity not in identities:
            identities.add(step.identity)
            batch.append(writer.add_content(step, result))
            nbytes += step.nbytes
        else:
            batch.append(step)
        if len(batch) >= _MAX_BATCH_STEPS or nbytes >= _MAX_BATCH_BYTES:
            yield batch
            batch, writer, nbytes = [], StepWriter(directory), 0
    yield batch


def _make_branch_copies(step: Step, result: NodeResult, writer: StepWriter) -> Iterator[Step]:
    """An Identity step from each output of the taken branch to the output of the If."""
    for outer_key, inner_key in result.branch_keys.items():
        value, tensor = result.outputs[outer_key], step.outputs[outer_key]
        copy_result = replace(result, inputs={inner_key: value}, outputs={outer_key: value})
        node = Node("Identity", (inner_key,), (outer_key,))
        copy = Step(step.index, node, step.opsets, {inner_key: tensor}, {outer_key: tensor})
        yield writer.add_content(copy, copy_result)
