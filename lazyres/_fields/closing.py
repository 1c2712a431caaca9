"""`close`, which releases an owner's field values, and `stats`, which tells what is open."""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lazyres._fields.factory import renew_shared
from lazyres._fields.field import Field, fields_of
from lazyres._fields.state import FieldState, FieldValue, release_values, run_finalizer
from lazyres._objects.bases import StandIn, owner_of
from lazyres._runtime.sample import current_sample, other_samples
from lazyres._runtime.scopes import (
    Scope,
    current_process,
    current_thread,
    current_worker,
    in_thread_worker,
    worker_id,
)
from lazyres._stored import public


def close(owner: object, *names: str) -> None:
    """Release this process's values of the fields of `owner` that have these `names`, or of all.

        lazyres.close(dataset, "file")

    The next use builds new ones, from the files as they are then. Data that was assigned to a field
    stays. A sample of `Concurrent`, or a thread worker, releases nothing that another is using.
    """
    fields = [owned for layer in with_wrapped(owner) for owned in _owned_fields(layer)]
    if names:
        _require_known(owner, names, fields)
        fields = [owned for owned in fields if owned.name in names]

    taken: dict[Scope, list[FieldValue]] = collections.defaultdict(list)
    for owned in fields:
        owned.field.reset(owned.owner)
        for state in owned.field.states_to_close(owned.owner):
            for scope, entry in state.all_entries():
                if _may_close(state, scope):
                    with entry.lock:  # a running build may have read the old files, so await it
                        state.invalidate()
                        taken[scope] += entry.take()
    for held in itertools.chain(*taken.values()):
        held.user_assigned = False  # an explicit close also cleans up what the user assigned
    release_taken(taken)


def _require_known(owner: object, names: Sequence[str], fields: list[_OwnedField]) -> None:
    known = sorted({owned.name for owned in fields})
    for name in names:
        if name not in known:
            raise AttributeError(
                f"{type(owner).__name__} has no lazy field {name!r}. "
                f"Its fields: {', '.join(known) or 'none'}."
            )


def _may_close(state: FieldState, scope: Scope) -> bool:
    """Whether the caller may close the value of this scope.

    A sample that drops its stale connection must not cut those of the samples beside it.
    """
    in_sample = current_sample() is not None
    if in_sample and state.is_per_sample:
        return scope is current_thread()
    if in_sample or in_thread_worker():
        return scope in (current_worker(), current_thread())
    return True


def release_taken(taken: dict[Scope, list[FieldValue]]) -> None:
    """Release values that were taken from their fields, once no sample can be using them."""
    worker = current_worker()
    own_scopes = (current_process(), worker, current_thread())
    samples = other_samples()
    own_values: list[FieldValue] = []
    values_of_others: list[FieldValue] = []
    for scope, values in taken.items():
        if scope is worker and samples and values:
            release_after(samples, values)
        elif scope in own_scopes:
            own_values += values
        else:
            values_of_others += values
    # A handle may refuse any thread but its own, so these errors are not raised.
    release_values(values_of_others, is_explicit=True)
    errors = release_values(own_values, is_explicit=True)
    if errors:
        raise errors[0]


def release_after(samples: Sequence[object], values: list[FieldValue]) -> None:
    """Release the values once all these samples, which may be in a call on one, are freed."""
    # The next build must get new shared clients, though these values still hold the old ones.
    renew_shared()
    countdown = list(range(len(samples)))  # a list, because `pop` is atomic

    def one_has_ended() -> None:
        if countdown.pop() == 0:
            run_finalizer(release_values, values, is_explicit=True)

    for sample in samples:
        weakref.finalize(sample, one_has_ended)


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


def stats(owner: object) -> dict[str, FieldStats]:
    """Return what each field of `owner` has done in this process. Builds nothing.

    Example:
        assert lazyres.stats(dataset)["file"].builds == 1
    """
    result: dict[str, FieldStats] = {}
    innermost = with_wrapped(owner)[-1]
    for owned in _owned_fields(innermost):
        if owned.name in result:  # a subclass has overridden this field
            continue
        states = owned.field.states(owned.owner)
        result[owned.name] = FieldStats(
            builds=sum(state.builds for state in states),
            build_seconds=sum((state.build_seconds for state in states), 0.0),
            is_open=any(owned.field.is_open(state) for state in states),
            worker_id=worker_id(),
        )
    return result


class DatasetWrapper:
    """A dataset that `close`, `stats` and `adopt` see through, as `Concurrent` is."""

    __slots__ = ()

    dataset: Any


def with_wrapped(owner: Any) -> list[Any]:
    """Return the owner and then whatever it wraps, from the outside in."""
    # `isinstance` would read `__class__`, which a user's proxy may compute.
    if issubclass(type(owner), DatasetWrapper):
        return [owner, *with_wrapped(owner.dataset)]
    if issubclass(type(owner), StandIn):
        return [owner, owner_of(owner)]
    return [owner]


class _OwnedField(NamedTuple):
    #: The field's name, or that of the attribute that holds its `per_worker` object.
    name: str
    field: Field
    owner: object


def _owned_fields(owner: object) -> Iterator[_OwnedField]:
    """Yield the fields of `owner`, and those of the stand-ins among its attributes."""
    for name, field in fields_of(type(owner)):
        yield _OwnedField(name, field, owner)
    for name, value in _visible_attributes(owner).items():
        if issubclass(type(value), StandIn):
            for _, field in fields_of(type(owner_of(value))):
                yield _OwnedField(name, field, owner_of(value))


def _visible_attributes(owner: object) -> dict[str, Any]:
    """Return the attributes of an instance, a module or a class, with the inherited ones."""
    holders = owner.__mro__ if isinstance(owner, type) else (owner, *type(owner).__mro__)
    attributes: dict[str, Any] = {}
    for holder in reversed(holders):
        attributes.update(getattr(holder, "__dict__", {}))
    return attributes
