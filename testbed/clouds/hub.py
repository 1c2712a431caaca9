"""The Hugging Face Hub, with the dataset user/data and a bucket of that name.

A file resolves to a signed URL on a CDN, which is good only for the range that was asked for, if
one was. Small text files are served by the Hub itself. "user/old-name" was renamed to "user/data".
"""

from __future__ import annotations

import functools
import hashlib
import re
import ssl
from collections import Counter
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from testbed.clouds.server import Blob, Cloud, Handler

_RESOLVE = re.compile("/(?:datasets/user/data/resolve/([^/]+)|buckets/user/data/resolve)/(.*)")
_TREE = re.compile("/api/(?:datasets/user/data/tree/([^/]+)|buckets/user/data/tree)/?(.*)")
_REVISIONS = (None, "main", "refs%2Fconvert%2Fparquet-v2")
_IN_GIT = (".json", ".md", ".txt")


class Hub(Cloud):
    url = "hf://datasets/user/data"
    page_size = 1000

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(tls)
        #: The requests to each of "api", "resolvers" and "cdn".
        self.used: Counter[str] = Counter()
        #: How many of those a window of time allows, where there is a limit.
        self.quotas: dict[str, int] = {}
        #: The seconds until the next window, as a 429 states them. It begins after that answer.
        self.window_seconds = 0
        self.is_gated = False
        #: Only URLs with this signature are served. Changing it makes all earlier ones expire.
        self.signature = "first"
        self._contents: dict[int, Blob] = {}
        self._used_in_window: Counter[str] = Counter()

    @property
    def options(self) -> dict[str, Any]:
        return {"endpoint": self.endpoint, "token": "dummy"}

    def put(self, key: str, data: bytes, encoding: str = "", **metadata: str) -> None:
        """The address of earlier content stays good, since the Hub stores content by its hash."""
        super().put(key, data)
        self._contents[self._generation] = self.blobs[key]

    def answer(self, request: Handler, path: str, query: dict[str, str]) -> None:
        if path.startswith("/cdn/"):
            self.used["cdn"] += 1
            self._download(request, path, query)
        elif not self._admit(request, "resolvers" if "/resolve" in path else "api"):
            return
        elif "/user/old-name" in path:
            request.send(307, b"", {"Location": request.path.replace("old-name", "data")})
        elif path.startswith("/api/resolve-cache/"):
            self._send_content(request, path.split("/")[3])
        elif found := _RESOLVE.fullmatch(path) or _TREE.fullmatch(path):
            if found[1] not in _REVISIONS:
                self.refuse(request, 404, "RevisionNotFound")
            elif found.re is _TREE:
                self._list(request, unquote(found[2]), query)
            else:
                self._resolve(request, unquote(found[2]))
        elif path == "/api/datasets/user/data/paths-info/main":
            asked = [value for name, value in parse_qsl(request.body.decode()) if name == "paths"]
            known = [key for key in asked if key in self.blobs or self.page(f"{key}/", "", 1)[0]]
            request.send_json([self._describe(key) for key in known])
        elif re.fullmatch("/api/(datasets|buckets)/user/data(/revision/main)?", path):
            created = "2023-11-14T22:13:20.000Z"
            size = {"size": 0, "totalFiles": 0}
            request.send_json({"id": "user/data", "private": False, "createdAt": created, **size})
        elif "Authorization" in request.headers:
            self.refuse(request, 404, "RepoNotFound")
        else:
            request.send_json({}, 401, {"X-Error-Message": "Invalid username or password."})

    def refuse(self, request: Handler, status: int, code: str = "", reason: str = "") -> None:
        reason = reason or request.responses[status][0]
        headers = {"X-Error-Code": code} if code else {}
        request.send_json({"error": reason}, status, {**headers, "X-Error-Message": reason})

    def _admit(self, request: Handler, kind: str) -> bool:
        """Count the request, or refuse it if its quota is used up."""
        if self._used_in_window[kind] >= self.quotas.get(kind, 10**9):
            self._used_in_window[kind] = 0
            request.send_json({}, 429, {"RateLimit": f'"{kind}";r=0;t={self.window_seconds}'})
            return False
        self._used_in_window[kind] += 1
        self.used[kind] += 1
        return True

    def _resolve(self, request: Handler, key: str) -> None:
        blob = self.blobs.get(key)
        if self.is_gated:
            self.refuse(request, 403, "GatedRepo", "Access to dataset user/data is restricted.")
        elif blob is None:
            self.refuse(request, 404, "EntryNotFound")
        elif key.endswith(_IN_GIT):
            target = f"/api/resolve-cache/{blob.generation}/{quote(key)}?etag={_hash(blob)}"
            request.send(307, b"", {"Location": target})
        else:
            signed = urlencode(
                {"Signature": self.signature, "Range": request.headers["Range"] or ""}
            )
            # By this other name, the same port is another server to a client.
            cdn = self.endpoint.replace("127.0.0.1", "localhost")
            target = f"{cdn}/cdn/{blob.generation}?{signed}"
            request.send(302, b"Found", {"Location": target, "Cache-Control": "no-store"})

    def _download(self, request: Handler, path: str, query: dict[str, str]) -> None:
        if "Authorization" in request.headers:
            request.send(400, b"Only one auth mechanism allowed")
        elif query["Signature"] != self.signature:
            request.send(403, b"Request has expired")
        elif "Range" in query and query["Range"] != request.headers["Range"]:
            request.send(403, b"Auth failed: invalid range")
        else:
            self._send_content(request, path.split("/")[2])

    def _send_content(self, request: Handler, generation: str) -> None:
        blob = self._contents[int(generation)]
        request.send_data(blob.data, {"ETag": f'"{_hash(blob)}"'})

    def _list(self, request: Handler, folder: str, query: dict[str, str]) -> None:
        prefix = f"{folder}/" if folder else ""
        (start,) = self.values_in(query["cursor"]) if "cursor" in query else [""]
        delimiter = "" if query.get("recursive", "").lower() == "true" else "/"
        names, following = self.page(prefix, start, self.page_size, delimiter)
        if not names and following is None and not start:
            self.refuse(request, 404, "EntryNotFound")
            return
        # A recursive listing has the folders too.
        subfolders = {name.rpartition("/")[0] for name in names if "/" in name[len(prefix) :]}
        entries = subfolders | {name.rstrip("/") for name in names}
        link = {}
        if following is not None:
            next_query = urlencode({**query, "cursor": self.token_for(following)})
            next_url = f"{self.endpoint}{request.path.partition('?')[0]}?{next_query}"
            link["Link"] = f'<{next_url}>; rel="next"'
        request.send_json([self._describe(name) for name in sorted(entries)], headers=link)

    def _describe(self, key: str) -> dict[str, Any]:
        blob = self.blobs.get(key)
        if blob is None:
            return {"type": "directory", "path": key, "oid": "0", "size": 0}
        hashes = {"oid": _hash(blob)}
        if not key.endswith(_IN_GIT):  # git then has only a pointer to the file
            hashes = {"oid": f"{blob.generation:040x}", "xetHash": _hash(blob)}
        return {"type": "file", "path": key, "size": len(blob.data), **hashes}


def _hash(blob: Blob) -> str:
    return _sha256(blob.data)


@functools.lru_cache(16)  # a benchmark has a million files with one content
def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
