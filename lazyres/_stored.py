"""Every private name that a stored pickle may use.

Users keep pickled datasets and loaders in checkpoints, and a pickle names each class and function
by its module. So whatever a pickle can name is marked `@stored` and listed in `_HOMES`. Pickles
then name this module, and the definition may move as long as its row follows. Public names are
marked `@public`, and pickles name them as `lazyres.NAME`.

A stored name is a promise: its arguments, and the attributes of its instances, must keep loading.
`tests/released` holds the pickles that each release made.
"""

import importlib
import importlib.abc
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import TypeVar

T = TypeVar("T", bound=Callable[..., object])

#: Each stored name, and the module that defines it today.
_HOMES = {
    "adopt_instance": "_adopt.api",
    "refuse_shared_handle": "_adopt.api",
    "SkipInitSubclass": "_adopt.classes",
    "dispatch_pickling": "_adopt.classes",
    "load_adopted_class": "_adopt.classes",
    "rebuild_adopted": "_adopt.classes",
    "Attribute": "_adopt.holders",
    "LazyDefaultDict": "_adopt.holders",
    "LazyDict": "_adopt.holders",
    "LazyList": "_adopt.holders",
    "LazyOrderedDict": "_adopt.holders",
    "LazyTuple": "_adopt.holders",
    "make_tuple": "_adopt.holders",
    "PickledState": "_adopt.methods",
    "default_set_state": "_adopt.methods",
    "default_state": "_adopt.methods",
    "ComputedValue": "_adopt.placeholders",
    "HandleFlags": "_adopt.placeholders",
    "LazyHandle": "_adopt.placeholders",
    "NoOpenResource": "_adopt.placeholders",
    "resolve": "_adopt.placeholders",
    "Namespace": "_adopt.planner",
    "make_partial": "_adopt.planner",
    "make_thread_local": "_adopt.planner",
    "FileIdentity": "_adopt.recipes",
    "reopen_filesystem": "_adopt.recipes.clients",
    "MountedIdentity": "_adopt.recipes.files",
    "reopen_file": "_adopt.recipes.files",
    "reopen_memmap": "_adopt.recipes.files",
    "reopen_memmap_view": "_adopt.recipes.files",
    "reopen_mounted_file": "_adopt.recipes.files",
    "reopen_npz": "_adopt.recipes.files",
    "reopen_zip": "_adopt.recipes.files",
    "reopen_h5_attributes": "_adopt.recipes.hdf5",
    "reopen_h5_file": "_adopt.recipes.hdf5",
    "reuse_h5_image": "_adopt.recipes.hdf5",
    "begin_lmdb_transaction": "_adopt.recipes.lmdb",
    "open_lmdb_database": "_adopt.recipes.lmdb",
    "reopen_lmdb": "_adopt.recipes.lmdb",
    "BuiltinOpener": "_fields.builtin",
    "FactoryWithoutOwner": "_fields.per_worker",
    "find_stand_in": "_fields.per_worker",
    "Pool": "_fields.pool",
    "LeftOutFunction": "_fields.secrets",
    "AssignedData": "_fields.state",
    "AssignedHandle": "_fields.state",
    "ExpectedLength": "_fields.state",
    "UnsetField": "_fields.state",
    "evict_field_states": "_fields.state",
    "NewWithVersionLogs": "_fields.version_log",
    "new_version_log": "_fields.version_log",
    "raise_faithfully": "_runtime.errors",
    "FileOpener": "_formats.arrays.base",
    "H5Opener": "_formats.arrays.base",
    "open_filesystem": "_formats.clients",
    "open_s3_client": "_formats.clients",
    "open_pickle_dict": "_formats.dicts",
    "UnpickledPickleDict": "_formats.dicts.lookups",
    "SharedItems": "_formats.dicts.mapping",
    "SharedValues": "_formats.dicts.mapping",
    "open_h5_file": "_formats.hdf5.fields",
    "share_again": "_formats.share",
    "open_object_store": "_formats.store",
    "ConcurrentOptions": "_loader.concurrent",
    "WarningsGiven": "_loader.concurrent",
    "BatchSharding": "_loader.epoch_order",
    "Batching": "_loader.epoch_order",
    "faithful_stream": "_loader.mixin",
    "note_sample": "_loader.mixin",
    "LoaderProgress": "_loader.position",
    "Position": "_loader.position",
    "Epochs": "_loader.seeded",
    "new_seeded_loader": "_loader.seeded",
    "EpochRecord": "_loader.stats",
    "LoaderSettings": "_loader.stats",
    "load_by_value": "_objects.pickling",
    "select_batches": "_os.private.trainers",
    "Proxy": "_remote.fields",
    "TorchRRefField": "_remote.fields",
    "open_served_object": "_remote.fields",
    "RemoteIndexError": "_remote.protocol",
    "RemoteKeyError": "_remote.protocol",
    "RemoteTypeError": "_remote.protocol",
    "RemoteValueError": "_remote.protocol",
    "RRefHandle": "_remote.rref_relay",
    "RelayedObject": "_remote.rref_relay",
    "worker_info": "_runtime.scopes",
    "add_hedge": "_storage.location",
}

