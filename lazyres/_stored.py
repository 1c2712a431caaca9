"""Former names that stored pickles use.

A pickled dataset names private classes and functions by their module, and users keep such pickles
in checkpoints. So whatever a pickle can name is renamed only together with its module, and the old
module is listed here. Importing it then gives an empty module that forwards to the new one.
"""

import importlib
import importlib.abc
import importlib.machinery
from types import ModuleType

#: For each former module: the module that replaced it, and the names that changed with it.
#: One that went to yet another module reads "module:name".
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "lazyres.fields.rpc.relay": ("lazyres.fields.rpc.rref_relay", {"Ticket": "RRefHandle"}),
    "lazyres.core.cell": ("lazyres.core.state", {"Vacant": "UnsetField"}),
    "lazyres.core.faithful": ("lazyres.core.worker_errors", {"_Carrier": "_ErrorFactory"}),
    "lazyres.retrofit.containers": (
        "lazyres.retrofit.lazy_containers",
        {f"Linked{k}": f"Lazy{k}" for k in ("Tuple", "List", "Dict", "OrderedDict", "DefaultDict")},
    ),
    "lazyres.retrofit.hooks": (
        "lazyres.retrofit.classes",
        {"_Parcel": "PickledState"}
        | {n: f"lazyres.retrofit.methods:{n}" for n in ("_default_state", "_default_set_state")},
    ),
    "lazyres.retrofit.links": (
        "lazyres.retrofit.placeholders",
        {"Link": "LazyHandle", "Derived": "ComputedValue", "Traits": "HandleFlags"},
    ),
    "lazyres.retrofit.quiet": ("lazyres.retrofit.no_open", {"QuietResource": "NoOpenResource"}),
    "lazyres.retrofit.recipes.pinned": (
        "lazyres.retrofit.recipes.file_identity",
        {"Pinned": "FileIdentity"},
    ),
    "lazyres.retrofit.sweep": ("lazyres.retrofit.planner", {}),
}


class FormerModules(importlib.abc.Loader):
    """An entry of `sys.meta_path`."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        successor, names = _MOVED[module.__name__]
        vars(module)["__getattr__"] = lambda name: _find(successor, names.get(name) or name)


def _find(module: str, name: str) -> object:
    other, _, name = name.rpartition(":")
    return getattr(importlib.import_module(other or module), name)
