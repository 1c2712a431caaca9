"""What lazyres knows of CPython's insides on Windows."""

import importlib
from typing import Any


def native_copy() -> Any:
    """What `shutil.copy2` and `Path.copy` copy a file with. None before Python 3.12."""
    return getattr(importlib.import_module("_winapi"), "CopyFile2", None)
