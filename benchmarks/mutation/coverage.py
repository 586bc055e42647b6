"""Line coverage by operator, which selects the operators and default-run cases that a mutant affects."""

import json
import shutil
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from benchmarks.mutation.builds import get_original_build
from benchmarks.mutation.mutants import ROOT, Mutant
from benchmarks.mutation.suites import CHUNK_SIZE, DEFAULT_RUN, Chunk
from benchmarks.mutation.traces import get_line_ids, load_trace
from benchmarks.mutation.trial import Trial
from conformance.core.atomic import write_atomically
from conformance.execution.executor import CaseExecutor
from conformance.execution.pool import WorkerPool
from conformance.execution.worker import Worker
from conformance.operators.registry import get_operators
from conformance.sweeps.plan import make_plan
from conformance.sweeps.settings import RunSettings

_EXECUTOR_DIRECTORIES = ("shaders", "runtime")
_CHECKSUM_GLOB = "[0-9a-f]" * 8
_CASE_DIRECTORIES = ("cases", "conformance")


def _compute_checksum(directories: Iterable[str], adapter: str) -> str:
    paths = sorted(path for directory in directories for path in (ROOT / directory).rglob("*"))
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".wgsl", ".jsonc"))
    return f"{zlib.crc32(b''.join(sources) + adapter.encode()):08x}"


def _count_covering_cases(executor: CaseExecutor, label: str, directory: Path) -> list[tuple[int, list[int]]]:
    """For each line id, counts the cases of the first chunk that cover it: single-node cases, and all."""
    trace = load_trace(get_original_build(executor.target), Chunk(label, 0), directory)
    return [
        (line_id, [(cases & trace.single_node_mask).bit_count(), cases.bit_count()])
        for line_id, cases in trace.case_mask_by_line.items()
    ]


class CoverageMap:
    """Cached in `output_directory` until the source code or the adapter changes."""

    def __init__(self, pool: WorkerPool, output_directory: Path, labels: Iterable[str] = ()) -> None:
        self.directory = (
            output_directory
            / f"traces-{_compute_checksum([*_EXECUTOR_DIRECTORIES, *_CASE_DIRECTORIES], pool.info.adapter)}"
        )
        for stale in set(output_directory.glob(f"traces-{_CHECKSUM_GLOB}")) - {self.directory}:
            shutil.rmtree(stale)
        self.directory.mkdir(parents=True, exist_ok=True)
        path = output_directory / f"survey-{_compute_checksum(_EXECUTOR_DIRECTORIES, pool.info.adapter)}.json"
        for stale in set(output_directory.glob(f"survey-{_CHECKSUM_GLOB}.json")) - {path}:
            stale.unlink()
        counts_by_operator = json.loads(path.read_bytes()) if path.exists() else {}

        def measure_operator(worker: Worker, label: str) -> None:
            counts_by_operator[label] = worker.call(_count_covering_cases, label, self.directory)

        labels = list(labels or get_operators())
        pool.run_tasks([label for label in labels if label not in counts_by_operator], measure_operator)
        write_atomically(path, json.dumps(counts_by_operator).encode())
        self._line_counts = {label: dict(counts_by_operator[label]) for label in labels}

    def _count_by_operator(self, file: str, lines: range) -> Counter[str]:
        """Graph cases contain other operators, so they count only if no single-node case covers `lines`."""
        line_ids, single_node_counts, total_counts = get_line_ids(file, lines), Counter[str](), Counter[str]()
        for label, counts in self._line_counts.items():
            single_node_counts[label], total_counts[label] = max(
                counts.get(line_id, [0, 0]) for line_id in line_ids
            )
        return +single_node_counts or +total_counts

    def create_trial(self, mutant: Mutant, max_examples: int | None = None) -> Trial:
        """Orders the operators by how many of their cases cover the edit."""
        affected = self._count_by_operator(mutant.file, mutant.function_lines)
        if not affected:  # the function is rarely called, or runs at import time
            all_lines = range(1, mutant.read_source().count("\n") + 1)
            affected = self._count_by_operator(mutant.file, all_lines)
            mutant = mutant if mutant.is_in_shader else replace(mutant, statement_lines=all_lines)
        statement_counts = self._count_by_operator(mutant.file, mutant.statement_lines)
        labels = sorted(affected or self._line_counts, key=lambda label: (-statement_counts[label], label))
        plan = make_plan(RunSettings(operators=labels, source="generated"))
        examples = int(
            plan.examples * (1 - plan.hypothesis_share)
        )  # only the sampler's cases can be replayed
        examples = min(examples, max_examples or examples)
        chunks = [Chunk(label, start) for start in range(0, examples, CHUNK_SIZE) for label in labels]
        return Trial(mutant, DEFAULT_RUN, self.directory, chunks, examples)
