"""`adopt` for an instance and `declare` for a class, and what they say when they refuse.

A hand-written `if self.file is None` may open its handle after `adopt`: in `__len__`, say, which
the loader calls just before it starts its workers. So each fork first adopts the late handles.
"""

import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn, TypeVar, overload

from lazyres._adopt import classes
from lazyres._adopt.classes import Fields
from lazyres._adopt.handles import handles_outside, is_reopened_by_hand, recipe_for, recognise
from lazyres._adopt.holders import can_replace
from lazyres._adopt.placeholders import ComputedValue, NoOpenResource, note_positions, resources_of
from lazyres._adopt.planner import Edit, Planner, Refusal, attribute_for_field
from lazyres._adopt.recipes import field_for, imports_for, lazy_field
from lazyres._fields.closing import with_wrapped
from lazyres._fields.factory import Opener
from lazyres._fields.field import Field, fields_of
from lazyres._fields.per_worker import PerWorker, field_of
from lazyres._fields.resource import LazyResource
from lazyres._fields.version_log import give_log
from lazyres._objects.walk import Node, stored_attributes
from lazyres._os.private.python import can_subclass
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import logger
from lazyres._stored import stored

T = TypeVar("T")
C = TypeVar("C", bound=type)

# A refusal shows this many handles and this many calls, so that it fits on a screen.
_MAX_SHOWN = 5
# The attribute that marks a function as one that `_adopting_init` has made.
_ADOPTS_MARK = "_lazyres_adopts"

# By the thread that forks: the edits that keep its child from using the parent's handles.
_edits_for_child: dict[int, list[Edit]] = {}


def adopt(dataset: T, /, **fields: Field) -> T:
    """Make an existing dataset safe for workers, and return the same object.

        lazyres.adopt(dataset, labels=lazyres.pickle_dict("labels.pkl"))

    Each worker reopens its read-only files and builds its own value of each of `fields`. This
    process keeps the handles that it has. A handle that cannot be reopened exactly is a
    `ResourceError` that shows the field to declare, and then nothing is changed.
    """
    target = with_wrapped(dataset)[-1]
    kind = type(target)
    if issubclass(kind, type):
        raise TypeError(
            f"adopt takes an instance. For a class: lazyres.declare({target.__name__})."
        )
    if recipe_for(kind) or not can_subclass(kind):
        raise TypeError(
            f"A {kind.__name__} cannot be adopted itself. Adopt the dataset that holds it."
        )
    adopt_instance(target, _copy_fields(fields))
    return dataset


@overload
def declare(cls: C, /, **fields: Field) -> C: ...
@overload
def declare(**fields: Field) -> Callable[[C], C]: ...
def declare(cls: Any = None, /, **fields: Field) -> Any:
    """A class decorator that adds `fields`, and adopts each instance when `__init__` returns.

        @lazyres.declare(client=lazyres.s3_client())
        class Photos(torch.utils.data.Dataset): ...

    What `__init__` assigns to a declared name serves that process; workers build their own. For a
    class that you cannot edit, pass it as `cls`.
    """
    copies = _copy_fields(fields)  # first, so that a mistaken field fails at the decorator's call
    if cls is None:
        return functools.partial(declare, **fields)
    if not isinstance(cls, type):
        raise TypeError("declare takes a class. For an instance: lazyres.adopt(dataset).")
    if not hasattr(vars(cls).get("__init__"), _ADOPTS_MARK):
        type.__setattr__(cls, "__init__", _adopting_init(cls))
    classes.declare_on(cls, copies)
    return cls


def _copy_fields(fields: Mapping[str, Any]) -> Fields:
    """Return named copies, so that the user may give the same field again under another name."""
    copies = {}
    for name, field in fields.items():
        if type(field) is PerWorker:
            field = field_of(field)
        if not issubclass(type(field), Field):
            raise TypeError(
                f"{name}= must be a field, not a {type(field).__name__}. Write it as "
                f"{name}=lazyres.LazyResource(lambda self: ...)."
            )
        if type(field) is LazyResource:
            field = NoOpenResource(field.factory, close=field.closer, per=field.per)
        copies[name] = field.named(name)
    return copies


