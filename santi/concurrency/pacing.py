"""Time budgets that keep each event loop iteration short, however many tasks are runnable.

Trio runs every runnable task in one iteration, and a request takes several iterations. Without
budgets, a thousand busy streams would delay every stop request.
"""

import enum
import math
from typing import NamedTuple

import trio

STEP_SECONDS = 0.002  # How long a long computation may run between checkpoints.
_HIGH_LOAD_TASK_COUNT = 500
_LOAD_CHECK_INTERVAL_SECONDS = 0.02
_NEAR_DEADLINE_SECONDS = 5
_GRACE_SECONDS = 0.001


class _IterationBudget(NamedTuple):
    """The budget of each `WorkQueue` for one loop iteration."""

    seconds: float
    unpark_count: int  # How many parked tasks are resumed.


# Parking costs throughput, so the budget is small only under high load.
_NORMAL_BUDGET, _HIGH_LOAD_BUDGET = _IterationBudget(0.010, 48), _IterationBudget(0.004, 32)


class WorkQueue(enum.IntEnum):
    """A kind of work. Each has its own budget and queue, so no kind delays another."""

    REQUESTS = 0
    TURNS = 1
    STREAMS = 2


async def wait_for_budget(queue: WorkQueue) -> None:
    """Wait while `queue` has exceeded its budget for the current loop iteration."""
    pacer = _get_pacer()
    allowed_seconds = pacer.budget.seconds
    while pacer.get_used_seconds(queue) > allowed_seconds:
        # Queueing must not consume a short timeout, such as the one for the end of a reply.
        if (
            -math.inf
            < trio.current_effective_deadline()
            < trio.current_time() + _NEAR_DEADLINE_SECONDS
        ):
            await trio.lowlevel.cancel_shielded_checkpoint()
            return
        await pacer.park(queue)
        allowed_seconds += _GRACE_SECONDS  # So that new tasks cannot starve this one.


def is_under_high_load() -> bool:
    pacer = _get_pacer()
    pacer.update_budget(trio.current_time())
    return pacer.budget is _HIGH_LOAD_BUDGET


def _get_pacer() -> _Pacer:
    try:
        return _PACER.get()
    except LookupError:
        _PACER.set(pacer := _Pacer())
        trio.lowlevel.add_instrument(pacer)
        return pacer


class _Pacer(trio.abc.Instrument):
    def __init__(self) -> None:
        self.budget = _NORMAL_BUDGET
        self._lots = [trio.lowlevel.ParkingLot() for _ in WorkQueue]
        self._start_times: dict[WorkQueue, float] = {}
        self._is_unpark_scheduled = False
        self._next_load_check_time = 0.0

    def before_io_wait(self, timeout: float) -> None:
        self._start_times.clear()

    def get_used_seconds(self, queue: WorkQueue) -> float:
        """Return the time since the first task of `queue` ran in this loop iteration."""
        self.update_budget(now := trio.current_time())
        return now - self._start_times.setdefault(queue, now)

    def update_budget(self, now: float) -> None:
        """Select `budget` by task count. Rate-limited, as trio's statistics scan every socket."""
        if now > self._next_load_check_time:
            self._next_load_check_time = now + _LOAD_CHECK_INTERVAL_SECONDS
            is_high_load = trio.lowlevel.current_statistics().tasks_living > _HIGH_LOAD_TASK_COUNT
            self.budget = _HIGH_LOAD_BUDGET if is_high_load else _NORMAL_BUDGET

    async def park(self, queue: WorkQueue) -> None:
        if not self._is_unpark_scheduled:
            self._schedule_unpark()
        await self._lots[queue].park()

    def _schedule_unpark(self) -> None:
        self._is_unpark_scheduled = True
        trio.lowlevel.current_trio_token().run_sync_soon(self._unpark_tasks)

    def _unpark_tasks(self) -> None:
        self._is_unpark_scheduled = False
        for lot in self._lots:
            lot.unpark(count=self.budget.unpark_count)
        if any(self._lots):
            self._schedule_unpark()


_PACER = trio.lowlevel.RunVar[_Pacer]("pacer")
