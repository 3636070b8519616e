"""A sent message. On an idle strand its turn starts in the same commit."""

from collections.abc import Sequence

from santi_estate.ceremonies import ownership
from santi_estate.records import inbox, receipts, turns
from santi_estate.records.strands import STRANDS
from santi_estate.storage.table import Txn
from santi_estate.values import Part


def send_message(
    txn: Txn,
    strand_id: str,
    parts: Sequence[Part],
    *,
    request: receipts.Request | None,
    interrupt: bool,
    budget_bytes: int | None,
    source: str | None = None,
    response_schema: str | None = None,
) -> receipts.Receipt:
    """If `budget_bytes` is None, as during shutdown, no turn is started."""
    strand = STRANDS.require(txn, strand_id)
    if existing := receipts.find_replayed_receipt(txn, request):
        return existing
    receipt = inbox.enqueue_message(
        txn, strand, parts, source=source, request=request, response_schema=response_schema
    )
    if strand.turn:
        if interrupt:
            ownership.request_stop(txn, strand.turn, "operator")
    elif budget_bytes is not None and not (strand.held or strand.paused):
        turns.start_turn(txn, strand, budget_bytes, "strand_send")
    return receipt
