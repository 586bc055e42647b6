"""Measures the accumulated error at each node, with the target's nodes feeding each other and no optimiser."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from pathlib import Path

from conformance.core.dtypes import FLOAT32, is_float
from conformance.core.errors import ContextLost, UserError
from conformance.execution.executor import CaseExecutor
from conformance.execution.worker import Worker
from conformance.models.distances import estimate_relative_error
from conformance.models.graph import Model
from conformance.models.steps import Step, batch_steps, collect_outputs, run_steps
from conformance.models.tensors import Tensor, delete_when_unreferenced, store_tensor
from conformance.processes.supervisor import ProcessTerminated
from conformance.reports.model_results import ErrorPoint
from conformance.rounding.formats import EPSILON

_MAX_SESSION_STEPS, _MAX_SESSION_BYTES = 48, 64 << 20  # every tensor of a session is read back
_MAX_POINT_COUNT = 2000
_MIN_INCREASE, _MAX_INCREASE_COUNT = 3, 5
_MIN_REPORTED_ERROR = 3e-5  # any float32 model reaches smaller errors


def trace_error(
    worker: Worker, model: Model, steps: Iterable[Step], excluded_indices: Collection[int], directory: Path
) -> list[ErrorPoint]:
    """Where the target cannot run a node, or its shapes differ from the CPU's, it gets the CPU's values."""
    live_tensors: dict[str, Tensor] = {}
    released_keys: set[str] = set()
    errors: dict[str, float] = {}
    points: list[ErrorPoint] = []

    def iter_runnable_steps() -> Iterator[Step]:
        for step in steps:
            released_keys.update(step.released_keys)
            if not (step.skip_reason or step.index in excluded_indices or step.is_shape_arithmetic):
                yield step

    for batch in batch_steps(iter_runnable_steps(), _MAX_SESSION_STEPS, _MAX_SESSION_BYTES):
        chained = [
            replace(s, inputs={key: live_tensors.get(key, x) for key, x in s.inputs.items()}) for s in batch
        ]
        live_keys = [key for key in collect_outputs(batch) if key not in released_keys]
        new_errors, tensors = {}, {}
        with suppress(ProcessTerminated):
            new_errors, tensors = worker.call(_run_batch, chained, live_keys, directory)
        live_tensors = {key: x for key, x in live_tensors.items() if key not in released_keys}
        live_tensors |= {key: delete_when_unreferenced(x) for key, x in tensors.items()}
        errors |= new_errors
        points += [_make_point(model, step, errors) for step in batch if new_errors]
    return points


def downsample_points(points: Sequence[ErrorPoint]) -> list[ErrorPoint]:
    return [
        max(group, key=lambda point: point.error)
        for group in batched(points, len(points) // _MAX_POINT_COUNT + 1)
    ]


def find_error_increases(points: Sequence[ErrorPoint]) -> list[ErrorPoint]:
    """The nodes that multiply the error most, among those that raise its running maximum."""
    increases, max_error = [], _MIN_REPORTED_ERROR
    for point in points:
        if point.error > max_error and point.rise >= _MIN_INCREASE:
            increases.append(point)
        max_error = max(max_error, point.error)
    steepest = sorted(increases, key=lambda point: -point.rise)[:_MAX_INCREASE_COUNT]
    return [point for point in increases if point in steepest]


def _make_point(model: Model, step: Step, errors: Mapping[str, float]) -> ErrorPoint:
    input_error, error = (
        max((errors.get(key, 0.0) for key in keys), default=0.0) for keys in (step.inputs, step.outputs)
    )
    epsilon = min(
        (EPSILON[x.dtype] for x in step.outputs.values() if is_float(x.dtype)), default=EPSILON[FLOAT32]
    )
    increase = error / max(input_error, epsilon) if error > input_error else 1.0
    return ErrorPoint(
        model.nodes[step.index].name, step.node.label, error, input_error, float(f"{increase:.3g}")
    )


def _run_batch(
    executor: CaseExecutor, steps: Sequence[Step], live_keys: Sequence[str], directory: Path
) -> tuple[Mapping[str, float], Mapping[str, Tensor]]:
    expected = collect_outputs(steps)
    try:
        actual = run_steps(executor, steps, list(expected))
    except (ContextLost, UserError):
        raise
    except Exception:
        return {}, {}
    errors = {
        key: float(f"{estimate_relative_error(x, expected[key].read()):.3g}") for key, x in actual.items()
    }
    keys = [
        key
        for key in live_keys
        if (actual[key].shape, actual[key].dtype) == (expected[key].shape, expected[key].dtype)
    ]
    return errors, {key: store_tensor(actual[key], expected[key].origin, directory) for key in keys}
