"""One attempt over HTTP: post a JSON body, and feed the response's events to an adapter's reader.

Vendor-specific headers and bodies come from the adapter. Requests go straight to the connection
pool, so there are no cookies, and no redirect can send the API key to another host.
"""

import ssl
from collections.abc import Mapping
from contextlib import aclosing, suppress
from typing import Protocol

import httpx2
import trio

from santi.concurrency.pacing import WorkQueue, wait_for_budget
from santi.outbound.client import DEFAULT_HEADERS
from santi.outbound.errors import CONNECT_ERRORS, describe_request_error, find_tls_error
from santi.outbound.pool import ConnectionPool
from santi.outbound.read_batching import ReadBatcher
from santi.outbound.urls import parse_http_url
from santi.providers.delta_merger import DeltaMerger
from santi.providers.failures import classify_error
from santi.providers.protocol import ProviderError, Trouble
from santi_contract.sse import EventParser, EventTooLargeError, RawEvent, StreamTooLargeError
from santi_estate.errors import InvalidError

# The wait for the end of the response after the final event, which allows connection reuse.
DRAIN_SECONDS = 0.1
_ERROR_BODY_TIMEOUT_SECONDS = 5
MAX_EVENT_BYTES = 16 * 1024 * 1024
MAX_STREAM_BYTES = 256 * 1024 * 1024
_MAX_ERROR_BYTES = 64 * 1024
_MAX_MESSAGE_CHARACTERS = 1000
_MIN_MASKED_CHARACTERS = 8
_EVENTS_PER_ITERATION = 100
_HEARTBEATS = (b"ping", b"keepalive", b"heartbeat")


class EventReader(Protocol):
    # None until the reply is complete. After that, the timeout for trailing events.
    linger_seconds: float | None
    merger: DeltaMerger

    def feed(self, data: bytes) -> None: ...

    def record_activity(self) -> None:
        """Called for bytes that contain no event for `feed`, such as keepalives and comments."""

    def finish(self) -> None:
        """Emit the remaining events of a complete reply."""


class Transport:
    """Sends `headers`, overridden by `profile_headers`, with every request.

    `api_key` is only validated. Errors mask it and the values of `profile_headers`.
    """

    def __init__(
        self,
        name: str,
        base_url: str,
        route: str,
        headers: Mapping[str, str],
        api_key: str,
        profile_headers: Mapping[str, str] = frozendict(),
    ) -> None:
        self._name = name
        self._base_url = _parse_base_url(name, base_url)
        self._api_key = api_key
        self._profile_headers = profile_headers
        if not (api_key.isascii() and api_key.isprintable()):
            raise InvalidError(
                f"the api_key of [providers.{name}] has a line break or a character outside "
                "ASCII: copy it again",
                field=f"providers.{name}.api_key",
            )
        self.pool = ConnectionPool(self._base_url, idempotent=True)
        self.headers = httpx2.Headers({"Host": self._base_url.netloc.decode(), **DEFAULT_HEADERS})
        self.headers.update(headers)
        self.headers.update(profile_headers)
        self._post_url = self.build_url(route)
        self._post_headers = [*self.headers.raw, (b"Content-Type", b"application/json")]

    async def post(self, body: bytes, reader: EventReader) -> None:
        """Return once `reader` has finished a complete reply, or raise `ProviderError`."""
        try:
            await self._stream_response(body, reader)
            reader.finish()
        except httpx2.RequestError as error:
            raise self._format_error(self._convert_error(error)) from None
        except ProviderError as error:
            raise self._format_error(error) from None

    async def get_status(self, route: str) -> int:
        """Return the status code of a GET request, or raise `ProviderError`."""
        request = httpx2.Request("GET", self.build_url(route), headers=self.headers)
        try:
            response = await self.pool.handle_async_request(request)
        except httpx2.RequestError as error:
            raise self._format_error(self._convert_error(error)) from None
        await response.aclose()
        return response.status_code

    def build_url(self, route: str) -> httpx2.URL:
        path, separator, query = self._base_url.raw_path.partition(b"?")
        raw_path = path.rstrip(b"/") + route.encode() + separator + query
        return self._base_url.copy_with(raw_path=raw_path, fragment=None)

    async def _stream_response(self, body: bytes, reader: EventReader) -> None:
        headers = [*self._post_headers, (b"Content-Length", b"%d" % len(body))]
        # With `stream`, unlike `content`, httpx2 does not compute the headers again.
        stream = httpx2.ByteStream(body)
        request = httpx2.Request("POST", self._post_url, headers=headers, stream=stream)
        response = await self.pool.handle_async_request(request)
        try:
            if response.status_code != 200:
                fields = {name.lower(): value for name, value in response.headers.raw}
                raise classify_error(response.status_code, await _read_error(response), fields)
            await _read_events(response, reader, self.pool.batcher)
        finally:
            await response.aclose()

    def _convert_error(self, error: httpx2.RequestError) -> ProviderError:
        cause = describe_request_error(error)
        if not isinstance(error, CONNECT_ERRORS):
            return ProviderError(Trouble.TRANSIENT, f"disconnected during its reply ({cause})")
        address = self._base_url.netloc.decode()
        if proxy_url := self.pool.proxy_url:
            address += f" through the proxy {proxy_url.netloc.decode()}"
        if isinstance(find_tls_error(error), ssl.SSLCertVerificationError):
            return ProviderError(Trouble.REJECTED, f"is not trusted at {address}: {cause}")
        return ProviderError(Trouble.TRANSIENT, f"cannot be reached at {address} ({cause})")

    def _format_error(self, error: ProviderError) -> ProviderError:
        """Prefix the profile name, and mask the key before truncation could leave part of it."""
        text = str(error)
        if len(self._api_key) > 3:
            text = text.replace(self._api_key, "[api_key]")
        for name, value in self._profile_headers.items():
            for secret in (value, value.rpartition(" ")[2]):  # The latter omits an auth scheme.
                if len(secret) >= _MIN_MASKED_CHARACTERS:
                    text = text.replace(secret, f"[headers.{name}]")
        text = " ".join(text.split())[:_MAX_MESSAGE_CHARACTERS]
        error.args = (f"provider {self._name!r} {text.encode(errors='replace').decode()}",)
        return error


