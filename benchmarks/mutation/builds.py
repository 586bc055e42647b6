"""Mutated and original copies of the executor, which share one device and its compiled pipelines."""

import importlib
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

import onnx_wgsl
from benchmarks.mutation.mutants import ROOT, Mutant
from benchmarks.mutation.suites import Example
from conformance.core.dtypes import Array
from conformance.targets.wgsl_target import WgslTarget
from onnx_wgsl.linker import Linker

# The modules that implement the device. All copies share them.
_SHARED_MODULES = "accessors adapters buffers c_types commands device dtypes errors interface linker"


class CompileError(Exception):
    """The mutant does not compile, or its module cannot be imported."""


def create_linker(texts: Mapping[str, str]) -> Linker:
    """`texts` maps a shader's path to the source that overrides it."""
    with tempfile.TemporaryDirectory() as directory:
        for file, text in texts.items():
            Path(directory, Path(file).name).write_text(text, "utf-8")
        return Linker(Path(directory))


@lru_cache(maxsize=256)
def _compile_module(path: str, text: str | None) -> Any:
    return compile(text or Path(path).read_text("utf-8"), path, "exec")


class _SourceOverrideFinder:
    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name.startswith("onnx_wgsl") else None
        if spec is not None:
            spec.loader = SourceFileLoader(name, spec.origin)
            spec.loader.get_code = lambda _: _compile_module(spec.origin, self._texts.get(spec.origin))
        return spec


def _pop_modules() -> dict[str, Any]:
    shared = {f"onnx_wgsl.{name}" for name in _SHARED_MODULES.split()}
    names = [name for name in sys.modules if name.startswith("onnx_wgsl") and name not in shared]
    return {name: sys.modules.pop(name) for name in names}


def _import_mutated_package(mutant: Mutant) -> Any:
    """Imports a separate `onnx_wgsl`, so that the edit also affects constants, defaults, tables and caches."""
    originals, finder = _pop_modules(), _SourceOverrideFinder({str(ROOT / mutant.file): mutant.read_source()})
    sys.meta_path.insert(0, finder)
    try:
        importlib.import_module("onnx_wgsl.registry").load_implementations()
        return sys.modules["onnx_wgsl"]
    except Exception as error:
        raise CompileError(repr(error)) from None
    finally:
        sys.meta_path.remove(finder)
        _pop_modules()
        sys.modules.update(originals)


class Build:
    def __init__(self, target: WgslTarget, mutant: Mutant | None = None) -> None:
        self.device, self.package = target._device, onnx_wgsl
        self._linker_state = self.device._linker, self.device._linked
        if mutant and mutant.is_in_shader:
            self._linker_state = create_linker({mutant.file: mutant.read_source()}), {}
        elif mutant:
            self.package = _import_mutated_package(mutant)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Within the context, the `wgsl` target runs this copy."""
        device = self.device
        original_state = device._linker, device._linked, onnx_wgsl.Session
        device._linker, device._linked, onnx_wgsl.Session = *self._linker_state, self.package.Session
        try:
            yield
        finally:
            device._linker, device._linked, onnx_wgsl.Session = original_state

    def run(self, example: Example) -> list[Array] | Exception:
        """Returns the outputs of the last repeat, which replays recorded commands."""
        optimize, repeats = (example.case.optimize, example.case.repeats) if example.case else (True, 1)
        with self.activate():
            try:
                session = onnx_wgsl.Session(example.model, device=self.device, optimize=optimize)
                return [session.run(example.feeds) for _ in range(repeats)][-1]
            except Exception as error:
                if isinstance(error, onnx_wgsl.ShaderError) and "does not compile" in str(error):
                    raise CompileError(str(error)[:300]) from None
                return error.with_traceback(None)

    def release_pipelines(self) -> None:
        """Frees the pipelines that only this mutant uses."""
        retained_ids = {id(pipeline) for pipeline in self.device._linked.values()}
        for source in [
            source for source, each in self.device.pipelines.items() if id(each) not in retained_ids
        ]:
            del self.device.pipelines[source]


@cache
def get_original_build(target: WgslTarget) -> Build:
    onnx_wgsl.registry.load_implementations()
    return Build(target)