#: The modules that the pickles of lazyres 0.1.0 name, with those of their names that have changed.
_FORMER_MODULES: dict[str, dict[str, str]] = {
    "lazyres.core": {},
    "lazyres.core.cell": {"Vacant": "UnsetField", "_evict": "evict_field_states"},
    "lazyres.core.faithful": {},
    "lazyres.core.field": {},
    "lazyres.core.pool": {},
    "lazyres.core.resource": {},
    "lazyres.core.state": {"_evict": "evict_field_states"},
    "lazyres.core.worker": {},
    "lazyres.core.worker_errors": {},
    "lazyres.diagnose": {},
    "lazyres.diagnose.report": {},
    "lazyres.fields": {},
    "lazyres.fields.builtin": {"_Opener": "BuiltinOpener", "_add_hedge": "add_hedge"},
    "lazyres.fields.filesystem": {"_open": "open_filesystem"},
    "lazyres.fields.hdf5": {},
    "lazyres.fields.hdf5.array": {},
    "lazyres.fields.hdf5.fields": {"_open_file": "open_h5_file"},
    "lazyres.fields.pickles": {"_open": "open_pickle_dict"},
    "lazyres.fields.pickles.containers": {
        "_share": "share_again",
        "_Values": "SharedValues",
        "_Items": "SharedItems",
    },
    "lazyres.fields.pickles.mapping": {"_Values": "SharedValues", "_Items": "SharedItems"},
    "lazyres.fields.rpc": {},
    "lazyres.fields.rpc.fields": {
        "_TorchRRef": "TorchRRefField",
        "_open_served": "open_served_object",
    },
    "lazyres.fields.rpc.proxy": {},
    "lazyres.fields.rpc.relay": {"Ticket": "RRefHandle"},
    "lazyres.fields.rpc.rref_relay": {},
    "lazyres.fields.s3": {"_open_client": "open_s3_client"},
    "lazyres.fields.store": {"_open": "open_object_store"},
    "lazyres.loading": {},
    "lazyres.loading.concurrent": {"_Flag": "WarningsGiven"},
    "lazyres.loading.dataset": {},
    "lazyres.loading.loader": {},
    "lazyres.loading.mixin": {"_stream": "faithful_stream"},
    "lazyres.loading.seeded": {},
    "lazyres.loading.seeded.epochs": {},
    "lazyres.loading.seeded.methods": {"_new": "new_seeded_loader"},
    "lazyres.loading.seeded.order": {},
    "lazyres.loading.seeded.position": {},
    "lazyres.loading.stats": {"Settings": "LoaderSettings"},
    "lazyres.retrofit": {},
    "lazyres.retrofit.adoption": {"take_over": "adopt_instance"},
    "lazyres.retrofit.attributes": {},
    "lazyres.retrofit.by_value": {"_load": "load_by_value"},
    "lazyres.retrofit.classes": {
        "_dispatch": "dispatch_pickling",
        "_load_class": "load_adopted_class",
        "_Unannounced": "SkipInitSubclass",
        "_rebuild": "rebuild_adopted",
    },
    "lazyres.retrofit.containers": {
        "LinkedTuple": "LazyTuple",
        "LinkedList": "LazyList",
        "LinkedDict": "LazyDict",
        "LinkedOrderedDict": "LazyOrderedDict",
        "LinkedDefaultDict": "LazyDefaultDict",
        "_as_tuple": "make_tuple",
    },
    "lazyres.retrofit.hooks": {
        "_Parcel": "PickledState",
        "_default_state": "default_state",
        "_default_set_state": "default_set_state",
        "_dispatch": "dispatch_pickling",
        "_rebuild": "rebuild_adopted",
    },
    "lazyres.retrofit.lazy_containers": {"_as_tuple": "make_tuple"},
    "lazyres.retrofit.links": {
        "Link": "LazyHandle",
        "Derived": "ComputedValue",
        "Traits": "HandleFlags",
    },
    "lazyres.retrofit.methods": {
        "_default_state": "default_state",
        "_default_set_state": "default_set_state",
    },
    "lazyres.retrofit.no_open": {},
    "lazyres.retrofit.placeholders": {},
    "lazyres.retrofit.planner": {"_partial": "make_partial", "_thread_local": "make_thread_local"},
    "lazyres.retrofit.quiet": {"QuietResource": "NoOpenResource"},
    "lazyres.retrofit.recipes": {},
    "lazyres.retrofit.recipes.archives": {"_reopen_npz": "reopen_npz", "_reopen_zip": "reopen_zip"},
    "lazyres.retrofit.recipes.file_identity": {},
    "lazyres.retrofit.recipes.files": {"_reopen": "reopen_file"},
    "lazyres.retrofit.recipes.filesystems": {"_reopen": "reopen_filesystem"},
    "lazyres.retrofit.recipes.hdf5": {
        "_reopen": "reopen_h5_file",
        "_reopen_attributes": "reopen_h5_attributes",
        "_reuse_image": "reuse_h5_image",
    },
    "lazyres.retrofit.recipes.lmdb": {
        "_begin": "begin_lmdb_transaction",
        "_open_database": "open_lmdb_database",
        "_reopen": "reopen_lmdb",
    },
    "lazyres.retrofit.recipes.memmaps": {
        "_reopen": "reopen_memmap",
        "_reopen_view": "reopen_memmap_view",
    },
    "lazyres.retrofit.recipes.pinned": {"Pinned": "FileIdentity"},
    "lazyres.retrofit.stand_in": {
        "_WithoutOwner": "FactoryWithoutOwner",
        "_stand_in": "find_stand_in",
    },
    "lazyres.retrofit.subclass": {"_SkipInitSubclass": "SkipInitSubclass"},
    "lazyres.retrofit.sweep": {"_partial": "make_partial", "_thread_local": "make_thread_local"},
}


def stored(definition: T) -> T:
    """Make pickles name a private class or function through this module."""
    name = definition.__name__
    if f"lazyres.{_HOMES.get(name)}" != definition.__module__:
        raise ImportError(f"lazyres/_stored.py must list {name} under {definition.__module__}.")
    # cloudpickle stores a bound method, such as a field's factory, by its function's own module.
    for member in vars(definition).values():
        if type(member) is FunctionType and member.__module__ == definition.__module__:
            member.__module__ = __name__
    definition.__module__ = __name__
    return definition


def public(definition: T) -> T:
    """Make pickles, tracebacks and `help` show a class under its public name."""
    definition.__module__ = "lazyres"
    return definition


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module(f"lazyres.{_HOMES[name]}")
    return getattr(home, name)


class FormerModules(importlib.abc.Loader):
    """An entry of `sys.meta_path` that lets pickle import the modules that no longer exist."""

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        if fullname not in _FORMER_MODULES:
            return None
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        changed_names = _FORMER_MODULES[module.__name__]

        def find(former_name: str) -> object:
            name = changed_names.get(former_name, former_name)
            holder = __name__ if name in _HOMES else "lazyres"
            return getattr(importlib.import_module(holder), name)

        vars(module)["__getattr__"] = find
