"""The memory behind tensors."""

from collections.abc import Callable, Iterable, Sequence

from onnx_wgsl.buffers import Buffer
from onnx_wgsl.device import POISON, Device, active_device
from onnx_wgsl.dtypes import Array, DType, count_bytes, encode_words, get_storage_type
from onnx_wgsl.errors import ShaderError
from onnx_wgsl.symbolic import get_value

_MIN_PACKED_SIZE = 1 << 16  # a smaller tensor would save too little to justify another pipeline


class Storage:
    """Acquires its buffer at first use, and releases it when the last tensor that views it is dropped."""

    __slots__ = (
        "__weakref__",
        "_buffer",
        "_device",
        "_owner",
        "generate",
        "host",
        "is_transient",
        "nbytes",
        "packed",
        "symbols",
    )

    def __init__(self, nbytes: int, host: Array | None = None, packed: DType | None = None) -> None:
        self.nbytes = nbytes
        self.host = host  # the flat contents of an input, a weight or a parameter
        self.packed = packed  # the element type in memory, unless elements are widened
        self.symbols: Sequence[int] | None = None  # `host` as expressions of the input dimensions
        self.generate: Callable[[], Array] | None = None  # gives new contents for each replay
        self.is_transient = False  # a replay recomputes it, although it is constant, to save memory
        self._buffer: Buffer | None = None
        self._device: Device | None = None
        self._owner: Storage | None = None

    @classmethod
    def from_host(cls, array: Array, size: int) -> "Storage":
        """`size` is that of `array`, and may be symbolic."""
        return cls.for_elements(size, array.dtype, array.reshape(-1))

    @classmethod
    def for_elements(cls, size: int, dtype: DType, host: Array | None = None) -> "Storage":
        """Packs a large tensor. A recording that packs one suits every size, so only a small `size` is a guard."""
        packed = get_storage_type(dtype).packed
        if packed is not None and get_value(size) < _MIN_PACKED_SIZE and size < _MIN_PACKED_SIZE:
            packed = None
        return cls(count_bytes([size], dtype, packed), host, packed)

    def create_alias(self, nbytes: int) -> "Storage":
        """Returns the same buffer under a new identity. `nbytes` is this storage's, and may be symbolic."""
        alias = Storage(nbytes, None, self.packed)
        alias._buffer, alias._owner = self.buffer, self
        return alias

    @property
    def is_borrowed(self) -> bool:
        """Whether the contents belong to the caller or to the model."""
        return self.host is not None or self._owner is not None

    @property
    def buffer(self) -> Buffer:
        if self._buffer is None:
            self._device = active_device.get()
            contents = None if self.host is None else encode_words(self.host, self.packed)
            self._buffer = self._device.allocate(get_value(self.nbytes), contents)
        return self._buffer

    def move_to_device(self) -> None:
        """Uploads the contents, and drops the host's copy."""
        self._buffer, self.host = self.buffer, None

    def __del__(self) -> None:
        if self._device is not None and self._buffer is not None:
            self._device.pool.release(self._buffer)


def check_guard_words(parts: Iterable[Array]) -> None:
    """Each of `parts` is the word after the end of a tensor in a poisoned buffer."""
    if any(words[0] != POISON for words in parts):
        raise ShaderError("a kernel wrote past the end of its output")


def read_storages(prefixes: Sequence[tuple[Storage, int]]) -> list[Array]:
    """Reads the given byte count from the start of each storage, in one round trip."""
    device = active_device.get()
    ranges = [(storage.buffer, 0, size) for storage, size in prefixes]
    if device.poison:
        ends = (
            (storage.buffer, get_value(storage.nbytes)) for storage, _ in prefixes if not storage.is_borrowed
        )
        ranges += [(buffer, end, 4) for buffer, end in ends if end < buffer.size]
    parts = device.read(ranges)
    check_guard_words(parts[len(prefixes) :])
    return parts[: len(prefixes)]
