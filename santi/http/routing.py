"""Declaring a route. Its handler's signature is both its validation and its entry in OpenAPI.

A handler is an operation or, where HTTP needs more, a function that takes `exchange` first:

    async def send_message(
        runtime: Runtime, principal: Principal, strand_id: str, params: Send
    ) -> Sent: ...

    Route("POST", "/strands/{strand_id}/send", send_message)

The Structs `params` and `query` are decoded from the body and the query string, and a field that
they do not declare is a 400. Other parameters come from the path, where `{name}` is one segment and
`{*name}` is the rest. A result of `None` is a 204, and a `Page` is its content and a `Link` header.
An operation receives ids: `operations/references.py` resolves names and prefixes before the call.
"""

import enum
import typing
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from santi.http.exchange import Exchange, Stream
from santi.operations import agent_rules, fields, references, unknown_fields
from santi.operations.paging import Page
from santi.security.principal import AgentPrincipal
from santi.streams.frames import Frames

PREFIX = "/api/v1"


class Access(enum.Enum):
    """Who may call a route, apart from scoped tokens, for which see `agent_rules`."""

    OPERATOR = "operator"
    ZONE = "zone"
    OPERATOR_OR_ZONE = "operator or zone"
    OPEN = "open"  # Public, or authenticated by the handler.


class _EmptyBody(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a route that declares none: absent, `{}` or `null`."""


class Route:
    def __init__(
        self,
        method: str,
        path: str,
        handler: Callable[..., Awaitable[object]],
        *,
        name: str = "",  # The public operation id, if it differs from the handler's name.
        prefix: str = PREFIX,
        # Further arguments of the handler, by name, each computed from the exchange.
        bindings: Mapping[str, Callable[[Exchange], object]] = frozendict(),
        access: Access = Access.OPERATOR,
        status: int = 200,
        other_statuses: tuple[int, ...] = (),  # Statuses the handler may set, with the same body.
        raw_bodies: tuple[str, ...] = (),  # Media types of a body that the handler reads itself.
        other_media: tuple[str, ...] = (),  # Response media types other than JSON.
        events: Frames | None = None,  # The event types, if the handler returns SSE frames.
        headers: tuple[str, ...] = (),  # Request headers that the route reads itself.
    ) -> None:
        self.method, self.path, self.handler = method, prefix + path, handler
        self.name, self.access, self._bindings = name or handler.__name__, access, bindings
        self.agent_rule = agent_rules.get_agent_rule(self.name)
        self.other_statuses, self.raw_bodies, self.headers = other_statuses, raw_bodies, headers
        self.other_media, self.events = other_media, events or {}
        hints = typing.get_type_hints(handler, include_extras=True)
        self.body_type = unknown_fields.make_strict(hints["params"]) if "params" in hints else None
        self.query_type = hints.get("query")
        self.result_type = hints["return"]
        if typing.get_origin(self.result_type) is Page:
            (self.result_type,) = typing.get_args(self.result_type)
        self._is_operation = "principal" in hints
        # An ingest resolves its `soul` in its ceremony, after the check for a replay.
        self._references = [] if access is Access.ZONE else references.list_reference_fields(hints)
        self.status = 204 if self.result_type is type(None) else status
        self._decoder = msgspec.json.Decoder(self.body_type or _EmptyBody | None)
        self._query_names = self.query_type.__struct_encode_fields__ if self.query_type else ()
        # Browsers, uptime monitors and webhook senders add parameters of their own to open routes.
        self._rejects_unknown = access is not Access.OPEN

    async def call_handler(self, exchange: Exchange, arguments: dict[str, Any]) -> object:
        request = exchange.request
        if request.query_string and self._rejects_unknown:
            unknown_fields.check_query_names(request.args.lists(), self._query_names)
        if self.query_type:
            query = request.args.to_dict()
            try:
                arguments["query"] = msgspec.convert(query, self.query_type, strict=False)
            except msgspec.DecodeError as error:
                raise fields.convert_decode_error(error, self.query_type) from None
        if self.body_type:
            arguments["params"] = await exchange.decode_body(self._decoder)
        elif request.has_body and self._rejects_unknown and not self.raw_bodies:
            await exchange.decode_body(self._decoder)
        for name, get_argument in self._bindings.items():
            arguments[name] = get_argument(exchange)
        if self._references and (
            unresolved := references.list_unresolved(self._references, arguments)
        ):
            estate = exchange.runtime.estate
            await references.resolve_arguments(estate, exchange.principal, unresolved, arguments)
        if isinstance(exchange.principal, AgentPrincipal):
            assert self.agent_rule, "authorize_request rejects a token on a route without a rule"
            with exchange.runtime.estate.read() as txn:
                self.agent_rule(txn, exchange.principal.scope, arguments)
        context = (exchange.runtime, exchange.principal) if self._is_operation else (exchange,)
        result: Any = await self.handler(*context, **arguments)
        if self.events:
            return Stream(result, "text/event-stream")
        if not isinstance(result, Page):
            return result
        if result.next_query:
            exchange.link_next_page(result.next_query)
        return result.content
