"""An object store on the tuned S3 path."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from lazyres.fields.store.base import ObjectStore

if TYPE_CHECKING:
    from lazyres.fields.s3.bucket import Bucket


class S3Store(ObjectStore):
    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket = bucket
        self._root = prefix if prefix.endswith("/") or not prefix else f"{prefix}/"
        super().__init__(bucket.url(self._root))

    def _list(self, prefix: str) -> Iterable[str]:
        return (key[len(self._root) :] for key in self._bucket.keys(self._root + prefix))

    def _read(self, key: str, start: int, stop: int | None) -> bytes:
        key, etag = self._root + key, None
        if start < 0 or (stop is not None and stop <= start):
            # Negative bounds need the size, and an empty range still needs the key to exist.
            _, etag, size = self._bucket.get(key, 0, 1)
            start, stop, _ = slice(start, stop).indices(size or 0)
            if stop <= start:
                return b""
        return self._bucket.get(key, start, stop, etag).data
