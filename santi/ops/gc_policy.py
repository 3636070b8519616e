"""Schedules the server's cyclic garbage collection, which blocks the event loop.

Python's trigger counts allocations minus frees. Under steady churn that count stays level while the
young generations fill, and with a thousand streams one collection of them then takes 100 ms.
"""

import gc
import mmap
import os
import sys

import trio

from santi.concurrency.heap import trim_heap
from santi.concurrency.pacing import is_under_high_load

_TICK_SECONDS = 0.02
_COLLECT_INTERVAL_SECONDS = 0.5
# Heap growth factors that trigger a full collection, whose time is proportional to the task count.
_IDLE_GROWTH_FACTOR, _GROWTH_FACTOR = 1.03, 4
# A large body or history is a single block, so growth in bytes is a trigger too.
_IDLE_GROWTH_BYTES, _GROWTH_BYTES = 32 * 1024 * 1024, 512 * 1024 * 1024
_IDLE_TASK_LIMIT = 100
_TRIM_RATIO = 0.97  # Relative to the peak block count since the last malloc_trim.


class GcPolicy(trio.abc.Instrument):
    """Collects the young generations every 0.5 s, and every 20 ms under high load."""

    def __init__(self) -> None:
        gc.disable()
        self._next_tick_time = self._next_collect_time = 0.0
        self._peak_blocks = 0
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)  # A later open may get EMFILE.
        self._freeze_heap()

    def after_io_wait(self, timeout: float) -> None:
        if (now := trio.current_time()) < self._next_tick_time:
            return
        self._next_tick_time = now + _TICK_SECONDS
        if len(sys.modules) > self._module_count:
            self._freeze_heap()
        elif now >= self._next_collect_time:
            self._next_collect_time = now + _COLLECT_INTERVAL_SECONDS
            gc.collect(1)
            is_idle = trio.lowlevel.current_statistics().tasks_living < _IDLE_TASK_LIMIT
            self._collect_all_if_grown(is_idle)
            self._trim_if_shrunk(is_idle)
        elif is_under_high_load():
            gc.collect(1)

    def _freeze_heap(self) -> None:
        """Exclude imported modules from collection. A lazy import such as MCP adds many objects."""
        gc.freeze()
        self._module_count = len(sys.modules)
        self._min_blocks, self._min_bytes = self._measure_heap()

    def _collect_all_if_grown(self, is_idle: bool) -> None:
        max_blocks = self._min_blocks * (_IDLE_GROWTH_FACTOR if is_idle else _GROWTH_FACTOR)
        max_bytes = self._min_bytes + (_IDLE_GROWTH_BYTES if is_idle else _GROWTH_BYTES)
        blocks, size = self._measure_heap()
        if blocks > max_blocks or size > max_bytes:
            gc.collect()
            self._min_blocks, self._min_bytes = self._measure_heap()
        else:
            self._min_blocks = min(self._min_blocks, blocks)
            self._min_bytes = min(self._min_bytes, size)

    def _trim_if_shrunk(self, is_idle: bool) -> None:
        blocks = sys.getallocatedblocks()
        self._peak_blocks = max(self._peak_blocks, blocks)
        if is_idle and blocks < self._peak_blocks * _TRIM_RATIO:
            self._peak_blocks = blocks
            trim_heap()

    def _measure_heap(self) -> tuple[int, int]:
        """Return Python's allocated block count and the anonymous resident bytes."""
        _, resident, shared, *_ = map(int, os.pread(self._statm, 256, 0).split())
        return sys.getallocatedblocks(), (resident - shared) * mmap.PAGESIZE
