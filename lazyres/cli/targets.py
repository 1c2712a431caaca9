"""Finding the object that a command line names."""

import functools
import importlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from lazyres.cli.usage import UsageError, explained

TARGET = "module:factory or file.py:factory, where factory is a class, a function or an object"


def load(target: str) -> Any:
    """The object that `module:factory` or `file.py:factory` makes, or is."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise UsageError(f"{target!r} is not a target. Write {TARGET}.")
    sys.argv = [source]  # a script that parses its arguments on import must not see ours
    sys.path.insert(0, os.getcwd())
    found: Any = _import_file(Path(source)) if source.endswith(".py") else _import(source)
    for part in name.split("."):
        with explained(AttributeError):
            found = getattr(found, part)
    # Not `callable`: a dataset or a model that is ready may have a `__call__` of its own.
    is_factory = issubclass(type(found), type | functools.partial) or inspect.isroutine(found)
    return found() if is_factory else found


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        raise UsageError(f"no module {name!r} is in {os.getcwd()} or installed.") from None


def _import_file(path: Path) -> Any:
    """Import by name, through `sys.path`, which is how a spawned worker will find its classes."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}.")
    if "." in path.stem:
        raise UsageError(f"workers cannot import {path}, since its name has a dot. Rename it.")
    path = Path(os.path.abspath(path))
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    if root != path.parent:
        sys.path.append(str(path.parent))  # for a script that imports its neighbours by bare name
    module = _import(".".join(parts))
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise UsageError(f"{path} has the name of another module, {module!r}. Rename it.")
    return module
