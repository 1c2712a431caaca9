"""`unpicklable`: the deepest attribute that fails to dump or to load, why, and what to do."""

import copyreg
import inspect
import itertools
import pickle
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from lazyres._adopt.methods import own_state
from lazyres._adopt.recipes import HandleInfo
from lazyres._check import advice, graph
from lazyres._check.advice import Fix, no_fix
from lazyres._check.events import CaughtError, culprit, user_frames
from lazyres._check.evidence import Evidence
from lazyres._check.pickling import ById, NotImportable, PickleFailure, PickleTester, kept_alive
from lazyres._check.report import MOST_ALIKE, Advice, Finding, finding
from lazyres._objects.code import is_library
from lazyres._objects.pickling import LONGEST_SEARCHED, is_definition
from lazyres._objects.walk import Node, container_type
from lazyres._os.private.python import can_subclass

_WORKERS = "spawn and forkserver workers"
# A path that is this long is taken for a linked list, or the like.
_MAX_DEPTH = 40
# Each takes several pickles to find.
_MOST_FINDINGS = 50
# These replace the whole object that the user has made, whichever part of it fails.
_REPLACING = (Fix.ADOPT, Fix.FIELD, Fix.STAND_IN, Fix.GLOBAL)
# The source code that makes a new one of each type.
_CONSTRUCTORS = {
    type(threading.Lock()): "threading.Lock()",
    type(threading.RLock()): "threading.RLock()",
    threading.Condition: "threading.Condition()",
    threading.Event: "threading.Event()",
    threading.local: "threading.local()",
}


class _Explanation(NamedTuple):
    #: A sentence without its full stop.
    cause: str
    fix: Advice


def find_unpicklable(evidence: Evidence) -> Iterator[Finding]:
    yield from _find_below(Node(evidence.dataset), evidence)
    yield from _find_below(Node(evidence.plan.collate_fn, "loader.collate_fn"), evidence)
    yield from _find_below(evidence.worker_init_fn, evidence)