def _adopting_init(cls: Any) -> Callable[..., None]:
    own_init = vars(cls).get("__init__")
    was_dataclass = "__dataclass_fields__" in vars(cls)

    # cloudpickle stores this by value with a user's class, so it calls only a stored function.
    @functools.wraps(cls.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if own_init is not None:
            own_init.__get__(self)(*args, **kwargs)
        elif "__dataclass_fields__" in vars(cls) and not was_dataclass:
            # `dataclass` has found this method in the class, and so has not written its own.
            raise TypeError(f"On {cls.__name__}, put @lazyres.declare above @dataclass.")
        else:
            super(cls, self).__init__(*args, **kwargs)
        adopt_instance(self, {}, decorated=True)

    setattr(__init__, _ADOPTS_MARK, True)
    return __init__


@stored
def adopt_instance(root: object, fields: Fields, *, decorated: bool = False) -> None:
    """Give `root` these fields, and adopt its other handles. `declare` passes `decorated`."""
    planner = Planner().run(root, fields)
    if any(refusal.handle.needs_parent for refusal in planner.refusals):
        # An lmdb database was met before its environment, which the recipe knows by now.
        planner = Planner().run(root, fields)
    problems = _problems(planner, root, fields, decorated)
    if problems:
        del planner  # the traceback would keep its placeholders, and a retry would reuse them
        raise ResourceError("\n".join(problems))
    unknown = [refusal for refusal in planner.refusals if refusal.handle.only_warn]
    if unknown:
        text = _explain(unknown, root, decorated)
        warnings.warn(f"Workers would share this, or fail to get it:\n{text}", stacklevel=3)

    edits = planner.edits
    if not any(edit.owner is root for edit in edits):
        edits.append(Edit(root, {}))
    classes.apply_edits(edits, root, fields)
    classes.ensure_faithful(type(root))
    _prepare_fields(root)
    classes.watch(root)


def _prepare_fields(owner: object) -> None:
    for resource in resources_of(type(owner)):
        held = resource.current(owner)
        if held is None:
            continue
        if held.value is None and held.user_assigned:  # after `self.file = None`, let it build
            resource.unset(owner)
            continue
        handle = recognise(held.value)
        if handle and handle.args and recognise(handle.args[0]):
            held.rest_on(handle.args[0])  # as an lmdb transaction does on its environment
    # A field in a class body would have done this when the instance was made.
    for name, field in fields_of(type(owner)):
        if isinstance(field.factory, Opener):
            give_log(owner, name)


def _problems(planner: Planner, root: object, fields: Fields, decorated: bool) -> list[str]:
    """Return the paragraphs of the error, or none if the adoption may go ahead."""
    problems = []
    for dataset in planner.datasets.values():
        declared = set(fields) if dataset is root else set()
        for place, handle in handles_outside(dataset, declared):
            line = (
                f"{place} holds {handle.kind}, which is not the instance's, so forked workers "
                "would share it. Where it is assigned, wrap the code that makes it: "
                "lazyres.per_worker(lambda: ...)."
            )
            if line not in problems:
                problems.append(line)
    refusals = [refusal for refusal in planner.refusals if not refusal.handle.only_warn]
    # With fields given, the user may mean to keep a handle that forked workers can use safely.
    if fields or classes.declared_fields(type(root)):
        refusals = [refusal for refusal in refusals if refusal.handle.shared]
    if refusals:
        problems.append(_explain(refusals, root, decorated, given=fields))
    return problems


def _explain(
    refusals: list[Refusal], root: object, decorated: bool, given: Collection[str] = ()
) -> str:
    """Return a line for each attribute, and then the calls that declare fields for them.

    `given` names the fields of the call that was refused.
    """
    refused_keys = {refusal.key for refusal in refusals}
    by_attribute: dict[Node, Refusal] = {}
    for refusal in refusals:
        # A transaction or an HDF5 dataset follows its file, once that is declared.
        if refusal.base_key not in refused_keys:
            by_attribute.setdefault(refusal.node.anchor(), refusal)
    refusals = list(by_attribute.values())

    lines = []
    for node, handle, *_ in refusals[:_MAX_SHOWN]:
        path = node.path_from(type(root).__name__)
        lines.append(f"{path} holds {handle.kind}, which cannot be reopened because {handle.why}.")
    if len(refusals) > _MAX_SHOWN:
        lines.append(f"There are {len(refusals) - _MAX_SHOWN} more.")
    lines.append(
        "The field below only opens it. Add the settings, credentials or position that your code "
        "gave it. lazyres.check then compares the samples with this process's."
    )
    request = "Declare it" if len(refusals) == 1 else "Declare them"
    if given:
        request += f", beside {' and '.join(given)}"
    if decorated:  # a field on the class serves every instance, and the code shows this one's path
        request += ", and read from `self` what differs between instances, such as a path"
    lines.append(f"{request}:")
    lines += [f"    {line}" for line in _declaring_code(refusals, decorated)]
    return "\n".join(lines)


def _declaring_code(refusals: list[Refusal], decorated: bool) -> list[str]:
    # By the start of a call: its arguments. It has all of an object's, or it would be refused too.
    calls: dict[str, dict[str, str]] = {}
    imports: set[str] = set()
    for node, handle, *_ in refusals:
        attribute = attribute_for_field(node)
        owner = attribute.parent or attribute
        is_decorator = decorated and owner.parent is None
        start = "@lazyres.declare(" if is_decorator else f"lazyres.adopt({owner.path}, "
        if start in calls or len(calls) < _MAX_SHOWN:
            field = field_for(handle) if attribute is node else lazy_field()
            imports.update(imports_for(field))
            calls.setdefault(start, {})[attribute.key] = f"{attribute.key}={field}"
    code = sorted(imports)
    for start in reversed(calls):  # helper objects first, or their holder would be refused
        code.append(f"{start}{', '.join(calls[start].values())})")
    return code


def _before_fork() -> None:
    note_positions()
    planner = Planner(shallow=True)
    child_edits = []
    for owner in classes.watched_objects():
        refusals_before = len(planner.refusals)
        try:
            planner.run(owner)
            child_edits += _edits_that_withhold(owner, planner.refusals[refusals_before:])
        except RuntimeError:  # another thread is changing one of its containers
            logger.debug("Could not look for new handles before a fork", exc_info=True)
    classes.apply_edits(planner.edits)
    _edits_for_child[threading.get_ident()] = child_edits


def _edits_that_withhold(root: object, refusals: list[Refusal]) -> list[Edit]:
    """Return edits that make each late handle that cannot be reopened raise when it is read.

    A fork's hook cannot raise, and the child may be no worker. So the error waits for a use.
    """
    shared = [each for each in refusals if each.handle.shared and not each.handle.only_warn]
    if not shared:
        return []
    explanation = _explain(shared, root, decorated=False)
    text = f"A forked process would share this with its parent.\n{explanation}"
    raising = ComputedValue(refuse_shared_handle, text)
    edits = []
    for refusal in shared:
        node = attribute_for_field(refusal.node)
        while node.parent and not can_replace(node.parent.value, node.key):
            node = attribute_for_field(node.parent)
        if node.parent and not is_reopened_by_hand(node.parent.value, node.key):
            edits.append(Edit(node.parent.value, {node.key: raising}))
    return edits


@stored
def refuse_shared_handle(text: str) -> NoReturn:
    raise ResourceError(text)


def _after_fork_in_parent() -> None:
    _edits_for_child.pop(threading.get_ident(), None)


def _after_fork_in_child() -> None:
    edits = _edits_for_child.pop(threading.get_ident(), [])
    _edits_for_child.clear()
    # Keep the handles alive for good: a finalizer would end the parent's session.
    handles = [stored_attributes(owner).get(name) for owner, names in edits for name in names]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handles))
    classes.apply_edits(edits)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
