"""Which values a sample sees in each of its turns.

A new sample starts with the latest values, as it would if samples ran one after the other. After a
wait it sees the slots as it left them. That includes those that it did not change: `self.flip =
False` changes nothing if the last sample left False, and must hold all the same. The exceptions
depend on the slot's role.

    COUNTER, EXTREME  A sample that has not changed it sees the latest value. Changes are merged.
    CACHE             A sample that changes it keeps its turn, so that no other sees half an update.
                      One whose code has not come to it yet sees the latest value.
    UNKNOWN           Changes to a number add up, in case it is a counter.
"""

from __future__ import annotations

import collections
import inspect
import numbers
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from lazyres._loader.generators import find_generators, is_leaf
from lazyres._loader.isolation.search import search
from lazyres._loader.isolation.slots import Position, Role, Slot
from lazyres._loader.isolation.watch import Known, Watch
from lazyres._runtime.sample import Sample

T = TypeVar("T")

_TOTALS = (Role.COUNTER, Role.EXTREME)
# A few waits that keep the turn cost little, as when a file is opened at its first use.
_KEPT_TURNS_BEFORE_WARNING = 64


class Isolation:
    """For the samples of one scheduler. Only the holder of the turn calls it."""

    def __init__(self, dataset: Any, warn: Callable[[str], None]) -> None:
        self._dataset = dataset
        self._warn = warn
        self._known: Known = weakref.WeakValueDictionary()
        #: By the id of the dataset, or of a part of a `ConcatDataset`, which each keeps alive.
        self._watches: dict[int, Watch] = {}
        self._waiting: set[_SampleState] = set()
        #: The slots that may hold another value than their shared one.
        self._diverged: set[Slot] = set()
        #: False as long as no sample has changed anything, which most datasets' never do.
        self._has_slots = False
        #: The samples that are in a `waiting()` block of the user's, whose code may set anything.
        self._users_waits: set[_SampleState] = set()
        #: How often such a block has ended, or the training loop has run.
        self._outside_runs = 0
        self._batches = 0
        self._kept_turns: collections.Counter[str] = collections.Counter()

    def begin_batch(self) -> None:
        self._outside_runs += 1
        self._batches += 1
        if self._batches.bit_count() == 1:  # ever more seldom: a list may have a new transform
            for watch in self._watches.values():
                watch.is_stale = True

    def end_batch(self) -> None:
        """The last turn may have ended in a wait. The caller must not see that sample's values."""
        if self._diverged:
            self._show({})

    def run(self, sample: Sample, read: Callable[[Any], T], index: Any) -> T:
        keeps_turn = False
        while True:
            state = sample.observer = _SampleState(self, keeps_turn)
            self._add_watch(state, self._dataset)
            if self._diverged:
                self._show({})
            try:
                return read(index)
            except Exception:
                if not state.has_old_cache or sample.cancelled:
                    raise
            finally:
                sample.observer = None
                if not sample.scheduler.closed:  # the samples of a closed one take no turns
                    self._end_sample(state)
            # Another sample has replaced a cached handle during this one's wait, and may have
            # closed it. That is no fault of this sample's, so it runs again as if it were alone.
            sample.scheduler.rng.start(sample.seed)
            keeps_turn = True

    def _add_watch(self, state: _SampleState, dataset: Any) -> None:
        watch = self._watches.get(id(dataset))
        if watch is None:
            watch = self._watches[id(dataset)] = Watch(dataset, self._known)
        if watch not in state.watches:
            self._catch_up(watch)
            state.watches.append(watch)

    def _catch_up(self, watch: Watch) -> None:
        """What the training loop or the inside of a wait has set holds for all later samples."""
        if self._users_waits or watch.looked_at != self._outside_runs:
            watch.looked_at = self._outside_runs
            for slot, _ in watch.changes(by_sample=False):
                slot.shared = slot.current
        if watch.is_stale:
            watch.search()

    def _show(self, own: dict[Slot, Any]) -> None:
        """Make these slots hold these values, and all others their shared ones."""
        for slot in self._diverged - own.keys():
            # One that was changed outside a turn keeps that value, which the next look will find.
            if not slot.holds(slot.shared) and slot.holds(slot.read()):
                slot.write(slot.shared)
        for slot, value in own.items():
            if not slot.holds(value):
                slot.write(value)
        self._diverged = set(own)

    def _note_changes(self, state: _SampleState) -> None:
        for watch in state.watches:
            if not self._has_slots and watch.is_quiet():
                continue
            # A file that the dataset has since dropped is still this sample's, and perhaps others'.
            files = [slot for slot in self._diverged if type(slot) is Position]
            for slot, old in watch.changes(by_sample=True, also=files):
                self._note_change(state, watch, slot, old)
            if watch.is_stale:
                watch.search()

    def _note_change(self, state: _SampleState, watch: Watch, slot: Slot, old: Any) -> None:
        self._has_slots = True
        slot.changes += 1
        state.changed.add(slot)
        if slot.is_watched and not slot.is_in_views:
            slot.is_in_views = True
            for other in self._waiting:
                other.view.setdefault(slot, old)
        kind: type = type(slot.current)
        if slot.role is Role.CACHE:
            state.changed_cache = slot
            # Its key and its data may be two attributes. Mixed from two samples, they would differ.
            for own in self._diverged:
                if own.role not in _TOTALS:
                    own.shared = own.current
        elif not is_leaf(kind) and find_generators(slot.current)[0]:
            # Another sample would draw from it, or seed it, while this one waits.
            state.held_back.add(slot)
            self._diverged.add(slot)
            return
        slot.shared = _merged(slot, old)
        self._diverged.add(slot)
        if slot.role is Role.CACHE or (slot.changes == 1 and not is_leaf(kind)):
            watch.is_stale = True  # it may be a transform or an open file

    def _end_sample(self, state: _SampleState) -> None:
        self._note_changes(state)
        for slot in state.held_back:
            slot.shared = slot.current
        if self._diverged:
            self._show({})

    def _begin_wait(self, state: _SampleState, caller: FrameType) -> bool:
        if state.keeps_turn:
            return False
        self._note_changes(state)
        if state.changed_cache:
            self._count_kept_turn(
                f"each changes {state.changed_cache.label}, which the next one reads, before a "
                "wait. Keep that value in a local variable, or cache it with `lazyres.pool`."
            )
            return False
        if self._has_filled_a_buffer(state, caller):
            return False
        state.view = {slot: slot.current for slot in self._slots_of(state)}
        if not caller.f_globals.get("__name__", "").startswith("lazyres."):
            if self._block_needs_turn(state, caller):
                return False
            self._users_waits.add(state)
        self._waiting.add(state)
        return True

    def _has_filled_a_buffer(self, state: _SampleState, caller: FrameType) -> bool:
        for watch in state.watches:
            filled = watch.code.past(caller).buffers if watch.buffers else ()
            for name, label in watch.buffers.items():
                if name in filled:
                    self._count_kept_turn(
                        f"each overwrites {label} before a wait, and uses it afterwards. Make a "
                        "new one for each sample."
                    )
                    return True
        return False

    def _slots_of(self, state: _SampleState) -> Iterator[Slot]:
        for watch in state.watches:
            if self._has_slots or watch.polled:
                yield from watch.slots()
        yield from self._diverged

    def _end_wait(self, state: _SampleState) -> None:
        self._waiting.discard(state)
        if state in self._users_waits:
            self._users_waits.remove(state)
            self._outside_runs += 1
        for watch in state.watches:
            self._catch_up(watch)
        if state.view or self._diverged:
            self._show(_own_values(state))

    def _block_needs_turn(self, state: _SampleState, frame: FrameType) -> bool:
        """The inside of a `with lazyres.waiting():` runs while others' values are in place."""
        varying = [
            slot
            for slot in state.view
            if slot.is_watched and slot.role not in _TOTALS and type(slot) is not Position
            if slot.changes > 1 or slot in state.changed
        ]
        for watch in state.watches:
            label = watch.used_in_block(frame, varying)
            if label is not None:
                self._count_kept_turn(
                    f"{frame.f_code.co_name} uses {label} inside `lazyres.waiting()`, and all "
                    "samples share that. Use a local variable in the block, and open a file in a "
                    'field with per="thread".'
                )
                return True
        return False

    def _count_kept_turn(self, reason: str) -> None:
        self._kept_turns[reason] += 1
        if self._kept_turns[reason] == _KEPT_TURNS_BEFORE_WARNING:
            self._warn(f"Samples wait one at a time, because {reason}")


