"""Adopting one object, and scanning all adopted objects again before every fork.

A hand-written `if self.file is None` may open its handle after `adopt`: in `__len__`, say, which
the loader calls just before it starts its workers.
"""

import ctypes
import os
import threading
import warnings
from typing import Any, NoReturn

from lazyres.core.errors import ResourceError
from lazyres.core.worker import logger
from lazyres.retrofit import classes
from lazyres.retrofit.attributes import can_install_descriptor, stored
from lazyres.retrofit.fixes import Refusal, attribute_for_field, explain
from lazyres.retrofit.handles import recognise
from lazyres.retrofit.left_alone import is_reopened_by_hand, shared_outside
from lazyres.retrofit.no_open import resources_of
from lazyres.retrofit.placeholders import ComputedValue, note_positions
from lazyres.retrofit.planner import Edits, Planner
from lazyres.retrofit.subclass import Fields, declared_fields
from lazyres.system.private.python import can_subclass

# By the thread that forks: the attributes whose handles its child must not use.
_withheld: dict[int, Edits] = {}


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


take_over = adopt_instance  # its name in a class that cloudpickle stored with lazyres 0.1.0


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
    handles = [stored(owner).get(name) for owner, changes in edits for name in changes]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handles))
    classes.apply(edits)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _withheld.pop(threading.get_ident(), None),
        after_in_child=_after_fork_in_child,
    )
