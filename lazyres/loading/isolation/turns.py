"""Which values a sample sees in each of its turns.

After a wait, a sample sees every slot as it left it. That includes those that it did not change:
`self.flip = False` changes nothing if the last sample left False, and must hold all the same.
What the other samples see of its changes depends on the slot's role.

    SCRATCH   Nothing until it ends, so that none of them sees half of an update.
    CACHE     The same. It also keeps its turn, or the others would each fill the cache again.
    COUNTER   Each change at once. A sample that has not changed it sees the latest value.
    EXTREME   The same.
    UNKNOWN   Each change at once. Changes to a number add up, in case it is a counter.
"""

from __future__ import annotations

import collections
import numbers
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from lazyres.loading.isolation.search import SMALL_DICT
from lazyres.loading.isolation.slots import MISSING, Position, Slot
from lazyres.loading.isolation.usage import Role
from lazyres.loading.isolation.watch import Known, Watch
from lazyres.scheduling.sample import Sample

T = TypeVar("T")

_PRIVATE = (Role.SCRATCH, Role.CACHE)
_TOTALS = (Role.COUNTER, Role.EXTREME)
# A few waits that keep the turn cost little, as when a file is opened at its first use.
_KEPT_TURNS_BEFORE_WARNING = 64


class Isolation:
    """For the samples of one scheduler. Only the holder of the turn calls it."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._known: Known = weakref.WeakValueDictionary()
        #: By the id of the dataset, or of the part of a `ConcatDataset`, which each keeps alive.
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
        self._kept_turns: collections.Counter[str] = collections.Counter()
        self._started = 0
        self._batches = 0
        #: A sample that started before this number leaves no private change behind. The shared
        #: values are newer than its own.
        self._oldest_writer = 0

    def begin_batch(self) -> None:
        self._outside_runs += 1
        self._batches += 1
        if self._batches.bit_count() == 1:  # ever more seldom: a list may have a new transform
            for watch in self._watches.values():
                watch.is_stale = True

    def notice_field(self) -> None:
        """A field has been built, and its value may be a file."""
        for watch in self._watches.values():
            watch.is_stale = True

    def run(self, sample: Sample, dataset: Any, read: Callable[[Any], T], index: Any) -> T:
        """`read(index)`, which reads from `dataset`."""
        watch = self._watches.get(id(dataset))
        keeps_turn = False
        if watch is None:
            watch = self._watches[id(dataset)] = Watch(dataset, self._known)
            keeps_turn = watch.has_empty_cache()
        while True:
            self._started += 1
            state = sample.observer = _SampleState(self, watch, self._started, keeps_turn)
            self._begin_turn(state)
            try:
                return read(index)
            except Exception:
                if not state.saw_replaced_value or sample.cancelled:
                    raise
            finally:
                sample.observer = None
                if not sample.scheduler.closed:  # the samples of a closed one take no turns
                    self._end_sample(state)
            # Another sample has replaced a cached handle during this one's wait, and may have
            # closed it. That is no fault of this sample's, so it runs again as if it were alone.
            sample.scheduler.rng.start(sample.seed)
            keeps_turn = True

    def _begin_turn(self, state: _SampleState) -> None:
        watch = state.watch
        if self._users_waits or watch.looked_at != self._outside_runs:
            self._note_outside_changes(state)
        if state.view is not None:
            self._waiting.discard(state)
            if self._has_slots:
                self._show(self._own_values(state, state.view))
        elif self._diverged:
            self._show({})
        if watch.is_stale:
            watch.search()

    def _note_outside_changes(self, state: _SampleState) -> None:
        """What the training loop or the inside of a wait has set holds for all later samples."""
        state.watch.looked_at = self._outside_runs
        for slot, _ in state.watch.changes(by_sample=False):
            slot.shared = slot.current
            is_starting = state.view is None
            self._oldest_writer = self._started if is_starting else self._started + 1

    def _own_values(self, state: _SampleState, view: dict[Slot, Any]) -> dict[Slot, Any]:
        own = dict(view)
        for slot in state.watch.slots():
            if slot not in own and type(slot) is not Position:
                own[slot] = slot.original  # its first change came during this sample's wait
        for slot, value in list(own.items()):
            if slot in state.changed or value is slot.shared:
                continue
            if slot.role in _TOTALS:
                del own[slot]
            elif slot.role is Role.CACHE or value is MISSING or slot.shared is MISSING:
                state.saw_replaced_value = True
        return own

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
        watch = state.watch
        # A file that the dataset has since dropped is still this sample's, and perhaps others'.
        files = [slot for slot in self._diverged if type(slot) is Position]
        for slot, old in watch.changes(by_sample=True, also=files):
            self._has_slots = True
            slot.changes += 1
            state.changed.add(slot)
            self._diverged.add(slot)
            if slot.role not in _PRIVATE:
                slot.shared = _merged(slot, old)
            elif slot.changes == 1 and (old is None or old is MISSING):
                # It may be filled once, behind a condition that does not name it.
                slot.shared = slot.current
                self._oldest_writer = self._started + 1
                state.must_publish = True
            if slot.role is Role.CACHE:
                state.changed_cache = slot
                state.must_publish = True
            if slot.role is Role.CACHE or slot.changes == 1:
                watch.is_stale = True
        if watch.is_stale:
            watch.search()

    def _end_sample(self, state: _SampleState) -> None:
        if self._has_slots or not state.watch.is_quiet():
            self._note_changes(state)
        if state.changed:
            self._publish(state)
        if self._diverged:
            self._show({})

    def _publish(self, state: _SampleState) -> None:
        """All of a sample's private values become the shared ones, or none does.

        A cache's key and its data may be two attributes. Mixed from two samples, they would differ.
        """
        has_private = any(slot.role in _PRIVATE for slot in state.changed)
        if state.must_publish or (has_private and state.number >= self._oldest_writer):
            self._oldest_writer = self._started + 1 if state.must_publish else state.number
            for slot in state.watch.slots():
                if slot.role in _PRIVATE:
                    slot.shared = slot.current
        for namespace in state.watch.namespaces:
            if namespace.name is not None and len(namespace.slots) > 2 * SMALL_DICT:
                namespace.forget_removed([other.view or {} for other in self._waiting])

    def _begin_wait(self, state: _SampleState, caller: FrameType) -> bool:
        if state.keeps_turn:
            return False
        watch = state.watch
        view = {}
        if self._has_slots or not watch.is_quiet():
            self._note_changes(state)
            view = {slot: slot.current for slot in (*watch.slots(), *self._diverged)}
        if state.changed_cache:
            self._count_kept_turn(
                f"each changes {state.changed_cache.label}, which the next one reads, before a "
                "wait. Keep that value in a local variable, or cache it with `lazyres.pool`."
            )
            return False
        if not caller.f_globals.get("__name__", "").startswith("lazyres."):
            if (view or watch.has_files) and self._block_needs_turn(state, view, caller):
                return False
            self._users_waits.add(state)
        state.view = view
        self._waiting.add(state)
        return True

    def _end_wait(self, state: _SampleState) -> None:
        if state in self._users_waits:
            self._users_waits.remove(state)
            self._outside_runs += 1
        self._begin_turn(state)

    def _block_needs_turn(
        self, state: _SampleState, view: dict[Slot, Any], frame: FrameType
    ) -> bool:
        """The inside of a `with lazyres.waiting():` runs while others' values are in place."""
        varying = [
            slot
            for slot in view
            if slot.role not in _TOTALS and type(slot) is not Position
            if slot.changes > 1 or slot in state.changed
        ]
        label = state.watch.used_in_block(frame, varying)
        if label is not None:
            self._count_kept_turn(
                f"{frame.f_code.co_name} uses {label} inside `lazyres.waiting()`, and all samples "
                "share that. Copy a value to a local variable before the block, and open a file "
                'in a field with per="thread".'
            )
        return label is not None

    def _count_kept_turn(self, reason: str) -> None:
        self._kept_turns[reason] += 1
        if self._kept_turns[reason] == _KEPT_TURNS_BEFORE_WARNING:
            self._warn(f"Samples wait one at a time, because {reason}")


