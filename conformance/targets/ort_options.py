"""The `--option` values of the ONNX Runtime targets."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from conformance.core.errors import UserError
from conformance.core.text import suggest_name
from conformance.targets.ort_common import OPTION_PREFIX

_BOOLEANS = {"true": "1", "false": "0"}
# The options that the tester applies to the session, with their values. The first value is the default.
_SESSION_OPTIONS = {
    "graphOptimizationLevel": ("all", "disabled", "basic", "extended", "layout"),
    "executionProvider": ("webgpu", "cpu"),
    "enableProfiling": ("0", "1"),
    "kvCacheLocation": ("cpu", "gpu-buffer"),
}


@dataclass(frozen=True)
class OrtOptions:
    provider_options: dict[str, str]
    optimization_level: str  # for a model that is loaded with `optimize`
    use_cpu: bool
    enable_profiling: bool
    keep_kv_cache_on_gpu: bool


def parse_options(options: Mapping[str, str]) -> OrtOptions:
    values = {name: _BOOLEANS.get(value, value) for name, value in options.items()}
    session = {name: values.pop(name, choices[0]) for name, choices in _SESSION_OPTIONS.items()}
    for name, value in session.items():
        if value not in _SESSION_OPTIONS[name]:
            raise UserError(
                f"--option {name} cannot be {value!r}; {suggest_name(value, _SESSION_OPTIONS[name])}"
            )
    if values.get("preferredLayout", "NHWC") not in ("NHWC", "NCHW"):
        raise UserError(
            f"--option preferredLayout cannot be {values['preferredLayout']!r}; choose from NHWC, NCHW"
        )
    if node_names := options.get("forceCpuNodeNames"):
        separator = "\n" if "\n" in node_names else ","
        values["forceCpuNodeNames"] = "\n".join(filter(None, node_names.split(separator)))
    return OrtOptions(
        values,
        session["graphOptimizationLevel"],
        session["executionProvider"] == "cpu",
        session["enableProfiling"] == "1",
        session["kvCacheLocation"] == "gpu-buffer",
    )


def read_provider_option_names(binary: Path) -> set[str]:
    """The provider ignores an unknown option. The keys that it reads are strings in its binary."""
    pattern = re.escape(OPTION_PREFIX.encode()) + rb"(\w+)"
    return {name.decode() for name in re.findall(pattern, binary.read_bytes())}


def check_option_names(options: OrtOptions, supported_names: Collection[str], target_name: str) -> None:
    for name in options.provider_options:
        if name not in supported_names:
            advice = suggest_name(name, sorted([*supported_names, *_SESSION_OPTIONS]))
            raise UserError(f"{target_name} has no option {name!r}; {advice}")
