"""Noticing a connection that is opened inside a field's value that samples already share.

What torch knows of workers: whether this process is one, and which datasets they have.

What any field must know of particular libraries, also a user's own. None of them is imported.

Telling whether a field's value holds a connection, on which one sample may talk at a time.
"""

import enum
import functools
import gc
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

from lazyres._fields.inherited import process_wide_types
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.sample import other_samples
from lazyres._runtime.waits import after_batch

# By "package.Class". Drivers for databases are known by their `cursor` and `commit` instead.
_CONNECTIONS = {
    *("_socket.socket", "gevent.socket", "gevent.SocketMixin", "zmq.Socket", "subprocess.Popen"),
    *("http.HTTPConnection", "ftplib.FTP", "imaplib.IMAP4", "smtplib.SMTP", "xmlrpc.Transport"),
    *("multiprocessing._ConnectionBase", "paramiko.SFTPClient", "sqlite3.Cursor"),
    *("psycopg2.cursor", "sqlalchemy.Connection", "sqlalchemy.Session", "apsw.Connection"),
    *("fsspec.FTPFileSystem", "fsspec.SFTPFileSystem"),
}
# Objects of these packages give each call a connection of its own, or hold none of the user's.
_SHAREABLE = {
    *(
        "aiobotocore",
        "aiohttp",
        "azure",
        "boto3",
        "botocore",
        "fsspec",
        "google",
        "grpc",
        "httpcore",
    ),
    *(
        "httpx",
        "lazyres",
        "minio",
        "psycopg_pool",
        "psycopg2",
        "pymongo",
        "redis",
        "requests",
        "sqlalchemy",
    ),
    *("urllib3", "asyncio", "concurrent", "logging", "multiprocessing", "queue", "_queue"),
    *("threading", "_thread", "pathlib", "unittest", "_pytest", "ray", "tqdm", "wandb", "h5py"),
    *("lmdb", "numpy", "pandas", "pyarrow", "tokenizers", "transformers", "datasets", "zarr"),
}
# A method that names one of these may connect at any time, also in the middle of a wait.
_CONNECTING = {
    "connect",
    "create_connection",
    "HTTPConnection",
    "HTTPSConnection",
    "FTP",
    "FTP_TLS",
}
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_ATOMS = (str, bytes, bytearray, int, float, type(None), type, types.ModuleType, types.FrameType)
_HAS_REFERENCES = 1 << 14  # Py_TPFLAGS_HAVE_GC
# The search runs for each batch. Connections sit near the top of a value, and tables hold none.
_DEPTH, _WIDTH, _OBJECTS = 6, 64, 500


class _Role(enum.Enum):
    CONNECTION = enum.auto()
    SHAREABLE = enum.auto()
    HOLDER = enum.auto()


@functools.lru_cache(maxsize=1024)
def _role_of(kind: type) -> _Role:
    packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
    names = {f"{p}.{base.__name__}" for p, base in zip(packages, kind.__mro__, strict=True)}
    if names & _CONNECTIONS or (hasattr(kind, "cursor") and hasattr(kind, "commit")):
        return _Role.CONNECTION
    is_dataset = "torch.Dataset" in names  # whose bases say nothing of what it holds
    if not is_dataset and not _SHAREABLE.isdisjoint(packages):
        return _Role.SHAREABLE
    if issubclass(kind, _ATOMS) or packages[0] == "torch" or not kind.__flags__ & _HAS_REFERENCES:
        return _Role.SHAREABLE
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return _Role.CONNECTION if any(map(_connects, members)) else _Role.HOLDER


def _connects(member: Any) -> bool:
    if type(member) is property:
        member = member.fget
    elif type(member) is functools.cached_property:
        member = member.func
    return type(member) is types.FunctionType and bool(_CONNECTING & {*member.__code__.co_names})


def may_hold_connection(value: Any) -> bool:
    """False if the value cannot come to hold one either: a pooled client, say, or a table."""
    kind: type = type(value)
    if _role_of(kind) is _Role.SHAREABLE:
        return False
    return not _is_long(value) or holds_connection(value, 0)


def holds_connection(value: Any, owner_id: int) -> bool:
    """The search does not go back into the field's owner."""
    level, seen = [value], {owner_id}
    for _ in range(_DEPTH):
        below: list[Any] = []
        for each in level:
            kind: type = type(each)
            role = _role_of(kind)
            if role is _Role.CONNECTION and id(each) != owner_id:
                return True
            if role is _Role.HOLDER and id(each) not in seen:
                seen.add(id(each))
                below += _parts(each)
        level = below[:_OBJECTS]
    return False


