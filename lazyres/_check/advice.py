"""The fixes that `check` prints. tests/check/test_fixes.py fails for one that has no proof.

A fix is Python, with its prose in comments. It writes no file and changes no sample. It runs as
printed with `dataset`, `lazyres` and the globals of the dataset's module, and `loader` if that was
checked. Where no such code is known, `no_fix` says so.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import inspect
import re
import sys
import textwrap
import threading
from typing import Any

from lazyres._adopt.planner import attribute_for_field
from lazyres._adopt.recipes import HandleInfo, field_for, imports_for
from lazyres._check import graph
from lazyres._check.evidence import start_method_of
from lazyres._check.report import Advice, Finding
from lazyres._objects.code import is_dataset, own_bases, package_of_class
from lazyres._objects.walk import ATOMS, Node
from lazyres._os.private.python import can_subclass

# For an object of which only the user knows how to make another.
_UNKNOWN = HandleInfo("an object", "...")

_COMMENT_WIDTH = 92
# The arguments of a loader that a fix passes on in another form, or that follow from the others.
_DERIVED = ("dataset", "batch_size", "sampler", "batch_sampler", "multiprocessing_context")

_AT_IMPORT = "It must run at import, at the top level of a module, to reach spawned workers"
_LOADER = "loader = lazyres.DataLoader({arguments})"
_GUARDED_GETATTR = """\
def guarded_getattr(self, name, lookup={kind}.__getattr__):
    if name.startswith("__") and name.endswith("__"):
        raise AttributeError(name)
    return lookup(self, name)

{kind}.__getattr__ = guarded_getattr"""
_SHARDED_CLASS = """\
class {name}({kind}):
    def __iter__(self):
        return lazyres.shard(super().__iter__())

