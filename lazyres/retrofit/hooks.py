"""What an adopted class does around its own methods for pickling, copying and closing."""

from __future__ import annotations

import copyreg
import functools
import inspect
from collections.abc import Callable
from typing import Any

from lazyres.core.cell import Cell, Vacant
from lazyres.core.field import fields_of
from lazyres.core.resource import LazyResource
from lazyres.core.worker import Process, current_process
from lazyres.retrofit.attributes import instance_dict, slot_values, slots_of, stored
from lazyres.retrofit.containers import unopened_twin
from lazyres.retrofit.links import Derived, Link, Linked, link_of, resolve
from lazyres.retrofit.quiet import Unopened, held_by, quietly

_HOOKED = "_lazyres_hooked"
_PICKLING = ("__reduce_ex__", "__getstate__", "__setstate__")

# By id, for classes with a `__del__`: the process where `__init__` ran, or None for a copy.
_birthplaces: dict[int, Process | None] = {}


def install_hooks(kind: Any) -> None:
    if _HOOKED in vars(kind):
        return
    setattr(kind, _HOOKED, True)
    for name in _HOOKS:
        if name in _PICKLING or inspect.isfunction(inspect.getattr_static(kind, name, None)):
            setattr(kind, name, _hooked(kind, name))
    # `copy` asks the instance, and a forwarding `__getattr__` would answer with a handle's method.
    if hasattr(kind, "__getattr__") and not hasattr(kind, "__deepcopy__"):
        kind.__deepcopy__ = None


def is_hooked(kind: type) -> bool:
    return _HOOKED in vars(kind)


def _hooked(kind: type, name: str) -> Callable[..., Any]:
    own = vars(kind).get(name)

    def method(self: object, *args: Any, **kwargs: Any) -> Any:
        return _dispatch(kind, name, own, self, *args, **kwargs)

    return functools.wraps(getattr(kind, name, None) or _DEFAULTS[name], updated=())(method)


