"""Keep-alive connections to one origin, direct or through a proxy, as an httpx2 transport."""

import ipaddress
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import httpx2
import trio

from santi.addresses import is_loopback
from santi.outbound.direct import CONNECT_TIMEOUT_MESSAGE, CONNECT_TIMEOUT_SECONDS, DirectConnection
from santi.outbound.read_batching import ReadBatcher
from santi.outbound.tls import get_ssl_context
from santi.outbound.urls import parse_http_url
from santi_estate.errors import InvalidError

type _Connection = DirectConnection | ProxyConnection

_KEEPALIVE_SECONDS = 60
# Servers print these as their address, and Linux routes a connection to them over loopback.
_UNSPECIFIED_ADDRESSES = ("0.0.0.0", "::")


def select_proxy(url: httpx2.URL) -> httpx2.URL | None:
    """Return the environment's proxy for `url`, or None for a direct connection.

    Raises `InvalidError` if the variable that applies is not an HTTP proxy's URL.
    """
    host = url.raw_host.decode().removesuffix(".")
    # A proxy would connect to its own loopback interface, and would see the credentials.
    if is_loopback(host) or host.endswith(".localhost") or host in _UNSPECIFIED_ADDRESSES:
        return None
    proxies = getproxies_environment()
    scheme = url.scheme if url.scheme in proxies else "all"
    address = proxies.get(scheme, "").strip()
    port = url.port or (443 if url.scheme == "https" else 80)
    no_proxy_entries = proxies.get("no", "").replace(",", " ").split()
    if not address or any(_matches_no_proxy(entry, host, port) for entry in no_proxy_entries):
        return None
    if proxy := parse_http_url(address if "://" in address else f"http://{address}"):
        return proxy
    raise InvalidError(
        f"the proxy for {host} is not an http:// or https:// URL: "
        f"correct {scheme.upper()}_PROXY, or add the host to NO_PROXY"
    )


def _matches_no_proxy(entry: str, host: str, port: int) -> bool:
    """The standard library matches only domain names, so addresses are compared here."""
    entry = entry.rpartition("://")[2].removesuffix("/")
    with suppress(ValueError):
        network = entry.removesuffix(f"]:{port}").replace("[", "").replace("]", "")
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    pattern = entry.removeprefix("*.").removesuffix(".")
    return bool(proxy_bypass_environment(f"{host}:{port}", {"no": pattern}))


class ProxyConnection(httpx2.AsyncHTTPTransport):
    """One connection through `proxy_url`, which httpx2 reopens whenever it has been closed.

    One instance for all requests would scan every connection on each request, and would never
    close an idle one.
    """

    def __init__(self, proxy_url: httpx2.URL) -> None:
        context = get_ssl_context()
        proxy_context = context if proxy_url.scheme == "https" else None
        super().__init__(
            verify=context,
            proxy=httpx2.Proxy(proxy_url, ssl_context=proxy_context),
            limits=httpx2.Limits(keepalive_expiry=None),
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        # httpx2's connect timeout does not cover the wait for the response to CONNECT.
        connect_scope = trio.move_on_after(CONNECT_TIMEOUT_SECONDS)

        async def clear_deadline(event: str, details: dict[str, Any]) -> None:
            is_sending = event == "http11.send_request_headers.started"
            if is_sending and details["request"].method != b"CONNECT":
                connect_scope.deadline = math.inf

        request.extensions["trace"] = clear_deadline
        with connect_scope:
            return await super().handle_async_request(request)
        raise httpx2.ConnectTimeout(CONNECT_TIMEOUT_MESSAGE)

    def is_reusable(self) -> bool:
        return True

    def is_stale(self) -> bool:
        return False


class ConnectionPool(httpx2.AsyncBaseTransport):
    """Opens any number of connections to the origin of `url`, and keeps idle ones on a stack.

    A server may close an idle connection just as a request arrives. If `idempotent` is true, that
    request is sent again on a new connection. Otherwise no request is ever sent twice.

    The constructor raises `InvalidError` for an unusable proxy. It loads CA certificates, which
    is slow, so that no request has to.
    """

    def __init__(self, url: httpx2.URL, *, idempotent: bool) -> None:
        self.proxy_url = select_proxy(url)
        self._idempotent = idempotent
        self._idle: deque[tuple[float, _Connection]] = deque()  # Ordered by expiry time.
        self.batcher = ReadBatcher()
        self._closed = False
        if self.proxy_url or url.scheme == "https":
            get_ssl_context()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Return once the headers have arrived. The caller must close the response."""
        while self._idle:
            expiry_time, connection = self._idle.pop()
            if self._idempotent:
                if response := await self._try_idle_connection(connection, request):
                    return response
                break
            if expiry_time > trio.current_time() and not connection.is_stale():
                return await self._send_request(connection, request)
            await connection.aclose()
        connection = (
            ProxyConnection(self.proxy_url) if self.proxy_url else DirectConnection(self.batcher)
        )
        return await self._send_request(connection, request)

    async def close_expired_connections(self) -> NoReturn:
        """No request has to wake this task: a connection released later also expires later."""
        while True:
            if not self._idle:
                await trio.sleep(_KEEPALIVE_SECONDS)
            elif (expiry_time := self._idle[0][0]) > trio.current_time():
                await trio.sleep_until(expiry_time)
            else:
                await self._idle.popleft()[1].aclose()
                await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        """Close the idle connections now, and the others when their responses are closed."""
        self._closed = True
        while self._idle:
            await self._idle.pop()[1].aclose()

    async def _try_idle_connection(
        self, connection: _Connection, request: httpx2.Request
    ) -> httpx2.Response | None:
        """Return None if the server had closed `connection`, with or without a 408."""
        try:
            response = await self._send_request(connection, request)
        except httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError:
            return None
        if response.status_code != httpx2.codes.REQUEST_TIMEOUT:
            return response
        await response.aclose()
        return None

    async def _send_request(
        self, connection: _Connection, request: httpx2.Request
    ) -> httpx2.Response:
        try:
            response = await connection.handle_async_request(request)
        except BaseException:
            await connection.aclose()
            raise
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        release = partial(self._release_connection, connection, response.status_code)
        response.stream = _PooledStream(response.stream, release)
        return response

    async def _release_connection(self, connection: _Connection, status: int) -> None:
        timed_out = status == httpx2.codes.REQUEST_TIMEOUT
        if connection.is_reusable() and not (timed_out or self._closed):
            self._idle.append((trio.current_time() + _KEEPALIVE_SECONDS, connection))
        else:
            await connection.aclose()


class _PooledStream(httpx2.AsyncByteStream):
    """A response body that calls `release` once, when it is closed."""

    def __init__(
        self, stream: httpx2.AsyncByteStream, release: Callable[[], Awaitable[None]]
    ) -> None:
        self._stream = stream
        self._release: Callable[[], Awaitable[None]] | None = release

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        release, self._release = self._release, None
        if release is not None:
            try:
                await self._stream.aclose()
            finally:
                await release()
