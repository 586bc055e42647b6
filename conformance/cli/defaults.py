"""Builds Click's `default_map` from `[tool.conformance]` in the nearest `pyproject.toml`.

A key is an option's name without the leading dashes. At the top level it applies to every command that has the
option; in a table named after a command, to that command only.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from conformance.core.errors import UserError
from conformance.core.text import suggest_name

type Table = dict[str, Any]


def load_default_map(root: click.Group, context: click.Context, command_name: str) -> Table:
    """Returns the validated defaults of one command, by parameter name."""
    candidates = (directory / "pyproject.toml" for directory in (Path.cwd(), *Path.cwd().parents))
    path = next(filter(os.path.isfile, candidates), None)
    table = _read_table(path) if path else {}
    if path is None or not table:
        return {}
    commands = {name: root.get_command(context, name) for name in root.list_commands(context)}
    command_tables = {key: table.pop(key) for key in commands if isinstance(table.get(key), dict)}
    option_keys = {key: None for each in commands.values() if each for key in _get_parameters(each)}
    command = commands[command_name]
    assert command is not None
    try:
        _check_keys(table, option_keys, commands, "no command has the option")
        return _build_defaults(command, table, command_tables.get(command_name, {}), path.parent)
    except UserError as error:
        raise UserError(f"{path}, [tool.conformance]: {error}") from None


def _read_table(path: Path) -> Table:
    import tomllib

    try:
        contents = path.read_bytes()
        # A syntax error in a file that does not configure this tool is ignored.
        tools = tomllib.loads(contents.decode("utf-8-sig")).get("tool") if b"conformance" in contents else {}
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    table = tools.get("conformance", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise UserError(f"{path}: tool.conformance must be a table, written [tool.conformance]")
    return table


def _get_parameters(command: click.Command) -> dict[str, click.Parameter]:
    """Returns long options, and optional variadic arguments such as `paths`, by configuration key."""
    return {
        name.removeprefix("--"): parameter
        for parameter in command.params
        for name in parameter.opts
        if name.startswith("--") or (parameter.nargs == -1 and not parameter.required)
    }


def _check_keys(table: Table, option_keys: Collection[str], commands: Collection[str], message: str) -> None:
    for key in table:
        if key not in option_keys:
            choices = [*option_keys, *(name for name in commands if name != key)]
            raise UserError(f"{message} {key!r}; {suggest_name(key, choices)}")


def _build_defaults(command: click.Command, shared: Table, table: Table, base_directory: Path) -> Table:
    """`table` overrides `shared`. Subcommands read their own tables only."""
    parameters = _get_parameters(command)
    subcommands = command.commands if isinstance(command, click.Group) else {}
    defaults = {
        name: _build_defaults(subcommand, {}, table.pop(name), base_directory)
        for name, subcommand in subcommands.items()
        if isinstance(table.get(name), dict)
    }
    _check_keys(table, parameters, subcommands, f"{command.name} has no option")
    for key, value in (shared | table).items():
        if key in parameters and value not in ([], {}):
            parameter = parameters[key]
            defaults[str(parameter.name)] = default = _convert_value(parameter, key, value, base_directory)
            try:
                parameter.type_cast_value(click.Context(command), default)
            except click.BadParameter as error:
                raise UserError(f"{key}: {error.message}") from None
    return defaults


def _convert_value(parameter: click.Parameter, key: str, value: Any, base_directory: Path) -> Any:
    """Converts a TOML value to its command-line text. Paths are relative to `base_directory`."""
    if isinstance(parameter, click.Option) and parameter.is_flag:
        if not isinstance(value, bool):
            raise UserError(f"{key} must be true or false, not {value!r}")
        return value
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    items = value if isinstance(value, list) else [value]
    for item in items:
        if type(item) not in (str, int, float):
            raise UserError(f"{key} must be a string, a number or an array of those, not {item!r}")
    texts = list(map(str, items))
    is_path = isinstance(parameter.type, click.Path)
    if is_path:
        texts = [_resolve_path(text, base_directory) for text in texts]
    if parameter.multiple or parameter.nargs == -1:
        return texts
    if is_path and len(texts) > 1:
        raise UserError(f"{key} takes one path, not an array")
    return ",".join(texts)


def _resolve_path(text: str, base_directory: Path) -> str:
    path = Path(text).expanduser()
    return str(path if path.is_absolute() else Path(os.path.relpath(base_directory), path))
