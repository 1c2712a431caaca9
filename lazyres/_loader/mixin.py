"""`LazyMixin`: pickling without field values, and faithful errors from a dataset's methods."""

import functools
import inspect
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from lazyres._fields.state import belongs_in_pickle
from lazyres._loader.shard import distributed_marker
from lazyres._runtime.errors import add_note, raise_faithfully
from lazyres._runtime.scopes import worker_info
from lazyres._stored import public, stored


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
        state = inherited() if inherited else getattr(self, "__dict__", None) or None
        if state is not None and type(state) is not dict:
            return state
        # Always a dict, so that an override can go on to edit it.
        kept = {name: value for name, value in (state or {}).items() if belongs_in_pickle(value)}
        return {**kept, **distributed_marker()} if hasattr(type(self), "__iter__") else kept


def make_faithful(cls: Any) -> None:
    """Wrap the methods through which a loader reads `cls`, those that it inherits too."""
    for name, wrap in _WRAPPERS.items():
        method = inspect.getattr_static(cls, name, None)
        if not callable(method) or hasattr(method, "_lazyres_faithful"):
            continue
        if name not in vars(cls) or not inspect.isfunction(method):
            method = _late_bound(cls, name, method)
        wrapper = functools.wraps(method)(wrap(method))
        vars(wrapper)["_lazyres_faithful"] = True
        setattr(cls, name, wrapper)


def _late_bound(cls: Any, name: str, method: Any) -> Callable[..., Any]:
    """`method` as a plain function. An inherited one goes through `super`, to respect the MRO."""
    own = name in vars(cls)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not own:
            return getattr(super(cls, self), name)(*args, **kwargs)
        bound = method.__get__(self, type(self)) if hasattr(method, "__get__") else method
        return bound(*args, **kwargs)

    vars(call)["__isabstractmethod__"] = getattr(method, "__isabstractmethod__", False)
    call.__name__, call.__doc__ = name, method.__doc__
    return call


@stored
def note_sample(error: BaseException, dataset: object, index: object) -> None:
    add_note(error, f"while loading sample {reprlib.repr(index)} of {type(dataset).__name__}")


def _indexing(method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if len(args) == 1 and not kwargs:  # unpacking would be a tenth of a local row's time
                return method(self, args[0])
            return method(self, *args, **kwargs)
        except Exception as error:
            note_sample(error, self, next(iter((*args, *kwargs.values())), None))
            raise_faithfully(error)

    return wrapper


def _calling(method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except StopIteration:
            raise
        except Exception as error:
            raise_faithfully(error)

    return wrapper


def _iterating(method: Callable[..., Any]) -> Callable[..., Any]:
    start = _calling(method)

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        iterator = start(self, *args, **kwargs)
        # torchdata checkpoints an iterator through its `state_dict`, so that one must stay itself.
        if iterator is self or worker_info() is None or hasattr(iterator, "state_dict"):
            return iterator
        return _stream(self, iterator)

    return wrapper


def _stream(dataset: object, iterator: Iterator[Any]) -> Iterator[Any]:
    position = 0
    try:
        for item in iterator:
            yield item
            position += 1
    except Exception as error:
        add_note(error, f"while loading item {position} of this worker's {type(dataset).__name__}")
        raise_faithfully(error)


_WRAPPERS = {
    "__getitem__": _indexing,
    "__getitems__": _calling,
    "__iter__": _iterating,
    "__next__": _calling,
}
