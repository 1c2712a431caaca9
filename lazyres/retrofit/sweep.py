"""Going through an object to plan its adoption. Nothing is changed, so a refusal leaves no trace.

Objects will be changed in place, and so wait in a queue. Containers may be shared with other
instances, and so are copied on the way back up.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import operator
import threading
import types
from collections.abc import Collection, Hashable
from typing import Any

from lazyres.core.field import fields_of
from lazyres.core.resource import LazyResource
from lazyres.retrofit.attributes import can_cover, instance_dict, slot_values, slots_of
from lazyres.retrofit.containers import can_rebuild, stored_values, with_values
from lazyres.retrofit.handles import Handle, recognise
from lazyres.retrofit.links import Derived, Link, Linked, Traits, link_of, links_in
from lazyres.retrofit.quiet import held_by
from lazyres.retrofit.recipes.base import lazy
from lazyres.retrofit.refusals import TOP, Place, Refusal
from lazyres.retrofit.roles import CHUNK, Role, Roles, is_plain_data

_NESTING = 64  # of containers within one attribute, far below the recursion limit
_GLANCE_DEPTH = 3
_GLANCE_WIDTH = 16
_HEAP_TYPE, _BASE_TYPE = 1 << 9, 1 << 10


class Namespace(types.SimpleNamespace):
    """Takes the place of a `SimpleNamespace`, whose class cannot be changed."""


def can_subclass(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _BASE_TYPE) == _HEAP_TYPE | _BASE_TYPE


class Sweep:
    """The `edits` that adopt some objects, and the `refusals`.

    A `glance` is for handles that were opened after the adoption. It runs before every fork, so it
    stays near the top and out of long containers that do not look like caches of handles.
    """

    def __init__(self, *, glance: bool = False) -> None:
        self.edits: list[tuple[Any, dict[str, Any]]] = []
        self.refusals: list[Refusal] = []
        self._glance, self._roles, self._root = glance, Roles(), ""
        self._queue: collections.deque[tuple[Any, Place]] = collections.deque()
        # By id, and each keeps its value alive so that the id stays its own.
        self._settled: dict[int, Any] = {}
        self._replaced: dict[Hashable, tuple[Any, Any]] = {}
        self._open: set[int] = set()
        self._aliased: set[int] = set()
        self._layouts: dict[type, tuple[dict[str, Any], list[LazyResource[Any]]]] = {}

    def run(self, root: object, declared: Collection[str] = ()) -> Sweep:
        """`declared` names the attributes of `root` that are about to become fields."""
        if id(root) not in self._settled:
            self._root, self._settled[id(root)] = type(root).__name__, root
            self._visit(root, TOP, declared)
        while self._queue:
            self._visit(*self._queue.popleft())
        return self

    def _visit(self, owner: Any, place: Place, declared: Collection[str] = ()) -> None:
        kind = type(owner)
        if kind not in self._layouts:
            fields = [f for _, f in fields_of(kind) if isinstance(f, LazyResource)]
            self._layouts[kind] = slots_of(kind), fields
        slots, fields = self._layouts[kind]
        attributes = {**instance_dict(owner), **slot_values(owner, slots)}
        for field in fields:
            if held := held_by(field, owner):
                self._follow(owner, field.name, held.value)
        for name in declared:
            self._follow(owner, name, attributes.pop(name, None))
        changes = {}
        for name, value in attributes.items():
            if self._roles[type(value)] is Role.LEAF or type(name) is not str:
                continue
            here = place.inside(owner, name)
            if (new := self._rewrite(value, here)) is value:
                continue
            if can_subclass(kind) and can_cover(kind, name):
                changes[name] = new
            else:
                self._refuse_holder(here, value, f"{kind.__name__} does not let it be replaced")
        if changes:
            self.edits.append((owner, changes))

    def _follow(self, owner: object, name: str, value: object) -> None:
        """Other names for a field's handle, and handles that rest on it, go through the field."""
        if self._roles[type(value)] is Role.HANDLE and (handle := recognise(value)):
            self._replaced[_key(value, handle)] = value, Derived(getattr, owner, name)

    def _rewrite(self, value: Any, place: Place) -> Any:
        """What to store in the place of `value`: itself, if it has no handle to replace."""
        role = self._roles[type(value)]
        if role is Role.LEAF or id(value) in self._settled:
            return value
        if id(value) in self._replaced:
            return self._met_again(self._replaced[id(value)][1])
        if role is Role.HANDLE:
            return self._rewrite_handle(value, place)
        if role is Role.DATASET:
            place = place._replace(depth=0)
        if id(value) in self._open or len(self._open) > _NESTING or self._is_too_far(place):
            return value
        self._open.add(id(value))
        if role is Role.CONTAINER:
            new = self._rewrite_container(value, place)
        elif role is Role.CALLABLE:
            new = self._rewrite_callable(value, place)
        elif role is Role.THREAD_LOCAL:
            new = self._rewrite_thread_local(value, place)
        elif type(value) is types.SimpleNamespace:
            new = self._rewrite_namespace(value, place)
        else:
            new = value
            self._queue.append((value, place))
        self._open.remove(id(value))
        if new is value:
            self._settled[id(value)] = value
        else:
            self._replaced[id(value)] = value, new
        return new

    def _met_again(self, new: Any) -> Any:
        if id(new) not in self._aliased:
            self._aliased.add(id(new))
            for link in links_in([new]):
                link.aliased = True
        return new

    def _is_too_far(self, place: Place) -> bool:
        return self._glance and place.depth > _GLANCE_DEPTH

    def _rewrite_handle(self, value: Any, place: Place, *, implied: bool = False) -> Any:
        link, handle = link_of(value), None
        if link is None:
            if (handle := recognise(value)) is None:
                self._settled[id(value)] = value
                return self._look_into_array(value, place)
            known = self._replaced.get(_key(value, handle))
            if known and type(known[1]) is Derived:
                return known[1]
            link = link_of(value, handle.identity)
        if link is None and handle is not None:
            if (link := self._new_link(value, handle, place)) is None:
                return value
            link.implied = True
        assert link is not None
        if handle is not None and link.implied:  # an attribute's own object replaces a stand-by
            link.hold(value, handle.identity)
        link.implied &= implied
        if not implied:
            self._replaced[id(value)] = value, link
        return link

    def _new_link(self, value: Any, handle: Handle, place: Place) -> Link | None:
        base = None
        if handle.reopen and handle.why and (beneath := recognise(handle.args[0])):
            base = _key(handle.args[0], beneath)
        if handle.reopen is None or (handle.why and base not in self._replaced):
            self.refusals.append(Refusal(place, handle, _key(value, handle), base))
            return None
        refused = len(self.refusals)
        args = [self._rewrite_argument(arg, place) for arg in handle.args]
        if len(self.refusals) > refused:
            return None
        label = place.attribute().path(self._root)
        return Link(Traits(label, handle.seeks, handle.communal), handle.reopen, *args)

    def _rewrite_argument(self, argument: Any, place: Place) -> Any:
        if id(argument) in self._replaced:
            return self._replaced[id(argument)][1]
        if self._roles[type(argument)] is Role.HANDLE:
            return self._rewrite_handle(argument, place, implied=True)
        return self._rewrite(argument, place._replace(depth=0))

    def _look_into_array(self, value: Any, place: Place) -> Any:
        if type(value).__name__ == "ndarray" and value.dtype.kind == "O" and not self._glance:
            items = value.ravel().tolist()
            if self._rewrite(items, place) is not items:
                self._refuse_holder(place, value, "an array of objects cannot be rebuilt")
        return value

    def _rewrite_container(self, container: Any, place: Place) -> Any:
        if self._glance and not self._may_be_a_cache(container):
            return container
        changes, start, values = {}, 0, stored_values(container)
        while chunk := list(itertools.islice(values, CHUNK)):
            is_short = len(chunk) <= _GLANCE_WIDTH
            if is_short or not is_plain_data(chunk, self._roles, self._settled):
                for position, item in enumerate(chunk, start):
                    if self._roles[type(item)] is not Role.LEAF:
                        new = self._rewrite(item, place.inside(container, position))
                        if new is not item:
                            changes[position] = new
            start += len(chunk)
        if not changes:
            return container
        if not can_rebuild(type(container)):
            self._refuse_holder(place, container, f"a {type(container).__name__} cannot be rebuilt")
            return container
        items = enumerate(stored_values(container))
        return with_values(container, itertools.starmap(changes.get, items))

    def _may_be_a_cache(self, container: Any) -> bool:
        first = list(itertools.islice(stored_values(container), _GLANCE_WIDTH + 1))
        if len(first) <= _GLANCE_WIDTH or issubclass(type(container), Linked) or first[0] is None:
            return True
        role = self._roles[type(first[0])]
        return role is Role.DATASET or (role is Role.HANDLE and recognise(first[0]) is not None)

    def _rewrite_callable(self, function: Any, place: Place) -> Any:
        place = place.inside(function, None)
        if type(function) is functools.partial:
            parts = [function.func, function.args, function.keywords]
            new = [self._rewrite(part, place) for part in parts]
            return function if all(map(operator.is_, new, parts)) else Derived(_partial, *new)
        if type(function) is types.FunctionType:
            captured = [function.__defaults__, function.__kwdefaults__]
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # not assigned yet
                    captured.append(cell.cell_contents)
            if any(self._rewrite(value, place) is not value for value in captured):
                self._refuse_holder(place, function, "a function has captured it")
            return function
        new_self = self._rewrite(function.__self__, place)
        if new_self is function.__self__:
            return function
        return Derived(getattr, new_self, function.__name__)

    def _rewrite_namespace(self, namespace: Any, place: Place) -> Any:
        edits, twin = len(self.edits), Namespace()
        vars(twin).update(vars(namespace))
        self._visit(twin, place)
        return twin if self.edits[edits:] and self.edits[-1][0] is twin else namespace

    def _rewrite_thread_local(self, local: Any, place: Place) -> Any:
        """A fork copies what the forking thread has in it, so each worker gets a new one."""
        if link := link_of(local):
            return link
        refused, attributes = len(self.refusals), dict(vars(local))
        new = self._rewrite(attributes, place)
        is_plain = type(local) is threading.local
        if inside := self.refusals[refused:]:
            field = lazy("threading.local()" if is_plain else "...")
            handle = dataclasses.replace(inside[0].handle, field=field)
            self.refusals[refused:] = [Refusal(place, handle, id(local))]
        elif new is not attributes and not is_plain:
            self._refuse_holder(place, local, f"a {type(local).__name__} cannot be rebuilt")
        elif new is not attributes:
            link = Link(Traits(place.path(self._root), False, False), _thread_local, new)
            link.hold(local)
            return link
        return local

    def _refuse_holder(self, place: Place, holder: object, why: str) -> None:
        self.refusals.append(Refusal(place, Handle("an open handle", lazy("..."), why), id(holder)))


def _key(value: object, handle: Handle) -> Hashable:
    return id(value) if handle.identity is None else handle.identity


def _thread_local(attributes: dict[str, Any]) -> threading.local:
    local = threading.local()
    vars(local).update(attributes.items())
    return local


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)
