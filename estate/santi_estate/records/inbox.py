"""A strand's queue of pending messages. Enqueuing an item is the only way to wake a strand."""

from collections.abc import Sequence

from msgspec import Struct

from santi_estate.errors import LimitExceededError
from santi_estate.ids import new_id
from santi_estate.lifecycle import ReceiptState
from santi_estate.records.receipts import (
    RECEIPTS,
    REQUESTS,
    Receipt,
    Request,
    Step,
    advance_receipt,
)
from santi_estate.records.strands import STRANDS, Strand, save_strand
from santi_estate.records.timeline import MESSAGES, append_entry_id, build_incoming_message
from santi_estate.storage.table import Table, Txn, encode_ordinal, join_key
from santi_estate.values import Part, TextPart, estimate_parts_bytes

MAX_PENDING_ITEMS = 10_000
_MAX_DRAIN_ITEMS = 500  # Bounds the duration of the ceremonies that drain and settle a batch.


class InboxItem(Struct, array_like=True, omit_defaults=True, gc=False):
    receipt: str
    size_bytes: int
    coalesce: str | None = None
    is_exclusive: bool = False  # It shares its turn with no other item.


class InboxReady(Struct, gc=False):
    """An idle strand has pending inbox items."""

    strand: str
    lane: str | None


INBOX: Table[InboxItem] = Table("inbox", InboxItem)
COALESCING: Table[str] = Table("inbox_coalescing", str)


def enqueue_message(
    txn: Txn,
    strand: Strand,
    parts: Sequence[Part],
    *,
    source: str | None,
    request: Request | None = None,
    zone: str | None = None,
    coalesce: str | None = None,
    by_operator: bool = False,
    response_schema: str | None = None,
    is_batched: bool = False,
) -> Receipt:
    """Accept a message and save `strand`. Any rejection is raised before the first write.

    With `coalesce`, it replaces the text of a pending item with the same key, and is exempt from
    the pending limit. The caller has checked `request` with `receipts.find_replayed_receipt`.
    With `is_batched`, the caller calls `save_and_wake` after the last message for `strand`.
    """
    if coalesce is None and strand.pending >= MAX_PENDING_ITEMS:
        raise LimitExceededError(
            f"Strand {strand.id} has {MAX_PENDING_ITEMS} items pending, so this one was not "
            "stored. Send it again later."
        )
    message = build_incoming_message(txn, parts, source, by_operator=by_operator)
    receipt = None if coalesce is None else find_pending_receipt(txn, strand.id, coalesce)
    if receipt is None:
        strand.pending += 1
        strand.queued += 1
        steps = [Step(ReceiptState.ACCEPTED, txn.now)]
        receipt = Receipt(new_id("inbox"), strand.id, message.id, steps, strand.queued, zone=zone)
        receipt.response_schema = response_schema
        if request is not None:
            receipt.request = request.key
            REQUESTS.put(txn, request.key, (request.digest, receipt.id))
        if coalesce is not None:
            COALESCING.put(txn, join_key(strand.id, coalesce), receipt.id)
        RECEIPTS.put(txn, receipt.id, receipt)
    message.id = receipt.message
    MESSAGES.put(txn, message.id, message)
    item = InboxItem(receipt.id, estimate_parts_bytes(parts), coalesce, response_schema is not None)
    INBOX.put(txn, _build_item_key(receipt), item)
    if not is_batched:
        save_and_wake(txn, strand)
    return receipt


def save_and_wake(txn: Txn, strand: Strand) -> None:
    save_strand(txn, strand)
    if strand.pending and strand.turn is None:
        txn.emit(InboxReady(strand.id, strand.lane))


def enqueue_notice(txn: Txn, strand_id: str, source: str, text: str, coalesce: str) -> Receipt:
    """Enqueue a runtime notice, which is exempt from the pending limit."""
    strand = STRANDS.require(txn, strand_id)
    return enqueue_message(txn, strand, (TextPart(text),), source=source, coalesce=coalesce)


def set_paused(txn: Txn, strand_id: str, is_paused: bool) -> Strand:
    strand = STRANDS.require(txn, strand_id)
    strand.paused = is_paused
    save_strand(txn, strand)
    if not is_paused and strand.pending and strand.turn is None:
        txn.emit(InboxReady(strand.id, strand.lane))
    return strand


def find_pending_receipt(txn: Txn, strand_id: str, coalesce: str) -> Receipt | None:
    inbox_id = COALESCING.get(txn, join_key(strand_id, coalesce))
    return None if inbox_id is None else RECEIPTS.require(txn, inbox_id)


def withdraw_receipt(txn: Txn, inbox_id: str) -> Receipt:
    """Withdraw a pending or failed receipt. Idempotent."""
    receipt = RECEIPTS.require(txn, inbox_id)
    if receipt.state is ReceiptState.WITHDRAWN:
        return receipt
    receipt = advance_receipt(txn, inbox_id, "withdraw")
    strand = STRANDS.require(txn, receipt.strand)
    if item := INBOX.get(txn, _build_item_key(receipt)):
        _remove_item(txn, strand, _build_item_key(receipt), item)
        MESSAGES.delete(txn, receipt.message)
        save_strand(txn, strand)
    return receipt


def drain_inbox(
    txn: Txn, strand: Strand, turn: str, budget_bytes: int, *, at_least_one: bool
) -> list[str]:
    """Move the oldest items within `budget_bytes` to the timeline, and return their receipt ids.

    With `at_least_one`, an oversized item is moved alone, so that its failure affects no other.
    An exclusive item is moved only in that way. The caller saves `strand`.
    """
    batch: list[tuple[str, InboxItem]] = []
    for item_key, item in INBOX.scan(txn, strand.id):
        budget_bytes = -1 if item.is_exclusive else budget_bytes - item.size_bytes
        if len(batch) == _MAX_DRAIN_ITEMS or (budget_bytes < 0 and (batch or not at_least_one)):
            break
        batch.append((item_key, item))
    for item_key, item in txn.iterate_cooperatively(batch):
        _remove_item(txn, strand, join_key(strand.id, item_key), item)
        receipt = advance_receipt(txn, item.receipt, "drive", turn, seq=strand.next)
        append_entry_id(txn, strand, turn, receipt.message)
    return [item.receipt for _, item in batch]


def _remove_item(txn: Txn, strand: Strand, item_key: str, item: InboxItem) -> None:
    INBOX.delete(txn, item_key)
    strand.pending -= 1
    if item.coalesce is not None:
        COALESCING.delete(txn, join_key(strand.id, item.coalesce))


def _build_item_key(receipt: Receipt) -> str:
    return join_key(receipt.strand, encode_ordinal(receipt.position))
