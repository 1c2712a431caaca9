"""What every field shares: its name, its state on each owner, `close` and `stats`."""

from __future__ import annotations

import collections
import itertools
import sys
import time
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lazyres._fields.assignments import AssignedData, assignment_key, is_loading, require_no_workers
from lazyres._fields.factory import Opener, build, renew_shared
from lazyres._fields.secrets import function_for_pickle
from lazyres._fields.state import (
    FieldState,
    build_versions,
    new_state,
    owner_built_at,
    release,
    run_finalizer,
    sole_user,
    storage_of,
)
from lazyres._fields.version_log import (
    VersionLog,
    built_at,
    give_log,
    give_logs_to_instances,
    log_key,
    new_log,
)
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.sample import current_sample
from lazyres._runtime.scopes import (
    ManagedValue,
    Scope,
    current_process,
    current_thread,
    current_worker,
    in_thread_worker,
    worker_id,
)
from lazyres._runtime.waits import notice_built
from lazyres._stored import public

# A property calls its getter faster than Python calls `__get__`. Type checkers would take any
# property for an untyped one, so they are not told.
if TYPE_CHECKING:
    _Descriptor = object
else:
    _Descriptor = property

_NOT_THE_VALUE = (
    "This is a lazyres field, not its value, so it {}. Declare it in the class body (not on "
    "`self`), and read it from an instance."
)


@public
class FieldStats(NamedTuple):
    """What one field of one owner has done in this process.

        print(lazyres.stats(dataset)["file"].builds)

    It has `builds`, their total `build_seconds`, whether a value `is_open`, and the `worker_id`,
    which is None outside a worker.
    """

    builds: int
    build_seconds: float
    is_open: bool
    worker_id: int | None


def _drop_annotation(owner: Any, name: str) -> None:
    """It would make a dataclass pass the field's value to `__init__`, `repr` and `replace`."""
    vars(owner).get("__annotations__", {}).pop(name, None)
    if sys.version_info >= (3, 14) and (annotate := owner.__annotate__):
        from annotationlib import call_annotate_function

        def without_it(format: Any) -> dict[str, Any]:
            found = call_annotate_function(annotate, format, owner=owner)
            return {key: value for key, value in found.items() if key != name}

        owner.__annotate__ = without_it


