"""`filesystem`: an fsspec filesystem of this worker's own, with its network waits marked."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from lazyres.core.factory import default_close
from lazyres.core.resource import LazyResource
from lazyres.core.shared import shared
from lazyres.core.turns import current_sample, keeping_turn, marked, waiting
from lazyres.fields.builtin import Argument, builtin_field
from lazyres.fields.s3.options import sharing_key
from lazyres.fields.s3.s3fs import make_s3fs

_READS = (
    *("cat", "cat_file", "cat_ranges", "du", "exists", "find", "get", "get_file", "glob", "head"),
    *("info", "isdir", "isfile", "ls", "read_block", "read_text", "size", "sizes", "tail"),
)


def filesystem(protocol: Argument[str], **storage_options: Any) -> LazyResource[Any]:
    """A field whose value is an fsspec filesystem, and never fsspec's cached instance."""
    return builtin_field(_open, protocol, **storage_options)


def _open(protocol: str, /, **options: Any) -> Generator[Any, None, None]:
    if protocol in ("s3", "s3a"):
        key = ("s3fs", sharing_key(options))
        with shared(key, lambda: _mark_waits(make_s3fs(options))) as fs:
            yield fs
        return
    import fsspec  # torch depends on it

    fs = fsspec.filesystem(protocol, **{**options, "skip_instance_cache": True})
    try:
        yield _mark_waits(fs)
    finally:
        default_close(fs)


@contextlib.contextmanager
def open_url(url: str, options: dict[str, Any]) -> Iterator[tuple[Any, str]]:
    """A filesystem of its own for an fsspec URL, and the URL's path in it."""
    import fsspec

    fs, path = fsspec.core.url_to_fs(url, **{**options, "skip_instance_cache": True})
    try:
        yield _mark_waits(fs), path
    finally:
        default_close(fs)


def _mark_waits(fs: Any) -> Any:
    # Only the asynchronous filesystems are safe to call from several threads at once.
    if fs.async_impl:
        for name in _READS:
            setattr(fs, name, marked(getattr(fs, name)))
        fs.open = _marked_open(fs.open)
    return fs


def _marked_open(open_file: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(open_file)
    def call(*args: Any, **kwargs: Any) -> Any:
        sample = current_sample()
        opener = weakref.ref(sample) if sample and sample.may_yield else None
        with waiting():
            file = open_file(*args, **kwargs)
        if fetch := getattr(getattr(file, "cache", None), "fetcher", None):
            file.cache.fetcher = functools.partial(_fetch, fetch, opener)
        return file

    return call


def _fetch(fetch: Callable[..., Any], opener: Callable[[], Any] | None, *span: int) -> Any:
    # A file that outlives its sample is shared, and another sample would move its position.
    with waiting() if opener and opener() is current_sample() else keeping_turn():
        return fetch(*span)
