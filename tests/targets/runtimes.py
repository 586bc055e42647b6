"""The builds under test, and helpers that run a case on an open target."""

from contextlib import closing

from remote_target import RemoteTarget

from conformance.casefile import BUNDLED_CASES_DIRECTORY, read_cases
from conformance.targets import TargetSpec, open_target, prepare_target

KNOWN_FAULTS = BUNDLED_CASES_DIRECTORY / "known-faults"
OLD_BUILD = "ort-web@1.17.1"
PLUGIN_0_5 = "ort-webgpu@0.5.0"
NATIVE = "ort-web@1.31.1"
JSEP = "ort-web-jsep@1.31.1"


def start_target(name, **settings):
    spec = prepare_target(TargetSpec(name, **settings))
    return closing(RemoteTarget(spec) if name.startswith("ort-webgpu") else open_target(spec))


def read_known_fault(name):
    return read_cases(KNOWN_FAULTS / f"{name}.jsonc")


def run_case(target, case):
    with closing(target.load(case.serialized, optimize=case.optimize)) as session:
        return session.run(case.feeds)


def list_cpu_nodes(target, case):
    with closing(target.load(case.serialized, optimize=case.optimize)) as session:
        return [(node.op, node.name) for node in session.cpu_nodes]
