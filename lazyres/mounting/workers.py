"""Handing the mounts to spawned workers. Forked ones have them anyway.

They go the way of multiprocessing's own secret key, and so are in place before a worker's dataset
is unpickled. The options, which may hold secrets, are in no pickle that the user can make.
"""

from typing import Any

from lazyres.mounting.folder import Mount, mounts
from lazyres.mounting.install import patch_process
from lazyres.system.private.multiprocessing import passed_to_children


class _Mounts:
    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, ({root: mount.pack() for root, mount in mounts.copy().items()},)


def _receive(parents: dict[str, tuple[Any, ...]]) -> _Mounts:
    mounts.update({root: Mount.unpack(*packed) for root, packed in parents.items()})
    patch_process()
    return _Mounts()


def pass_on_mounts() -> None:
    passed_to_children()[__name__] = _Mounts()
