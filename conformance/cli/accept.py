"""`conformance accept`"""

from pathlib import Path

import click

from conformance.cli.options import PATH, out_option


def _parse_reason(text: str) -> str:
    if not text.strip():
        raise click.BadParameter("must not be empty")
    return text


@click.command("accept")
@click.argument("report_path", required=False, type=PATH, metavar="[REPORT]")
@click.option(
    "--known",
    type=PATH,
    default="known-failures.toml",
    metavar="FILE",
    help="The file to write or extend (default: known-failures.toml).",
)
@click.option("--reason", type=_parse_reason, metavar="TEXT", help="Why the new entries are accepted.")
@out_option
def command(report_path: Path | None, known: Path, reason: str | None, out: Path) -> int:
    """Write a run's failures to a known-failure file.

    REPORT is a report directory or its report.json (default: --out).
    """
    from conformance.commands.accept import accept_report

    return accept_report(report_path or out, known, reason)
