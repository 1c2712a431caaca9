"""lmdb refuses a path that is already open in the process.

So threads share an environment, and a forked child must close the ones that it has inherited.
"""

import logging
import os
import sys
from collections.abc import Iterable
from typing import Any

from lazyres.system.memory import make_private, mapped_files


def process_wide_types() -> tuple[type, ...]:
    environment = getattr(sys.modules.get("lmdb"), "Environment", None)
    return () if environment is None else (environment,)


def release_lmdb_environments(objects: Iterable[Any]) -> None:
    if kinds := process_wide_types():
        for env in [item for item in objects if issubclass(type(item), kinds)]:
            close_inherited(env)


def close_inherited(env: Any, path: str | None = None) -> None:
    # Closing frees the places of its transactions in the table of readers, and they are the
    # parent's: a writer could then overwrite what the parent is reading. So the child closes it
    # against a private copy of the table, or not at all.
    try:
        path, readers = path or env.path(), env.info()["num_readers"]
    except sys.modules["lmdb"].Error:  # closed already
        return
    tables = os.path.join(path, "lock.mdb"), f"{path}-lock"
    if any(map(make_private, tables)) or _after_chdir(tables) or not readers:
        env.close()
    else:
        logging.getLogger("lazyres").warning(
            "This process cannot safely close its parent's lmdb at %s, so lmdb may refuse to open "
            "it again. Call lazyres.close(dataset) before workers start, or spawn them.",
            path,
        )


def _after_chdir(tables: Iterable[str]) -> bool:
    """lmdb keeps a relative path as it was given. The one mapped file that ends so is its table."""
    endings = tuple(f"/{os.path.normpath(table).replace('../', '')}" for table in tables)
    found = {path for *_, path in mapped_files() if path.endswith(endings)}
    return len(found) == 1 and make_private(found.pop())
