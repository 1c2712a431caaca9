"""`LazyMixin`, and the wrappers that make a dataset's methods raise faithful errors.

cloudpickle stores these wrappers by value with a user's class. So each of our functions that a
wrapper calls by name must be `@stored`.
"""

import functools
import inspect
import operator
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from lazyres._fields.state import belongs_in_pickle
from lazyres._loader.shard import distributed_marker
from lazyres._runtime.errors import add_note, raise_faithfully
from lazyres._runtime.scopes import worker_info
from lazyres._stored import public, stored

Method = Callable[..., Any]

#: The attribute that marks a function as one of the wrappers here.
_WRAPPER_MARK = "_lazyres_faithful"
# A constant, because `isolation` reads a wrapper's code with the dataset's. If the name stood in
# that code, it would count as a call of every `__getitem__` that the dataset holds.
_GETITEM = "__getitem__"


@public
class LazyMixin:
    """For any dataset class: an error in a worker arrives with its own type and attributes.

        class Lines(lazyres.LazyMixin, torch.utils.data.IterableDataset):
            store = lazyres.object_store("s3://my-bucket/text")

    That covers `__getitem__`, `__getitems__`, `__iter__` and `__next__`.
    """

    __slots__ = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        make_faithful(cls)

    def __getstate__(self) -> Any:
        inherited = getattr(super(), "__getstate__", None)  # `object` has one from Python 3.11
        state = getattr(self, "__dict__", None) if inherited is None else inherited()
        if state is None:
            state = {}  # so that an override can go on to edit the state
        if type(state) is not dict:
            return state
        kept = {name: value for name, value in state.items() if belongs_in_pickle(value)}
        if hasattr(type(self), "__iter__"):
            kept.update(distributed_marker())
        return kept


def make_faithful(cls: type, only_base: type | None = None) -> None:
    """Wrap the methods through which a loader reads `cls`, including those that it inherits.

    Pass `only_base` if no other class can come between `cls` and that base in any MRO. The wrapper
    of `__getitem__` can then do without `super()`, which adds 2% to a small sample.
    """
    if only_base is not None:
        inherited = inspect.getattr_static(only_base, _GETITEM, None)
        if inspect.isfunction(inherited) and not hasattr(inherited, _WRAPPER_MARK):
            _install(cls, _GETITEM, inherited, _wrap_getitem(inherited, only_base))

    wrappers: dict[str, Callable[[Method], Method]] = {
        "__getitem__": _wrap_getitem,
        "__getitems__": with_faithful_errors,
        "__iter__": _wrap_iter,
        "__next__": with_faithful_errors,
    }
    for name, wrap in wrappers.items():
        method = inspect.getattr_static(cls, name, None)
        if not callable(method) or hasattr(method, _WRAPPER_MARK):
            continue
        if name not in vars(cls) or not inspect.isfunction(method):
            method = _as_function(cls, name, method)
        _install(cls, name, method, wrap(method))


def _install(cls: type, name: str, method: Method, wrapper: Method) -> None:
    functools.update_wrapper(wrapper, method)
    setattr(wrapper, _WRAPPER_MARK, True)
    setattr(cls, name, wrapper)


def _as_function(cls: Any, name: str, method: Any) -> Method:
    """Return a plain function that calls `method`. It reaches an inherited one through `super`."""
    is_inherited = name not in vars(cls)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_inherited:
            return getattr(super(cls, self), name)(*args, **kwargs)
        bound = method.__get__(self, type(self)) if hasattr(method, "__get__") else method
        return bound(*args, **kwargs)

    call.__name__ = name
    call.__doc__ = method.__doc__
    vars(call)["__isabstractmethod__"] = getattr(method, "__isabstractmethod__", False)
    return call


def _wrap_getitem(method: Method, base: type | None = None) -> Method:
    """Return a `__getitem__` whose errors are faithful, and name the sample.

    With `base`, the method is looked up there at each call, so a later patch of `base` is seen.
    """
    if base is None and _takes_only_an_index(method):
        return _wrap_plain_getitem(method)

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        getitem = method if base is None else getattr(base, _GETITEM)
        try:
            if len(args) == 1 and not kwargs:  # unpacking would be a tenth of a local row's time
                return getitem(self, args[0])
            return getitem(self, *args, **kwargs)
        except Exception as error:
            arguments = [*args, *kwargs.values()]
            note_sample(error, self, arguments[0] if arguments else None)
            raise_faithfully(error)

    return wrapper


def _takes_only_an_index(method: Method) -> bool:
    if not inspect.isfunction(method) or method.__defaults__:
        return False
    code = method.__code__
    has_stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_argcount == 2 and not code.co_kwonlyargcount and not has_stars


def _wrap_plain_getitem(method: Method) -> Method:
    """Python runs `dataset[i]` much faster if the function has just these two parameters."""

    def wrapper(self: Any, index: Any) -> Any:
        try:
            return method(self, index)
        except Exception as error:
            note_sample(error, self, index)
            raise_faithfully(error)

    # The method's own names, for a call such as `super().__getitem__(idx=i)`.
    names = (*method.__code__.co_varnames[:2], *wrapper.__code__.co_varnames[2:])
    wrapper.__code__ = wrapper.__code__.replace(co_varnames=names)
    return wrapper


#: `read_sample(dataset, index)` is `dataset[index]` with a faithful error, for any dataset.
read_sample = _wrap_getitem(operator.getitem)


@stored
def note_sample(error: BaseException, dataset: object, index: object) -> None:
    add_note(error, f"while loading sample {reprlib.repr(index)} of {type(dataset).__name__}")


def with_faithful_errors(method: Method) -> Method:
    """Return `method` with faithful errors, except for the `StopIteration` that ends a stream."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except StopIteration:
            raise
        except Exception as error:
            raise_faithfully(error)

    return wrapper


def _wrap_iter(method: Method) -> Method:
    start = with_faithful_errors(method)

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        iterator = start(self, *args, **kwargs)
        # torchdata checkpoints an iterator through its `state_dict`, which a generator would hide.
        if iterator is self or worker_info() is None or hasattr(iterator, "state_dict"):
            return iterator
        return faithful_stream(self, iterator)

    return wrapper


@stored
def faithful_stream(dataset: object, iterator: Iterator[Any]) -> Iterator[Any]:
    """Yield the iterator's items. An error is faithful, and names the item's position."""
    position = 0
    try:
        for item in iterator:
            yield item
            position += 1
    except Exception as error:
        add_note(error, f"while loading item {position} of this worker's {type(dataset).__name__}")
        raise_faithfully(error)
