"""Receipts and their pending inbox items."""

from collections import Counter
from itertools import islice
from typing import Literal

import trio
from msgspec import Struct

from santi.concurrency.notifier import wait_until
from santi.operations.fields import WaitSeconds
from santi.operations.paging import Page, Paging, read_page
from santi.runtime import Runtime
from santi.security.principal import Principal, ZonePrincipal
from santi_estate import views
from santi_estate.ceremonies import turn_completion
from santi_estate.errors import NotFoundError
from santi_estate.lifecycle import RECEIPT_SETTLED, ReceiptState
from santi_estate.records import inbox, strands, timeline
from santi_estate.records.receipts import RECEIPTS, UNANSWERED, Receipt
from santi_estate.records.turns import TURNS
from santi_estate.storage.table import SEPARATOR, Txn
from santi_estate.views import Acceptance, ReceiptStatus

_COUNT_BATCH_ROWS = 1000  # Index rows read without yielding to the event loop.


class WaitQuery(Struct):
    wait_seconds: WaitSeconds = 0


class UnansweredQuery(Paging):
    state: Literal["turn_failed", "withdrawn"] = "turn_failed"
    strand: str | None = None


class InboxItem(Acceptance, kw_only=True):
    message: timeline.Message | None  # None once withdrawn.
    turn: str | None
    error: str | None


class FailedCount(Struct):
    strand: str
    count: int


async def get_receipt(
    runtime: Runtime, principal: Principal, inbox_id: str, query: WaitQuery
) -> ReceiptStatus:
    """With `wait_seconds`, responds when it settles. A zone gets only its own, without effects."""
    zone = principal.zone if isinstance(principal, ZonePrincipal) else None
    with runtime.estate.read() as txn:
        receipt = RECEIPTS.get(txn, inbox_id)
    if receipt is None or (zone and receipt.zone != zone.prefix):
        raise NotFoundError(
            f"There is no receipt {inbox_id[:80]!r}. Check the id.", field="receipt"
        )
    receipt = await wait_for_receipt(runtime, inbox_id, query.wait_seconds)
    with runtime.estate.read() as txn:
        return views.build_receipt_status(txn, receipt, with_effects=zone is None)


async def withdraw_receipt(runtime: Runtime, principal: Principal, inbox_id: str) -> ReceiptStatus:
    """Withdraw a pending or failed item."""
    return await runtime.estate.commit(
        lambda txn: views.build_receipt_status(
            txn, turn_completion.withdraw_and_resolve(txn, inbox_id)
        )
    )


async def list_unanswered(
    runtime: Runtime, principal: Principal, query: UnansweredQuery
) -> Page[list[InboxItem]]:
    """List failed or withdrawn receipts, ordered by strand."""
    key_prefix = [query.state, query.strand] if query.strand else [query.state]
    with runtime.estate.read() as txn:
        return read_page(
            query,
            lambda after: (
                (key, _read_inbox_item(txn, key.rpartition(SEPARATOR)[2]))
                for key, _ in UNANSWERED.scan(txn, *key_prefix, after=after)
            ),
        )


async def count_failed_receipts(
    runtime: Runtime, principal: Principal, query: Paging
) -> Page[list[FailedCount]]:
    """Count the failed receipts of each strand that has any, ordered by strand."""
    counts: Counter[str] = Counter()
    after = query.after and query.after + "\x01"  # Sorts after all of that strand's keys.
    while len(counts) <= query.limit:
        with runtime.estate.read() as txn:
            rows = UNANSWERED.scan(txn, ReceiptState.TURN_FAILED, after=after)
            keys = [key for key, _ in islice(rows, _COUNT_BATCH_ROWS)]
        if not keys:
            break
        counts.update(key.partition(SEPARATOR)[0] for key in keys)
        after = keys[-1]
        await trio.lowlevel.checkpoint()
    return read_page(
        query, lambda _: ((strand, FailedCount(strand, count)) for strand, count in counts.items())
    )


async def list_inbox(
    runtime: Runtime, principal: Principal, strand_id: str, query: Paging
) -> Page[list[InboxItem]]:
    with runtime.estate.read() as txn:
        strands.STRANDS.require(txn, strand_id)
        return read_page(
            query,
            lambda after: (
                (key, _read_inbox_item(txn, item.receipt))
                for key, item in inbox.INBOX.scan(txn, strand_id, after=after)
            ),
        )


async def wait_for_receipt(runtime: Runtime, inbox_id: str, wait_seconds: float) -> Receipt:
    """Return the receipt once it has settled, or in its current state after `wait_seconds`."""
    return await wait_until(
        runtime.notifier,
        inbox_id,
        lambda: runtime.estate.read_record(RECEIPTS, inbox_id),
        lambda receipt: receipt.state in RECEIPT_SETTLED,
        wait_seconds,
    )


def _read_inbox_item(txn: Txn, inbox_id: str) -> InboxItem:
    receipt = RECEIPTS.require(txn, inbox_id)
    message = timeline.MESSAGES.get(txn, receipt.message)
    turn_id = receipt.steps[-1].turn
    turn = TURNS.get(txn, turn_id) if turn_id else None
    return InboxItem(
        inbox_id,
        inbox_id,
        receipt.strand,
        receipt.state,
        message=message,
        turn=turn_id,
        error=turn.error if turn else None,
    )
