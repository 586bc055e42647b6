"""The `script` and `issue` formats: selects the target, writes the script, and checks that it fails."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance.casefile.errors import ValidationError
from conformance.commands.case.check import print_diagnostic
from conformance.commands.case.export.execution import ScriptResult, ScriptStatus, run_script
from conformance.commands.case.export.issue import Failure, format_issue
from conformance.commands.case.export.script import Runtime, parse_version, render_script
from conformance.commands.case.reference_outputs import ReferenceWorker
from conformance.core.case import Case
from conformance.core.defaults import DEFAULT_TIMEOUT
from conformance.core.errors import UserError
from conformance.core.verdicts import DIVERGENCES
from conformance.execution.worker import Worker
from conformance.reports.bisections import load_bisection
from conformance.reports.reproducers import ReproducerHeader, parse_target_arguments
from conformance.targets import prepare_target
from conformance.targets.protocol import TargetSpec

_DEFAULT_TARGET = "ort-webgpu"
_NO_RUN_HINT = "--no-run exports it without running it"


@dataclass(frozen=True)
class BugReportSettings:
    """`target`, `shaders` and `options` override those of a reproducer's finding."""

    target: str | None = None
    shaders: Path | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    run: bool = True


def make_bug_report(
    case: Case,
    header: ReproducerHeader | None,
    name: str,
    settings: BugReportSettings,
    references: ReferenceWorker,
    is_issue: bool,
) -> dict[str, bytes]:
    """Returns file contents by name. Raises `ValidationError` if a failure that they claim does not repeat."""
    spec, is_finding_target = _select_target(header, settings)
    should_run = settings.run and (is_issue or is_finding_target) and spec.browser != "none"
    if is_issue and not (should_run or is_finding_target):
        raise ValidationError("without running the case, an issue needs a reproducer and its own target")
    if should_run or spec.name.startswith("transformers.js"):
        try:
            spec = prepare_target(spec)
        except UserError as error:
            raise ValidationError(f"{error}; {_NO_RUN_HINT}") from None
    runtime, reference = Runtime.from_spec(spec), references.compute_outputs(case)
    if is_finding_target and header and not runtime.version:
        runtime = replace(runtime, version=parse_version(Failure.from_header(header).version))
    failure = _observe_failure(case, spec, header) if is_issue and should_run else None
    if failure is not None:
        runtime = replace(runtime, version=parse_version(failure.version))
    rows = failure.rows if failure else header.rows if header else {}
    message = " ".join(rows.get("message", ()))
    script = render_script(replace(case, expected=reference.outputs), reference.tolerances, runtime, message)
    script_name = (
        f"case-{name}{runtime.suffix}"  # the prefix keeps it from shadowing a module that it imports
    )
    result = _check_script_fails(script, runtime, spec, header) if should_run else None
    if result is not None:
        print_diagnostic(case.origin, f"ran {script_name} on {spec.name}: {result.status.value}")
    elif is_finding_target:
        print_diagnostic(case.origin, f"note: {script_name} was not run")
    files = {script_name: script}
    if is_issue and (failure := failure or (Failure.from_header(header) if header else None)):
        bisection = load_bisection(case, spec.name)
        issue = format_issue(
            failure, runtime, script_name, script.decode(), result.output if result else None, bisection
        )
        files[f"issue-{name}.md"] = issue.encode()
    return files


def _select_target(header: ReproducerHeader | None, settings: BugReportSettings) -> tuple[TargetSpec, bool]:
    """Also returns whether it is the target on which the reproducer was found."""
    spec = parse_target_arguments(header.target_arguments) if header else TargetSpec(_DEFAULT_TARGET)
    is_same_target = settings.target in (None, spec.name)
    spec = spec if is_same_target else TargetSpec(settings.target or "")
    spec = replace(
        spec, shaders=settings.shaders or spec.shaders, options={**spec.options, **settings.options}
    )
    return spec, header is not None and is_same_target


def _observe_failure(case: Case, spec: TargetSpec, header: ReproducerHeader | None) -> Failure:
    with Worker(spec) as worker:
        info, outcome = worker.info, worker.evaluate(case)
    if outcome.verdict not in DIVERGENCES and not (header and outcome.verdict == header.fail_on):
        hint = f"; {_NO_RUN_HINT}" if header else ""
        raise ValidationError(
            f"its verdict on {info.name} {info.version} ({info.adapter}) is {outcome.verdict}{hint}"
        )
    return Failure.from_outcome(case, outcome, info, header)


def _check_script_fails(
    script: bytes, runtime: Runtime, spec: TargetSpec, header: ReproducerHeader | None
) -> ScriptResult:
    try:
        result = run_script(script, runtime, spec, DEFAULT_TIMEOUT)
    except UserError as error:
        raise ValidationError(f"{error}; {_NO_RUN_HINT}") from None
    if result.status != (
        ScriptStatus.FALLBACK if header and header.fail_on == "fallback" else ScriptStatus.FAIL
    ):
        raise ValidationError(
            f"the script prints {result.status.value} on {spec.name}, so it does not show the failure; {_NO_RUN_HINT}"
        )
    return result
