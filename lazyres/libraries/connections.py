"""Telling whether a field's value holds a connection, on which one sample may talk at a time."""

import enum
import functools
import gc
import itertools
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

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
