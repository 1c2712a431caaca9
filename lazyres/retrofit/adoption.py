"""Adopting one object, and scanning all adopted objects again before every fork.

A hand-written `if self.file is None` may open its handle after `adopt`: in `__len__`, say, which
the loader calls just before it starts its workers.
"""

import os
import warnings
from typing import Any

from lazyres.core.errors import ResourceError
from lazyres.core.worker import logger
from lazyres.retrofit import classes
from lazyres.retrofit.fixes import Refusal, explain
from lazyres.retrofit.handles import recognise
from lazyres.retrofit.left_alone import shared_outside
from lazyres.retrofit.no_open import resources_of
from lazyres.retrofit.placeholders import note_positions
from lazyres.retrofit.planner import Planner
from lazyres.retrofit.subclass import Fields, declared_fields

# The refusals that the user has heard of, by their text.
_told: set[str] = set()
_SHARED = "Workers would share this, or fail to get it:\n"


def adopt_instance(root: Any, fields: Fields, *, decorated: bool = False) -> None:
    """Give `root` these fields, and adopt its other handles."""
    planner = Planner().run(root, fields)
    if any(refusal.handle.needs_parent for refusal in planner.refusals):
        # An lmdb database was met before its environment, which the recipe knows by now.
        planner = Planner().run(root, fields)
    lines = {line: None for each in planner.datasets.values() for line in shared_outside(each)}
    if planner.refusals:
        refused = explain(planner.refusals, root, decorated=decorated)
        # With fields given, the user has chosen what to declare, and may mean to share the rest.
        has_chosen = fields or declared_fields(type(root))
        if not (has_chosen or all(refusal.handle.only_warn for refusal in planner.refusals)):
            del planner  # the traceback would keep its placeholders, and a retry would reuse them
            raise ResourceError(refused)
        _told.add(refused)
        lines[refused] = None
    if lines:
        warnings.warn(_SHARED + "\n".join(lines), stacklevel=3)
    edits = planner.edits
    if not any(owner is root for owner, _ in edits):
        edits.append((root, {}))
    classes.apply(edits, root, fields)
    classes.set_faithful(type(root))
    _settle_fields(root)
    classes.give_logs(root)
    classes.watch(root)


take_over = adopt_instance  # its name in a class that cloudpickle stored with lazyres 0.1.0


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
    for reference in classes.watched.valuerefs():
        try:
            if (owner := reference()) is not None:
                known = len(planner.refusals)
                _warn_once(owner, planner.run(owner).refusals[known:])
        except RuntimeError:  # another thread is changing it
            logger.debug("Could not look for new handles before a fork", exc_info=True)
    classes.apply(planner.edits)


def _warn_once(owner: object, refusals: list[Refusal]) -> None:
    """For a client that was opened after `adopt`. Nothing can be raised from a fork's hook."""
    if any(refusal.handle.shared for refusal in refusals):
        text = explain(refusals, owner, decorated=False)
        if text not in _told:
            _told.add(text)
            logger.warning("%s%s", _SHARED, text)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