class _SampleState:
    """One sample's side. It is the sample's `Observer`."""

    def __init__(self, isolation: Isolation, watch: Watch, number: int, keeps_turn: bool) -> None:
        self._isolation = isolation
        self.watch = watch
        self.keeps_turn = keeps_turn
        #: Its place in the order in which samples start.
        self.number = number
        #: What the slots held when its last wait began. None before its first.
        self.view: dict[Slot, Any] | None = None
        self.changed: set[Slot] = set()
        self.changed_cache: Slot | None = None
        #: Whether it has filled or replaced something that later samples are to use.
        self.must_publish = False
        self.saw_replaced_value = False

    def before_wait(self, caller: FrameType) -> bool:
        return self._isolation._begin_wait(self, caller)

    def after_wait(self) -> None:
        self._isolation._end_wait(self)

    def after_build(self) -> None:
        self._isolation.notice_field()


def _merged(slot: Slot, old: Any) -> Any:
    """The shared value, after a sample has changed the slot from `old` to its current value."""
    new, shared = slot.current, slot.shared
    if old is shared or type(slot) is Position or not all(map(_is_number, (old, new, shared))):
        return new
    if slot.role is Role.EXTREME:
        return max(new, shared) if new > old else min(new, shared)
    return shared + (new - old)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
