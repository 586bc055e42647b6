"""The commands as functions, for Python programs. Each keyword is the command's option of that name."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack

from conformance.commands.run import run_sweep
from conformance.core.defaults import DEFAULT_OUTPUT_DIRECTORY, DEFAULT_TIMEOUT
from conformance.core.errors import UserError
from conformance.core.text import suggest_name
from conformance.core.verdicts import Verdict
from conformance.models.settings import ModelSettings
from conformance.reports.model import Report
from conformance.reports.terminal import Progress
from conformance.sweeps.settings import RunSettings, Source
from conformance.targets.protocol import TargetSpec

type AnyPath = str | os.PathLike[str]


class PipelineOptions(TypedDict, total=False):
    """The keywords that every function here takes. `_make_pipeline_settings` has their defaults."""

    target: str
    adapter: str | None
    shaders: AnyPath | None
    options: Mapping[str, str] | None
    browser: str | None
    port: int | None
    seed: int
    jobs: int | None
    timeout: float
    known: AnyPath | None
    fail_on: str | Iterable[str]
    out: AnyPath


class ModelOptions(PipelineOptions, total=False):
    """The keywords of `check_model`."""

    inputs: AnyPath | Mapping[str, Any] | None
    input_files: Mapping[str, AnyPath] | None
    text: str | None
    dims: Mapping[str, int] | None
    keep_real_data: bool


def run(
    *paths: AnyPath,
    source: Source | None = None,
    op: str | Iterable[str] = (),
    type: str | Iterable[str] = (),
    opset: int | str | Iterable[int | str] = (),
    examples: int | None = None,
    time: float | None = None,
    shard: tuple[int, int] | None = None,
    shrink: bool = True,
    progress: bool = False,
    **pipeline_options: Unpack[PipelineOptions],
) -> Report:
    """Runs case files and generated cases, and writes the report.

    Raises `UserError` if the run cannot start. After Ctrl-C it returns a report whose `complete` is false.
    """
    _check_positive(examples=examples, time=time)
    if source not in (None, "cases", "generated"):
        raise UserError(f"source must be 'cases' or 'generated', not {source!r}")
    if shard is not None and not 1 <= shard[0] <= shard[1]:
        raise UserError(f"shard I of N needs I from 1 to N, not {shard[0]} of {shard[1]}")
    settings = RunSettings(
        paths=list(map(Path, paths)),
        source=source,
        operators=_split_names(op),
        element_types=_split_names(type),
        opsets=_parse_opsets(opset),
        examples=examples,
        seconds=time,
        shard=shard,
        shrink=shrink,
        **_make_pipeline_settings(**pipeline_options),
    )
    return run_sweep(settings, Progress() if progress else None)


def check_model(model: AnyPath, *, progress: bool = False, **options: Unpack[ModelOptions]) -> Report:
    """Checks an ONNX file, or each one in a directory or Hugging Face repository, and writes the report.

    `inputs` is an .npz file, or arrays by name. `input_files` holds the files of `--input` by name.

    Errors and Ctrl-C are as for `run`.
    """
    from conformance.commands import model as command

    return command.check_model(_make_model_settings(model, **options), Progress() if progress else None)


def fix_model(model: AnyPath, *, progress: bool = False, **options: Unpack[ModelOptions]) -> Report:
    """Checks a model as `check_model` does, then searches for workarounds. `Report.workarounds` has those verified."""
    from conformance.commands import fix as command

    return command.fix_model(_make_model_settings(model, **options), Progress() if progress else None)


def profile_models(*models: AnyPath, progress: bool = False, **options: Unpack[ModelOptions]) -> Report:
    """Times each model on the target and on the CPU. `Report.profiles` has the results."""
    from conformance.commands import profile as command

    if not models:
        raise UserError("profile_models needs at least one model")
    settings = _make_model_settings(models[0], **options)
    return command.profile_models(list(map(Path, models)), settings, Progress() if progress else None)


def _make_model_settings(
    model: AnyPath,
    inputs: AnyPath | Mapping[str, Any] | None = None,
    input_files: Mapping[str, AnyPath] | None = None,
    text: str | None = None,
    dims: Mapping[str, int] | None = None,
    keep_real_data: bool = False,
    **pipeline_options: Unpack[PipelineOptions],
) -> ModelSettings:
    return ModelSettings(
        path=Path(model),
        inputs=inputs if inputs is None or isinstance(inputs, Mapping) else Path(inputs),
        input_files={name: Path(path) for name, path in (input_files or {}).items()},
        text=text,
        dims=dims or {},
        keep_real_data=keep_real_data,
        **_make_pipeline_settings(**pipeline_options),
    )


def _make_pipeline_settings(
    *,
    target: str = "wgsl",
    adapter: str | None = None,
    browser: str | None = None,
    port: int | None = None,
    shaders: AnyPath | None = None,
    options: Mapping[str, str] | None = None,
    seed: int = 0,
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    known: AnyPath | None = None,
    fail_on: str | Iterable[str] = (),
    out: AnyPath = DEFAULT_OUTPUT_DIRECTORY,
) -> dict[str, Any]:
    """Validates the options, and returns them as fields of `PipelineSettings`."""
    _check_positive(jobs=jobs, timeout=timeout)
    return {
        "target": TargetSpec(
            target,
            adapter,
            None if shaders is None else Path(shaders),
            dict(options or {}),
            browser=browser,
            port=port,
        ),
        "seed": seed,
        "jobs": jobs,
        "timeout": timeout,
        "known": None if known is None else Path(known),
        "fail_on": list(map(parse_failing_verdict, _split_names(fail_on))),
        "out": Path(out),
    }


def _check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise UserError(f"{name} must be above 0, not {value}")


def _parse_opsets(opsets: int | str | Iterable[int | str]) -> list[int]:
    texts = _split_names(str(opsets) if isinstance(opsets, int | str) else map(str, opsets))
    if invalid := [text for text in texts if not text.isdecimal()]:
        raise UserError(f"--opset takes version numbers, such as 17, not {invalid[0]!r}")
    return list(map(int, texts))


def _split_names(names: str | Iterable[str]) -> list[str]:
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]


def parse_failing_verdict(name: str) -> Verdict:
    choices = [str(verdict) for verdict in Verdict if verdict != Verdict.PASS]
    if name not in choices:
        raise UserError(f"{name!r} is not a verdict to fail on; {suggest_name(name, choices)}")
    return Verdict(name)
