"""fsspec filesystems, which remember the arguments that they were made with."""

from typing import Any

from lazyres.retrofit.fixes import call
from lazyres.retrofit.recipes.base import HandleInfo
from lazyres.storage.urls import without_secrets

_KIND = "an fsspec filesystem"
_WITHOUT_CONNECTIONS = {"file", "local", "memory"}
_PUBLIC_TEXT = {"endpoint_url", "profile", "region_name", "project", "host", "target_protocol"}


def _describe(filesystem: Any) -> HandleInfo | None:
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
        _KIND, source, per=None, shared=shared, reopen=_reopen, args=args, shared_in_process=True
    )


def _resolved_path(attributes: dict[str, Any], protocol: str) -> Any:
    """The absolute path of the local folder or archive that a filesystem was made for."""
    wrapped = vars(attributes["of"]) if hasattr(attributes.get("of"), "fs") else attributes
    if protocol == "dir" or wrapped is not attributes:
        return wrapped.get("path") if getattr(wrapped.get("fs"), "local_file", False) else None
    return None


def _is_shared(filesystem: Any) -> bool:
    handle = _describe(filesystem) if hasattr(type(filesystem), "protocol") else None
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


def _reopen(kind: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return kind(*args, **{**options, "skip_instance_cache": True})


RECIPES = {"fsspec.AbstractFileSystem": _describe}