def _differ(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return any(old[place] != new[place] for place in old.keys() & new.keys())


def _is_elsewhere(logged: dict[str, Any], versions: dict[str, Any], state: FieldState) -> bool:
    """Whether this process's first value is of another file than workers have opened."""
    return bool(logged) and state.builds == 0 and not versions.keys() <= logged.keys()


class Field(_Descriptor):
    """A class attribute whose values are built by `factory`, where they are used."""

    def __init__(self, factory: Callable[..., Any], close: Callable[[Any], object] | None) -> None:
        if close is not None and not callable(close):
            raise TypeError(f"close must be a function that takes the value, not {close!r}.")
        self.factory, self.closer = factory, close
        self.name = ""
        self._bind()

    def _accessors(self) -> tuple[Callable[..., Any] | None, ...]:
        """The getter, setter and deleter, for the current name."""
        raise NotImplementedError

    def _bind(self) -> None:
        super().__init__(*self._accessors())
        self.__doc__ = getattr(self.factory, "__doc__", None)

    def __set_name__(self, owner: type, name: str) -> None:
        if self.name not in ("", name):
            raise TypeError(
                f"One field cannot be both `{self.name}` and `{name}`. Declare a field for each."
            )
        self.name = name
        self._bind()
        _drop_annotation(owner, name)
        if isinstance(self.factory, Opener):
            give_logs_to_instances(owner, name)

    def __copy__(self) -> Field:
        twin = type(self).__new__(type(self))
        state = dict(vars(self))
        if getattr(self.factory, "__self__", None) is self:
            state["factory"] = types.MethodType(self.factory.__func__, twin)
        twin.__setstate__(state)
        return twin

    def __deepcopy__(self, memo: object) -> Field:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        # A class defined in a notebook travels by value, with its fields.
        state = dict(vars(self))
        if not is_pickling_for_worker():
            state["factory"] = function_for_pickle(self.factory)
        return type(self).__new__, (type(self),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind()

    def __repr__(self) -> str:
        return f"<lazyres field {self.name or '(unnamed)'}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(_NOT_THE_VALUE.format(f"has no {name!r}"))

        def __getitem__(self, key):
            raise TypeError(_NOT_THE_VALUE.format("cannot be indexed"))

        __iter__ = None  # or `__getitem__` would make it iterable

    def label(self, owner: object) -> str:
        return f"{type(owner).__name__}.{self.name}"

    def _key(self, owner: object) -> str:
        """Its state's key in the owner's dict: its name, unless a subclass has overridden it."""
        if not self.name:  # attached with setattr, which does not call __set_name__
            for kind in type(owner).__mro__:
                for name, attribute in list(vars(kind).items()):
                    if attribute is self:
                        self.__set_name__(kind, name)
        for depth, kind in enumerate(type(owner).__mro__):
            if vars(kind).get(self.name) is self:
                visible = getattr(type(owner), self.name) is self
                return self.name if visible else f"{self.name}@{depth}"
        raise ResourceError(f"{self!r} is not declared on {type(owner).__name__}.")

    def find_state(self, owner: object) -> FieldState | None:
        owner_dict = storage_of(owner)
        state = owner_dict.get(self.name)
        if type(state) is not FieldState or state.field is not self:
            state = owner_dict.get(self._key(owner))
        if type(state) is not FieldState or state.field is not self:
            return None
        return (
            state if state.owner_dict is owner_dict and state.process is current_process() else None
        )

    def states(self, owner: object) -> list[FieldState]:
        """What `stats` counts. An adopted attribute has a state for each handle in it."""
        return [state] if (state := self.find_state(owner)) else []

    def states_to_close(self, owner: object) -> list[FieldState]:
        return self.states(owner)

    def state(self, owner: object) -> FieldState:
        state = self.find_state(owner)
        if state is None:
            with current_process().lock:  # racing threads must end up with the same state
                state = self.find_state(owner) or new_state(owner, self, self._key(owner))
        return state

    def _build(
        self,
        owner: object,
        scope: Scope,
        label: str,
        *arguments: Any,
        is_sole_user: Callable[[], bool] | None = None,
    ) -> ManagedValue[Any]:
        state, started = self.state(owner), time.perf_counter()
        known = state.versions
        log = state.owner_dict.get(log_key(self.name))
        logged = {} if log is None else log.read()
        outer_time = owner_built_at.set(built_at(owner, log))
        outer = sole_user.set(is_sole_user)
        try:
            held, versions = self._build_agreed(log, logged | known, scope, label, arguments)
        finally:
            sole_user.reset(outer)
            owner_built_at.reset(outer_time)
        is_elsewhere = _is_elsewhere(logged, versions, state) and not is_loading(owner)
        if is_elsewhere or _differ(state.last_versions, versions):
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

    def _build_agreed(
        self,
        log: VersionLog | None,
        expected: dict[str, Any],
        scope: Scope,
        label: str,
        arguments: tuple[Any, ...],
    ) -> tuple[ManagedValue[Any], dict[str, Any]]:
        """A value from the versions of its files that the parent and other workers have."""
        while True:
            versions = dict(expected)  # a copy, as the build may fail
            token = build_versions.set(versions)
            try:
                held = build(self.factory, arguments, self.closer, scope, label)
            finally:
                build_versions.reset(token)
            opened = {place: versions[place] for place in versions.keys() - expected.keys()}
            if log is None or not opened:
                return held, versions
            agreed = log.add(opened)
            if opened.items() <= agreed.items():
                return held, versions
            held.release()  # another worker was first, and has another version
            expected = agreed | expected

    def forget_versions(self, owner: object) -> None:
        storage = storage_of(owner)
        log = storage.get(log_key(self.name))
        # Then each worker does the same for itself, and there is nothing to agree on.
        by_sample = is_loading(owner)
        # Not `find_state`: a worker that has built nothing yet still has its parent's state.
        if log is not None or type(storage.get(self._key(owner))) is FieldState:
            state = self.state(owner)
            logged = {} if log is None else log.read()
            state.last_versions = (logged | state.versions) or state.last_versions
            state.versions = {}
            if by_sample:
                state.last_versions = {}
        if log is not None:
            storage[log_key(self.name)] = new_log(has_file=not by_sample)
        elif isinstance(self.factory, Opener):
            give_log(owner, self.name)

    def reset(self, owner: object) -> None:
        """What `close` does besides releasing values. Assigned data stays, as attributes do."""
        self.forget_versions(owner)
        storage, key = storage_of(owner), assignment_key(self._key(owner))
        if type(storage.get(key)) is not AssignedData:
            storage.pop(key, None)

    def _is_open(self, state: FieldState) -> bool:
        return any(entry.current for _, entry in state.all_entries())


class StandIn:
    """What `per_worker` returns. Its field is on an owner of its own, `_lazyres_inner`."""

    __slots__ = ("_lazyres_inner",)
    _lazyres_inner: Any


def fields_of(kind: type) -> Iterator[tuple[str, Field]]:
    """Every field of a class by name, subclasses first. Overridden fields are included."""
    for base in kind.__mro__:
        for name, attribute in list(vars(base).items()):
            if issubclass(type(attribute), Field):
                yield name, attribute


def _with_wrapped(owner: Any) -> list[Any]:
    """The owner, then what it wraps: `close` and `stats` see through `Concurrent`."""
    wraps = hasattr(type(owner), "_lazyres_inner")
    return [owner, *_with_wrapped(owner._lazyres_inner)] if wraps else [owner]


def _owned_fields(owner: Any) -> Iterator[tuple[object, str, Field]]:
    """Each field of `owner` and of its stand-ins, with its own owner and the name it is read by."""
    for name, field in fields_of(type(owner)):
        yield owner, name, field
    is_class = isinstance(owner, type)
    holders = owner.__mro__ if is_class else (owner, *type(owner).__mro__)
    attributes: dict[str, Any] = {}
    for holder in reversed(holders):
        attributes.update(getattr(holder, "__dict__", {}))
    for name, value in attributes.items():
        if issubclass(type(value), StandIn):
            for _, field in fields_of(type(value._lazyres_inner)):
                yield value._lazyres_inner, name, field


def close(owner: object, *names: str) -> None:
    """Release this process's values of the fields of `owner` that have these `names`, or of all.

        lazyres.close(dataset, "file")

    The next use builds new ones, from the files as they are then. Data that was assigned to a field
    stays. A sample of `Concurrent`, or a thread worker, releases nothing
    that another is using.
    """
    fields = [owned for layer in _with_wrapped(owner) for owned in _owned_fields(layer)]
    known = sorted({name for _, name, _ in fields})
    if unknown := [name for name in names if name not in known]:
        raise AttributeError(
            f"{type(owner).__name__} has no lazy field {unknown[0]!r}. "
            f"Its fields: {', '.join(known) or 'none'}."
        )
    taken: dict[Scope, list[ManagedValue[Any]]] = collections.defaultdict(list)
    for holder, name, field in fields:
        if names and name not in names:
            continue
        field.reset(holder)
        for state in field.states_to_close(holder):
            for scope, entry in state.all_entries():
                if _may_close(state, scope):
                    with entry.lock:  # waits for a build, which may have read stale state
                        state.invalidate()
                        taken[scope] += entry.take()
    for held in itertools.chain(*taken.values()):
        held.user_assigned = False
    release_taken(taken)


def _may_close(state: FieldState, scope: Scope) -> bool:
    """A sample that drops its stale connection must not cut those of the samples beside it."""
    in_sample = current_sample() is not None
    if in_sample and state.is_per_sample:
        return scope is current_thread()
    if in_sample or in_thread_worker():
        return scope in (current_worker(), current_thread())
    return True


def release_taken(taken: dict[Scope, list[ManagedValue[Any]]]) -> None:
    """Release values that their fields no longer have, once no sample can be using them."""
    worker, sample = current_worker(), current_sample()
    here = {current_process(), worker, current_thread()}
    if taken.get(worker) and sample and (samples := sample.scheduler.beside(sample)):
        release_after(samples, taken.pop(worker))
    # No errors from these: a handle may refuse any thread but its own.
    release([held for scope in taken if scope not in here for held in taken[scope]], True)
    if errors := release([held for scope in here for held in taken.get(scope, ())], True):
        raise errors[0]


def release_after(samples: Sequence[object], values: list[ManagedValue[Any]]) -> None:
    """These samples may be in the middle of a call on one of the values, so it ends after them."""
    renew_shared()
    left = list(range(len(samples)))

    def one_has_ended() -> None:
        if left.pop() == 0:
            run_finalizer(release, values, is_explicit=True)

    for sample in samples:
        weakref.finalize(sample, one_has_ended)


def stats(owner: object) -> dict[str, FieldStats]:
    """What each field of `owner` has done in this process. Builds nothing.

    Example:
        assert lazyres.stats(dataset)["file"].builds == 1
    """
    result: dict[str, FieldStats] = {}
    for holder, name, field in _owned_fields(_with_wrapped(owner)[-1]):
        states = field.states(holder)
        builds, seconds = sum(s.builds for s in states), sum((s.build_seconds for s in states), 0.0)
        is_open = any(map(field._is_open, states))
        result.setdefault(name, FieldStats(builds, seconds, is_open, worker_id()))
    return result