async def _read_events(
    response: httpx2.Response, reader: EventReader, batcher: ReadBatcher
) -> None:
    parser = EventParser(MAX_EVENT_BYTES, MAX_STREAM_BYTES)
    # Buffered until the first event, to report a response that is not an event stream.
    body_prefix: bytes | None = b""
    chunks = response.aiter_bytes()
    with trio.CancelScope() as scope:
        try:
            async for chunk in chunks:
                events = parser.feed(chunk)
                if not events or events[-1][0] in _HEARTBEATS:
                    reader.record_activity()
                if events:
                    body_prefix = None
                    reader.merger.is_enabled = batcher.is_active
                    linger_seconds = _dispatch_events(events, reader)
                    if linger_seconds is not None:
                        scope.deadline = trio.current_time() + linger_seconds
                    elif len(events) >= _EVENTS_PER_ITERATION and reader.linger_seconds is None:
                        await _yield_to_subscribers(len(events))
                elif body_prefix is not None and len(body_prefix) < _MAX_ERROR_BYTES:
                    body_prefix += chunk
            # Some servers end without the blank line that closes their last event.
            _dispatch_events(parser.feed(b"\n\n"), reader)
        except httpx2.RequestError:
            if reader.linger_seconds is None:
                raise
        except EventTooLargeError as error:
            raise ProviderError(Trouble.TRANSIENT, f"sent {error}") from None
        except StreamTooLargeError as error:
            raise ProviderError(Trouble.REJECTED, f"sent {error}") from None
        finally:
            await chunks.aclose()
    if reader.linger_seconds is not None:
        return
    if body_prefix and body_prefix.lstrip().startswith((b"{", b"[", b"<")):
        raise classify_error(None if b'"error"' in body_prefix else 200, body_prefix)
    raise ProviderError(Trouble.TRANSIENT, "ended its stream before the reply was complete")


def _dispatch_events(events: list[RawEvent], reader: EventReader) -> float | None:
    """Return `reader.linger_seconds` as of the last event fed, or None if none was fed."""
    linger_seconds = None
    try:
        for name, data, _ in events:
            if reader.linger_seconds == DRAIN_SECONDS:
                break
            if name == b"error":
                raise classify_error(None, data[:_MAX_ERROR_BYTES])
            if data and name not in _HEARTBEATS:
                reader.feed(data)
                linger_seconds = reader.linger_seconds
    finally:
        reader.merger.is_enabled = False
        reader.merger.flush()
    return linger_seconds


async def _yield_to_subscribers(event_count: int) -> None:
    """One read can produce more frames than a subscriber is sent in one loop iteration.

    Without yielding, even a fast subscriber would lag until it is disconnected.
    """
    for _ in range(event_count // _EVENTS_PER_ITERATION):
        await trio.lowlevel.checkpoint()
        await wait_for_budget(WorkQueue.STREAMS)


async def _read_error(response: httpx2.Response) -> bytes:
    body = bytearray()
    # The status code is sufficient for classification if the body never ends.
    with trio.move_on_after(_ERROR_BODY_TIMEOUT_SECONDS), suppress(httpx2.RequestError):
        async with aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) >= _MAX_ERROR_BYTES:
                    break
    return bytes(body[:_MAX_ERROR_BYTES])


def _parse_base_url(name: str, base_url: str) -> httpx2.URL:
    url = parse_http_url(base_url)
    if url and not url.userinfo and len(base_url.split()) == 1:
        return url
    raise InvalidError(
        f"the base_url of [providers.{name}] must be an http:// or https:// URL without spaces or "
        "a password, such as http://127.0.0.1:8080/v1",
        field=f"providers.{name}.base_url",
    )
