"""What an adopted class does around its own methods for pickling, copying and closing."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from lazyres._adopt.lazy_containers import unopened_copy
from lazyres._adopt.placeholders import (
    PLACEHOLDERS,
    LazyContainer,
    Unopened,
    lazy_handle_of,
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

#: Is called with the object, its class's own method and that method's arguments.
Hook = Callable[..., Any]

_HOOKED = "_lazyres_hooked"
_PICKLING = ("__reduce_ex__", "__getstate__", "__setstate__")

# By id, for classes with a `__del__`: the process where `__init__` ran, or None for a copy.
_init_process: dict[int, Process | None] = {}


def install_hooks(kind: Any, dispatch: Callable[..., Any]) -> None:
    """Have these methods of `kind` call `dispatch(kind, name, own_method, self, ...)`."""
    if _HOOKED in vars(kind):
        return
    setattr(kind, _HOOKED, True)
    for name in (*HOOKS, "__reduce_ex__"):
        if name in _PICKLING or inspect.isfunction(inspect.getattr_static(kind, name, None)):
            setattr(kind, name, _hooked(kind, name, dispatch))
    # `copy` asks the instance, and a forwarding `__getattr__` would answer with a handle's method.
    if hasattr(kind, "__getattr__") and not hasattr(kind, "__deepcopy__"):
        kind.__deepcopy__ = None


def is_hooked(kind: type) -> bool:
    return _HOOKED in vars(kind)


def _hooked(kind: Any, name: str, dispatch: Callable[..., Any]) -> Callable[..., Any]:
    own, is_finalizing = vars(kind).get(name), sys.is_finalizing

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return dispatch(kind, name, own, self, *args, **kwargs)
        except Exception:
            # A global dataset's `__del__` may run after Python has set our globals to None.
            if not is_finalizing():
                raise

    return functools.wraps(getattr(kind, name, None) or _default(name), updated=())(method)


def unhooked(kind: Any, name: str, own: Any, owner: object) -> Any:
    """The bound method that `owner` would have without the hook that `kind` has."""
    inner = getattr(super(kind, owner), name, None) if own is None else own.__get__(owner)
    if inner is None or (name == "__getstate__" and inspect.isbuiltin(inner)):
        return functools.partial(_default(name), owner)
    return inner


def _default(name: str) -> Callable[..., Any]:
    return default_state if name == "__getstate__" else default_set_state


def note_init(owner: object, process: Process | None) -> None:
    if hasattr(type(owner), "__del__"):
        _init_process.setdefault(id(owner), process)


def _finalize(owner: object, inner: Callable[[], Any]) -> None:
    # `__del__` undoes `__init__`, which a copy or a forked child never ran. There it would delete
    # the original's temporary files or close what the original still uses.
    if _init_process.pop(id(owner), current_process()) is current_process():
        run_finalizer(_close, owner, inner)


def _close(owner: object, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with suppress_opening("closing"):
        return inner(*args, **kwargs)


@stored
class PickledState:
    """An object's state, and its placeholders in case the class's `__getstate__` dropped them."""

    def __init__(self, state: Any, adopted: dict[str, Any], others: list[str], origin: Any) -> None:
        self.state, self.adopted, self.others = state, adopted, others
        #: The object itself. A pickle or a deep copy loses it, so only a shallow copy sees it.
        self.origin = origin

    @classmethod
    def of(cls, owner: object, state: Any) -> PickledState:
        attributes = stored_attributes(owner)
        adopted = {
            name: item
            for name, item in attributes.items()
            if _is_adopted(item) or issubclass(type(item), VersionLog | Assignment)
        }
        others = [
            name for name, item in attributes.items() if _is_set(item) and name not in adopted
        ]
        return cls(replace_handles(owner, state, 2), adopted, others, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledState, (self.state, self.adopted, self.others, None)


def own_state(state: Any) -> Any:
    """The state that an object's own class gave to pickle, whether or not it is adopted."""
    return state.state if type(state) is PickledState else state


def _is_adopted(item: object) -> bool:
    return type(item) in PLACEHOLDERS or issubclass(type(item), LazyContainer)


def _is_set(item: object) -> bool:
    return item is not None and type(item) not in (FieldState, UnsetField)


def replace_handles(owner: object, state: Any, depth: int) -> Any:
    """Put placeholders back where the class's `__getstate__` has read handles from attributes."""
    current = filter(None, (field.current(owner) for field in resources_of(type(owner))))
    declared = {id(held.value) for held in current if held.value is not None}

    def replace(value: Any, depth: int) -> Any:
        if type(value) is Unopened:
            return value._owner if _is_adopted(value._owner) else UnsetField()
        if id(value) in declared and not isinstance(value, int | float | str | bytes):
            return UnsetField()
        if depth and type(value) is dict:
            return {name: replace(item, 0) for name, item in value.items()}
        if depth == 2 and type(value) in (tuple, list):
            # Attributes in order, or the pair of `__dict__` and slots.
            return type(value)(replace(item, int(len(value) == 2)) for item in value)
        return lazy_handle_of(value) or value

    return replace(state, depth)


def _set_state(owner: Any, inner: Callable[[Any], Any], pickled: Any) -> None:
    if type(pickled) is not PickledState:
        inner(pickled)
        return
    inner(pickled.state)
    attributes = stored_attributes(owner)
    # Put back the handles that `__getstate__` dropped. But if it dropped other attributes too, the
    # class probably sets them all up under `if self.file is None`, which must then still be true.
    if all(_is_set(attributes.get(name)) for name in pickled.others):
        for name, item in pickled.adopted.items():
            if attributes.get(name) is None:
                object.__setattr__(owner, name, item)
    if pickled.origin is not None:
        memo = {id(pickled.origin): owner}
        for name, item in stored_attributes(owner).items():
            if _is_adopted(item):
                object.__setattr__(owner, name, unopened_copy(item, memo))


@stored
def default_state(owner: object) -> Any:
    """As `object.__getstate__`, which would read slots through the descriptors."""
    attributes = {
        name: item for name, item in instance_dict(owner).items() if belongs_in_pickle(item)
    }
    slots = slot_values(owner)
    return (attributes or None, slots) if slots else attributes or None


@stored
def default_set_state(owner: object, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    instance_dict(owner).update(attributes or {})
    for name, value in (slots or {}).items():
        object.__setattr__(owner, name, value)


HOOKS: dict[str, Hook] = {
    "__getstate__": lambda owner, inner: inner(),
    "__setstate__": _set_state,
    "__del__": _finalize,
    "__exit__": _close,
    "close": _close,
}
