"""Google Cloud Storage: the JSON API's `objects.get` and `objects.list`, and a source of tokens."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
import re
import ssl
from typing import Any
from urllib.parse import unquote

import anycrc

from testbed.clouds.server import MODIFIED, Blob, Cloud, Handler

_CRC32C = anycrc.Model("CRC32C")
#: Every answer has this header twice.
VARY = (("Vary", "Origin"), ("Vary", "X-Origin"))


def hashes(data: bytes) -> tuple[str, str]:
    """Return the CRC-32C and the MD5, in base64."""
    crc = int.to_bytes(_CRC32C.calc(data), 4, "big")
    return base64.b64encode(crc).decode(), base64.b64encode(hashlib.md5(data).digest()).decode()


def download_headers(blob: Blob) -> dict[str, str]:
    crc, md5 = hashes(blob.data)
    return {
        "Content-Type": "application/octet-stream",
        "Content-Disposition": "attachment",
        "Cache-Control": "no-cache, no-store, max-age=0, must-revalidate",
        "ETag": _etag(blob),
        "Last-Modified": MODIFIED,
        "X-Goog-Generation": str(blob.generation),
        "X-Goog-Metageneration": "1",
        "X-Goog-Hash": f"crc32c={crc},md5={md5}",
        "X-Goog-Storage-Class": "STANDARD",
        "X-Goog-Stored-Content-Encoding": blob.encoding or "identity",
        "X-Goog-Stored-Content-Length": str(len(blob.data)),
    }


def _etag(blob: Blob) -> str:
    return base64.b64encode(blob.generation.to_bytes(8, "little")).decode()


class Google(Cloud):
    url = "gs://bucket"
    page_size = 1000
    common_headers = VARY

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(tls)
        #: Whether a reader needs a token from /token, and for how many seconds those are given.
        self.is_private = False
        self.token_seconds = 3600
        #: The tokens that are still good.
        self.tokens: list[str] = []
        #: If set, the bucket has Requester Pays, and this project may be billed.
        self.payer = ""
        #: Whether replaced objects are kept, and those objects by their key and generation.
        self.has_versioning = False
        self._earlier: dict[tuple[str, str], Blob] = {}

    @property
    def options(self) -> dict[str, Any]:
        if not self.is_private:  # any other text is looked for, or checked, at Google
            return {"endpoint_url": self.endpoint, "token": "anon"}
        from google.oauth2.credentials import Credentials

        login = dict.fromkeys(["refresh_token", "client_id", "client_secret"], "dummy")
        credentials = Credentials(None, token_uri=f"{self.endpoint}/token", **login)
        return {"endpoint_url": self.endpoint, "token": credentials}

    def put(self, key: str, data: bytes, encoding: str = "", **metadata: str) -> None:
        if self.has_versioning and key in self.blobs:
            self._earlier[key, str(self.blobs[key].generation)] = self.blobs[key]
        super().put(key, data, encoding, **metadata)

    def answer(self, request: Handler, path: str, query: dict[str, str]) -> None:
        found = re.fullmatch(r"(?:/download)?/storage/v1/b/bucket/o(?:/([^/]*))?", path)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if path == "/token":
            self.tokens.append(f"token-{len(self.requests)}")
            request.send_json({"access_token": self.tokens[-1], "expires_in": self.token_seconds})
        elif self.is_private and token not in self.tokens:
            reason = "Invalid Credentials" if token else "Anonymous caller does not have access."
            self.refuse(request, 401, reason)
        elif found is None:
            self.refuse(request, 404, "The specified bucket does not exist.")
        elif self.payer and query.get("userProject") != self.payer:
            self.refuse(request, 400, "Bucket is a requester pays bucket but no user project.")
        elif found[1]:
            self._get(request, unquote(found[1]), query)
        else:
            self._list(request, query)

    def refuse(self, request: Handler, status: int, reason: str = "") -> None:
        reason = reason or request.responses[status][0]
        if "alt=media" in request.path:
            request.send(status, reason.encode(), {"Content-Type": "text/html; charset=UTF-8"})
        else:
            request.send_json({"error": {"code": status, "message": reason}}, status)

    def _get(self, request: Handler, key: str, query: dict[str, str]) -> None:
        blob = self.blobs.get(key)
        generation = query.get("generation")
        if generation and (blob is None or generation != str(blob.generation)):
            blob = self._earlier.get((key, generation))
        if blob is None:
            self.refuse(request, 404, f"No such object: bucket/{key}")
        elif query.get("alt") != "media":
            request.send_json(_describe(key, blob, query.get("fields", "")))
        elif not blob.encoding:
            request.send_data(blob.data, download_headers(blob))
        elif blob.encoding != "gzip" or "gzip" in request.headers.get("Accept-Encoding", ""):
            headers = {**download_headers(blob), "Content-Encoding": blob.encoding}
            request.send_data(blob.data, headers)
        else:  # decompressive transcoding, which ignores any range and states no length
            request.send(200, gzip.decompress(blob.data), download_headers(blob), chunked=True)

    def _list(self, request: Handler, query: dict[str, str]) -> None:
        bounds = [query.get(name, "") for name in ("prefix", "startOffset", "endOffset")]
        prefix, start, end = bounds
        if "pageToken" in query:
            start, *earlier_bounds = self.values_in(query["pageToken"])
            if earlier_bounds != bounds:
                self.refuse(request, 400, "The page token is not for this query.")
                return
        delimiter = query.get("delimiter", "")
        size = int(query.get("maxResults", self.page_size))
        names, following = self.page(prefix, start, size, delimiter, end)

        folders = {name for name in names if delimiter and name[len(prefix) :].endswith(delimiter)}
        fields = query.get("fields", "").partition("items(")[2].rstrip(")")
        page = {
            "kind": "storage#objects",
            "nextPageToken": None if following is None else self.token_for(following, *bounds),
            "prefixes": sorted(folders),
            "items": [
                _describe(key, self.blobs[key], fields) for key in names if key not in folders
            ],
        }
        text = json.dumps({name: value for name, value in page.items() if value})
        request.send(200, text.encode(), {"Content-Type": "application/json"}, chunked=True)


def _describe(key: str, blob: Blob, fields: str) -> dict[str, str]:
    """Return the object's resource, or only the `fields` of it, which have commas between them."""
    resource = {
        "kind": "storage#object",
        "bucket": "bucket",
        "name": key,
        "size": str(len(blob.data)),
        "generation": str(blob.generation),
        "metageneration": "1",
        "updated": "2023-11-14T22:13:20.000Z",
    }
    if blob.encoding:
        resource["contentEncoding"] = blob.encoding
    if fields:
        return {name: resource[name] for name in fields.split(",") if name in resource}
    crc, md5 = hashes(blob.data)
    return {**resource, "etag": _etag(blob), "crc32c": crc, "md5Hash": md5}
