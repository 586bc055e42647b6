"""`conformance doctor`"""

from typing import Any

import click

from conformance.cli.options import make_target_spec, target_options


@click.command("doctor")
@target_options
def command(**keywords: Any) -> int:
    """List the adapters and targets that work here, and how to fix the rest.

    The exit code is 0 if the target that --target names works, and 2 if not.
    """
    from conformance.commands.doctor import diagnose_targets

    lines, is_target_usable = diagnose_targets(make_target_spec(keywords))
    print("\n".join(lines))
    return 0 if is_target_usable else 2
