"""Combining concurrent `ingest` calls into `/ingest/batch` requests.

There is no background task and no timer. One caller at a time sends everything that is queued,
and the calls that arrive meanwhile form the next batch. A single request in flight preserves order.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anyio
import msgspec
from anyio.lowlevel import checkpoint

from santi_client.errors import ClientError, RateLimitError, UnavailableError, build_api_error
from santi_client.models import Acceptance, Fault
from santi_client.session import Backoff

_MAX_BATCH_ITEMS = 1000
_MAX_BATCH_BYTES = 1024 * 1024


@dataclass(slots=True, eq=False)
class _Call:
    label: str
    encoded_item: msgspec.Raw
    result: Acceptance | ClientError | None = None
    is_retryable: bool = False  # `result` is this item's own 429 or 503.
    wake_up: anyio.Event | None = None

    def notify(self) -> None:
        if self.wake_up:
            self.wake_up.set()


class IngestBatcher:
    def __init__(
        self,
        post_items: Callable[[list[msgspec.Raw]], Awaitable[list[dict[str, Any]]]],
        retry_timeout_seconds: float,
    ) -> None:
        self._post_items = post_items
        self._retry_timeout_seconds = retry_timeout_seconds
        self._queue: dict[_Call, None] = {}  # An ordered set. A call stays until it returns.
        self._is_sending = False

    async def submit_item(self, item: dict[str, Any]) -> Acceptance:
        """If this is cancelled, `item` may or may not be stored. Other calls are unaffected."""
        call = _Call(item["label"], msgspec.Raw(msgspec.json.encode(item)))
        backoff = Backoff(self._retry_timeout_seconds)
        self._queue[call] = None
        try:
            while not isinstance(call.result, Acceptance):
                if call.result and call.is_retryable:
                    await anyio.sleep(backoff.compute_delay(call.result))
                    call.result = None
                elif call.result:
                    raise call.result
                elif not self._is_sending and self._select_calls(1):
                    await self._send_batch()
                else:
                    call.wake_up = anyio.Event()
                    await call.wake_up.wait()
            return call.result
        finally:
            if call in self._queue:
                del self._queue[call]
                self._notify_next_sender()

    def _select_calls(self, max_count: int) -> list[_Call]:
        """Return the oldest calls to send. A call in backoff blocks its label's later calls."""
        calls: list[_Call] = []
        blocked_labels, size_bytes = set(), 0
        for call in self._queue:
            if call.result:
                blocked_labels.add(call.label)
            elif call.label not in blocked_labels:
                size_bytes += len(call.encoded_item)
                if calls and (len(calls) == max_count or size_bytes > _MAX_BATCH_BYTES):
                    break
                calls.append(call)
        return calls

    async def _send_batch(self) -> None:
        """If this is cancelled, another caller repeats the batch with the same keys."""
        self._is_sending = True
        try:
            # Runnable tasks join the batch. Trio orders an iteration randomly, so it takes two.
            await checkpoint()
            await checkpoint()
            if not (calls := self._select_calls(_MAX_BATCH_ITEMS)):
                return
            results: list[Acceptance | ClientError]
            try:
                rows = await self._post_items([call.encoded_item for call in calls])
                results = [_parse_result(row) for row in rows]
                retryable_errors: tuple[type[ClientError], ...] = (RateLimitError, UnavailableError)
            except ClientError as error:  # The request has used up its own retries.
                results, retryable_errors = [error] * len(calls), ()
            for call, result in zip(calls, results, strict=True):
                call.result, call.is_retryable = result, isinstance(result, retryable_errors)
                if not call.is_retryable:
                    self._queue.pop(call, None)
                call.notify()
        finally:
            self._is_sending = False
            self._notify_next_sender()

    def _notify_next_sender(self) -> None:
        if not self._is_sending:
            for call in self._select_calls(1):
                call.notify()


def _parse_result(row: dict[str, Any]) -> Acceptance | ClientError:
    if "error" not in row:
        return msgspec.convert(row, Acceptance)
    return build_api_error(row["status"], msgspec.convert(row["error"], Fault))
