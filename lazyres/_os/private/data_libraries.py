"""The private names of fsspec, h5py, joblib, lmdb, NumPy and xarray, in that order.

Importing this module imports none of them.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import inspect
import os
import random
import struct
import sys
import tempfile
import types
import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import h5py
    import numpy as np
    from fsspec import AbstractFileSystem

# fsspec and its filesystems


def inherits_find(fs: AbstractFileSystem) -> bool:
    """Whether `fs.find` is fsspec's general one, which walks folder by folder."""
    from fsspec import AbstractFileSystem
    from fsspec.asyn import AsyncFileSystem

    if isinstance(fs, AsyncFileSystem):
        return type(fs)._find is AsyncFileSystem._find
    return type(fs).find is AbstractFileSystem.find


def wrap_opened_files(fs: AbstractFileSystem, wrap: Callable[[Any], object]) -> None:
    """Pass each file that `fs` opens through `wrap`, before it is decompressed or decoded."""
    open_file = fs._open
    fs._open = lambda *args, **kwargs: wrap(open_file(*args, **kwargs))


def fetcher_of(file: object) -> Callable[..., bytes] | None:
    """The function with which an open fsspec file fetches a range, if it has one."""
    cache = getattr(file, "cache", None)
    return getattr(cache, "fetcher", None)


def wrap_fetches(file: Any, wrap: Callable[[Callable[..., bytes]], Callable[..., bytes]]) -> None:
    fetch = fetcher_of(file)
    if fetch is not None:
        file.cache.fetcher = wrap(fetch)


def limit_read_ahead(fs: AbstractFileSystem, size: int) -> None:
    """Limit how far the filesystem of an archive reads ahead in the remote file that holds it."""
    archive_file = getattr(fs, "fo", None)
    cache = getattr(archive_file, "cache", None)
    if cache is not None and cache.name in ("bytes", "readahead"):
        cache.blocksize = min(cache.blocksize, size)


def keep_clients_off_global_random() -> None:
    """Stop the threads of cloud clients from drawing from `random`, and changing a sample's draws.

    gcsfs and google-auth draw for their backoff. Azure's SDK draws for a token's renewal, and
    through `uuid1` for each request's id where Python lacks libuuid, as on Windows.
    """
    for name in (
        "gcsfs.retry",
        "google.auth._exponential_backoff",
        "azure.core.pipeline.policies._authentication_async",
    ):
        module = sys.modules.get(name)
        if module is not None:
            vars(module)["random"] = random.SystemRandom()

    policies = sys.modules.get("azure.storage.blob._shared.policies")
    if policies is not None:
        patched_uuid = types.SimpleNamespace(**vars(uuid))
        patched_uuid.uuid1 = uuid.uuid4
        vars(policies)["uuid"] = patched_uuid


def has_client_certificate(fs: AbstractFileSystem) -> bool:
    """Whether gcsfs shows Google a certificate. Its older releases never do."""
    return bool(getattr(fs, "_use_client_cert", False))


def take_paths_literally(fs: AbstractFileSystem) -> None:
    """Stop adlfs from parsing each path as a URL, and so reading `a` when asked for `a#1`."""
    parse_url = type(fs)._strip_protocol

    def strip_protocol(path: object) -> object:
        # Inside a chained URL, `fs` is fsspec's cached instance, which the user may give real URLs.
        if str(path).startswith(("az://", "abfs://", "abfss://")):
            return parse_url(path)
        return path

    fs._strip_protocol = strip_protocol


# h5py


def holds_global_lock() -> bool:
    """Whether this thread holds the lock that h5py takes around every call into HDF5."""
    lock = getattr(sys.modules.get("h5py._objects"), "phil", None)
    if lock is None:
        return False
    is_owned = getattr(lock, "_is_owned", None)
    return is_owned is not None and bool(is_owned())


@contextlib.contextmanager
def without_global_lock() -> Iterator[None]:
    """Release h5py's global lock during the block, however often this thread has taken it."""
    with contextlib.ExitStack() as on_exit:
        while holds_global_lock():
            lock = sys.modules["h5py._objects"].phil
            lock.release()
            on_exit.callback(lock.acquire)
        yield


@functools.cache
def guard_lock_at_fork() -> None:
    """Make each fork wait for h5py's global lock, as newer releases of h5py do themselves.

    If another thread held the lock during a fork, nothing in the child would ever release it.
    """
    lock = sys.modules["h5py._objects"].phil
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def attributes_owner(attributes: h5py.AttributeManager) -> Any:
    """The low-level identifier of the HDF5 object whose `.attrs` these are."""
    return attributes._id


# joblib


def is_array_wrapper(module: str) -> bool:
    """Whether this is the module of joblib's array wrappers.

    A pickle that names the module has raw arrays between its opcodes.
    """
    return module.endswith("joblib.numpy_pickle")  # old files name scikit-learn's copy of joblib


