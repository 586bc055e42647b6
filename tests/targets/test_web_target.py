import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from runtimes import JSEP, OLD_BUILD, read_known_fault, run_case, start_target

from conformance.core.case import Case, Node
from conformance.core.errors import UserError
from conformance.execution import worker
from conformance.execution.executor import CaseExecutor
from conformance.targets import TargetSpec, prepare_target
from conformance.targets.ort_common import CANARY
from conformance.targets.protocol import ContextLost
from conformance.targets.web import frame
from conformance.targets.web.builds import find_build
from conformance.targets.web.poison import POISON_BYTE

X = np.array([1, -2, 3], np.float32)


def make_unary_case(op):
    return Case.single(op, [X], opset=17)


@pytest.fixture(scope="module")
def patched_target(tmp_path_factory):
    """A local JSEP build with faults injected into three kernels."""
    directory = tmp_path_factory.mktemp("my build") / "dist"
    bundle = find_build(JSEP).bundle
    shutil.copytree(bundle.parent, directory, ignore=shutil.ignore_patterns("ort.webgpu.*", "*.asyncify.*"))
    edits = """
    const create = GPUDevice.prototype.createShaderModule;
    GPUDevice.prototype.createShaderModule = function ({ code, label }) {
      if (label === "Abs") code = code.replace("abs(", "misspelt(");
      if (label === "Floor") code = code.replace("global_idx >=", "true || global_idx >=");
      if (label === "Ceil") { setTimeout(() => { throw new Error("stray"); }); this.createShaderModule = null; }
      return create.call(this, { code, label });
    };
    """
    (directory / bundle.name).write_text(edits + bundle.read_text("utf-8"), "utf-8")
    with start_target(f"ort-web-jsep@{directory.parent}") as target:
        yield target


def test_a_local_build_is_marked_in_its_version(patched_target):
    assert (patched_target.info.name, patched_target.info.version) == ("ort-web-jsep", "1.31.1+local")


def test_a_shader_that_does_not_compile_is_an_error_each_time(patched_target):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"WGSL does not compile: .*misspelt"):
            run_case(patched_target, make_unary_case("Abs"))
    assert run_case(patched_target, make_unary_case("Neg"))[0].tolist() == [-1, 2, -3]


def test_an_unwritten_output_holds_poison(patched_target):
    patched_target.reset()
    assert set(run_case(patched_target, make_unary_case("Floor"))[0].tobytes()) == {POISON_BYTE}


def test_a_corrupt_frame_is_reloaded_and_open_sessions_still_run(patched_target):
    patched_target.reset()
    session, reload_count = (
        patched_target.load(make_unary_case("Sin").serialized, optimize=False),
        patched_target.frame.reload_count,
    )
    with pytest.raises(RuntimeError, match="stray"):
        run_case(patched_target, make_unary_case("Ceil"))
    assert np.allclose(session.run({"input_0": X})[0], np.sin(X), atol=1e-3)
    assert patched_target.frame.reload_count == reload_count + 1


def test_a_reset_clears_the_shader_cache(patched_target):
    (case,) = read_known_fault("scatternd-shader-cache")
    first, second = case.history[0], replace(case, history=())
    case_executor = CaseExecutor(patched_target)
    case_executor.reset()
    assert [case_executor.evaluate(case).verdict == "pass" for case in (first, second)] == [True, False]
    case_executor.reset()
    assert case_executor.evaluate(second).verdict == "pass"


def test_external_data_stays_inside_the_models_directory(patched_target, tmp_path):
    weights = np.ones(600, np.float32)
    model = Case.single("Add", [weights, weights], constants=frozenset({"input_1"})).to_model()
    (directory := tmp_path / "model").mkdir()
    onnx.save(model, directory / "model.onnx", save_as_external_data=True, location="data")
    (directory / "data").rename(tmp_path / "private")
    (directory / "data").symlink_to(tmp_path / "private")
    with pytest.raises(UserError, match="outside its directory"):
        patched_target.load(directory / "model.onnx", optimize=False)


def test_a_failed_load_does_not_affect_later_cases():
    vector = np.float32([3])
    rank_two = Case.single("BatchNormalization", [np.ones((1, 1), np.float32), *[vector] * 4], opset=15)
    with start_target("ort-web@1.23.2", adapter="SwiftShader") as target:
        assert "swiftshader" in target.info.adapter
        with pytest.raises(RuntimeError) as raised:
            run_case(target, rank_two)
        assert "being created" not in str(raised.value)
        assert run_case(target, CANARY)[0].tolist() == [-1, -2]


