"""Resolves a `--target` name to its module.

A target module has `open_target(spec) -> Target`, which runs in each worker. It may also have
`prepare(spec) -> TargetSpec`, which runs once beforehand, and `MOST_EXAMPLES`, if its cases are slow.
"""

import importlib
import os
import re
from types import ModuleType

from conformance.core.errors import UserError
from conformance.targets.protocol import Target, TargetSpec

ENTRY_POINT_GROUP = "conformance.targets"

# The module of each built-in target, by the usage that error messages show.
_BUILT_IN_MODULES = {
    "wgsl": "wgsl",
    "ort-webgpu": "ort_webgpu",
    "ort-web@VERSION": "web",
    "ort-web-jsep@VERSION": "web",
    "ort-web-jspi@VERSION": "web",
    "transformers.js@VERSION": "web",
    "backend:MODULE": "backend",
}


def split_name(name: str) -> tuple[str, str]:
    """("ort-web", "1.17.1") for "ort-web@1.17.1"; ("backend", "a.b") for "backend:a.b"."""
    family, *argument = re.split("[@:]", name, maxsplit=1)
    return family, "".join(argument)


def list_third_party_targets() -> list[str]:
    from importlib.metadata import entry_points  # slow to import and to search

    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def import_target_module(spec: TargetSpec) -> ModuleType:
    family, argument = split_name(spec.name)
    for usage, module in _BUILT_IN_MODULES.items():
        if split_name(usage)[0] == family:
            if argument and family == "wgsl":
                raise UserError("the wgsl target takes no version; write --target wgsl")
            return importlib.import_module(f"{__name__}.{module}")
    return _import_third_party_module(family)


def _import_third_party_module(family: str) -> ModuleType:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=family):
        try:
            module = entry.load()
        except Exception as error:
            raise UserError(f"target {family!r} failed to load from {entry.value}: {error}") from error
        if not hasattr(module, "open_target"):
            raise UserError(f"target {family!r}: {entry.value} needs a function open_target(spec)")
        return module
    choices = ", ".join([*_BUILT_IN_MODULES, *list_third_party_targets()])
    raise UserError(f"unknown target {family!r}; choose from {choices}")


def prepare_target(spec: TargetSpec) -> TargetSpec:
    """Checks prerequisites and fetches builds, once for all workers."""
    module = import_target_module(spec)
    if spec.shaders is not None and spec.name != "wgsl":
        raise UserError(f"--shaders replaces shaders of the wgsl target only, not of {spec.name!r}")
    if spec.browser and module.__name__ != f"{__name__}.web":
        raise UserError(
            f"--browser applies to the ort-web and transformers.js targets only, not to {spec.name!r}"
        )
    if spec.port is not None and spec.browser != "none":
        raise UserError("--port applies to --browser none only")
    return module.prepare(spec) if hasattr(module, "prepare") else spec


def open_target(spec: TargetSpec) -> Target:
    os.environ.update(spec.environment)
    return import_target_module(spec).open_target(spec)
