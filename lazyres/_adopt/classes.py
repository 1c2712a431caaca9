"""Adopted classes: making one, moving an object to it, and pickling both.

`declare` changes a class itself. `adopt` must leave other instances alone, so it makes a subclass
that has the same name and layout. Either kind travels to a process that never made those calls.
Pickling first adopts the handles that were opened late, which may move further objects.
"""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import functools
import inspect
import pickle
import sys
import uuid
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from lazyres._adopt.holders import Attribute, install_descriptor
from lazyres._adopt.methods import (
    HOOKS,
    HandleReplacer,
    Method,
    PickledState,
    default_method,
    note_init,
    unhooked_method,
)
from lazyres._adopt.placeholders import LazyHandle, resolve, suppress_opening
from lazyres._adopt.planner import Edit, Planner
from lazyres._fields.field import Field, fields_of
from lazyres._fields.resource import LazyResource
from lazyres._fields.state import FieldState, UnsetField
from lazyres._loader.mixin import make_faithful
from lazyres._objects.walk import instance_dict, slots_of, stored_attributes
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import current_process
from lazyres._stored import stored

T = TypeVar("T")
Fields = Mapping[str, Field]


@dataclasses.dataclass(frozen=True)
class _ClassAttribute(Generic[T]):
    """An attribute of ours on a user's class. cloudpickle stores it with the class, by name."""

    name: str

    def get(self, kind: type) -> T | None:
        """Return the class's own value, and never that of a base."""
        value: T | None = vars(kind).get(self.name)
        return value

    def set(self, kind: type, value: T) -> None:
        setattr(kind, self.name, value)


# The fields that `declare` gave the class, and those that `adopt` gave its subclass.
_DECLARED = _ClassAttribute[Fields]("_lazyres_declared")
_ADDED = _ClassAttribute[Fields]("_lazyres_added")
# Only a subclass by `adopt` has a token, which tells it from others of its base in every process.
_TOKEN = _ClassAttribute[str]("_lazyres_token")
# Whether the class has got the hooks, and whether its errors have been made faithful.
_HAS_HOOKS = _ClassAttribute[bool]("_lazyres_hooked")
_IS_FAITHFUL = _ClassAttribute[bool]("_lazyres_is_faithful")

# Every adopted class gets these hooks, and the others only where it has the method.
_PICKLING_METHODS = ("__reduce_ex__", "__getstate__", "__setstate__")

# By the id of the base, and the token.
_subclasses: weakref.WeakValueDictionary[tuple[int, str], type] = weakref.WeakValueDictionary()
_reducers: weakref.WeakKeyDictionary[type, _ClassReducer] = weakref.WeakKeyDictionary()
# The objects that `adopt` was called on, and their copies. By id, as a dataclass has no hash.
_watched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# The classes whose fields this thread is pickling.
_being_dumped: ContextVar[tuple[int, ...]] = ContextVar("lazyres_being_dumped", default=())


def declare_on(kind: type, fields: Fields) -> None:
    earlier = _DECLARED.get(kind) or {}
    _DECLARED.set(kind, {**earlier, **fields})
    _install(kind, fields)
    ensure_faithful(kind)


def declared_fields(kind: type) -> Fields:
    """Return the fields that `declare` gave the class or its bases."""
    fields: dict[str, Field] = {}
    for base in reversed(kind.__mro__):
        fields.update(_DECLARED.get(base) or {})
    return fields


def ensure_faithful(kind: type) -> None:
    if not _IS_FAITHFUL.get(kind):
        _IS_FAITHFUL.set(kind, True)
        make_faithful(kind, only_base=_original_class(kind) if _is_our_subclass(kind) else None)


def watch(owner: object) -> None:
    """Have `owner` searched for new handles before each fork and pickle."""
    with contextlib.suppress(TypeError):  # its class allows no weak references
        _watched[id(owner)] = owner


