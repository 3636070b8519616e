"""The contexts of strands between turns."""

from collections import OrderedDict
from typing import NoReturn

import trio

from santi.context.strand_context import StrandContext

_MAX_LOADED_BYTES = 32 * 1024 * 1024
_IDLE_TIMEOUT_SECONDS = 60
_MAX_CLEARED_CONTEXTS = 4000


class ContextCache:
    """A turn pops its strand's context, and puts it back when it ends.

    An idle or evicted context loses its history, which is cheap to reload. It keeps its calibration
    and its repairs, which would cost provider requests to learn again.
    """

    def __init__(self) -> None:
        self._loaded: OrderedDict[str, tuple[StrandContext, float]] = OrderedDict()
        self._cleared: OrderedDict[str, StrandContext] = OrderedDict()
        self._loaded_bytes = 0

    def get(self, strand_id: str) -> StrandContext | None:
        loaded = self._loaded.get(strand_id)
        return loaded[0] if loaded else self._cleared.get(strand_id)

    def pop(self, strand_id: str) -> StrandContext | None:
        if strand_id not in self._loaded:
            return self._cleared.pop(strand_id, None)
        context, _ = self._loaded.pop(strand_id)
        self._loaded_bytes -= context.memory_bytes
        return context

    def put(self, strand_id: str, context: StrandContext) -> None:
        self.pop(strand_id)
        self._loaded[strand_id] = context, trio.current_time()
        self._loaded_bytes += context.memory_bytes
        while self._loaded_bytes > _MAX_LOADED_BYTES:
            self._clear_oldest()

    async def run(self, task_status: trio.TaskStatus[None]) -> NoReturn:
        task_status.started()
        while True:
            await trio.sleep(_IDLE_TIMEOUT_SECONDS / 4)
            idle_since = trio.current_time() - _IDLE_TIMEOUT_SECONDS
            while self._loaded and next(iter(self._loaded.values()))[1] < idle_since:
                self._clear_oldest()
                await trio.lowlevel.checkpoint()

    def _clear_oldest(self) -> None:
        strand_id, (context, _) = self._loaded.popitem(last=False)
        self._loaded_bytes -= context.memory_bytes
        context.clear_history()
        self._cleared[strand_id] = context
        if len(self._cleared) > _MAX_CLEARED_CONTEXTS:
            self._cleared.popitem(last=False)
