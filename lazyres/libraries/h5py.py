"""HDF5 finds a file that a forked child has inherited, and reuses its descriptor.

The parent shares that descriptor's offset, so the child must close the file before it opens it.
"""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any


def release_h5py_files(objects: Iterable[Any]) -> None:
    """Close the read-only files, in one pass: each `File.close` scans every open identifier."""
    if (h5py := sys.modules.get("h5py")) is None:
        return
    h5f, h5i = h5py.h5f, h5py.h5i
    handles = [item for item in objects if issubclass(type(item), h5py.HLObject)]
    handles = [item for item in handles if not getattr(item, "_lazyres_is_idle", False)]
    read_only = (file for file in (h.file for h in handles if h) if file.mode == "r")
    # The core driver's file is all in memory, which the child would have to load again.
    files = {file.id.id: file for file in read_only if file.driver != "core"}
    if not files:
        return
    members = []
    for identifier in h5f.get_obj_ids(types=h5f.OBJ_ALL & ~h5f.OBJ_FILE):
        with contextlib.suppress(Exception):  # a type that belongs to no file
            if h5i.get_file_id(identifier).id in files:
                members.append(identifier)
    for identifier in [*members, *(file.id for file in files.values())]:
        while identifier.valid:
            h5i.dec_ref(identifier)
