"""`conformance doctor`: tries each adapter and target, each in its own process."""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

from conformance import targets
from conformance.core.errors import UserError
from conformance.core.text import escape_line
from conformance.targets import drivers
from conformance.targets.environment import require_extra
from conformance.targets.probe import call_in_subprocess
from conformance.targets.protocol import TargetInfo, TargetSpec

_ADAPTER_TYPE_LABELS = {"DiscreteGPU": "discrete GPU", "IntegratedGPU": "integrated GPU", "CPU": "software"}


class CheckResult(NamedTuple):
    subject: str
    is_usable: bool
    detail: str  # the version and adapter, or the fix


def diagnose_targets(selected: TargetSpec) -> tuple[list[str], bool]:
    """Returns the lines to print, and whether the `selected` target works."""
    names = ("wgsl", "ort-webgpu", *targets.list_third_party_targets())
    checks = {selected.name: partial(_check_target, selected)}
    checks |= {name: partial(_check_target, TargetSpec(name)) for name in names if name != selected.name}
    checks["ort-web, ort-web-jsep"] = partial(call_in_subprocess, _check_browser, "chromium")
    checks["--browser firefox"] = partial(call_in_subprocess, _check_browser, "firefox")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        adapters = pool.submit(drivers.list_adapters, drivers.list_installed_drivers())
        # This thread takes the selected target, so that Ctrl-C ends the wait of `--browser none`.
        subjects, functions = list(checks), list(checks.values())
        other_results = pool.map(_run_check, subjects[1:], functions[1:])
        results = [_run_check(subjects[0], functions[0]), *other_results]
    width = max(map(len, subjects))
    lines = ["Adapters", *_format_adapters(adapters.result()), "", "Targets"]
    lines += [
        f"  {subject:{width}}  {'works' if is_usable else 'FAILS'}  {detail}"
        for subject, is_usable, detail in results
    ]
    return [escape_line(line, None) for line in lines], results[0].is_usable


def _format_adapters(adapters: list[drivers.Adapter]) -> Iterator[str]:
    if not adapters:
        yield f"  none: {drivers.INSTALL_DRIVER_ADVICE}"
    for adapter in adapters:
        label = _ADAPTER_TYPE_LABELS.get(adapter.adapter_type, "unknown type")
        yield f"  {adapter.name}: {label}, {'with' if adapter.has_float16 else 'without'} float16"
        if adapter.driver:
            yield f"    VK_ICD_FILENAMES={adapter.driver}"


def _run_check(subject: str, check: Callable[[], str]) -> CheckResult:
    try:
        return CheckResult(subject, True, check())
    except UserError as error:
        return CheckResult(subject, False, " ".join(str(error).split()))


def _check_target(spec: TargetSpec) -> str:
    if spec.browser == "none":  # its URL must be printed by this process
        spec = targets.prepare_target(spec)
    return call_in_subprocess(_run_canary, spec)


def _run_canary(spec: TargetSpec) -> str:
    from conformance.targets.ort_common import CANARY, is_canary_correct

    with closing(targets.open_target(spec if spec.prepared else targets.prepare_target(spec))) as target:
        session = target.load(CANARY.serialized, optimize=False)
        if session.cpu_nodes or not is_canary_correct(session):
            raise UserError(f"it does not compute a Neg on {target.info.adapter}; try another --adapter")
        return _format_target_info(target.info)


def _format_target_info(info: TargetInfo) -> str:
    float16_note = f", {'with' if 'shader-f16' in info.features else 'without'} float16" * bool(info.features)
    return (
        f"{info.version} on {info.adapter}{f' in {info.browser}' * bool(info.browser)}{float16_note}".strip()
    )


def _check_browser(browser: str) -> str:
    """Loads no build, so that it downloads nothing."""
    require_extra("web", "playwright", "websockets")
    from conformance.targets.web import builds, npm
    from conformance.targets.web.browser import prepare_browser
    from conformance.targets.web.frame import Frame

    prepared, cached_versions = prepare_browser(browser, None), builds.list_cached_versions()
    if not (shutil.which("npm") or cached_versions):
        raise UserError(npm.INSTALL_ADVICE)
    with closing(Frame(TargetSpec(prepared=prepared), None)) as frame:
        notes = [_format_target_info(TargetInfo("", prepared["executable"], frame.adapter, frame.features))]
    if browser == "chromium":
        notes.append(f"cached: {', '.join(cached_versions) or 'no version yet'}")
    return "; ".join(notes if shutil.which("npm") else [*notes, npm.INSTALL_ADVICE])
