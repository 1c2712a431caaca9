"""Going through an object to plan its adoption. Nothing is changed, so a refusal leaves no trace.

An object that holds handles will be changed in place, and is listed in `edits`. A container may be
shared with other instances, so one that holds handles is replaced by a copy. That needs the result
for its items first, which is why the planner has a loop of its own and does not use `walk`.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import threading
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from lazyres._adopt.handles import CHUNK_ITEMS, NodeKind, NodeKinds, is_plain_data, recognise
from lazyres._adopt.holders import are_same, can_rebuild, can_replace, with_values
from lazyres._adopt.placeholders import (
    ComputedValue,
    HandleFlags,
    LazyContainer,
    LazyHandle,
    lazy_handle_of,
    lazy_handles_in,
    resources_of,
)
from lazyres._adopt.recipes import HandleInfo
from lazyres._objects import walk
from lazyres._objects.code import closure_and_defaults
from lazyres._objects.walk import Node
from lazyres._stored import stored

# Containers within one attribute are planned by recursion, which must stay far below its limit.
_MAX_NESTING = 64
# A shallow planner goes this many steps below a dataset, and into any container this short.
_SHALLOW_DEPTH = 3
_SHORT_CONTAINER = 16
# Their class cannot be changed, so `adopt` cannot give them a field.
_WITHOUT_FIELDS = (types.SimpleNamespace, threading.local)


class Edit(NamedTuple):
    """An object, and what to store in some of its attributes."""

    owner: object
    attributes: dict[str, object]


class Refusal(NamedTuple):
    """A handle that `adopt` cannot take."""

    node: Node
    handle: HandleInfo
    #: Tells this handle from others.
    key: Hashable
    #: The key of the handle that it was opened from, if the obstacle is there.
    base_key: Hashable = None


class _Replacement(NamedTuple):
    #: Kept alive, or another object could get its id.
    original: object
    new: object


class Planner:
    """Finds the `edits` that adopt some objects, and the `refusals`.

    A `shallow` planner looks for handles that were opened after the adoption. It runs before every
    fork, so it stays near the top and out of long containers that are no caches of handles.
    """

    def __init__(self, *, shallow: bool = False) -> None:
        self.edits: list[Edit] = []
        self.refusals: list[Refusal] = []
        #: One instance of each class of dataset that it has met.
        self.datasets: dict[type, object] = {}
        self._shallow = shallow
        self._kinds = NodeKinds()
        self._resources_of = functools.cache(resources_of)
        self._root_name = ""
        # The objects whose attributes are still to be planned.
        self._queue: collections.deque[tuple[object, Node]] = collections.deque()
        # By id: the values that stay as they are, kept alive like the replaced ones.
        self._settled: dict[int, object] = {}
        self._replaced: dict[Hashable, _Replacement] = {}
        # The ids of the containers around the current value, and of replacements that were reused.
        self._enclosing: set[int] = set()
        self._aliased: set[int] = set()

    def run(self, root: object, declared: Collection[str] = ()) -> Planner:
        """Add `root` to the plan. `declared` names its attributes that will become fields."""
        if id(root) not in self._settled:
            self._settled[id(root)] = root
            self._root_name = type(root).__name__
            self._plan_object(root, Node(root), declared)
        while self._queue:
            owner, node = self._queue.popleft()
            self._plan_object(owner, node)
        return self

    def _plan_object(self, owner: object, node: Node, declared: Collection[str] = ()) -> None:
        kind: type = type(owner)
        attributes = walk.stored_attributes(owner)
        if node.parent is None or self._kinds[kind] is NodeKind.DATASET:
            self.datasets.setdefault(kind, owner)
        for field in self._resources_of(kind):
            held = field.current(owner)
            if held is not None:
                self._route_through_field(owner, field.name, held.value)
        for name in declared:
            self._route_through_field(owner, name, attributes.pop(name, None))

        changes = {}
        for name, value in attributes.items():
            if self._kinds[type(value)] is NodeKind.LEAF:
                continue
            child = Node(value, name, "attribute", node)
            new = self._rewrite(value, child)
            if new is value:
                continue
            if can_replace(owner, name):
                changes[name] = new
            else:
                self._refuse_holder(child, value, f"{kind.__name__} does not let it be replaced")
        if changes:
            self.edits.append(Edit(owner, changes))

    def _route_through_field(self, owner: object, name: str, value: object) -> None:
        """Have other names for a field's handle, and the handles opened from it, read the field."""
        if self._kinds[type(value)] is not NodeKind.HANDLE:
            return
        handle = recognise(value)
        if handle is not None:
            field_value = ComputedValue(getattr, owner, name)
            self._replaced[_key_of(value, handle)] = _Replacement(value, field_value)

    def _rewrite(self, value: Any, node: Node) -> object:
        """Return what to store in the place of `value`: itself, if it has no handle to replace."""
        node_kind = self._kinds[type(value)]
        if node_kind is NodeKind.LEAF or id(value) in self._settled:
            return value
        if id(value) in self._replaced:
            new = self._replaced[id(value)].new
            self._mark_aliased(new)
            return new
        if node_kind is NodeKind.HANDLE:
            return self._rewrite_handle(value, node)
        if node_kind is NodeKind.UNKNOWN_HANDLE:
            self._settled[id(value)] = value
            why = "lazyres does not know its type"
            handle = HandleInfo(f"a {type(value).__name__}", "...", why, only_warn=True)
            self.refusals.append(Refusal(node, handle, id(value)))
            return value
        if id(value) in self._enclosing or self._is_too_deep(node):
            return value

        self._enclosing.add(id(value))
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
        self._enclosing.remove(id(value))
        if new is value:
            self._settled[id(value)] = value
        else:
            self._replaced[id(value)] = _Replacement(value, new)
        return new

    def _mark_aliased(self, new: object) -> None:
        if id(new) not in self._aliased:
            self._aliased.add(id(new))
            for lazy in lazy_handles_in([new]):
                lazy.aliased = True

    def _is_too_deep(self, node: Node) -> bool:
        if len(self._enclosing) > _MAX_NESTING:
            return True
        if not self._shallow:
            return False
        # Depth counts from the root, a dataset, or a handle, whose arguments must all be planned.
        for step in node.lineage()[-_SHALLOW_DEPTH - 1 :]:
            node_kind = self._kinds[type(step.value)]
            if step.parent is None or node_kind in (NodeKind.DATASET, NodeKind.HANDLE):
                return False
        return True

    def _rewrite_handle(self, value: object, node: Node, *, implied: bool = False) -> object:
        """`implied` says that `value` was met as the base of another handle, not in a holder."""
        lazy = lazy_handle_of(value)
        if lazy is None:
            handle = recognise(value)
            if handle is None:
                self._settled[id(value)] = value
                self._check_object_array(value, node)
                return value
            known = self._replaced.get(_key_of(value, handle))
            if known is not None and type(known.new) is ComputedValue:  # it is a field's
                return known.new
            lazy = lazy_handle_of(value, handle.identity)
            if lazy is None:
                lazy = self._new_lazy_handle(value, handle, node)
            if lazy is None:
                return value
            # `rows.file` is a new h5py object each time. If one was met first, as the base of
            # `rows`, the object that an attribute really holds takes its place here.
            if lazy.implied:
                lazy.hold(value, handle.identity)
        if not implied:
            lazy.implied = False
            self._replaced[id(value)] = _Replacement(value, lazy)
        return lazy

    def _new_lazy_handle(self, value: object, handle: HandleInfo, node: Node) -> LazyHandle | None:
        """Return an unopened placeholder for the handle, or add a refusal and return None."""
        base_key = None
        if handle.reopen and handle.why:
            base = recognise(handle.args[0])
            if base is not None:
                base_key = _key_of(handle.args[0], base)
        # An obstacle in the base does not matter once a field has taken the base's place.
        if handle.reopen is None or (handle.why and base_key not in self._replaced):
            self.refusals.append(Refusal(node, handle, _key_of(value, handle), base_key))
            return None

        refusals_before = len(self.refusals)
        args = [self._rewrite_argument(argument, node) for argument in handle.args]
        if len(self.refusals) > refusals_before:
            return None
        label = node.anchor().path_from(self._root_name)
        flags = HandleFlags(label, handle.seeks, handle.shared_in_process)
        lazy = LazyHandle(flags, handle.reopen, *args)
        lazy.implied = True  # until it is met in a holder
        return lazy

    def _rewrite_argument(self, argument: object, node: Node) -> object:
        if id(argument) in self._replaced:
            return self._replaced[id(argument)].new
        if self._kinds[type(argument)] is NodeKind.HANDLE:
            return self._rewrite_handle(argument, node, implied=True)
        return self._rewrite(argument, node)

    def _check_object_array(self, value: Any, node: Node) -> None:
        if type(value).__name__ == "ndarray" and value.dtype.kind == "O" and not self._shallow:
            items = value.ravel().tolist()
            if self._rewrite(items, node) is not items:
                self._refuse_holder(node, value, "an array of objects cannot be rebuilt")

    def _rewrite_container(self, container: object, node: Node) -> object:
        if self._shallow and not self._may_have_new_handles(container):
            return container
        changes = {}
        for position, child in self._items_to_plan(container, node):
            new = self._rewrite(child.value, child)
            if new is not child.value:
                changes[position] = new
        if not changes:
            return container
        if not can_rebuild(type(container)):
            self._refuse_holder(node, container, f"a {type(container).__name__} cannot be rebuilt")
            return container
        items = enumerate(walk.values(container))
        return with_values(container, [changes.get(position, item) for position, item in items])

    def _items_to_plan(self, container: object, node: Node) -> Iterator[tuple[int, Node]]:
        """Yield the items that may be or hold a handle, each with its position."""
        values = walk.values(container)
        keys: list[object] = []  # a dict's, which are listed only once an item needs them
        end = 0
        while chunk := list(itertools.islice(values, CHUNK_ITEMS)):
            start = end
            end += len(chunk)
            if len(chunk) > _SHORT_CONTAINER and is_plain_data(chunk, self._kinds, self._settled):
                continue
            if not keys and issubclass(type(container), dict):
                keys = list(walk.container_type(container).keys(container))
            for position, item in enumerate(chunk, start):
                if self._kinds[type(item)] is not NodeKind.LEAF:
                    key = keys[position] if keys else position
                    yield position, Node(item, key, "item", node)

    def _may_have_new_handles(self, container: object) -> bool:
        """A long container is judged by its first item, where None is a cache's empty place."""
        if walk.length(container) <= _SHORT_CONTAINER or issubclass(type(container), LazyContainer):
            return True
        first = next(walk.values(container), None)
        node_kind = self._kinds[type(first)]
        if node_kind is NodeKind.HANDLE:
            return recognise(first) is not None
        return first is None or node_kind is NodeKind.DATASET

    def _rewrite_callable(self, function: Any, node: Node) -> object:
        if type(function) is types.FunctionType:
            captured = list(closure_and_defaults(function).values())
            if not are_same(self._rewrite_parts(captured, node), captured):
                self._refuse_holder(node, function, "a function has captured it")
            return function
        if type(function) is functools.partial:
            parts = [function.func, function.args, function.keywords]
            new_parts = list(self._rewrite_parts(parts, node))
            if are_same(new_parts, parts):
                return function
            return ComputedValue(make_partial, *new_parts)
        (new_self,) = self._rewrite_parts([function.__self__], node)
        if new_self is function.__self__:
            return function
        return ComputedValue(getattr, new_self, function.__name__)

    def _rewrite_parts(self, parts: Iterable[object], node: Node) -> Iterator[object]:
        for part in parts:
            yield self._rewrite(part, Node(part, None, "capture", node))

    def _rewrite_namespace(self, namespace: types.SimpleNamespace, node: Node) -> object:
        twin = Namespace()
        vars(twin).update(vars(namespace))
        self._plan_object(twin, node)
        has_handles = bool(self.edits) and self.edits[-1].owner is twin
        return twin if has_handles else namespace

    def _rewrite_thread_local(self, local: threading.local, node: Node) -> object:
        """A fork copies what the forking thread has in it, so each worker gets a new one."""
        lazy = lazy_handle_of(local)
        if lazy is not None:
            return lazy
        refusals_before = len(self.refusals)
        attributes = dict(vars(local))
        new = self._rewrite(attributes, node)
        is_plain = type(local) is threading.local
        if len(self.refusals) > refusals_before:  # the field to declare is for the whole local
            source = "threading.local()" if is_plain else "..."
            first = self.refusals[refusals_before].handle
            handle = dataclasses.replace(first, source=source, per="worker")
            self.refusals[refusals_before:] = [Refusal(node, handle, id(local))]
            return local
        if new is attributes:
            return local
        if not is_plain:
            self._refuse_holder(node, local, f"a {type(local).__name__} cannot be rebuilt")
            return local
        lazy = LazyHandle(HandleFlags(node.path_from(self._root_name)), make_thread_local, new)
        lazy.hold(local)
        return lazy

    def _refuse_holder(self, node: Node, holder: object, why: str) -> None:
        self.refusals.append(Refusal(node, HandleInfo("an open handle", "...", why), id(holder)))


def _key_of(value: object, handle: HandleInfo) -> Hashable:
    return id(value) if handle.identity is None else handle.identity


def attribute_for_field(node: Node) -> Node:
    """Return the nearest attribute, at `node` or above it, that a field can take the place of."""
    anchor = node.anchor()
    while anchor.edge == "attribute" and anchor.parent:
        if type(anchor.parent.value) not in _WITHOUT_FIELDS:
            break
        anchor = anchor.parent.anchor()
    return anchor


@stored
class Namespace(types.SimpleNamespace):
    """Takes the place of a `SimpleNamespace`, whose class cannot be changed."""


@stored
def make_thread_local(attributes: dict[str, object]) -> threading.local:
    local = threading.local()
    vars(local).update(attributes.items())
    return local


@stored
def make_partial(
    function: Callable[..., object], args: tuple[object, ...], keywords: dict[str, object]
) -> object:
    return functools.partial(function, *args, **keywords)
