"""Recipes for HDF5 and lmdb: a file, and the handles that are opened from it by name.

Such a handle has its file as the first argument of its recipe, so a worker reopens the file once
for all of them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import itertools
import operator
import os
import sys
import uuid
import weakref
from collections.abc import Iterator
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple

from lazyres._adopt.recipes import (
    LOST,
    SUBCLASS,
    WRITABLE,
    FileIdentity,
    HandleInfo,
    Recipe,
    call,
    file_by_address,
    file_by_descriptor,
    file_by_name,
    file_by_open_name,
    shown_path,
)
from lazyres._fields.inherited import close_inherited
from lazyres._os.private.data_libraries import (
    DATABASE_CLASS,
    DATABASE_RECORD_BYTES,
    attributes_owner,
    environment_of,
)
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import Process, current_process
from lazyres._stored import stored

if TYPE_CHECKING:
    import h5py
    import lmdb

# HDF5

# Importing one of these registers compression filters, which a spawned worker would lack.
_PLUGINS = ("hdf5plugin", "bitshuffle.h5")
_DEFAULT_DRIVERS = ("sec2", "windows")
_CACHE_OPTIONS = ("rdcc_nslots", "rdcc_nbytes", "rdcc_w0")
_PAGE_OPTIONS = ("page_buf_size", "min_meta_keep", "min_raw_keep")
# h5py's `locking`, by what `get_file_locking` returns for it.
_LOCKING = {(0, 0): False, (1, 0): True, (1, 1): "best-effort"}
# Before this version of HDF5, an open file reports the default locking, whatever it was given.
_FIRST_TO_REPORT_LOCKING = (1, 14, 5)
# A forked child inherits this value along with HDF5's identifiers. A spawned one has neither.
_PROGRAM_ID = uuid.uuid4().hex


class _H5Location(NamedTuple):
    """Where an open HDF5 file comes from."""

    file_id: FileIdentity | None
    #: The path for a fix.
    path: str | EllipsisType
    #: Why the file cannot be reopened, if it cannot.
    why: str
    #: As in `HandleInfo`.
    shared: bool


def _locate_h5_file(file: h5py.File) -> _H5Location:
    file_id = None
    why = ""
    if file.driver in _DEFAULT_DRIVERS:
        # HDF5 looks for linked files beside the name it was given, which may be a symbolic link.
        file_id = file_by_descriptor(file.id.get_vfd_handle(), file.filename, prefer_name=True)
    elif file.driver == "stdio":
        file_id = file_by_open_name(file.filename)
    elif file.driver == "core":  # it has read and closed the file, so only the size can be compared
        file_id = file_by_name(file.filename)
        if file_id and file_id.version and file_id.version[0] != file.id.get_filesize():
            file_id = None
    else:
        why = f"it reads through HDF5's {file.driver} driver"
    if not why and file.mode != "r":
        why = WRITABLE
    elif not why and file_id is None:
        why = LOST
    path = file_id.path if file_id else _mounted_path(file)
    return _H5Location(file_id, path or ..., why, shared=not _is_safe_after_fork(file))


def _mounted_path(file: h5py.File) -> str | None:
    from lazyres._mount.libraries import mounted_path_of  # which imports NumPy

    return mounted_path_of(file)


def _is_safe_after_fork(file: h5py.File) -> bool:
    """Whether the file has no descriptor that a forked child would share."""
    if file.driver == "core":
        _, has_backing_store = file.id.get_access_plist().get_fapl_core()
        return file.mode == "r" or not has_backing_store
    if file.driver == "fileobj":
        return bool(_mounted_path(file)) or "BytesIO object" in file.filename
    return False


def _describe_h5_file(file: h5py.File) -> HandleInfo | None:
    if not file.id.valid:
        return None
    file_id, path, why, shared = _locate_h5_file(file)
    options = _h5_options(file, file_id.path) if file_id else {}
    source = call("lazyres.h5_file", path, **options)
    handle = HandleInfo("an HDF5 file", source, why, per=None, shared=shared)
    if why or file_id is None:
        return handle
    if _is_h5_subclass(file):
        return handle.refused(SUBCLASS)

    if file.swmr_mode:
        file_id = file_id.ignoring_changes()
    plugins = [name for name in _PLUGINS if name in sys.modules]
    # `dataset.file` is a new object each time, around the same identifier.
    handle = dataclasses.replace(handle, identity=("h5", file.id.id), shared_in_process=not shared)
    if shared:
        return handle.reopened_by(reopen_h5_file, file_id, options, plugins)
    return handle.reopened_by(reuse_h5_image, _image_token(file.id), file_id, options, plugins)


@stored
def reopen_h5_file(file_id: FileIdentity, options: dict[str, object], plugins: list[str]) -> object:
    for plugin in plugins:
        importlib.import_module(plugin)
    import h5py

    with file_id.opening() as path:
        return h5py.File(path, "r", **options)


@stored
def reuse_h5_image(token: str, *args: Any) -> object:
    """Return the parent's in-memory file to a forked worker. Reopening would load another copy."""
    import h5py

    for identifier in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        if _image_token(identifier) == token:
            return h5py.File(identifier)
    return reopen_h5_file(*args)