@pytest.mark.parametrize("name", ["transformers.js@4.4.0", "ort-web-jspi@1.31.1"])
def test_a_kv_cache_is_fed_back_from_the_gpu(name):
    node = Node("Concat", ("past_key_values.0.key", "x"), ("present.0.key",), {"axis": 0})
    case = Case(
        "decoder", (node,), {"past_key_values.0.key": X, "x": X}, node.outputs, {"": 17}, declared="rankOnly"
    )
    with start_target(name, options={"kvCacheLocation": "gpu-buffer"}) as target:
        assert not any(feature.startswith("chromium-experimental") for feature in target.info.features)
        session, cache = target.load(case.serialized, optimize=False), X[:0]
        for step in range(3):
            (cache,) = session.run({"past_key_values.0.key": cache, "x": X + step})
        assert cache.tolist() == [*X, *(X + 1), *(X + 2)]
        assert session.run({"past_key_values.0.key": -cache, "x": X})[0].tolist() == [*-cache, *X]


def test_swiftshader_is_used_if_the_gpu_does_not_respond(monkeypatch):
    monkeypatch.setattr(frame, "list_gpu_flag_sets", lambda _: [(), ("--enable-unsafe-webgpu",)])
    monkeypatch.setattr(frame, "_GPU_TIMEOUT_SECONDS", 0)
    with closing(frame.Frame(prepare_target(TargetSpec(JSEP)), None)) as opened_frame:
        assert "swiftshader" in opened_frame.adapter


def test_a_browser_that_does_not_start_is_reported(monkeypatch, tmp_path):
    (executable := tmp_path / "chromium").write_text("#!/bin/sh\necho 'no usable sandbox' >&2")
    executable.chmod(0o755)
    monkeypatch.setenv("CONFORMANCE_CHROMIUM", str(executable))
    with pytest.raises(UserError, match=r"did not start \(no usable sandbox\)"), start_target(JSEP):
        pass


def test_an_unknown_adapter_lists_the_available_ones():
    with (
        pytest.raises(UserError, match=r"no adapter matches 'abacus'.*swiftshader"),
        start_target(OLD_BUILD, adapter="abacus"),
    ):
        pass


@pytest.mark.parametrize("kind", ["gpu-process", "renderer"])
def test_killing_a_browser_process_loses_the_context(kind):
    others = set(psutil.Process().children(recursive=True))
    with start_target(JSEP) as target:
        for process in set(psutil.Process().children(recursive=True)) - others:
            with suppress(psutil.NoSuchProcess):
                if f"--type={kind}" in " ".join(process.cmdline()):
                    process.kill()
        with pytest.raises(ContextLost):
            run_case(target, CANARY)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("browser", ["chromium", "firefox"])
def test_no_process_or_file_outlives_a_killed_worker(browser):
    script = f"from runtimes import *\nwith start_target({JSEP!r}, browser={browser!r}): print(flush=True); input()"
    search_path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    with (
        tempfile.TemporaryDirectory() as temporary_directory
    ):  # a short path, since Chromium puts a socket there
        worker = subprocess.Popen(
            [sys.executable, "-c", script],
            env={**os.environ, "TMPDIR": temporary_directory, "PYTHONPATH": search_path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        with worker:
            worker.stdout.readline()
            descendants = psutil.Process(worker.pid).children(recursive=True)
            assert len(descendants) > 3 and any(Path(temporary_directory).iterdir())
            os.killpg(worker.pid, 9)
        deadline = time.monotonic() + 20
        while any(map(is_running, descendants)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not any(map(is_running, descendants))
        assert not any(Path(temporary_directory).iterdir())


def get_process_id(executor):
    return os.getpid()


def test_the_browser_is_replaced_after_a_number_of_resets(monkeypatch):
    monkeypatch.setattr(worker, "_MAX_RESETS_PER_PROCESS", 2)
    process_ids = []
    with worker.Worker(prepare_target(TargetSpec(OLD_BUILD))) as process:
        for _ in range(3):
            process.reset_context()
            process_ids.append(process.call(get_process_id))
    assert process_ids[0] == process_ids[1] != process_ids[2]
