"""Every fix that `check` can print. tests/diagnose/test_fixes.py fails for one that has no proof.

A fix is Python, with its prose in comments. It writes no file and changes no sample. It runs as
printed with `dataset`, `lazyres` and the globals of the dataset's module, and `loader` if that was
checked. Where no such code is known, `no_fix` says so.
"""

from __future__ import annotations

import ast
import enum
import re
import textwrap
from typing import NewType

from lazyres.retrofit.fixes import call, imports_for

Advice = NewType("Advice", str)

_AT_IMPORT = "It must run at import, at the top level of a module, to reach spawned workers"
_LOADER = "loader = lazyres.DataLoader({arguments})"
_GUARDED = """\
def guarded_getattr(self, name, lookup={kind}.__getattr__):
    if name.startswith("__") and name.endswith("__"):
        raise AttributeError(name)
    return lookup(self, name)

{kind}.__getattr__ = guarded_getattr"""
_SHARDED = """\
class {name}({kind}):
    def __iter__(self):
        return lazyres.shard(super().__iter__())

# Or make the dataset from that class:
dataset.__class__ = {name}"""
_LOCAL_COPY = """\
import os
store = lazyres.per_worker({store})

with store.path(os.path.relpath(path, {root!r}).replace(os.sep, "/")) as copy:
    sample = read(copy)"""


class Fix(enum.Enum):
    """Its prose, and the template of its code."""

    ADOPT = "Let each worker open its own:", "lazyres.adopt({owner})"
    FIELD = "Let each worker make its own:", "lazyres.adopt({owner}, {name}={field})"
    STAND_IN = "Let each worker build its own:", "{target} = lazyres.per_worker({field})"
    GLOBAL = (
        f"Assign this in the place of the present value. {_AT_IMPORT}:",
        "{target} = lazyres.per_worker({field})",
    )
    SHARE = "Keep one read-only copy for all workers:", "{assignments}"
    RESEED = (
        "This loader seeds those generators anew for each worker and epoch. If a framework builds "
        "the loader, give it lazyres.Concurrent(dataset) instead:",
        _LOADER,
    )
    SHARD = (
        "Give each worker its share. In a distributed run, shard also asks for rank and "
        "world_size: pass the real ones, or 0 and 1 if each rank has its own data already. "
        f"The class goes below the dataset's. {_AT_IMPORT}:",
        _SHARDED,
    )
    GETATTR = f"Raise AttributeError for dunder names. {_AT_IMPORT}:", _GUARDED
    KEEP_ITEMS = "Keep the items themselves:", "{target} = list({target})"
    DETACH = "Keep only the numbers:", "{target} = {target}.detach()"
    SEND_LAMBDAS = "An adopted dataset takes its lambdas along:", "lazyres.adopt(dataset)"
    SEND_DEFINITIONS = (
        "Define it at the top level of a module, or let this loader send it to the workers:",
        _LOADER,
    )
    SPAWN = (
        "Spawned workers inherit no threads, locks or open files. They import the script, so make "
        'the loader under `if __name__ == "__main__":`, and then check it:',
        _LOADER,
    )
    NO_WORKERS = (
        'Where processes cannot start, this loader reads without workers. Add concurrency="auto" '
        "to overlap remote reads:",
        _LOADER,
    )
    NEW_WORKERS = "Start new workers for each epoch, after set_epoch:", _LOADER

    def __call__(self, **values: str) -> Advice:
        prose, template = self.value
        code = template.format(**values)
        imports = imports_for(f"field({values.get('field', '')})") + ["import sys"] * (
            "sys.modules[" in code
        )
        blank = ["# Fill in the dots with the code that makes it."] * has_blank(code)
        return Advice("\n".join([_comment(prose), *blank, *imports, code]))

    @classmethod
    def of(cls, text: str) -> Fix | None:
        return next((fix for fix in cls if text.startswith(_comment(fix.value[0]))), None)


def with_fields_together(fixes: list[str]) -> dict[str, Advice]:
    """For each fix that gives an object a field, one with all its fields: `adopt` refuses fewer."""
    by_owner: dict[str, dict[str, str]] = {}
    for fix in fixes:
        if Fix.of(fix) is Fix.FIELD:
            match = re.search(r"^lazyres\.adopt\((.+?), (\w+=.*)\)$", fix, re.MULTILINE)
            if match is not None:
                by_owner.setdefault(match[1], {})[fix] = match[2]
    together: dict[str, Advice] = {}
    for owner, fields in by_owner.items():
        name, _, field = ", ".join(fields.values()).partition("=")
        together |= dict.fromkeys(fields, Fix.FIELD(owner=owner, name=name, field=field))
    return together


def no_fix(prose: str, example: str = "") -> Advice:
    """Only comments: what to do by hand, and perhaps code to start from."""
    shown = [f"#     {line}" for line in example.splitlines() if not line.startswith("#")]
    return Advice("\n".join([_comment(f"No safe fix is known. {prose}"), *shown]))


def local_copy(root: str, url: str, options: dict[str, object]) -> Advice:
    """Only the user can change the line that calls the library."""
    example = _LOCAL_COPY.format(store=call("lazyres.object_store", url, **options), root=root)
    prose = "Give it a local copy by hand. Put the first lines at the top level of the module"
    blanks = ", and fill in the dots as for `mount`" * has_blank(example)
    return no_fix(f"{prose}{blanks}. Put the block where the file is read:", example)


def has_blank(code: str) -> bool:
    """Whether it has `...` where only the user knows the code."""
    return any(isinstance(n, ast.Constant) and n.value is ... for n in ast.walk(ast.parse(code)))


def _comment(prose: str) -> str:
    return textwrap.fill(prose, 92, initial_indent="# ", subsequent_indent="# ")
