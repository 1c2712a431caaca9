"""Sources over things that read ranges already: a descriptor, a bucket, an fsspec filesystem."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import threading
from typing import TYPE_CHECKING, Any

from lazyres.core.turns import waiting
from lazyres.fields.remote import ChangedError, without_secrets
from lazyres.fields.sources.base import Source

if TYPE_CHECKING:
    from lazyres.fields.s3.bucket import Bucket

# What fsspec's backends call a file's version or modification time.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "md5Hash", "Content-MD5", "blob_id", "CRC", "sha"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "modify", "created"),
)


class LocalSource(Source):
    def __init__(self, file: io.FileIO) -> None:
        self._file, self.name = file, str(file.name)
        self.identity = os.path.realpath(self.name)
        stat = os.fstat(file.fileno())
        self.size, self._modified = stat.st_size, stat.st_mtime_ns
        self.version = f"{self.size}:{self._modified}:{stat.st_ino}"

    def readinto(self, buffer: Any, start: int) -> None:
        if os.preadv(self._file.fileno(), (buffer,), start) == buffer.nbytes:
            self._check_version()
        else:
            super().readinto(buffer, start)

    def _read(self, start: int, stop: int) -> bytes:
        parts = []
        while start < stop and (part := os.pread(self._file.fileno(), stop - start, start)):
            parts.append(part)  # one call reads 2 GB at most
            start += len(part)
        self._check_version()
        return b"".join(parts)

    def _check_version(self) -> None:
        stat = os.fstat(self._file.fileno())
        if stat.st_mtime_ns != self._modified or stat.st_size != self.size:
            raise ChangedError.of(self.name)


class S3Source(Source):
    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key, self.name = bucket, key, bucket.url(key)
        self.identity = f"{bucket.client.meta.endpoint_url} {self.name}"
        _, self._etag, size = bucket.get(key, 0, 1)
        self.size = size or 0
        self.version = f"{self.size}:{self._etag}"

    def _read(self, start: int, stop: int) -> bytes:
        data, _, size = self._bucket.get(self._key, start, stop, self._etag)
        if size != self.size:
            raise ChangedError.of(self.name)
        return data


class FsspecSource(Source):
    """fsspec has no conditional read, so the version is looked up again after each one."""

    def __init__(self, fs: Any, path: str, url: str) -> None:
        self._fs, self._path = fs, path
        self.name, self.identity = without_secrets(url), url
        self._lock = contextlib.nullcontext() if fs.async_impl else threading.Lock()
        try:
            self.size, self.version = self._stat()
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.name) from None

    def _stat(self) -> tuple[int, str]:
        self._fs.invalidate_cache(self._path)
        info = self._fs.info(self._path)
        if info["type"] == "directory" or info.get("size") is None:
            raise OSError(f"{self.name} is not a file of a known size.")
        return info["size"], repr(
            [info["size"], *(str(info[k]) for k in _VERSION_KEYS if k in info)]
        )

    def _read(self, start: int, stop: int) -> bytes:
        with waiting(), self._lock:
            data = bytes(self._fs.cat_file(self._path, start=start, end=stop))
            if self._stat()[1] != self.version:
                raise ChangedError.of(self.name)
        if len(data) > stop - start:
            raise OSError(f"The server of {self.name} ignores range requests. Use a local copy.")
        return data
