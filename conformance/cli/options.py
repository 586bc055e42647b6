"""Parameter types and options that several commands share.

An option's parameter name is the keyword of the Python API, so that a command can forward `**keywords`.
"""

import atexit
import gc
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from conformance.core.defaults import DEFAULT_OUTPUT_DIRECTORY, DEFAULT_TIMEOUT
from conformance.core.text import suggest_name
from conformance.targets.protocol import BROWSERS, TargetSpec

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path, readable=False)  # the commands report unreadable files


class Choice(click.Choice[str]):
    """Suggests the closest choice for an invalid value."""

    def get_invalid_choice_message(self, value: Any, ctx: click.Context | None) -> str:
        return f"{value!r} is not valid; {suggest_name(value, self.choices)}"


def parse_positive_integer(text: str) -> int:
    if (value := click.INT(text)) <= 0:
        raise click.BadParameter(f"must be above 0, not {text}")
    return value


def parse_seconds(text: str) -> float:
    if not 0 < (value := click.FLOAT(text)) < math.inf:
        raise click.BadParameter(f"must be finite and above 0, not {text}")
    return value


def parse_names(text: str) -> list[str]:
    if names := [name.strip() for name in text.split(",") if name.strip()]:
        return names
    raise click.BadParameter(f"expected comma-separated names, not {text!r}")


def parse_assignment(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not (name and separator):
        raise click.BadParameter(f"expected NAME=VALUE, not {text!r}")
    return name, value


def make_list_option(*declarations: str, **attributes: Any) -> Decorator:
    """An option whose value is a comma-separated list of names, empty by default."""
    return click.option(
        *declarations, type=parse_names, callback=lambda _context, _option, names: names or [], **attributes
    )


def make_mapping_option(*declarations: str, **attributes: Any) -> Decorator:
    """A repeatable NAME=VALUE option, whose value is a dict."""
    return click.option(
        *declarations,
        multiple=True,
        callback=lambda _context, _option, pairs: dict(pairs),
        **{"type": parse_assignment, "metavar": "NAME=VALUE", **attributes},
    )


def make_jobs_option(default_description: str) -> Decorator:
    description = f"Worker processes (default: {default_description})."
    return click.option("--jobs", type=parse_positive_integer, metavar="J", help=description)


def combine_options(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


runtime_options = combine_options(
    click.option("--adapter", metavar="TEXT", help="Use the adapter whose name contains TEXT."),
    make_mapping_option("--option", "options", help="A provider option. May be repeated."),
    click.option(
        "--browser",
        type=Choice(BROWSERS),
        help="For the browser targets (default: chromium). `none` prints a URL to open in any browser.",
    ),
    click.option(
        "--port", type=click.IntRange(1, 65535), metavar="N", help="The loopback port for --browser none."
    ),
    click.option(
        "--timeout",
        type=parse_seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"Time limit of a case (default: {DEFAULT_TIMEOUT:g}, and more for large ones).",
    ),
)
target_options = combine_options(
    click.option(
        "--target",
        default="wgsl",
        metavar="T",
        help="wgsl (the default), ort-webgpu[@VERSION], ort-web@VERSION, ort-web-jsep@VERSION, ort-web-jspi@VERSION, "
        "transformers.js@VERSION or backend:MODULE. A PATH to a local build can replace an ort VERSION.",
    ),
    click.option("--shaders", type=PATH, metavar="DIR", help="Override the bundled shaders by file name."),
    runtime_options,
)
gate_options = combine_options(
    click.option("--known", type=PATH, metavar="FILE", help="Known failures, from `conformance accept`."),
    make_list_option("--fail-on", metavar="VERDICT,...", help="Additional verdicts that exit 1."),
)
out_option = click.option(
    "--out",
    type=PATH,
    default=DEFAULT_OUTPUT_DIRECTORY,
    metavar="DIR",
    help=f"The report directory (default: {DEFAULT_OUTPUT_DIRECTORY.as_posix()}).",
)


def make_target_spec(keywords: Mapping[str, Any]) -> TargetSpec:
    """`keywords` has `target` and the values of `runtime_options`."""
    return TargetSpec(
        keywords["target"],
        keywords["adapter"],
        keywords.get("shaders"),
        keywords["options"],
        browser=keywords.get("browser"),
        port=keywords.get("port"),
    )


def start_workers(target: str, *modules: str) -> None:
    """Call it before any heavy import, so that the workers' imports run concurrently."""
    from conformance.processes.launching import start_fork_server

    start_fork_server(*modules, *["conformance.targets.wgsl_target"] * (target == "wgsl"))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)  # spares the interpreter's last collections
