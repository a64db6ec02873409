"""Serves the HTML report on the loopback interface, and rebuilds its data as a run progresses."""

import hashlib
import logging
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from msgspec import Struct

from tunecli.analysis.html_report import render_page
from tunecli.analysis.ranking import Ranking
from tunecli.analysis.records import AnalysisWarning
from tunecli.analysis.report_data import build_report_data, serialize_report_data
from tunecli.analysis.report_trials import TrialDetailReader
from tunecli.model.errors import TuneError

logger = logging.getLogger(__name__)

_ADDRESS = "127.0.0.1"
#: Rejecting other names prevents DNS rebinding. Any port matches, since an SSH tunnel changes it.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_MIN_REBUILD_INTERVAL_S = 1.0
#: The interval is at least this multiple of the last rebuild's CPU time, to leave CPU for trials.
_REBUILD_INTERVAL_FACTOR = 4
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve_report(
    load_ranking: Callable[[], Ranking], filters: Sequence[str] = (), port: int = 0
) -> None:
    """Print the report's URL and serve it until Ctrl-C. The arguments are for `ReportServer`."""
    # Each rebuild would repeat the warnings of the caller's first analysis.
    with (
        warnings.catch_warnings(action="ignore", category=AnalysisWarning),
        ReportServer(load_ranking, filters, port) as server,
        suppress(KeyboardInterrupt),
    ):
        print(f"Serving the report at {server.url} (Ctrl-C to stop)", file=sys.stderr, flush=True)
        server.serve_forever()


class _Snapshot(Struct, frozen=True):
    title: str
    serialized_data: str
    etag: str


class ReportServer(ThreadingTCPServer):
    """Serves the report at `url` while `serve_forever` runs. Use it as a context manager.

    Args:
        load_ranking: Reads the experiment and returns its current ranking. It is called only on a
            request, and never concurrently.
        filters: The `--filter` expressions that `load_ranking` applies, for the page's header.
        port: The TCP port, or 0 for a free one.

    Raises:
        TuneError: If `port` cannot be bound, or the first call of `load_ranking` raises it.
    """

    allow_reuse_address = True
    daemon_threads = True

    def __init__(
        self, load_ranking: Callable[[], Ranking], filters: Sequence[str] = (), port: int = 0
    ) -> None:
        self._load_ranking = load_ranking
        self._filters = filters
        self._detail_reader = TrialDetailReader()
        self._lock = threading.Lock()
        try:
            super().__init__((_ADDRESS, port), _RequestHandler)
        except OSError as error:
            raise TuneError(
                f"Cannot listen on port {port}: {error.strerror}. Pass another --port, or omit it."
            ) from error
        try:
            self._snapshot = self._build_snapshot()
        except BaseException:
            self.server_close()
            raise
        self._expiry_time = time.monotonic() + _MIN_REBUILD_INTERVAL_S

    @property
    def url(self) -> str:
        """The address of the page."""
        return f"http://{_ADDRESS}:{self.server_address[1]}/"

    def get_snapshot(self) -> _Snapshot:
        """Return the report's data, rebuilt if it has expired. Errors of the rebuild propagate."""
        with self._lock:
            if time.monotonic() >= self._expiry_time:
                start_time = time.thread_time()
                self._snapshot = self._build_snapshot()
                interval = _REBUILD_INTERVAL_FACTOR * (time.thread_time() - start_time)
                self._expiry_time = time.monotonic() + max(interval, _MIN_REBUILD_INTERVAL_S)
            return self._snapshot

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Print the current exception, unless the browser merely closed its connection."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def _build_snapshot(self) -> _Snapshot:
        ranking = self._load_ranking()
        data = build_report_data(ranking, self._filters, detail_reader=self._detail_reader)
        serialized_data = serialize_report_data(data)
        digest = hashlib.sha256(serialized_data.encode()).hexdigest()
        return _Snapshot(data["title"], serialized_data, f'"{digest}"')


class _RequestHandler(BaseHTTPRequestHandler):
    """Answers GET for the page and its data. The base class rejects every other method."""

    server: ReportServer

    def do_GET(self) -> None:
        if not _LOOPBACK_HOST.fullmatch(self.headers.get("Host", "")):
            self._send(HTTPStatus.FORBIDDEN, b"The Host header must be localhost or 127.0.0.1.")
            return
        path = self.path.partition("?")[0]
        if path not in ("/", "/data.json"):
            self._send(HTTPStatus.NOT_FOUND, b"The report is at /.")
            return
        try:
            snapshot = self.server.get_snapshot()
        except (TuneError, OSError) as error:
            self._send(HTTPStatus.SERVICE_UNAVAILABLE, str(error).encode(errors="replace"))
            return
        if path == "/":
            page = render_page(snapshot.title, snapshot.serialized_data, snapshot.etag)
            self._send(HTTPStatus.OK, page, "text/html")
        elif self.headers.get("If-None-Match") == snapshot.etag:
            self._send(HTTPStatus.NOT_MODIFIED, b"", etag=snapshot.etag)
        else:
            body = snapshot.serialized_data.encode()
            self._send(HTTPStatus.OK, body, "application/json", snapshot.etag)

    def log_message(self, format: str, *args: Any) -> None:
        logger.debug("Report server: %r", format % args)

    def _send(
        self, status: HTTPStatus, body: bytes, content_type: str = "text/plain", etag: str = ""
    ) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        if etag:
            self.send_header("ETag", etag)
        for name, value in _RESPONSE_HEADERS.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
