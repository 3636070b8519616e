"""One HTTP/1.1 connection without a proxy, using trio for I/O and llhttp for parsing.

httpx2's own transport costs more CPU for a streamed reply than all the rest of a turn.
"""

import select
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

import httptools
import httpx2
import trio

from santi.concurrency.exception_groups import unwrap_error
from santi.concurrency.pacing import WorkQueue, wait_for_budget
from santi.outbound.read_batching import BatchedStream, ReadBatcher
from santi.outbound.tls import get_ssl_context

CONNECT_TIMEOUT_SECONDS = 20
CONNECT_TIMEOUT_MESSAGE = f"no connection within {CONNECT_TIMEOUT_SECONDS} s"

_MAX_HEADER_BYTES = 256 * 1024
_STREAM_ERRORS = (trio.BrokenResourceError, trio.ClosedResourceError)
_PARSER_ERRORS = (httptools.HttpParserError, httptools.HttpParserUpgrade)
_FRAMING_HEADERS = (b"content-length", b"transfer-encoding")


class DirectConnection(httpx2.AsyncBaseTransport):
    """Connects on its first request. Requests must be sequential and share one origin."""

    def __init__(self, batcher: ReadBatcher) -> None:
        self._batcher = batcher
        self._tcp_stream: BatchedStream | None = None
        self._stream: trio.abc.Stream | None = None
        self._reader: _ResponseReader | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Return once the response headers have arrived. On error, the caller must `aclose`."""
        data = _serialize_head(request) + await request.aread()
        stream = self._stream = self._stream or await self._connect(request.url)
        assert self._tcp_stream is not None
        stop_batching = partial(self._batcher.streams.discard, self._tcp_stream)
        reader = self._reader = _ResponseReader(stream, stop_batching)
        # A server may reject a large request and disconnect before it has read all of it.
        with suppress(*_STREAM_ERRORS):
            await stream.send_all(data)
        del data
        await reader.receive_headers()
        self._batcher.streams.add(self._tcp_stream)
        return httpx2.Response(reader.status, headers=reader.headers, stream=reader)

    def is_reusable(self) -> bool:
        """Whether the last response was received completely and allows keep-alive."""
        return self._reader is not None and self._reader.complete and self._reader.keep_alive

    def is_stale(self) -> bool:
        """Whether the server has closed this idle connection or sent unsolicited data on it."""
        assert self._tcp_stream is not None
        poller = select.poll()
        poller.register(self._tcp_stream.socket, select.POLLIN)
        return bool(poller.poll(0))

    async def aclose(self) -> None:
        if self._tcp_stream is not None:
            self._tcp_stream.socket.close()

    async def _connect(self, url: httpx2.URL) -> trio.abc.Stream:
        host, use_tls = url.raw_host.decode(), url.scheme == "https"
        try:
            with trio.fail_after(CONNECT_TIMEOUT_SECONDS):
                connected = await trio.open_tcp_stream(host, url.port or (443 if use_tls else 80))
                stream = self._tcp_stream = BatchedStream(connected, self._batcher)
                if not use_tls:
                    return stream
                tls_stream = trio.SSLStream(
                    stream,
                    get_ssl_context(),
                    server_hostname=host.removesuffix("."),
                    https_compatible=True,
                )
                await tls_stream.do_handshake()
                return tls_stream
        except trio.TooSlowError:
            raise httpx2.ConnectTimeout(CONNECT_TIMEOUT_MESSAGE) from None
        except (OSError, UnicodeError, trio.BrokenResourceError) as error:
            cause: BaseException = error
            if isinstance(error.__cause__, ExceptionGroup | ssl.SSLError):
                cause = unwrap_error(error.__cause__)  # A group has one error for each address.
            raise httpx2.ConnectError(str(cause)) from cause


class _ResponseReader(httpx2.AsyncByteStream):
    """Parses one response and iterates over its body. The `on_` methods are llhttp's callbacks."""

    def __init__(self, stream: trio.abc.ReceiveStream, on_close: Callable[[], None]) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.complete = self.keep_alive = False
        self._stream = stream
        self._on_close = on_close
        self._chunks: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)

    async def receive_headers(self) -> None:
        received_bytes = 0
        try:
            while not self.status:
                if received_bytes > _MAX_HEADER_BYTES:
                    message = f"response headers exceed {_MAX_HEADER_BYTES} bytes"
                    raise httpx2.RemoteProtocolError(message)
                received_bytes += await self._receive_data()
        except BaseException:
            await self.aclose()
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        """Return all body bytes that have arrived since the last call."""
        while not self._chunks:
            if self.complete:
                raise StopAsyncIteration
            await self._receive_data()
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    async def aclose(self) -> None:
        self._on_close()
        del self._parser  # It refers back to this object.

    def on_message_begin(self) -> None:
        if self.complete:
            raise httpx2.RemoteProtocolError("received two responses to one request")
        self.headers.clear()  # Those of an interim (1xx) response.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Otherwise it is a trailer.
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.keep_alive = status, self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self._chunks.append(data)

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)

    async def _receive_data(self) -> int:
        """Feed one read to the parser, and return its size in bytes."""
        try:
            data = await self._stream.receive_some()
            await wait_for_budget(WorkQueue.STREAMS)
            self._parser.feed_data(data)
        except _STREAM_ERRORS as error:
            raise httpx2.ReadError(str(error) or type(error).__name__) from error
        except _PARSER_ERRORS as error:
            if not self.complete:
                raise httpx2.RemoteProtocolError(f"invalid HTTP response: {error}") from None
            self.keep_alive = False
        if not data:
            if not self.status or any(name.lower() in _FRAMING_HEADERS for name, _ in self.headers):
                raise httpx2.RemoteProtocolError("the server closed the connection")
            self.complete, self.keep_alive = True, False
        return len(data)


def _serialize_head(request: httpx2.Request) -> bytes:
    request_line = b"%b %b HTTP/1.1" % (request.method.encode(), request.url.raw_path)
    lines = [request_line, *map(b": ".join, request.headers.raw), b"\r\n"]
    head = b"\r\n".join(lines)
    if not head.count(b"\r") == head.count(b"\n") == len(lines):
        raise httpx2.LocalProtocolError("a request header contains a line break")
    return head
