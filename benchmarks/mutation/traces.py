"""Records the original executor's output hash and line coverage (linked or executed) for each case."""

import pickle
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from benchmarks.mutation.builds import Build, create_linker
from benchmarks.mutation.mutants import get_relative_path, list_launch_files, list_shader_files
from benchmarks.mutation.suites import Chunk, get_chunk_size, get_example
from conformance.core.atomic import write_atomically
from conformance.core.dtypes import Array
from onnx_wgsl.linker import Linker

_LINES_PER_FILE = 10_000


@cache
def _get_line_offsets() -> dict[str, int]:
    return {
        get_relative_path(path): n * _LINES_PER_FILE
        for n, path in enumerate([*list_shader_files(), *list_launch_files()])
    }


def get_line_ids(file: str, lines: range) -> range:
    """Converts line numbers of `file` to ids that are unique across files."""
    return range(_get_line_offsets()[file] + lines.start, _get_line_offsets()[file] + lines.stop)


def hash_outputs(outputs: Sequence[Array] | Exception) -> int:
    if isinstance(outputs, Exception):
        return zlib.crc32(type(outputs).__name__.encode())
    return zlib.crc32(repr([(x.dtype.num, x.shape, zlib.crc32(x.tobytes())) for x in outputs]).encode())


@dataclass(frozen=True)
class Trace:
    """A case mask has one bit for each case of the chunk."""

    digests: list[int]
    case_mask_by_line: dict[int, int]
    single_node_mask: int

    def get_covering_indices(self, line_ids: range) -> list[int]:
        cases = 0
        for line_id in line_ids:
            cases |= self.case_mask_by_line.get(line_id, 0)
        return [index for index in range(cases.bit_length()) if cases >> index & 1]


@cache
def _create_annotating_linker() -> Linker:
    """Prefixes each shader line with its id, so that a linked kernel lists the lines that it contains."""
    texts = {}
    for path in list_shader_files():
        lines = enumerate(
            path.read_text("utf-8").splitlines(), _get_line_offsets()[get_relative_path(path)] + 1
        )
        annotated = (re.sub(r"^(?=\s*[^\s/])", f"#{line_id} ", line) for line_id, line in lines)
        texts[get_relative_path(path)] = "\n".join(annotated)
    return create_linker(texts)


@cache
def _get_linked_line_ids(
    kernel: str, placeholders: tuple[Any, ...], fragments: tuple[Any, ...], formats: tuple[Any, ...]
) -> list[int]:
    stem, _, entry = kernel.partition(".")
    helpers = [name for buffer_format in formats for name in buffer_format.helpers]
    source = _create_annotating_linker().link(stem, entry or "main", dict(placeholders), fragments, helpers)
    return list(map(int, re.findall(r"#(\d+)", source)))


@contextmanager
def _trace_execution(build: Build, covered: set[Any], tracers: dict[str, Any]) -> Iterator[None]:
    """Adds the dispatched kernels to `covered`. `tracers` add the executed Python lines."""
    device: Any = build.device
    pipeline, previous_tracer = device.get_pipeline, sys.gettrace()

    def record_pipeline(
        kernel: str, placeholders: dict[str, str], fragments: Sequence[Any] = (), formats: Any = ()
    ) -> Any:
        covered.add((kernel, tuple(placeholders.items()), tuple(fragments), tuple(formats)))
        return pipeline(kernel, placeholders, fragments, formats)

    device.get_pipeline = record_pipeline
    sys.settrace(lambda frame, event, argument: tracers.get(frame.f_code.co_filename))
    try:
        yield
    finally:
        sys.settrace(previous_tracer)
        del device.get_pipeline


def _make_tracer(line_offset: int, on_line: Callable[[int], None]) -> Any:
    def trace(frame: Any, event: str, argument: object) -> Any:
        on_line(line_offset + (frame.f_lineno or 0))
        return trace

    return trace


def _record_trace(build: Build, chunk: Chunk, directory: Path) -> Trace:
    covered: set[Any] = set()
    tracers = {
        str(path): _make_tracer(_get_line_offsets()[get_relative_path(path)], covered.add)
        for path in list_launch_files()
    }
    digests, single_node_mask, case_mask_by_line = [], 0, defaultdict[Any, int](int)
    for index in range(get_chunk_size(chunk, directory)):
        example, bit = get_example(chunk, index, directory), 1 << index
        with _trace_execution(build, covered, tracers):
            outputs = build.run(example)
        digests.append(hash_outputs(outputs))
        single_node_mask |= bit if example.case and len(example.case.nodes) == 1 else 0
        while covered:
            case_mask_by_line[covered.pop()] |= bit
    for kernel in [key for key in case_mask_by_line if isinstance(key, tuple)]:
        cases = case_mask_by_line.pop(kernel)
        for line_id in _get_linked_line_ids(*kernel):
            case_mask_by_line[line_id] |= cases
    return Trace(digests, dict(case_mask_by_line), single_node_mask)


@lru_cache(maxsize=1000)
def load_trace(build: Build, chunk: Chunk, directory: Path) -> Trace:
    """The first worker that needs a trace records it in `directory`."""
    path = directory / f"{chunk.source} {chunk.start}.pickle"
    if not path.exists():
        write_atomically(path, pickle.dumps(_record_trace(build, chunk, directory)))
    return pickle.loads(path.read_bytes())
