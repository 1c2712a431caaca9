"""xarray's private names.

What lazyres knows of lmdb's insides. lmdb itself is never imported.

joblib's private names.

h5py's private names. h5py itself is never imported.

Private names of fsspec and of its filesystems.
"""

import contextlib
import ctypes
import functools
import inspect
import os
import random
import sys
import tempfile
import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any


def inherits_find(fs: Any) -> bool:
    """Whether `fs.find` is fsspec's general one, which walks folder by folder."""
    from fsspec import AbstractFileSystem
    from fsspec.asyn import AsyncFileSystem

    if isinstance(fs, AsyncFileSystem):
        return type(fs)._find is AsyncFileSystem._find
    return type(fs).find is AbstractFileSystem.find


def wrap_opened_files(fs: Any, wrap: Callable[[Any], Any]) -> None:
    """Pass each file that `fs` opens through `wrap`, before it is decompressed or decoded."""
    open_file = fs._open
    fs._open = lambda *args, **kwargs: wrap(open_file(*args, **kwargs))


def wrap_fetches(file: Any, wrap: Callable[[Callable[..., bytes]], Callable[..., bytes]]) -> None:
    """Wrap the function with which an open file fetches a range, if it has one."""
    if fetch := getattr(getattr(file, "cache", None), "fetcher", None):
        file.cache.fetcher = wrap(fetch)


def limit_read_ahead(fs: Any, size: int) -> None:
    """For an archive's filesystem: how far it reads ahead in the remote file that holds it."""
    cache = getattr(getattr(fs, "fo", None), "cache", None)
    if cache is not None and cache.name in ("bytes", "readahead"):
        cache.blocksize = min(cache.blocksize, size)


def keep_clients_off_global_random() -> None:
    """Their threads draw from `random`, which would change the draws of the running sample.

    gcsfs does so for its backoff. Azure's SDK does for a token's renewal, and through `uuid1` for
    each request's id where Python lacks libuuid, as on Windows.
    """
    for name in ("gcsfs.retry", "azure.core.pipeline.policies._authentication_async"):
        if module := sys.modules.get(name):
            vars(module)["random"] = random.SystemRandom()
    if module := sys.modules.get("azure.storage.blob._shared.policies"):
        vars(module)["uuid"] = types.SimpleNamespace(**{**vars(uuid), "uuid1": uuid.uuid4})


def take_paths_literally(fs: Any) -> None:
    """adlfs parses each path as a URL, and so would read `a` when asked for `a#1`."""
    # Inside a chain, this is fsspec's cached instance, to which the user may give real URLs.
    parse, urls = type(fs)._strip_protocol, ("az://", "abfs://", "abfss://")
    fs._strip_protocol = lambda path: parse(path) if str(path).startswith(urls) else path


def holds_global_lock() -> bool:
    """Whether this thread holds the lock that h5py takes around every call into HDF5."""
    lock = getattr(sys.modules.get("h5py._objects"), "phil", None)
    return lock is not None and bool(getattr(lock, "_is_owned", bool)())


@contextlib.contextmanager
def without_global_lock() -> Iterator[None]:
    """Let go of that lock during the block, however often this thread has taken it."""
    with contextlib.ExitStack() as stack:
        while holds_global_lock():
            (lock := sys.modules["h5py._objects"].phil).release()
            stack.callback(lock.acquire)
        yield


@functools.cache
def guard_lock_at_fork() -> None:
    """Let no child inherit the lock from a thread that it lacks. Later h5py does this too."""
    lock = sys.modules["h5py._objects"].phil
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def attributes_owner(attributes: Any) -> Any:
    """The low-level identifier of the object whose `.attrs` these are."""
    return attributes._id


def is_array_wrapper(module: str) -> bool:
    """Whether a pickle that names this module has raw arrays between its opcodes."""
    return module.endswith("joblib.numpy_pickle")  # scikit-learn once had a copy of its own


def array_wrapper(name: str, load_pickle: Callable[[Any], Any]) -> type | None:
    """For that name of the module: a wrapper that reads arrays of objects with `load_pickle`.

    Before release 1.6, joblib's own gives them to `pickle.load`, past any `find_class`.
    """
    from joblib.numpy_pickle import NumpyArrayWrapper

    class Wrapper(NumpyArrayWrapper):  # type: ignore[misc]
        def __setstate__(self, state: dict[str, Any]) -> None:
            # A file that replaced a method would be handed the unpickler.
            for key, value in state.items():
                if not hasattr(Wrapper, key):
                    setattr(self, key, value)

        def read_array(self, unpickler: Any, *options: Any) -> Any:
            if self.dtype.hasobject:
                return load_pickle(unpickler.file_handle)
            return super().read_array(unpickler, *options)

    return Wrapper if name == NumpyArrayWrapper.__name__ else None


def unpickler_for(file: Any) -> Any:
    """What `joblib.load` uses, which itself has no way to choose a device or an encoding."""
    from joblib.numpy_pickle import NumpyUnpickler

    option = "ensure_native_byte_order"  # since joblib 1.5
    options = {option: True} if option in inspect.signature(NumpyUnpickler).parameters else {}
    return NumpyUnpickler("", file, **options)


#: The class of what `Environment.open_db` returns.
DATABASE_CLASS = "_Database"
#: The main database lists the named ones, each under its name as a record of this size.
DATABASE_RECORD_BYTES = 48

# A later version might keep the pointer without keeping the environment alive.
_KNOWN_MAJOR_VERSIONS = ("1", "2", "3")


def environment_of(txn: Any) -> Any:
    """The environment of an open transaction, or None where it cannot be found safely.

    Datasets often keep the transaction alone, and the C extension has no attribute that leads back.
    So the pointer is read from its struct, where a wrong guess would crash the process.
    """
    if hasattr(txn, "env"):  # the cffi implementation
        return txn.env
    is_known = sys.modules["lmdb"].__version__.partition(".")[0] in _KNOWN_MAJOR_VERSIONS
    if not is_known or sys.implementation.name != "cpython" or not (offset := _pointer_offset()):
        return None
    return ctypes.py_object.from_address(id(txn) + offset).value


@functools.cache
def _pointer_offset() -> int | None:
    """The one place in a new transaction that points at its environment, with a reference to it."""
    lmdb, word = sys.modules["lmdb"], ctypes.sizeof(ctypes.c_void_p)
    with (
        contextlib.suppress(OSError, lmdb.Error),
        tempfile.TemporaryDirectory() as folder,
        lmdb.open(folder, lock=False, sync=False) as env,
    ):
        references = sys.getrefcount(env)
        with env.begin() as txn:
            offsets = range(object.__basicsize__, type(txn).__basicsize__ - word + 1, word)
            found = [
                o for o in offsets if ctypes.c_void_p.from_address(id(txn) + o).value == id(env)
            ]
            if len(found) == 1 and sys.getrefcount(env) > references:
                return found[0]
    return None


def has_open_file(manager: Any) -> bool:
    """Of a `CachingFileManager`, whose cache holds the open files of the whole process."""
    return manager._key in manager._cache
