"""A supervised process that holds a `CaseExecutor`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.core.case import Case
from conformance.core.defaults import DEFAULT_TIMEOUT
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.execution.executor import CaseExecutor
from conformance.processes.phases import Phase, PhaseCallback
from conformance.processes.supervisor import ProcessTerminated, SupervisedProcess
from conformance.targets import open_target
from conformance.targets.protocol import TargetInfo, TargetSpec

_MIN_REDUCED_TIMEOUT = 2.0  # seconds, unless the user's timeout is short
_MAX_RESETS_PER_PROCESS = 32  # Firefox keeps at least 20 MB of each context until it exits


class Worker(SupervisedProcess):
    """With `spec` None, it runs only the references."""

    def __init__(self, spec: TargetSpec | None, timeout: float = DEFAULT_TIMEOUT) -> None:
        super().__init__(partial(_create_executor, spec), timeout)
        self.spec = spec
        self._info: TargetInfo | None = None
        self._reset_count = 0

    @property
    def info(self) -> TargetInfo:
        if self._info is None:
            self._info = self._call_outside_context(_get_target_info)
        return self._info

    def evaluate(self, case: Case, *, strict: bool = False) -> Outcome:
        """A crash or timeout is an outcome too. With `strict`, a case that the CPU rejects or disputes is invalid."""
        try:
            return self.call(CaseExecutor.evaluate, case, True, strict)
        except ProcessTerminated as termination:
            return self.classify_termination(termination, case, strict=strict)

    def compute[**Parameters, Result](
        self,
        function: Callable[Parameters, Result],
        *arguments: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> Result:
        """Calls a pure function in the process, since the threads that supervise workers share one interpreter lock."""
        call = partial(function, *arguments, **keywords)
        try:
            return self._call_outside_context(_call_without_executor, call)
        except ProcessTerminated:  # by a fault that an earlier case left behind
            return call()

    def _call_outside_context(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For a `function` that runs nothing on the target, so a fresh context stays fresh."""
        self.start()
        has_served = self._has_served
        result, self._has_served = self.call(function, *arguments), has_served
        return result

    def classify_termination(
        self, termination: ProcessTerminated, case: Case, *, strict: bool = False
    ) -> Outcome:
        """The outcome of the case that was due when the process terminated.

        If a reference terminated the process, the case is repeated without the CPU. If a batch did, the case is
        repeated alone, and the rest of that batch will run one case at a time.
        """
        if termination.phase == Phase.BATCH:
            self.call(CaseExecutor.skip_next_prefetch)
            return self.evaluate(case, strict=strict)
        if termination.phase != Phase.TARGET and not strict:
            try:
                return self.call(CaseExecutor.evaluate, case, False)
            except ProcessTerminated as second_termination:
                termination = second_termination
        if termination.phase == Phase.TARGET:
            return termination.outcome
        return Outcome(Verdict.INVALID, f"the references failed on it: {termination}")

    def reduce_timeout(self, hang_expected: bool) -> AbstractContextManager[None]:
        """Shortens the timeout for cases like one that has already hung."""
        reduced = min(self.timeout / 6, max(self.timeout / 15, _MIN_REDUCED_TIMEOUT))
        return self.override_timeout(reduced if hang_expected else self.timeout)

    @contextmanager
    def override_options(self, options: Mapping[str, str]) -> Iterator[None]:
        """Adds target options. A browser keeps running; any other target's process is replaced."""
        spec = self.spec
        assert spec is not None
        self._set_spec(replace(spec, options={**spec.options, **options}))
        try:
            yield
        finally:
            self._set_spec(spec)

    def _set_spec(self, spec: TargetSpec) -> None:
        self.spec, self._create_state = spec, partial(_create_executor, spec)
        if self._process is not None and not self._cancelled:
            with suppress(ProcessTerminated):
                if self.call(_set_target_options, spec.options):
                    self._has_served = False
                    return
            self.close()

    def reset_context(self) -> None:
        """Ensures that the next case is the first to run in the target's context."""
        if self._process is None or not self._has_served:
            return
        self._reset_count += 1
        with suppress(ProcessTerminated):
            if self._reset_count % _MAX_RESETS_PER_PROCESS and self.call(CaseExecutor.reset):
                self.start_count, self._has_served = self.start_count + 1, False
                return
        self.close()


def _create_executor(spec: TargetSpec | None, on_phase: PhaseCallback) -> CaseExecutor:
    return CaseExecutor(None if spec is None else open_target(spec), on_phase)


def _set_target_options(executor: CaseExecutor, options: Mapping[str, str]) -> bool:
    executor.close_session()
    if set_options := getattr(executor.target, "set_options", None):
        set_options(options)
    return set_options is not None


def _call_without_executor(executor: CaseExecutor, function: Callable[[], object]) -> object:
    return function()


def _get_target_info(executor: CaseExecutor) -> TargetInfo:
    assert executor.target is not None
    return executor.target.info