def _dispatch(kind: Any, name: str, own: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    inner: Any = getattr(super(kind, owner), name, None) if own is None else own.__get__(owner)
    if inner is None or (name == "__getstate__" and inspect.isbuiltin(inner)):
        inner = functools.partial(_DEFAULTS[name], owner)
    if type(owner) is not kind:  # a subclass has hooks of its own
        return inner(*args, **kwargs)
    return _HOOKS[name](owner, inner, *args, **kwargs)


def note_birth(owner: object, process: Process | None) -> None:
    if hasattr(type(owner), "__del__"):
        _birthplaces.setdefault(id(owner), process)


def _finalize(owner: object, inner: Callable[[], Any]) -> None:
    # `__del__` undoes `__init__`, which a copy or a forked child never ran. There it would delete
    # the original's temporary files or close what the original still uses.
    if _birthplaces.pop(id(owner), current_process()) is current_process():
        _close(owner, inner)


def _close(owner: object, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with quietly("closing"):
        return inner(*args, **kwargs)


class _Parcel:
    """An object's state, and its stand-ins in case the class's `__getstate__` dropped them."""

    def __init__(self, state: Any, adopted: dict[str, Any], others: list[str], origin: Any) -> None:
        self.state, self.adopted, self.others = state, adopted, others
        #: The object itself. A pickle or a deep copy loses it, so only a shallow copy sees it.
        self.origin = origin

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parcel, (self.state, self.adopted, self.others, None)


def own_state(state: Any) -> Any:
    """The state that an object's own class gave to pickle, whether or not it is adopted."""
    return state.state if type(state) is _Parcel else state


def _is_adopted(item: object) -> bool:
    return type(item) in (Link, Derived) or issubclass(type(item), Linked)


def _reduce(owner: Any, inner: Callable[[int], Any], protocol: int) -> Any:
    from lazyres.retrofit import adoption, classes  # they install these hooks

    is_root = adoption.look_again(owner)
    with quietly("pickling"):
        reduced = inner(max(protocol, 2))
    if isinstance(reduced, str):
        return reduced
    function, args, *rest = reduced
    state = rest.pop(0) if rest else None
    plan = classes.blueprint(type(owner))
    call = [plan if part is type(owner) else _stow(owner, part, 0) for part in (function, *args)]
    if state is not None and not any(rest[2:]):  # else the class has its own way to set it
        attributes = stored(owner)
        adopted = {name: item for name, item in attributes.items() if _is_adopted(item)}
        others = [
            name for name, item in attributes.items() if _is_set(item) and name not in adopted
        ]
        state = _Parcel(_stow(owner, state, 2), adopted, others, owner)
    return _rebuild, (plan, is_root, *call), state, *rest


def _is_set(item: object) -> bool:
    return item is not None and type(item) not in (Cell, Vacant)


def _stow(owner: object, state: Any, depth: int) -> Any:
    """Put stand-ins back where the class's `__getstate__` has read handles from its attributes."""
    fields = [field for _, field in fields_of(type(owner)) if isinstance(field, LazyResource)]
    declared = {
        id(held.value)
        for field in fields
        if (held := held_by(field, owner)) and held.value is not None
    }

    def stow(value: Any, depth: int) -> Any:
        if type(value) is Unopened:
            return value._source if _is_adopted(value._source) else Vacant()
        if id(value) in declared and not isinstance(value, int | float | str | bytes):
            return Vacant()
        if depth and type(value) is dict:
            return {name: stow(item, 0) for name, item in value.items()}
        if depth == 2 and type(value) in (tuple, list):
            # Attributes in order, or the pair of `__dict__` and slots.
            return type(value)(stow(item, int(len(value) == 2)) for item in value)
        return link_of(value) or value

    return stow(state, depth)


def _rebuild(kind: Any, is_root: bool, *call: Any) -> Any:
    from lazyres.retrofit import adoption, classes

    kind, function, *args = (
        part.kind() if type(part) is classes.Blueprint else resolve(part) for part in (kind, *call)
    )
    owner = function(*args)
    if type(owner) is classes.original_class(kind):  # from the class's own `__reduce__`
        adoption.change_class(owner, kind)
    ran_init = function not in (vars(copyreg)["__newobj__"], vars(copyreg)["__newobj_ex__"])
    note_birth(owner, current_process() if ran_init else None)
    if is_root:
        adoption.watch(owner)
    return owner


def _set_state(owner: Any, inner: Callable[[Any], Any], parcel: Any) -> None:
    if type(parcel) is not _Parcel:
        inner(parcel)
        return
    inner(parcel.state)
    attributes = stored(owner)
    # A class that drops more than its handles sets it all up again when it finds them missing.
    if all(_is_set(attributes.get(name)) for name in parcel.others):
        for name, item in parcel.adopted.items():
            if attributes.get(name) is None:
                object.__setattr__(owner, name, item)
    if parcel.origin is not None:
        memo = {id(parcel.origin): owner}
        for name, item in stored(owner).items():
            if _is_adopted(item):
                object.__setattr__(owner, name, unopened_twin(item, memo))


def _default_state(owner: object) -> Any:
    """As `object.__getstate__`, which would read slots through the descriptors."""
    attributes = {
        name: item for name, item in instance_dict(owner).items() if type(item) is not Cell
    }
    slots = slot_values(owner, slots_of(type(owner)))
    return (attributes or None, slots) if slots else attributes or None


def _default_set_state(owner: object, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    instance_dict(owner).update(attributes or {})
    for name, value in (slots or {}).items():
        object.__setattr__(owner, name, value)


_HOOKS: dict[str, Callable[..., Any]] = {
    "__reduce_ex__": _reduce,
    "__getstate__": lambda owner, inner: inner(),
    "__setstate__": _set_state,
    "__del__": _finalize,
    "__exit__": _close,
    "close": _close,
}
_DEFAULTS: dict[str, Callable[..., Any]] = {
    "__getstate__": _default_state,
    "__setstate__": _default_set_state,
}
