"""Which values a sample sees in each of its turns.

A *slot* is an attribute, a dict's entry or a file's position. `slot.shared` is what a new sample
starts with, and `slot.current` is what the slot held when it was last read or written. Its *role*
says how the dataset's code uses it (`_objects/usage.py`).

A new sample starts with the latest values, as it would if samples ran one after the other. After a
wait it sees the slots as it left them. That includes those that it did not change: `self.flip =
False` changes nothing if the last sample left False, and must hold all the same. The exceptions
depend on the slot's role.

    COUNTER, EXTREME  A sample that has not changed it sees the latest value. Changes are merged.
    CACHE             A sample that changes it keeps its turn, so that no other sees half an update.
                      A sample whose code has not come to it yet sees the latest value.
    SCRATCH           Each sample sets it anew, so there is no exception.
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
from lazyres._loader.isolation.search import find_state
from lazyres._loader.isolation.slots import DatasetSlots, PositionSlot, Slot, SlotRegistry
from lazyres._objects.code import package_of
from lazyres._objects.usage import Past, Role
from lazyres._runtime.sample import Sample

T = TypeVar("T")

_MERGED_ROLES = (Role.COUNTER, Role.EXTREME)
# A few waits that keep the turn cost little, as when a file is opened at its first use.
_KEPT_TURNS_BEFORE_WARNING = 64


class Isolation:
    """Keeps apart the state of one scheduler's samples. Only the holder of the turn calls it."""

    def __init__(self, dataset: object, warn: Callable[[str], None]) -> None:
        self._dataset = dataset
        self._warn = warn
        self._registry: SlotRegistry = weakref.WeakValueDictionary()
        #: By the id of the dataset, or of a part of a `ConcatDataset`, which each keeps alive.
        self._slots_by_dataset: dict[int, DatasetSlots] = {}
        self._batches = 0
        #: How often samples have kept their turn, by the reason.
        self._kept_turns: collections.Counter[str] = collections.Counter()

        #: The slots that may hold another value than their shared one.
        self.diverged: set[Slot] = set()
        #: False until a sample changes something, which those of most datasets never do.
        self.has_changes = False
        self.waiting: set[_IsolatedSample] = set()
        #: Those of them that are in a `waiting()` block of the user's, which may set anything.
        self.in_users_block: set[_IsolatedSample] = set()
        #: How often the user's code has run outside a turn: such a block, or the training loop.
        self.outside_runs = 0

    def begin_batch(self) -> None:
        self.outside_runs += 1
        self._batches += 1
        # A list may have got a new transform, which changes no slot. So the search is repeated,
        # at each power of two.
        if self._batches.bit_count() == 1:
            for slots in self._slots_by_dataset.values():
                slots.is_stale = True

    def end_batch(self) -> None:
        # The last turn may have ended in a wait, and the caller must not see that sample's values.
        self.restore_shared()

    def run(self, sample: Sample, read: Callable[[Any], T], index: Any) -> T:
        """Return `read(index)`, during which the sample has its own view of the slots."""
        keeps_turn = False
        while True:
            isolated = _IsolatedSample(self, self.slots_of(self._dataset), keeps_turn)
            sample.observer = isolated
            self.restore_shared()
            try:
                result = read(index)
                if not isolated.may_have_lost_a_value:
                    return result
            except Exception:
                is_in_doubt = isolated.has_old_cache or isolated.may_have_lost_a_value
                if not is_in_doubt or sample.cancelled:
                    raise
            finally:
                sample.observer = None
                if not sample.scheduler.closed:  # the samples of a closed scheduler take no turns
                    isolated.end()
            # Another sample has replaced a cache during this one's wait. It may have closed this
            # one's handle, or overwritten its value. So this one runs again, as if it were alone.
            sample.scheduler.rng.start(sample.seed)
            keeps_turn = True

    def slots_of(self, dataset: object) -> DatasetSlots:
        """Return the slots of the dataset or of one of its parts, brought up to date."""
        slots = self._slots_by_dataset.get(id(dataset))
        if slots is None:
            slots = DatasetSlots(dataset, self._registry)
            self._slots_by_dataset[id(dataset)] = slots
        self.catch_up(slots)
        return slots

    def catch_up(self, slots: DatasetSlots) -> None:
        """Share with all later samples what the training loop or the inside of a wait has set."""
        if self.in_users_block or slots.outside_runs_seen != self.outside_runs:
            slots.outside_runs_seen = self.outside_runs
            for slot, _ in slots.changes(by_sample=False):
                slot.shared = slot.current
        if slots.is_stale:
            slots.search()

    def restore_shared(self) -> None:
        if self.diverged:
            self.write_values({})

    def write_values(self, own_values: dict[Slot, Any]) -> None:
        """Make these slots hold these values, and all others their shared ones."""
        for slot in self.diverged - own_values.keys():
            # A slot that was changed outside a turn keeps that value, for `catch_up` to find.
            if not slot.holds(slot.shared) and slot.holds(slot.read()):
                slot.write(slot.shared)
        for slot, value in own_values.items():
            if not slot.holds(value):
                slot.write(value)
        self.diverged = set(own_values)

    def count_kept_turn(self, reason: str) -> None:
        self._kept_turns[reason] += 1
        if self._kept_turns[reason] == _KEPT_TURNS_BEFORE_WARNING:
            self._warn(f"Samples wait one at a time, because {reason}")


