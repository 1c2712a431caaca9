"""Web servers whose answers a test writes, and a field's value without a class around it."""

import contextlib
import json
import re
import sys
import threading
import time
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

#: For a test that is not about workers. Without fork each would cost seconds, so it has none.
WORKERS = 0 if sys.platform == "win32" else 2


class Request(BaseHTTPRequestHandler):
    """What a test's `answer` function is given, to look at the request and to reply."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(types.SimpleNamespace(path=self.path, headers=self.headers))
        self.server.answer(self)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass

    def hold(self):
        """Stay silent until the test calls the server's `release`, or ends."""
        self.server.released.wait()

    def hang_up(self):
        """Close the connection after whatever has been written."""
        self.close_connection = True

    def send(self, status, body=b"", headers=(), chunked=False):
        framing = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": len(body)}
        head = encode_head(status, {**dict(headers), **framing})
        if self.command == "HEAD":
            body = b""
        elif chunked:
            pieces = [body[start : start + 700] for start in range(0, len(body), 700)]
            body = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in [*pieces, b""])
        self.wfile.write(head + body)

    def send_file(self, data, headers=(("ETag", '"1"'),), **options):
        """Send all of `data`, or the range that was asked for."""
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if span is None:
            return self.send(200, data, headers, **options)
        first = int(span[1])
        last = min(int(span[2] or len(data)), len(data) - 1)
        if first >= len(data):
            return self.send(416, b"", {"Content-Range": f"bytes */{len(data)}"})
        headers = {**dict(headers), "Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return self.send(206, data[first : last + 1], headers, **options)

    def send_endlessly(self, start, piece):
        """Send `piece` again and again. The server's `has_run_out` tells if 64 MB were taken."""
        self.hang_up()
        self.wfile.write(start)
        block = piece * max((1 << 16) // len(piece), 1)
        for _ in range((64 << 20) // len(block)):
            self.wfile.write(block)
        self.server.has_run_out = True

    def send_s3_error(self, status, code, headers=()):
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.send(status, body, headers, chunked=True)


def encode_head(status, headers):
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Status\r\n{lines}\r\n".encode()


def s3_listing(objects, token=None):
    """A page with the `(key, size, etag)` of each object, and more to come if it has a token."""
    rows = "".join(
        f"<Contents><Key>{key}</Key><ETag>{etag}</ETag><Size>{size}</Size></Contents>"
        for key, size, etag in objects
    )
    more = f"<IsTruncated>{'false' if token is None else 'true'}</IsTruncated>"
    if token is not None:
        more += f"<NextContinuationToken>{token}</NextContinuationToken>"
    return f"<ListBucketResult>{more}{rows}</ListBucketResult>".encode()


class Server(ThreadingHTTPServer):
    """Calls `answer(request)` for each request, and keeps a list of its `requests`."""

    request_queue_size = 256
    has_run_out = False

    def __init__(self, answer, tls):
        super().__init__(("127.0.0.1", 0), Request)
        self.answer = answer
        self.requests = []
        self.released = threading.Event()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def release(self):
        """Let the requests that are held go on, and hold no later one."""
        self.released.set()

    def handle_error(self, *_):
        pass  # a client may hang up whenever it likes


@contextlib.contextmanager
def scripted_server(answer, tls=None):
    with Server(answer, tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.release()
            server.shutdown()


def slow_after_three_timeouts(data):
    """Return an `answer` that is silent three times, and then takes 0.3 s to send `data`."""

    def answer(request):
        if len(request.server.requests) <= 3:
            request.hold()
        time.sleep(0.3)
        request.send_file(data)

    return answer


def hub(folder, cdn_url):
    """Return an `answer` like the Hugging Face Hub's, for a dataset u/d with these files."""

    def describe(path):
        kind = "directory" if path.is_dir() else "file"
        name = path.relative_to(folder).as_posix()
        return {"type": kind, "oid": "0", "size": path.stat().st_size, "path": name}

    def answer(request):
        url = urlsplit(request.path)
        value = {"id": "u/d", "sha": "0" * 40}
        if "/resolve/main/" in url.path:
            path = quote(unquote(url.path.partition("/resolve/main/")[2]))
            headers = {"Location": f"{cdn_url}/{path}", "Cache-Control": "no-store"}
            return request.send(302, b"", headers)
        if "/paths-info/" in url.path:
            paths = [folder / name for name in parse_qs(request.body.decode())["paths"]]
            value = [describe(path) for path in paths if path.exists()]
        elif "/tree/main" in url.path:
            top = folder / unquote(url.path.partition("/tree/main")[2]).strip("/")
            if not top.is_dir():
                return request.send(404, b"", {"X-Error-Code": "EntryNotFound"})
            is_recursive = "recursive=true" in url.query.lower()
            value = list(map(describe, top.rglob("*") if is_recursive else top.iterdir()))
        return request.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    return answer


def owner_of(field):
    """An object whose `value` is the field's. The value lives as long as the object does."""
    return type("Owner", (), {"value": field})()
