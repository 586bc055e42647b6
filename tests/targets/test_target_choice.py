"""Names, prerequisites and drivers: each invalid choice gets one line that names the fix."""

import io
import os
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from runtimes import (
    JSEP,
    KNOWN_FAULTS,
    NATIVE,
    OLD_BUILD,
    PLUGIN_0_5,
    read_known_fault,
    run_case,
    start_target,
)

from conformance.cli import main
from conformance.core.dtypes import INT4, UINT4
from conformance.core.errors import UserError
from conformance.execution.worker import Worker
from conformance.targets import (
    TargetSpec,
    drivers,
    environment,
    open_target,
    ort_common,
    packing,
    plugin_builds,
    prepare_target,
)
from conformance.targets.ort_common import CANARY, LoadError, load_session
from conformance.targets.protocol import Declined, PlacedNode
from conformance.targets.web import browser
from conformance.targets.web.builds import find_build
from conformance.targets.web.transformers_js import resolve_release


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ("--target ort-wbe", "choose from wgsl, ort-webgpu, ort-web@VERSION"),
        ("--target ort-web", "as in ort-web@1.22.0"),
        ("--target ort-web@1.17", "write it in full"),
        ("--target ort-web@^1.17.1", "write it in full"),
        ("--target ort-web@--registry=x", "write it in full"),
        ("--target ort-web@1.17.99", "npm view onnxruntime-web versions"),
        ("--target ort-web@./no/such/dist", "does not exist"),
        ("--target wgsl@0.1.0", "takes no version"),
        ("--target ort-webgpu@0.5", "write a full version"),
        ("--target ort-webgpu@0.4.99", "pip index versions"),
        ("--target ort-webgpu@pyproject.toml", "is not a plugin"),
        ("--target transformers.js@2.17.2", "no WebGPU backend"),
        ("--target transformers.js@3", "write it in full"),
        ("--target ort-web-jspi@1.17.1", "has no ort.jspi.min.js"),
        ("--browser firefox", "ort-web and transformers.js targets only"),
        (f"--target {NATIVE} --port 8000", "--browser none only"),
        ("--target ort-web@1.23.2 --option forceCpuNodeNames=a", "does not pass it to the provider"),
        ("--target ort-web@1.30.0 --option enableInt64=1", "does not pass it to the provider"),
        (f"--target {JSEP} --option forceCpuNodeNames=a", "has no option"),
        (f"--target {NATIVE} --option graphOptimizationLevel=basics", "did you mean 'basic'"),
        ("--target ort-webgpu --shaders .", "wgsl target only"),
        ("--target ort-webgpu --option enableint64=1", "did you mean 'enableInt64'"),
        ("--target ort-webgpu --option enableInt64=perhaps", "Invalid enableInt64 value"),
        (f"--target {NATIVE} --option enableInt65=1", "has no option"),
        ("--target backend:no.such.module", "PYTHONPATH"),
        ("--target backend:json", "no prepare"),
    ],
)
def test_a_wrong_choice_names_the_fix(arguments, fix, capsys, tmp_path):
    assert (
        main(["run", str(KNOWN_FAULTS / "nonfinite.jsonc"), "--out", str(tmp_path), *arguments.split()]) == 2
    )
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("conformance: ") and fix in message


def test_missing_prerequisites_name_the_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("CONFORMANCE_CACHE", str(tmp_path))
    monkeypatch.setenv("CONFORMANCE_CHROMIUM", environment.find_installed_browser())
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"install Node\.js"):
        prepare_target(TargetSpec(OLD_BUILD))
    assert not list(tmp_path.glob("onnxruntime-web*/*"))
    monkeypatch.delenv("CONFORMANCE_CHROMIUM")
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(tmp_path))
    with pytest.raises(UserError, match="playwright install chromium"):
        prepare_target(TargetSpec(OLD_BUILD))
    monkeypatch.setattr(environment, "find_spec", lambda name: None)
    for name, extra in [(OLD_BUILD, "web"), ("ort-webgpu", "ort-webgpu")]:
        with pytest.raises(UserError, match=rf'pip install "\.\[{extra}\]"'):
            prepare_target(TargetSpec(name))


def test_each_family_gets_its_bundle():
    names = [find_build(name).bundle.name for name in (NATIVE, JSEP, "ort-web-jsep@v1.17.1")]
    assert names == ["ort.webgpu.min.js", "ort.all.min.js", "ort.webgpu.min.js"]


def test_only_a_builds_own_files_leave_its_archive(monkeypatch, tmp_path):
    monkeypatch.setenv("CONFORMANCE_CACHE", str(tmp_path / "cache"))
    with tarfile.open(tmp_path / "build.tgz", "w:gz") as archive:
        for name in ("ort.webgpu.min.js", "../../ort-wasm.wasm", "notes.txt"):
            archive.addfile(tarfile.TarInfo(f"package/dist/{name}"), io.BytesIO())
    find_build(f"ort-web@{tmp_path}/build.tgz")
    assert {path.name for path in tmp_path.rglob("*.*")} == {"build.tgz", "ort.webgpu.min.js"}
    (tmp_path / "build.tgz").write_text("not an archive")
    with pytest.raises(UserError, match="npm pack"):
        find_build(f"ort-web@{tmp_path}/build.tgz")


