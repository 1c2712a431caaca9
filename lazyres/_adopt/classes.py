"""Moving an object to its adopted class, and taking both to a process that never called `adopt`.

These two depend on each other. An adopted class pickles through `_reduce`, which first adopts the
handles that were opened late, and that may move further objects to adopted classes.
"""

from __future__ import annotations

import contextlib
import copyreg
import pickle
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from lazyres._adopt import attributes as subclass
from lazyres._adopt.attributes import (
    DECLARED,
    TOKEN,
    Attribute,
    Fields,
    declared_fields,
    discard,
    install_descriptor,
    is_declared,
)
from lazyres._adopt.methods import (
    HOOKS,
    PickledState,
    install_hooks,
    is_hooked,
    note_init,
    replace_handles,
    unhooked,
)
from lazyres._adopt.placeholders import LazyHandle, resolve, suppress_opening
from lazyres._adopt.planner import Edits, Planner
from lazyres._fields.factory import Opener
from lazyres._fields.field import fields_of
from lazyres._fields.resource import LazyResource
from lazyres._fields.state import FieldState, UnsetField
from lazyres._fields.version_log import give_log
from lazyres._loader.mixin import make_faithful
from lazyres._objects.walk import stored_attributes
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import current_process
from lazyres._stored import stored

_subclasses: weakref.WeakValueDictionary[tuple[int, str], type] = weakref.WeakValueDictionary()
_reducers: weakref.WeakKeyDictionary[type, ClassReducer] = weakref.WeakKeyDictionary()
# The objects that `adopt` was called on, and their copies. By id: a dataclass has no hash.
watched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_FAITHFUL = "_lazyres_is_faithful"


def declare_on(kind: type, fields: Fields) -> None:
    setattr(kind, DECLARED, {**vars(kind).get(DECLARED, {}), **fields})
    _install_fields(kind, fields)
    set_faithful(kind)


def set_faithful(kind: type) -> None:
    if _FAITHFUL not in vars(kind):
        setattr(kind, _FAITHFUL, True)
        only_base = subclass.original_class(kind) if TOKEN in vars(kind) else None
        make_faithful(kind, only_base)


def _install_fields(kind: type, fields: Fields) -> type:
    for name, field in fields.items():
        setattr(kind, name, field)
    install_hooks(kind, dispatch_pickling)
    return kind


def _adopted_class(kind: type, fields: Fields) -> type:
    """The class for an instance of `kind`, adopted before or not, that gains these fields."""
    if not fields:
        is_ready = TOKEN in vars(kind) or is_declared(kind)
        return _install_fields(kind, {}) if is_ready else _subclass(kind, {}, "")
    added = {**subclass.added_fields(kind), **fields}
    new = _subclass(subclass.original_class(kind), added, uuid.uuid4().hex)
    for name in _covered(kind) - set(added):
        install_descriptor(new, name)
    return new


def _covered(kind: type) -> set[str]:
    return {name for name, _ in fields_of(kind) if type(getattr(kind, name)) is Attribute}


def _subclass(base: type, fields: Fields, token: str) -> type:
    if (kind := _subclasses.get((id(base), token))) is None:
        kind = _install_fields(subclass.new_subclass(base, fields, token), fields)
        copyreg.pickle(type(kind), lambda kind: _class_reducer(kind).__reduce__())
        kind = _subclasses.setdefault((id(base), token), kind)
    return kind


def apply(edits: Edits, root: object = None, fields: Fields | None = None) -> None:
    """Make a planner's edits, and give `root` these fields."""
    # Every class is made before any object is changed, since a metaclass may refuse.
    kinds = [_adopted_class(type(o), fields if fields and o is root else {}) for o, _ in edits]
    for kind, (owner, attributes) in zip(kinds, edits, strict=True):
        _change_class(owner, kind)
        for name, item in attributes.items():
            install_descriptor(kind, name)
            object.__setattr__(owner, name, item)


