"""The Hugging Face Hub: files by HTTP, and listings by its fsspec filesystem.

That filesystem reads 5 MB ahead, asks the Hub for the redirect of every range, and can tell a
file's version only by listing its folder. The Hub rations both kinds of request.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from lazyres._os import require
from lazyres._storage import fsspec
from lazyres._storage.backend import Backend, Page
from lazyres._storage.http.backend import HttpBackend
from lazyres._storage.http.client import WebClient, open_client
from lazyres._storage.retry import RetryState


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    with fsspec.open_filesystem(url, options) as (fs, path):
        hub = require("huggingface_hub", "hf")
        listings = fsspec.FsspecBackend(fs, path, url, is_folder)

        def find_web_url(timeout: float | None) -> str:
            with fsspec.classifying(listings.name):
                found = fs.resolve_path(path)
            if hasattr(found, "bucket_id"):
                return f"{fs.endpoint}/buckets/{found.bucket_id}/resolve/{quote(found.path)}"
            web_url: str = hub.hf_hub_url(
                found.repo_id,
                found.path_in_repo,
                endpoint=fs.endpoint,
                repo_type=found.repo_type,
                revision=found.revision,
            )
            return web_url

        web_url = RetryState(listings.policy).run(find_web_url)
        headers = hub.utils.build_hf_headers(token=fs.token)
        with open_client(headers) as client:
            backend = HubBackend(client, web_url, is_folder, listings)
            backend.login = headers.get("authorization", "")
            yield backend


class HubBackend(HttpBackend):
    """Reads as from any web server, and leaves listing to the backend `listings`."""

    def __init__(self, client: WebClient, url: str, is_folder: bool, listings: Backend) -> None:
        super().__init__(client, url, is_folder)
        self._listings = listings
        self.name = listings.name

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        page = self._listings.list(prefix, cursor, timeout)
        # The listed versions are dropped, since they are not the ETags that reads get.
        return Page(dict.fromkeys(page.objects), page.cursors)

    def is_empty(self, timeout: float | None) -> bool:
        return self._listings.is_empty(timeout)
