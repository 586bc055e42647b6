"""The child end of a supervised process: it creates its state, then serves the parent's requests."""

import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from conformance.core.errors import ContextLost, UserError
from conformance.processes.phases import Phase, PhaseCallback
from conformance.processes.tree import kill_process_tree

# Creates the object that every request receives as its first argument. That object has `close()`.
type StateFactory = Callable[[PhaseCallback], Any]


class Reply(Enum):
    ITEM = auto()
    DONE = auto()
    CONTEXT_LOST = auto()
    USER_ERROR = auto()
    INTERNAL_ERROR = auto()


def serve_requests(
    connection: Connection,
    status: Any,
    create_state: StateFactory,
    environment: Mapping[str, str],
    log_path: str,
) -> None:
    """`status` is shared memory that holds the phase, its start time and its element count."""
    _detach_from_terminal(log_path)
    os.environ.clear()
    os.environ.update(environment)
    state = None

    def record_phase(phase: Phase, element_count: int) -> None:
        status[:] = phase, time.monotonic(), element_count

    def initialize(_: None) -> None:
        nonlocal state
        state = create_state(record_phase)
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()

    request = (initialize, ())
    with suppress(EOFError, OSError):
        while request is not None:
            _handle_request(connection, state, *request)
            request = connection.recv()
    if state is not None:
        state.close()


def _handle_request(connection: Connection, state: Any, function: Any, arguments: tuple[Any, ...]) -> None:
    try:
        result = function(state, *arguments)
        for item in result if isinstance(result, Iterator) else [result]:
            connection.send((Reply.ITEM, item))
        reply = Reply.DONE, ""
    except UserError as error:
        reply = Reply.USER_ERROR, str(error)
    except ContextLost as error:
        reply = Reply.CONTEXT_LOST, str(error)
    except Exception:
        reply = Reply.INTERNAL_ERROR, traceback.format_exc()
    connection.send(reply)


def _detach_from_terminal(log_path: str) -> None:
    """Redirects output to `log_path`, leaves Ctrl-C to the parent, and exits when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with Path(log_path).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if os.name == "posix":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        Path(log_path).unlink()
        os.setsid()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    kill_process_tree(os.getpid())
