"""`Field`, the base of `LazyResource` and `Pool`: its name, its state on each owner, its builds.

A build keeps to the versions of the files that the parent or another worker has opened, and a
change that running workers would miss is refused.
"""

from __future__ import annotations

import functools
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from lazyres._fields.factory import BuildContext, Opener, run_factory
from lazyres._fields.running_workers import require_no_workers
from lazyres._fields.secrets import function_for_pickle
from lazyres._fields.state import (
    AssignedData,
    FieldState,
    FieldValue,
    assignment_key,
    new_state,
    storage_of,
)
from lazyres._fields.version_log import (
    VersionLog,
    built_at,
    give_log,
    give_logs_to_instances,
    log_key,
    new_version_log,
)
from lazyres._objects.bases import FieldBase
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.sample import current_sample
from lazyres._runtime.scopes import Scope, current_process, in_thread_worker
from lazyres._runtime.waits import notice_built

# A property calls its getter faster than Python calls `__get__`. Type checkers would take any
# property for an untyped one, so they are not told.
if TYPE_CHECKING:
    _Descriptor = object
else:
    _Descriptor = property

#: The methods through which a loader reads a dataset's samples.
LOADING_METHODS = frozenset({"__getitem__", "__getitems__", "__iter__", "__next__"})

_NOT_THE_VALUE = (
    "This is a lazyres field, not its value, so it {}. Declare it in the class body (not on "
    "`self`), and read it from an instance."
)


