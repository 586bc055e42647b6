"""Decides whether a run is replayed, recorded or only interpreted."""

from collections.abc import Mapping
from typing import Any

from onnx_wgsl.device import Device
from onnx_wgsl.graph import Graph
from onnx_wgsl.layout import Shape
from onnx_wgsl.recording import Recording
from onnx_wgsl.replay import Diverged, Output, Replay
from onnx_wgsl.symbolic import Trace
from onnx_wgsl.tensor import DeviceArray, Tensor
from onnx_wgsl.values import export_values, import_tensor, import_value, prepare_output

_MIN_STEPS_TO_RECORD = 16  # a smaller graph is recorded from its second run
_MAX_REPLAYS = 8
_MAX_MISSES = 3  # consecutive replays that diverged
_RECORDING_INTERVAL = 16  # in runs, after that many misses


class ReplayCache:
    """The first recording has constant shapes. Dimensions that then change are symbolic in later recordings.

    Shapes that repeat get a constant recording again, since it leaves out the shape arithmetic.
    """

    def __init__(self, graph: Graph, device: Device, *, optimize: bool) -> None:
        self._graph, self._device, self._optimize = graph, device, optimize
        self._replays: list[tuple[object, Replay]] = []  # by input types, most recently used first
        self._previous_shapes: dict[str, Shape] | None = None
        self._varying_axes: set[tuple[str, int]] = set()
        self._miss_count = 0
        self.supports_symbols = True

    def enqueue(self, feeds: Mapping[str, Any]) -> list[Any]:
        return self._graph.run({name: import_value(value) for name, value in feeds.items()})

    def interpret(self, feeds: Mapping[str, Any], on_device: frozenset[str]) -> list[Any]:
        return export_values(self.enqueue(feeds), [name in on_device for name in self._graph.outputs])

    def run(self, feeds: Mapping[str, Any], on_device: frozenset[str]) -> list[Any]:
        """`feeds` are arrays or device arrays. `on_device` names the outputs that are not downloaded."""
        shapes = {name: x.shape for name, x in feeds.items()}
        previous_shapes, self._previous_shapes = self._previous_shapes, shapes
        is_repeat = shapes == previous_shapes
        dimensions = [dimension for shape in shapes.values() for dimension in shape]
        types = [
            (name, x.dtype, len(x.shape), type(x) is DeviceArray and (x.storage.packed,))
            for name, x in feeds.items()
        ]
        signature = (on_device, types)
        for index, (key, replay) in enumerate(self._replays):
            if (is_repeat and replay.trace.is_symbolic) or key != signature:
                continue
            try:
                outputs = replay.run(feeds, dimensions)
            except Diverged:
                del self._replays[index]
                self._miss_count += self._miss_count < _MAX_MISSES
                break
            if outputs is not None:
                self._replays.insert(0, self._replays.pop(index))
                self._miss_count = 0
                return outputs
        self._miss_count += self._miss_count >= _MAX_MISSES
        for name, shape in shapes.items():
            pairs = enumerate(zip(shape, (previous_shapes or {}).get(name, ())))
            self._varying_axes.update((name, axis) for axis, (new, old) in pairs if new != old)
        is_paused = self._miss_count >= _MAX_MISSES and self._miss_count % _RECORDING_INTERVAL
        if is_paused or (previous_shapes is None and len(self._graph.steps) < _MIN_STEPS_TO_RECORD):
            return self.interpret(feeds, on_device)
        if self.supports_symbols and self._varying_axes and not is_repeat:
            try:
                return self._record(signature, feeds, on_device, self._varying_axes)
            except TypeError:  # an operator passed a symbol to code that takes only a real `int`
                self.supports_symbols = False
        return self._record(signature, feeds, on_device, set())

    def _record(
        self,
        signature: object,
        feeds: Mapping[str, Any],
        on_device: frozenset[str],
        varying_axes: set[tuple[str, int]],
    ) -> list[Any]:
        trace = Trace()
        shapes = {
            name: tuple(
                trace.add_input(n, varies=(name, axis) in varying_axes) for axis, n in enumerate(x.shape)
            )
            for name, x in feeds.items()
        }
        inputs = {name: import_tensor(x, shapes[name]) for name, x in feeds.items()}
        recording = Recording(trace, {name: x.storage for name, x in inputs.items()})
        stays = [name in on_device for name in self._graph.outputs]
        with recording.activate():
            results = self._graph.run(inputs)
            if not all(isinstance(x, Tensor) for x in results):
                return export_values(results, stays)
            results = list(map(prepare_output, results, stays))
            outputs = [
                Output(recording.get_slot(x.storage), x.dtype, x.shape, stay)
                for x, stay in zip(results, stays)
            ]
        if not recording.has_overflowed:
            replay = Replay(self._device, recording, outputs, optimize=self._optimize)
            self._replays = [(signature, replay), *self._replays][:_MAX_REPLAYS]
        return export_values(results, stays)
