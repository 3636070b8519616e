"""The request context that a route receives, and its non-JSON response type."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Concatenate
from urllib.parse import quote, urlencode

import msgspec
import trio
from msgspec import Struct

from santi import jsontext
from santi.http.request_body import BodyBudget, Request
from santi.http.server.channel import Channel
from santi.operations import fields
from santi.runtime import Runtime
from santi.security.principal import Principal

_LARGE_BODY_BYTES = 1024 * 1024


class Stream(Struct):
    """A non-JSON body: bytes, or an async generator that is closed with the response."""

    chunks: bytes | AsyncIterator[bytes]
    content_type: str


class Exchange:
    """One request, and the status and headers of its response."""

    __slots__ = (
        "_body_budget",
        "headers",
        "principal",
        "request",
        "response_headers",
        "runtime",
        "status",
    )

    def __init__(
        self, runtime: Runtime, request: Request, status: int, body_budget: BodyBudget
    ) -> None:
        self._body_budget = body_budget
        self.runtime = runtime
        self.request = request
        self.headers: dict[bytes, bytes] = dict(request.scope["headers"])
        self.principal: Principal = "anonymous"  # Until `access` authenticates the caller.
        self.status = status
        self.response_headers: dict[str, str] = {}

    @property
    def channel(self) -> Channel:
        channel: Channel = self.request.scope["state"]["channel"]
        return channel

    def get_header(self, name: str) -> str:
        """Return the request header `name`, which must be lower case, or "" if it is absent."""
        return self.headers.get(name.encode(), b"").decode("latin-1")

    async def read_body(self) -> bytes:
        return await self.request.body.read_all(self._body_budget)

    async def decode_body[T](self, decoder: msgspec.json.Decoder[T]) -> T:
        data = (await self.read_body()).removeprefix(b"\xef\xbb\xbf")
        if len(data) > _LARGE_BODY_BYTES:  # Joining and decoding get separate loop iterations.
            await trio.lowlevel.checkpoint()
        try:
            return jsontext.decode(decoder, data or b"{}")
        except msgspec.DecodeError as error:
            raise fields.convert_decode_error(error, decoder.type) from None

    def call_operation[**P, R](
        self,
        operation: Callable[Concatenate[Runtime, Any, P], R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Call `operation` as this request's principal, whose type the route's `Access` sets."""
        return operation(self.runtime, self.principal, *args, **kwargs)

    def link_next_page(self, next_query: dict[str, str]) -> None:
        query = urlencode(self.request.args.to_dict() | next_query)
        self.response_headers["Link"] = f'<{quote(self.request.path)}?{query}>; rel="next"'
