"""This project's own executor as a target."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import onnx_wgsl
from conformance.core.dtypes import Array
from conformance.core.version import __version__
from conformance.targets.protocol import Declined, PlacedNode, RunRequest, RunResult, TargetInfo
from onnx_wgsl.registry import load_implementations
from onnx_wgsl.session import download_outputs

load_implementations()  # on import, so that workers forked later share it


class WgslSession:
    cpu_nodes: Sequence[PlacedNode] = ()

    def __init__(self, session: onnx_wgsl.Session) -> None:
        self._session = session

    def run(self, feeds: Mapping[str, Array]) -> Sequence[Array]:
        try:
            return self._session.run(feeds)
        except onnx_wgsl.Unsupported as error:
            raise Declined(str(error)) from None

    def close(self) -> None:
        del self._session


class WgslTarget:
    batch_size = 16
    has_exact_batches = True
    poisons_buffers = True

    def __init__(self, device: onnx_wgsl.Device) -> None:
        self._device = device
        self.info = TargetInfo("wgsl", __version__, device.description)

    def load(self, model: bytes | Path, *, optimize: bool) -> WgslSession:
        try:
            return WgslSession(onnx_wgsl.Session(model, device=self._device, optimize=optimize))
        except onnx_wgsl.Unsupported as error:
            raise Declined(str(error)) from None

    def run_batch(self, requests: Sequence[RunRequest]) -> list[RunResult | None]:
        """Reads all outputs in one round trip, which on a GPU costs more than a small case's kernels."""
        runs = {}
        for index, request in enumerate(requests):
            with suppress(Exception):  # the request runs again alone, which reports it
                session = onnx_wgsl.Session(request.model, device=self._device, optimize=request.optimize)
                runs[index] = session.enqueue(request.feeds)
        results: dict[int, RunResult] = {}
        with suppress(Exception):
            downloaded = download_outputs(self._device, list(runs.values()))
            results = {index: RunResult(outputs, ()) for index, outputs in zip(runs, downloaded)}
        return [results.get(index) for index in range(len(requests))]

    def close(self) -> None:
        pass
