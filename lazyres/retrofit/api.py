"""`adopt` for an instance and `declare` for a class."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from lazyres.core.field import Field
from lazyres.core.resource import LazyResource
from lazyres.retrofit import classes
from lazyres.retrofit.adoption import adopt_instance
from lazyres.retrofit.handles import recipe_for
from lazyres.retrofit.no_open import NoOpenResource
from lazyres.retrofit.stand_in import PerWorker
from lazyres.system.private.python import can_subclass

T = TypeVar("T")
C = TypeVar("C", bound=type)


def adopt(dataset: T, /, **fields: Field) -> T:
    """Make an existing dataset safe for workers, and return the same object.

        lazyres.adopt(dataset, labels=lazyres.pickle_dict("labels.pkl"))

    Each worker reopens its read-only files and builds its own value of each of `fields`. This
    process keeps the handles that it has. A handle that cannot be reopened exactly is a
    `ResourceError` that shows the field to declare, and then nothing is changed.
    """
    target: Any = dataset
    while hasattr(type(target), "_lazyres_inner"):
        target = target._lazyres_inner
    kind = type(target)
    if issubclass(kind, type):
        raise TypeError(
            f"adopt takes an instance. For a class: lazyres.declare({target.__name__})."
        )
    if recipe_for(kind) or not can_subclass(kind):
        raise TypeError(
            f"A {kind.__name__} cannot be adopted itself. Adopt the dataset that holds it."
        )
    adopt_instance(target, _own_fields(fields))
    return dataset


@overload
def declare(cls: C, /, **fields: Field) -> C: ...
@overload
def declare(**fields: Field) -> Callable[[C], C]: ...
def declare(cls: Any = None, /, **fields: Field) -> Any:
    """A class decorator that adds `fields`, and adopts each instance when `__init__` returns.

        @lazyres.declare(client=lazyres.s3_client())
        class Photos(torch.utils.data.Dataset): ...

    What `__init__` assigns to a declared name serves that process; workers build their own. For a
    class that you cannot edit, pass it as `cls`.
    """
    own = _own_fields(fields)
    if cls is None:
        return functools.partial(declare, **fields)
    if not isinstance(cls, type):
        raise TypeError("declare takes a class. For an instance: lazyres.adopt(dataset).")
    if not hasattr(vars(cls).get("__init__"), "_lazyres_adopts"):
        type.__setattr__(cls, "__init__", _adopting_init(cls))
    classes.declare_on(cls, own)
    return cls


def _own_fields(fields: Mapping[str, Any]) -> dict[str, Field]:
    """Copies of the user's fields, which may then be given again under other names."""
    copies: dict[str, Field] = {}
    for name, field in fields.items():
        if type(field) is PerWorker:
            field = field._lazyres_field
        if not issubclass(type(field), Field):
            raise TypeError(
                f"{name}= must be a field, not a {type(field).__name__}. Write it as "
                f"{name}=lazyres.LazyResource(lambda self: ...)."
            )
        if type(field) is LazyResource:
            copies[name] = NoOpenResource(field.factory, close=field.closer, per=field.per)
        else:
            copies[name] = copy.copy(field)
        copies[name].name = name
        copies[name]._bind()
    return copies


def _adopting_init(cls: Any) -> Callable[..., None]:
    own, was_dataclass = vars(cls).get("__init__"), "__dataclass_fields__" in vars(cls)

    @functools.wraps(cls.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if own is None and not was_dataclass and "__dataclass_fields__" in vars(cls):
            # `dataclass` has found this method in the class, and so has not written its own.
            raise TypeError(f"On {cls.__name__}, put @lazyres.declare above @dataclass.")
        (super(cls, self).__init__ if own is None else own.__get__(self))(*args, **kwargs)
        adopt_instance(self, {}, decorated=True)

    vars(__init__)["_lazyres_adopts"] = True
    return __init__
