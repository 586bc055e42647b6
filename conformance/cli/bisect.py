"""`conformance bisect`"""

from pathlib import Path
from typing import Any

import click

from conformance.cli.options import PATH, make_target_spec, runtime_options, start_workers


@click.command("bisect")
@click.argument("path", type=PATH)
@click.option("--good", required=True, metavar="VERSION", help="A version on which the case passes.")
@click.option("--bad", required=True, metavar="VERSION", help="A version on which it fails, older or newer.")
@click.option("--jsep", is_flag=True, help="Test each version's JSEP build, as ort-web-jsep does.")
@runtime_options
def command(path: Path, good: str, bad: str, jsep: bool, **keywords: Any) -> int:
    """Find the first onnxruntime-web or transformers.js version on which a case stops passing.

    PATH is a case file, such as a reproducer, or a directory of them. A VERSION is one of
    onnxruntime-web, or is written as for --target: transformers.js@3.8.1.
    """
    spec = make_target_spec({**keywords, "target": "ort-web-jsep" if jsep else "ort-web"})
    start_workers(spec.name)

    from conformance.commands.bisect import bisect_versions

    for line in bisect_versions(path, spec, good, bad, keywords["timeout"]):
        print(line, flush=True)
    return 0
