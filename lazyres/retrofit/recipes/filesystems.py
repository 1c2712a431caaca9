"""fsspec filesystems, which remember the arguments that they were made with."""

from __future__ import annotations

from typing import Any

from lazyres.fields.remote import without_secrets
from lazyres.retrofit.recipes.base import Handle, call

_KIND = "an fsspec filesystem"
_WITHOUT_CONNECTIONS = {"file", "local", "memory"}
_PUBLIC_TEXT = {"endpoint_url", "profile", "region_name", "project", "host", "target_protocol"}


def _describe(filesystem: Any) -> Handle | None:
    attributes = vars(filesystem)
    args, options = attributes.get("storage_args", ()), dict(attributes.get("storage_options", {}))
    protocol = filesystem.protocol
    protocol = protocol if isinstance(protocol, str) else protocol[0]
    field = call("lazyres.filesystem", protocol, **_public(options))
    if options.get("asynchronous") or options.get("loop"):
        return Handle(_KIND, field, "it belongs to an event loop of this process")
    inner = attributes.get("fs")  # of a wrapper, such as a cache
    shared = protocol not in _WITHOUT_CONNECTIONS and (inner is None or _is_shared(inner))
    if path := _resolved_path(attributes, protocol):
        args = (path, *args[1:]) if args else args
        options.update({name: path for name in ("path", "fo") if options.get(name)})
    args = (type(filesystem), args, options)
    return Handle(_KIND, field, shared=shared, reopen=_reopen, args=args, communal=True)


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
