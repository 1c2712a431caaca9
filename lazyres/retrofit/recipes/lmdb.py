"""lmdb environments, their named databases, and read transactions that are kept open.

lmdb refuses to open a file twice in a process, so every dataset and thread worker shares one
environment for it: the one that was adopted, for as long as that is open.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import itertools
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

from lazyres.core.errors import ResourceError
from lazyres.core.worker import Process, current_process
from lazyres.retrofit.recipes.base import LOST, WRITABLE, Handle, call, lazy
from lazyres.retrofit.recipes.pinned import Pinned, by_address, by_name

# The main database lists the named ones, each under its name as a record of this size.
_RECORD_BYTES = 48
_RECORDS_COUNTED = 1024
_SPARE_DATABASES = 16

# Known weakly: an environment closes when its last user lets go.
_environments: weakref.WeakValueDictionary[tuple[Process, str, int], Any]
_environments = weakref.WeakValueDictionary()


def _is_open(env: Any) -> bool:
    try:
        env.flags()
    except sys.modules["lmdb"].Error:
        return False
    return True


def _inspect(env: Any) -> tuple[Pinned | None, int]:
    """The data file, and a `max_dbs` that is enough. lmdb does not tell the one it was given."""
    import numpy as np

    name = os.path.join(env.path(), "data.mdb") if env.flags()["subdir"] else env.path()
    # With `max_readers=1` and a kept transaction there is no room for another.
    with contextlib.suppress(sys.modules["lmdb"].ReadersFullError), env.begin(buffers=True) as txn:
        if (cursor := txn.cursor()).first():
            pinned = by_address(np.frombuffer(cursor.key(), np.uint8).ctypes.data, name)
            txn.abort()
            return pinned, len(_catalogue(env, _RECORDS_COUNTED)) + _SPARE_DATABASES
    return by_name(name), _SPARE_DATABASES


def _describe_environment(env: Any) -> Handle | None:
    if not _is_open(env):
        return None
    flags, (pinned, max_dbs) = env.flags(), _inspect(env)
    shown = {name: flags[name] for name in ("subdir", "lock", "readahead") if not flags[name]}
    if max_dbs > _SPARE_DATABASES:
        shown["max_dbs"] = max_dbs
    path = _path(pinned, flags) if pinned else ...
    field = lazy(call("lmdb.open", path, readonly=True, **shown))
    if pinned:
        _environments[current_process(), pinned.path, pinned.inode] = env
    if pinned is None or not flags["readonly"]:
        why = f"{WRITABLE} (give it readonly=True)" if pinned else LOST
        return Handle("an lmdb environment", field, why)
    options = {"map_size": env.info()["map_size"], "max_readers": env.max_readers(), **flags}
    args = (pinned.growing(), {"max_dbs": max_dbs, **options})
    return Handle("an lmdb environment", field, reopen=_reopen, args=args, communal=True)


def _path(pinned: Pinned, flags: dict[str, Any]) -> str:
    return os.path.dirname(pinned.path) if flags["subdir"] else pinned.path


def _reopen(pinned: Pinned, options: dict[str, Any]) -> Any:
    lmdb, process = importlib.import_module("lmdb"), current_process()
    key = (process, pinned.path, pinned.inode)
    with process.lock, pinned.opening():
        for other, env in list(_environments.items()):
            if other[1:] == key[1:] and other[0] is not process:
                env.close()  # inherited, and held by something that is not a field
        if (env := _environments.get(key)) is None or not _is_open(env):
            env = _environments[key] = lmdb.open(_path(pinned, options), **options)
        return env


def _describe_transaction(txn: Any) -> Handle | None:
    lmdb, kind = sys.modules["lmdb"], "an lmdb transaction"
    try:
        snapshot, buffers = txn.id(), type(txn.cursor().key()) is not bytes
    except lmdb.Error:  # ended
        return None
    env = _environment_of(txn)
    if env is None or (base := _describe_environment(env)) is None:
        return Handle(kind, lazy("lmdb.open(..., readonly=True).begin()"), "its lmdb is unknown")
    field = base.field.removesuffix(")") + ".begin())"
    if snapshot != env.info()["last_txnid"]:
        return Handle(kind, field, base.why or "the database was written to after it began")
    try:
        names = _names_of(env, txn, None)
        others = [name for name in _catalogue(env, _RECORDS_COUNTED) if _statistics(env, name)]
    except lmdb.ReadersFullError:
        return Handle(kind, field, "its `max_readers` leaves no room for a worker's")
    if not names:
        return Handle(kind, field, "the name of its database is unknown")
    return Handle(
        kind, field, base.why, reopen=_begin, args=(env, names[0], others, buffers, snapshot)
    )


def _begin(env: Any, name: bytes | None, others: list[bytes], buffers: bool, snapshot: int) -> Any:
    for other in others:  # a transaction sees only the databases that were opened before it
        _open_database(env, other)
    txn = env.begin(db=_open_database(env, name), buffers=buffers)
    if txn.id() != snapshot:
        raise ResourceError(
            f"{env.path()} was written to after the dataset began its transaction, so a new one "
            "could give other data. Create the dataset again."
        )
    return txn


def _environment_of(txn: Any) -> Any:
    """Datasets often keep the transaction alone, and lmdb's C extension has no way back from it."""
    if hasattr(txn, "env"):  # the cffi implementation
        return txn.env
    offset = _environment_offset()
    return None if offset is None else ctypes.py_object.from_address(id(txn) + offset).value


