"""A pool of GPU buffers, by size class."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

from wgpu import BufferUsage

_USAGE = BufferUsage.STORAGE | BufferUsage.COPY_SRC | BufferUsage.COPY_DST


@lru_cache(256)
def round_to_size_class(nbytes: int) -> int:
    """The classes are powers of two from 256 bytes, with eight steps per doubling above 1 MiB."""
    bits = max(nbytes - 1, 255).bit_length()
    step = 1 << (bits if bits <= 20 else bits - 4)
    return max(-(-nbytes // step), 1) * step


class Buffer:
    """`size` bytes in one WebGPU buffer or, past the binding limit, in several consecutive segments."""

    __slots__ = ("segments", "size")

    def __init__(self, gpu: Any, size: int, segment_bytes: int) -> None:
        self.size = size
        self.segments = [
            gpu.create_buffer(size=min(size - start, segment_bytes), usage=_USAGE)
            for start in range(0, size, segment_bytes)
        ]


class BufferPool:
    """A host write executes before unsubmitted dispatches, so it needs a buffer that none of them uses."""

    def __init__(self, gpu: Any, segment_bytes: int, max_idle_bytes: int) -> None:
        self._gpu, self._segment_bytes, self._max_idle_bytes = gpu, segment_bytes, max_idle_bytes
        self._idle: defaultdict[int, list[Buffer]] = defaultdict(list)
        self._idle_bytes = 0
        # Released since the last submission.
        self._in_flight: defaultdict[int, list[Buffer]] = defaultdict(list)

    def acquire(self, size: int, *, for_host: bool) -> Buffer:
        if not for_host and self._in_flight.get(size):
            return self._in_flight[size].pop()
        if self._idle[size]:
            self._idle_bytes -= size
            return self._idle[size].pop()
        return Buffer(self._gpu, size, self._segment_bytes)

    def release(self, buffer: Buffer) -> None:
        self._in_flight[buffer.size].append(buffer)

    def recycle(self) -> bool:
        """Makes released buffers idle, after a submission. Returns whether any was destroyed to save memory."""
        released, self._in_flight = self._in_flight, defaultdict(list)
        for size, buffers in released.items():
            self._idle[size] += buffers
            self._idle[size].sort(key=id)  # a stable order lets cached bind groups be reused
            self._idle_bytes += size * len(buffers)
        if self._idle_bytes <= self._max_idle_bytes:
            return False
        for size in sorted(self._idle, reverse=True):
            while self._idle_bytes > self._max_idle_bytes and self._idle[size]:
                for segment in self._idle[size].pop().segments:
                    segment.destroy()
                self._idle_bytes -= size
        return True
