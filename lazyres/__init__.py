"""Lazy per-worker resources and concurrent reads for PyTorch datasets."""

import importlib
import sys
from typing import TYPE_CHECKING

from lazyres import libraries  # noqa: F401 (it sets the core's hooks)
from lazyres.renamed import FormerModules

if TYPE_CHECKING:
    from lazyres.core.errors import ResourceError as ResourceError
    from lazyres.core.field import FieldStats as FieldStats
    from lazyres.core.field import close as close
    from lazyres.core.field import stats as stats
    from lazyres.core.pool import pool as pool
    from lazyres.core.resource import LazyResource as LazyResource
    from lazyres.core.resource import resource as resource
    from lazyres.diagnose import Finding as Finding
    from lazyres.diagnose import Report as Report
    from lazyres.diagnose import check as check
    from lazyres.fields.filesystem import filesystem as filesystem
    from lazyres.fields.hdf5 import H5Array as H5Array
    from lazyres.fields.hdf5 import h5_array as h5_array
    from lazyres.fields.hdf5 import h5_file as h5_file
    from lazyres.fields.pickles import pickle_dict as pickle_dict
    from lazyres.fields.pickles.containers import share as share
    from lazyres.fields.pickles.mapping import PickleDict as PickleDict
    from lazyres.fields.rpc import rpc_ref as rpc_ref
    from lazyres.fields.rpc import torch_rref as torch_rref
    from lazyres.fields.s3 import s3_client as s3_client
    from lazyres.fields.store import ObjectStore as ObjectStore
    from lazyres.fields.store import object_store as object_store
    from lazyres.loading.concurrent import Concurrent as Concurrent
    from lazyres.loading.dataset import LazyDataset as LazyDataset
    from lazyres.loading.loader import DataLoader as DataLoader
    from lazyres.loading.mixin import LazyMixin as LazyMixin
    from lazyres.loading.shard import shard as shard
    from lazyres.loading.stats import LoaderStats as LoaderStats
    from lazyres.mounting import mount as mount
    from lazyres.retrofit import adopt as adopt
    from lazyres.retrofit import declare as declare
    from lazyres.retrofit.stand_in import per_worker as per_worker
    from lazyres.rpc.errors import RemoteError as RemoteError
    from lazyres.rpc.server import Server as Server
    from lazyres.rpc.server import serve as serve
    from lazyres.scheduling import waiting as waiting
    from lazyres.storage.backend import ChangedError as ChangedError

__version__ = "0.2.0"

# Names load at first use, so that `import lazyres` needs neither torch nor any backend.
_MODULES = {
    "ChangedError": "storage.backend",
    "Concurrent": "loading.concurrent",
    "DataLoader": "loading.loader",
    "FieldStats": "core.field",
    "Finding": "diagnose",
    "H5Array": "fields.hdf5",
    "LazyDataset": "loading.dataset",
    "LazyMixin": "loading.mixin",
    "LazyResource": "core.resource",
    "LoaderStats": "loading.stats",
    "ObjectStore": "fields.store",
    "PickleDict": "fields.pickles.mapping",
    "RemoteError": "rpc.errors",
    "Report": "diagnose",
    "ResourceError": "core.errors",
    "Server": "rpc.server",
    "adopt": "retrofit",
    "check": "diagnose",
    "close": "core.field",
    "declare": "retrofit",
    "filesystem": "fields.filesystem",
    "h5_array": "fields.hdf5",
    "h5_file": "fields.hdf5",
    "mount": "mounting",
    "object_store": "fields.store",
    "per_worker": "retrofit.stand_in",
    "pickle_dict": "fields.pickles",
    "pool": "core.pool",
    "resource": "core.resource",
    "rpc_ref": "fields.rpc",
    "s3_client": "fields.s3",
    "serve": "rpc.server",
    "shard": "loading.shard",
    "share": "fields.pickles.containers",
    "stats": "core.field",
    "torch_rref": "fields.rpc",
    "waiting": "scheduling",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)
    sys.meta_path.append(FormerModules())

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'lazyres' has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"lazyres.{_MODULES[name]}"), name
        )
        return value

    def __dir__():
        return sorted({*globals(), *_MODULES})