def _is_long(value: Any) -> bool:
    kind = type(value)
    return any(issubclass(kind, base) and base.__len__(value) > _WIDTH for base in _CONTAINERS)


def _parts(value: Any) -> Iterable[Any]:
    if type(value) is types.FunctionType:  # not its globals
        return gc.get_referents(*value.__closure__ or ())
    if _is_long(value):
        items = dict.values(value) if issubclass(type(value), dict) else value
        return list(itertools.islice(items, 4))
    return gc.get_referents(value)


# Some of these have an `__exit__`, though they hold nothing that a fork must not share.
_TABLES = [
    ("torch", "Tensor"),
    ("pandas", "DataFrame"),
    ("pyarrow", "Table"),
    ("datasets", "Dataset"),
    ("datasets", "DatasetDict"),
]


class ReachesWorkers:
    """A value that gets itself to workers, as those of `share` and `per_worker` do."""

    __slots__ = ()


def _is_instance(value: object, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def is_stateless(value: Any) -> bool:
    if _is_instance(value, "numpy", "ndarray"):
        # A writable one may be a buffer that each sample reads into.
        return not (value.flags.writeable or value.dtype.hasobject)
    if _is_instance(value, "h5py", "HLObject"):
        return True
    return issubclass(type(value), (bytes, str, process_wide_types()))


def is_array(value: Any) -> bool:
    # Asked of the type, since a proxy would pass the question on to its server.
    if not hasattr(type(value), "__array__"):
        return False
    return isinstance(getattr(value, "shape", None), tuple)


def is_bulk_data(value: Any) -> bool:
    if _is_instance(value, "numpy", "ndarray"):
        return not value.dtype.hasobject
    if issubclass(type(value), ReachesWorkers):
        return True
    return any(_is_instance(value, module, name) for module, name in _TABLES)


def is_mapped(value: object) -> bool:
    return _is_instance(value, "numpy", "memmap")


def is_client(value: object) -> bool:
    """Whether this is a client that pickles and has no `close`, but that a fork must not share."""
    return _is_instance(value, "fsspec", "AbstractFileSystem")


# A loader's dataset is reached through these, and through other datasets.
_LINKS = (dict, list, tuple, functools.partial, types.CellType)


def is_in_workers(owner: object) -> bool:
    """Whether running worker processes of any loader have a copy of `owner`."""
    if id(owner) not in _in_workers():
        return False
    gc.collect()  # a loader that is garbage ends its workers now
    return id(owner) in _in_workers()


def _in_workers() -> set[int]:
    if "torch.utils.data" not in sys.modules:
        return set()
    children = sys.modules["multiprocessing"].active_children()
    return _datasets_of(frozenset(child.pid for child in children)) if children else set()


@functools.lru_cache(maxsize=1)
def _datasets_of(children: frozenset[int]) -> set[int]:
    """Their ids. The search goes through the whole heap, so it is made once for these children."""
    from lazyres._os.private.torch import datasets_with_workers

    pending = datasets_with_workers()
    found: set[int] = set()
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found.add(id(value))
            pending += filter(_may_lead_to_dataset, _dataset_parts(value))
    return found


def _dataset_parts(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:
        return list(value.__closure__ or ())
    if type(value) in (dict, list, tuple) and len(value) > 256:
        first = next(iter(value.values() if type(value) is dict else value))
        if not _is_dataset(type(first)):  # a table of rows
            return []
    return gc.get_referents(value)


def _is_dataset(kind: type) -> bool:
    return bool(kind.__dictoffset__) and (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"))


def _may_lead_to_dataset(value: Any) -> bool:
    kind = type(value)
    if kind in _LINKS or kind is types.FunctionType:
        return True
    if issubclass(kind, type) or str(kind.__module__).startswith("lazyres._fields"):
        return False
    return _is_dataset(kind) or str(kind.__module__).startswith("lazyres._loader")


class ConnectionWatch:
    """Looks into a value when a concurrent batch first reads it, and again at the batch's end."""

    def __init__(self, label: str, value: object, owner: object) -> None:
        self._label, self._value, self._owner_id = label, value, id(owner)
        self._is_due = False
        self._was_shared = False

    def may_share(self) -> bool:
        """Whether the running sample may have the value that the others have."""
        if not self._is_due:
            if holds_connection(self._value, self._owner_id):
                return False
            self._is_due = after_batch(self._check)
        if not self._was_shared:
            self._was_shared = bool(other_samples())
        return True

    def _check(self) -> None:
        self._is_due = False
        if self._was_shared and holds_connection(self._value, self._owner_id):
            raise ResourceError(
                f"A connection was opened inside {self._label} while several samples were using "
                "that value, so they may have read each other's answers. Declare the field with "
                'per="thread", or open the connection in its factory.'
            )
