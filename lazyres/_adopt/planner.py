"""Going through an object to plan its adoption. Nothing is changed, so a refusal leaves no trace.

An object that holds handles will be changed in place, and is listed in `edits`. A container may be
shared with other instances, so one that holds handles is replaced by a copy.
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
from collections.abc import Callable, Collection, Hashable
from typing import Any

from lazyres._adopt.attributes import can_install_descriptor
from lazyres._adopt.handles import CHUNK, NodeKind, NodeKinds, is_plain_data, recognise
from lazyres._adopt.lazy_containers import can_rebuild, with_values
from lazyres._adopt.placeholders import (
    ComputedValue,
    HandleFlags,
    LazyContainer,
    LazyHandle,
    lazy_handle_of,
    lazy_handles_in,
    resources_of,
)
from lazyres._adopt.recipes.base import HandleInfo, Refusal
from lazyres._fields.resource import LazyResource
from lazyres._objects import walk as objects
from lazyres._objects.walk import Node, stored_attributes
from lazyres._os.private.python import can_subclass
from lazyres._stored import stored

_NESTING = 64  # of containers within one attribute, far below the recursion limit
_SHALLOW_DEPTH = 3
_SHALLOW_WIDTH = 16

#: Objects, each with the new values of some of its attributes.
Edits = list[tuple[Any, dict[str, Any]]]


class Namespace(types.SimpleNamespace):
    """Takes the place of a `SimpleNamespace`, whose class cannot be changed."""


class Planner:
    """The `edits` that adopt some objects, and the `refusals`.

    A `shallow` planner looks for handles that were opened after the adoption. It runs before every
    fork, so it stays near the top and out of long containers that are no caches of handles.
    """

    def __init__(self, *, shallow: bool = False) -> None:
        self.edits: Edits = []
        self.refusals: list[Refusal] = []
        #: One instance of each class of dataset that it has met.
        self.datasets: dict[type, object] = {}
        self._shallow, self._kinds, self._root = shallow, NodeKinds(), ""
        self._queue: collections.deque[tuple[Any, Node]] = collections.deque()
        # By id: the values that stay as they are, and those that are replaced, with what. Both
        # keep the value alive, or another object could get its id.
        self._settled: dict[int, Any] = {}
        self._replaced: dict[Hashable, tuple[Any, Any]] = {}
        self._open: set[int] = set()
        self._aliased: set[int] = set()
        self._fields: Callable[[Any], list[LazyResource[Any]]] = functools.cache(resources_of)

    def run(self, root: object, declared: Collection[str] = ()) -> Planner:
        """`declared` names the attributes of `root` that are about to become fields."""
        if id(root) not in self._settled:
            self._root, self._settled[id(root)] = type(root).__name__, root
            self._visit(root, Node(root), declared)
        while self._queue:
            self._visit(*self._queue.popleft())
        return self

    def _visit(self, owner: Any, node: Node, declared: Collection[str] = ()) -> None:
        kind, attributes = type(owner), stored_attributes(owner)
        if node.parent is None or self._kinds[kind] is NodeKind.DATASET:
            self.datasets.setdefault(kind, owner)
        for field in self._fields(kind):
            if held := field.current(owner):
                self._follow(owner, field.name, held.value)
        for name in declared:
            self._follow(owner, name, attributes.pop(name, None))
        changes = {}
        for name, value in attributes.items():
            if self._kinds[type(value)] is NodeKind.LEAF:
                continue
            here = Node(value, name, "attribute", node)
            if (new := self._rewrite(value, here)) is value:
                continue
            if can_subclass(kind) and can_install_descriptor(kind, name):
                changes[name] = new
            else:
                self._refuse_holder(here, value, f"{kind.__name__} does not let it be replaced")
        if changes:
            self.edits.append((owner, changes))

    def _follow(self, owner: object, name: str, value: object) -> None:
        """Other names for a field's handle, and handles that rest on it, go through the field."""
        if self._kinds[type(value)] is NodeKind.HANDLE and (handle := recognise(value)):
            self._replaced[_key(value, handle)] = value, ComputedValue(getattr, owner, name)

    def _rewrite(self, value: Any, node: Node) -> Any:
        """What to store in the place of `value`: itself, if it has no handle to replace."""
        node_kind = self._kinds[type(value)]
        if node_kind is NodeKind.LEAF or id(value) in self._settled:
            return value
        if id(value) in self._replaced:
            return self._met_again(self._replaced[id(value)][1])
        if node_kind is NodeKind.HANDLE:
            return self._rewrite_handle(value, node)
        if node_kind is NodeKind.UNKNOWN_HANDLE:
            self._settled[id(value)] = value
            kind, why = f"a {type(value).__name__}", "lazyres does not know its type"
            self.refusals.append(
                Refusal(node, HandleInfo(kind, "...", why, only_warn=True), id(value))
            )
            return value
        if id(value) in self._open or len(self._open) > _NESTING or self._is_too_far(node):
            return value
        self._open.add(id(value))
        if node_kind is NodeKind.CONTAINER:
            new = self._rewrite_container(value, node)
        elif node_kind is NodeKind.CALLABLE:
            new = self._rewrite_callable(value, node)
        elif node_kind is NodeKind.THREAD_LOCAL:
            new = self._rewrite_thread_local(value, node)
        elif type(value) is types.SimpleNamespace:
            new = self._rewrite_namespace(value, node)
        else:
            new = value
            self._queue.append((value, node))
        self._open.remove(id(value))
        if new is value:
            self._settled[id(value)] = value
        else:
            self._replaced[id(value)] = value, new
        return new

    def _met_again(self, new: Any) -> Any:
        if id(new) not in self._aliased:
            self._aliased.add(id(new))
            for lazy in lazy_handles_in([new]):
                lazy.aliased = True
        return new

    def _is_too_far(self, node: Node) -> bool:
        nearest = node.lineage()[-_SHALLOW_DEPTH - 1 :] if self._shallow else []
        # A handle's own arguments, such as a filesystem's options, are always gone through.
        starts = (NodeKind.DATASET, NodeKind.HANDLE)
        return bool(nearest and nearest[0].parent) and all(
            self._kinds[type(step.value)] not in starts for step in nearest
        )

    def _rewrite_handle(self, value: Any, node: Node, *, implied: bool = False) -> Any:
        lazy, handle = lazy_handle_of(value), None
        if lazy is None:
            if (handle := recognise(value)) is None:
                self._settled[id(value)] = value
                return self._look_into_array(value, node)
            known = self._replaced.get(_key(value, handle))
            if known and type(known[1]) is ComputedValue:
                return known[1]
            lazy = lazy_handle_of(value, handle.identity)
        if lazy is None and handle is not None:
            if (lazy := self._new_lazy_handle(value, handle, node)) is None:
                return value
            lazy.implied = True
        assert lazy is not None
        # `rows.file` is a new h5py object each time. If one was met first, as the base of `rows`,
        # the object that an attribute really holds now takes its place.
        if handle is not None and lazy.implied:
            lazy.hold(value, handle.identity)
        lazy.implied &= implied
        if not implied:
            self._replaced[id(value)] = value, lazy
        return lazy

    def _new_lazy_handle(self, value: Any, handle: HandleInfo, node: Node) -> LazyHandle | None:
        base = None
        if handle.reopen and handle.why and (beneath := recognise(handle.args[0])):
            base = _key(handle.args[0], beneath)
        if handle.reopen is None or (handle.why and base not in self._replaced):
            self.refusals.append(Refusal(node, handle, _key(value, handle), base))
            return None
        refused = len(self.refusals)
        args = [self._rewrite_argument(arg, node) for arg in handle.args]
        if len(self.refusals) > refused:
            return None
        label = node.anchor().path_from(self._root)
        flags = HandleFlags(label, handle.seeks, handle.shared_in_process)
        return LazyHandle(flags, handle.reopen, *args)

    def _rewrite_argument(self, argument: Any, node: Node) -> Any:
        if id(argument) in self._replaced:
            return self._replaced[id(argument)][1]
        if self._kinds[type(argument)] is NodeKind.HANDLE:
            return self._rewrite_handle(argument, node, implied=True)
        return self._rewrite(argument, node)

    def _look_into_array(self, value: Any, node: Node) -> Any:
        if type(value).__name__ == "ndarray" and value.dtype.kind == "O" and not self._shallow:
            items = value.ravel().tolist()
            if self._rewrite(items, node) is not items:
                self._refuse_holder(node, value, "an array of objects cannot be rebuilt")
        return value

    def _rewrite_container(self, container: Any, node: Node) -> Any:
        if self._shallow and not self._may_be_a_cache(container):
            return container
        changes, start, values = {}, 0, objects.values(container)
        keys: list[Any] = []  # of a dict, listed only once an item needs a closer look
        while chunk := list(itertools.islice(values, CHUNK)):
            is_short = len(chunk) <= _SHALLOW_WIDTH
            if is_short or not is_plain_data(chunk, self._kinds, self._settled):
                if not keys and issubclass(type(container), dict):
                    keys = list(objects.container_type(container).keys(container))
                for position, item in enumerate(chunk, start):
                    if self._kinds[type(item)] is not NodeKind.LEAF:
                        key = keys[position] if keys else position
                        new = self._rewrite(item, Node(item, key, "item", node))
                        if new is not item:
                            changes[position] = new
            start += len(chunk)
        if not changes:
            return container
        if not can_rebuild(type(container)):
            self._refuse_holder(node, container, f"a {type(container).__name__} cannot be rebuilt")
            return container
        items = enumerate(objects.values(container))
        return with_values(container, itertools.starmap(changes.get, items))

    def _may_be_a_cache(self, container: Any) -> bool:
        first = list(itertools.islice(objects.values(container), _SHALLOW_WIDTH + 1))
        is_adopted = issubclass(type(container), LazyContainer)
        if len(first) <= _SHALLOW_WIDTH or is_adopted or first[0] is None:
            return True
        node_kind = self._kinds[type(first[0])]
        return node_kind is NodeKind.DATASET or (
            node_kind is NodeKind.HANDLE and recognise(first[0]) is not None
        )

    def _rewrite_callable(self, function: Any, node: Node) -> Any:
        def rewrite(part: Any) -> Any:
            return self._rewrite(part, Node(part, None, "capture", node))

        if type(function) is functools.partial:
            parts = [function.func, function.args, function.keywords]
            new = list(map(rewrite, parts))
            return (
                function
                if all(map(operator.is_, new, parts))
                else ComputedValue(make_partial, *new)
            )
        if type(function) is types.FunctionType:
            captured = [function.__defaults__, function.__kwdefaults__]
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # not assigned yet
                    captured.append(cell.cell_contents)
            if any(rewrite(value) is not value for value in captured):
                self._refuse_holder(node, function, "a function has captured it")
            return function
        new_self = rewrite(function.__self__)
        if new_self is function.__self__:
            return function
        return ComputedValue(getattr, new_self, function.__name__)

    def _rewrite_namespace(self, namespace: Any, node: Node) -> Any:
        edits, copied = len(self.edits), Namespace()
        vars(copied).update(vars(namespace))
        self._visit(copied, node)
        return copied if self.edits[edits:] and self.edits[-1][0] is copied else namespace

    def _rewrite_thread_local(self, local: Any, node: Node) -> Any:
        """A fork copies what the forking thread has in it, so each worker gets a new one."""
        if lazy := lazy_handle_of(local):
            return lazy
        refused, attributes = len(self.refusals), dict(vars(local))
        new = self._rewrite(attributes, node)
        is_plain = type(local) is threading.local
        if inside := self.refusals[refused:]:
            source = "threading.local()" if is_plain else "..."
            handle = dataclasses.replace(inside[0].handle, source=source, per="worker")
            self.refusals[refused:] = [Refusal(node, handle, id(local))]
        elif new is not attributes and not is_plain:
            self._refuse_holder(node, local, f"a {type(local).__name__} cannot be rebuilt")
        elif new is not attributes:
            lazy = LazyHandle(
                HandleFlags(node.path_from(self._root), False, False), _thread_local, new
            )
            lazy.hold(local)
            return lazy
        return local

    def _refuse_holder(self, node: Node, holder: object, why: str) -> None:
        self.refusals.append(Refusal(node, HandleInfo("an open handle", "...", why), id(holder)))


def _key(value: object, handle: HandleInfo) -> Hashable:
    return id(value) if handle.identity is None else handle.identity


def _thread_local(attributes: dict[str, Any]) -> threading.local:
    local = threading.local()
    vars(local).update(attributes.items())
    return local


@stored
def make_partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)
