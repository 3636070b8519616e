"""The stream that wraps a client's socket for hypercorn."""

import os

import trio

from santi.concurrency.pacing import WorkQueue, wait_for_budget


class Channel(trio.abc.HalfCloseableStream):
    """Applies the loop's time budget to reads, and coalesces a short response into one write."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self.socket = stream.socket
        self.cancel_scope = trio.CancelScope()
        self.is_operator_peer: bool | None = None  # Set by the first request without a key.
        self._stream = stream
        self._buffers_next_write = False
        self._write_buffer = b""

    def buffer_next_write(self) -> None:
        """Buffer the next write until the following one, even if that is empty."""
        self._buffers_next_write = True

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        data = await self._stream.receive_some(max_bytes)
        await wait_for_budget(WorkQueue.REQUESTS)
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if self._buffers_next_write:
            self._buffers_next_write, self._write_buffer = False, self._write_buffer + data
            return
        if self._write_buffer:
            data, self._write_buffer = self._write_buffer + data, b""
        # hypercorn has just passed a checkpoint. The stream would add another loop iteration.
        try:
            written_bytes = os.write(self.socket.fileno(), data) if data else 0
        except OSError:
            written_bytes = 0  # The stream waits, or raises the error in Trio's form.
        try:
            if written_bytes < len(data):
                await self._stream.send_all(memoryview(data)[written_bytes:])
        except trio.BrokenResourceError:
            # With a pipelined request buffered, hypercorn would wait forever to start it.
            self.cancel_scope.cancel()
            raise

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()