class _SampleState:
    """One sample's side. It is the sample's `Observer`."""

    changed_cache: Slot | None = None
    #: Whether it has been given back a cache that another sample has replaced.
    has_old_cache = False

    def __init__(self, isolation: Isolation, keeps_turn: bool) -> None:
        self._isolation = isolation
        self.keeps_turn = keeps_turn
        #: Of the dataset, and of each part of a `ConcatDataset` that it has read from.
        self.watches: list[Watch] = []
        #: What the slots held when its last wait began.
        self.view: dict[Slot, Any] = {}
        self.changed: set[Slot] = set()
        #: The changes that others see only once it has ended.
        self.held_back: set[Slot] = set()

    def before_wait(self, caller: FrameType) -> bool:
        return self._isolation._begin_wait(self, caller)

    def after_wait(self) -> None:
        self._isolation._end_wait(self)

    def after_build(self, value: Any) -> None:
        found = search([value])
        if found.files or found.holders or isinstance(value, dict):
            for watch in self.watches:
                watch.is_stale = True

    def enter(self, part: Any) -> None:
        self._isolation._note_changes(self)  # or the part's watch would take them for the loop's
        self._isolation._add_watch(self, part)


def _own_values(state: _SampleState) -> dict[Slot, Any]:
    """What a sample is to see after its wait, where that may differ from the shared values."""
    own = {slot: value for slot, value in state.view.items() if slot in state.changed}
    replaced = {
        slot: value
        for slot, value in state.view.items()
        if slot not in own and slot.is_watched and slot.role not in _TOTALS
        if value is not slot.shared
    }
    caches = [slot for slot in replaced if slot.role is Role.CACHE]
    if not caches and not any(type(slot) is Position for slot in replaced):
        return own | replaced
    pasts = [watch.code.past(inspect.currentframe()) for watch in state.watches]
    mentioned = set().union(*(past.mentioned for past in pasts))
    if any(slot.name in mentioned for slot in caches):
        state.has_old_cache = True
    elif caches:  # it will look at the cache afresh, and needs only what it may have set itself
        stored = set().union(*(past.stored for past in pasts))
        named = set().union(*(watch.code.roles for watch in state.watches))
        replaced = {
            slot: value for slot, value in replaced.items() if _may_have_set(slot, stored, named)
        }
    if "seek" not in mentioned:
        replaced = {slot: value for slot, value in replaced.items() if type(slot) is not Position}
    return own | replaced


def _may_have_set(slot: Slot, stored: set[str], named: set[str]) -> bool:
    """Whether code that has set `stored` may have set it. `named` are all that any code sets."""
    if slot.name in stored or slot.role is Role.UNKNOWN or type(slot) is Position:
        return True
    # `self.params.update(angle=x)` and `self.params[name] = x` do not say which key they set.
    is_unnamed_key = slot.role is Role.SCRATCH and slot.name not in named
    return is_unnamed_key and f"{slot.attribute}[]" in stored


def _merged(slot: Slot, old: Any) -> Any:
    """The shared value, after a sample has changed the slot from `old` to its current value."""
    new, shared = slot.current, slot.shared
    is_plain_store = slot.role in (Role.SCRATCH, Role.CACHE)
    if is_plain_store or old is shared or not all(map(_is_number, (old, new, shared))):
        return new
    if slot.role is Role.EXTREME:
        return max(new, shared) if new > old else min(new, shared)
    return shared + (new - old)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
