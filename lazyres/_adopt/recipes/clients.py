"""Recipes for clients, connections and native readers.

Only an fsspec filesystem remembers its arguments, and so can be made again. For the others, a
recipe gives the field that the user can declare.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from lazyres._adopt.recipes import REMOTE, HandleInfo, Recipe, call, file_by_open_name, shown_path
from lazyres._fields.resource import Per
from lazyres._os.private.data_libraries import has_open_file
from lazyres._storage.urls import without_secrets
from lazyres._stored import stored

if TYPE_CHECKING:
    import sqlite3
    from socket import socket

    from fsspec import AbstractFileSystem
    from fsspec.spec import AbstractBufferedFile

# The reasons for a refusal.
_CREDENTIALS = "its credentials would be lost"
_SESSION = "its settings and session would be lost"
_NATIVE = "it does not tell how it was opened"

_PROTOCOLS_WITHOUT_CONNECTIONS = {"file", "local", "memory"}
# Any other string among a filesystem's options may be a secret.
_PUBLIC_STRINGS = {"endpoint_url", "profile", "region_name", "project", "host", "target_protocol"}


def _describe_filesystem(filesystem: AbstractFileSystem) -> HandleInfo:
    args = vars(filesystem).get("storage_args", ())
    options = dict(vars(filesystem).get("storage_options", {}))
    kind = "an fsspec filesystem"
    source = call("lazyres.filesystem", _protocol_of(filesystem), **_public_options(options))
    if options.get("asynchronous") or options.get("loop"):
        return HandleInfo(kind, source, "it belongs to an event loop of this process", per=None)

    path = _local_root(filesystem)
    if path:  # the arguments may have it relative to a folder that the process has left
        if args:
            args = (path, *args[1:])
        for name in ("path", "fo"):
            if options.get(name):
                options[name] = path
    shared = _may_have_connections(filesystem)
    handle = HandleInfo(kind, source, per=None, shared=shared, shared_in_process=True)
    return handle.reopened_by(reopen_filesystem, type(filesystem), args, options)


@stored
def reopen_filesystem(kind: type, args: tuple[object, ...], options: dict[str, object]) -> object:
    return kind(*args, **{**options, "skip_instance_cache": True})


def _protocol_of(filesystem: AbstractFileSystem) -> str:
    protocol = filesystem.protocol
    return protocol if isinstance(protocol, str) else str(protocol[0])


def _local_root(filesystem: AbstractFileSystem) -> object:
    """Return the absolute path of the local folder or archive that a filesystem was made for."""
    archive = vars(filesystem).get("of")  # an `OpenFile`
    if hasattr(archive, "fs"):
        location = vars(archive)
    elif _protocol_of(filesystem) == "dir":
        location = vars(filesystem)
    else:
        return None
    is_local = getattr(location.get("fs"), "local_file", False)
    return location.get("path") if is_local else None


def _may_have_connections(filesystem: AbstractFileSystem) -> bool:
    if _protocol_of(filesystem) in _PROTOCOLS_WITHOUT_CONNECTIONS:
        return False
    wrapped = vars(filesystem).get("fs")  # as in a cache
    if hasattr(type(wrapped), "protocol"):
        return _describe_filesystem(wrapped).shared
    return True


def _public_options(options: dict[str, Any]) -> dict[str, object]:
    """Return the options that are known to be no secret."""
    public: dict[str, object] = {}
    for name, value in options.items():
        if type(value) in (bool, int, float):
            public[name] = value
        elif type(value) is str and name in _PUBLIC_STRINGS:
            public[name] = without_secrets(value)
        elif type(value) is dict:
            nested = _public_options(value)
            if nested:
                public[name] = nested
    return public


def _describe_fsspec_file(file: AbstractBufferedFile) -> HandleInfo | None:
    if file.closed:
        return None
    url = file.path if "://" in str(file.path) else f"{_protocol_of(file.fs)}://{file.path}"
    opened = call("fsspec.open", without_secrets(url), file.mode, skip_instance_cache=True)
    return HandleInfo("an fsspec file", f"{opened}.open()", REMOTE)


def _describe_boto3_client(client: Any) -> HandleInfo:
    from botocore import UNSIGNED

    service = client.meta.service_model.service_name
    options = _aws_options(client)
    if service != "s3":
        source = call("boto3.Session().client", service, **options)
        return HandleInfo("a boto3 client", source, _CREDENTIALS)
    if client.meta.config.signature_version is UNSIGNED:
        options = {"anonymous": True, **options}
    source = call("lazyres.s3_client", **options)
    return HandleInfo("a boto3 client", source, _CREDENTIALS, per=None)


def _describe_boto3_resource(resource: Any) -> HandleInfo:
    meta = resource.meta
    source = call("boto3.Session().resource", meta.service_name, **_aws_options(meta.client))
    if meta.identifiers:  # as a `Bucket` has its name
        identifiers = [getattr(resource, name) for name in meta.identifiers]
        source += "." + call(meta.resource_model.name, *identifiers)
    return HandleInfo("a boto3 resource", source, _CREDENTIALS)


def _aws_options(client: Any) -> dict[str, object]:
    """Return the client's endpoint and region, where they are not the defaults."""
    options: dict[str, object] = {}
    if ".amazonaws.com" not in client.meta.endpoint_url:
        options["endpoint_url"] = without_secrets(client.meta.endpoint_url)
    if client.meta.region_name not in (None, "aws-global"):
        options["region_name"] = client.meta.region_name
    return options


