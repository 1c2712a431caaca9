"""lmdb environments, their named databases, and read transactions that are kept open.

lmdb refuses to open a file twice in a process, so every dataset and thread worker shares one
environment for it: the one that was adopted, for as long as that is open.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from lazyres._adopt.recipes.base import (
    LOST,
    WRITABLE,
    FileIdentity,
    HandleInfo,
    by_address,
    by_name,
    call,
)
from lazyres._fields.inherited import close_inherited
from lazyres._os.private import data_libraries as private
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import Process, current_process
from lazyres._stored import stored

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


def _inspect(env: Any) -> tuple[FileIdentity | None, int]:
    """The data file, and a `max_dbs` that is enough. lmdb does not tell the one it was given."""
    import numpy as np

    name = os.path.join(env.path(), "data.mdb") if env.flags()["subdir"] else env.path()
    # With `max_readers=1` and a kept transaction there is no room for another.
    with contextlib.suppress(sys.modules["lmdb"].ReadersFullError), env.begin(buffers=True) as txn:
        if (cursor := txn.cursor()).first():
            file_id = by_address(np.frombuffer(cursor.key(), np.uint8).ctypes.data, name)
            txn.abort()
            return file_id, len(_catalogue(env, _RECORDS_COUNTED)) + _SPARE_DATABASES
    return by_name(name), _SPARE_DATABASES


def _describe_environment(env: Any) -> HandleInfo | None:
    if not _is_open(env):
        return None
    flags, (file_id, max_dbs) = env.flags(), _inspect(env)
    shown = {name: flags[name] for name in ("subdir", "lock", "readahead") if not flags[name]}
    if max_dbs > _SPARE_DATABASES:
        shown["max_dbs"] = max_dbs
    path = _path(file_id, flags) if file_id else ...
    source = call("lmdb.open", path, readonly=True, **shown)
    if file_id:
        _environments[current_process(), file_id.path, file_id.inode] = env
    if file_id is None or not flags["readonly"]:
        why = f"{WRITABLE} (give it readonly=True)" if file_id else LOST
        return HandleInfo("an lmdb environment", source, why)
    options = {"map_size": env.info()["map_size"], "max_readers": env.max_readers(), **flags}
    args = (file_id.ignoring_changes(), {"max_dbs": max_dbs, **options})
    return HandleInfo(
        "an lmdb environment", source, reopen=reopen_lmdb, args=args, shared_in_process=True
    )


def _path(file_id: FileIdentity, flags: dict[str, Any]) -> str:
    return os.path.dirname(file_id.path) if flags["subdir"] else file_id.path


@stored
def reopen_lmdb(file_id: FileIdentity, options: dict[str, Any]) -> Any:
    lmdb, process = importlib.import_module("lmdb"), current_process()
    key = (process, file_id.path, file_id.inode)
    with process.lock, file_id.opening():
        for other, env in list(_environments.items()):
            if other[1:] == key[1:] and other[0] is not process:
                close_inherited(env, _path(file_id, options))  # no field holds it
        if (env := _environments.get(key)) is None or not _is_open(env):
            env = _environments[key] = lmdb.open(_path(file_id, options), **options)
        return env


def _describe_transaction(txn: Any) -> HandleInfo | None:
    lmdb, kind = sys.modules["lmdb"], "an lmdb transaction"
    try:
        snapshot, buffers = txn.id(), type(txn.cursor().key()) is not bytes
    except lmdb.Error:  # ended
        return None
    env = private.environment_of(txn)
    if env is None or (base := _describe_environment(env)) is None:
        return HandleInfo(
            kind, "lmdb.open(..., readonly=True).begin()", "it does not tell its environment"
        )
    source = f"{base.source}.begin()"
    if snapshot != env.info()["last_txnid"]:
        return HandleInfo(kind, source, base.why or "the database was written to after it began")
    try:
        names = _names_of(env, txn, None)
        others = [name for name in _catalogue(env, _RECORDS_COUNTED) if _statistics(env, name)]
    except lmdb.ReadersFullError:
        return HandleInfo(kind, source, "its `max_readers` leaves no room for a worker's")
    if not names:
        return HandleInfo(kind, source, "the name of its database is unknown")
    return HandleInfo(
        kind,
        source,
        base.why,
        reopen=begin_lmdb_transaction,
        args=(env, names[0], others, buffers, snapshot),
    )


@stored
def begin_lmdb_transaction(
    env: Any, name: bytes | None, others: list[bytes], buffers: bool, snapshot: int
) -> Any:
    for other in others:  # a transaction sees only the databases that were opened before it
        open_lmdb_database(env, other)
    txn = env.begin(db=open_lmdb_database(env, name), buffers=buffers)
    if txn.id() != snapshot:
        raise ResourceError(
            f"{env.path()} was written to after the dataset began its transaction, so a new one "
            "could give other data. Create the dataset again."
        )
    return txn


def _describe_database(database: Any) -> HandleInfo | None:
    lmdb, kind = sys.modules["lmdb"], "an lmdb database"
    for (process, _, _), env in list(_environments.items()):
        if process is not current_process():
            continue
        # A transaction refuses the database of another environment.
        with contextlib.suppress(lmdb.Error), env.begin() as txn:
            if names := _names_of(env, txn, database):
                source = call("self.env.open_db", names[0])
                why = "" if env.flags()["readonly"] else WRITABLE
                return HandleInfo(
                    kind, source, why, reopen=open_lmdb_database, args=(env, names[0])
                )
    source = "self.env.open_db(...)"
    return HandleInfo(kind, source, "the dataset does not hold its environment", needs_parent=True)


@stored
def open_lmdb_database(env: Any, name: bytes | None) -> Any:
    with current_process().lock:  # lmdb allows one open at a time
        return env.open_db(name, create=False)


def _names_of(env: Any, txn: Any, database: Any) -> list[bytes | None]:
    """lmdb does not tell a database's name, so compare it with each. The first name fits."""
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
        return [bytes(key) for key, value in first if len(value) == private.DATABASE_RECORD_BYTES]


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


def _describe_cursor(cursor: Any) -> HandleInfo | None:
    try:
        cursor.key()
    except sys.modules["lmdb"].Error:
        return None
    why = "it does not tell which transaction it belongs to"
    return HandleInfo("an lmdb cursor", "self.env.begin().cursor()", why, per="thread")


def _of_lmdb(name: str, describe: Any) -> dict[str, Any]:
    """The C extension's classes name no module, so theirs reads as "builtins"."""

    def checked(value: Any) -> Any:
        is_lmdb = type(value) is getattr(sys.modules.get("lmdb"), name, None)
        return describe(value) if is_lmdb else None

    return {f"builtins.{name}": checked, f"lmdb.{name}": checked}


RECIPES = {
    **_of_lmdb("Environment", _describe_environment),
    **_of_lmdb("Transaction", _describe_transaction),
    **_of_lmdb(private.DATABASE_CLASS, _describe_database),
    **_of_lmdb("Cursor", _describe_cursor),
}
