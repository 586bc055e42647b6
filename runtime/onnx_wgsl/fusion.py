"""Merges the elementwise maps of a recording into chains, each of which is one dispatch of chain.wgsl.

A map joins the chain that produces its operand if it reads that contiguously. A result is stored only if something
outside the chain reads it. Each step rounds as it does unfused, so fusing changes no result.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx_wgsl.device import Device
from onnx_wgsl.dtypes import encode_words
from onnx_wgsl.launch import GROUP_SIZE, MAP_ENTRIES, get_formats
from onnx_wgsl.linker import Fragment
from onnx_wgsl.recording import Event, Launch, Map, Read, Slot

_MAX_BUFFERS = 8
_MAX_STEPS, _MAX_OPERANDS, _MAX_WALKS = 16, 12, 4  # as in chain.wgsl
_MIN_SINGLE_MAP_SIZE = 1 << 16  # from this size, vectorizing one map justifies a pipeline
_WIDE_TYPES = frozenset({"int64", "uint64"})


class _Operand(NamedTuple):
    slot: Slot
    offset: int
    walk: tuple[int, ...]  # from offset 0; empty for a contiguous operand
    bits: int | None  # of a constant

    @property
    def is_aligned(self) -> bool:
        """Whether every four consecutive elements are one quad of the buffer."""
        stride, _, _, dimension = self.walk[4:8] or (1, 0, 0, 4)
        return stride == 1 and not any(number % 4 for number in (self.offset, dimension, *self.walk[8::4]))


class _Step(NamedTuple):
    launch: Launch
    map: Map
    result: _Operand  # as a later step of the chain would read it
    operands: list[_Operand]


class _Chain:
    def __init__(self, steps: list[_Step], readers: Counter[Slot]) -> None:
        self.steps, self.size = steps, steps[0].map.size
        results, read = [step.result for step in steps], [x for step in steps for x in step.operands]
        internal_reads = Counter(x.slot for x in read)
        self.stored = [x for x in results if readers[x.slot] > internal_reads[x.slot]]
        self.operands = [x for x in dict.fromkeys(read) if x not in results]
        self.loaded = [x for x in self.operands if x.bits is None]
        self.walks = list(dict.fromkeys(x.walk for x in self.loaded if x.walk))

    @property
    def fits(self) -> bool:
        return (
            len(self.loaded) + len(self.stored) <= _MAX_BUFFERS
            and len(self.steps) <= _MAX_STEPS
            and len(self.operands) <= _MAX_OPERANDS
            and len(self.walks) <= _MAX_WALKS
        )

    def create_launch(self, device: Device) -> Launch:
        if len(self.steps) == 1 and self.size < _MIN_SINGLE_MAP_SIZE:
            return self.steps[0].launch
        buffers = [*self.stored, *self.loaded]
        fragments: list[Fragment] = []
        lines = [f"let address{n} = locate_quad({n}u, 4u * i);" for n in range(len(self.walks))]

        def emit_call(function: str, placeholders: dict[str, str], *arguments: str) -> str:
            fragments.append(Fragment("chain_links", function, tuple(placeholders.items())))
            return f"{function}_{len(fragments) - 1}({', '.join(arguments)})"

        def get_slot(x: _Operand) -> dict[str, str]:
            return {"SLOT": str(1 + buffers.index(x))}

        names = {x: f"v{n}" for n, x in enumerate([*self.operands, *(step.result for step in self.steps)])}
        for n, x in enumerate(self.operands):
            word = f"p.operands[{n // 4}][{n % 4}]"
            if x.bits is None:
                address = f"address{self.walks.index(x.walk)}" if x.walk else "sequential"
                value = emit_call(
                    "load_aligned" if x.is_aligned else "load_scattered", get_slot(x), f"{address} + {word}"
                )
            else:
                value = emit_call("load_constant", {}, word)
            lines.append(f"let {names[x]} = {value};")
        for n, step in enumerate(self.steps):
            arguments = [names[x] for x in step.operands]
            value = emit_call(
                MAP_ENTRIES[len(arguments) - 1], step.map.placeholders, f"p.steps[{n}]", *arguments
            )
            lines.append(f"let {names[step.result]} = {value};")
        lines += [f"{emit_call('store', get_slot(x), 'i', names[x])};" for x in self.stored]
        formats = get_formats(device, ((slot, x.slot, False) for slot, x in enumerate(buffers, 1)))
        pipeline = device.get_pipeline("chain", {"BODY": "\n    ".join(lines)}, fragments, formats)
        words, threads = [x.offset if x.bits is None else x.bits for x in self.operands], -(-self.size // 4)
        params = {
            "threads": threads,
            "size": self.size,
            "steps": [step.map.attributes for step in self.steps],
            "operands": [words[start : start + 4] for start in range(0, len(words), 4)],
            "walks": self.walks,
        }
        groups = -(-threads // GROUP_SIZE)
        return Launch(pipeline, [x.slot for x in buffers], pipeline.interface.flatten(params), groups)


def _create_step(launch: Launch) -> _Step | None:
    if launch.map is None or not _WIDE_TYPES.isdisjoint(launch.map.placeholders.values()):
        return None
    operands = []
    for slot, (offset, *walk) in zip(launch.slots[1:], launch.map.walks):
        strides, bits = walk[3::4], None
        if not any(strides) and slot.constant is not None and slot.constant.host is not None:
            bits = int(encode_words(slot.constant.host[offset : offset + 1]).view(np.int32)[0])
        operands.append(_Operand(slot, offset, () if strides in ([], [1]) else (0, *walk), bits))
    return _Step(launch, launch.map, _Operand(launch.slots[0], 0, (), None), operands)


def _get_slots(event: Event) -> Sequence[Slot]:
    return [event.slot] if isinstance(event, Read) else event.slots


def fuse_maps(device: Device, events: Sequence[Event], outputs: Sequence[Slot]) -> Iterator[Event]:
    """A chain stays pending, and may grow, until an event outside it uses one of its results."""
    last_write = {
        slot: position
        for position, event in enumerate(events)
        if isinstance(event, Launch)
        for slot in event.written
    }
    readers = Counter(outputs)
    for event in events:
        readers.update(event.slots[1:] if isinstance(event, Launch) and event.map else _get_slots(event))
    pending: dict[Slot, _Chain] = {}

    def remove_chain(chain: _Chain) -> _Chain:
        for step in chain.steps:
            del pending[step.result.slot]
        return chain

    def flush_chains(slots: Sequence[Slot]) -> Iterator[Launch]:
        return (remove_chain(pending[slot]).create_launch(device) for slot in slots if slot in pending)

    for position, event in enumerate(events):
        is_final = all(last_write.get(slot, 0) <= position for slot in _get_slots(event))
        step = _create_step(event) if is_final and isinstance(event, Launch) else None
        if step is None:
            yield from flush_chains(_get_slots(event))
            yield event
            continue
        for x in step.operands:
            producer = pending.get(x.slot)
            if producer and (
                producer.size != step.map.size or all(x != member.result for member in producer.steps)
            ):
                yield from flush_chains([x.slot])
        chain = _Chain([step], readers)
        for producer in dict.fromkeys(pending[x.slot] for x in step.operands if x.slot in pending):
            merged = _Chain([*remove_chain(producer).steps, *chain.steps], readers)
            if merged.fits:
                chain = merged
            else:
                yield producer.create_launch(device)
        pending.update((member.result.slot, chain) for member in chain.steps)
    yield from flush_chains(outputs)
