"""Telling what kind of value a field has: a connection, bulk data, or something without state.

The libraries that this knows are not imported.
"""

import enum
import functools
import types
from typing import Any

from lazyres._fields.inherited import process_wide_types
from lazyres._objects.code import (
    cached_per_class,
    is_dataset,
    is_subclass,
    package_of_class,
    packages_of,
)
from lazyres._objects.walk import is_skipped, length, referents
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.sample import other_samples
from lazyres._runtime.waits import after_batch

# By "package.Class". Drivers for databases are known by their `cursor` and `commit` instead.
_CONNECTION_CLASSES = {
    *("_socket.socket", "gevent.socket", "gevent.SocketMixin", "zmq.Socket", "subprocess.Popen"),
    *("http.HTTPConnection", "ftplib.FTP", "imaplib.IMAP4", "smtplib.SMTP", "xmlrpc.Transport"),
    *("multiprocessing._ConnectionBase", "paramiko.SFTPClient", "sqlite3.Cursor"),
    *("psycopg2.cursor", "sqlalchemy.Connection", "sqlalchemy.Session", "apsw.Connection"),
    *("fsspec.FTPFileSystem", "fsspec.SFTPFileSystem"),
}
_SHAREABLE_PACKAGES = {
    # Their clients give each call a connection of its own.
    *("aiobotocore", "aiohttp", "azure", "boto3", "botocore", "fsspec", "google", "grpc"),
    *("httpcore", "httpx", "lazyres", "minio", "psycopg_pool", "psycopg2", "pymongo", "redis"),
    *("requests", "sqlalchemy", "urllib3"),
    # Their objects hold no connection of the user's.
    *("asyncio", "concurrent", "queue", "_queue", "threading", "_thread", "pathlib", "h5py"),
    *("lmdb", "numpy", "pandas", "pyarrow", "tokenizers", "transformers", "datasets", "zarr"),
}
_SHAREABLE_CLASSES = (str, bytes, bytearray, int, float, type, types.FrameType)
# A method that names one of these may connect at any time, also in the middle of a wait.
_CONNECTING_NAMES = {
    *("connect", "create_connection"),
    *("HTTPConnection", "HTTPSConnection", "FTP", "FTP_TLS"),
}
# Py_TPFLAGS_HAVE_GC. Objects of a class without this flag refer to no others.
_HAS_REFERENCES = 1 << 14

# The search runs for each batch. Connections sit near the top of a value, and the rows of a table
# are alike.
_MAX_DEPTH = 6
_MAX_OBJECTS_PER_LEVEL = 500
_MAX_ITEMS = 64
_ROWS_OF_TABLE = 4

# Some of these have an `__exit__`, though they hold nothing that a fork must not share.
_TABLE_CLASSES = [
    ("torch", "Tensor"),
    ("pandas", "DataFrame"),
    ("pyarrow", "Table"),
    ("datasets", "Dataset"),
    ("datasets", "DatasetDict"),
]


class ReachesWorkers:
    """Marks what `share`, `per_worker` and `pickle_dict` give: a worker can use it as it is."""

    __slots__ = ()


def is_stateless(value: Any) -> bool:
    """Whether samples can use the value at the same time without disturbing each other."""
    kind = type(value)
    if is_subclass(kind, "numpy", "ndarray"):
        # A writable array may be a buffer that each sample reads into.
        return not (value.flags.writeable or value.dtype.hasobject)
    if is_subclass(kind, "h5py", "HLObject"):
        return True
    return issubclass(kind, (bytes, str, *process_wide_types()))


def is_array(value: object) -> bool:
    # The type is asked first, since a proxy would pass the question on to its server.
    if not hasattr(type(value), "__array__"):
        return False
    return isinstance(getattr(value, "shape", None), tuple)


def is_bulk_data(value: Any) -> bool:
    """Whether the value is an array or a table, which cannot hold a handle."""
    kind = type(value)
    if is_subclass(kind, "numpy", "ndarray"):
        return not value.dtype.hasobject
    if issubclass(kind, ReachesWorkers):
        return True
    return any(is_subclass(kind, module, name) for module, name in _TABLE_CLASSES)


class ConnectionWatch:
    """Notices a connection that is opened inside a value which samples already share.

    It searches the value when a concurrent batch first reads it, and again at the batch's end.
    """

    def __init__(self, label: str, value: object, owner: object) -> None:
        self._label = label
        self._value = value
        self._owner_id = id(owner)
        self._is_check_scheduled = False
        self._was_shared = False

    def may_share(self) -> bool:
        """Whether the running sample may have the value that the others have."""
        if not self._is_check_scheduled:
            if holds_connection(self._value, self._owner_id):
                return False
            self._is_check_scheduled = after_batch(self._check)
        if not self._was_shared:
            self._was_shared = bool(other_samples())
        return True

    def _check(self) -> None:
        self._is_check_scheduled = False
        if self._was_shared and holds_connection(self._value, self._owner_id):
            raise ResourceError(
                f"A connection was opened inside {self._label} while several samples were using "
                "that value, so they may have read each other's answers. Declare the field with "
                'per="thread", or open the connection in its factory.'
            )


class _ConnectionUse(enum.Enum):
    CONNECTION = "Only one sample may talk on it at a time."
    SHAREABLE = "All samples may use it at once."
    HOLDER = "What it holds decides."


def may_hold_connection(value: object) -> bool:
    """False if the value cannot come to hold a connection either: a pooled client, or a table."""
    if _sharing_of(type(value)) is _ConnectionUse.SHAREABLE:
        return False
    is_table = length(value) > _MAX_ITEMS
    return not is_table or holds_connection(value)


def holds_connection(value: object, owner_id: int | None = None) -> bool:
    """Whether the value is or holds a connection, other than through the field's owner."""
    # This runs twice for each batch. Unlike `walk`, it drops a wide level's surplus in one step.
    level = [value]
    seen = {owner_id}
    for _ in range(_MAX_DEPTH):
        below = []
        for each in level:
            sharing = _sharing_of(type(each))
            if sharing is _ConnectionUse.SHAREABLE or id(each) in seen:
                continue
            if sharing is _ConnectionUse.CONNECTION:
                return True
            seen.add(id(each))
            below += referents(each, _MAX_ITEMS, _ROWS_OF_TABLE)
        level = below[:_MAX_OBJECTS_PER_LEVEL]
    return False


@cached_per_class
def _sharing_of(kind: type) -> _ConnectionUse:
    names = {f"{package_of_class(base)}.{base.__name__}" for base in kind.__mro__}
    if names & _CONNECTION_CLASSES or (hasattr(kind, "cursor") and hasattr(kind, "commit")):
        return _ConnectionUse.CONNECTION
    if _is_shareable(kind):
        return _ConnectionUse.SHAREABLE
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return _ConnectionUse.CONNECTION if any(map(_may_connect, members)) else _ConnectionUse.HOLDER


def _is_shareable(kind: type) -> bool:
    if is_skipped(kind) or issubclass(kind, _SHAREABLE_CLASSES):
        return True
    if package_of_class(kind) == "torch" or not kind.__flags__ & _HAS_REFERENCES:
        return True
    if is_dataset(kind):  # its bases say nothing of what it holds
        return False
    return not _SHAREABLE_PACKAGES.isdisjoint(packages_of(kind))


def _may_connect(member: Any) -> bool:
    """Whether a class's member is a method or property that may connect its instance."""
    if type(member) is property:
        member = member.fget
    elif type(member) is functools.cached_property:
        member = member.func
    if type(member) is not types.FunctionType:
        return False
    return not _CONNECTING_NAMES.isdisjoint(member.__code__.co_names)
