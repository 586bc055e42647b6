"""The loopback server. It serves the page and a build's files, and has the page open frames.

Every path starts with a random token. `index.html` connects to `control`, on which it is told to open a frame.
Each frame holds one instance of the runtime, connects to `socket`, and removes itself when that closes.
"""

import itertools
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.sync.connection import Connection
from websockets.sync.server import ServerConnection, serve

from conformance.core.errors import UserError
from conformance.targets.protocol import ContextLost

SILENT_LOGGER = logging.Logger(__name__, logging.CRITICAL)
CONNECT_TIMEOUT_SECONDS = 120

_SITE_DIRECTORY = Path(__file__).with_name("site")
_CONTENT_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".mjs": "text/javascript; charset=utf-8",
    ".wasm": "application/wasm",
}
_CONTENT_SECURITY_POLICY = "default-src 'self' blob: data: 'unsafe-eval'"


class PageServer:
    def __init__(self, port: int = 0) -> None:
        self._token = secrets.token_urlsafe()  # other users of the machine can reach the port
        self._files: dict[str, Path] = {}  # by the path after the token, as are the socket handlers
        self.socket_handlers: dict[str, Callable[[ServerConnection], None]] = {"control": self._handle_page}
        self._page: ServerConnection | None = None
        self._page_connected = threading.Event()
        self.page_closed = threading.Event()
        self._ids = itertools.count()
        self._add_files("", _SITE_DIRECTORY)
        try:
            self._server = serve(
                lambda connection: self.socket_handlers[self._parse_path(connection.request)[1]](connection),
                "127.0.0.1",
                port,
                process_request=self._respond,
                compression=None,
                max_size=None,
                open_timeout=None,
                ping_interval=None,
                close_timeout=None,  # a timeout would truncate a large file on a busy machine
                logger=SILENT_LOGGER,
            )
        except (OSError, OverflowError) as error:
            raise UserError(f"cannot listen on 127.0.0.1:{port} ({error}); choose another --port") from None
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}/{self._token}/"

    def _add_files(self, prefix: str, directory: Path) -> None:
        self._files |= {
            prefix + file.name: file for file in directory.iterdir() if file.suffix in _CONTENT_TYPES
        }

    def add_build(self, directory: Path | None) -> str:
        """Serves the scripts and WebAssembly in `directory`. Returns the prefix to give to `open_frame`."""
        prefix = f"build-{next(self._ids)}/"
        for each in filter(None, (directory, _SITE_DIRECTORY)):
            self._add_files(prefix, each)
        return prefix

    @staticmethod
    def _parse_path(request: Request | None) -> tuple[str, str]:
        """The token and the rest."""
        assert request
        token, _, path = request.path.partition("?")[0].removeprefix("/").partition("/")
        return token, path

    def _respond(self, connection: ServerConnection, request: Request) -> Response | None:
        token, path = self._parse_path(request)
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return connection.respond(HTTPStatus.FORBIDDEN, "Open the whole URL that conformance printed.\n")
        if path in self.socket_handlers:
            return None
        if not (file := self._files.get(path or "index.html")):
            return connection.respond(HTTPStatus.NOT_FOUND, "")
        body = file.read_bytes()
        headers = {
            "Content-Type": _CONTENT_TYPES[file.suffix],
            "Content-Length": str(len(body)),
            "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
            "Cache-Control": "no-store",
            "Referrer-Policy": "no-referrer",
            "Connection": "close",
        }
        return Response(HTTPStatus.OK, "OK", Headers(headers), body)

    def _handle_page(self, connection: ServerConnection) -> None:
        if self._page_connected.is_set():
            connection.close(reason="Another tab is the target of this run.")
            return
        self._page = connection
        self._page_connected.set()
        _wait_until_closed(connection)
        self.page_closed.set()

    def wait_for_page(self, timeout: float) -> bool:
        return self._page_connected.wait(timeout)

    def open_frame(self, prefix: str) -> Connection:
        """Raises `ContextLost` if the page is closed or does not respond."""
        assert self._page
        frame_id = next(self._ids)
        connections: queue.SimpleQueue[Connection] = queue.SimpleQueue()

        def handle_frame(connection: ServerConnection) -> None:
            del self.socket_handlers[f"{prefix}socket-{frame_id}"]
            connections.put(connection)
            _wait_until_closed(connection)

        self.socket_handlers[f"{prefix}socket-{frame_id}"] = handle_frame
        with suppress(ConnectionClosed):
            self._page.send(f"{prefix}frame.html?socket-{frame_id}")
        deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS
        while not self.page_closed.is_set() and time.monotonic() < deadline:
            with suppress(queue.Empty):
                return connections.get(timeout=0.2)
        raise ContextLost("the browser's page is closed or does not respond")

    def close(self) -> None:
        self._server.shutdown()


def _wait_until_closed(connection: ServerConnection) -> None:
    """The server closes a connection when its handler returns."""
    connection.recv_events_thread.join()
