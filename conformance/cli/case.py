"""`conformance case`: commands for the authors of case files."""

from pathlib import Path
from typing import Any

import click

from conformance.cli.options import PATH, Choice, make_mapping_option

_paths_argument = click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")


@click.group("case")
def command() -> None:
    """Write, record, check and export case files."""


# The option is --output because `out` in pyproject.toml is the report directory.
@command.command("new")
@click.argument("operator", metavar="OP")
@click.option(
    "-o", "--output", type=PATH, metavar="FILE", help="A new file, or - to print (default: op.jsonc)."
)
@click.option("--opset", type=int, metavar="N", help="The version of the operator's domain.")
@click.option("--type", "element_type", metavar="TYPE", help="The element type, such as float16.")
def create_case(operator: str, output: Path | None, opset: int | None, element_type: str | None) -> int:
    """Write a commented, valid case for an operator.

    OP is an operator, such as Conv or com.microsoft.Attention.
    """
    from conformance.commands.case import new

    return new.create_case(operator, output, opset=opset, element_type=element_type)


@command.command("record")
@_paths_argument
@click.option("--overwrite", is_flag=True, help="Also replace existing expected outputs.")
def record_cases(paths: tuple[Path, ...], overwrite: bool) -> int:
    """Fill in missing outputs from the references."""
    from conformance.commands.case.record import record_outputs

    return record_outputs(list(paths), overwrite=overwrite)


@command.command("check")
@_paths_argument
def check_cases(paths: tuple[Path, ...]) -> int:
    """Report every validation error with its line; needs no GPU."""
    from conformance.commands.case.check import check_case_files

    return check_case_files(list(paths))


@command.command("export")
@_paths_argument
@click.option(
    "--format",
    "export_format",
    type=Choice(["ort", "onnx", "script", "issue"]),
    default="ort",
    help="Strict ONNX Runtime JSONC (default), ONNX test-data directories, standalone scripts, or GitHub issues.",
)
@click.option("-o", "--output", type=PATH, default="export", metavar="DIR", help="Default: export.")
@click.option("--case", "name_filter", default="", help="Only the cases whose name contains TEXT.")
@click.option(
    "--target", metavar="T", help="A script's runtime (default: the finding's, or else ort-webgpu)."
)
@click.option("--shaders", type=PATH, metavar="DIR", help="Shaders for a script on the wgsl target.")
@make_mapping_option("--option", "options", help="A provider option for a script.")
@click.option("--no-run", is_flag=True, help="Do not check that a reproducer's script fails.")
@click.option("--keep-real-data", is_flag=True, help="Export cases that hold a model's weights or inputs.")
@click.option("--overwrite", is_flag=True, help="Replace existing files.")
def export_cases(
    paths: tuple[Path, ...],
    export_format: str,
    output: Path,
    name_filter: str,
    overwrite: bool,
    keep_real_data: bool,
    no_run: bool,
    **target_options: Any,
) -> int:
    """Write cases in a format that does not need this tool."""
    from conformance.commands.case.export.bug_report import BugReportSettings
    from conformance.commands.case.export.command import Exporter

    bug_report = BugReportSettings(**target_options, run=not no_run)
    return Exporter(export_format, output, bug_report, name_filter, overwrite, keep_real_data).export_files(
        paths
    )


@command.command("schema")
def print_schema() -> int:
    """Print the JSON Schema of case files, for editors."""
    from conformance.casefile.json_schema import format_json_schema

    print(format_json_schema(), end="")
    return 0
