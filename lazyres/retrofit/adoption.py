"""Carrying out a sweep's plan, and looking again whenever the dataset is about to travel.

A hand-written `if self.file is None` may open its handle after `adopt`: in `__len__`, say, which
the loader calls just before it starts its workers.
"""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from lazyres.core.cell import Cell, Vacant
from lazyres.core.errors import ResourceError
from lazyres.core.field import fields_of
from lazyres.core.resource import LazyResource
from lazyres.core.worker import Held, current_process, logger
from lazyres.retrofit import classes
from lazyres.retrofit.attributes import cover, discard, stored
from lazyres.retrofit.handles import recognise
from lazyres.retrofit.hooks import is_hooked, note_birth
from lazyres.retrofit.links import Link, note_positions, resolve
from lazyres.retrofit.quiet import held_by
from lazyres.retrofit.refusals import Refusal, explain
from lazyres.retrofit.sweep import Sweep

# The objects that `adopt` was called on, and their copies. By id: a dataclass has no hash.
_watched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# The refusals that the user has heard of, by their text.
_told: set[str] = set()
_SHARED = "Workers would share this, or fail to get it:\n"


def take_over(root: Any, fields: classes.Fields, *, decorated: bool = False) -> None:
    """Give `root` these fields, and adopt its other handles."""
    edits, refused = _plan(root, fields, decorated)
    if refused:
        # With fields given, the user has chosen what to declare, and may mean to share the rest.
        if not (fields or classes.declared_fields(type(root))):
            del edits  # the traceback would keep their links known to the next attempt
            raise ResourceError(refused)
        _told.add(refused)
        warnings.warn(_SHARED + refused, stacklevel=3)
    kind = classes.adopted_class(type(root), fields)
    changes = _with_classes(edit for edit in edits if edit[0] is not root)
    changes.append((root, kind, next((new for owner, new in edits if owner is root), {})))
    _apply(changes)
    classes.set_faithful(kind)
    _settle_fields(root)
    watch(root)


def _plan(root: Any, fields: classes.Fields, decorated: bool) -> tuple[list[Any], str]:
    sweep = Sweep().run(root, fields)
    if any(refusal.handle.orphan for refusal in sweep.refusals):
        sweep = Sweep().run(root, fields)
    return sweep.edits, explain(sweep.refusals, root, decorated=decorated) if sweep.refusals else ""


def _with_classes(edits: Iterable[tuple[Any, dict[str, Any]]]) -> list[Any]:
    """Every class is made before any object is changed, since a metaclass may refuse."""
    return [(owner, classes.adopted_class(type(owner), {}), new) for owner, new in edits]


def _apply(changes: list[tuple[Any, type, dict[str, Any]]]) -> None:
    for owner, kind, attributes in changes:
        change_class(owner, kind)
        for name, item in attributes.items():
            cover(kind, name)
            object.__setattr__(owner, name, item)


def change_class(owner: Any, kind: type) -> None:
    """Move `owner` to an adopted class. What it holds under a field's name serves this process."""
    previous = type(owner)
    if not is_hooked(previous) or classes.is_declared(previous):
        note_birth(owner, current_process())
    if previous is kind:
        return
    attributes, values = stored(owner), {}
    for name, field in classes.added_fields(kind).items():
        if (old := getattr(previous, name, None)) is field:
            continue
        item = attributes.get(name)
        if isinstance(old, LazyResource) and (held := held_by(old, owner)):
            values[name] = held.value
        elif type(item) not in (Cell, Vacant) and (type(item) is not Link or item.open_values()):
            values[name] = resolve(item)
        discard(owner, name)
    object.__setattr__(owner, "__class__", kind)
    for name, value in values.items():
        if value is not None and isinstance(getattr(kind, name), LazyResource):
            object.__setattr__(owner, name, value)


def _settle_fields(owner: object) -> None:
    for _, field in fields_of(type(owner)):
        if not isinstance(field, LazyResource) or not (held := held_by(field, owner)):
            continue
        if held.value is None and held.is_borrowed:  # a placeholder: let the field build its own
            object.__setattr__(owner, field.name, Vacant())
        elif (handle := recognise(held.value)) and handle.kind == "an lmdb transaction":
            # A forked child must find its environment among the held values, to release it.
            vars(held)["bases"] = [Held(a, None, held.process, True) for a in handle.args[:1]]


def watch(owner: object) -> None:
    with contextlib.suppress(TypeError):  # no weak references
        _watched[id(owner)] = owner


def look_again(owner: object) -> bool:
    """Adopt what `owner` has opened lately, if it is watched. Returns whether it is."""
    if is_watched := id(owner) in _watched or not type(owner).__weakrefoffset__:
        _apply(_with_classes(Sweep(glance=True).run(owner).edits))
    return is_watched


def _before_fork() -> None:
    note_positions()
    sweep = Sweep(glance=True)
    for reference in _watched.valuerefs():
        try:
            if (owner := reference()) is not None:
                known = len(sweep.refusals)
                _warn_once(owner, sweep.run(owner).refusals[known:])
        except RuntimeError:  # another thread is changing it
            logger.debug("Could not look for new handles before a fork", exc_info=True)
    _apply(_with_classes(sweep.edits))


def _warn_once(owner: object, refusals: list[Refusal]) -> None:
    """For a client that was opened after `adopt`. Nothing can be raised from a fork's hook."""
    if any(refusal.handle.shared for refusal in refusals):
        text = explain(refusals, owner, decorated=False)
        if text not in _told:
            _told.add(text)
            logger.warning("%s%s", _SHARED, text)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
