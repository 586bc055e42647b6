"""The parent end of a supervised process. After a crash or timeout, the next request starts a new process."""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

from conformance.core.defaults import DEFAULT_TIMEOUT
from conformance.core.errors import UserError
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.processes.launching import context, start_process
from conformance.processes.phases import Phase
from conformance.processes.server import Reply, StateFactory, serve_requests
from conformance.processes.tree import kill_process_tree, measure_cpu_seconds, measure_queued_seconds
from conformance.processes.watchdog import Watchdog

_ELEMENTS_PER_TIMEOUT = 1_000_000  # each such number of input elements adds one timeout
_MIN_TIMEOUTS = {Phase.CPU: DEFAULT_TIMEOUT, Phase.TESTER: 300.0}
_LOG_TAIL_BYTES = 600
_POLL_SECONDS = 0.25


class ProcessTerminated(Exception):
    """The process crashed or timed out in `phase`."""

    def __init__(self, phase: Phase, verdict: Verdict, message: str) -> None:
        super().__init__(message)
        self.phase = phase
        self.outcome = Outcome(verdict, message)


class Cancelled(Exception):
    """`cancel` was called."""


class SupervisedProcess:
    """Use it from one thread; `cancel` may be called from any. The process starts with the first request."""

    def __init__(self, create_state: StateFactory, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.timeout = timeout
        self.start_count = 0
        self._create_state = create_state
        self._process: Any = None
        self._connection: Any = None
        self._log: IO[bytes] | None = None
        self._status = context.RawArray("d", 3)
        self._watchdog: tuple[float, Watchdog] | None = None  # with the start time of its phase
        self._cancelled = False
        self._has_served = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        self.close() if exception_type is None else self._kill()

    def start(self) -> None:
        """Raises `UserError` if the state cannot be created."""
        if self._cancelled:
            raise Cancelled
        if self._process is not None:
            return
        self._connection, child_connection = context.Pipe()
        self._log = tempfile.NamedTemporaryFile(prefix="conformance-", delete=False)  # noqa: SIM115
        self._status[:] = Phase.TESTER, time.monotonic(), 0
        self._process = start_process(
            serve_requests,
            child_connection,
            self._status,
            self._create_state,
            dict(os.environ),
            self._log.name,
        )
        self.start_count, self._has_served = self.start_count + 1, False
        child_connection.close()
        try:
            list(self._receive_items())
        except ProcessTerminated as error:
            raise UserError(f"the target cannot start: {error}") from None
        except UserError:
            self._kill()
            raise

    def stream(self, function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
        """Runs `function(state, *arguments)` in the process and yields its items. Raises `ProcessTerminated`."""
        self.start()
        self._has_served = True
        self._status[:] = Phase.TESTER, time.monotonic(), 0
        with suppress(OSError):  # `_receive_items` detects a terminated process
            self._connection.send((function, arguments))
        try:
            yield from self._receive_items()
        except GeneratorExit:
            self._kill()
            raise

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        (result,) = self.stream(function, *arguments)
        return result

    @contextmanager
    def override_timeout(self, timeout: float) -> Iterator[None]:
        previous, self.timeout = self.timeout, timeout
        try:
            yield
        finally:
            self.timeout = previous

    def cancel(self) -> None:
        self._cancelled = True
        self._send_kill_signal()

    def close(self) -> None:
        """Lets the process close its state before it is killed."""
        if self._process is not None and not self._cancelled:
            with suppress(OSError):
                self._connection.send(None)
                self._process.join(5)
        self._kill()

    def _receive_items(self) -> Iterator[Any]:
        while True:
            try:
                while not self._connection.poll(_POLL_SECONDS):
                    self._check_liveness()
                reply, content = self._connection.recv()
            except (EOFError, OSError):
                raise self._terminate(Verdict.CRASH) from None
            match reply:
                case Reply.ITEM:
                    yield content
                case Reply.DONE:
                    return
                case Reply.CONTEXT_LOST:
                    raise self._terminate(Verdict.CRASH, content, Phase.TARGET)
                case Reply.USER_ERROR:
                    raise UserError(content)
                case _:
                    raise RuntimeError(f"in a worker:\n{content}")

    def _check_liveness(self) -> None:
        if self._cancelled or not self._process.is_alive():
            raise self._terminate(Verdict.CRASH)
        phase, start_time, element_count = self._status[:]
        timeout = max(self.timeout, _MIN_TIMEOUTS.get(phase, 0)) * (1 + element_count / _ELEMENTS_PER_TIMEOUT)
        if self._watchdog is None or self._watchdog[0] != start_time:
            pid = self._process.pid
            watchdog = Watchdog(partial(measure_cpu_seconds, pid), partial(measure_queued_seconds, pid))
            self._watchdog = start_time, watchdog
        if self._watchdog[1].is_hung(time.monotonic() - start_time, timeout):
            raise self._terminate(Verdict.HANG, f"no response within the timeout of {timeout:.3g} s")

    def _terminate(self, verdict: Verdict, message: str = "", phase: Phase | None = None) -> Exception:
        """Kills the process, and returns the exception to raise. `phase` overrides any phase but `BATCH`."""
        if not message and not self._cancelled:
            message = self._describe_exit()
        if phase is None or self._status[0] == Phase.BATCH:
            phase = Phase(int(self._status[0]))
        self._kill()
        return Cancelled() if self._cancelled else ProcessTerminated(phase, verdict, message)

    def _describe_exit(self) -> str:
        assert self._log is not None
        self._process.join(2)
        code = self._process.exitcode or 0
        status = f"killed by {signal.Signals(-code).name}" if -32 < code < 0 else f"exited with status {code}"
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        return f"{status}\n{self._log.read().decode(errors='replace')}".strip()

    def _send_kill_signal(self) -> None:
        if (process := self._process) is not None:
            kill_process_tree(process.pid)
            process.kill()  # it may not lead its process group yet

    def _kill(self) -> None:
        if self._process is not None:
            assert self._log is not None
            self._send_kill_signal()
            self._process.join()
            self._connection.close()
            self._log.close()
            with suppress(OSError):  # on Windows a killed descendant may still hold the file
                Path(self._log.name).unlink()
            self._process = None
