"""Why one object does not pickle, in plain words, and what to do about it."""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
import threading
import types
from typing import Any

from lazyres.diagnose import fixes
from lazyres.diagnose.fixes import comment
from lazyres.diagnose.inspection import code
from lazyres.diagnose.inspection.graph import Node
from lazyres.diagnose.inspection.handles import handle_of
from lazyres.diagnose.inspection.pickling import NotImportable, Refusal, kept_alive
from lazyres.diagnose.rules import shared_handle
from lazyres.diagnose.sandbox import stacks

_WORKERS = "spawn and forkserver workers"
_REBUILT = {
    type(threading.Lock()): "threading.Lock()",
    type(threading.RLock()): "threading.RLock()",
}
_THREADING = ("Condition", "Event", "local")
_LOADER = "loader = lazyres.DataLoader(dataset, num_workers=2)"


def explain(node: Node, refusal: Refusal) -> tuple[str, str]:
    """The message and the fix."""
    if handle := handle_of(node.value):
        cause = f"It cannot be pickled for {_WORKERS}"
        fix = shared_handle.fix(node, handle)
    else:
        cause, fix = (
            _function(node, refusal)
            or _class(node, refusal)
            or _getattr(node)
            or _known(node, refusal)
            or _other(node, refusal)
        )
    if refusal.failure.kind == NotImportable.__name__:
        return f"{cause}.", fix
    return f"{cause}:\n{refusal.failure}", fix


def _function(node: Node, refusal: Refusal) -> tuple[str, str] | None:
    function = node.value
    if type(function) is not types.FunctionType:
        return None
    if function.__name__ != "<lambda>":
        return _by_name(function, refusal)
    cause = f"It is a lambda, which has no name by which {_WORKERS} could import it"
    name = str(node.anchor().key).rpartition(".")[2].strip("_")
    name = f"{name}_function" if name.isidentifier() else "function"
    parameters, body = _lambda_source(function) or ("*args", fixes.UNKNOWN)
    free = dict.fromkeys(function.__code__.co_freevars)
    value = f"functools.partial({', '.join([name, *free])})" if free else name
    return cause, (
        f"{comment('At the top level of a module:')}\n"
        f"def {name}({', '.join([*free, *filter(None, [parameters])])}):\n    return {body}\n"
        f"{comment('In place of the lambda:')}\n{node.path} = {value}"
    )


def _lambda_source(function: types.FunctionType) -> tuple[str, str] | None:
    file, line = function.__code__.co_filename, function.__code__.co_firstlineno
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None
    found = [n for n in ast.walk(tree) if isinstance(n, ast.Lambda) and n.lineno == line]
    return (ast.unparse(found[0].args), ast.unparse(found[0].body)) if len(found) == 1 else None


def _class(node: Node, refusal: Refusal) -> tuple[str, str] | None:
    kind = node.value if issubclass(type(node.value), type) else type(node.value)
    about_class = kind.__qualname__ in refusal.failure.text and (
        refusal.failure.kind in (NotImportable.__name__, "PicklingError")
        or "local object" in refusal.failure.text
    )
    return _by_name(kind, refusal) if about_class and kind.__module__ != "builtins" else None


def _by_name(thing: Any, refusal: Refusal) -> tuple[str, str]:
    name = thing.__name__
    if refusal.failure.kind == NotImportable.__name__:
        cause = refusal.failure.text
    elif "<locals>" in thing.__qualname__:
        cause = f"{name} is defined inside a function"
    else:
        cause = f"{thing.__module__}.{thing.__qualname__} is missing or has been defined anew"
    advice = f"Define {name} at the top level of a .py file, and import it from there."
    return (
        f"{cause}, so {_WORKERS} cannot import it",
        f"{comment(advice + ' Or let this loader send it to the workers:')}\n{_LOADER}",
    )


