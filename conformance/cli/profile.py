"""`conformance profile`"""

from pathlib import Path
from typing import Any

import click

from conformance.cli.model import input_options
from conformance.cli.options import PATH, out_option, start_workers, target_options


@click.command("profile")
@click.argument("models", nargs=-1, required=True, type=PATH, metavar="MODEL...")
@input_options
@out_option
@target_options
def command(models: tuple[Path, ...], **keywords: Any) -> int:
    """Time models on the target and on the CPU, and show where the time goes.

    Each MODEL is an ONNX file, a directory of variants or a Hugging Face model id.
    """
    start_workers(keywords["target"])

    from conformance.api import profile_models
    from conformance.reports.status import exit_code
    from conformance.reports.terminal import print_report

    report = profile_models(*models, progress=True, **keywords)
    print_report(report, keywords["out"])
    return exit_code(report)
