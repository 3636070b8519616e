"""A webhook is a named endpoint that routes one service's signed deliveries to one soul."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from santi_estate.errors import ConflictError
from santi_estate.ids import Timestamp
from santi_estate.records import inbox, receipts, strands
from santi_estate.records.souls import require_live_soul
from santi_estate.storage.table import Table, Txn
from santi_estate.values import Name, TextPart, VariableName


class WebhookSpec(Struct, kw_only=True):
    name: Name
    adaptor: Literal["github"]
    soul: str
    credential: Annotated[VariableName, Meta(description="The server's variable for the secret.")]
    strategy: Literal["per_thread", "single"] = "per_thread"


class Webhook(WebhookSpec, kw_only=True):
    created: Timestamp
    updated: Timestamp


WEBHOOKS: Table[Webhook] = Table("webhooks", Webhook, "webhook")


def ensure_webhook(txn: Txn, spec: WebhookSpec) -> Webhook:
    require_live_soul(txn, spec.soul)
    expected = structs.asdict(spec)
    if (webhook := WEBHOOKS.get(txn, spec.name)) is None:
        webhook = Webhook(**expected, created=txn.now, updated=txn.now)
        WEBHOOKS.put(txn, spec.name, webhook)
    for name, value in expected.items():
        if getattr(webhook, name) != value:
            raise ConflictError(
                f"Webhook {spec.name} exists with another `{name}`. Use a new name.", field=name
            )
    return webhook


def ingest_delivery(
    txn: Txn, webhook: Webhook, label: str, text: str, request: receipts.Request
) -> receipts.Receipt:
    if existing := receipts.find_replayed_receipt(txn, request):
        return existing
    strand = strands.get_or_create_labelled(txn, webhook.soul, label, f"webhook {webhook.name}")
    return inbox.enqueue_message(txn, strand, (TextPart(text),), source=label, request=request)
