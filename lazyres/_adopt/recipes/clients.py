"""Clients, connections and native readers. None can be reopened; each has a field to declare.

fsspec filesystems, which remember the arguments that they were made with.
"""

import contextlib
import sys
from typing import Any

from lazyres._adopt.recipes.base import HandleInfo, Recipe, by_open_name, call
from lazyres._fields.resource import Per
from lazyres._os.private.data_libraries import has_open_file
from lazyres._storage.urls import without_secrets
from lazyres._stored import stored

_KIND = "an fsspec filesystem"
_WITHOUT_CONNECTIONS = {"file", "local", "memory"}
_PUBLIC_TEXT = {"endpoint_url", "profile", "region_name", "project", "host", "target_protocol"}


def _describe_filesystem(filesystem: Any) -> HandleInfo | None:
    attributes = vars(filesystem)
    args, options = attributes.get("storage_args", ()), dict(attributes.get("storage_options", {}))
    protocol = filesystem.protocol
    protocol = protocol if isinstance(protocol, str) else protocol[0]
    source = call("lazyres.filesystem", protocol, **_public(options))
    if options.get("asynchronous") or options.get("loop"):
        return HandleInfo(_KIND, source, "it belongs to an event loop of this process", per=None)
    inner = attributes.get("fs")  # of a wrapper, such as a cache
    shared = protocol not in _WITHOUT_CONNECTIONS and (inner is None or _is_shared(inner))
    if path := _resolved_path(attributes, protocol):
        args = (path, *args[1:]) if args else args
        options.update({name: path for name in ("path", "fo") if options.get(name)})
    args = (type(filesystem), args, options)
    return HandleInfo(
        _KIND,
        source,
        per=None,
        shared=shared,
        reopen=reopen_filesystem,
        args=args,
        shared_in_process=True,
    )


def _resolved_path(attributes: dict[str, Any], protocol: str) -> Any:
    """The absolute path of the local folder or archive that a filesystem was made for."""
    wrapped = vars(attributes["of"]) if hasattr(attributes.get("of"), "fs") else attributes
    if protocol == "dir" or wrapped is not attributes:
        return wrapped.get("path") if getattr(wrapped.get("fs"), "local_file", False) else None
    return None


def _is_shared(filesystem: Any) -> bool:
    handle = _describe_filesystem(filesystem) if hasattr(type(filesystem), "protocol") else None
    return handle is None or handle.shared


def _public(options: dict[str, Any]) -> dict[str, Any]:
    """The options that are known to be no secret."""
    public: dict[str, Any] = {}
    for name, value in options.items():
        if type(value) in (bool, int, float):
            public[name] = value
        elif type(value) is str and name in _PUBLIC_TEXT:
            public[name] = without_secrets(value)
        elif type(value) is dict and (inner := _public(value)):
            public[name] = inner
    return public