# Or make the dataset from that class:
dataset.__class__ = {name}"""


class Fix(enum.Enum):
    """A kind of fix: its prose, and the template of its code. Call it to fill the template."""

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
        _SHARDED_CLASS,
    )
    GETATTR = f"Raise AttributeError for dunder names. {_AT_IMPORT}:", _GUARDED_GETATTR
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
    NO_SHM = (
        "This loader needs no room in /dev/shm. If a framework builds the loader, give "
        "the container more instead, as with docker run --shm-size=8g:",
        _LOADER,
    )
    NEW_WORKERS = "Start new workers for each epoch, after set_epoch:", _LOADER

    def __init__(self, prose: str, template: str) -> None:
        self.prose = prose
        self.template = template

    def __call__(self, **values: str) -> Advice:
        code = self.template.format(**values)
        lines = [_comment(self.prose)]
        if has_blank(code):
            lines.append("# Fill in the dots with the code that makes it.")
        if "field" in values:  # it may end in keywords, and so parses only inside a call
            lines += imports_for(f"field({values['field']})")
        if "sys.modules[" in code:
            lines.append("import sys")
        return Advice("\n".join([*lines, code]))

    @classmethod
    def of(cls, text: str) -> Fix | None:
        """Return the kind of a printed fix, or None for what `no_fix` has made."""
        return next((fix for fix in cls if text.startswith(_comment(fix.prose))), None)


def no_fix(prose: str, example: str = "") -> Advice:
    """Make a fix of comments alone: what to do by hand, and perhaps code to start from."""
    shown = [f"#     {line}" for line in example.splitlines() if not line.startswith("#")]
    return Advice("\n".join([_comment(f"No safe fix is known. {prose}"), *shown]))


def has_blank(code: str) -> bool:
    """Whether a fix has `...` where only the user knows the code."""
    nodes = ast.walk(ast.parse(code))
    return any(isinstance(node, ast.Constant) and node.value is ... for node in nodes)


def _comment(prose: str) -> str:
    return textwrap.fill(prose, _COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# ")


def with_fields_together(findings: list[Finding]) -> list[Finding]:
    """Make each fix that gives an object a field give it all its fields: `adopt` refuses fewer."""
    # By owner and then by fix, the `name=field` of that fix.
    by_owner: dict[str, dict[str, str]] = {}
    for finding in findings:
        match = re.search(r"^lazyres\.adopt\((.+?), (\w+=.*)\)$", finding.fix, re.MULTILINE)
        if match and Fix.of(finding.fix) is Fix.FIELD:
            owner, argument = match.groups()
            by_owner.setdefault(owner, {})[finding.fix] = argument
    joined: dict[str, Advice] = {}
    for owner, arguments in by_owner.items():
        name, _, rest = ", ".join(arguments.values()).partition("=")
        joined |= dict.fromkeys(arguments, Fix.FIELD(owner=owner, name=name, field=rest))
    return [dataclasses.replace(each, fix=joined.get(each.fix, each.fix)) for each in findings]


def in_paste_order(findings: list[Finding]) -> list[Finding]:
    """Put `adopt` last, since it refuses a dataset until all the other handles are safe."""

    def rank(finding: Finding) -> tuple[int, int]:
        fix = Fix.of(finding.fix)
        if fix in (Fix.GLOBAL, Fix.STAND_IN):
            return 0, 0
        if fix is Fix.FIELD:
            return 1, -finding.path.count(".")  # a helper object comes before its holder
        if fix in (Fix.ADOPT, Fix.SEND_LAMBDAS):
            return 2, 0
        return 1, 0

    return sorted(findings, key=rank)


def handle_fix(node: Node, handle: HandleInfo) -> Advice:
    """Return a bare `adopt` if that can reopen the handle, and otherwise `per_worker_fix`."""
    root = node.lineage()[0]
    owner = expression(root)
    is_reachable = root is not node and graph.public_holder(node) is node and is_on_instance(node)
    if handle.reopenable and is_reachable and owner and can_subclass(type(root.value)):
        return Fix.ADOPT(owner=owner)
    return per_worker_fix(node, handle)


def per_worker_fix(node: Node, handle: HandleInfo = _UNKNOWN) -> Advice:
    """Let each worker make its own of what `node` holds, as `handle.source` does."""
    whole = graph.made_by_user(node)
    if whole is not node:
        node = whole
        handle = _UNKNOWN
    if node.parent and type(node.parent.value) is threading.local:
        node = node.parent
        handle = HandleInfo("a threading.local", "threading.local()")
    if node.parent is None:
        return no_fix("Keep it in a field of a Dataset class:", f"resource = {field_for(handle)}")
    owner = expression(node.parent)
    takes_field = attribute_for_field(node) is node and can_subclass(type(node.parent.value))
    if is_on_instance(node) and takes_field and owner and expression(node):
        return Fix.FIELD(owner=owner, name=node.key, field=field_for(handle))
    arguments = _per_worker_arguments(handle)
    target = assignment_target(node)
    if target is None:
        prose = "It cannot be replaced from outside. Where your code makes it, write instead:"
        return no_fix(prose, f"lazyres.per_worker({arguments})")
    fix = Fix.STAND_IN if is_on_instance(node) else Fix.GLOBAL
    return fix(target=target, field=arguments)


def _per_worker_arguments(handle: HandleInfo) -> str:
    if handle.per is None:  # the source is itself a field
        return handle.source
    source = "..." if handle.source.startswith("self.") else handle.source
    option = ', per="thread"' if handle.per == "thread" else ""
    return f"lambda: {source}{option}"


def is_on_instance(node: Node) -> bool:
    """Whether it travels with the dataset, unlike what is in a global or a class attribute."""
    return all(step.edge not in ("variable", "class") for step in node.lineage())


def expression(node: Node) -> str | None:
    """Return code that gives the object. None for what is in a closure, a set or a cache."""
    if node.parent is None:
        return None if node.key == "worker_init_fn" else str(node.key)
    if node.edge == "variable":
        module, _, name = node.key.rpartition(".")
        is_global = module in sys.modules and name in vars(sys.modules[module])
        return _global_name(module, name, _scope_at(node)) if is_global else None
    holder = node.parent.value
    if node.edge == "class":
        kind = holder if issubclass(type(holder), type) else type(holder)
        base = next(base for base in kind.__mro__ if node.key in vars(base))
        outer = class_name(base, node)
    else:
        outer = expression(node.parent)
    if outer is None:
        return None
    if node.edge == "item":
        has_subscript = type(node.key) in ATOMS and not issubclass(type(holder), set | frozenset)
        return f"{outer}[{node.key!r}]" if has_subscript else None
    return f"{outer}.{node.key}" if str(node.key).isidentifier() else None


def assignment_target(node: Node) -> str | None:
    """Return the `expression` for an object, if it can be assigned to."""
    holder = type(node.parent.value) if node.parent else None
    if node.edge == "item" and not hasattr(holder, "__setitem__"):
        return None
    dataclass_options = getattr(holder, "__dataclass_params__", None)
    if node.edge == "attribute" and getattr(dataclass_options, "frozen", False):
        return None
    return expression(node)


def class_name(kind: type, node: Node) -> str | None:
    """Return how a fix about `node` can name a class. None if it is defined inside a function."""
    scope = _scope_at(node)
    short_name = kind.__name__
    if scope.get(short_name) is kind:
        return short_name
    found: object = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return _global_name(kind.__module__, kind.__qualname__, scope) if found is kind else None


def scope_of_fixes(dataset: object) -> dict[str, Any]:
    """Return the globals of the dataset's module. A Subset or ConcatDataset is looked through."""
    candidates = [dataset]
    for candidate in candidates:  # the list grows
        kind = type(candidate)
        if own_bases(kind):
            return getattr(sys.modules.get(kind.__module__), "__dict__", {})
        if is_dataset(kind):
            attributes = vars(candidate)
            candidates += [attributes.get("dataset"), *attributes.get("datasets", ())]
    return {}


