"""Azure Blob Storage: Get Blob, Get Blob Properties and List Blobs.

The account is in the path, as in Microsoft's emulator Azurite.
"""

from __future__ import annotations

import base64
import hashlib
import ssl
from typing import Any
from urllib.parse import quote, unquote
from xml.sax.saxutils import escape

from testbed.clouds.server import MODIFIED, Blob, Cloud, Handler

KEY = "ZHVtbXk="
SAS = "sv=2021-02-12&sr=c&sp=rl&sig=made%2Bup%3D"
TENANT = "the-accounts-tenant"
_CODES = {
    401: "InvalidAuthenticationInfo",
    403: "AuthenticationFailed",
    412: "ConditionNotMet",
    416: "InvalidRange",
}


class Azure(Cloud):
    """A reader needs the shared key, the SAS, or the bearer token "token for " + TENANT."""

    url = "az://bucket"
    page_size = 5000

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(tls)
        #: What anyone may read: nothing, each "blob", or the listing of the "container" too.
        self.public_access = ""

    @property
    def options(self) -> dict[str, Any]:
        # With a key, adlfs does not try DefaultAzureCredential, which asks the metadata server.
        account = f"AccountName=account;AccountKey={KEY}"
        return {"connection_string": f"{account};BlobEndpoint={self.endpoint}/account"}

    def answer(self, request: Handler, path: str, query: dict[str, str]) -> None:
        container, _, key = unquote(path).removeprefix("/account/").partition("/")
        refusal = self._check_login(request, query)
        if refusal:
            self.refuse(request, refusal, "ResourceNotFound" if refusal == 404 else "")
        elif container != "bucket":
            self.refuse(request, 404, "ContainerNotFound")
        elif query.get("comp") == "list":
            text = self._list(query)
            request.send(200, text.encode(), {"Content-Type": "application/xml"}, chunked=True)
        elif key in self.blobs:
            self._get(request, self.blobs[key])
        else:
            self.refuse(request, 404, "BlobNotFound")

    def refuse(self, request: Handler, status: int, code: str = "") -> None:
        code = code or _CODES.get(status, "ServerBusy")
        headers = {"x-ms-error-code": code, "Content-Type": "application/xml"}
        if status == 401:
            authority = f"https://login.invalid/{TENANT}/oauth2/authorize"
            resource = "resource_id=https://storage.azure.com"
            headers["WWW-Authenticate"] = f"Bearer authorization_uri={authority} {resource}"
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        request.send(status, body.encode(), headers)

    def _check_login(self, request: Handler, query: dict[str, str]) -> int:
        """Return the status to refuse the request with, or 0."""
        login = request.headers.get("Authorization", "")
        if login.startswith("Bearer "):
            return 0 if login == f"Bearer token for {TENANT}" else 401
        if login:
            return 0 if login == self._login_by_azures_library(request) else 403
        if "sig" in query:
            return 0 if query["sig"] == "made+up=" else 403
        allowed = ["container"] if "comp" in query else ["container", "blob"]
        return 0 if self.public_access in allowed else 404

    def _login_by_azures_library(self, request: Handler) -> str:
        from azure.core.pipeline import PipelineContext, PipelineRequest
        from azure.core.pipeline.transport import HttpRequest
        from azure.storage.blob._shared.authentication import SharedKeyCredentialPolicy

        headers = dict(request.headers)
        headers["byte_range"] = headers.get("Range", "")  # the name that the library looks for
        same = HttpRequest(request.command, self.endpoint + request.path, headers)
        policy = SharedKeyCredentialPolicy("account", KEY)
        policy.on_request(PipelineRequest(same, PipelineContext(None)))
        return str(same.headers["Authorization"])

    def _get(self, request: Handler, blob: Blob) -> None:
        headers = {f"x-ms-meta-{name}": value for name, value in blob.metadata.items()}
        headers["x-ms-blob-type"] = "BlockBlob"
        headers["Last-Modified"] = MODIFIED
        headers["ETag"] = f'"{_etag(blob)}"'
        if blob.encoding:
            headers["Content-Encoding"] = blob.encoding
        is_range = "Range" in request.headers or "x-ms-range" in request.headers
        md5 = base64.b64encode(hashlib.md5(blob.data).digest()).decode()
        headers["x-ms-blob-content-md5" if is_range else "Content-MD5"] = md5
        request.send_data(blob.data, headers)

    def _list(self, query: dict[str, str]) -> str:
        prefix = query.get("prefix", "")
        (start,) = self.values_in(query["marker"]) if "marker" in query else [""]
        names, following = self.page(prefix, start, int(query.get("maxresults", self.page_size)))
        has_metadata = "metadata" in query.get("include", "")
        blobs = "".join(_describe(name, self.blobs[name], has_metadata) for name in names)
        marker = "" if following is None else self.token_for(following)
        return (
            '\ufeff<?xml version="1.0" encoding="utf-8"?>'
            f'<EnumerationResults ServiceEndpoint="{self.endpoint}/account" ContainerName="bucket">'
            f"<Prefix>{escape(prefix)}</Prefix><Blobs>{blobs}</Blobs>"
            f"<NextMarker>{marker}</NextMarker></EnumerationResults>"
        )


def _etag(blob: Blob) -> str:
    return f"0x{blob.generation:015X}"


def _describe(key: str, blob: Blob, has_metadata: bool) -> str:
    name = f"<Name>{escape(key)}</Name>"
    if "\uffff" in key:  # which XML cannot hold
        name = f'<Name Encoded="true">{quote(key)}</Name>'
    metadata = "".join(f"<{name}>{value}</{name}>" for name, value in blob.metadata.items())
    return (
        f"<Blob>{name}<Properties><Last-Modified>{MODIFIED}</Last-Modified>"
        f"<Etag>{_etag(blob)}</Etag><Content-Length>{len(blob.data)}</Content-Length>"
        f"<Content-Encoding>{blob.encoding}</Content-Encoding><BlobType>BlockBlob</BlobType>"
        f"</Properties><Metadata>{metadata if has_metadata else ''}</Metadata></Blob>"
    )
