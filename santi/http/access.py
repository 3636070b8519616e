"""Route authorization. The management API runs commands, so reaching its port is not enough."""

import os
import re

from santi.addresses import is_loopback
from santi.http import peers
from santi.http.exchange import Exchange
from santi.http.routing import Access, Route
from santi.operations import github
from santi.sandbox.admission import KeylessAdmission
from santi.security.agent_tokens import TOKEN_PREFIX
from santi.security.principal import WebhookPrincipal, ZonePrincipal
from santi_estate.errors import ForbiddenError, UnauthorizedError
from santi_estate.records import webhooks, zones

_HOST = re.compile(r"\[([^\]]+)\](?::\d+)?|([^:]+)(?::\d+)?")
_WRONG_KEY = "That is not this server's key or a zone's token. It may have been rotated or revoked."
_KEY_HINT = "Send the key that `santi-api key` prints as a bearer token (SANTI_API_KEY)."


async def authorize_request(exchange: Exchange, route: Route, admission: KeylessAdmission) -> None:
    """Set `exchange.principal`, or raise if `route` excludes that kind of caller."""
    access = route.access
    if access is Access.OPEN:
        return
    scheme, _, token = exchange.get_header("authorization").partition(" ")
    token = token.strip() if scheme.lower() == "bearer" else ""
    zone = None
    if token:
        with exchange.runtime.estate.read() as txn:
            zone = zones.find_zone_by_token(txn, token)
    if zone:
        exchange.principal = ZonePrincipal(zone, token)
        if access is Access.OPERATOR:
            raise ForbiddenError(
                "A downstream's token is only for ingest, events, receipts and stopping a turn."
            )
    elif access is Access.ZONE:
        raise UnauthorizedError(
            "Send a registered downstream's token as `Authorization: Bearer TOKEN`."
        )
    elif token.startswith(TOKEN_PREFIX):
        _authorize_agent(exchange, route, token)
    else:
        await _authorize_operator(exchange, route, token, admission)
        exchange.principal = "operator"


async def authenticate_webhook(
    exchange: Exchange, name: str, signature: str
) -> tuple[WebhookPrincipal, bytes]:
    """Return the principal and the request body if `signature` is valid for webhook `name`."""
    webhook = exchange.runtime.estate.read_record(webhooks.WEBHOOKS, name)
    secret = os.environ.get(webhook.credential, "")
    # Checked first, so that a request which cannot be authentic buffers nothing.
    if secret and github.is_well_formed_signature(signature):
        body = await exchange.read_body()
        if github.is_signed(body, signature, secret):
            return WebhookPrincipal(webhook), body
    raise UnauthorizedError(
        "X-Hub-Signature-256 is missing or wrong. Give the webhook the same secret at GitHub "
        "as in the server's environment."
    )


def _authorize_agent(exchange: Exchange, route: Route, token: str) -> None:
    with exchange.runtime.estate.read() as txn:
        exchange.principal = exchange.runtime.agent_tokens.authenticate_token(txn, token)
    if route.agent_rule is None:
        raise ForbiddenError(
            f"A scoped token may not call {route.method} {route.path}. Ask the operator to do it."
        )


async def _authorize_operator(
    exchange: Exchange, route: Route, token: str, admission: KeylessAdmission
) -> None:
    host, origin = exchange.get_header("host").lower(), exchange.get_header("origin").lower()
    is_same_origin = exchange.get_header("sec-fetch-site") in ("", "same-origin", "none")
    if not is_same_origin or origin not in ("", f"http://{host}", f"https://{host}"):
        raise ForbiddenError(
            "A page from another origin may not use this API. Use santi's own console."
        )
    runtime = exchange.runtime
    if token and runtime.operator_key.authenticate_connection(token, exchange.channel.socket):
        return
    if token:  # A local program whose zone token was revoked must not continue as the operator.
        raise UnauthorizedError(f"{_WRONG_KEY} {_KEY_HINT}")
    if runtime.settings.listen.require_key:
        raise UnauthorizedError(f"This server requires its key. {_KEY_HINT}")
    if not (_has_local_headers(exchange, host) and await _is_operator_peer(exchange, admission)):
        raise UnauthorizedError(
            "Without a key, only the server's own user has access, directly over loopback: "
            f"not through an SSH tunnel, and not from a sandbox. {_KEY_HINT} "
            "In a sandbox, send the scoped token that is in SANTI_API_KEY."
        )


def _has_local_headers(exchange: Exchange, host: str) -> bool:
    parsed = _HOST.fullmatch(host)
    name = parsed and (parsed[1] or parsed[2])
    if not name or not is_loopback(name):
        return False
    return not any(each.startswith((b"forwarded", b"x-forwarded-")) for each in exchange.headers)


async def _is_operator_peer(exchange: Exchange, admission: KeylessAdmission) -> bool:
    """Whether an unconfined process of the server's user holds the client's socket."""
    scope, channel = exchange.request.scope, exchange.channel
    if channel.is_operator_peer is None:
        peer = peers.find_peer_socket(scope["client"], scope["server"])
        channel.is_operator_peer = (
            peer is not None
            and peer.uid == os.geteuid()
            and await admission.is_held_by_untagged_process(peer.inode)
        )
    return channel.is_operator_peer
