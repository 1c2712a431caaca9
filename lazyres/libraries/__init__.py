"""What any field must know of particular libraries, also a user's own. None of them is imported."""

import sys
from typing import Any

from lazyres.core import hooks
from lazyres.libraries import connections, h5py, lmdb, torch

# Some of these have an `__exit__`, though they hold nothing that a fork must not share.
_TABLES = [
    ("torch", "Tensor"),
    ("pandas", "DataFrame"),
    ("pyarrow", "Table"),
    ("datasets", "Dataset"),
    ("datasets", "DatasetDict"),
]


def _is_instance(value: object, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _is_stateless(value: Any) -> bool:
    if _is_instance(value, "numpy", "ndarray"):
        # A writable one may be a buffer that each sample reads into.
        return not (value.flags.writeable or value.dtype.hasobject)
    if _is_instance(value, "h5py", "HLObject"):
        return True
    return issubclass(type(value), (bytes, str, lmdb.process_wide_types()))


def _is_array(value: Any) -> bool:
    # Asked of the type, since a proxy would pass the question on to its server.
    if not hasattr(type(value), "__array__"):
        return False
    return isinstance(getattr(value, "shape", None), tuple)


def _is_bulk_data(value: Any) -> bool:
    if _is_instance(value, "numpy", "ndarray"):
        return not value.dtype.hasobject
    # `share`, `pickle_dict` and `per_worker` know how to reach workers.
    if str(type(value).__module__).startswith(("lazyres.fields.pickles", "lazyres.retrofit.stand")):
        return True
    return any(_is_instance(value, module, name) for module, name in _TABLES)


hooks.is_stateless = _is_stateless
hooks.is_array = _is_array
hooks.is_bulk_data = _is_bulk_data
hooks.is_mapped = lambda value: _is_instance(value, "numpy", "memmap")
hooks.is_client = lambda value: _is_instance(value, "fsspec", "AbstractFileSystem")
hooks.may_hold_connection = connections.may_hold_connection
hooks.holds_connection = connections.holds_connection
hooks.worker_info = torch.worker_info
hooks.is_in_workers = torch.is_in_workers
hooks.process_wide_types = lmdb.process_wide_types
hooks.release_inherited = [h5py.release_inherited, lmdb.release_inherited]
