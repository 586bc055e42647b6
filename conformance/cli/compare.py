"""`conformance compare`"""

from pathlib import Path

import click

from conformance.cli.options import PATH


@click.command("compare")
@click.argument("old_path", type=PATH, metavar="OLD")
@click.argument("new_path", type=PATH, metavar="NEW")
@click.option(
    "--no-rerun", is_flag=True, help="Do not rerun OLD's reproducers; nothing is reported as fixed."
)
def command(old_path: Path, new_path: Path, no_rerun: bool) -> int:
    """List what is new, fixed and unchanged between two reports.

    OLD and NEW are report directories or report.json files. A new failure exits 1.
    """
    from conformance.commands.compare import compare_report_files

    return compare_report_files(old_path, new_path, rerun=not no_rerun)
