"""Stand-ins for Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub.

Each answers the read requests of the service's own client, for one bucket that is a dict.
"""

import base64
import contextlib
import email.utils
import hashlib
import json
import os
import re
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

# Real pages have thousands of names. These are short, so that every listing has several.
PAGE = 4


def isolate_clouds() -> None:
    """Keep the clients, in this process and its children, from asking any other host.

    On Google's machines gcsfs's telemetry asks the metadata server, even with `token="anon"`. The
    Hub's fetches a list from huggingface.co, whatever the endpoint. Call this before their import.
    """
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GCSFS_", "HF_"))]:
        del os.environ[name]
    os.environ.update(
        GCSFS_NO_TELEMETRY="1",
        NO_GCE_CHECK="true",
        HF_HUB_DISABLE_TELEMETRY="1",
        NO_PROXY="127.0.0.1,localhost",
    )


class Blob(NamedTuple):
    data: bytes
    generation: int
    metadata: dict[str, str]

    @property
    def etag(self) -> str:
        return f"0x{self.generation:015X}"

    @property
    def modified(self) -> str:
        return email.utils.formatdate(1_700_000_000, usegmt=True)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: "Cloud"

    def handle(self) -> None:
        self.server.connections.add(self)
        try:
            with contextlib.suppress(ConnectionError):  # a client may hang up whenever it likes
                super().handle()
        finally:
            self.server.connections.remove(self)

    def do_GET(self) -> None:
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        url = urlsplit(self.path)
        if (fault := next(self.server.faults, None)) == "hang up":
            self.close_connection = True
        elif fault:
            self.server.refuse(self, int(fault))
        else:
            self.server.answer(self, url.path, dict(parse_qsl(url.query)))

    do_HEAD = do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        pass

    def send(self, status: int, body: bytes = b"", headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def send_json(self, value: object, status: int = 200, **headers: str) -> None:
        self.send(
            status, json.dumps(value).encode(), {"Content-Type": "application/json", **headers}
        )

    def send_blob(self, blob: Blob, headers: dict[str, str]) -> None:
        """All of it, or the range that was asked for."""
        headers, size = {"ETag": f'"{blob.etag}"', **headers}, len(blob.data)
        asked = self.headers.get("x-ms-range", self.headers.get("Range", ""))
        if self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            self.server.refuse(self, 412)
        elif not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", asked)):
            self.send(200, blob.data, headers)
        elif (first := int(span[1])) >= size:
            self.server.refuse(self, 416)
        else:
            last = min(int(span[2] or size), size - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
            self.send(206, blob.data[first : last + 1], headers)


class Cloud(ThreadingHTTPServer):
    """A context manager that serves `url`, to a client that is given `options`."""

    request_queue_size = 256
    url: str

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.blobs: dict[str, Blob] = {}
        self.requests: list[str] = []
        self.connections: set[Handler] = set()
        #: One item for each request: a status to refuse it with, "hang up", or None to answer it.
        self.faults: Iterator[int | str | None] = iter(())
        self._generation = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def put(self, key: str, data: bytes, **metadata: str) -> None:
        self._generation += 1
        self.blobs[key] = Blob(data, self._generation, metadata)

    def names(self, prefix: str, delimiter: str = "") -> list[str]:
        """Sorted keys. With a delimiter, those of each subfolder are one name that ends in it."""
        rests = (key.removeprefix(prefix) for key in self.blobs if key.startswith(prefix))
        cut = ("".join(rest.partition(delimiter)[:2]) if delimiter else rest for rest in rests)
        return sorted({prefix + rest for rest in cut})

    def answer(self, request: Handler, path: str, query: dict[str, str]) -> None:
        raise NotImplementedError

    def refuse(self, request: Handler, status: int) -> None:
        raise NotImplementedError


def _page(names: list[str], token: str, size: str | int = PAGE) -> tuple[list[str], str]:
    """The names from `token` on, and the token of the next page or ""."""
    start = int(token or 0)
    stop = start + min(int(size), PAGE)
    return names[start:stop], str(stop) if stop < len(names) else ""


class Google(Cloud):
    """The JSON API's `objects.get` and `objects.list`."""

    url = "gs://bucket"

    @property
    def options(self) -> dict[str, Any]:
        # Any other token is looked for, or checked, at Google.
        return {"endpoint_url": self.endpoint, "token": "anon"}

    def answer(self, request: Handler, path: str, query: dict[str, str]) -> None:
        found = re.fullmatch(r"(?:/download)?/storage/v1/b/bucket/o/?(.*)", path)
        if found and not found[1]:
            request.send_json(self._list(query))
        elif not found or (key := unquote(found[1])) not in self.blobs:
            self.refuse(request, 404)
        elif query.get("alt") == "media":
            request.send_blob(self.blobs[key], {})
        else:
            request.send_json(self._describe(key))

    def refuse(self, request: Handler, status: int) -> None:
        error = {"code": status, "message": request.responses[status][0]}
        request.send_json({"error": error}, status)

    def _list(self, query: dict[str, str]) -> dict[str, Any]:
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        names, token = _page(
            self.names(prefix, delimiter), query.get("pageToken", ""), query.get("maxResults", PAGE)
        )
        folders = [name for name in names if delimiter and name[len(prefix) :].endswith(delimiter)]
        items = [self._describe(name) for name in names if name not in folders]
        page = {"kind": "storage#objects", "items": items, "prefixes": folders}
        return {name: value for name, value in {**page, "nextPageToken": token}.items() if value}

    def _describe(self, key: str) -> dict[str, str]:
        blob = self.blobs[key]
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": key,
            "size": str(len(blob.data)),
            "generation": str(blob.generation),
            "metageneration": "1",
            "etag": blob.etag,
            "md5Hash": base64.b64encode(hashlib.md5(blob.data).digest()).decode(),
            "updated": "2023-11-14T22:13:20.000Z",
        }


class Azure(Cloud):
    """Get Blob, Get Blob Properties and List Blobs. The account is in the path, as in Azurite."""

    url = "az://bucket"

    @property
    def options(self) -> dict[str, Any]:
        # With a key, adlfs does not try DefaultAzureCredential, which asks the metadata server.
        account = "AccountName=account;AccountKey=ZHVtbXk="
        return {"connection_string": f"{account};BlobEndpoint={self.endpoint}/account"}

    def answer(self, request: Handler, path: str, query: dict[str, str]) -> None:
        container, _, key = unquote(path).removeprefix("/account/").partition("/")
        if container != "bucket":
            self.refuse(request, 404, "ContainerNotFound")
        elif query.get("comp") == "list":
            request.send(200, self._list(query).encode(), {"Content-Type": "application/xml"})
        elif blob := self.blobs.get(key):
            headers = {f"x-ms-meta-{name}": value for name, value in blob.metadata.items()}
            headers |= {"x-ms-blob-type": "BlockBlob", "Last-Modified": blob.modified}
            request.send_blob(blob, headers)
        else:
            self.refuse(request, 404, "BlobNotFound")

    def refuse(self, request: Handler, status: int, code: str = "") -> None:
        codes = {403: "AuthenticationFailed", 412: "ConditionNotMet", 416: "InvalidRange"}
        code = code or {**codes, 401: "NoAuthenticationInformation"}.get(status, "ServerBusy")
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        request.send(status, body, {"x-ms-error-code": code, "Content-Type": "application/xml"})

    def _list(self, query: dict[str, str]) -> str:
        names = self.names(query.get("prefix", ""))
        names, marker = _page(names, query.get("marker", ""), query.get("maxresults", PAGE))
        return (
            '<?xml version="1.0" encoding="utf-8"?>'
            f'<EnumerationResults ServiceEndpoint="{self.endpoint}/account" ContainerName="bucket">'
            f"<Prefix>{escape(query.get('prefix', ''))}</Prefix>"
            f"<Blobs>{''.join(map(self._describe, names))}</Blobs>"
            f"<NextMarker>{marker}</NextMarker></EnumerationResults>"
        )

    def _describe(self, key: str) -> str:
        blob = self.blobs[key]
        metadata = "".join(f"<{name}>{value}</{name}>" for name, value in blob.metadata.items())
        return (
            f"<Blob><Name>{escape(key)}</Name><Properties><Etag>{blob.etag}</Etag>"
            f"<Last-Modified>{blob.modified}</Last-Modified><BlobType>BlockBlob</BlobType>"
            f"<Content-Length>{len(blob.data)}</Content-Length></Properties>"
            f"<Metadata>{metadata}</Metadata></Blob>"
        )


class Hub(Cloud):
    """The dataset user/data, and a bucket of that name. Files are behind a signed redirect."""

    url = "hf://datasets/user/data"

    @property
    def options(self) -> dict[str, Any]:
        return {"endpoint": self.endpoint, "token": "dummy"}

    def answer(self, request: Handler, path: str, query: dict[str, str]) -> None:
        path = unquote(path)
        if path.startswith("/cdn/"):
            generation = path.split("/")[2]
            request.send_blob(self._contents[int(generation)], {})
        elif found := re.fullmatch(
            "/(?:datasets/user/data/resolve/main|buckets/user/data/resolve)/(.*)", path
        ):
            if blob := self.blobs.get(found[1]):
                target = f"{self.endpoint}/cdn/{blob.generation}/{quote(found[1])}?Signature=dummy"
                request.send(302, b"", {"Location": target, "Cache-Control": "no-store"})
            else:
                self.refuse(request, 404, "EntryNotFound")
        elif found := re.fullmatch(
            "/api/(?:datasets/user/data/tree/main|buckets/user/data/tree)/?(.*)", path
        ):
            self._list(request, found[1], query)
        elif path == "/api/datasets/user/data/paths-info/main":
            asked = [value for name, value in parse_qsl(request.body.decode()) if name == "paths"]
            known = [key for key in asked if key in self.blobs or self.names(f"{key}/")]
            request.send_json([*map(self._describe, known)])
        elif re.fullmatch("/api/(datasets|buckets)/user/data(/revision/main)?", path):
            created, size = "2023-11-14T22:13:20.000Z", {"size": 0, "totalFiles": 0}
            request.send_json({"id": "user/data", "private": False, "createdAt": created, **size})
        else:
            self.refuse(request, 404, "RepoNotFound")

    def refuse(self, request: Handler, status: int, code: str = "") -> None:
        headers = {"X-Error-Code": code} if code else {}
        request.send_json({"error": request.responses[status][0]}, status, **headers)

    def __init__(self) -> None:
        super().__init__()
        self._contents: dict[int, Blob] = {}

    def put(self, key: str, data: bytes, **metadata: str) -> None:
        """The address of earlier content stays good, since the Hub stores content by its hash."""
        super().put(key, data)
        self._contents[self.blobs[key].generation] = self.blobs[key]

    def _list(self, request: Handler, folder: str, query: dict[str, str]) -> None:
        prefix = f"{folder}/" if folder else ""
        if not (names := self.names(prefix, "/")):
            return self.refuse(request, 404, "EntryNotFound")
        if query.get("recursive", "").lower() == "true":
            for name in names:  # which goes on through the names that it adds
                names += self.names(name, "/") if name.endswith("/") else []
        names, cursor = _page(names, query.get("cursor", ""))
        following = f"{self.endpoint}{request.path.partition('&cursor=')[0]}&cursor={cursor}"
        link = {"Link": f'<{following}>; rel="next"'} if cursor else {}
        return request.send_json([self._describe(name.rstrip("/")) for name in names], **link)

    def _describe(self, key: str) -> dict[str, Any]:
        if not (blob := self.blobs.get(key)):
            return {"type": "directory", "path": key, "oid": "0", "size": 0}
        hashes = {"oid": blob.etag, "xetHash": blob.etag}
        return {"type": "file", "path": key, "size": len(blob.data), **hashes}
