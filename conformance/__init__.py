"""A differential GPU-against-CPU conformance tester for ONNX kernels on WebGPU."""

import importlib
import os

from conformance.core.version import __version__ as __version__

# ONNX Runtime would otherwise send usage events, from a thread that also makes forking unsafe.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

TYPE_CHECKING = False
if TYPE_CHECKING:
    from conformance.api import check_model, fix_model, profile_models, run
    from conformance.casefile import read_cases, write_case
    from conformance.core.case import Case
    from conformance.core.errors import UserError
    from conformance.core.verdicts import Verdict
    from conformance.reports.model import Finding, Report
    from conformance.reports.status import exit_code
    from conformance.reports.storage import load_report

# Imported at first use, so that `conformance --help` and the pytest plugin start at once.
_MODULES_BY_NAME = {
    "Case": "core.case",
    "Finding": "reports.model",
    "Report": "reports.model",
    "UserError": "core.errors",
    "Verdict": "core.verdicts",
    "check_model": "api",
    "exit_code": "reports.status",
    "fix_model": "api",
    "load_report": "reports.storage",
    "profile_models": "api",
    "read_cases": "casefile",
    "run": "api",
    "write_case": "casefile",
}
__all__ = [
    "Case",
    "Finding",
    "Report",
    "UserError",
    "Verdict",
    "check_model",
    "exit_code",
    "fix_model",
    "load_report",
    "profile_models",
    "read_cases",
    "run",
    "write_case",
]


def __getattr__(name: str) -> object:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