class _IsolatedSample:
    """What one sample has changed and is to see. It is the sample's `Observer`."""

    #: Whether it has been given back a cache that another sample has replaced.
    has_old_cache = False
    #: Whether it has been left another sample's value, where it may have set its own.
    may_have_lost_a_value = False
    _changed_cache: Slot | None = None

    def __init__(self, isolation: Isolation, slots: DatasetSlots, keeps_turn: bool) -> None:
        self._isolation = isolation
        self._keeps_turn = keeps_turn
        #: The slots of the dataset, and of each part of a `ConcatDataset` that it has read from.
        self._datasets = [slots]
        #: What the slots held when its last wait began.
        self.view: dict[Slot, Any] = {}
        self._changed: set[Slot] = set()
        #: The changes that other samples see only once this one has ended.
        self._held_back: set[Slot] = set()

    def before_wait(self, caller: FrameType) -> bool:
        """Note the sample's values, and return whether it may give up its turn."""
        if self._keeps_turn:
            return False
        isolation = self._isolation
        self._note_changes()
        if self._changed_cache is not None:
            isolation.count_kept_turn(
                f"each changes {self._changed_cache.label}, which the next one reads, before a "
                "wait. Keep that value in a local variable, or cache it with `lazyres.pool`."
            )
            return False
        buffer = self._filled_buffer(caller)
        if buffer is not None:
            isolation.count_kept_turn(
                f"each overwrites {buffer} before a wait, and uses it afterwards. Make a new one "
                "for each sample."
            )
            return False
        self.view = {slot: slot.current for slot in self._slots_to_view()}
        if package_of(caller.f_globals) != "lazyres":  # a `waiting()` block of the user's
            used = self._state_used_in_block(caller)
            if used is not None:
                isolation.count_kept_turn(
                    f"{caller.f_code.co_name} uses {used} inside `lazyres.waiting()`, and all "
                    "samples share that. Use a local variable in the block, and open a file in a "
                    'field with per="thread".'
                )
                return False
            isolation.in_users_block.add(self)
        isolation.waiting.add(self)
        return True

    def after_wait(self) -> None:
        isolation = self._isolation
        isolation.waiting.discard(self)
        if self in isolation.in_users_block:
            isolation.in_users_block.remove(self)
            isolation.outside_runs += 1
        for slots in self._datasets:
            isolation.catch_up(slots)
        if self.view or isolation.diverged:
            isolation.write_values(self._own_values())

    def after_build(self, value: object) -> None:
        state = find_state([value])
        if state.files or state.holders or isinstance(value, dict):
            for slots in self._datasets:
                slots.is_stale = True

    def enter(self, part: object) -> None:
        """Watch this part of a `ConcatDataset` too, which the sample is about to read."""
        # First, or the part's `catch_up` would take this sample's changes for the training loop's.
        self._note_changes()
        slots = self._isolation.slots_of(part)
        if slots not in self._datasets:
            self._datasets.append(slots)

    def end(self) -> None:
        self._note_changes()
        for slot in self._held_back:
            slot.shared = slot.current
        self._isolation.restore_shared()

    def _note_changes(self) -> None:
        isolation = self._isolation
        for slots in self._datasets:
            if not isolation.has_changes and slots.is_unchanged():
                continue
            # A file that the dataset has since dropped is still this sample's, and perhaps others'.
            positions = [slot for slot in isolation.diverged if type(slot) is PositionSlot]
            for slot, old in slots.changes(by_sample=True, also=positions):
                self._note_change(slots, slot, old)
            if slots.is_stale:
                slots.search()

    def _note_change(self, slots: DatasetSlots, slot: Slot, old: Any) -> None:
        isolation = self._isolation
        isolation.has_changes = True
        isolation.diverged.add(slot)
        slot.change_count += 1
        self._changed.add(slot)
        if slot.is_watched and not slot.waiters_have_old_value:
            slot.waiters_have_old_value = True
            # The samples that were already waiting lack this slot. They are to see its old value.
            for other in isolation.waiting:
                other.view.setdefault(slot, old)

        if slot.role is Role.CACHE:
            self._changed_cache = slot
            # The cache's key and its data may be two attributes, which must come from one sample.
            for own in isolation.diverged:
                if own.role not in _MERGED_ROLES:
                    own.shared = own.current
            slots.is_stale = True  # the new value may be a transform or an open file
        elif is_leaf(type(slot.current)):
            slot.shared = _merged(slot, old)
        elif find_generators(slot.current):
            # Another sample would draw from the generator, or seed it, while this one waits.
            self._held_back.add(slot)
        else:
            slot.shared = _merged(slot, old)
            if slot.change_count == 1:
                slots.is_stale = True  # as for a cache, but a search for each sample would be slow

    def _filled_buffer(self, caller: FrameType) -> str | None:
        """Return the label of a buffer that the sample has overwritten and will use again."""
        for slots in self._datasets:
            if slots.buffers:
                filled = slots.usage.past(caller).buffers
                for name, label in slots.buffers.items():
                    if name in filled:
                        return label
        return None

    def _slots_to_view(self) -> Iterator[Slot]:
        for slots in self._datasets:
            if self._isolation.has_changes or slots.polled:
                yield from slots.watched_slots()
        yield from self._isolation.diverged

    def _state_used_in_block(self, caller: FrameType) -> str | None:
        """Return the label of some state that differs by sample, if the caller's block uses it.

        The inside of a `with lazyres.waiting():` runs while other samples' values are in place.
        """
        varying = []
        for slot in self.view:
            if not slot.is_watched or slot.role in _MERGED_ROLES or type(slot) is PositionSlot:
                continue
            # A slot that another sample has set only once may have been filled lazily.
            if slot.change_count > 1 or slot in self._changed:
                varying.append(slot)
        for slots in self._datasets:
            label = slots.used_in_with_block(caller, varying)
            if label is not None:
                return label
        return None

    def _own_values(self) -> dict[Slot, Any]:
        """Return what the sample is to see after its wait, where the shared values may differ."""
        own = {}
        replaced = {}  # not by this sample, but by others during its wait
        depends_on_code_run_so_far = False
        for slot, value in self.view.items():
            if slot in self._changed:
                own[slot] = value
            elif slot.is_watched and slot.role not in _MERGED_ROLES and value is not slot.shared:
                replaced[slot] = value
                if slot.role is Role.CACHE or type(slot) is PositionSlot:
                    depends_on_code_run_so_far = True
        if depends_on_code_run_so_far:
            replaced = {slot: replaced[slot] for slot in self._relied_on(list(replaced))}
        return own | replaced

    def _relied_on(self, replaced: list[Slot]) -> list[Slot]:
        """Return those of the replaced slots whose old values the sample's code may rely on.

        If a cache is among them, this may set `has_old_cache` or `may_have_lost_a_value`.
        """
        pasts = [slots.usage.past(inspect.currentframe()) for slots in self._datasets]
        caches = [slot for slot in replaced if slot.role is Role.CACHE]
        if any(_has_mentioned(pasts, cache.name) for cache in caches):
            self.has_old_cache = True
        elif caches:  # it will look at the cache afresh, and needs only what it may have set itself
            own = [slot for slot in replaced if self._may_have_set(slot, pasts)]
            # `fill(self.params)` may have set a key to the value it had, which leaves no trace.
            # Or the key is a part of the cache. Neither its old nor its new value is safe.
            for slot in set(replaced).difference(own):
                if self._is_unnamed_entry(slot) and _has_mentioned(pasts, slot.attribute):
                    self.may_have_lost_a_value = True
            replaced = own
        if _has_mentioned(pasts, "seek"):
            return replaced
        return [slot for slot in replaced if type(slot) is not PositionSlot]

    def _may_have_set(self, slot: Slot, pasts: list[Past]) -> bool:
        if slot.role is Role.UNKNOWN or type(slot) is PositionSlot:
            return True
        if any(slot.name in past.stored for past in pasts):
            return True
        # `self.params.update(angle=x)` and `self.params[name] = x` do not say which key they set.
        # They may have set any key that no code sets by its name.
        if not self._is_unnamed_entry(slot):
            return False
        return any(f"{slot.attribute}[]" in past.stored for past in pasts)

    def _is_unnamed_entry(self, slot: Slot) -> bool:
        """Whether the slot is a dict's entry that samples set, but never by its key's name."""
        if slot.role is not Role.SCRATCH:
            return False
        return not any(slot.name in slots.usage.roles for slots in self._datasets)


def _has_mentioned(pasts: list[Past], name: str) -> bool:
    return any(name in past.mentioned for past in pasts)


def _merged(slot: Slot, old: Any) -> Any:
    """Return the shared value, after a sample has changed the slot from `old` to `current`."""
    new = slot.current
    shared = slot.shared
    if slot.role is Role.SCRATCH or old is shared or not all(map(_is_number, (old, new, shared))):
        return new
    if slot.role is Role.EXTREME:
        return max(new, shared) if new > old else min(new, shared)
    return shared + (new - old)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