def watched_objects() -> list[object]:
    # `valuerefs` copies in one step, where `values` fails if another thread adopts meanwhile.
    owners = [reference() for reference in _watched.valuerefs()]
    return [owner for owner in owners if owner is not None]


def apply_edits(edits: list[Edit], root: object = None, fields: Fields | None = None) -> None:
    """Make a planner's edits, and give `root` these fields."""
    # Every class is made before any object is changed, since a metaclass may refuse.
    kinds = [_adopted_class(type(owner), fields if owner is root else None) for owner, _ in edits]
    for kind, (owner, attributes) in zip(kinds, edits, strict=True):
        _change_class(owner, kind)
        for name, item in attributes.items():
            install_descriptor(kind, name)
            object.__setattr__(owner, name, item)


def _change_class(owner: object, kind: type) -> None:
    """Move `owner` to an adopted class. What it holds under a field's name serves this process."""
    previous = type(owner)
    if not _HAS_HOOKS.get(previous) or _is_declared(previous):  # or else it was noted before
        note_init(owner, current_process())
    if previous is kind:
        return
    values = {}
    for name, field in _added_fields(kind).items():
        if getattr(previous, name, None) is not field:
            values[name] = _take_open_value(owner, name)
    object.__setattr__(owner, "__class__", kind)
    for name, value in values.items():
        field = getattr(kind, name)
        if value is not None and isinstance(field, LazyResource):
            field.stand_in(owner, value)


def _take_open_value(owner: object, name: str) -> object:
    """Remove an attribute, and return its value, or None if that would have to be opened first."""
    field = getattr(type(owner), name, None)
    held = field.current(owner) if isinstance(field, LazyResource) else None
    item = stored_attributes(owner).get(name)
    is_unopened = type(item) is LazyHandle and not item.open_values()
    if held is not None:
        value = held.value
    elif is_unopened or type(item) in (FieldState, UnsetField):
        value = None
    else:
        value = resolve(item)
    instance_dict(owner).pop(name, None)
    with contextlib.suppress(KeyError, AttributeError):  # there is no such slot, or it is empty
        slots_of(type(owner))[name].__delete__(owner)
    return value


def _is_declared(kind: type) -> bool:
    """Whether `declare` was called on the class or a base."""
    return hasattr(kind, _DECLARED.name)


def _is_our_subclass(kind: type) -> bool:
    return _TOKEN.get(kind) is not None


def _original_class(kind: type) -> type:
    return kind.__bases__[0] if _is_our_subclass(kind) else kind


def _added_fields(kind: type) -> Fields:
    return _ADDED.get(kind) or {}


def _descriptor_names(kind: type) -> set[str]:
    return {name for name, _ in fields_of(kind) if type(getattr(kind, name)) is Attribute}


def _adopted_class(kind: type, fields: Fields | None) -> type:
    """Return the class for an instance of `kind`, adopted before or not, that gains the fields."""
    if fields:
        added = {**_added_fields(kind), **fields}
        new = _subclass(_original_class(kind), added, token=uuid.uuid4().hex)
        for name in _descriptor_names(kind) - added.keys():
            install_descriptor(new, name)
        return new
    if _is_our_subclass(kind) or _is_declared(kind):
        _install(kind, {})  # the subclass of a declared class needs hooks of its own
        return kind
    return _subclass(kind, {}, token="")  # all instances without fields share this one


def _subclass(base: type, fields: Fields, token: str) -> type:
    known = _subclasses.get((id(base), token))
    if known is not None:
        return known
    namespace = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace.update({"__slots__": (), _ADDED.name: dict(fields), _TOKEN.name: token})
    kind: type = _metaclass(type(base))(base.__name__, (base,), namespace)
    delattr(kind, "__slots__")  # the user's code may loop over `self.__slots__` for its own
    _install(kind, fields)
    return _subclasses.setdefault((id(base), token), kind)


