"""What `array` and `h5_array` share: how their files are opened, and their values' methods."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from lazyres._fields.builtin import BuiltinOpener
from lazyres._storage.backend import Version
from lazyres._storage.file import File
from lazyres._storage.location import Location, mounted_roots, open_file
from lazyres._storage.urls import is_local, local_path
from lazyres._stored import stored


@stored
class FileOpener(BuiltinOpener):
    """The factory of a field for one file. It opens a remote or cached file while others run."""

    def plan(self, owner: object) -> tuple[object, bool]:
        try:
            arguments = self.resolve(owner)
            is_remote = not _is_on_disk(arguments.args[0])
        except Exception:  # the ordinary build raises it again, with the field's name
            return owner, False
        return arguments, is_remote or arguments.kwargs["cache"] is not None


@stored
class H5Opener(FileOpener):
    """Only stored pickles name this."""


def _is_on_disk(path_or_url: str | os.PathLike[str]) -> bool:
    """False for a URL, and for a path in a mounted folder."""
    return is_local(path_or_url) and not local_path(path_or_url).startswith(tuple(mounted_roots))


class SameVersionOpener:
    """Opens a file, and insists on the version that it first saw: offsets hold for no other."""

    def __init__(self, location: Location) -> None:
        if is_local(location.url):
            # The file may be reopened from another working directory, so its path must be absolute.
            location = dataclasses.replace(location, url=local_path(location.url))
        self.location = location
        #: A remote or cached file holds no descriptor itself, and reopening it may cost a request.
        self.descriptors = 1 if _is_on_disk(location.url) and location.cache is None else 0
        self._version: Version | None = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[File]:
        with open_file(self.location) as file:
            file.require_version(self._version)
            self._version = file.version
            yield file


class ArrayInFile(abc.ABC):
    """All that follows from an array's shape and its indexing."""

    shape: tuple[int, ...]
    #: Names the array in errors.
    _label: str

    @abc.abstractmethod
    def __getitem__(self, index: Any) -> Any: ...

    @property
    def ndim(self) -> int:
        return len(self.shape or ())  # the shape of an `h5py.Empty` is None

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._label} is a scalar, so it has no len(). Read it with [()].")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # as in h5py, also for a scalar or an empty array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError(f"{self._label} is in a file, so reading it makes a copy.")
        return np.asarray(self[...], dtype)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"The open array {self._label} cannot be pickled or copied. Read it from its field "
            "each time, instead of keeping it in another attribute."
        )
