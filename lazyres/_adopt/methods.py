"""What an adopted class does around its own methods for closing, pickling and copying.

Each hook is called with the object, the class's own method, bound, and that method's arguments.
The hook of `__reduce_ex__` changes classes, and so is in `classes.py`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from lazyres._adopt.holders import unopened_copy
from lazyres._adopt.placeholders import (
    Unopened,
    is_adopted,
    lazy_handle_of,
    placeholder_behind,
    resources_of,
    suppress_opening,
)
from lazyres._fields.state import (
    Assignment,
    FieldState,
    UnsetField,
    belongs_in_pickle,
    run_finalizer,
)
from lazyres._fields.version_log import VersionLog
from lazyres._objects.walk import instance_dict, slot_values, stored_attributes
from lazyres._runtime.scopes import Process, current_process
from lazyres._stored import stored

Method = Callable[..., Any]

# By id, for objects with a `__del__`: the process where `__init__` ran, or None for a copy.
_init_process: dict[int, Process | None] = {}


def unhooked_method(kind: Any, name: str, own: Any, owner: object) -> Any:
    """Return the bound method that `owner` would have without the hook that `kind` has.

    `own` is the method that the hook has replaced in `kind` itself, if there was one.
    """
    method = getattr(super(kind, owner), name, None) if own is None else own.__get__(owner)
    if method is None or (name == "__getstate__" and inspect.isbuiltin(method)):
        return functools.partial(default_method(name), owner)
    return method


def default_method(name: str) -> Method:
    return default_state if name == "__getstate__" else default_set_state


@stored
def default_state(owner: object) -> object:
    """Like `object.__getstate__`, which would read slots through the descriptors."""
    entries = instance_dict(owner).items()
    attributes = {name: item for name, item in entries if belongs_in_pickle(item)}
    slots = slot_values(owner)
    if slots:
        return attributes or None, slots
    return attributes or None


@stored
def default_set_state(owner: object, state: Any) -> None:
    slots = None
    if isinstance(state, tuple) and len(state) == 2:
        state, slots = state
    instance_dict(owner).update(state or {})
    for name, value in (slots or {}).items():
        object.__setattr__(owner, name, value)


def note_init(owner: object, process: Process | None) -> None:
    """Record the process where the owner's `__init__` ran, unless one is recorded already."""
    if hasattr(type(owner), "__del__"):
        _init_process.setdefault(id(owner), process)


def _finalize(owner: object, own_del: Method) -> None:
    # `__del__` undoes `__init__`, which a copy or a forked child never ran. There it would delete
    # the original's temporary files or close what the original still uses.
    if _init_process.pop(id(owner), current_process()) is current_process():
        run_finalizer(_close, owner, own_del)


def _close(owner: object, own_close: Method, /, *args: object, **kwargs: object) -> object:
    with suppress_opening("closing"):
        return own_close(*args, **kwargs)


@stored
class PickledState:
    """An object's state, and its placeholders in case the class's `__getstate__` dropped them."""

    def __init__(
        self, state: object, adopted: dict[str, object], others: list[str], origin: object
    ) -> None:
        self.state = state
        #: The attributes that hold placeholders, or a field's `VersionLog` or `Assignment`.
        self.adopted = adopted
        #: The names of the other attributes that were set.
        self.others = others
        #: The object itself. A pickle or a deep copy loses it, so only a shallow copy sees it.
        self.origin = origin

    @classmethod
    def of(cls, owner: object, state: object) -> PickledState:
        adopted = {}
        others = []
        for name, item in stored_attributes(owner).items():
            if is_adopted(item) or issubclass(type(item), VersionLog | Assignment):
                adopted[name] = item
            elif _is_set(item):
                others.append(name)
        return cls(HandleReplacer(owner).in_state(state), adopted, others, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledState, (self.state, self.adopted, self.others, None)


def own_state(state: Any) -> Any:
    """Return the state that an object's own class gave to pickle, whether or not it is adopted."""
    return state.state if type(state) is PickledState else state


def _is_set(item: object) -> bool:
    return item is not None and type(item) not in (FieldState, UnsetField)


class HandleReplacer:
    """Puts placeholders back where a class's own pickling code has read handles from attributes."""

    def __init__(self, owner: object) -> None:
        self._field_value_ids = set()
        for field in resources_of(type(owner)):
            held = field.current(owner)
            # An unrelated attribute may well hold the very same number or string.
            if held is not None and not isinstance(held.value, int | float | str | bytes | None):
                self._field_value_ids.add(id(held.value))

    def replace(self, value: object) -> object:
        """Return an adopted handle's placeholder, and otherwise the value.

        A field's value becomes `UnsetField`, so that the copy builds its own.
        """
        if type(value) is Unopened:
            return placeholder_behind(value) or UnsetField()
        if id(value) in self._field_value_ids:
            return UnsetField()
        return lazy_handle_of(value) or value

    def in_state(self, state: Any) -> object:
        """Replace in a dict of attributes, in a sequence of them, or in `(__dict__, slots)`."""
        if type(state) not in (tuple, list) or id(state) in self._field_value_ids:
            return self._in_dict(state)
        replace = self._in_dict if len(state) == 2 else self.replace
        return type(state)(map(replace, state))

    def _in_dict(self, value: object) -> object:
        if type(value) is not dict or id(value) in self._field_value_ids:
            return self.replace(value)
        return {name: self.replace(item) for name, item in value.items()}


def _get_state(owner: object, own_get_state: Method) -> object:
    # Being hooked is enough: `unhooked_method` puts `default_state` in the place of `object`'s own.
    return own_get_state()


def _set_state(owner: object, own_set_state: Method, pickled: object) -> None:
    if type(pickled) is not PickledState:
        own_set_state(pickled)
        return
    own_set_state(pickled.state)
    attributes = stored_attributes(owner)
    # Put back the handles that `__getstate__` dropped. But if it dropped other attributes too, the
    # class probably sets them all up under `if self.file is None`, which must then still be true.
    if all(_is_set(attributes.get(name)) for name in pickled.others):
        for name, item in pickled.adopted.items():
            if attributes.get(name) is None:
                object.__setattr__(owner, name, item)
    if pickled.origin is not None:  # a shallow copy, which must not share the original's handles
        memo = {id(pickled.origin): owner}
        for name, item in stored_attributes(owner).items():
            if is_adopted(item):
                object.__setattr__(owner, name, unopened_copy(item, memo))


HOOKS: dict[str, Method] = {
    "__getstate__": _get_state,
    "__setstate__": _set_state,
    "__del__": _finalize,
    "__exit__": _close,
    "close": _close,
}
