"""`s3_client` and `filesystem`: boto3's and fsspec's own objects, with their waits marked."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from lazyres._fields.builtin import Argument, builtin_field
from lazyres._fields.factory import current_build, default_close, shared
from lazyres._fields.resource import LazyResource
from lazyres._os import require
from lazyres._os.private.data_libraries import fetcher_of, wrap_fetches, wrap_opened_files
from lazyres._runtime.sample import current_sample
from lazyres._runtime.waits import as_wait, no_yield, waiting
from lazyres._storage.urls import sharing_key
from lazyres._stored import stored

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
    from mypy_boto3_s3 import S3Client

# The methods of a filesystem that wait for the network, and change nothing there.
_READ_METHODS = (
    *("cat", "cat_file", "cat_ranges", "du", "exists", "find", "get", "get_file", "glob", "head"),
    *("info", "isdir", "isfile", "ls", "open", "read_block", "read_text", "size", "sizes", "tail"),
)
# A file of up to this size may well be read whole for one sample.
_MAX_PREFETCH_BYTES = 16 << 20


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


def filesystem(protocol: Argument[str], **storage_options: Any) -> LazyResource[Any]:
    """A field whose value is an fsspec filesystem, and never fsspec's cached instance.

        fs = lazyres.filesystem("s3", anon=True)

    `protocol` and `storage_options` are those of `fsspec.filesystem`.
    """
    return builtin_field(open_filesystem, protocol, **storage_options)


@stored
def open_filesystem(protocol: str, /, **options: Any) -> Generator[AbstractFileSystem, None, None]:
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
    options["skip_instance_cache"] = True
    fs = fsspec.filesystem(protocol, **options)
    try:
        yield _mark_waits(fs)
    finally:
        default_close(fs)


def _mark_waits(fs: AbstractFileSystem) -> AbstractFileSystem:
    # Only the asynchronous filesystems are safe to call from several threads at once.
    if fs.async_impl:
        for name in _READ_METHODS:
            setattr(fs, name, as_wait(getattr(fs, name)))
        wrap_opened_files(fs, _mark_fetches)
    return fs


def _mark_fetches(file: Any) -> Any:
    """Give a file that a filesystem has just opened a `_BlockFetcher`."""
    cache = getattr(file, "cache", None)
    if cache is None:
        return file
    # In `Image.open(fs.open(key))` nothing says that the file is one sample's, so its reads would
    # keep the turn. But the first read would fetch all of a small file: do that while `open` waits.
    reads_ahead = current_sample() is not None and cache.name in ("readahead", "bytes")
    if reads_ahead and 0 < file.size <= min(cache.blocksize, _MAX_PREFETCH_BYTES):
        file.read(1)
        file.seek(0)
    file.__class__ = _subclass_with_enter_hook(file.__class__)
    wrap_fetches(file, _BlockFetcher)
    return file


class _BlockFetcher:
    """Fetches a range of an open file, and gives up the turn only if the file is one sample's.

    A dataset may keep the file that one sample has opened, perhaps inside a `ZipFile`. While that
    sample waited in `read`, the next would move the position, or block on the `ZipFile`'s lock. A
    file is known to be one sample's in its `with` block, in a pool and in a `per="thread"` field.
    """

    def __init__(self, fetch: Callable[..., bytes]) -> None:
        self._fetch = fetch
        #: Tells whether the caller is the file's only user. None if the file has no such user.
        self._is_sole_user = current_build().is_sole_user

    def give_to_current_sample(self) -> None:
        sample = current_sample()
        if sample is not None and self._is_sole_user is None:
            user = weakref.ref(sample)
            self._is_sole_user = lambda: user() is current_sample()

    def __call__(self, start: int, stop: int) -> bytes:
        may_wait = self._is_sole_user is not None and self._is_sole_user()
        with waiting() if may_wait else no_yield():
            return self._fetch(start, stop)


@functools.cache
def _subclass_with_enter_hook(base: Any) -> Any:
    """Subclass a file's class, so that a `with` statement gives the file to its sample."""

    def __enter__(self: object) -> object:
        # `ExitStack.enter_context` calls this by name, and may keep the file for later samples.
        is_with_statement = "__enter__" not in sys._getframe(1).f_code.co_names
        fetcher = fetcher_of(self)
        if is_with_statement and isinstance(fetcher, _BlockFetcher):
            fetcher.give_to_current_sample()
        return base.__enter__(self)

    metaclass = type(base)
    namespace = {"__enter__": __enter__, "__module__": base.__module__}
    return metaclass(base.__name__, (base,), namespace)
