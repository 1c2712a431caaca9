"""Recipes for lmdb's environments, their named databases, and transactions that are kept open.

The last two have their environment as the first argument of their recipe, so a worker reopens it
once for all of them.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lazyres._adopt.recipes import (
    LOST,
    WRITABLE,
    FileIdentity,
    HandleInfo,
    Recipe,
    call,
    file_by_address,
    file_by_name,
)
from lazyres._fields.inherited import close_inherited
from lazyres._objects.code import is_subclass
from lazyres._os.private.data_libraries import (
    DATABASE_CLASS,
    DATABASE_RECORD_BYTES,
    environment_of,
)
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import Process, current_process
from lazyres._stored import stored

if TYPE_CHECKING:
    import lmdb


# The main database may be huge, so a quick look at it goes through only this many records.
_QUICK_RECORDS = 1024
# lmdb does not tell an environment's `max_dbs`. A worker gets this many more than were counted.
_SPARE_DATABASES = 16

# lmdb refuses to open a file twice in a process, so all datasets and thread workers share one
# environment for it, by process, path and inode. It closes when its last user lets go.
_environments: weakref.WeakValueDictionary[tuple[Process, str, int], lmdb.Environment]
_environments = weakref.WeakValueDictionary()


def _describe_environment(env: lmdb.Environment) -> HandleInfo | None:
    if not _is_open(env):
        return None
    flags: dict[str, object] = dict(env.flags())
    file_id, database_count = _inspect_environment(env)
    max_dbs = database_count + _SPARE_DATABASES
    shown = {name: flags[name] for name in ("subdir", "lock", "readahead") if not flags[name]}
    if database_count:
        shown["max_dbs"] = max_dbs
    path = _environment_path(file_id, flags) if file_id else ...
    source = call("lmdb.open", path, readonly=True, **shown)
    handle = HandleInfo("an lmdb environment", source, shared_in_process=True)
    if file_id is None:
        return handle.refused(LOST)
    _environments[current_process(), file_id.path, file_id.inode] = env
    if not flags["readonly"]:
        return handle.refused(f"{WRITABLE} (give it readonly=True)")
    sizes = {"max_dbs": max_dbs, "map_size": env.info()["map_size"]}
    options = {**sizes, "max_readers": env.max_readers(), **flags}
    return handle.reopened_by(reopen_lmdb, file_id.ignoring_changes(), options)


@stored
def reopen_lmdb(file_id: FileIdentity, options: dict[str, Any]) -> object:
    import lmdb

    process = current_process()
    path = _environment_path(file_id, options)
    file_key = (file_id.path, file_id.inode)
    with process.lock, file_id.opening():
        for key, inherited in list(_environments.items()):
            if key[0] is not process and key[1:] == file_key:
                close_inherited(inherited, path)  # no field holds it, so none has closed it
        env = _environments.get((process, *file_key))
        if env is None or not _is_open(env):
            env = lmdb.open(path, **options)
            _environments[(process, *file_key)] = env
        return env


def _environment_path(file_id: FileIdentity, flags: dict[str, object]) -> str:
    return os.path.dirname(file_id.path) if flags["subdir"] else file_id.path


def _is_open(env: lmdb.Environment) -> bool:
    import lmdb

    try:
        env.flags()
    except lmdb.Error:
        return False
    return True


def _inspect_environment(env: lmdb.Environment) -> tuple[FileIdentity | None, int]:
    """Return the data file, and the number of named databases that it seems to have."""
    import lmdb
    import numpy as np

    name = os.path.join(env.path(), "data.mdb") if env.flags()["subdir"] else env.path()
    # With `max_readers=1` and a kept transaction there is no room for another.
    with contextlib.suppress(lmdb.ReadersFullError), env.begin(buffers=True) as txn:
        cursor = txn.cursor()
        if cursor.first():  # lmdb hides its descriptor, but a key lies in the mapped file
            file_id = file_by_address(np.frombuffer(cursor.key(), np.uint8).ctypes.data, name)
            txn.abort()
            return file_id, len(_possible_names(env, _QUICK_RECORDS))
    return file_by_name(name), 0


def _describe_transaction(txn: lmdb.Transaction) -> HandleInfo | None:
    import lmdb

    try:
        snapshot = txn.id()
        buffers = type(txn.cursor().key()) is not bytes
    except lmdb.Error:  # it has ended
        return None
    kind = "an lmdb transaction"
    env = environment_of(txn)
    base = None if env is None else _describe_environment(env)
    if base is None:
        source = "lmdb.open(..., readonly=True).begin()"
        return HandleInfo(kind, source, "it does not tell its environment")

    handle = HandleInfo(kind, f"{base.source}.begin()", base.why)
    if snapshot != env.info()["last_txnid"]:
        return handle.refused(base.why or "the database was written to after it began")
    try:
        names = _matching_names(env, txn)
        others = [name for name in _possible_names(env, _QUICK_RECORDS) if _stat(env, name)]
    except lmdb.ReadersFullError:
        return handle.refused("its `max_readers` leaves no room for a worker's")
    if not names:
        return handle.refused("the name of its database is unknown")
    return handle.reopened_by(begin_lmdb_transaction, env, names[0], others, buffers, snapshot)


@stored
def begin_lmdb_transaction(
    env: Any, name: bytes | None, others: list[bytes], buffers: bool, snapshot: int
) -> object:
    for other in others:  # a transaction sees only the databases that were opened before it
        open_lmdb_database(env, other)
    txn = env.begin(db=open_lmdb_database(env, name), buffers=buffers)
    if txn.id() != snapshot:
        raise ResourceError(
            f"{env.path()} was written to after the dataset began its transaction, so a new one "
            "could give other data. Create the dataset again."
        )
    return txn


def _describe_database(database: object) -> HandleInfo:
    """A database does not tell its environment, so each known one is tried."""
    import lmdb

    kind = "an lmdb database"
    for (process, _, _), env in list(_environments.items()):
        if process is not current_process():
            continue
        # A transaction raises if it is given the database of another environment.
        with contextlib.suppress(lmdb.Error), env.begin() as txn:
            names = _matching_names(env, txn, database)
            if names:
                why = "" if env.flags()["readonly"] else WRITABLE
                handle = HandleInfo(kind, call("self.env.open_db", names[0]), why)
                return handle.reopened_by(open_lmdb_database, env, names[0])
    why = "the dataset does not hold its environment"
    return HandleInfo(kind, "self.env.open_db(...)", why, needs_parent=True)


@stored
def open_lmdb_database(env: lmdb.Environment, name: bytes | None) -> object:
    with current_process().lock:  # lmdb allows one open at a time
        return env.open_db(name, create=False)


def _matching_names(
    env: lmdb.Environment, txn: lmdb.Transaction, *database: Any
) -> list[bytes | None]:
    """Return a list that starts with the name of `database`, or of the transaction's own.

    lmdb does not tell that name, so the statistics are compared, and the records if several
    databases have the same. The main database's name is None. The list is empty if none matches.
    """
    wanted = txn.stat(*database)

    def has_same_records(name: bytes | None, limit: int | None = None) -> bool:
        with _borrowed_database(env, name) as (other_txn, candidate):
            pairs = zip(txn.cursor(*database), other_txn.cursor(candidate), strict=False)
            return all(mine == theirs for mine, theirs in itertools.islice(pairs, limit))

    if wanted == env.stat() and has_same_records(None, _QUICK_RECORDS):
        return [None]
    names: list[bytes | None] = [
        name for name in _possible_names(env) if _stat(env, name) == wanted
    ]
    while len(names) > 1 and not has_same_records(names[0]):
        del names[0]
    return names


def _possible_names(env: lmdb.Environment, limit: int | None = None) -> list[bytes]:
    """Return the keys, among the first `limit` of the main database, that may name a database."""
    with env.begin(buffers=True) as txn:
        records = itertools.islice(txn.cursor(), limit)
        return [bytes(key) for key, value in records if len(value) == DATABASE_RECORD_BYTES]


def _stat(env: lmdb.Environment, name: bytes) -> object:
    """Return the statistics of the database of this name, or None if there is none."""
    import lmdb

    try:
        with _borrowed_database(env, name) as (txn, database):
            return txn.stat(database)
    except (lmdb.Error, ValueError):
        return None


@contextlib.contextmanager
def _borrowed_database(
    env: lmdb.Environment, name: bytes | None
) -> Iterator[tuple[lmdb.Transaction, Any]]:
    """Open a database in a transaction that is aborted, so that it uses up none of `max_dbs`."""
    txn = env.begin()
    try:
        yield txn, env.open_db(name, txn=txn, create=False)
    finally:
        txn.abort()


def _describe_cursor(cursor: lmdb.Cursor) -> HandleInfo | None:
    import lmdb

    try:
        cursor.key()
    except lmdb.Error:  # its transaction has ended
        return None
    why = "it does not tell which transaction it belongs to"
    return HandleInfo("an lmdb cursor", "self.env.begin().cursor()", why, per="thread")


def _lmdb_recipes(name: str, describe: Recipe) -> dict[str, Recipe]:
    """The C extension's classes give "builtins" as their module, as another library's may."""

    def describe_if_lmdbs(value: object) -> HandleInfo | None:
        is_lmdbs = is_subclass(type(value), "lmdb", name)
        return describe(value) if is_lmdbs else None

    return {f"builtins.{name}": describe_if_lmdbs, f"lmdb.{name}": describe_if_lmdbs}


RECIPES: dict[str, Recipe] = {
    **_lmdb_recipes("Environment", _describe_environment),
    **_lmdb_recipes("Transaction", _describe_transaction),
    **_lmdb_recipes(DATABASE_CLASS, _describe_database),
    **_lmdb_recipes("Cursor", _describe_cursor),
}
