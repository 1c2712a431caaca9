"""What lazyres knows of lmdb's insides. lmdb itself is never imported."""

import contextlib
import ctypes
import functools
import sys
import tempfile
from typing import Any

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
