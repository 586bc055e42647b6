"""Records the dispatches of a run, so that later runs can skip the graph interpreter."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from onnx_wgsl.device import Pipeline
from onnx_wgsl.dtypes import Array, DType
from onnx_wgsl.storage import Storage
from onnx_wgsl.symbolic import Trace, get_value, is_symbol

_MAX_EVENTS = 50_000
_MAX_CONSTANT_BYTES = 2 << 30

active_recording: ContextVar["Recording | None"] = ContextVar("active_recording", default=None)


@dataclass(eq=False, slots=True)
class Slot:
    """A storage in a recording. A replay retains a constant one, uploads a source, and recomputes the others."""

    nbytes: int
    packed: DType | None
    constant: Storage | None = None
    source: Storage | None = None  # host data that changes between runs
    feed: str | None = None


class Map(NamedTuple):
    """What a launch of the elementwise map computes. Its slots are the result and then the operands."""

    placeholders: dict[str, str]
    size: int
    attributes: tuple[float, float, int]  # alpha, beta and narrow
    walks: list[list[int]]  # one per operand


class Launch(NamedTuple):
    """`params` and `workgroups` may be symbolic."""

    pipeline: Pipeline
    slots: list[Slot]
    params: list[Any]
    workgroups: int
    map: Map | None = None

    @property
    def written(self) -> list[Slot]:
        return [
            slot for slot, binding in zip(self.slots, self.pipeline.interface.bindings) if binding.writable
        ]


class Read(NamedTuple):
    """The host branched on these values from the GPU, so a replay is valid only if it computes the same."""

    slot: Slot
    dtype: DType
    values: list[int]  # a symbol among them is a prediction, which the replay verifies


type Event = Launch | Read


class Inspection(NamedTuple):
    """The host branched on `function` of an input or a constant, so a replay is valid only if that gives `result`."""

    source: str | Array  # the name of the input, or the constant
    function: Callable[..., object]
    numbers: Sequence[int]
    result: object


class Recording:
    def __init__(self, trace: Trace, feeds: Mapping[str, Storage]) -> None:
        self.trace = trace
        self.events: list[Event] = []
        self.inspections: list[Inspection] = []
        self.has_overflowed = False
        self._constant_bytes = 0
        self._slots = WeakKeyDictionary(
            {storage: Slot(storage.nbytes, storage.packed, feed=name) for name, storage in feeds.items()}
        )

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = active_recording.set(self)
        try:
            yield
        finally:
            active_recording.reset(token)
            self._slots.clear()  # a storage and its slot reference each other through this table

    def get_slot(self, storage: Storage) -> Slot:
        if storage not in self._slots:
            slot = self._slots[storage] = Slot(storage.nbytes, storage.packed)
            if storage.symbols is not None or storage.generate is not None:
                slot.source = storage
            elif not (storage.is_transient or is_symbol(storage.nbytes)):
                slot.constant = storage
        return self._slots[storage]

    def add_launch(
        self, pipeline: Pipeline, storages: Iterable[Storage], params: list[Any], workgroups: int
    ) -> None:
        if self.has_overflowed:
            return
        launch = Launch(pipeline, [self.get_slot(storage) for storage in storages], params, workgroups)
        if any(slot.constant is None for slot in launch.slots) or (
            self.trace.is_symbolic and any(map(is_symbol, (workgroups, *params)))
        ):
            for slot in launch.written:
                slot.constant = None
        else:
            self._constant_bytes += sum(slot.nbytes for slot in launch.written)
        self.events.append(launch)
        if len(self.events) > _MAX_EVENTS or self._constant_bytes > _MAX_CONSTANT_BYTES:
            self.has_overflowed = True
            self._slots.clear()
            self.events.clear()

    def annotate_map(self, description: Map) -> None:
        """Marks the last launch as an elementwise map."""
        if self.events and isinstance(launch := self.events[-1], Launch):
            self.events[-1] = launch._replace(map=description)

    def add_read(
        self, storage: Storage, dtype: DType, values: list[int], *, predict: bool = False
    ) -> list[int]:
        """With `predict`, a value that equals a symbol is assumed to be that symbol. Returns the values."""
        if self.has_overflowed:
            return values
        slot = self.get_slot(storage)
        if predict and slot.constant is None:
            values = [self.trace.find_symbol(value) for value in values]
        self.events.append(Read(slot, dtype, values))
        return values.copy()


def inspect_host[Result](storage: Storage, function: Callable[..., Result], *numbers: int) -> Result:
    """Returns `function(storage.host, *numbers)`. This is the only way to branch on it that a replay repeats."""
    assert storage.host is not None
    for symbol in storage.symbols or ():
        int(symbol)  # adds a guard
    result = function(storage.host, *map(get_value, numbers))
    if (recording := active_recording.get()) is not None:
        feed = recording.get_slot(storage).feed
        if feed is not None or any(map(is_symbol, numbers)):
            recording.inspections.append(
                Inspection(storage.host if feed is None else feed, function, numbers, result)
            )
    return result
