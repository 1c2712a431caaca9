"""`adopt` for an instance and `declare` for a class.

Adopting one object, and scanning all adopted objects again before every fork.

A hand-written `if self.file is None` may open its handle after `adopt`: in `__len__`, say, which
the loader calls just before it starts its workers.
"""

import copy
import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar, overload

from lazyres._adopt import classes
from lazyres._adopt.attributes import Fields, can_install_descriptor, declared_fields
from lazyres._adopt.handles import is_reopened_by_hand, recipe_for, recognise, shared_outside
from lazyres._adopt.placeholders import ComputedValue, NoOpenResource, note_positions, resources_of
from lazyres._adopt.planner import Edits, Planner
from lazyres._adopt.recipes.base import Refusal, attribute_for_field, explain
from lazyres._fields.closing import with_wrapped
from lazyres._fields.field import Field
from lazyres._fields.per_worker import PerWorker, field_of
from lazyres._fields.resource import LazyResource
from lazyres._objects.walk import stored_attributes
from lazyres._os.private.python import can_subclass
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import logger
from lazyres._stored import stored

# By the thread that forks: the attributes whose handles its child must not use.
_withheld: dict[int, Edits] = {}


@stored
def adopt_instance(root: Any, fields: Fields, *, decorated: bool = False) -> None:
    """Give `root` these fields, and adopt its other handles."""
    planner = Planner().run(root, fields)
    if any(refusal.handle.needs_parent for refusal in planner.refusals):
        # An lmdb database was met before its environment, which the recipe knows by now.
        planner = Planner().run(root, fields)
    # With fields given, the user may mean to keep a handle that forked workers can use safely.
    has_chosen = bool(fields or declared_fields(type(root)))
    unknown = [refusal for refusal in planner.refusals if refusal.handle.only_warn]
    known = [refusal for refusal in planner.refusals if not refusal.handle.only_warn]
    refused = [refusal for refusal in known if refusal.handle.shared or not has_chosen]
    problems = _outside(planner, root, fields)
    if refused:
        problems.append(explain(refused, root, decorated=decorated, given=list(fields)))
    if problems:
        # The traceback would keep the placeholders, and a retry would reuse them.
        del planner
        raise ResourceError("\n".join(problems))
    if unknown:
        text = explain(unknown, root, decorated=decorated)
        warnings.warn(f"Workers would share this, or fail to get it:\n{text}", stacklevel=3)
    edits = planner.edits
    if not any(owner is root for owner, _ in edits):
        edits.append((root, {}))
    classes.apply(edits, root, fields)
    classes.set_faithful(type(root))
    _settle_fields(root)
    classes.give_logs(root)
    classes.watch(root)


def _outside(planner: Planner, root: object, fields: Fields) -> list[str]:
    lines: list[str] = []
    for dataset in planner.datasets.values():
        lines += shared_outside(dataset, fields.keys() if dataset is root else set())
    return list(dict.fromkeys(lines))


def _settle_fields(owner: object) -> None:
    for field in resources_of(type(owner)):
        if not (held := field.current(owner)):
            continue
        if held.value is None and held.user_assigned:  # `self.file = None`: let the field build
            field.unset(owner)
        elif (handle := recognise(held.value)) and handle.args and recognise(handle.args[0]):
            held.rest_on(handle.args[0])  # as an lmdb transaction does on its environment


def _before_fork() -> None:
    note_positions()
    planner = Planner(shallow=True)
    withheld: Edits = []
    for reference in classes.watched.valuerefs():
        try:
            if (owner := reference()) is not None:
                known = len(planner.refusals)
                withheld += _to_withhold(owner, planner.run(owner).refusals[known:])
        except RuntimeError:  # another thread is changing it
            logger.debug("Could not look for new handles before a fork", exc_info=True)
    classes.apply(planner.edits)
    _withheld[threading.get_ident()] = withheld


def _to_withhold(root: object, refusals: list[Refusal]) -> Edits:
    """For a client that was opened after `adopt`.

    A fork's hook cannot raise, and the child may be no worker. So the child raises if it uses it.
    """
    shared = [each for each in refusals if each.handle.shared and not each.handle.only_warn]
    if not shared:
        return []
    text = explain(shared, root, decorated=False)
    raising = ComputedValue(_refuse, f"A forked process would share this with its parent.\n{text}")
    edits: Edits = []
    for refusal in shared:
        node = attribute_for_field(refusal.node)
        while node.parent and not _can_replace(node.parent.value, node.key):
            node = attribute_for_field(node.parent)
        if node.parent and not is_reopened_by_hand(node.parent.value, node.key):
            edits.append((node.parent.value, {node.key: raising}))
    return edits


def _can_replace(owner: object, name: str) -> bool:
    return can_subclass(type(owner)) and can_install_descriptor(type(owner), name)


def _refuse(text: str) -> NoReturn:
    raise ResourceError(text)


def _after_fork_in_child() -> None:
    edits = _withheld.pop(threading.get_ident(), [])
    _withheld.clear()
    # Keep the handles alive for good: a finalizer would end the parent's session.
    handles = [stored_attributes(owner).get(name) for owner, changes in edits for name in changes]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handles))
    classes.apply(edits)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _withheld.pop(threading.get_ident(), None),
        after_in_child=_after_fork_in_child,
    )


T = TypeVar("T")
C = TypeVar("C", bound=type)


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
    adopt_instance(target, _own_fields(fields))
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
    own = _own_fields(fields)
    if cls is None:
        return functools.partial(declare, **fields)
    if not isinstance(cls, type):
        raise TypeError("declare takes a class. For an instance: lazyres.adopt(dataset).")
    if not hasattr(vars(cls).get("__init__"), "_lazyres_adopts"):
        type.__setattr__(cls, "__init__", _adopting_init(cls))
    classes.declare_on(cls, own)
    return cls


def _own_fields(fields: Mapping[str, Any]) -> dict[str, Field]:
    """Copies of the user's fields, which may then be given again under other names."""
    copies: dict[str, Field] = {}
    for name, field in fields.items():
        if type(field) is PerWorker:
            field = field_of(field)
        if not issubclass(type(field), Field):
            raise TypeError(
                f"{name}= must be a field, not a {type(field).__name__}. Write it as "
                f"{name}=lazyres.LazyResource(lambda self: ...)."
            )
        if type(field) is LazyResource:
            copies[name] = NoOpenResource(field.factory, close=field.closer, per=field.per)
        else:
            copies[name] = copy.copy(field)
        copies[name].name = name
        copies[name]._bind()
    return copies


def _adopting_init(cls: Any) -> Callable[..., None]:
    own, was_dataclass = vars(cls).get("__init__"), "__dataclass_fields__" in vars(cls)

    @functools.wraps(cls.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if own is None and not was_dataclass and "__dataclass_fields__" in vars(cls):
            # `dataclass` has found this method in the class, and so has not written its own.
            raise TypeError(f"On {cls.__name__}, put @lazyres.declare above @dataclass.")
        (super(cls, self).__init__ if own is None else own.__get__(self))(*args, **kwargs)
        adopt_instance(self, {}, decorated=True)

    vars(__init__)["_lazyres_adopts"] = True
    return __init__