@stored
class SkipInitSubclass:
    """Comes before the user's class, whose `__init_subclass__` may register each subclass."""

    __slots__ = ()

    def __init_subclass__(cls, **options: object) -> None:
        pass


delattr(SkipInitSubclass, "__slots__")  # as in `_subclass`


@functools.cache
def _metaclass(users_metaclass: Any) -> Any:
    # `SkipInitSubclass` goes straight into the MRO. As a base class it would change the instances'
    # layout, and then `__class__` could not be assigned.
    def mro(kind: type) -> list[type]:
        order: list[type] = users_metaclass.mro(kind)
        return order if SkipInitSubclass in order else [kind, SkipInitSubclass, *order[1:]]

    metaclass = type(users_metaclass.__name__, (users_metaclass,), {"mro": mro})
    copyreg.pickle(metaclass, lambda kind: _reducer_of(kind).__reduce__())
    return metaclass


def _install(kind: Any, fields: Fields) -> None:
    """Give the class these fields, and its hooks if it has none yet."""
    for name, field in fields.items():
        setattr(kind, name, field)
    if _HAS_HOOKS.get(kind):
        return
    _HAS_HOOKS.set(kind, True)
    for name in (*HOOKS, "__reduce_ex__"):
        has_method = inspect.isfunction(inspect.getattr_static(kind, name, None))
        if has_method or name in _PICKLING_METHODS:
            setattr(kind, name, _hooked(kind, name))
    # `copy` asks the instance, and a forwarding `__getattr__` would answer with a handle's method.
    if hasattr(kind, "__getattr__") and not hasattr(kind, "__deepcopy__"):
        kind.__deepcopy__ = None


def _hooked(kind: type, name: str) -> Method:
    own = vars(kind).get(name)
    is_finalizing = sys.is_finalizing

    # cloudpickle stores this by value with a user's class, so it calls only a stored function.
    def method(self: object, /, *args: object, **kwargs: object) -> object:
        try:
            return dispatch_pickling(kind, name, own, self, *args, **kwargs)
        except Exception:
            # A global dataset's `__del__` may run after Python has set our globals to None.
            if is_finalizing():
                return None
            raise

    wrapped = getattr(kind, name, None) or default_method(name)
    return functools.wraps(wrapped, updated=())(method)


@stored
def dispatch_pickling(
    kind: type, name: str, own: Method | None, owner: object, /, *args: object, **kwargs: object
) -> object:
    """Run the hook that `kind` has for a method, be that one for pickling or for closing."""
    method = unhooked_method(kind, name, own, owner)
    if type(owner) is not kind:  # a subclass has hooks of its own
        return method(*args, **kwargs)
    hook = HOOKS.get(name, _reduce)
    return hook(owner, method, *args, **kwargs)


def _reduce(owner: object, own_reduce: Method, protocol: int) -> object:
    """The hook of `__reduce_ex__`. It first adopts what `owner` has opened since `adopt`."""
    # An object without weak references cannot be listed, so it counts as watched.
    is_watched = id(owner) in _watched or not type(owner).__weakrefoffset__
    if is_watched:
        apply_edits(Planner(shallow=True).run(owner).edits)
    with suppress_opening("pickling"):
        reduced = own_reduce(max(protocol, 2))
    if isinstance(reduced, str):  # the name of a global
        return reduced

    function, args, *optional = reduced
    state = optional.pop(0) if optional else None
    reducer = _reducer_of(type(owner))
    replace = HandleReplacer(owner).replace
    call = [reducer if part is type(owner) else replace(part) for part in (function, *args)]
    has_state_setter = any(optional[2:])  # which would not know what to do with a `PickledState`
    if state is not None and not has_state_setter:
        state = PickledState.of(owner, state)
        if is_watched and is_pickling_for_worker():
            from lazyres._objects.pickling import with_lambdas  # which imports cloudpickle

            state.state = with_lambdas(state.state, owner)
    return rebuild_adopted, (reducer, is_watched, *call), state, *optional


