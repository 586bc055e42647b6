"""Loads the inputs that the user supplies, and validates them against the model's declarations."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from conformance.core.dtypes import Array, get_dtype_name, is_float
from conformance.core.errors import UserError
from conformance.core.text import suggest_name
from conformance.models.graph import Declaration, Model
from conformance.models.preprocessing import load_input_file, tokenize_text
from conformance.models.settings import ModelSettings

_TOKEN_INPUT_NAMES = ("input_ids", "decoder_input_ids", "tokens", "input")


@dataclass(frozen=True)
class UserInputs:
    arrays: dict[str, Array] = field(default_factory=dict)  # by input name
    sources: dict[str, str] = field(default_factory=dict)  # descriptions, by input name
    dims: dict[str, int] = field(default_factory=dict)


def load_user_inputs(settings: ModelSettings, models: Sequence[Model]) -> list[UserInputs]:
    """For each model, the inputs and dimensions that it declares. Each must be declared by at least one."""
    arrays = (
        _load_archive(settings.inputs) if isinstance(settings.inputs, Path) else dict(settings.inputs or {})
    )
    declarations = [declaration for model in models for declaration in model.inputs.values()]
    names = list(dict.fromkeys(declaration.name for declaration in declarations))
    for name in (*arrays, *settings.input_files):
        if name not in names:
            advice = suggest_name(name, names[:50]) if names else "it has none"
            raise UserError(f"the model has no input {name!r}; {advice}")
    for name in arrays.keys() & settings.input_files.keys():
        raise UserError(f"the input {name!r} is in both --inputs and --input; remove one")
    if settings.text is not None and not set(names).intersection(_TOKEN_INPUT_NAMES):
        raise UserError(f"--text needs an input named input_ids, but the model has {', '.join(names[:50])}")
    _validate_dims(settings.dims, declarations)
    return [_select_inputs(settings, arrays, model) for model in models]


def _select_inputs(settings: ModelSettings, arrays: Mapping[str, Any], model: Model) -> UserInputs:
    declarations = {declaration.name: declaration for declaration in model.inputs.values()}
    values: dict[str, tuple[Any, str]] = {}
    token_input = next((name for name in _TOKEN_INPUT_NAMES if name in declarations), None)
    if settings.text is not None and token_input is not None:
        tokens = tokenize_text(settings.text, model.path)
        tokens[token_input] = tokens.pop("input_ids")
        # The synthetic mask of a single text is all ones too, and it also spans a KV cache.
        values |= {name: (x, "--text") for name, x in tokens.items() if name != "attention_mask"}
    values |= {name: (array, "--inputs") for name, array in arrays.items()}
    for name in declarations.keys() & settings.input_files.keys():
        values[name] = load_input_file(settings.input_files[name], declarations[name], model.path)
    inputs = UserInputs()
    for name in filter(values.__contains__, declarations):
        inputs.arrays[name] = _convert_input(values[name][0], declarations[name])
        inputs.sources[name] = values[name][1]
    return replace(inputs, dims=dict(settings.dims))


def _load_archive(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        advice = "write it with numpy.savez(FILE, NAME=ARRAY, ...)"
        raise UserError(f"{path} is not an .npz file of plain arrays ({error}); {advice}") from None


def _validate_dims(dims: Mapping[str, int], declarations: Sequence[Declaration]) -> None:
    dimensions = (each for declaration in declarations for each in declaration.dimensions or ())
    symbols = sorted({each for each in dimensions if each and isinstance(each, str)})
    for name, size in dims.items():
        if name not in symbols:
            advice = suggest_name(name, symbols) if symbols else "none of their dimensions has a name"
            raise UserError(f"the model's inputs have no dimension {name!r}; {advice}")
        if size < 0:
            raise UserError(f"the dimension {name!r} cannot be {size}")


def _convert_input(value: Any, declaration: Declaration) -> Array:
    """Casts `value` to the declared type, if that loses only precision."""
    array, name, dtype, dimensions = (
        np.asarray(value),
        declaration.name,
        declaration.dtype,
        declaration.dimensions,
    )
    if dtype is None:
        raise UserError(f"the input {name!r} is not a tensor; such models cannot be checked")
    with np.errstate(all="ignore"):
        is_numeric = array.dtype.kind in "biuf"
        converted = array.astype(dtype) if is_numeric or dtype.kind == "O" else array
        is_rounded = (
            is_numeric and is_float(dtype) and np.array_equal(np.isfinite(converted), np.isfinite(array))
        )
        if converted.dtype != dtype or not (is_rounded or np.array_equal(converted, array)):
            raise UserError(
                f"the input {name!r} must be {get_dtype_name(dtype)}, which cannot hold these {array.dtype} values"
            )
    if dimensions is not None and (
        len(dimensions) != array.ndim
        or any(
            declared != size for declared, size in zip(dimensions, array.shape) if isinstance(declared, int)
        )
    ):
        raise UserError(f"the input {name!r} has the shape {list(array.shape)}; the model takes {dimensions}")
    return converted
