"""ONNX's official node tests, through `onnx_wgsl.backend` and through the tester's definitions."""

import tomllib

import pytest

from node_tests import CORE_NAMES, EXTENDED_NAMES, HERE, check_backend, check_definition, load_node_tests
from onnx_wgsl import backend

EXPECTED_FAILURES = tomllib.loads((HERE / "node-test-failures.toml").read_text())


def mark_expected_failures(names, table):
    always, sometimes = EXPECTED_FAILURES[table], EXPECTED_FAILURES.get(f"{table}-on-some", {})
    marks = {
        name: pytest.mark.xfail(reason=reason, strict=name in always)
        for name, reason in (always | sometimes).items()
    }
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]


@pytest.mark.parametrize("name", mark_expected_failures([*CORE_NAMES, *EXTENDED_NAMES], "executor"))
def test_executor(name):
    check_backend(load_node_tests()[name], backend)


@pytest.mark.parametrize(
    "name", mark_expected_failures([n for n in CORE_NAMES if "expanded" not in n], "definition")
)
def test_definition(name):
    check_definition(load_node_tests()[name])
