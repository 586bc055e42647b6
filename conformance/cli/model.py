"""`conformance model`"""

from pathlib import Path
from typing import Any

import click

from conformance.cli.options import (
    PATH,
    combine_options,
    gate_options,
    make_jobs_option,
    make_mapping_option,
    out_option,
    parse_assignment,
    parse_names,
    start_workers,
    target_options,
)


def _parse_dimensions(text: str) -> list[tuple[str, int]]:
    pairs = list(map(parse_assignment, parse_names(text)))
    for name, size in pairs:
        if not size.strip().isdecimal():
            raise click.BadParameter(f"the size of {name!r} must be a non-negative integer, not {size!r}")
    return [(name.strip(), int(size)) for name, size in pairs]


# Shared by the commands that run a model.
input_options = combine_options(
    click.option(
        "--inputs", type=PATH, metavar="FILE.npz", help="Arrays by input name; others are synthetic."
    ),
    make_mapping_option(
        "--input", "input_files", metavar="NAME=FILE", help="One input from an .npy, image or WAV file."
    ),
    click.option("--text", metavar="TEXT", help="Text for the model's tokenizer."),
    click.option(
        "--dim",
        "dims",
        type=_parse_dimensions,
        multiple=True,
        callback=lambda _context, _option, groups: dict(pair for pairs in groups for pair in pairs),
        metavar="NAME=N",
        help="The size of a named dimension in synthetic inputs.",
    ),
    click.option("--seed", default=0, metavar="S", help="The seed of synthetic inputs (default: 0)."),
)
model_options = combine_options(
    input_options,
    click.option(
        "--keep-real-data",
        is_flag=True,
        help="Write a reproducer even if it must hold the model's weights or inputs.",
    ),
    make_jobs_option("one for each core but one, up to 4"),
    gate_options,
    out_option,
    target_options,
)


@click.command("model")
@click.argument("model", type=PATH, metavar="MODEL|DIRECTORY|HUB_ID")
@model_options
def command(model: Path, **keywords: Any) -> int:
    """Check a model's outputs against the CPU, and find what makes them wrong."""
    start_workers(keywords["target"])

    from conformance.api import check_model
    from conformance.reports.status import exit_code
    from conformance.reports.terminal import print_report

    report = check_model(model, progress=True, **keywords)
    print_report(report, keywords["out"])
    return exit_code(report)
