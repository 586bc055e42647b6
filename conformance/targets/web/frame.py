"""A frame of the browser's page that has a WebGPU adapter and executes commands.

A message is the length of a JSON header (4 bytes, little-endian), the header, and the binary parts whose sizes
the header lists.
"""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from websockets.exceptions import ConnectionClosed
from websockets.sync.connection import Connection

from conformance.core.errors import UserError
from conformance.targets.ort_common import simplify_message
from conformance.targets.protocol import ContextLost, Declined, TargetDisconnected, TargetSpec
from conformance.targets.web import relay
from conformance.targets.web.browser import Browser, list_gpu_flag_sets
from conformance.targets.web.server import CONNECT_TIMEOUT_SECONDS, PageServer

MAX_MESSAGE_BYTES = 2**31 - 2**22  # an ArrayBuffer's limit
_GPU_TIMEOUT_SECONDS = 20


class CommandError(RuntimeError):
    """A command threw in the frame."""

    def __init__(self, reply: dict[str, Any]) -> None:
        super().__init__(simplify_message(reply["error"]))
        self.is_fatal: bool = reply["fatal"]  # the runtime's state is corrupt
        self.placement_log: list[str] = reply["placement"]


class Frame:
    """Owns the server and the browser, unless the user started the browser."""

    def __init__(self, spec: TargetSpec, build_directory: Path | None) -> None:
        self.reload_count = 0
        self._adapter_filter = "" if "adapter" in spec.prepared else spec.adapter or ""
        self._open_connection: Callable[[], Connection]
        self._resources = ExitStack()
        self._is_launched = "relay_url" not in spec.prepared
        if not self._is_launched:
            self._open_connection = partial(relay.connect_to_relay, spec.prepared["relay_url"])
            try:
                details = self._connect()
            except CommandError as error:
                self.close()
                raise UserError(str(error)) from None
        else:
            details = self._launch_browser(spec, build_directory)
        self.adapter: str = spec.prepared.get("adapter") or details["adapter"] or "an unnamed adapter"
        self.features: tuple[str, ...] = tuple(details["features"])
        self.browser: str = details["browser"]

    def _launch_browser(self, spec: TargetSpec, build_directory: Path | None) -> dict[str, Any]:
        flag_sets = list_gpu_flag_sets(spec.prepared["browser"])
        while True:
            flags = flag_sets.pop(0)
            with ExitStack() as resources:
                server = resources.enter_context(closing(PageServer()))
                browser = resources.enter_context(closing(Browser(spec.prepared, flags, server.url)))
                deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS
                while not server.wait_for_page(0.1):
                    browser.check_running()
                    if time.monotonic() > deadline:
                        raise UserError(
                            f"the browser did not open the page within {CONNECT_TIMEOUT_SECONDS} s"
                        )
                self._open_connection = partial(server.open_frame, server.add_build(build_directory))
                try:
                    details = self._connect(_GPU_TIMEOUT_SECONDS if flag_sets else None)
                except TimeoutError:  # with a broken GPU driver, `requestAdapter` never settles
                    del flag_sets[:-1]
                    continue
                except (CommandError, ContextLost) as error:
                    if flag_sets:
                        continue
                    raise UserError(str(error)) from None
                if details["isFallback"] and not self._adapter_filter and len(flag_sets) > 1:
                    continue  # the next flags may unblock the GPU
                self._resources = resources.pop_all()
                return details

    def _connect(self, timeout: float | None = None) -> dict[str, Any]:
        self._connection = self._open_connection()
        self.send("selectAdapter", nameFilter=self._adapter_filter, hideExperimental=self._is_launched)
        return self.receive(timeout)[0]

    def send(self, command: str, parts: Sequence[bytes] = (), **arguments: Any) -> None:
        sizes = [len(part) for part in parts]
        if sum(sizes) > MAX_MESSAGE_BYTES:
            raise Declined("a browser cannot hold a model or a set of inputs larger than 2 GiB")
        header = json.dumps({"command": command, **arguments, "sizes": sizes}).encode()
        with suppress(ConnectionClosed):  # `receive` reports it
            self._connection.send(b"".join([len(header).to_bytes(4, "little"), header, *parts]))

    def receive(self, timeout: float | None = None) -> tuple[dict[str, Any], list[memoryview]]:
        """The reply to the oldest command that has one outstanding."""
        try:
            message = memoryview(self._connection.recv(timeout, decode=False))
        except ConnectionClosed as closed:
            if closed.rcvd and closed.rcvd.code == relay.TAB_CLOSED_CODE:
                raise TargetDisconnected(relay.TAB_CLOSED_MESSAGE) from None
            raise ContextLost("the browser's page terminated") from None
        header_end = 4 + int.from_bytes(message[:4], "little")
        reply = json.loads(bytes(message[4:header_end]))
        if reply.get("deviceLoss"):
            raise ContextLost(f"the GPU device was lost: {simplify_message(reply['deviceLoss'])}")
        if "error" in reply:
            raise CommandError(reply)
        offsets = accumulate(reply["sizes"], initial=header_end)
        return reply, [message[start:end] for start, end in pairwise(offsets)]

    def call(
        self, command: str, parts: Sequence[bytes] = (), **arguments: Any
    ) -> tuple[dict[str, Any], list[memoryview]]:
        self.send(command, parts, **arguments)
        return self.receive()

    def reload(self) -> None:
        self.reload_count += 1
        self._connection.close()
        self._connect()

    def close(self) -> None:
        self._resources.close()
        self._connection.close()