def _scope_at(node: Node) -> dict[str, Any]:
    while node.parent:
        node = node.parent
    return scope_of_fixes(node.value)


def _global_name(module_name: str, name: str, scope: dict[str, Any]) -> str:
    """Return how code that runs in `scope` names a global of a module."""
    module = sys.modules[module_name]
    if vars(module) is scope:
        return name
    for alias, value in scope.items():
        if value is module and alias != "dataset":  # in a fix, that name is the dataset's
            return f"{alias}.{name}"
    return f"sys.modules[{module_name!r}].{name}"


def loader_fix(fix: Fix, loader: Any, **changes: object) -> Advice:
    """Make the same loader with some changed arguments. A change to None leaves one out."""
    advice = fix(arguments=_format_arguments(loader, **changes))
    if has_stock_class(loader):
        return advice
    return no_fix(f"This would do, but it drops what {type(loader).__name__} adds:", advice)


def with_spawn(loader: Any) -> Advice:
    return loader_fix(Fix.SPAWN, loader, multiprocessing_context="spawn")


def without_processes(loader: Any) -> Advice:
    """The advice where processes start, but fail. `check` cannot tell whether threads are safe."""
    arguments = _format_arguments(loader, worker_type="thread", multiprocessing_context=None)
    return no_fix(
        'Load with num_workers=0, where concurrency="auto" still overlaps remote reads. Parallel '
        "threads give right samples only if the dataset is thread-safe: no sample may change "
        "the dataset or its transforms, seek in a shared file, or seed a generator. If it is:",
        _LOADER.format(arguments=arguments),
    )


def has_stock_class(loader: object) -> bool:
    """Whether `lazyres.DataLoader` can take its place without losing what a subclass adds."""
    return loader is None or package_of_class(type(loader)) in ("torch", "lazyres")


def _format_arguments(loader: Any, **changes: object) -> str:
    given = {} if loader is None else _arguments_of(loader)
    given.setdefault("num_workers", "2")
    for name, value in changes.items():
        if value is None:
            given.pop(name, None)
        else:
            given[name] = repr(value)
    return ", ".join(["dataset", *(f"{name}={source}" for name, source in given.items())])


def _arguments_of(loader: Any) -> dict[str, str]:
    """Return the source code of each argument that is needed to make the loader again, by name."""
    from torch.utils import data

    from lazyres._loader.loader import DataLoader
    from lazyres._loader.seeded import seed_of

    if loader.batch_size is None and loader.batch_sampler is not None:
        given = {"batch_sampler": "loader.batch_sampler"}
    else:
        given = {"batch_size": repr(loader.batch_size)}
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        if not is_stream and type(loader.sampler) is not data.SequentialSampler:
            given["sampler"] = "loader.sampler"
    if loader.multiprocessing_context is not None:
        given["multiprocessing_context"] = repr(start_method_of(loader))
    if seed_of(loader) is not None:
        given["seed"] = repr(seed_of(loader))
    # What a loader stores for an argument that was left out, where that is not the default itself.
    implied = {
        "collate_fn": (data.default_collate, data.default_convert),
        "prefetch_factor": (2,),
        "max_bytes": (DataLoader.max_bytes,),
    }
    for kind in (data.DataLoader, DataLoader):
        for name, parameter in inspect.signature(kind.__init__).parameters.items():
            value = vars(loader).get(name, parameter.default)
            if name not in _DERIVED and value not in (parameter.default, *implied.get(name, ())):
                given[name] = repr(value) if type(value) in ATOMS else f"loader.{name}"
    return given
