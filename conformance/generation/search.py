"""Hypothesis's cases: independent ones, then a climb with `target()` from the largest error-to-tolerance ratio."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count
from queue import SimpleQueue
from zlib import crc32

import hypothesis
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.database import ExampleDatabase, choices_to_bytes
from hypothesis.errors import Unsatisfiable

from conformance.core.case import Case
from conformance.generation.cases import GeneratedCase, generate_case
from conformance.generation.constraints import ConstraintSource, get_no_constraints
from conformance.generation.stream import MAX_REFUSED_ATTEMPTS, format_origin
from conformance.operators.registry import Operator
from conformance.sampling.choices import make_engine_source
from conformance.sampling.draw import Scale
from conformance.sampling.hypothesis_engine import HypothesisEngine, make_settings

# The largest error grows with the element count, so hill climbing would spend its budget on large tensors.
MAX_SCALE = Scale.TILED
_MIN_EXPLORED_COUNT = 10
# Reused, because Hypothesis starts in a new thread with a full garbage collection. A search holds one until it closes.
_threads = ThreadPoolExecutor(max_workers=1024)

type _Booleans = tuple[bool, ...]  # Hypothesis's draws for one case
type _Structure = tuple[int, ...]  # a case's choice values, without its seeds


class _StopSearch(BaseException):
    """Unwinds Hypothesis, which would treat an `Exception` as a test failure."""


class _StopRun(BaseException):
    pass


class _StartDatabase(ExampleDatabase):
    """Holds only the example from which a climb starts."""

    def __init__(self, start: _Booleans) -> None:
        super().__init__()
        self._example = choices_to_bytes(start)

    def fetch(self, key: bytes) -> Iterable[bytes]:
        return [self._example]

    def save(self, key: bytes, value: bytes) -> None:
        pass

    def delete(self, key: bytes, value: bytes) -> None:
        pass


def search_cases(
    entry: Operator,
    seed: int,
    indices: range,
    get_ratio: Callable[[int], float],
    get_constraints: ConstraintSource = get_no_constraints,
) -> Generator[GeneratedCase]:
    """Yields a case for each index. `get_ratio(index)` gives its error-to-tolerance ratio, or 0 if it has none.

    Ratios are read only after a case with `is_awaited`, so the cases up to one can run as a batch. The cases
    depend only on the arguments and the ratios, so recorded ratios resume a search.
    Hypothesis calls its test function, so it runs in a thread that alternates with the caller.
    """
    cases: SimpleQueue[GeneratedCase | BaseException] = SimpleQueue()
    requests: SimpleQueue[bool] = SimpleQueue()  # whether the caller takes another case

    def emit_case(generated: GeneratedCase) -> None:
        cases.put(generated)
        if not requests.get():
            raise _StopSearch

    def run_thread() -> None:
        try:
            _Search(entry, seed, indices, emit_case, get_ratio, get_constraints).run()
        except BaseException as error:
            cases.put(error)

    search = _threads.submit(run_thread)
    try:
        for index in indices:
            if isinstance(item := cases.get(), BaseException):
                raise item
            yield item
            if index != indices[-1]:
                requests.put(True)
    finally:
        requests.put(False)
        search.result()


class _Search:
    def __init__(
        self,
        entry: Operator,
        seed: int,
        indices: range,
        emit_case: Callable[[GeneratedCase], None],
        get_ratio: Callable[[int], float],
        get_constraints: ConstraintSource,
    ) -> None:
        self._entry, self._seed, self._indices = entry, seed, indices
        self._emit_case, self._get_ratio, self._get_constraints = emit_case, get_ratio, get_constraints
        self._salt, self._run_numbers = f"{seed} {entry.label} {indices.start}", count()
        self._index = indices.start
        self._refused_count = 0  # since the last case that was emitted
        self._structures: set[_Structure] = set()  # of the cases so far

    def run(self) -> None:
        """Spends half of the remaining cases on exploration, then climbs, until `emit_case` raises `_StopSearch`."""
        while True:
            explored = self._explore(max((self._indices.stop - self._index) // 2, _MIN_EXPLORED_COUNT))
            start = max(explored, key=self._get_ratio)
            if (ratio := self._get_ratio(start)) > 0:
                self._climb(explored[start], ratio)

    def _explore(self, case_count: int) -> dict[int, _Booleans]:
        """Emits cases that do not depend on each other's results. Returns their draws by case index."""
        explored: dict[int, _Booleans] = {}

        def evaluate(booleans: _Booleans, generated: GeneratedCase) -> float | None:
            index, is_last = self._index, len(explored) + 1 == case_count
            if not self._try_emit(generated, is_awaited=is_last):
                return None
            explored[index] = booleans
            if is_last:
                raise _StopRun
            return 0

        while len(explored) < case_count:
            start = self._index
            self._run_hypothesis(evaluate, make_settings(case_count - len(explored), Phase.generate))
            if self._index == start:  # the generator has few distinct structures
                self._structures.clear()
        return explored

    def _climb(self, start: _Booleans, start_ratio: float) -> None:
        """Ends after as many attempts without a larger ratio as a case has draws."""
        max_ratio, attempt_count = start_ratio, 0

        def evaluate(booleans: _Booleans, generated: GeneratedCase) -> float | None:
            nonlocal max_ratio, attempt_count
            if booleans == start:
                return start_ratio
            if (attempt_count := attempt_count + 1) > len(start):
                raise _StopRun
            if not self._try_emit(generated, is_awaited=True):
                return None
            if (ratio := self._get_ratio(self._index - 1)) > max_ratio:
                max_ratio, attempt_count = ratio, 0
            return ratio

        settings = make_settings(len(self._indices), Phase.reuse, Phase.target)
        self._run_hypothesis(evaluate, hypothesis.settings(settings, database=_StartDatabase(start)))

    def _try_emit(self, generated: GeneratedCase, *, is_awaited: bool) -> bool:
        structure = tuple(choice.value for choice in generated.choices.values() if not choice.is_seed)
        if structure in self._structures or not self._admit_case(generated.case):
            return False
        self._structures.add(structure)
        self._emit_case(replace(generated, is_awaited=is_awaited))
        self._index += 1
        return True

    def _admit_case(self, case: Case) -> bool:
        constraints = self._get_constraints(self._index)
        if not constraints.is_selected(case):
            return False
        is_refused = self._refused_count < MAX_REFUSED_ATTEMPTS and constraints.is_refused(
            case, self._entry.label
        )
        self._refused_count = self._refused_count + 1 if is_refused else 0
        return not is_refused

    def _run_hypothesis(
        self, evaluate: Callable[[_Booleans, GeneratedCase], float | None], settings: hypothesis.settings
    ) -> None:
        """`evaluate` returns a case's ratio, or None to reject it."""
        ratios: dict[_Booleans, float | None] = {}  # a repeated call must end as the first did

        @settings  # outermost, because `seed` removes the database
        @hypothesis.seed(crc32(f"{self._salt} {next(self._run_numbers)}".encode()))
        @hypothesis.given(st.data())
        def test_case(data: st.DataObject) -> None:
            # A strategy for each boolean would double its cost, and make Hypothesis follow a case with near copies.
            source = make_engine_source(
                engine := HypothesisEngine(data.conjecture_data.draw_boolean, self._salt)
            )
            origin = format_origin(self._entry, self._seed, self._index)
            constraints = self._get_constraints(self._index)
            generated = generate_case(self._entry, source, None, origin, MAX_SCALE, constraints)
            if (booleans := tuple(engine.booleans)) not in ratios:
                ratios[booleans] = evaluate(booleans, generated)
            if (ratio := ratios[booleans]) is None:
                hypothesis.reject()
            if ratio > 0:
                hypothesis.target(ratio)

        with suppress(_StopRun, Unsatisfiable):
            test_case()
