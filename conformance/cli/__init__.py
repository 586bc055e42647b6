"""The command line. Each name in `COMMAND_NAMES` is a module here whose `command` returns the exit code.

A command's module imports heavy libraries inside its callback, so that `--help` does not load them.
"""

import importlib
import io
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import click

from conformance.cli.defaults import load_default_map
from conformance.cli.process import install_interrupt_handler, suppress_broken_pipe
from conformance.core.errors import UserError
from conformance.core.text import escape_line

COMMAND_NAMES = (
    "run",
    "model",
    "fix",
    "profile",
    "bisect",
    "case",
    "accept",
    "merge",
    "compare",
    "ops",
    "doctor",
)
HELP_OPTIONS = ("-h", "--help")
EXIT_INTERRUPTED = 130


class LazyGroup(click.Group):
    """Imports a command's module on first use, and reads its defaults from pyproject.toml."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_NAMES:
            return None
        command = importlib.import_module(f"{__name__}.{cmd_name}").command
        command.short_help = command.help.splitlines()[0]  # Click's default truncates it
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if name is not None and set(HELP_OPTIONS).isdisjoint(arguments):
            ctx.default_map = {name: load_default_map(self, ctx, name)}
        return name, command, arguments


ROOT_GROUP = LazyGroup(
    "conformance",
    help="Finds ONNX kernels that are right on the CPU and wrong on WebGPU.",
    context_settings={"help_option_names": HELP_OPTIONS, "max_content_width": 120},
)


def parse_options(command_name: str, arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the keywords that the command would receive, with the defaults of pyproject.toml."""
    parent = click.Context(ROOT_GROUP)
    try:
        _, command, remaining = ROOT_GROUP.resolve_command(parent, [command_name, *arguments])
        assert command is not None
        return command.make_context(command_name, remaining, parent).params
    except click.UsageError as error:
        raise UserError(error.format_message()) from None


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return escape_line(f"{error.filename}: {error.strerror}")
    return str(error)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Redirected output defaults to a legacy code page on Windows, and no code page has every character.
            encoding = "utf-8" if sys.platform == "win32" else None
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    install_interrupt_handler()
    with suppress_broken_pipe():
        try:
            # Not `Group.main`, which exits 1 (a divergence) on Ctrl-C and reports EOFError as Ctrl-C.
            with ROOT_GROUP.make_context("conformance", list(sys.argv[1:] if argv is None else argv)) as ctx:
                return int(ROOT_GROUP.invoke(ctx))
        except click.exceptions.Exit as request:
            return request.exit_code
        except click.ClickException as error:
            error.show()
            return 2
        except (UserError, OSError) as error:  # an I/O error is not a divergence, so it must not exit 1
            print(f"conformance: {_format_error(error)}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return EXIT_INTERRUPTED
        except Exception:  # Python's own exit code would be 1, which means a divergence
            traceback.print_exc()
            return 2
