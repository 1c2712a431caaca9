"""What any field must know of particular libraries, also a user's own. None of them is imported."""

import sys
from typing import Any

from lazyres.core import hooks
from lazyres.libraries import h5py, lmdb


def _torch_worker_info() -> Any:
    get = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return None if get is None else get()


def _is_stateless(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
        # A writable one may be a buffer that each sample reads into.
        return not (value.flags.writeable or value.dtype.hasobject)
    hdf5 = getattr(sys.modules.get("h5py"), "HLObject", ())
    return issubclass(kind, (bytes, str, hdf5, lmdb.process_wide_types()))


hooks.is_stateless = _is_stateless
hooks.worker_info = _torch_worker_info
hooks.process_wide_types = lmdb.process_wide_types
hooks.release_inherited = [h5py.release_inherited, lmdb.release_inherited]
