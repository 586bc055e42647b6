"""JavaScript and Python that apply a workaround. Names and paths appear only in JSON string literals."""

import json
from pathlib import PurePosixPath

from conformance.reports.fix_results import Workaround
from conformance.targets.protocol import TargetInfo

_OPTIMIZATION_LEVELS = {
    "disabled": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}
_TESTER_OPTIONS = ("graphOptimizationLevel", "executionProvider", "enableProfiling", "kvCacheLocation")


def _get_provider_options(workaround: Workaround) -> dict[str, str]:
    options = {name: value for name, value in workaround.options.items() if name not in _TESTER_OPTIONS}
    if "\n" not in (names := options.get("forceCpuNodeNames", "\n")):
        options["forceCpuNodeNames"] = names.replace(",", "\n")
    return options


def format_javascript(workaround: Workaround, target: TargetInfo, model_path: str) -> list[str]:
    family, _, version = (workaround.target or "").partition("@")
    entry_point = {"ort-web-jsep": "all", "ort-web-jspi": "jspi"}.get(family or target.name, "webgpu")
    provider: dict[str, object] = {"name": "webgpu"}
    session: dict[str, object] = {"executionProviders": [provider]}
    for name, value in _get_provider_options(workaround).items():
        if name == "forceCpuNodeNames":
            provider[name] = value.split("\n")
        elif name == "preferredLayout":
            provider[name] = value
        else:
            session.setdefault("extra", {})[f"ep.webgpuexecutionprovider.{name}"] = value  # type: ignore[index]
    if level := workaround.options.get("graphOptimizationLevel"):
        session["graphOptimizationLevel"] = level
    if workaround.external_data:
        directory = PurePosixPath(model_path).parent
        session["externalData"] = [{"path": x, "data": str(directory / x)} for x in workaround.external_data]
    comment = f" // npm install onnxruntime-web@{version}" if version and family.startswith("ort-web") else ""
    return [
        f'import * as ort from "onnxruntime-web/{entry_point}";{comment}',
        f"const options = {json.dumps(session)};",
        f"const session = await ort.InferenceSession.create({json.dumps(model_path)}, options);",
    ]


def format_python(workaround: Workaround, model_path: str) -> list[str]:
    level = _OPTIMIZATION_LEVELS.get(workaround.options.get("graphOptimizationLevel", ""))
    provider_options = json.dumps(_get_provider_options(workaround), ensure_ascii=False)
    return [
        "import onnxruntime as ort, onnxruntime_ep_webgpu as ep",
        'ort.register_execution_provider_library("webgpu", ep.get_library_path())',
        "devices = [each for each in ort.get_ep_devices() if each.ep_name == ep.get_ep_name()]",
        "options = ort.SessionOptions()",
        f"options.add_provider_for_devices(devices[:1], {provider_options})",
        *([f"options.graph_optimization_level = ort.GraphOptimizationLevel.{level}"] if level else []),
        f"session = ort.InferenceSession({json.dumps(model_path, ensure_ascii=False)}, options)",
    ]