@functools.cache
def _environment_offset() -> int | None:
    """Where a transaction stores its environment. Measured on a new one, so it cannot be stale."""
    lmdb = sys.modules["lmdb"]
    with (
        contextlib.suppress(OSError, lmdb.Error),
        tempfile.TemporaryDirectory() as folder,
        lmdb.open(folder, lock=False, sync=False) as env,
        env.begin() as txn,
    ):
        word = ctypes.sizeof(ctypes.c_void_p)
        for offset in range(object.__basicsize__, type(txn).__basicsize__ - word + 1, word):
            if ctypes.c_void_p.from_address(id(txn) + offset).value == id(env):
                return offset
    return None


def _describe_database(database: Any) -> Handle | None:
    lmdb, kind = sys.modules["lmdb"], "an lmdb database"
    for (process, _, _), env in list(_environments.items()):
        if process is not current_process():
            continue
        # A transaction refuses the database of another environment.
        with contextlib.suppress(lmdb.Error), env.begin() as txn:
            if names := _names_of(env, txn, database):
                field = lazy(call("self.env.open_db", names[0]))
                why = "" if env.flags()["readonly"] else WRITABLE
                return Handle(kind, field, why, reopen=_open_database, args=(env, names[0]))
    field = lazy("self.env.open_db(...)")
    return Handle(kind, field, "the dataset does not hold its environment", orphan=True)


def _open_database(env: Any, name: bytes | None) -> Any:
    with current_process().lock:  # lmdb allows one open at a time
        return env.open_db(name, create=False)


def _names_of(env: Any, txn: Any, database: Any) -> list[bytes | None]:
    """The names that a database may have, which lmdb does not tell. The first has its contents."""
    arguments = () if database is None else (database,)
    wanted = txn.stat(*arguments)

    def is_alike(name: bytes | None, records: int | None) -> bool:
        with _visit(env, name) as (other, candidate):
            pairs = zip(txn.cursor(*arguments), other.cursor(candidate), strict=False)
            return all(mine == theirs for mine, theirs in itertools.islice(pairs, records))

    if wanted == env.stat() and is_alike(None, _RECORDS_COUNTED):
        return [None]
    names: list[bytes | None] = [n for n in _catalogue(env, None) if _statistics(env, n) == wanted]
    while len(names) > 1 and not is_alike(names[0], None):
        del names[0]
    return names


def _catalogue(env: Any, records: int | None) -> list[bytes]:
    """The keys, among the first `records` of the main database, that may name a database."""
    with env.begin(buffers=True) as txn:
        first = itertools.islice(txn.cursor(), records)
        return [bytes(key) for key, value in first if len(value) == _RECORD_BYTES]


def _statistics(env: Any, name: bytes | None) -> Any:
    with contextlib.suppress(sys.modules["lmdb"].Error, ValueError), _visit(env, name) as (txn, db):
        return txn.stat(db)
    return None


@contextlib.contextmanager
def _visit(env: Any, name: bytes | None) -> Iterator[tuple[Any, Any]]:
    """Open a database in a transaction that is aborted, so that it uses up none of `max_dbs`."""
    txn = env.begin()
    try:
        yield txn, env.open_db(name, txn=txn, create=False)
    finally:
        txn.abort()


def _describe_cursor(cursor: Any) -> Handle | None:
    try:
        cursor.key()
    except sys.modules["lmdb"].Error:
        return None
    field = lazy("self.env.begin().cursor()", per_thread=True)
    return Handle("an lmdb cursor", field, "it does not tell which transaction it belongs to")


def _of_lmdb(name: str, describe: Any) -> dict[str, Any]:
    """The C extension's classes name no module, so theirs reads as "builtins"."""

    def checked(value: Any) -> Any:
        is_lmdb = type(value) is getattr(sys.modules.get("lmdb"), name, None)
        return describe(value) if is_lmdb else None

    return {f"builtins.{name}": checked, f"lmdb.{name}": checked}


RECIPES = {
    **_of_lmdb("Environment", _describe_environment),
    **_of_lmdb("Transaction", _describe_transaction),
    **_of_lmdb("_Database", _describe_database),
    **_of_lmdb("Cursor", _describe_cursor),
}
