"""Web servers whose answers a test writes, and a field's value without a class around it."""

import contextlib
import json
import re
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

#: For a test that is not about workers. Without fork each would cost seconds, so it has none.
WORKERS = 0 if sys.platform == "win32" else 2


class Request(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(types.SimpleNamespace(path=self.path, headers=self.headers))
        self.server.answer(self)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass

    def send(self, status, body=b"", headers=(), chunked=False):
        framing = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": len(body)}
        lines = [f"{name}: {value}\r\n" for name, value in {**dict(headers), **framing}.items()]
        if chunked:
            pieces = [body[start : start + 700] for start in range(0, len(body), 700)]
            body = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in [*pieces, b""])
        head = f"HTTP/1.1 {status} Status\r\n{''.join(lines)}\r\n".encode()
        self.wfile.write(head + (b"" if self.command == "HEAD" else body))

    def send_file(self, data, headers=(("ETag", '"1"'),), **options):
        """All of `data`, or the range that was asked for."""
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.send(200, data, headers, **options)
        first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
        if first >= len(data):
            return self.send(416, b"", {"Content-Range": f"bytes */{len(data)}"})
        headers = {**dict(headers), "Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return self.send(206, data[first : last + 1], headers, **options)

    def send_s3_error(self, status, code, headers=()):
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.send(status, body, headers, chunked=True)


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass  # a client may hang up whenever it likes


@contextlib.contextmanager
def scripted_server(answer, tls=None):
    """Calls `answer(request)` for each request. It has a `url`, and a list of its `requests`."""
    with Server(("127.0.0.1", 0), Request) as server:
        server.answer, server.requests = answer, []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def hub(folder, cdn_url):
    """Answers as the Hugging Face Hub does for the dataset u/d, whose files are in `folder`."""

    def describe(path):
        kind = "directory" if path.is_dir() else "file"
        name = path.relative_to(folder).as_posix()
        return {"type": kind, "oid": "0", "size": path.stat().st_size, "path": name}

    def answer(request):
        url, value = urlsplit(request.path), {"id": "u/d", "sha": "0" * 40}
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
