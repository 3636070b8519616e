"""The cap on concurrent provider calls, shared fairly between lanes."""

from collections import Counter, OrderedDict
from collections.abc import Callable

import trio

Lane = str | None  # A zone or a webhook, or None for the operator.


class SlotPool:
    """A free slot goes to the waiting lane that holds fewest, and within a lane to the oldest.

    A zone that holds any leaves the last eighth free, so that its slow calls cannot
    delay the other lanes.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = self._free_count = capacity
        self._reserved_count = capacity // 8
        self._held_counts: Counter[Lane] = Counter()
        self._waiting: dict[Lane, OrderedDict[Slot, Callable[[], object]]] = {}

    def set_capacity(self, capacity: int) -> None:
        """Slots held beyond a lower `capacity` stay held until they are released."""
        self._free_count += capacity - self._capacity
        self._capacity, self._reserved_count = capacity, capacity // 8
        self._grant_free_slots()

    def request_slot(self, slot: Slot, on_granted: Callable[[], object]) -> None:
        self._waiting.setdefault(slot.lane, OrderedDict())[slot] = on_granted
        self._grant_free_slots()

    def release_slot(self, slot: Slot) -> None:
        if slot.is_held:
            slot.is_held = False
            self._free_count += 1
            self._held_counts[slot.lane] -= 1
            self._grant_free_slots()
        elif (queue := self._waiting.get(slot.lane)) and queue.pop(slot, None) and not queue:
            del self._waiting[slot.lane]

    def _grant_free_slots(self) -> None:
        while self._free_count > 0 and self._waiting:
            lanes = [lane for lane in self._waiting if self._is_eligible(lane)]
            if not lanes:
                return
            lane = min(lanes, key=self._held_counts.__getitem__)
            queue = self._waiting.pop(lane)
            slot, on_granted = queue.popitem(last=False)
            if queue:
                self._waiting[lane] = queue  # Reinserted last, so that ties are round-robin.
            slot.is_held = True
            self._free_count -= 1
            self._held_counts[lane] += 1
            on_granted()

    def _is_eligible(self, lane: Lane) -> bool:
        return (
            self._free_count > self._reserved_count or lane is None or not self._held_counts[lane]
        )


class Slot:
    """One turn's claim. Acquiring it when held, or releasing it when not, does nothing."""

    __slots__ = ("_slots", "is_held", "lane")

    def __init__(self, slots: SlotPool, lane: Lane) -> None:
        self._slots = slots
        self.lane = lane
        self.is_held = False

    async def acquire(self) -> None:
        """After a cancellation, `release` removes the slot from the queue."""
        if not self.is_held:
            granted = trio.Event()
            self._slots.request_slot(self, granted.set)
            if not granted.is_set():
                await granted.wait()

    def release(self) -> None:
        self._slots.release_slot(self)
