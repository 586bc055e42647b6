"""A standalone program for a bug report. It depends only on the runtime under test."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import onnx
import onnxruntime
from markupsafe import Markup

from conformance.casefile.errors import ValidationError, format_unknown_name
from conformance.casefile.layout import format_json
from conformance.casefile.tensors import has_unusual_nan, to_json_values
from conformance.core.case import Case
from conformance.core.dtypes import EMULATED_FLOATS, INT4, UINT4, Array, get_dtype_name
from conformance.core.errors import UserError
from conformance.core.text import escape_line
from conformance.targets import split_name
from conformance.targets.ort_common import OPTION_PREFIX
from conformance.targets.ort_options import parse_options
from conformance.targets.protocol import TargetSpec

_PACKAGES = {
    "ort-webgpu": "onnxruntime-ep-webgpu",
    "ort-web": "onnxruntime-web",
    "ort-web-jsep": "onnxruntime-web",
    "ort-web-jspi": "onnxruntime-web",
    "wgsl": "onnx-webgpu-conformance",
    "backend": "onnx.backend",
}
_BUNDLES = {
    "ort-web": "ort.webgpu.min.js",
    "ort-web-jsep": "ort.all.min.js",
    "ort-web-jspi": "ort.jspi.min.js",
}
_UNBOUND_DTYPES = (INT4, UINT4, *EMULATED_FLOATS)  # runtimes have no common binding for them
_MAX_LISTED_ELEMENTS = 1024
_BASE64_LINE_LENGTH = 96


def parse_version(text: str) -> str:
    """Returns `text` if it is a published version, and "" for a path or a local build."""
    return text if re.fullmatch(r"\w[\w.-]*", text, re.ASCII) else ""


@dataclass(frozen=True)
class Runtime:
    family: str
    version: str  # "" for a local build, or for the installed one
    options: Mapping[str, str]  # of the provider, or of a backend's `prepare`
    optimization_level: str = "all"
    module: str = ""  # of a backend
    bundle: str = ""
    adapter: str | None = None  # a part of its name
    shaders: Mapping[str, list[str]] = field(default_factory=dict)  # the lines of each overriding file

    @classmethod
    def from_spec(cls, spec: TargetSpec) -> "Runtime":
        family, argument = split_name(spec.name)
        if family not in _PACKAGES:
            raise UserError(format_unknown_name("target for a script", family, _PACKAGES))
        if family == "backend":
            return cls(family, "", spec.options, module=argument)
        if family == "wgsl":
            paths = sorted(spec.shaders.rglob("*.wgsl")) if spec.shaders else []
            shaders = {path.name: path.read_text(encoding="utf-8-sig").splitlines() for path in paths}
            return cls(family, "", {}, adapter=spec.adapter, shaders=shaders)
        options = parse_options(spec.options)
        bundle = _BUNDLES.get(family, "")
        if bundle and spec.prepared:
            from conformance.targets.web.builds import find_build

            bundle = find_build(spec.name).bundle.name
        index = spec.prepared.get("adapter_index", "0")
        provider_options = ({} if index == "0" else {"adapterIndex": index}) | options.provider_options
        return cls(
            family, parse_version(argument), provider_options, options.optimization_level, bundle=bundle
        )

    @property
    def is_web(self) -> bool:
        return self.family in _BUNDLES

    @property
    def suffix(self) -> str:
        return ".html" if self.is_web else ".py"

    @property
    def package(self) -> str:
        return self.module or _PACKAGES[self.family]

    @property
    def install_command(self) -> str:
        if self.is_web:
            return f"npm install --prefix . {self.package}@{self.version}".removesuffix("@")
        if self.family == "ort-webgpu":
            return f"pip install onnxruntime=={onnxruntime.__version__} {self.package}=={self.version}".removesuffix(
                "=="
            )
        return "pip install onnx" if self.module else f"pip install {self.package}"

    @property
    def web_provider(self) -> dict[str, Any]:
        """The options for the JavaScript API. `web_entries` passes those that it does not declare."""
        provider: dict[str, Any] = {
            name: value == "1" if name.startswith("enable") else value for name, value in self.options.items()
        }
        if "forceCpuNodeNames" in provider:
            provider["forceCpuNodeNames"] = provider["forceCpuNodeNames"].split("\n")
        return provider | {"name": "webgpu"}

    @property
    def web_entries(self) -> dict[str, str]:
        return {OPTION_PREFIX + name: value for name, value in self.options.items()}


def render_script(case: Case, tolerances: Mapping[str, Array], runtime: Runtime, message: str = "") -> bytes:
    """Needs every expected output. `tolerances` gives the tolerance of each element.

    If the failure's `message` states a limit on the bias or RMS error of a whole output, the script tests that too.
    """
    if any(tensor.dtype in _UNBOUND_DTYPES for tensor in case.expected.values()):
        raise ValidationError("a script cannot compare outputs of 4 bits, float8 or bfloat16")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=runtime.is_web,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["literal"] = _format_javascript if runtime.is_web else format_json
    runs = [_serialize_run(each) for each in (*case.history, case)]
    outputs = {
        name: {
            "expected": _serialize_tensor(case.expected[name]),
            "tolerance": _serialize_tolerance(tolerances[name]),
        }
        for name in case.outputs
    }
    template = environment.get_template("page.html.jinja" if runtime.is_web else "script.py.jinja")
    return template.render(
        runtime=runtime,
        summary=_summarize_case(case),
        runs=runs,
        outputs=outputs,
        limit=_parse_aggregate_limit(message),
    ).encode()


def _parse_aggregate_limit(message: str) -> dict[str, Any] | None:
    if match := re.search(r"(as a whole|RMS error) is .*; rounding explains (\d+\.\d+)%", message):
        return {
            "metric": "RMS error" if match[1] == "RMS error" else "bias",
            "value": round(float(match[2]) / 100, 6),
        }
    return None


def _format_javascript(value: Any) -> Markup:
    """Escapes "<", so that no text can end the script element."""
    return Markup(format_json(value).replace("<", "\\u003c"))


def _summarize_case(case: Case) -> list[str]:
    opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in case.opsets.items())
    lines = [case.name, f"Opsets: {opsets}"]
    lines += [f"{name}: {get_dtype_name(x.dtype)}{list(x.shape)}" for name, x in case.inputs.items()]
    lines += [" ".join(onnx.printer.to_text(node.to_proto()).split()) for node in case.nodes]
    return [escape_line(line, 300) for line in lines]


def _serialize_run(case: Case) -> dict[str, Any]:
    """Inputs of `_UNBOUND_DTYPES` become initializers."""
    packed = {name for name, x in case.inputs.items() if x.dtype in _UNBOUND_DTYPES}
    case = replace(case, constants=case.constants | packed)
    inputs = {name: _serialize_tensor(x) for name, x in case.feeds.items()}
    return {
        "optimize": int(case.optimize),
        "repeats": case.repeats,
        "model": _encode_base64(case.serialized),
        "inputs": inputs,
    }


def _serialize_tensor(tensor: Array) -> dict[str, Any]:
    """Returns JSON that is also a Python literal, so booleans become integers."""
    type_and_shape = {"type": get_dtype_name(tensor.dtype), "dims": list(tensor.shape)}
    if tensor.size > _MAX_LISTED_ELEMENTS or has_unusual_nan(tensor):
        return type_and_shape | {"base64": _encode_base64(tensor.tobytes())}
    return type_and_shape | {
        "data": to_json_values(tensor.astype(np.uint8) if tensor.dtype == bool else tensor)
    }


def _serialize_tolerance(tolerance: Array) -> dict[str, Any]:
    """Returns a scalar if all elements have the same tolerance."""
    with np.errstate(over="ignore"):
        rounded = np.asarray(tolerance, np.float32)
    return _serialize_tensor(
        rounded if (rounded != rounded.ravel()[:1]).any() else np.asarray(rounded.max(initial=0))
    )


def _encode_base64(content: bytes) -> list[str]:
    text = base64.b64encode(content).decode()
    return [text[start : start + _BASE64_LINE_LENGTH] for start in range(0, len(text), _BASE64_LINE_LENGTH)]