def array_wrapper(name: str, load_pickle: Callable[[Any], object]) -> type | None:
    """A safe stand-in for the class `name` of that module, or None if there is none.

    The stand-in reads arrays of objects with `load_pickle`. Before release 1.6, joblib's own class
    gives them to `pickle.load`, past any `find_class`.
    """
    from joblib.numpy_pickle import NumpyArrayWrapper

    if name != NumpyArrayWrapper.__name__:
        return None

    class Wrapper(NumpyArrayWrapper):  # type: ignore[misc]
        def __setstate__(self, state: dict[str, object]) -> None:
            # A file that replaced a method with a function of its choice would get the unpickler.
            for key, value in state.items():
                if not hasattr(Wrapper, key):
                    setattr(self, key, value)

        def read_array(self, unpickler: Any, *options: object) -> object:
            if self.dtype.hasobject:
                return load_pickle(unpickler.file_handle)
            return super().read_array(unpickler, *options)

    return Wrapper


def unpickler_for(file: object) -> Any:
    """The unpickler behind `joblib.load`, which itself cannot choose a device or an encoding."""
    from joblib.numpy_pickle import NumpyUnpickler

    if "ensure_native_byte_order" in inspect.signature(NumpyUnpickler).parameters:  # from 1.5 on
        return NumpyUnpickler("", file, ensure_native_byte_order=True)
    return NumpyUnpickler("", file)


# lmdb

#: The class of what `Environment.open_db` returns.
DATABASE_CLASS = "_Database"
#: The main database lists the named ones, each under its name as a record of this size.
DATABASE_RECORD_BYTES = 48

# In a later version, a transaction might point at its environment without keeping it alive.
_KNOWN_LMDB_VERSIONS = ("1", "2", "3")


def environment_of(txn: Any) -> Any:
    """The environment of an open lmdb transaction, or None where it cannot be found safely.

    Datasets often keep the transaction alone, and the C extension has no attribute that leads back.
    So the pointer is read from the C struct, where a wrong guess would crash the process.
    """
    if hasattr(txn, "env"):  # the cffi implementation
        return txn.env
    major_version = sys.modules["lmdb"].__version__.partition(".")[0]
    if major_version not in _KNOWN_LMDB_VERSIONS or sys.implementation.name != "cpython":
        return None
    offset = _environment_offset()
    if offset is None:
        return None
    return ctypes.py_object.from_address(id(txn) + offset).value


@functools.cache
def _environment_offset() -> int | None:
    """Where a transaction's struct points at its environment, as found in a trial transaction.

    The result is None unless there is exactly one such pointer, and it holds a reference.
    """
    lmdb = sys.modules["lmdb"]
    with (
        contextlib.suppress(OSError, lmdb.Error),
        tempfile.TemporaryDirectory() as folder,
        lmdb.open(folder, lock=False, sync=False) as env,
    ):
        references_before = sys.getrefcount(env)
        with env.begin() as txn:
            offsets = _offsets_of_pointers(txn, id(env))
            if len(offsets) == 1 and sys.getrefcount(env) > references_before:
                return offsets[0]
    return None


def _offsets_of_pointers(holder: object, address: int) -> list[int]:
    """The offsets at which the C struct of `holder` has a pointer to `address`."""
    pointer_size = ctypes.sizeof(ctypes.c_void_p)
    last_offset = type(holder).__basicsize__ - pointer_size
    offsets = range(object.__basicsize__, last_offset + 1, pointer_size)
    return [at for at in offsets if ctypes.c_void_p.from_address(id(holder) + at).value == address]


# NumPy

_MT19937_LAYOUT = "624Ii"  # the words, then the position


def global_random_state() -> np.random.RandomState:
    """The generator behind the functions of `numpy.random`."""
    import numpy as np

    generator: np.random.RandomState = vars(np.random.mtrand)["_rand"]
    return generator


def bit_generator_memory(generator: object) -> ctypes.Array[ctypes.c_char] | None:
    """A live view of a NumPy bit generator's state, which must never be written to.

    The result is None unless the generator is an MT19937 with the layout that we know.
    """
    import numpy as np

    if type(generator) is not np.random.MT19937:
        return None
    address = generator.ctypes.state_address
    size = struct.calcsize(_MT19937_LAYOUT)
    if not 0 < address - id(generator) <= type(generator).__basicsize__ - size:
        return None  # the view would reach outside the object
    view = (ctypes.c_char * size).from_address(address)
    state = generator.state["state"]
    if view.raw != struct.pack(_MT19937_LAYOUT, *state["key"], state["pos"]):
        return None
    return view


def file_openers() -> dict[str | None, Any]:
    """What `np.loadtxt` opens a file with, by its suffix. The entry for None is `open`."""
    datasource = importlib.import_module("numpy.lib._datasource")
    openers: dict[str | None, Any] = datasource._file_openers._file_openers
    return openers


# xarray


def has_open_file(manager: Any) -> bool:
    """Whether xarray's `CachingFileManager` has its file in the process-wide cache of open ones."""
    return manager._key in manager._cache