def _image_token(identifier: h5py.h5f.FileID) -> str:
    return f"{_PROGRAM_ID} {identifier.id} {identifier.name!r}"


def _h5_options(file: h5py.File, path: str) -> dict[str, object]:
    """Return the arguments that the file was opened with, where they are not the defaults."""
    import h5py

    given = _access_options(file.id.get_access_plist())
    defaults = _access_options(h5py.h5p.create(h5py.h5p.FILE_ACCESS))
    options = {name: value for name, value in given.items() if value != defaults[name]}
    if file.libver[0] != "earliest":
        options["libver"] = file.libver
    if file.swmr_mode:
        options["swmr"] = True
    if file.driver not in _DEFAULT_DRIVERS:
        options["driver"] = file.driver
    if h5py.version.hdf5_version_tuple >= _FIRST_TO_REPORT_LOCKING or file.driver == "core":
        return options
    # HDF5 refuses to open a file again with other locking, so the one that works is the file's.
    attempts = [options] + [options | {"locking": locking} for locking in _LOCKING.values()]
    for attempt in attempts:
        with contextlib.suppress(OSError, ValueError):
            h5py.File(path, "r", **attempt)
            return attempt
    return options


def _access_options(plist: h5py.h5p.PropFAID) -> dict[str, object]:
    options: dict[str, object] = dict(zip(_CACHE_OPTIONS, plist.get_cache()[1:], strict=True))
    options.update(zip(_PAGE_OPTIONS, plist.get_page_buffer_size(), strict=True))
    if hasattr(plist, "get_file_locking"):  # from HDF5 1.12.1
        options["locking"] = _LOCKING.get(tuple(plist.get_file_locking()))
    return options


def _is_h5_subclass(value: object) -> bool:
    """Whether the class may add state to h5py's. Those of a local `h5_file` only add checks."""
    from lazyres._formats.hdf5.guards import Guarded  # which imports h5py

    kind = type(value)
    return not kind.__module__.startswith("h5py.") and not issubclass(kind, Guarded)


def _describe_h5_member(member: h5py.HLObject) -> HandleInfo | None:
    import h5py

    if not member.id.valid:
        return None
    file = member.file
    name = member.name
    _, path, why, shared = _locate_h5_file(file)
    if issubclass(type(member), h5py.Dataset):
        source = call("lazyres.h5_array", path, name or ...)
        handle = HandleInfo("an HDF5 dataset", source, why, per=None, shared=shared)
    else:
        source = f"{call('h5py.File', path, 'r')}[{name!r}]"
        handle = HandleInfo("an HDF5 group", source, why, shared=shared)
    is_reachable = bool(name) and file.get(name) == member
    if not is_reachable:
        return handle.refused(why or "no path in its file leads to it")
    if _is_h5_subclass(member):
        return handle.refused(SUBCLASS)
    return handle.reopened_by(operator.getitem, file, name)


def _describe_h5_attributes(attributes: h5py.AttributeManager) -> HandleInfo | None:
    import h5py

    identifier = attributes_owner(attributes)
    if not identifier.valid:
        return None
    file = h5py.File(identifier)
    name = h5py.h5i.get_name(identifier)
    file_id, _, why, shared = _locate_h5_file(file)
    source = f"{call('h5py.File', shown_path(file_id), 'r')}[{name!r}].attrs"
    handle = HandleInfo("HDF5 attributes", source, why, shared=shared)
    if not name:
        return handle.refused(why or "no path in their file leads to them")
    return handle.reopened_by(reopen_h5_attributes, file, name)


@stored
def reopen_h5_attributes(file: h5py.File, name: bytes) -> object:
    return file[name].attrs


def _describe_h5_identifier(identifier: Any) -> HandleInfo | None:
    if not identifier.valid:
        return None
    return HandleInfo("a low-level HDF5 identifier", "...", "only h5py's own objects are known")


# lmdb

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
        is_lmdbs = type(value) is getattr(sys.modules.get("lmdb"), name, None)
        return describe(value) if is_lmdbs else None

    return {f"builtins.{name}": describe_if_lmdbs, f"lmdb.{name}": describe_if_lmdbs}


RECIPES: dict[str, Recipe] = {
    "h5py.File": _describe_h5_file,
    "h5py.HLObject": _describe_h5_member,
    "h5py.AttributeManager": _describe_h5_attributes,
    "h5py.DatasetID": _describe_h5_identifier,
    "h5py.GroupID": _describe_h5_identifier,
    **_lmdb_recipes("Environment", _describe_environment),
    **_lmdb_recipes("Transaction", _describe_transaction),
    **_lmdb_recipes(DATABASE_CLASS, _describe_database),
    **_lmdb_recipes("Cursor", _describe_cursor),
}