class Field(FieldBase, _Descriptor):
    """A class attribute whose values are built by `factory`, where they are used."""

    def __init__(self, factory: Callable[..., Any], close: Callable[[Any], object] | None) -> None:
        if close is not None and not callable(close):
            raise TypeError(f"close must be a function that takes the value, not {close!r}.")
        self.factory = factory
        self.closer = close
        self.name = ""
        self._bind()

    def _accessors(self) -> tuple[Callable[..., Any] | None, ...]:
        """Return the property's getter, setter and deleter, for the field's current name."""
        raise NotImplementedError

    def _bind(self) -> None:
        super().__init__(*self._accessors())
        self.__doc__ = getattr(self.factory, "__doc__", None)

    def __set_name__(self, kind: type, name: str) -> None:
        if self.name not in ("", name):
            raise TypeError(
                f"One field cannot be both `{self.name}` and `{name}`. Declare a field for each."
            )
        self.name = name
        self._bind()
        _drop_annotation(kind, name)
        if isinstance(self.factory, Opener):
            give_logs_to_instances(kind, name)

    def named(self, name: str) -> Field:
        """Return a copy of this field that is for the attribute `name`."""
        twin = self.__copy__()
        twin.name = name
        twin._bind()
        return twin

    def __copy__(self) -> Field:
        twin = type(self).__new__(type(self))
        state = dict(vars(self))
        if isinstance(self.factory, types.MethodType) and self.factory.__self__ is self:
            state["factory"] = types.MethodType(self.factory.__func__, twin)
        twin.__setstate__(state)
        return twin

    def __deepcopy__(self, memo: object) -> Field:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        # A class that was defined in a notebook travels by value, with its fields.
        state = dict(vars(self))
        if not is_pickling_for_worker():
            state["factory"] = function_for_pickle(self.factory)
        return type(self).__new__, (type(self),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind()

    def __repr__(self) -> str:
        return f"<lazyres field {self.name or '(unnamed)'}>"

    if not TYPE_CHECKING:  # or type checkers would let any misuse of a field pass

        def __getattr__(self, name):
            raise AttributeError(_NOT_THE_VALUE.format(f"has no {name!r}"))

        def __getitem__(self, key):
            raise TypeError(_NOT_THE_VALUE.format("cannot be indexed"))

        __iter__ = None  # or `__getitem__` would make a field iterable

    def label(self, owner: object) -> str:
        """Return what messages call this field."""
        return f"{type(owner).__name__}.{self.name}"

    def state(self, owner: object) -> FieldState:
        state = self.find_state(owner)
        if state is None:
            with current_process().lock:  # racing threads must end up with the same state
                state = self.find_state(owner) or new_state(owner, self, self._key(owner))
        return state

    def find_state(self, owner: object) -> FieldState | None:
        """Return the owner's own state. One that came with a shallow copy or a fork is not."""
        owner_dict = storage_of(owner)
        state = owner_dict.get(self.name)
        if type(state) is not FieldState or state.field is not self:
            state = owner_dict.get(self._key(owner))
        if type(state) is not FieldState or state.field is not self:
            return None
        if state.owner_dict is not owner_dict or state.process is not current_process():
            return None
        return state

    def _key(self, owner: object) -> str:
        """Return the state's key in the owner's dict: the name, unless a subclass overrides it."""
        if not self.name:
            self._find_own_name(type(owner))
        for depth, kind in enumerate(type(owner).__mro__):
            if vars(kind).get(self.name) is self:
                is_visible = getattr(type(owner), self.name) is self
                return self.name if is_visible else f"{self.name}@{depth}"
        raise ResourceError(f"{self!r} is not declared on {type(owner).__name__}.")

    def _find_own_name(self, kind: type) -> None:
        """Call `__set_name__` for a field that was attached with `setattr`, which does not."""
        for base in kind.__mro__:
            for name, attribute in list(vars(base).items()):
                if attribute is self:
                    self.__set_name__(base, name)

    def states(self, owner: object) -> list[FieldState]:
        """Return the states that `stats` counts. An adopted attribute has one for each handle."""
        state = self.find_state(owner)
        return [] if state is None else [state]

    def states_to_close(self, owner: object) -> list[FieldState]:
        """Return the states that `close` empties. An adopted attribute overrides this."""
        return self.states(owner)

    def is_open(self, state: FieldState) -> bool:
        return any(entry.current is not None for _, entry in state.all_entries())

    def _build(
        self,
        owner: object,
        scope: Scope,
        label: str,
        *arguments: Any,
        is_sole_user: Callable[[], bool] | None = None,
    ) -> FieldValue:
        """Call the factory with these arguments, and record the build in the owner's state."""
        started = time.perf_counter()
        state = self.state(owner)
        known = state.versions
        log = state.owner_dict.get(log_key(self.name))
        logged = {} if log is None else log.read()
        run = functools.partial(run_factory, self.factory, arguments, self.closer, scope, label)
        context = BuildContext(logged | known, built_at(owner, log), is_sole_user)
        held, versions = _build_until_agreed(run, context, log)

        if _workers_may_have_other_files(owner, state, logged, versions):
            try:
                require_no_workers(owner, f"The file of {label} has changed")
            except ResourceError:
                held.release()
                raise
            state.last_versions = {}
        with state.process.lock:
            # A thread worker's versions end with it, and a `close` during the build discards them.
            if not in_thread_worker() and state.versions is known:
                state.versions = versions
            state.builds += 1
            state.build_seconds += time.perf_counter() - started
        notice_built(held.value)
        return held

    def forget_versions(self, owner: object) -> None:
        """Let the next build open the files as they are then."""
        storage = storage_of(owner)
        log = storage.get(log_key(self.name))
        # If a sample asks for this, each worker does the same, and there is nothing to agree on.
        is_by_sample = is_loading(owner)
        # `find_state` would miss the parent's state in a worker that has built nothing yet.
        if log is not None or type(storage.get(self._key(owner))) is FieldState:
            state = self.state(owner)
            if is_by_sample:
                state.last_versions = {}
            else:
                logged = {} if log is None else log.read()
                state.last_versions = (logged | state.versions) or state.last_versions
            state.versions = {}
        if log is not None:
            storage[log_key(self.name)] = new_version_log(has_file=not is_by_sample)
        elif isinstance(self.factory, Opener):
            give_log(owner, self.name)

    def reset(self, owner: object) -> None:
        """Do what `close` does besides releasing values. Assigned data stays, as attributes do."""
        self.forget_versions(owner)
        storage = storage_of(owner)
        key = assignment_key(self._key(owner))
        if type(storage.get(key)) is not AssignedData:
            storage.pop(key, None)


def fields_of(kind: type) -> Iterator[tuple[str, Field]]:
    """Yield every field of a class with its name, subclasses first, and overridden ones too."""
    for base in kind.__mro__:
        for name, attribute in list(vars(base).items()):
            if issubclass(type(attribute), Field):
                yield name, attribute


def _drop_annotation(kind: Any, name: str) -> None:
    """Keep a dataclass from passing the field's value to `__init__`, `repr` and `replace`."""
    vars(kind).get("__annotations__", {}).pop(name, None)
    # From Python 3.14, a function computes the annotations when they are first needed.
    if sys.version_info >= (3, 14) and kind.__annotate__ is not None:
        from annotationlib import call_annotate_function

        annotate = kind.__annotate__

        def annotate_others(format: Any) -> dict[str, Any]:
            annotations = call_annotate_function(annotate, format, owner=kind)
            return {key: value for key, value in annotations.items() if key != name}

        kind.__annotate__ = annotate_others


def _build_until_agreed(
    run: Callable[[BuildContext], FieldValue], context: BuildContext, log: VersionLog | None
) -> tuple[FieldValue, dict[str, Any]]:
    """Return a value, and its versions, that no other worker's entry in the log contradicts."""
    while True:
        expected = dict(context.versions)
        held = run(context)
        versions = context.versions
        opened = {place: version for place, version in versions.items() if place not in expected}
        if log is None or not opened:
            return held, versions
        agreed = log.add(opened)
        if opened.items() <= agreed.items():
            return held, versions
        held.release()  # another worker was first, and has another version
        context = context._replace(versions=agreed | expected)


def _workers_may_have_other_files(
    owner: object, state: FieldState, logged: dict[str, Any], versions: dict[str, Any]
) -> bool:
    """Whether a build that has opened `versions` differs from what earlier workers have read."""
    # Only workers have used the field so far, and this process's first value is of another file.
    is_first_build = state.builds == 0
    if is_first_build and logged and versions.keys() - logged.keys() and not is_loading(owner):
        return True
    last = state.last_versions
    return any(last[place] != versions[place] for place in last.keys() & versions.keys())


def is_loading(owner: object = None) -> bool:
    """Whether this code runs for a sample of `owner`, or without one, of any dataset."""
    if current_sample() is not None:
        return True
    if owner is None:
        return any(frame.f_code.co_name in LOADING_METHODS for frame in _calling_frames())
    return not LOADING_METHODS.isdisjoint(running_methods(owner))


def running_methods(owner: object) -> set[str]:
    """Return the names of the owner's methods that this thread is in."""
    names = set()
    for frame in _calling_frames():
        code = frame.f_code
        is_method = code.co_argcount > 0 and hasattr(type(owner), code.co_name)
        if is_method and frame.f_locals.get(code.co_varnames[0]) is owner:
            names.add(code.co_name)
    return names


def _calling_frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
