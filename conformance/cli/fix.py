"""`conformance fix`"""

from pathlib import Path
from typing import Any

import click

from conformance.cli.model import model_options
from conformance.cli.options import PATH, start_workers


@click.command("fix")
@click.argument("model", type=PATH, metavar="MODEL|DIRECTORY|HUB_ID")
@model_options
def command(model: Path, **keywords: Any) -> int:
    """Find workarounds with which a failing model passes on the target.

    The exit code is 0 if the model needs no workaround or has a verified one, 1 if it has none, and 2 if it could
    not be checked. The model file is never changed.
    """
    start_workers(keywords["target"])

    from conformance.api import fix_model
    from conformance.reports.status import exit_code
    from conformance.reports.terminal import print_report

    report = fix_model(model, progress=True, **keywords)
    print_report(report, keywords["out"])
    return exit_code(report)
