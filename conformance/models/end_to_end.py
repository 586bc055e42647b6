"""Runs a model file on the target as an application does: optimiser on, and one session for all runs."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from conformance.core.errors import ContextLost, UserError
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.execution.executor import CaseExecutor, format_exception
from conformance.execution.worker import Worker
from conformance.models.graph import Model
from conformance.models.reference import ReferenceRun
from conformance.models.runs import Run
from conformance.models.tensors import Origin, Tensor, delete_when_unreferenced, store_tensor
from conformance.oracle.cpu import open_cpu_session
from conformance.processes.phases import Phase
from conformance.processes.supervisor import ProcessTerminated
from conformance.targets.protocol import Declined, PlacedNode, Session

_WEIGHT_BYTES_PER_TIMEOUT = 1e8  # each such amount adds one timeout
_MAX_SLOWDOWN = 20  # a run also gets this multiple of the reference's time
_session: Session | None = None  # in the worker

type Outputs = Mapping[str, Tensor]  # by name


@dataclass
class SessionResult:
    outputs: list[Outputs] = field(default_factory=list)  # of each run that finished
    failure: Outcome | None = None  # of the load if `cpu_nodes` is None; otherwise of the run after `outputs`
    cpu_nodes: Sequence[PlacedNode] | None = None
    load_seconds: float = 0.0
    run_seconds: list[float] = field(default_factory=list)
    trace: list[dict[str, Any]] = field(default_factory=list)  # with `collect_trace`


def run_session(
    worker: Worker,
    model: Model,
    references: Iterable[ReferenceRun],
    directory: Path,
    *,
    path: Path | None = None,
    output_names: Sequence[str] = (),
    feedback_outputs: Sequence[Outputs] | None = None,
    collect_trace: bool = False,
) -> SessionResult:
    """Stops at the first failure. `path` and `output_names` select an edited copy of `model`.

    A run's feedback comes from the session's own earlier outputs, or from `feedback_outputs`.
    `collect_trace` needs a target with the option enableProfiling.
    """
    result, output_names = SessionResult(), output_names or list(model.output_keys)
    weight_bytes = sum(weight.nbytes for weight in model.weights.values())

    def call_worker(extra_seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        timeout = worker.timeout * (1 + weight_bytes / _WEIGHT_BYTES_PER_TIMEOUT) + extra_seconds
        try:
            with worker.override_timeout(timeout):
                reply = worker.call(function, *arguments)
        except ProcessTerminated as termination:
            reply = termination.outcome
        result.failure = reply if isinstance(reply, Outcome) else None
        return None if result.failure else reply

    if not (reply := call_worker(0, _load_session, path or model.path)):
        return result
    result.cpu_nodes, result.load_seconds = reply
    for reference in references:
        feeds = resolve_feeds(reference.run, feedback_outputs or result.outputs)
        if not (reply := call_worker(_MAX_SLOWDOWN * reference.seconds, _run_session, feeds, directory)):
            return result
        tensors, result.cpu_nodes, seconds = reply
        if len(tensors) != len(output_names):
            message = f"the target returned {len(tensors)} outputs, and the model has {len(output_names)}"
            result.failure = Outcome(Verdict.SHAPE, message)
            break
        result.outputs.append(dict(zip(output_names, map(delete_when_unreferenced, tensors))))
        result.run_seconds.append(seconds)
    if collect_trace and not result.failure:
        result.trace = call_worker(0, _end_profiling) or []
    with suppress(ProcessTerminated):
        worker.call(_close_session)
    return result


def resolve_feeds(run: Run, earlier_outputs: Sequence[Outputs]) -> dict[str, Tensor]:
    return {
        **run.feeds,
        **{name: earlier_outputs[index][output] for name, (index, output) in run.feedback.items()},
    }


def find_cpu_rejection(reference_worker: Worker, path: Path, run: Run) -> str:
    """Why ONNX Runtime's CPU cannot run the unmodified file, or "" if it can."""
    try:
        return reference_worker.call(_run_on_cpu, path, run.feeds)
    except ProcessTerminated as termination:
        return str(termination)


def _load_session(executor: CaseExecutor, path: Path) -> Any:
    def load_model() -> Any:
        global _session
        assert executor.target is not None
        start_time = time.perf_counter()
        _session = executor.target.load(path, optimize=True)
        return list(_session.cpu_nodes), time.perf_counter() - start_time

    executor.close_session()
    _close_session(executor)
    return _call_target(executor, load_model)


def _run_session(executor: CaseExecutor, feeds: Mapping[str, Tensor], directory: Path) -> Any:
    def run_model() -> Any:
        assert _session is not None
        arrays, start_time = {name: tensor.read() for name, tensor in feeds.items()}, time.perf_counter()
        outputs = _session.run(arrays)
        seconds = time.perf_counter() - start_time
        seconds = getattr(_session, "last_run_ms", 1000 * seconds) / 1000  # a browser times it in the page
        return [store_tensor(x, Origin.DATA, directory) for x in outputs], list(_session.cpu_nodes), seconds

    return _call_target(executor, run_model)


def _end_profiling(executor: CaseExecutor) -> Any:
    return _call_target(executor, lambda: cast(Any, _session).end_profiling())


def _call_target(executor: CaseExecutor, function: Callable[[], Any]) -> Any:
    """The result of `function`, or the `Outcome` of its exception."""
    executor.on_phase(Phase.TARGET, 0)
    try:
        return function()
    except (ContextLost, UserError):
        raise
    except Exception as error:
        _close_session(executor)
        return Outcome(
            Verdict.UNSUPPORTED if isinstance(error, Declined) else Verdict.ERROR, format_exception(error)
        )
    finally:
        executor.on_phase(Phase.TESTER, 0)


def _close_session(executor: CaseExecutor) -> None:
    global _session
    session, _session = _session, None
    if session is not None:
        with suppress(Exception):
            session.close()


def _run_on_cpu(executor: CaseExecutor, path: Path, feeds: Mapping[str, Tensor]) -> str:
    try:
        open_cpu_session(path, thread_count=0).run(None, {name: x.read() for name, x in feeds.items()})
    except Exception as error:
        return format_exception(error)
    return ""
