"""What the stand-ins have in common: a threaded server, its faults, and a bucket that is a dict."""

from __future__ import annotations

import base64
import bisect
import contextlib
import email.utils
import json
import re
import ssl
import threading
from collections.abc import Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

MODIFIED = email.utils.formatdate(1_700_000_000, usegmt=True)


class Blob(NamedTuple):
    data: bytes
    generation: int
    metadata: Mapping[str, str]
    #: Its Content-Encoding, or "".
    encoding: str


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Cloud

    def handle(self) -> None:
        self.server.connections.add(self)
        try:
            with contextlib.suppress(OSError):  # a client may hang up whenever it likes
                super().handle()
        finally:
            self.server.connections.remove(self)

    def do_GET(self) -> None:
        cloud = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        cloud.requests.append(f"{self.command} {self.path}")
        url = urlsplit(self.path)
        self.fault = next(cloud.faults, None)
        if self.fault == "stall":
            cloud.has_ended.wait()
        if self.fault in ("hang up", "stall"):
            self.close_connection = True
        elif isinstance(self.fault, int):
            cloud.refuse(self, self.fault)
        else:
            cloud.answer(self, url.path, dict(parse_qsl(url.query)))

    do_HEAD = do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        pass

    def send(
        self, status: int, body: bytes = b"", headers: Mapping[str, str] = {}, chunked: bool = False
    ) -> None:
        self.send_response(status)
        for name, value in [*headers.items(), *self.server.common_headers]:
            self.send_header(name, value)
        if self.fault == "corrupt" and body:
            body = bytes([body[0] ^ 1]) + body[1:]
        if chunked:
            self.send_header("Transfer-Encoding", "chunked")
            body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        else:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.fault == "truncate":
            body = body[: len(body) // 2]
            self.close_connection = True
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_json(self, value: object, status: int = 200, headers: Mapping[str, str] = {}) -> None:
        self.send(
            status, json.dumps(value).encode(), {"Content-Type": "application/json", **headers}
        )

    def send_data(self, data: bytes, headers: Mapping[str, str]) -> None:
        """All of it, or the range that was asked for. `headers` has the ETag."""
        asked = self.headers.get("x-ms-range", self.headers.get("Range", ""))
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", asked)
        if self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            self.server.refuse(self, 412)
        elif self.headers.get("If-None-Match") == headers["ETag"]:
            self.send(304, b"", headers)
        elif span is None:
            self.send(200, data, headers)
        elif int(span[1]) >= len(data):
            self.server.refuse(self, 416)
        else:
            first = int(span[1])
            last = min(int(span[2] or len(data)), len(data) - 1)
            content_range = f"bytes {first}-{last}/{len(data)}"
            self.send(206, data[first : last + 1], {**headers, "Content-Range": content_range})


class Cloud(ThreadingHTTPServer):
    """A context manager that serves `url`, to a client that is given `options`."""

    request_queue_size = 256
    url: str
    #: The most names in a page of a listing, as at the real service.
    page_size: int
    common_headers: tuple[tuple[str, str], ...] = ()

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.blobs: dict[str, Blob] = {}
        self.requests: list[str] = []
        self.connections: set[Handler] = set()
        #: One item for each request: None to answer it, a status to refuse it with, "hang up",
        #: "stall", "truncate" or "corrupt".
        self.faults: Iterator[int | str | None] = iter(())
        #: How many pages of listings are yet to come with no names, and only a token.
        self.empty_pages = 0
        self.has_ended = threading.Event()
        self._generation = 1_700_000_000_000_000
        self._sorted_keys: list[str] | None = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.has_ended.set()
        self.shutdown()
        self.server_close()

    def put(self, key: str, data: bytes, encoding: str = "", **metadata: str) -> None:
        self._generation += 1
        self.blobs[key] = Blob(data, self._generation, metadata, encoding)
        self._sorted_keys = None

    def delete(self, key: str) -> None:
        del self.blobs[key]
        self._sorted_keys = None

    def page(
        self, prefix: str, start: str, size: int, delimiter: str = "", end: str = ""
    ) -> tuple[list[str], str | None]:
        """Return the names from `start` on, and where the next page starts or None.

        With a delimiter, the keys of each subfolder are one name that ends in it.
        """
        if self.empty_pages > 0:
            self.empty_pages -= 1
            return [], start
        keys = self._sorted_keys
        if keys is None:
            keys = self._sorted_keys = sorted(self.blobs)
        names: list[str] = []
        for index in range(bisect.bisect_left(keys, max(prefix, start)), len(keys)):
            key = keys[index]
            if not key.startswith(prefix) or (end and key >= end):
                break
            name = key
            if delimiter:
                name = prefix + "".join(key[len(prefix) :].partition(delimiter)[:2])
            if names and names[-1] == name:
                continue
            if len(names) == min(size, self.page_size):
                return names, key
            names.append(name)
        return names, None

    def token_for(self, *values: str) -> str:
        """Return an opaque token, unlike any other, from which `values_in` gets the values back."""
        text = json.dumps([len(self.requests), *values])
        return base64.b64encode(text.encode()).decode()

    def values_in(self, token: str) -> list[str]:
        return list(json.loads(base64.b64decode(token))[1:])

    def answer(self, request: Handler, path: str, query: dict[str, str]) -> None:
        raise NotImplementedError

    def refuse(self, request: Handler, status: int) -> None:
        raise NotImplementedError