def _change_class(owner: Any, kind: type) -> None:
    """Move `owner` to an adopted class. What it holds under a field's name serves this process."""
    previous = type(owner)
    if not is_hooked(previous) or is_declared(previous):
        note_init(owner, current_process())
    if previous is kind:
        return
    attributes, values = stored_attributes(owner), {}
    for name, field in subclass.added_fields(kind).items():
        if (old := getattr(previous, name, None)) is field:
            continue
        item = attributes.get(name)
        if isinstance(old, LazyResource) and (held := old.current(owner)):
            values[name] = held.value
        elif type(item) not in (FieldState, UnsetField) and (
            type(item) is not LazyHandle or item.open_values()
        ):
            values[name] = resolve(item)
        discard(owner, name)
    object.__setattr__(owner, "__class__", kind)
    for name, value in values.items():
        field = getattr(kind, name)
        if value is not None and isinstance(field, LazyResource):
            field.stand_in(owner, value)


def give_logs(owner: object) -> None:
    """As a field in a class body does for each new instance."""
    for name, field in fields_of(type(owner)):
        if isinstance(field.factory, Opener):
            give_log(owner, name)


def watch(owner: object) -> None:
    with contextlib.suppress(TypeError):  # no weak references
        watched[id(owner)] = owner


@stored
def dispatch_pickling(
    kind: type, name: str, own: Any, owner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    inner = unhooked(kind, name, own, owner)
    if type(owner) is not kind:  # a subclass has hooks of its own
        return inner(*args, **kwargs)
    return HOOKS.get(name, _reduce)(owner, inner, *args, **kwargs)


def _reduce(owner: Any, inner: Callable[[int], Any], protocol: int) -> Any:
    """The hook for `__reduce_ex__`. It first adopts what `owner` has opened since `adopt`."""
    if is_watched := id(owner) in watched or not type(owner).__weakrefoffset__:
        apply(Planner(shallow=True).run(owner).edits)
    with suppress_opening("pickling"):
        reduced = inner(max(protocol, 2))
    if isinstance(reduced, str):
        return reduced
    function, args, *rest = reduced
    state, kind = rest.pop(0) if rest else None, _class_reducer(type(owner))
    call = [kind if p is type(owner) else replace_handles(owner, p, 0) for p in (function, *args)]
    if state is not None and not any(rest[2:]):  # else the class has its own way to set it
        state = PickledState.of(owner, state)
        if is_watched and is_pickling_for_worker():
            from lazyres._objects.pickling import with_lambdas

            state.state = with_lambdas(state.state, owner)
    return rebuild_adopted, (kind, is_watched, *call), state, *rest


@stored
def rebuild_adopted(kind: Any, is_watched: bool, *call: Any) -> Any:
    # `copy` does not pickle the arguments, so there a `ClassReducer` arrives as itself.
    parts = (part.kind() if type(part) is ClassReducer else resolve(part) for part in (kind, *call))
    kind, function, *args = parts
    owner = function(*args)
    if type(owner) is subclass.original_class(kind):  # from the class's own `__reduce__`
        _change_class(owner, kind)
    ran_init = function not in (vars(copyreg)["__newobj__"], vars(copyreg)["__newobj_ex__"])
    note_init(owner, current_process() if ran_init else None)
    if is_watched:
        watch(owner)
    return owner


def _class_reducer(kind: type) -> ClassReducer:
    """One for each class, so that a pickle of many instances has it once."""
    return _reducers.get(kind) or _reducers.setdefault(kind, ClassReducer(kind))


class ClassReducer:
    """Unpickles as an adopted class, which cannot be imported by its name."""

    def __init__(self, kind: type) -> None:
        self.kind: Any = weakref.ref(kind)

    def __deepcopy__(self, memo: Any) -> ClassReducer:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        kind = self.kind()
        added = subclass.dump_fields(kind, subclass.added_fields(kind))
        try:
            # Needed only if the worker's import of the class does not reach the decorator.
            spare = subclass.dump_fields(kind, declared_fields(kind))
        except ResourceError:
            spare = None
        token = vars(kind).get(TOKEN) or (f"declared {id(kind)}" if is_declared(kind) else "")
        details = (token, added, spare, sorted(_covered(kind)), _FAITHFUL in vars(kind))
        return load_adopted_class, (subclass.original_class(kind), *details)


@stored
def load_adopted_class(
    base: type, token: str, added: bytes, spare: bytes | None, covered: list[str], faithful: bool
) -> type:
    if is_declared(base) and not added:
        # cloudpickle leaves out whatever has the name of a slot.
        kind = _install_fields(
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
        fields = dict(item for part in parts if part for item in pickle.loads(part).items())
        kind = _subclass(base, fields, token)
    for name in covered:
        install_descriptor(kind, name)
    if faithful:
        set_faithful(kind)
    return kind
