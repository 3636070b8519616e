"""Limits a zone's batch ingests while other lanes are running turns.

The work of a lane's turns is proportional to what it ingests, so this limits both.
"""

import time
from collections import defaultdict
from collections.abc import Callable

import trio

from santi.turns.slots import Lane
from santi_estate.integrity.committer import Estate
from santi_estate.records.turns import TurnStarted
from santi_estate.storage.table import Txn

# Further batches wait here, because in the committer's queue they would delay every other lane.
_MAX_QUEUED_BATCHES = 2
_RESERVED_SECONDS = 0.25  # For this long after a turn starts, other lanes' batches pause.
_MAX_PAUSE_FACTOR = 14  # Relative to the time that a batch blocked the event loop.


class BatchThrottle:
    def __init__(self, estate: Estate) -> None:
        self._estate = estate
        self._semaphores = defaultdict[Lane, trio.Semaphore](
            lambda: trio.Semaphore(_MAX_QUEUED_BATCHES)
        )
        self._resume_times: dict[Lane, float] = {}
        self._reserved_until: dict[Lane, float] = {}

    def on_turn_started(self, signal: TurnStarted) -> None:
        self._reserved_until[signal.strand.lane] = trio.current_time() + _RESERVED_SECONDS

    async def commit_batch[R](self, lane: Lane, ceremony: Callable[[Txn], R]) -> R:
        """Commit `ceremony` once the pause after the previous batch of `lane` has ended."""

        def run_and_measure(txn: Txn) -> tuple[R, float]:
            start_time = time.monotonic()
            return ceremony(txn), time.monotonic() - start_time

        async with self._semaphores[lane]:
            pause_end_time = self._get_pause_end_time(lane)
            while pause_end_time > trio.current_time():
                await trio.sleep_until(pause_end_time)
                pause_end_time = self._get_pause_end_time(lane)  # More turns may have started.
            self._resume_times.pop(lane, None)
            result, seconds = await self._estate.commit(run_and_measure)
            start_time = max(self._resume_times.get(lane, 0), trio.current_time())
            self._resume_times[lane] = start_time + seconds * _MAX_PAUSE_FACTOR
        return result

    def _get_pause_end_time(self, lane: Lane) -> float:
        reserved = (until for other, until in self._reserved_until.items() if other != lane)
        return min(self._resume_times.get(lane, 0), max(reserved, default=0))
