"""What any field must know of particular libraries, also a user's own. None of them is imported."""

import sys
from typing import Any

from lazyres.libraries.lmdb import process_wide_types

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
