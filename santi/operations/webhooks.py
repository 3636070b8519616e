"""Webhooks: registration and signed deliveries."""

import hashlib
import os

from msgspec import Struct

from santi.operations import github
from santi.operations.paging import Page, Paging, read_page
from santi.runtime import Runtime
from santi.security.principal import Principal, WebhookPrincipal
from santi_estate import views
from santi_estate.errors import InvalidError
from santi_estate.records import receipts, webhooks
from santi_estate.records.webhooks import WEBHOOKS, Webhook, WebhookSpec


class Ignored(Struct):
    ignored: str  # The reason.


async def ensure_webhook(runtime: Runtime, principal: Principal, params: WebhookSpec) -> Webhook:
    """Register a webhook. Idempotent; different values for the same `name` are a conflict."""
    if not os.environ.get(params.credential):
        raise InvalidError(
            f"The server's environment has no {params.credential}. "
            "Set it to the webhook's secret in .env, and run `santi-api reload`.",
            field="credential",
        )
    webhook = await runtime.estate.commit(webhooks.ensure_webhook, params)
    runtime.secrets.add(os.environ[params.credential])
    return webhook


async def list_webhooks(
    runtime: Runtime, principal: Principal, query: Paging
) -> Page[list[Webhook]]:
    with runtime.estate.read() as txn:
        return read_page(query, lambda after: WEBHOOKS.scan(txn, after=after))


async def deliver_webhook(
    runtime: Runtime, principal: WebhookPrincipal, event: str, delivery: str, payload: bytes
) -> views.Acceptance | Ignored:
    """Store a GitHub event. A repeated `delivery` id returns the first receipt."""
    webhook, name = principal.webhook, principal.webhook.name
    message = github.parse_delivery(event, payload, runtime.settings.webhooks.github)
    if isinstance(message, str):
        return Ignored(message)
    if not delivery:
        raise InvalidError("The X-GitHub-Delivery header is missing.", field="X-GitHub-Delivery")
    label = f"github:{name}" if webhook.strategy == "single" else f"github:{name}:{message.thread}"
    digest = hashlib.sha256(b"\0".join((b"github", event.encode(), payload))).digest()
    request = receipts.build_request_from_digest(f"webhook {name}", delivery, digest)
    receipt = await runtime.estate.commit(
        webhooks.ingest_delivery, webhook, label, message.text, request
    )
    return views.build_acceptance(receipt)