def _getattr(node: Node) -> tuple[str, str] | None:
    kind = type(node.value)
    hook: Any = inspect.getattr_static(kind, "__getattr__", None)
    if (behaviour := answer_to_dunder(kind)) is None:
        return None
    cause = (
        f"{kind.__name__}.__getattr__ {behaviour} when pickle asks for a method that is missing, "
        "such as __setstate__. It must raise AttributeError for unknown dunder names"
    )
    if inspect.isfunction(hook) and code.own_bases(kind) and hook.__name__ == "__getattr__":
        name = (*hook.__code__.co_varnames[1:2], "name")[0]
        where, head, tail = f"As the first lines of {hook.__qualname__}:", "", ""
    else:
        name, head = "name", "def __getattr__(self, name):\n"
        if inspect.ismethoddescriptor(hook):  # __getattr__ = dict.get
            where = f"In class {kind.__name__}, in place of the present __getattr__:"
            tail = f"\n    return {hook.__qualname__}(self, name)"
        else:
            where = f"In a subclass of {kind.__name__}, to use in its place:"
            tail = "\n    return super().__getattr__(name)"
    pad = "    " if head else ""
    guard = (
        f'{pad}if {name}.startswith("__") and {name}.endswith("__"):\n'
        f"{pad}    raise AttributeError({name})"
    )
    return cause, f"{comment(where)}\n{head}{guard}{tail}"


def answer_to_dunder(kind: Any) -> str | None:
    """What `__getattr__` does on a blank instance, which is what pickle has while it loads.

    None if it behaves, or if there is no `__getattr__`.
    """
    if inspect.getattr_static(kind, "__getattr__", None) is None:
        return None
    try:
        base = next(b for b in kind.__mro__ if isinstance(b.__new__, types.BuiltinFunctionType))
        blank = base.__new__(kind)
    except TypeError:
        return None
    kept_alive.append(blank)
    try:
        answer = kind.__getattr__(blank, "__missing_method__")
    except AttributeError:
        return None
    except RecursionError:
        return "calls itself without end"
    except Exception as error:
        return f"raises {type(error).__name__}"
    return "returns None" if answer is None else f"returns a {type(answer).__name__}"


def _known(node: Node, refusal: Refusal) -> tuple[str, str] | None:
    value, kind = node.value, type(node.value)
    made = _REBUILT.get(kind)
    for name in _THREADING:
        made = f"threading.{name}()" if kind is getattr(threading, name) else made
    if kind is types.ModuleType:
        made = f"importlib.import_module({value.__name__!r})"
    if made:
        cause = f"It is a {kind.__name__}, which cannot be pickled for {_WORKERS}"
        return cause, fixes.declare(node, fixes.lazily(made), "Let each worker make its own:")
    if kind.__name__ in ("dict_keys", "dict_values", "dict_items") or kind is types.GeneratorType:
        cause = f"It is a {kind.__name__} object, which cannot be pickled for {_WORKERS}"
        advice = "Keep the items themselves. For an endless source, build it in __iter__."
        advice = advice if kind is types.GeneratorType else "Keep the items themselves:"
        return cause, f"{comment(advice)}\n{node.path} = list({node.path})"
    if issubclass(kind, sys.modules["torch"].Tensor) and value.requires_grad:
        cause = f"It is part of an autograd graph, which cannot be sent to {_WORKERS}"
        return cause, f"{node.path} = {node.path}.detach()"
    if "fork context" in refusal.failure.text:
        cause = f"It holds a lock that was made for fork, which {_WORKERS} cannot use"
        advice = "Make it from this context, which serves every start method:"
        return cause, f'{comment(advice)}\ncontext = multiprocessing.get_context("spawn")'
    return None


def _other(node: Node, refusal: Refusal) -> tuple[str, str]:
    name = type(node.value).__name__
    does = "cannot be pickled for" if refusal.at_dump else "pickles, but then fails to load in"
    cause = f"This {name} {does} {_WORKERS}"
    if (line := stacks.culprit(refusal.failure.frames)) and stacks.users([line]):
        cause += f" ({line.function}, line {line.line} of {line.file})"
    if node.parent is None:
        advice = f"Repair the pickling of {name} until this works:"
        return cause, f"{comment(advice)}\npickle.loads(pickle.dumps({node.path}))"
    advice = "Build it in each worker. Fill in the dots with the code that makes it:"
    return cause, fixes.declare(node, fixes.lazily(fixes.UNKNOWN), advice)
