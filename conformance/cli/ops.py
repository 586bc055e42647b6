"""`conformance ops`"""

import json
import sys
from dataclasses import asdict
from typing import Any

import click

from conformance.cli.options import (
    make_jobs_option,
    make_list_option,
    make_target_spec,
    start_workers,
    target_options,
)


def _print_progress(done_count: int, total_count: int) -> None:
    if sys.stderr.isatty():
        line = f"{done_count} of {total_count} operators" if done_count < total_count else ""
        print(f"\r{line:30}\r", end="", file=sys.stderr)


@click.command("ops")
@make_list_option("--op", metavar="A,B", help="Only these operators.")
@make_jobs_option("one for each core")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
@target_options
def command(op: list[str], jobs: int | None, as_json: bool, **keywords: Any) -> int:
    """Measure which operators, types and opsets a target runs on the GPU."""
    start_workers(keywords["target"])

    from conformance.commands.ops import format_support_table, measure_support

    support = measure_support(make_target_spec(keywords), op, jobs, keywords["timeout"], _print_progress)
    print(json.dumps(asdict(support), indent=1) if as_json else "\n".join(format_support_table(support)))
    return 0
