"""`conformance run`"""

import re
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from conformance.cli.options import (
    PATH,
    Choice,
    gate_options,
    make_jobs_option,
    make_list_option,
    out_option,
    parse_positive_integer,
    parse_seconds,
    start_workers,
    target_options,
)


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"expected I/N with I from 1 to N, such as 1/4, not {text!r}")
    return int(match[1]), int(match[2])


@click.command("run")
@click.argument("paths", nargs=-1, type=PATH, metavar="[PATH]...")
@click.option("--source", type=Choice(["cases", "generated"]), help="Only bundled or only generated cases.")
@make_list_option("--op", metavar="A,B", help="Only these operators.")
@make_list_option("--type", metavar="A,B", help="Only cases of these element types, such as float16.")
@make_list_option("--opset", metavar="N,M", help="Only cases at these versions of the standard opset.")
@click.option(
    "--examples",
    type=parse_positive_integer,
    metavar="N",
    help="Generated cases for each operator (default: 100 to 1000).",
)
@click.option("--time", type=parse_seconds, metavar="SECONDS", help="Run a campaign of this duration.")
@click.option("--seed", default=0, metavar="S", help="The same seed gives the same cases (default: 0).")
@make_jobs_option("one for each core")
@gate_options
@click.option("--shard", type=_parse_shard, metavar="I/N", help="Run shard I of N, counted from 1.")
@click.option("--no-shrink", is_flag=True, help="Report failures without shrinking or confirming them.")
@out_option
@target_options
def command(paths: tuple[Path, ...], no_shrink: bool, **keywords: Any) -> int:
    """Compare a target with the CPU on case files and generated cases.

    Each PATH is a case file or a directory. Without any, the bundled and generated cases run.
    """
    start_workers(
        keywords["target"], *["conformance.generation.search"] * (not paths and keywords["source"] != "cases")
    )

    from conformance.api import run
    from conformance.reports.status import exit_code
    from conformance.reports.terminal import print_report

    # `paths` and `source` both select cases: the one on the command line overrides the other's default.
    origins = tuple(map(click.get_current_context().get_parameter_source, ("paths", "source")))
    if origins == (ParameterSource.DEFAULT_MAP, ParameterSource.COMMANDLINE):
        paths = ()
    elif origins == (ParameterSource.COMMANDLINE, ParameterSource.DEFAULT_MAP):
        keywords["source"] = None

    report = run(*paths, shrink=not no_shrink, progress=True, **keywords)
    print_report(report, keywords["out"])
    return exit_code(report)
