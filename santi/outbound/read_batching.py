"""Fewer and larger socket reads while many responses are streaming from one origin.

Reading a delta and writing it to a subscriber cost several times as much as parsing it, and cost
the same for several deltas as for one.
"""

import math
import os

import trio

_MIN_STREAM_COUNT = 32
_READ_INTERVAL_SECONDS = 0.03
_TICK_SECONDS = 0.005
_MAX_SMALL_READ_BYTES = 4096  # After a larger read, more data is probably waiting.
_DEFAULT_READ_BYTES = 65536


class ReadBatcher:
    def __init__(self) -> None:
        self.streams: set[BatchedStream] = set()  # Those that are receiving a response body.
        self._ticks: dict[int, trio.Event] = {}

    @property
    def is_active(self) -> bool:
        return len(self.streams) >= _MIN_STREAM_COUNT

    async def wait_for_interval(self) -> None:
        """Streams that are due in the same tick share one timer, which the first of them owns."""
        tick = math.ceil((trio.current_time() + _READ_INTERVAL_SECONDS) / _TICK_SECONDS)
        if tick in self._ticks:
            await self._ticks[tick].wait()
            return
        self._ticks[tick] = trio.Event()
        try:
            await trio.sleep_until(tick * _TICK_SECONDS)
        finally:
            self._ticks.pop(tick).set()


class BatchedStream(trio.abc.Stream):
    """A socket that waits after a small read. Data that follows a longer silence is not delayed.

    It is below TLS, which returns only one record for each read.
    """

    def __init__(self, stream: trio.SocketStream, batcher: ReadBatcher) -> None:
        self.socket = stream.socket
        self._stream = stream
        self._batcher = batcher
        self._last_read_bytes = 0

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        is_batching = self._batcher.is_active and self in self._batcher.streams
        data = b""
        if is_batching and self._last_read_bytes < _MAX_SMALL_READ_BYTES:
            await self._batcher.wait_for_interval()
            data = self._read_available(max_bytes or _DEFAULT_READ_BYTES)
        data = data or await self._stream.receive_some(max_bytes)
        self._last_read_bytes = len(data)
        return data

    def _read_available(self, max_bytes: int) -> bytes:
        """Unlike `receive_some` of the wrapped stream, this adds no second checkpoint."""
        try:
            return os.read(self.socket.fileno(), max_bytes)
        except BlockingIOError:
            return b""
        except OSError as error:
            raise trio.BrokenResourceError(f"socket connection broken: {error}") from error

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()
