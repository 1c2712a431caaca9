"""`object_store`: a bucket, a folder or any URL as a read-only mapping of bytes."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NoReturn, TypeVar, cast

from lazyres._fields.builtin import Argument, builtin_field
from lazyres._fields.factory import current_build
from lazyres._fields.resource import LazyResource
from lazyres._runtime.waits import gather, no_yield
from lazyres._storage.backend import NoSuchObject, nothing_below
from lazyres._storage.copies import local_copy
from lazyres._storage.file import File, RemoteFile
from lazyres._storage.location import (
    CacheDir,
    CacheSize,
    Location,
    Options,
    check_cache_arguments,
    open_folder,
)
from lazyres._storage.object_file import ObjectFile
from lazyres._storage.reader import Reader
from lazyres._stored import public, stored

T = TypeVar("T")


def object_store(
    url: Argument[str | os.PathLike[str]],
    *,
    storage_options: Argument[Options | None] = None,
    cache: Argument[CacheSize] = None,
    cache_dir: Argument[CacheDir] = None,
    hedge: Argument[bool] = True,
    archives: Argument[bool] = False,
    **options: Any,
) -> LazyResource[ObjectStore]:
    """A field whose value maps the keys under `url` to their bytes.

        class Photos(lazyres.LazyDataset):
            store = lazyres.object_store("s3://my-bucket/train")

            def __getitem__(self, i):
                return self.store[f"{i}.jpg"]

    `url` may name a zip or a tar, or a folder in one. With `archives=True`, every archive below
    `url` is a folder of its own name too, as in the key "00017.tar/42.jpg".

    With `cache`, a size such as "20GB", what is read stays on the local disk for later epochs and
    jobs, in `cache_dir` or else in the default cache folder. With `hedge=False`, a late GET is not
    sent a second time.

    The URL's options are the dict `storage_options`, and any further keyword arguments, which win.
    `s3://` takes the options of `s3_client`, and `requester_pays`. `http(s)://` takes `headers`,
    and with any other option is read through fsspec. Other URLs pass their options to fsspec.
    """
    check_cache_arguments(cache, cache_dir)
    return builtin_field(
        open_object_store,
        url,
        storage_options=storage_options,
        cache=cache,
        cache_dir=cache_dir,
        hedge=hedge,
        archives=archives,
        **options,
    )


@stored
def open_object_store(
    url: str | os.PathLike[str],
    /,
    cache: CacheSize = None,
    cache_dir: CacheDir = None,
    hedge: bool = True,
    storage_options: Options | None = None,
    archives: bool = False,
    **options: Any,
) -> Generator[ObjectStore, None, None]:
    options = dict(storage_options or {}) | options
    location = Location.of(url, options, cache, cache_dir, hedge)
    location = dataclasses.replace(location, archives=archives)
    with open_folder(location, current_build().versions) as reader:
        yield ObjectStore(reader)


@public
class ObjectStore(Mapping[str, bytes]):
    """The value of an `object_store` field. Keys are relative to `url`.

        keys = self.store.list("cats/")
        image, header = self.store[keys[0]], self.store.read(keys[0], 0, 16)

    Iteration and `len` list the store once, and `list` asks each time. A `KeyError` means that the
    source has answered "no such key": a failed request is always another error. A store with
    nothing below its URL raises `FileNotFoundError`.
    """

    def __init__(self, reader: Reader) -> None:
        self.url = reader.name.rstrip("/")
        self._reader = reader
        self._keys: builtins.list[str] | None = None
        #: True until an object has been seen, or the source has been asked whether it has any.
        self._may_be_empty = True

    def list(self, prefix: str = "") -> builtins.list[str]:
        """The sorted keys that start with `prefix`. End it with `/` to list a folder."""
        keys = sorted(key for key, _ in self._reader.list(prefix))
        if keys:
            self._may_be_empty = False
        elif prefix:
            self._require_objects()
        else:
            raise nothing_below(self.url)
        return keys

    def read(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        """`store[key][start:stop]`, without fetching the rest."""
        start = 0 if start is None else operator.index(start)
        stop = None if stop is None else operator.index(stop)
        return self._request(self._reader.read, key, start, stop)

    def read_many(self, keys: Iterable[str]) -> builtins.list[bytes]:
        """The objects of `keys`, in that order, fetched side by side."""
        if isinstance(keys, str):
            raise TypeError(f"read_many takes several keys. For one, write store[{keys!r}].")
        # Cached objects are read on this thread, since other threads would only cost time.
        hits = []
        reads = []
        for key in keys:
            hit = self._reader.peek(key) if isinstance(key, str) else None
            hits.append(hit)
            if hit is None:
                reads.append(functools.partial(self.read, key))
        fetched = iter(gather(reads) if reads else ())
        return [next(fetched) if hit is None else hit for hit in hits]

    def size(self, key: str) -> int:
        """The object's length in bytes, without fetching it."""
        return self._request(self._reader.stat, key).size

    def open(self, key: str) -> BinaryIO:
        """The object as a seekable binary file, which fetches only about what is read.

            with store.open("clips.zip") as file:
                clip = zipfile.ZipFile(file).read("7.wav")

        All its reads are of one version: if the object is replaced, they raise `ChangedError`.
        """
        return cast(BinaryIO, ObjectFile(self._file(key), f"{self.url}/{key}"))

    @contextlib.contextmanager
    def path(self, key: str) -> Iterator[str]:
        """A local copy of the object, with the key's suffix, to be read within the block.

            with store.path("scan.nii.gz") as path:
                volume = SimpleITK.ReadImage(path)

        With `cache`, the copy is made once on a machine, and counts towards the size.
        """
        with local_copy(self._file(key)) as path:
            yield path

    def __getitem__(self, key: str) -> bytes:
        return self.read(key)

    def __contains__(self, key: object) -> bool:
        if not isinstance(key, str) or not _may_name_object(key):
            return False
        with contextlib.suppress(NoSuchObject):
            self._reader.stat(key)
            self._may_be_empty = False
            return True
        self._require_objects()
        return False

    def __iter__(self) -> Iterator[str]:
        return iter(self._all_keys())

    def __len__(self) -> int:
        return len(self._all_keys())

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"The store of {self.url} cannot be pickled. Read it from its field each time, "
            "instead of keeping it in an attribute."
        )

    def __repr__(self) -> str:
        return f"<object store {self.url}>"

    def _file(self, key: str) -> File:
        version = self._request(self._reader.stat, key)
        return RemoteFile(self._reader, key, version)

    def _request(self, method: Callable[..., T], key: str, *arguments: int | None) -> T:
        """Call a method of the reader, and raise `KeyError` if the key is missing."""
        if not isinstance(key, str):
            raise TypeError(f"The keys of {self.url} are strings, and {key!r} is not one.")
        if _may_name_object(key):
            try:
                answer = method(key, *arguments)
            except NoSuchObject:
                pass
            else:
                self._may_be_empty = False
                return answer
        self._require_objects()
        raise KeyError(f"{self.url}/{key}")

    def _require_objects(self) -> None:
        """Raise if the store is empty: a mistyped URL must not pass for a few missing keys."""
        if self._may_be_empty and self._reader.is_empty():
            raise nothing_below(self.url)
        self._may_be_empty = False

    def _all_keys(self) -> builtins.list[str]:
        if self._keys is None:
            with no_yield():  # or every sample of the batch would list the store
                self._keys = self.list()
        return self._keys


def _may_name_object(key: str) -> bool:
    """False for the root and for a folder, though a bucket may have a marker under that key."""
    return bool(key) and not key.endswith("/")
