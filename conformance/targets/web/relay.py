"""`--browser none`: the main process runs the server, and relays each worker's messages to a frame.

The URL and the user's tab therefore stay valid when a worker is replaced or another build is tested.
"""

import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import connect
from websockets.sync.connection import Connection

from conformance.targets.protocol import ContextLost, TargetDisconnected
from conformance.targets.web.server import SILENT_LOGGER, PageServer

TAB_CLOSED_CODE = 4000  # a WebSocket close code in the range for applications
TAB_CLOSED_MESSAGE = "the browser tab was closed or stopped responding"

_servers: dict[int, PageServer] = {}  # by the requested port


def wait_for_browser(port: int, build_directory: Path) -> str:
    """Prints the page's URL on the first call, and blocks until a browser opens it. Returns a relay's URL."""
    if port not in _servers:
        _servers[port] = PageServer(port)
        print(
            f"Open this URL in the browser to test, and keep its tab visible:\n{_servers[port].url}",
            file=sys.stderr,
            flush=True,
        )
    server = _servers[port]
    if server.page_closed.is_set():
        _servers.pop(port).close()
        raise TargetDisconnected(TAB_CLOSED_MESSAGE)
    while not server.wait_for_page(0.2):  # on Windows, Ctrl-C does not interrupt a wait
        pass
    prefix = server.add_build(build_directory)
    server.socket_handlers[f"{prefix}relay"] = partial(_relay_to_frame, server, prefix)
    return f"{server.url.replace('http', 'ws', 1)}{prefix}relay"


def _forward_messages(source: Connection, destination: Connection) -> None:
    with suppress(ConnectionClosed):
        for message in source:
            destination.send(message)


def _relay_to_frame(server: PageServer, prefix: str, worker: Connection) -> None:
    try:
        frame = server.open_frame(prefix)
    except ContextLost:
        worker.close(TAB_CLOSED_CODE)
        return

    def forward_replies() -> None:
        _forward_messages(frame, worker)
        if server.page_closed.wait(2):  # a tab's connections close in any order
            worker.close(TAB_CLOSED_CODE)
        worker.close()

    threading.Thread(target=forward_replies, daemon=True).start()
    with frame:
        _forward_messages(worker, frame)
        for _ in worker:  # after a failed send, until `forward_replies` has chosen the close code
            pass


def connect_to_relay(url: str) -> Connection:
    """Opens a new frame in the user's tab."""
    try:
        return connect(
            url, proxy=None, compression=None, max_size=None, ping_interval=None, logger=SILENT_LOGGER
        )
    except (OSError, WebSocketException):
        raise TargetDisconnected(TAB_CLOSED_MESSAGE) from None