def test_a_rejected_driver_is_skipped_and_the_selection_is_cached(monkeypatch, tmp_path):
    def list_adapters(manifests):
        return [drivers.Adapter(Path(each).stem, "CPU", ["shader-f16"], 0, each) for each in manifests]

    old, new = (tmp_path / f"{name}.json" for name in ("old", "new"))
    old.touch(), new.touch()
    tried = []
    monkeypatch.setenv("CONFORMANCE_CACHE", str(tmp_path))
    monkeypatch.setenv("VK_DRIVER_FILES", str(old))
    monkeypatch.setattr(drivers, "list_installed_drivers", lambda: [str(old), str(new)])
    monkeypatch.setattr(drivers, "list_adapters", list_adapters)

    def select_adapter(name_filter):
        return drivers.select_adapter(
            name_filter, "the runtime", old, lambda each: tried.append(each.name) or each.name == "new"
        )

    for _ in range(2):
        assert select_adapter(None).environment["VK_DRIVER_FILES"] == str(new)
    assert tried == ["old", "new"]
    with pytest.raises(UserError, match=r"rejects old: .*mesa-lavapipe"):
        select_adapter("OLD")
    with pytest.raises(UserError, match="choose from: old; new"):
        select_adapter("abacus")


def test_the_plugin_takes_an_adapter_and_provider_options():
    (case,) = read_known_fault("int64-truncation")
    spec = prepare_target(TargetSpec(PLUGIN_0_5, adapter="swiftshader"))
    for options, verdict in [({}, "fallback"), ({"enableInt64": "1"}, "value")]:
        with Worker(replace(spec, options=options)) as worker:
            assert "SwiftShader" in worker.info.adapter and worker.info.version == "0.5.0"
            assert worker.evaluate(case).verdict == verdict


def test_a_third_party_target_comes_through_its_entry_point(monkeypatch, tmp_path):
    (tmp_path / "theirs.py").write_text("import io\ndef open_target(spec): return io.StringIO(spec.name)")
    (metadata := tmp_path / "theirs-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[conformance.targets]\nnovel = theirs\n")
    monkeypatch.syspath_prepend(tmp_path)
    with start_target("novel@2") as target:
        assert target.read() == "novel@2"


def test_an_onnx_backend_is_a_target():
    with start_target("backend:onnxruntime.backend", options={"device": "CPU"}) as target:
        assert run_case(target, CANARY)[0].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("loadable", "error_class", "message"),
    [
        (set(), Declined, "^any text"),
        ({(False, True)}, RuntimeError, "^any text"),
        ({(False, False), (False, True)}, RuntimeError, "^only with graph optimisation on"),
    ],
    ids=["no provider", "only the CPU", "only unoptimised"],
)
def test_a_load_error_is_classified_by_what_else_loads(loadable, error_class, message):
    def create_session(optimize, use_cpu):
        if (optimize, use_cpu) not in loadable:
            raise LoadError("any text")
        return io.StringIO()

    with pytest.raises(error_class, match=message):
        load_session(create_session, True, lambda: None)


def _open_without_placement(_executor, spec):
    ort_common.filter_cpu_nodes = lambda *_: [PlacedNode("Neg")]  # as onnxruntime 1.30 reports
    open_target(spec)


def test_a_runtime_that_reports_no_placement_is_refused():
    with Worker(None) as worker, pytest.raises(UserError, match="upgrade onnxruntime"):
        worker.call(_open_without_placement, prepare_target(TargetSpec("ort-webgpu")))


def test_a_local_plugin_is_a_target(tmp_path):
    library = plugin_builds.find_library("0.5.0")
    with zipfile.ZipFile(tmp_path / "my build.whl", "w") as wheel:
        wheel.write(library, f"onnxruntime_ep_webgpu/{library.name}")
    with start_target(f"ort-webgpu@{library.parent}") as target:
        assert target.info.version == "0.5.0+local"
        assert run_case(target, CANARY)[0].tolist() == [-1, -2]
    assert plugin_builds.find_library(str(tmp_path / "my build.whl")).read_bytes() == library.read_bytes()


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("3.0.0", "ort-web@1.20.0-dev.20241016-2b8fc5529b"),
        ("3.8.1", "ort-web-jsep@1.22.0-dev.20250409-89f8206ba4"),
        ("4.4.0", "ort-web@1.31.1"),
    ],
)
def test_a_transformers_js_version_resolves_to_its_build(version, expected):
    assert resolve_release(version).target_name == expected


@pytest.mark.parametrize(("user_id", "has_sandbox"), [(0, False), (1000, True)])
def test_chromium_has_its_sandbox_unless_run_as_root(user_id, has_sandbox, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "geteuid", lambda: user_id)
    assert (
        "--no-sandbox" not in browser.build_chromium_arguments(tmp_path, "http://127.0.0.1:1/")
    ) == has_sandbox


def test_a_gpu_is_first_tried_without_unsafe_webgpu(monkeypatch):
    monkeypatch.setattr(drivers, "list_gpu_device_files", lambda: ["/dev/nvidia0"])
    flags = browser.list_gpu_flag_sets("chromium")[0]
    assert "--enable-unsafe-webgpu" not in flags
    assert "--enable-dawn-features=vulkan_enable_f16_on_nvidia" in flags


def test_a_browser_is_found_in_the_windows_install_location(monkeypatch, tmp_path):
    edge = tmp_path / "Microsoft/Edge/Application/msedge.exe"
    edge.parent.mkdir(parents=True)
    edge.touch(0o755)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("PROGRAMFILES(X86)", str(tmp_path))
    monkeypatch.delenv("CONFORMANCE_CHROMIUM", raising=False)
    assert environment.find_installed_browser() == str(edge)


def test_four_bit_elements_share_bytes():
    for x, data in [(np.array([[1, -2, -8]], INT4), b"\xe1\x08"), (np.array([15, 2], UINT4), b"\x2f")]:
        assert packing.to_bytes(x) == data
        assert packing.from_bytes(data, x.dtype, x.shape).tolist() == x.tolist()
