"""What a spawned worker can import, and what importing the main script would do."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import tokenize
import traceback
from collections.abc import Iterator
from typing import Any

from lazyres.system.private.python import thread_frames


@dataclasses.dataclass(frozen=True)
class Script:
    """The `__main__` module, as a spawned worker will find it."""

    #: False in a notebook, a REPL or `python -c`.
    is_imported: bool = False
    #: Whether importing it stops short of the call to `check`.
    is_guarded: bool = False
    #: Classes and functions that exist only under the guard.
    hidden: frozenset[str] = frozenset()

    @classmethod
    def of_caller(cls) -> Script:
        main = vars(sys.modules["__main__"])
        file, name = main.get("__file__"), getattr(main.get("__spec__"), "name", "")
        # multiprocessing does not import a package's __main__.py.
        if not file or not os.path.isfile(file) or name.rpartition(".")[2] == "__main__":
            return cls()
        try:
            with tokenize.open(file) as source:
                tree = ast.parse(source.read())
        except (OSError, SyntaxError, ValueError):  # compiled, or edited since it started
            return cls(is_imported=True)
        guards = [node for node in ast.walk(tree) if isinstance(node, ast.If) and _is_guard(node)]
        lines = {n for g in guards for n in range(g.lineno, (g.body[-1].end_lineno or 0) + 1)}
        running = [
            line
            for top in (inspect.currentframe(), *thread_frames().values())
            for frame, line in traceback.walk_stack(top)
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__file__") == file
        ]
        # With no line running, as in a rank of mp.spawn, the import has ended without this call.
        defined = list(_definitions(tree))
        outside = {name for name, line in defined if line not in lines}
        return cls(True, lines.issuperset(running), frozenset(dict(defined).keys() - outside))

    @property
    def would_run_again(self) -> bool:
        return self.is_imported and not self.is_guarded

    def obstacle(self, thing: Any) -> str | None:
        """Why a worker could not import this class or function, though pickle finds it here."""
        module, name = str(thing.__module__), thing.__qualname__
        if module in ("__main__", "__mp_main__"):
            if not self.is_imported:
                return "is defined in a notebook, or in another __main__ that workers do not import"
            if name.partition(".")[0] in self.hidden:
                return 'is defined under `if __name__ == "__main__":`, which workers skip'
        elif module in sys.modules and not can_find(module.partition(".")[0]):
            return f"is from the module {module}, which cannot be found through sys.path"
        return None


def _is_guard(node: ast.If) -> bool:
    test = ast.unparse(node.test)
    return "__name__ == '__main__'" in test or "'__main__' == __name__" in test


def _definitions(node: ast.AST) -> Iterator[tuple[str, int]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield child.name, child.lineno
        else:
            yield from _definitions(child)


@functools.cache
def can_find(package: str) -> bool:
    # importlib.util.find_spec would answer from sys.modules.
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            if finder.find_spec(package, None):
                return True
    return False