def _describe_sqlite(connection: sqlite3.Connection) -> HandleInfo | None:
    import sqlite3

    path = None
    try:
        with contextlib.closing(sqlite3.Cursor(connection)) as cursor:
            path = cursor.execute("PRAGMA database_list").fetchone()[2]
    except sqlite3.Error as error:  # also raised on another thread than the connection's
        if "closed" in str(error):
            return None
    source = call("sqlite3.connect", path or ...)
    return HandleInfo("an sqlite connection", source, _SESSION, per="thread")


def _describe_sqlite_cursor(cursor: sqlite3.Cursor) -> HandleInfo | None:
    connection = _describe_sqlite(cursor.connection)
    if connection is None:
        return None
    return HandleInfo("an sqlite cursor", f"{connection.source}.cursor()", _SESSION, per="thread")


def _describe_socket(connection: socket) -> HandleInfo | None:
    if connection.fileno() < 0:
        return None
    try:
        peer = connection.getpeername()
    except OSError:  # not connected
        peer = None
    source = call("socket.create_connection", peer[:2] if isinstance(peer, tuple) else ...)
    return HandleInfo("a socket", source, "what was said on it would be lost", per="thread")


def _describe_rref(rref: object) -> HandleInfo:
    return HandleInfo("a torch RRef", "lazyres.torch_rref()", "workers have no RPC agent", per=None)


def _describe_netcdf_variable(variable: Any) -> HandleInfo | None:
    group = variable.group()
    if not group.isopen():
        return None
    file = call("netCDF4.Dataset", shown_path(file_by_open_name(group.filepath())))
    name = f"{group.path}/{variable.name}".lstrip("/")
    return HandleInfo("a netCDF variable", f"{file}[{name!r}]", _NATIVE)


def _describe_xarray_file(manager: object) -> HandleInfo | None:
    why = "xarray opened it. After the xarray object's `close()`, each worker opens its own"
    return HandleInfo("an open file", "...", why) if has_open_file(manager) else None


def _refusing(kind: str, source: str, why: str, per: Per = "worker") -> Recipe:
    """Return a recipe that refuses every value but one that says that it is `closed`."""

    def describe(value: object) -> HandleInfo | None:
        with contextlib.suppress(Exception):  # there is no such attribute, or its property fails
            if object.__getattribute__(value, "closed") == 1:  # psycopg2's is a number
                return None
        return HandleInfo(kind, source, why, per)

    return describe


def _client(kind: str, source: str) -> Recipe:
    return _refusing(kind, source, _CREDENTIALS)


def _database(source: str) -> Recipe:
    return _refusing("a database connection", source, _CREDENTIALS, per="thread")


def _reader(kind: str, source: str) -> Recipe:
    return _refusing(kind, source, _NATIVE, per="thread")


RECIPES: dict[str, Recipe] = {
    "fsspec.AbstractFileSystem": _describe_filesystem,
    "fsspec.AbstractBufferedFile": _describe_fsspec_file,
    "botocore.BaseClient": _describe_boto3_client,
    "boto3.ServiceResource": _describe_boto3_resource,
    "sqlite3.Connection": _describe_sqlite,
    "sqlite3.Cursor": _describe_sqlite_cursor,
    "_socket.socket": _describe_socket,
    "torch.PyRRef": _describe_rref,
    "netCDF4.Variable": _describe_netcdf_variable,
    "xarray.CachingFileManager": _describe_xarray_file,
    "psycopg.Connection": _database("psycopg.connect(...)"),
    "psycopg2.connection": _database("psycopg2.connect(...)"),
    "pymysql.Connection": _database("pymysql.connect(...)"),
    "MySQLdb.Connection": _database("MySQLdb.connect(...)"),
    "_duckdb.DuckDBPyConnection": _database("duckdb.connect(..., read_only=True)"),
    "duckdb.DuckDBPyConnection": _database("duckdb.connect(..., read_only=True)"),
    "sqlalchemy.Connection": _database("sqlalchemy.create_engine(...).connect()"),
    "sqlalchemy.Engine": _client("a database engine", "sqlalchemy.create_engine(...)"),
    "boto3.Session": _client("a boto3 session", "boto3.Session()"),
    "pymongo.MongoClient": _client("a MongoDB client", "pymongo.MongoClient(...)"),
    "redis.Redis": _client("a Redis client", "redis.Redis(...)"),
    "paramiko.SSHClient": _client("an SSH client", "..."),
    "grpc.Channel": _client("a gRPC channel", "grpc.insecure_channel(...)"),
    "requests.Session": _refusing("a requests session", "requests.Session()", _SESSION),
    "httpx.Client": _refusing("an httpx client", "httpx.Client()", _SESSION),
    "urllib3.PoolManager": _refusing("a connection pool", "urllib3.PoolManager()", _SESSION),
    "http.HTTPConnection": _reader("an HTTP connection", "http.client.HTTPConnection(...)"),
    "cv2.VideoCapture": _reader("a video reader", "cv2.VideoCapture(...)"),
    "decord.VideoReader": _reader("a video reader", "decord.VideoReader(...)"),
    "netCDF4.Dataset": _reader("a netCDF file", "netCDF4.Dataset(...)"),
    "tables.File": _reader("a PyTables file", "tables.open_file(...)"),
    "rasterio.DatasetReader": _reader("a raster file", "rasterio.open(...)"),
    "soundfile.SoundFile": _reader("a sound file", "soundfile.SoundFile(...)"),
}
