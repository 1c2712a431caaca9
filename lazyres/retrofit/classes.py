"""The class of an adopted object, and how it reaches a process where nobody called `adopt`.

`declare` equips the class itself. `adopt` must leave other instances alone, so it makes a subclass
that has the same name and layout.
"""

from __future__ import annotations

import copy
import copyreg
import functools
import inspect
import pickle
import uuid
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from lazyres.core.errors import ResourceError
from lazyres.core.faithful import raise_faithfully
from lazyres.core.field import Field, fields_of
from lazyres.core.resource import LazyResource
from lazyres.loading.mixin import make_faithful, note_sample
from lazyres.retrofit.attributes import Attribute, cover
from lazyres.retrofit.hooks import install_hooks
from lazyres.retrofit.quiet import QuietResource

Fields = Mapping[str, Field]

# Attributes of a class: the fields that `declare` gave it, those that `adopt` gave a subclass,
# and what tells one such subclass from another.
_DECLARED, _ADDED, _TOKEN, _FAITHFUL = (
    f"_lazyres_{name}" for name in ("declared", "added", "token", "is_faithful")
)

_subclasses: weakref.WeakValueDictionary[tuple[int, str], type] = weakref.WeakValueDictionary()
_blueprints: weakref.WeakKeyDictionary[type, Blueprint] = weakref.WeakKeyDictionary()
_dumping: ContextVar[tuple[int, ...]] = ContextVar("lazyres_dumping", default=())


def own_fields(fields: Mapping[str, Any]) -> dict[str, Field]:
    """Copies of the user's fields, which may then be given again under other names."""
    copies: dict[str, Field] = {}
    for name, field in fields.items():
        if not issubclass(type(field), Field):
            raise TypeError(
                f"{name}= must be a field, not a {type(field).__name__}. Write it as "
                f"{name}=lazyres.LazyResource(lambda self: ...)."
            )
        if type(field) is LazyResource:
            copies[name] = QuietResource(field.factory, close=field.closer, per=field.per)
        else:
            copies[name] = copy.deepcopy(field, {id(v): v for v in _plain_parts(field)})
        copies[name].name = name
        copies[name]._bind()
    return copies


def _plain_parts(field: Field) -> list[Any]:
    """All that a field holds but its own bound methods, which must be bound to the copy."""
    return [part for part in vars(field).values() if getattr(part, "__self__", None) is not field]


def is_declared(kind: type) -> bool:
    return hasattr(kind, _DECLARED)


def original_class(kind: type) -> type:
    return kind.__bases__[0] if _TOKEN in vars(kind) else kind


def declared_fields(kind: type) -> dict[str, Field]:
    layers = (vars(base).get(_DECLARED, {}) for base in reversed(kind.__mro__))
    return {name: field for layer in layers for name, field in layer.items()}


def added_fields(kind: type) -> dict[str, Field]:
    return dict(vars(kind).get(_ADDED, {}))


def declare_on(kind: type, fields: Fields) -> None:
    setattr(kind, _DECLARED, {**vars(kind).get(_DECLARED, {}), **fields})
    _equip(kind, fields)
    set_faithful(kind)


def set_faithful(kind: type) -> None:
    if _FAITHFUL not in vars(kind):
        setattr(kind, _FAITHFUL, True)
        if _TOKEN in vars(kind) and (getitem := _quick_getitem(original_class(kind))):
            type.__setattr__(kind, "__getitem__", getitem)
        make_faithful(kind)


def _quick_getitem(base: Any) -> Any:
    """`make_faithful`'s wrapper for the usual signature, at a fifth of the general one's cost."""
    method = inspect.getattr_static(base, "__getitem__", None)
    if not inspect.isfunction(method) or hasattr(method, "_lazyres_faithful"):
        return None
    spec = inspect.getfullargspec(method)
    if len(spec.args) != 2 or spec.varargs or spec.varkw or spec.defaults or spec.kwonlyargs:
        return None

    def __getitem__(self: Any, index: Any) -> Any:
        try:
            return base.__getitem__(self, index)
        except Exception as error:
            note_sample(error, self, index)
            raise_faithfully(error)

    # A retry may call it by keyword: `self.__getitem__(idx=other)`.
    names = ("self", spec.args[1], "error")
    __getitem__.__code__ = __getitem__.__code__.replace(co_varnames=names)
    vars(__getitem__)["_lazyres_faithful"] = True
    return functools.wraps(method)(__getitem__)


def _equip(kind: type, fields: Fields) -> type:
    for name, field in fields.items():
        setattr(kind, name, field)
    install_hooks(kind)
    return kind


