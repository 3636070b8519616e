"""Which strands may differ between the estate and the transcript index."""

import logging
from collections import deque
from itertools import islice

_LONG_BUILD_SECONDS = 2.0
_log = logging.getLogger(__name__)


class Backlog:
    """A comparison of all strands in id order, followed by a queue of those that changed."""

    def __init__(self) -> None:
        self.changed_ids: set[str] = set()  # Not yet in the queue.
        self.comparison_cursor: str | None = ""  # The last id compared, or None when finished.
        self._queue: deque[str] = deque()
        self._dequeued_count = 0
        # The progress of the current build, which ends when the comparison and the queue do.
        self._compared_count = self._completed_count = 0
        self._build_seconds = 0.0

    def restart_comparison(self) -> None:
        self.comparison_cursor = ""
        self._compared_count = self._completed_count = 0

    def enqueue_changes(self) -> int:
        """Return the queue position that covers every change so far, for `has_reached`."""
        self._queue.extend(sorted(self.changed_ids))
        self.changed_ids.clear()
        return self._dequeued_count + len(self._queue)

    def has_reached(self, position: int) -> bool:
        return self.comparison_cursor is None and self._dequeued_count >= position

    def list_queued_ids(self, limit: int) -> list[str]:
        return list(islice(self._queue, limit))

    def advance_comparison(self, cursor: str | None, compared_count: int) -> None:
        self.comparison_cursor = cursor
        self._compared_count += compared_count
        self._completed_count += compared_count

    def dequeue_ids(self, count: int) -> None:
        for _ in range(count):
            self._queue.popleft()
        self._dequeued_count += count
        self._completed_count += count

    def get_percent(self, strand_count: int) -> int:
        """The progress of an unfinished build, from 0 to 99, in an estate of `strand_count`."""
        remaining_count = len(self._queue)
        if self.comparison_cursor is not None:
            remaining_count += max(strand_count - self._compared_count, 0)
        return 100 * self._completed_count // (self._completed_count + max(remaining_count, 1))

    def record_slice(self, duration_seconds: float, strand_count: int) -> None:
        """Log the start and the end of a build whose slices exceed `_LONG_BUILD_SECONDS` in sum."""
        was_long = self._build_seconds > _LONG_BUILD_SECONDS
        self._build_seconds += duration_seconds
        if self.comparison_cursor is None and not self._queue:
            if was_long:
                _log.info("Indexed the transcripts in %.0f s of work.", self._build_seconds)
            self._completed_count, self._build_seconds = 0, 0.0
        elif not was_long and self._build_seconds > _LONG_BUILD_SECONDS:
            percent = self.get_percent(strand_count)
            _log.info("Indexing the transcripts of %d strands: %d%% done.", strand_count, percent)
