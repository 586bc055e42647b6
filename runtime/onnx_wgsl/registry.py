"""The operator registry. An operator is a function under `ops/`: inputs are positional, attributes are keywords.

A function that has the keyword `opset` or `outputs` is given its domain's version or the number of outputs.
One that has the keyword `call_counter` is given an iterator that lives as long as the session.
A graph attribute arrives as a callable `Subgraph`, and a tensor attribute as a `Tensor`.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

MICROSOFT = "com.microsoft"
NHWC = "com.ms.internal.nhwc"


@dataclass(frozen=True)
class Implementation:
    function: Callable[..., Any]
    since: int
    max_outputs: int | None  # if the operator has further outputs, which are not implemented

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters)

    @cached_property
    def takes_any_keyword(self) -> bool:
        return inspect.getfullargspec(self.function).varkw is not None


_implementations: dict[tuple[str, str], list[Implementation]] = {}


def operator[Function: Callable[..., Any]](
    name: str = "", *, domain: str = "", since: int = 1, max_outputs: int | None = None
) -> Callable[[Function], Function]:
    """Registers a function under its own name, or `name`, for opsets from `since` up to a later function's."""

    def register(function: Function) -> Function:
        versions = _implementations.setdefault((domain, name or function.__name__), [])
        versions.append(Implementation(function, since, max_outputs))
        versions.sort(key=lambda version: -version.since)
        return function

    return register


@cache
def load_implementations() -> dict[tuple[str, str], list[Implementation]]:
    """Imports the operators. Returns their versions by domain and name, newest first."""
    for module in pkgutil.iter_modules([str(Path(__file__).with_name("ops"))], "onnx_wgsl.ops."):
        importlib.import_module(module.name)
    return _implementations


def find_implementation(domain: str, name: str, opset: int) -> Implementation | None:
    return next(
        (version for version in load_implementations().get((domain, name), ()) if version.since <= opset),
        None,
    )