def adopted_class(kind: type, fields: Fields) -> type:
    """The class for an instance of `kind`, adopted before or not, that gains these fields."""
    if not fields:
        is_ready = _TOKEN in vars(kind) or is_declared(kind)
        return _equip(kind, {}) if is_ready else _subclass(kind, {}, "")
    added = {**added_fields(kind), **fields}
    subclass = _subclass(original_class(kind), added, uuid.uuid4().hex)
    for name in _covered(kind) - set(added):
        cover(subclass, name)
    return subclass


def _covered(kind: type) -> set[str]:
    return {name for name, _ in fields_of(kind) if type(getattr(kind, name)) is Attribute}


class _Unannounced:
    """Comes before the user's class, whose `__init_subclass__` may register each subclass."""

    __slots__ = ()

    def __init_subclass__(cls, **_: Any) -> None:
        pass


# The user's code may loop over `self.__slots__`, and must find its own.
delattr(_Unannounced, "__slots__")


@functools.cache
def _metaclass(base: Any) -> Any:
    # As a base class `_Unannounced` would change the layout, and `__class__` could not be set.
    def mro(kind: type) -> list[type]:
        order = base.mro(kind)
        return order if _Unannounced in order else [kind, _Unannounced, *order[1:]]

    meta = type(base.__name__, (base,), {"mro": mro})
    copyreg.pickle(meta, lambda kind: blueprint(kind).__reduce__())
    return meta


def _subclass(base: type, fields: Fields, token: str) -> type:
    if (kind := _subclasses.get((id(base), token))) is None:
        names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        namespace = {**names, "__slots__": (), _ADDED: dict(fields), _TOKEN: token}
        kind = _metaclass(type(base))(base.__name__, (base,), namespace)
        delattr(kind, "__slots__")
        kind = _subclasses.setdefault((id(base), token), _equip(kind, fields))
    return kind


def blueprint(kind: type) -> Blueprint:
    """One for each class, so that a pickle of many instances has it once."""
    return _blueprints.get(kind) or _blueprints.setdefault(kind, Blueprint(kind))


class Blueprint:
    """Unpickles as an adopted class, which cannot be imported by its name."""

    def __init__(self, kind: type) -> None:
        self.kind: Any = weakref.ref(kind)

    def __deepcopy__(self, memo: Any) -> Blueprint:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        kind = self.kind()
        added = _dump(kind, added_fields(kind))
        try:
            # Needed only if the worker's import of the class does not reach the decorator.
            spare = _dump(kind, declared_fields(kind))
        except ResourceError:
            spare = None
        token = vars(kind).get(_TOKEN) or (f"declared {id(kind)}" if is_declared(kind) else "")
        details = (token, added, spare, sorted(_covered(kind)), _FAITHFUL in vars(kind))
        return _load_class, (original_class(kind), *details)


def _dump(kind: type, fields: Fields) -> bytes | None:
    import cloudpickle

    if not fields:
        return b""
    advice = "A factory should reach what it needs through `self`, not capture it."
    if id(kind) in _dumping.get():
        raise ResourceError(f"A field of {kind.__name__} has captured the dataset. {advice}")
    token = _dumping.set((*_dumping.get(), id(kind)))
    try:
        return bytes(cloudpickle.dumps(fields))
    except ResourceError:
        raise
    except Exception as error:
        names = f"{kind.__name__} ({', '.join(fields)})"
        raise ResourceError(
            f"The fields of {names} cannot be pickled: {error}. {advice}"
        ) from error
    finally:
        _dumping.reset(token)


def _load_class(
    base: type, token: str, added: bytes, spare: bytes | None, covered: list[str], faithful: bool
) -> type:
    if is_declared(base) and not added:
        # cloudpickle leaves out whatever has the name of a slot.
        kind = _equip(
            base, {n: f for n, f in declared_fields(base).items() if not hasattr(base, n)}
        )
    elif (known := _subclasses.get((id(base), token))) is not None:
        kind = known
    elif spare is None and not is_declared(base):
        raise ResourceError(
            f"The fields that were declared on {base.__name__} could not be pickled, and this "
            "process has not declared them. Call lazyres.declare where the class is defined."
        )
    else:
        parts = [added] if is_declared(base) else [spare, added]
        fields = {
            name: field for part in parts if part for name, field in pickle.loads(part).items()
        }
        kind = _subclass(base, fields, token)
    for name in covered:
        cover(kind, name)
    if faithful:
        set_faithful(kind)
    return kind
