"""The three scored suites, split into chunks, and each suite's output comparison."""

import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conformance.casefile import BUNDLED_CASES_DIRECTORY, find_case_files, read_cases
from conformance.core.atomic import write_atomically
from conformance.core.case import Case
from conformance.core.dtypes import Array, is_float
from conformance.generation.stream import generate_cases
from conformance.operators.registry import get_operators
from conformance.sweeps.settings import RunSettings

DEFAULT_RUN, NODE_TESTS, ORT_CASES = "default run", "ONNX node tests", "ONNX Runtime's cases"
BUNDLED_CASES = "bundled"
CHUNK_SIZE = 100
_MAX_CACHED_SIZE = 2000  # input elements of the largest generated case that is cached


class Chunk(NamedTuple):
    source: str  # an operator's generator, or one of the fixed suites
    start: int


@dataclass(frozen=True)
class Example:
    name: str
    model: bytes
    feeds: Mapping[str, Array]
    case: Case | None = None  # set if the tester classifies the outputs
    expected: Sequence[Array | None] = ()
    tolerances: tuple[float, float] | None = None  # a node test's rtol and atol

    def accepts(self, outputs: Sequence[Array] | Exception) -> bool:
        """Compares `outputs` with the tolerance of the suite's own runner."""
        if isinstance(outputs, Exception) or len(outputs) != len(self.expected):
            return False
        return all(
            expected is None or self._is_close(actual, expected)
            for actual, expected in zip(outputs, self.expected)
        )

    def _is_close(self, actual: Array, expected: Array) -> bool:
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return False
        if self.tolerances:
            return bool(np.allclose(actual, expected, *self.tolerances, equal_nan=True))
        if not is_float(expected.dtype):
            return bool(np.array_equal(actual, expected))
        a, b = actual.astype(float), expected.astype(float)
        with np.errstate(all="ignore"):
            is_near = (np.abs(a - b) < 1e-3) | ((a / b < 1.00001) & (b / a < 1.00001))
        return bool(((a == b) | (is_near & np.isfinite(a))).all())


def _make_example(case: Case) -> Example:
    expected = [case.expected.get(name) for name in case.outputs]
    return Example(
        case.origin.replace(str(BUNDLED_CASES_DIRECTORY), "cases"),
        case.serialized,
        case.feeds,
        case,
        expected,
    )


def _read_examples(directory: Path) -> list[Example]:
    entries = (entry for file in find_case_files([directory]) for entry in read_cases(file))
    return [_make_example(entry) for entry in entries if isinstance(entry, Case)]


def _build_node_tests() -> list[Example]:
    from tests.node_tests import CORE_NAMES, load_node_tests, to_arrays

    examples = []
    for test in filter(None, map(load_node_tests().get, CORE_NAMES)):
        names, model = [value.name for value in test.model.graph.input], test.model.SerializeToString()
        for inputs, outputs in test.data_sets:
            feeds = dict(zip(names, to_arrays(inputs)))
            examples.append(
                Example(test.name, model, feeds, None, to_arrays(outputs), (test.rtol, test.atol))
            )
    return examples


def list_peer_suites() -> list[str]:
    return [NODE_TESTS, *([ORT_CASES] if "ORT_OP_CASES" in os.environ else [])]


@cache
def load_fixed_examples(source: str, directory: Path) -> list[Example]:
    """Building the examples takes seconds, so they are cached in `directory`."""
    path = directory / f"{source}.pickle"
    if not path.exists():
        cases = Path(os.environ["ORT_OP_CASES"]) if source == ORT_CASES else BUNDLED_CASES_DIRECTORY
        write_atomically(
            path, pickle.dumps(_build_node_tests() if source == NODE_TESTS else _read_examples(cases))
        )
    return pickle.loads(path.read_bytes())


def list_fixed_chunks(source: str, directory: Path) -> list[Chunk]:
    return [
        Chunk(source, start) for start in range(0, len(load_fixed_examples(source, directory)), CHUNK_SIZE)
    ]


@lru_cache(maxsize=300)
def _get_example_cache(chunk: Chunk) -> dict[int, Example]:
    return {}


def get_example(chunk: Chunk, index: int, directory: Path) -> Example:
    case_index = chunk.start + index
    if chunk.source not in get_operators():
        return load_fixed_examples(chunk.source, directory)[case_index]
    if index in (cached := _get_example_cache(chunk)):
        return cached[index]
    (generated,) = generate_cases(get_operators()[chunk.source], RunSettings().seed, [case_index])
    example = _make_example(generated.case)
    if generated.case.size <= _MAX_CACHED_SIZE:
        cached[index] = example
    return example


def get_chunk_size(chunk: Chunk, directory: Path) -> int:
    if chunk.source in get_operators():
        return CHUNK_SIZE
    return min(len(load_fixed_examples(chunk.source, directory)) - chunk.start, CHUNK_SIZE)
