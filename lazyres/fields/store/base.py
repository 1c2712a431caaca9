"""The mapping that every object store is, whatever it reads from."""

from __future__ import annotations

import abc
import builtins
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn

from lazyres.core.parallel import side_by_side
from lazyres.core.turns import keeping_turn


class ObjectStore(Mapping[str, bytes]):
    """Keys are relative to `url`. Iteration and `len` list once; `list` asks each time."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._keys: builtins.list[str] | None = None

    @abc.abstractmethod
    def _list(self, prefix: str) -> Iterable[str]: ...

    @abc.abstractmethod
    def _read(self, key: str, start: int, stop: int | None) -> bytes:
        """Bytes `[start:stop]`, or `FileNotFoundError`. Either bound may be negative."""

    def list(self, prefix: str = "") -> builtins.list[str]:
        """The sorted keys that start with `prefix`. End it with `/` to list a folder."""
        return sorted(self._list(prefix))

    def read(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        """`store[key][start:stop]`, without fetching the rest."""
        if not isinstance(key, str):
            raise TypeError(f"The keys of {self.url} are strings, and {key!r} is not one.")
        start = 0 if start is None else operator.index(start)
        stop = None if stop is None else operator.index(stop)
        try:
            if key and not key.endswith("/"):  # a folder is no object
                return self._read(key, start, stop)
        except FileNotFoundError:
            pass
        raise KeyError(f"{self.url}/{key}")

    def read_many(self, keys: Iterable[str]) -> builtins.list[bytes]:
        """The objects of `keys`, in that order, fetched side by side."""
        if isinstance(keys, str):
            raise TypeError(f"read_many takes several keys. For one, write store[{keys!r}].")
        return side_by_side([functools.partial(self.read, key) for key in keys])

    def __getitem__(self, key: str) -> bytes:
        return self.read(key)

    def __contains__(self, key: object) -> bool:
        try:
            return isinstance(key, str) and self.read(key, 0, 1) is not None
        except KeyError:
            return False

    def __iter__(self) -> Iterator[str]:
        return iter(self._all_keys())

    def __len__(self) -> int:
        return len(self._all_keys())

    def _all_keys(self) -> builtins.list[str]:
        if self._keys is None:
            with keeping_turn():  # or every sample of the batch would list the store
                self._keys = self.list()
        return self._keys

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"The store of {self.url} cannot be pickled. Read it from its field each time, "
            "instead of keeping it in an attribute."
        )

    def __repr__(self) -> str:
        return f"<object store {self.url}>"
