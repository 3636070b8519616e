"""Health, metrics, key rotation and the OpenAPI document."""

import functools
from typing import Any

import trio

from santi.http import openapi
from santi.http.exchange import Exchange, Stream
from santi.monitoring.metrics import CONTENT_TYPE
from santi.operations import service
lazy from santi.http.routes import ROUTES_BY_TAG  # Circular: it includes this module's handlers.


async def get_health(exchange: Exchange) -> service.Health:
    """503 while writes are rejected or work is blocked. `incidents` counts the active ones."""
    health = await exchange.call_operation(service.get_health)
    if health.degraded:
        exchange.status = 503
    return health


async def get_metrics(exchange: Exchange) -> Stream:
    return Stream(await exchange.call_operation(service.export_metrics), CONTENT_TYPE)


async def rotate_operator_key(exchange: Exchange) -> None:
    """Replace the operator key, and close the old key's connections.

    Only `santi-api key` reveals the new key, so a holder of the old one cannot obtain it.
    """
    await exchange.call_operation(service.rotate_operator_key, exchange.channel.socket)


async def get_openapi(exchange: Exchange) -> dict[str, Any]:
    return await trio.to_thread.run_sync(get_openapi_document)


@functools.cache
def get_openapi_document() -> dict[str, Any]:
    return openapi.build_document(ROUTES_BY_TAG)
