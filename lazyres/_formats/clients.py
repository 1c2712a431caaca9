"""`filesystem`: an fsspec filesystem of this worker's own, with its network waits marked.

`s3_client`: a boto3 client of this worker's own.
"""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from lazyres._fields.builtin import Argument, builtin_field
from lazyres._fields.factory import default_close, shared
from lazyres._fields.resource import LazyResource
from lazyres._fields.state import sole_user
from lazyres._os import require
from lazyres._os.private.data_libraries import wrap_fetches, wrap_opened_files
from lazyres._runtime.sample import current_sample
from lazyres._runtime.waits import as_wait, no_yield, waiting
from lazyres._storage.urls import sharing_key
from lazyres._stored import stored

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


def s3_client(
    *,
    profile: Argument[str | None] = None,
    anonymous: Argument[bool] = False,
    **client_kwargs: Any,
) -> LazyResource[S3Client]:
    """A field whose value is a boto3 S3 client. `client_kwargs` go to `Session.client`.

        s3 = lazyres.s3_client(region_name="eu-west-1")

    Its waits overlap under `Concurrent`, and a `get_object` body that breaks off is resumed.
    `profile` names an AWS profile. With `anonymous`, requests are not signed, as for a public
    bucket.
    """
    return builtin_field(open_s3_client, profile=profile, anonymous=anonymous, **client_kwargs)


@stored
def open_s3_client(**options: Any) -> Generator[S3Client, None, None]:
    require("boto3", "s3")
    from lazyres._storage.s3.session import open_session

    with open_session(options) as session:
        yield session.client


_READS = (
    *("cat", "cat_file", "cat_ranges", "du", "exists", "find", "get", "get_file", "glob", "head"),
    *("info", "isdir", "isfile", "ls", "read_block", "read_text", "size", "sizes", "tail"),
)
_SMALL_BYTES = 16 << 20


def filesystem(protocol: Argument[str], **storage_options: Any) -> LazyResource[Any]:
    """A field whose value is an fsspec filesystem, and never fsspec's cached instance.

        fs = lazyres.filesystem("s3", anon=True)

    `protocol` and `storage_options` are those of `fsspec.filesystem`.
    """
    return builtin_field(open_filesystem, protocol, **storage_options)


@stored
def open_filesystem(protocol: str, /, **options: Any) -> Generator[Any, None, None]:
    if protocol in ("s3", "s3a"):
        require("s3fs", "s3fs")
        from lazyres._storage.s3.retries import make_s3fs

        key = ("s3fs", sharing_key(options))
        with shared(key, lambda: _mark_waits(make_s3fs(options))) as fs:
            yield fs
        return
    import fsspec

    from lazyres._storage.fsspec import prepare_clients

    prepare_clients(protocol)
    fs = fsspec.filesystem(protocol, **{**options, "skip_instance_cache": True})
    try:
        yield _mark_waits(fs)
    finally:
        default_close(fs)


def _mark_waits(fs: Any) -> Any:
    # Only the asynchronous filesystems are safe to call from several threads at once.
    if fs.async_impl:
        for name in _READS:
            setattr(fs, name, as_wait(getattr(fs, name)))
        fs.open = as_wait(fs.open)
        wrap_opened_files(fs, _mark_fetches)
    return fs


def _mark_fetches(file: Any) -> Any:
    """Let a read give up the turn only where no other sample can come to use the file.

    A dataset may keep the file that one sample has opened, perhaps inside a `ZipFile`. While that
    sample waited in `read`, the next would move the position, or block on the `ZipFile`'s lock. A
    file is known to be one sample's in its `with` block, in a pool and in a `per="thread"` field.
    """
    if (cache := getattr(file, "cache", None)) is None:
        return file
    # In `Image.open(fs.open(key))` nothing says so. But the first read would fetch all of a small
    # file, so that is done now, while `open` waits.
    reads_ahead = current_sample() and cache.name in ("readahead", "bytes")
    if reads_ahead and 0 < file.size <= min(cache.blocksize, _SMALL_BYTES):
        file.read(1)
        file.seek(0)
    file.__class__ = _noticing_with(file.__class__)
    file._lazyres_user = user = types.SimpleNamespace(is_caller=sole_user.get())
    wrap_fetches(file, lambda fetch: functools.partial(_fetch, fetch, user))
    return file


@functools.cache
def _noticing_with(kind: Any) -> type:
    def __enter__(self: Any) -> Any:
        # `ExitStack.enter_context` calls this by name, and may keep the file for later samples.
        is_statement = "__enter__" not in sys._getframe(1).f_code.co_names
        if is_statement and (sample := current_sample()) and not self._lazyres_user.is_caller:
            user = weakref.ref(sample)
            self._lazyres_user.is_caller = lambda: user() is current_sample()
        return kind.__enter__(self)

    namespace = {"__enter__": __enter__, "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), namespace)  # type: ignore[no-any-return]


def _fetch(fetch: Callable[..., Any], user: Any, *span: int) -> Any:
    with waiting() if user.is_caller and user.is_caller() else no_yield():
        return fetch(*span)
