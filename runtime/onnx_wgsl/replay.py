"""Runs a recording again, for any input shapes that its trace accepts. Constant subexpressions are left out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnx_wgsl.buffers import Buffer
from onnx_wgsl.commands import Dispatch
from onnx_wgsl.device import Device, compute_grid, pad_params
from onnx_wgsl.dtypes import Array, DType, count_bytes, decode_words, encode_words
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.fusion import fuse_maps
from onnx_wgsl.layout import Shape
from onnx_wgsl.recording import Event, Launch, Read, Recording, Slot
from onnx_wgsl.storage import Storage, check_guard_words
from onnx_wgsl.symbolic import get_value, is_symbol, resolve
from onnx_wgsl.tensor import DeviceArray


class Output(NamedTuple):
    slot: Slot
    dtype: DType
    shape: Shape
    stays_on_device: bool


class Diverged(Exception):
    """The values of the inputs take the graph along another path than the recorded one."""


@dataclass(slots=True)
class _Allocation:
    """A buffer that the replay owns. `slots` have the same size class, and use it one after the other."""

    size_register: int
    slots: list[Slot]
    storage: Storage | None = None


class Replay:
    """Plans its buffers and dispatches at the first run. Later runs update only what depends on the shapes."""

    def __init__(
        self, device: Device, recording: Recording, outputs: Sequence[Output], *, optimize: bool
    ) -> None:
        self.trace, self._inspections = recording.trace, recording.inspections
        self._device, self._outputs, self._optimize = device, outputs, optimize
        self._events = _find_live_events(recording.events, outputs)
        self._is_planned = False
        self._buffers: dict[Slot, Buffer] = {}
        self._dispatches: list[Dispatch] = []
        self._capacities: dict[int, int] = {}  # the bytes allocated for each size register

    def run(self, feeds: Mapping[str, Any], dimensions: list[int]) -> list[Any] | None:
        """Returns None if the trace rejects `dimensions`, which are those of all `feeds`. May raise `Diverged`."""
        if not self._is_planned:
            if self.trace.evaluate(dimensions) is None:
                return None
            self._plan(feeds)  # adds registers and guards
        if (registers := self.trace.evaluate(dimensions)) is None:
            return None
        for source, function, numbers, result in self._inspections:
            flat = feeds[source].reshape(-1) if isinstance(source, str) else source
            try:
                if function(flat, *resolve(numbers, registers)) != result:
                    raise Diverged
            except InvalidInput:
                return None  # the interpreter raises it again, with the name of the node
        device, buffers = self._device, self._buffers
        if any(registers[register] > capacity for register, capacity in self._capacities.items()):
            self._allocate(registers)
        exported = {
            slot: Storage(registers[size], None, slot.packed) for slot, size in self._exported.items()
        }
        for slot, storage in exported.items():
            buffers[slot] = storage.buffer
        for slot in self._device_feeds:
            buffers[slot] = feeds[slot.feed or ""].storage.buffer
        for slot in self._uploads:
            contents = _generate_contents(slot.source, registers) if slot.source else feeds[slot.feed or ""]
            device.write(buffers[slot], encode_words(contents, slot.packed))
        self._update_dispatches(registers)
        start = 0
        for end, read in self._blocking_reads:
            device.enqueue(self._dispatches[start:end])
            _verify_reads([read], device.read([self._get_range(read)]), registers)
            start = end
        device.enqueue(self._dispatches[start:])
        return self._collect_outputs(exported, registers)

    def _get_range(self, read: Read) -> tuple[Buffer, int, int]:
        return self._buffers[read.slot], 0, count_bytes([len(read.values)], read.dtype, read.slot.packed)

    def _collect_outputs(self, exported: Mapping[Slot, Storage], registers: list[int]) -> list[Any]:
        """Reads the predicted values, the host outputs and their guard words in one round trip."""
        shapes = [tuple(resolve(output.shape, registers)) for output in self._outputs]
        ranges = [self._get_range(read) for read in self._predicted_reads]
        guard_ranges = []
        for (slot, dtype, _, stays_on_device), shape in zip(self._outputs, shapes):
            if not stays_on_device:
                buffer = self._buffers[slot]
                ranges.append((buffer, 0, count_bytes(shape, dtype, slot.packed)))
                # A chain writes whole quads. After a change of shape, the guard word may hold an earlier output.
                if (
                    self._device.poison
                    and not is_symbol(slot.nbytes)
                    and (end := -(-slot.nbytes // 16) * 16) < buffer.size
                ):
                    guard_ranges.append((buffer, end, 4))
        device_arrays = [
            stays_on_device and DeviceArray(self._device, slot.constant or exported[slot], dtype, shape)
            for (slot, dtype, _, stays_on_device), shape in zip(self._outputs, shapes)
        ]
        parts = self._device.read(ranges + guard_ranges)
        _verify_reads(self._predicted_reads, parts, registers)
        check_guard_words(parts[len(ranges) :])
        words = iter(parts[len(self._predicted_reads) :])
        return [
            device_array or decode_words(next(words), output.dtype, shape, output.slot.packed)
            for device_array, output, shape in zip(device_arrays, self._outputs, shapes)
        ]

    def _plan(self, feeds: Mapping[str, Any]) -> None:
        if self._optimize:
            self._events = list(fuse_maps(self._device, self._events, [x.slot for x in self._outputs]))
        self._launches: list[Launch] = []
        self._blocking_reads: list[tuple[int, Read]] = []  # each after that many launches
        self._predicted_reads: list[Read] = []  # expected to hold, so they are verified at the end
        checked: set[tuple[object, ...]] = set()  # each layer of a model may read the same parameter
        for event in self._events:
            if isinstance(event, Launch):
                self._launches.append(event)
                continue
            key = (event.slot, event.dtype, *(getattr(value, "register", None) for value in event.values))
            if key in checked:
                continue
            checked.add(key)
            if any(map(is_symbol, event.values)):
                self._predicted_reads.append(event)
            else:
                self._blocking_reads.append((len(self._launches), event))
        self._plan_buffers(feeds)
        self._plan_params()
        external = {*self._exported, *self._device_feeds}
        self._varying_launches = [
            index
            for index, launch in enumerate(self._launches)
            if is_symbol(launch.workgroups) or not external.isdisjoint(launch.slots)
        ]
        self._is_planned = True

    def _plan_buffers(self, feeds: Mapping[str, Any]) -> None:
        """A buffer passes to another slot after its last use. Uploads precede all dispatches, so they share none."""
        get_register = self.trace.get_register
        uses = [event.slots if isinstance(event, Launch) else [event.slot] for event in self._events]
        uses.append([x.slot for x in self._outputs] + [read.slot for read in self._predicted_reads])
        last_use = {slot: position for position, slots in enumerate(uses) for slot in slots}
        self._exported = {
            x.slot: get_register(x.slot.nbytes)
            for x in self._outputs
            if x.stays_on_device and not x.slot.constant
        }
        self._device_feeds = [
            slot for slot in last_use if slot.feed is not None and isinstance(feeds[slot.feed], DeviceArray)
        ]
        self._buffers = {slot: slot.constant.buffer for slot in last_use if slot.constant}
        unowned = {*self._exported, *self._device_feeds, *self._buffers}
        self._uploads = [
            slot for slot in last_use if (slot.feed is not None or slot.source) and slot not in unowned
        ]
        unshared = {*self._uploads, *(uses[-1] if self._device.poison else ())}
        assigned: dict[Slot, _Allocation] = {}
        free: defaultdict[int, list[_Allocation]] = defaultdict(list)
        self._allocations: list[_Allocation] = []
        for position, slots in enumerate(uses):
            owned = [slot for slot in dict.fromkeys(slots) if slot not in unowned]
            for slot in owned:
                if slot not in assigned:
                    size = get_register(
                        slot.nbytes if is_symbol(slot.nbytes) else self._device.get_capacity(slot.nbytes)
                    )
                    if not free[size] or slot in unshared:
                        self._allocations.append(_Allocation(size, []))
                        free[size].append(self._allocations[-1])
                    assigned[slot] = free[size].pop()
                    assigned[slot].slots.append(slot)
            for slot in owned:
                if last_use[slot] == position:
                    free[assigned[slot].size_register].append(assigned[slot])
        self._capacities = {allocation.size_register: -1 for allocation in self._allocations}

    def _plan_params(self) -> None:
        """Lays out all uniforms in one buffer, those with symbols first, and lists the words to update."""
        self._offsets = [0] * len(self._launches)
        patches: dict[bool, list[tuple[int, int]]] = {False: [], True: []}  # by whether the word is a float
        contents, symbolic_size = bytearray(), 0
        is_static = [not any(map(is_symbol, launch.params)) for launch in self._launches]
        for index in sorted(range(len(self._launches)), key=is_static.__getitem__):
            params, interface = self._launches[index].params, self._launches[index].pipeline.interface
            self._offsets[index] = len(contents)
            for word, (value, code) in enumerate(zip(params, interface.codes), len(contents) // 4):
                if is_symbol(value):
                    patches[code == "f"].append((word, value.register))
            contents += pad_params(interface.pack(map(get_value, params)))
            symbolic_size = symbolic_size if is_static[index] else len(contents)
        self._params_buffer = self._device.create_params_buffer(bytes(contents))
        self._symbolic_params = contents[:symbolic_size]
        self._patches = []
        for is_float, pairs in patches.items():
            if pairs:
                positions, registers = np.transpose(pairs)
                distinct, selection = np.unique(registers, return_inverse=True)
                words = np.frombuffer(self._symbolic_params, np.float32 if is_float else np.int32)
                self._patches.append((words, positions, distinct.tolist(), selection))

    def _allocate(self, registers: list[int]) -> None:
        """Replaces the buffers that are too small, which invalidates the bind groups."""
        self._device.submit()  # so that no buffer from the pool has pending dispatches
        for allocation in self._allocations:
            size = registers[allocation.size_register]
            if size > self._capacities[allocation.size_register]:
                allocation.storage = Storage(size)
                self._buffers.update(dict.fromkeys(allocation.slots, allocation.storage.buffer))
        self._capacities = {
            allocation.size_register: self._buffers[allocation.slots[0]].size
            for allocation in self._allocations
        }
        self._dispatches = []

    def _update_dispatches(self, registers: list[int]) -> None:
        for words, positions, distinct, selection in self._patches:
            words[positions] = np.array([registers[register] for register in distinct])[selection]
        self._device.commands.write(self._params_buffer, self._symbolic_params)
        if not self._dispatches:
            self._dispatches = [
                self._create_dispatch(index, registers) for index in range(len(self._launches))
            ]
            return
        for index in self._varying_launches:
            self._dispatches[index] = self._create_dispatch(index, registers)

    def _create_dispatch(self, index: int, registers: list[int]) -> Dispatch:
        pipeline, slots, _, workgroups, _ = self._launches[index]
        group = self._device.get_bind_group(
            pipeline, [self._buffers[slot] for slot in slots], self._params_buffer
        )
        return Dispatch(
            pipeline.handle, group, self._offsets[index], compute_grid(*resolve([workgroups], registers))
        )


def _generate_contents(source: Storage, registers: list[int]) -> Array:
    if source.generate is not None:
        return source.generate()
    assert source.symbols is not None and source.host is not None
    return np.array(resolve(source.symbols, registers)).astype(source.host.dtype)


def _verify_reads(reads: Sequence[Read], parts: Sequence[Array], registers: list[int]) -> None:
    for (slot, dtype, values), words in zip(reads, parts):
        if decode_words(words, dtype, [len(values)], slot.packed).tolist() != resolve(values, registers):
            raise Diverged


def _find_live_events(events: Sequence[Event], outputs: Sequence[Output]) -> list[Event]:
    """Returns the events that are not constant, and that an output or the host depends on."""
    launches = [event for event in events if isinstance(event, Launch)]
    # A slot can stop being constant after a launch has used it. That launch's results are then not constant either.
    while stale := [
        slot
        for launch in launches
        if any(slot.constant is None for slot in launch.slots)
        for slot in launch.written
        if slot.constant is not None
    ]:
        for slot in stale:
            slot.constant = None
    needed = {output.slot for output in outputs}
    live: list[Event] = []
    for event in reversed(events):
        if isinstance(event, Read):
            if event.slot.constant is None:
                needed.add(event.slot)
                live.append(event)
        elif any(slot.constant is None and slot in needed for slot in event.written):
            needed.update(event.slots)
            live.append(event)
    return live[::-1]