@stored
def rebuild_adopted(kind: Any, is_watched: bool, function: Any, *args: object) -> object:
    """Make the call that the class's own `__reduce_ex__` gave, and adopt the new object."""
    kind = _real_value(kind)
    function = _real_value(function)
    owner = function(*map(_real_value, args))
    if type(owner) is _original_class(kind):  # the class's own `__reduce__` has named that class
        _change_class(owner, kind)
    ran_init = function not in (vars(copyreg)["__newobj__"], vars(copyreg)["__newobj_ex__"])
    note_init(owner, current_process() if ran_init else None)
    if is_watched:
        watch(owner)
    return owner


def _real_value(argument: object) -> Any:
    # `copy` does not pickle the arguments, so there a `_ClassReducer` arrives as itself.
    return argument.kind() if type(argument) is _ClassReducer else resolve(argument)


def _reducer_of(kind: type) -> _ClassReducer:
    """Return the same reducer each time, so that a pickle of many instances has the class once."""
    return _reducers.setdefault(kind, _ClassReducer(kind))


class _ClassReducer:
    """Unpickles as an adopted class, which cannot be imported by its name."""

    def __init__(self, kind: type) -> None:
        self.kind: Any = weakref.ref(kind)

    def __deepcopy__(self, memo: object) -> _ClassReducer:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        kind = self.kind()
        added = _dump_fields(kind, _added_fields(kind))
        try:
            declared = _dump_fields(kind, declared_fields(kind))
        except ResourceError:  # a worker needs them only if its import misses the decorator
            declared = None
        token = _TOKEN.get(kind) or ""
        if not token and _is_declared(kind):
            token = f"declared {id(kind)}"
        descriptor_names = sorted(_descriptor_names(kind))
        is_faithful = bool(_IS_FAITHFUL.get(kind))
        args = (_original_class(kind), token, added, declared, descriptor_names, is_faithful)
        return load_adopted_class, args


@stored
def load_adopted_class(
    base: type,
    token: str,
    added: bytes,
    declared: bytes | None,
    descriptor_names: list[str],
    is_faithful: bool,
) -> type:
    kind = _subclasses.get((id(base), token))
    if _is_declared(base) and not added:
        kind = base
        # A class that cloudpickle has stored by value lacks each field with the name of a slot.
        fields = declared_fields(base)
        _install(base, {name: fields[name] for name in fields if not hasattr(base, name)})
    elif kind is None and _is_declared(base):
        kind = _subclass(base, _load_fields(added), token)
    elif kind is None:
        if declared is None:
            raise ResourceError(
                f"The fields that were declared on {base.__name__} could not be pickled, and this "
                "process has not declared them. Call lazyres.declare where the class is defined."
            )
        kind = _subclass(base, {**_load_fields(declared), **_load_fields(added)}, token)
    for name in descriptor_names:
        install_descriptor(kind, name)
    if is_faithful:
        ensure_faithful(kind)
    return kind


def _dump_fields(kind: type, fields: Fields) -> bytes:
    import cloudpickle

    if not fields:
        return b""
    advice = "A factory should reach what it needs through `self`, not capture it."
    if id(kind) in _being_dumped.get():
        raise ResourceError(f"A field of {kind.__name__} has captured the dataset. {advice}")
    outer = _being_dumped.set((*_being_dumped.get(), id(kind)))
    try:
        return bytes(cloudpickle.dumps(fields))
    except ResourceError:
        raise
    except Exception as error:
        names = f"{kind.__name__} ({', '.join(fields)})"
        message = f"The fields of {names} cannot be pickled: {error}. {advice}"
        raise ResourceError(message) from error
    finally:
        _being_dumped.reset(outer)


def _load_fields(data: bytes) -> Fields:
    return pickle.loads(data) if data else {}