def _find_below(root: Node, evidence: Evidence) -> Iterator[Finding]:
    failure_of_root = evidence.tester.send(root.value)
    if failure_of_root is None:
        return
    blamed = _blame(root, failure_of_root, evidence.tester, trusted={})
    for node, failure in itertools.islice(blamed, _MOST_FINDINGS):
        steps = node.lineage()
        if len(steps) >= _MAX_DEPTH:
            # A chain that is too long for pickle fails at every link. Name its first.
            kinds = {type(step.value) for step in steps[_MAX_DEPTH // 2 :]}
            first = next(step for step in steps if type(step.value) in kinds)
            yield finding("unpicklable", first.path, *_message_and_fix(first, failure, evidence))
            return
        kind = type(node.value)
        if _fault_of_getattr(kind):
            # A config object with a bad `__getattr__` often nests others. Name the outermost.
            node = next(step for step in steps if type(step.value) is kind)
        elif not failure.at_dump and graph.holds_handle(node):
            # The object reopens its handle as it is loaded. lmdb refuses that in this process,
            # which has the file open already, so only a real worker can tell whether it loads.
            continue
        yield _finding(node, failure, evidence)


def _blame(
    node: Node, failure: PickleFailure, tester: PickleTester, trusted: ById
) -> Iterator[tuple[Node, PickleFailure]]:
    """Yield the parts of `node` that fail on their own, then `node` if it still fails without them.

    `trusted` holds the objects above, to which a cycle may lead back, and those already blamed.
    """
    value = node.value
    depth = len(node.lineage())
    trusted[id(value)] = value
    has_failing_part = False
    if depth < _MAX_DEPTH and not graph.handle_of(value):
        failing_items = 0
        for part, failure_of_part in _failing_parts(node, tester, trusted):
            has_failing_part = True
            yield from _blame(part, failure_of_part, tester, trusted)
            if part.edge == "item":
                failing_items += 1
            if failing_items > MOST_ALIKE:
                return
    # `failure` may have come from an object that has been blamed since, here or on another path.
    if has_failing_part or len(trusted) > depth:
        del trusted[id(value)]
        own_failure = tester.send(value, trusted)
        trusted[id(value)] = value
        if own_failure is None:
            return
        failure = own_failure
    yield node, failure


def _failing_parts(
    node: Node, tester: PickleTester, trusted: ById
) -> Iterator[tuple[Node, PickleFailure]]:
    for group in _groups_of_parts(node, tester):
        if len(group) > 1 and tester.send([part.value for part in group], trusted) is None:
            continue
        for part in group:
            failure = tester.send(part.value, trusted)
            if failure:
                yield part, failure


def _groups_of_parts(node: Node, tester: PickleTester) -> Iterator[list[Node]]:
    """Yield what pickle would take from an object, in groups that can be tested at once."""
    value = node.value
    if is_definition(value) or issubclass(type(value), types.ModuleType):
        return  # these travel by name
    if type(value) is threading.Condition:
        return  # its `acquire` and `release` are only its lock again
    if container_type(value):
        for chunk in tester.chunks_to_test(value):
            yield [Node(item, key, "item", node) for key, item in chunk]
    if type(value).__name__ == "ndarray" and value.dtype.hasobject and value.ndim == 1:
        yield [Node(item, index, "item", node) for index, item in enumerate(value)]
    yield [
        Node(attribute, name, "attribute", node)
        for name, attribute in _pickled_attributes(value).items()
        if name == "__self__" or not graph.is_private(value, name)
    ]


def _pickled_attributes(value: Any) -> dict[str, object]:
    """Return the attributes that travel, which the class's own `__getstate__` may have chosen."""
    attributes = graph.attributes(value)
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        recipe: Any = reduce(value) if reduce else value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        state = own_state(recipe[2]) if len(recipe) > 2 else None
        states = state if type(state) is tuple else [state]  # `__slots__` give a tuple of dicts
        pieces = [*recipe[1], *states]
    except Exception:
        return {}  # the object itself is at fault
    piece_ids = set(map(id, pieces))
    pickled = {name: item for name, item in attributes.items() if id(item) in piece_ids}
    for piece in pieces:
        if type(piece) is dict:
            for name, item in piece.items():
                if type(name) is str and (name in attributes or type(state) is dict):
                    pickled[name] = item
    return pickled


def _finding(node: Node, failure: PickleFailure, evidence: Evidence) -> Finding:
    """Make a finding whose path is that of the object which its fix replaces."""
    message, fix = _message_and_fix(node, failure, evidence)
    whole = graph.made_by_user(node)
    if whole is node or Fix.of(fix) not in _REPLACING:
        return finding("unpicklable", node.path, message, fix)
    message = f"The {type(whole.value).__name__} has a part, {node.path}. {message}"
    return finding("unpicklable", whole.path, message, fix)


def _message_and_fix(node: Node, failure: PickleFailure, evidence: Evidence) -> tuple[str, Advice]:
    cause, fix = (
        _explain_handle(node)
        or _explain_definition(node, failure.error, evidence)
        or _explain_getattr(node)
        or _explain_known_type(node, failure.error)
        or _explain_other(node, failure)
    )
    if failure.error.kind == NotImportable.__name__:  # the error would add nothing to the cause
        return f"{cause}.", fix
    return f"{cause}:\n{failure.error}", fix


def _explain_handle(node: Node) -> _Explanation | None:
    handle = graph.handle_of(node.value)
    if handle is None:
        return None
    return _Explanation(f"It cannot be pickled for {_WORKERS}", advice.handle_fix(node, handle))


def _explain_definition(node: Node, error: CaughtError, evidence: Evidence) -> _Explanation | None:
    """Explain a function or a class that workers cannot import, or an instance of such a class."""
    definition = node.value if is_definition(node.value) else type(node.value)
    if type(definition) is not types.FunctionType and not _is_about_class(error, definition):
        return None
    name = definition.__name__
    if name == "<lambda>":
        cause = "It is a lambda, which has no name"
    elif error.kind == NotImportable.__name__:
        cause = error.text
    elif "<locals>" in definition.__qualname__:
        cause = f"{name} is defined inside a function"
    else:
        cause = (
            f"{definition.__module__}.{definition.__qualname__} is missing or has been defined anew"
        )
    if not evidence.tester.can_send_by_value(definition):
        fix = no_fix(
            f"Define {name} at the top level of a module that workers can import through sys.path, "
            "and keep what it needs in attributes or arguments."
        )
    elif _is_sent_by_adopt(node):
        fix = Fix.SEND_LAMBDAS()
    else:
        fix = advice.loader_fix(Fix.SEND_DEFINITIONS, evidence.loader)
    return _Explanation(f"{cause}, so {_WORKERS} cannot import it", fix)


def _is_about_class(error: CaughtError, kind: type) -> bool:
    """Whether the error says that this class was not found by its name."""
    if kind.__module__ == "builtins" or kind.__qualname__ not in error.text:
        return False
    return error.kind in (NotImportable.__name__, "PicklingError") or "local object" in error.text


def _is_sent_by_adopt(node: Node) -> bool:
    """Whether this is a lambda or a local function in a place where `adopt` looks for them."""
    root, *steps = node.lineage()
    if root.key != "dataset" or not steps or not can_subclass(type(root.value)):
        return False
    if type(node.value) is not types.FunctionType or "<" not in node.value.__qualname__:
        return False
    containers = [step.parent.value for step in steps if step.edge == "item" and step.parent]
    return all(len(container) <= LONGEST_SEARCHED for container in containers)


def _explain_getattr(node: Node) -> _Explanation | None:
    kind = type(node.value)
    fault = _fault_of_getattr(kind)
    if fault is None:
        return None
    cause = (
        f"{kind.__name__}.__getattr__ {fault} when pickle asks for a method that is missing, "
        "such as __setstate__"
    )
    if is_library(kind.__module__) and graph.holds_handle(node):  # such as a temporary file
        return _Explanation(cause, advice.per_worker_fix(node))
    base = next(base for base in kind.__mro__ if "__getattr__" in vars(base))
    name = advice.class_name(base, node)
    if name:
        return _Explanation(cause, Fix.GETATTR(kind=name))
    fix = no_fix("Make it raise AttributeError for names that start and end with __.")
    return _Explanation(cause, fix)


def _fault_of_getattr(kind: Any) -> str | None:
    """Say what `__getattr__` does wrong on a blank instance, which pickle has while it loads."""
    if inspect.getattr_static(kind, "__getattr__", None) is None:
        return None
    # The class's own `__new__` is the user's code, and may need arguments.
    constructors = (base.__new__ for base in kind.__mro__)
    new = next(each for each in constructors if isinstance(each, types.BuiltinFunctionType))
    try:
        blank = new(kind)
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


def _explain_known_type(node: Node, error: CaughtError) -> _Explanation | None:
    value = node.value
    kind = type(value)
    cause = f"It is a {kind.__name__} object, which cannot be pickled for {_WORKERS}"
    source = _source_of_equal(value)
    if source:
        return _Explanation(cause, advice.per_worker_fix(node, HandleInfo(kind.__name__, source)))
    target = advice.assignment_target(node)
    if kind.__name__ in ("dict_keys", "dict_values", "dict_items") and target:
        return _Explanation(cause, Fix.KEEP_ITEMS(target=target))
    if kind is types.GeneratorType:
        fix = no_fix("Keep a list of its items, or make the generator in __iter__.")
        return _Explanation(cause, fix)
    if issubclass(kind, sys.modules["torch"].Tensor) and value.requires_grad and target:
        cause = f"It is part of an autograd graph, which cannot be sent to {_WORKERS}"
        return _Explanation(cause, Fix.DETACH(target=target))
    if "fork context" in error.text:
        cause = f"It holds a lock that was made for fork, which {_WORKERS} cannot use"
        prose = "Make it from this context, which serves every start method:"
        return _Explanation(cause, no_fix(prose, 'multiprocessing.get_context("spawn")'))
    return None


def _source_of_equal(value: Any) -> str | None:
    """Return code that makes an object which is as good as this one, if such code is known."""
    if type(value) is types.ModuleType:
        return f"importlib.import_module({value.__name__!r})"
    if type(value) is threading.Event and value.is_set():
        return None
    return _CONSTRUCTORS.get(type(value))


def _explain_other(node: Node, failure: PickleFailure) -> _Explanation:
    name = type(node.value).__name__
    fails = "cannot be pickled for" if failure.at_dump else "pickles, but then fails to load in"
    cause = f"This {name} {fails} {_WORKERS}"
    frame = culprit(failure.error.frames)
    if frame and user_frames([frame]):
        cause += f" ({frame.function}, line {frame.line} of {frame.file})"
    if node.parent:
        return _Explanation(cause, advice.per_worker_fix(node))
    prose = f"Repair the pickling of {name} until this works:"
    return _Explanation(cause, no_fix(prose, f"pickle.loads(pickle.dumps({node.path}))"))