@stored
def reopen_filesystem(kind: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return kind(*args, **{**options, "skip_instance_cache": True})


FILESYSTEM_RECIPES = {"fsspec.AbstractFileSystem": _describe_filesystem}


_CREDENTIALS = "its credentials would be lost"
_SESSION = "its settings and session would be lost"
_NATIVE = "it does not tell how it was opened"


def _aws_options(client: Any) -> dict[str, Any]:
    endpoint, region = client.meta.endpoint_url, client.meta.region_name
    options = {} if ".amazonaws.com" in endpoint else {"endpoint_url": without_secrets(endpoint)}
    return options if region in (None, "aws-global") else {**options, "region_name": region}


def _describe_boto3_client(client: Any) -> HandleInfo:
    service, options = client.meta.service_model.service_name, _aws_options(client)
    if service != "s3":
        source = call("boto3.Session().client", service, **options)
        return HandleInfo("a boto3 client", source, _CREDENTIALS)
    if client.meta.config.signature_version is sys.modules["botocore"].UNSIGNED:
        options = {"anonymous": True, **options}
    return HandleInfo("a boto3 client", call("lazyres.s3_client", **options), _CREDENTIALS, None)


def _describe_boto3_resource(resource: Any) -> HandleInfo:
    meta = resource.meta
    source = call("boto3.Session().resource", meta.service_name, **_aws_options(meta.client))
    if meta.identifiers:
        names = (getattr(resource, name) for name in meta.identifiers)
        source += "." + call(meta.resource_model.name, *names)
    return HandleInfo("a boto3 resource", source, _CREDENTIALS)


def _sqlite_source(connection: Any) -> str | None:
    """A call that connects to the same database, or None if the connection is closed."""
    sqlite3, path = sys.modules["sqlite3"], ...
    try:
        with contextlib.closing(sqlite3.Cursor(connection)) as cursor:
            path = cursor.execute("PRAGMA database_list").fetchone()[2] or ...
    except sqlite3.Error as error:  # also raised on another thread than the connection's
        if "closed" in str(error):
            return None
    return call("sqlite3.connect", path)


def _describe_sqlite(connection: Any) -> HandleInfo | None:
    if source := _sqlite_source(connection):
        return HandleInfo("an sqlite connection", source, _SESSION, "thread")
    return None


def _describe_sqlite_cursor(cursor: Any) -> HandleInfo | None:
    if source := _sqlite_source(cursor.connection):
        return HandleInfo("an sqlite cursor", f"{source}.cursor()", _SESSION, "thread")
    return None


def _describe_socket(socket: Any) -> HandleInfo | None:
    if socket.fileno() < 0:
        return None
    address: object = ...
    with contextlib.suppress(OSError):
        address = peer[:2] if isinstance(peer := socket.getpeername(), tuple) else ...
    source = call("socket.create_connection", address)
    return HandleInfo("a socket", source, "what was said on it would be lost", "thread")


def _describe_rref(_: Any) -> HandleInfo:
    return HandleInfo("a torch RRef", "lazyres.torch_rref()", "workers have no RPC agent", None)


def _describe_netcdf_variable(variable: Any) -> HandleInfo | None:
    if not variable.group().isopen():
        return None
    group = variable.group()
    file_id = by_open_name(group.filepath())
    name = f"{group.path}/{variable.name}".lstrip("/")
    source = f"{call('netCDF4.Dataset', file_id.path if file_id else ...)}[{name!r}]"
    return HandleInfo("a netCDF variable", source, _NATIVE)


def _describe_xarray_file(manager: Any) -> HandleInfo | None:
    why = "xarray opened it. After the xarray object's `close()`, each worker opens its own"
    return HandleInfo("an open file", "...", why) if has_open_file(manager) else None


def _known(kind: str, source: str, why: str, per: Per = "worker") -> Recipe:
    def describe(value: Any) -> HandleInfo | None:
        with contextlib.suppress(Exception):
            if object.__getattribute__(value, "closed") in (True, 1):
                return None
        return HandleInfo(kind, source, why, per)

    return describe


def _database(source: str) -> Recipe:
    return _known("a database connection", source, _CREDENTIALS, "thread")


def _reader(kind: str, source: str) -> Recipe:
    return _known(kind, source, _NATIVE, "thread")


RECIPES: dict[str, Recipe] = {
    "botocore.BaseClient": _describe_boto3_client,
    "boto3.ServiceResource": _describe_boto3_resource,
    "boto3.Session": _known("a boto3 session", "boto3.Session()", _CREDENTIALS),
    "sqlite3.Connection": _describe_sqlite,
    "sqlite3.Cursor": _describe_sqlite_cursor,
    "_socket.socket": _describe_socket,
    "torch.PyRRef": _describe_rref,
    "psycopg.Connection": _database("psycopg.connect(...)"),
    "psycopg2.connection": _database("psycopg2.connect(...)"),
    "pymysql.Connection": _database("pymysql.connect(...)"),
    "MySQLdb.Connection": _database("MySQLdb.connect(...)"),
    "_duckdb.DuckDBPyConnection": _database("duckdb.connect(..., read_only=True)"),
    "duckdb.DuckDBPyConnection": _database("duckdb.connect(..., read_only=True)"),
    "sqlalchemy.Connection": _database("sqlalchemy.create_engine(...).connect()"),
    "sqlalchemy.Engine": _known("a database engine", "sqlalchemy.create_engine(...)", _CREDENTIALS),
    "pymongo.MongoClient": _known("a MongoDB client", "pymongo.MongoClient(...)", _CREDENTIALS),
    "redis.Redis": _known("a Redis client", "redis.Redis(...)", _CREDENTIALS),
    "paramiko.SSHClient": _known("an SSH client", "...", _CREDENTIALS),
    "grpc.Channel": _known("a gRPC channel", "grpc.insecure_channel(...)", _CREDENTIALS),
    "requests.Session": _known("a requests session", "requests.Session()", _SESSION),
    "httpx.Client": _known("an httpx client", "httpx.Client()", _SESSION),
    "urllib3.PoolManager": _known("a connection pool", "urllib3.PoolManager()", _SESSION),
    "http.HTTPConnection": _reader("an HTTP connection", "http.client.HTTPConnection(...)"),
    "cv2.VideoCapture": _reader("a video reader", "cv2.VideoCapture(...)"),
    "decord.VideoReader": _reader("a video reader", "decord.VideoReader(...)"),
    "netCDF4.Dataset": _reader("a netCDF file", "netCDF4.Dataset(...)"),
    "netCDF4.Variable": _describe_netcdf_variable,
    "xarray.CachingFileManager": _describe_xarray_file,
    "tables.File": _reader("a PyTables file", "tables.open_file(...)"),
    "rasterio.DatasetReader": _reader("a raster file", "rasterio.open(...)"),
    "soundfile.SoundFile": _reader("a sound file", "soundfile.SoundFile(...)"),
}
