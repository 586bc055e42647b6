"""Calls functions in a supervised process, so that a driver's crash or hang becomes an exception."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from conformance.core.errors import UserError
from conformance.processes.supervisor import ProcessTerminated, SupervisedProcess


class ProbeProcess:
    """The process starts on the first call, and again after a crash."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._process = SupervisedProcess(partial(_set_environment, environment or {}))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function` must be module-level. Every kind of failure raises `UserError`."""
        try:
            return self._process.call(_call_function, function, arguments)
        except ProcessTerminated as error:
            raise UserError(f"the process crashed or hung: {error}") from None

    def close(self) -> None:
        self._process.close()


def call_in_subprocess(
    function: Callable[..., Any], *arguments: Any, environment: Mapping[str, str] | None = None
) -> Any:
    process = ProbeProcess(environment)
    try:
        return process.call(function, *arguments)
    finally:
        process.close()


def _set_environment(environment: Mapping[str, str], _on_phase: object) -> ExitStack:
    """Returns the process's state, which only needs a `close` method."""
    os.environ.update(environment)
    return ExitStack()


def _call_function(_state: object, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise UserError(str(error) or type(error).__name__) from None
