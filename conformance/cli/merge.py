"""`conformance merge`"""

from pathlib import Path

import click

from conformance.cli.options import PATH, out_option


@click.command("merge")
@click.argument("shard_paths", nargs=-1, required=True, type=PATH, metavar="DIR...")
@out_option
def command(shard_paths: tuple[Path, ...], out: Path) -> int:
    """Merge the reports of a sharded run.

    Each DIR is the report directory of one shard.
    """
    from conformance.commands.merge import merge_shard_directories

    return merge_shard_directories(shard_paths, out)
