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
        files = fsspec.FsspecBackend(fs, path, url, is_folder)

        def resolve(timeout: float | None) -> Any:
            with fsspec.classifying(files.name):
                return fs.resolve_path(path)

        place = RetryState(files.policy).run(resolve)
        if hasattr(place, "bucket_id"):
            address = f"{fs.endpoint}/buckets/{place.bucket_id}/resolve/{quote(place.path)}"
        else:
            where = {"repo_type": place.repo_type, "revision": place.revision}
            address = hub.hf_hub_url(
                place.repo_id, place.path_in_repo, endpoint=fs.endpoint, **where
            )
        headers = hub.utils.build_hf_headers(token=fs.token)
        with open_client(headers) as client:
            backend = HubBackend(client, address, is_folder, files)
            backend.login = headers.get("authorization", "")
            yield backend


class HubBackend(HttpBackend):
    def __init__(self, client: WebClient, url: str, is_folder: bool, files: Backend) -> None:
        super().__init__(client, url, is_folder)
        self._files, self.name = files, files.name

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        # Without the listed versions, which are not the ETags that reads get.
        page = self._files.list(prefix, cursor, timeout)
        return Page(dict.fromkeys(page.objects), page.cursors)

    def is_empty(self, timeout: float | None) -> bool:
        return self._files.is_empty(timeout)
