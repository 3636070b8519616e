"""Selects the requests of a turn that stay verbatim when the history around them is summarised.

An unread request is never only summarised: it is retained, or postponed to the next turn.
A turn may have thousands of requests, so they are read in short transactions.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import trio

from santi.concurrency.pacing import STEP_SECONDS
from santi.concurrency.scanning import visit_rows
from santi.context import history
from santi.context.strand_context import StrandContext
from santi_estate.integrity.committer import Estate
from santi_estate.lifecycle import ReceiptState
from santi_estate.records import compacts, receipts, retry_notices, timeline, turns
from santi_estate.records.compacts import Compact
from santi_estate.records.strands import Strand
from santi_estate.records.timeline import MESSAGES, Message
from santi_estate.storage.table import Txn


class Retention(NamedTuple):
    kept: list[str]  # Messages, in the timeline's order.
    kept_bytes: int
    postponed: list[str]  # Receipts.
    # A summary leaves out both: requests that are kept or postponed, and notices that quote them.
    unread_ids: set[str]
    quote_ids: set[str]


class TurnRequests(NamedTuple):
    """A snapshot of a turn's requests. Only the turn's own task changes them."""

    turn: turns.Turn
    read: list[receipts.Receipt]  # Active receipts that the model has read in this turn, in order.
    unread: list[receipts.Receipt]  # The other active receipts, in order.
    unread_ids: set[str]  # The message ids of `unread` and of the postponed receipts.
    new_messages: dict[str, int]  # The seq of each message appended since the last reply.


async def load_requests(estate: Estate, strand: Strand, turn_id: str) -> TurnRequests:
    with estate.read() as txn:
        turn = turns.TURNS.require(txn, turn_id)
        active_ids = turns.list_active_receipt_ids(txn, turn)
    new_messages = await _find_new_messages(estate, strand, turn)
    active = sorted(await _read_receipts(estate, active_ids), key=lambda each: each.seq)
    read = [each for each in active if turn.rounds and each.message not in new_messages]
    unread = active[len(read) :]
    postponed = await _read_receipts(estate, turn.postponed)
    unread_ids = {each.message for each in [*unread, *postponed]}
    return TurnRequests(turn, read, unread, unread_ids, new_messages)


async def select_requests(
    estate: Estate,
    context: StrandContext,
    requests: TurnRequests,
    cut_seq: int,
    budget_bytes: float,
) -> Retention:
    """Retain unread requests in order. Of the others, prefer the newest and then the first."""
    _, read, unread, unread_ids, new_messages = requests
    quote_ids: set[str] = set()
    kept: dict[str, int] = {}
    kept_bytes = retained_count = 0

    def retain_message(txn: Txn, message_id: str, seq: int, *, force: bool = False) -> bool:
        nonlocal kept_bytes
        if seq < cut_seq and message_id not in kept:
            # As encoded, or the bytes that escaping adds would count as a compaction's gain.
            size_bytes = context.estimate_item_bytes(
                history.build_user_item(MESSAGES.require(txn, message_id), True)
            )
            if kept_bytes + size_bytes > budget_bytes and not force:
                return False
            kept[message_id], kept_bytes = seq, kept_bytes + size_bytes
        return True

    def retain_notice(txn: Txn, message_id: str) -> None:
        if retry_notices.is_quotes_notice(MESSAGES.require(txn, message_id)):
            quote_ids.add(message_id)
        else:
            retain_message(txn, message_id, new_messages[message_id])

    def retain_unread(txn: Txn, each: receipts.Receipt) -> bool:
        """Return True if the remaining unread requests must be postponed."""
        nonlocal retained_count
        if not retain_message(txn, each.message, each.seq, force=not (read or retained_count)):
            return True
        retained_count += 1
        return kept_bytes > budget_bytes  # It is sent alone, so no other request fails with it.

    def retain_read(txn: Txn, each: receipts.Receipt) -> None:
        retain_message(txn, each.message, each.seq, force=not retained_count and each is read[-1])

    notice_ids = [each for each in new_messages if each not in unread_ids]
    await _visit_items(estate, notice_ids, retain_notice)
    await _visit_items(estate, unread, retain_unread)
    await _visit_items(estate, [*read[-1:], *read[:1], *reversed(read)], retain_read)
    postponed = [each.id for each in unread[retained_count:]]
    return Retention(
        sorted(kept, key=kept.__getitem__), kept_bytes, postponed, unread_ids, quote_ids
    )


def find_hidden_requests(
    txn: Txn, strand: Strand, requests: TurnRequests
) -> list[tuple[Compact, list[str]]]:
    """Each compact that hides unread requests, with their message ids.

    An operator's summary may replace a request that had failed, in order to retry a large one.
    """
    hidden = []
    for compact in compacts.list_active_compacts(txn, strand):
        kept_ids = set(compact.kept)
        message_ids = [
            each.message
            for each in requests.unread
            if compact.first_seq <= each.seq <= compact.last_seq
            and each.message not in kept_ids
            and (compact.automatic or not _had_failed(each, requests.turn))
        ]
        if message_ids:
            hidden.append((compact, message_ids))
    return hidden


async def is_reply_required(estate: Estate, strand: Strand, turn_id: str) -> bool:
    """False only after tool results, with no request that has arrived since."""
    requests = await load_requests(estate, strand, turn_id)
    return bool(requests.unread) or not requests.turn.rounds


async def list_image_exemptions(estate: Estate, turn_id: str) -> list[set[str]]:
    """Return the message ids of all the turn's requests, then of those that never failed."""
    all_ids, never_failed_ids = set[str](), set[str]()

    def add_request(txn: Txn, inbox_id: str) -> None:
        receipt = receipts.RECEIPTS.require(txn, inbox_id)
        all_ids.add(receipt.message)
        if all(step.state is not ReceiptState.TURN_FAILED for step in receipt.steps):
            never_failed_ids.add(receipt.message)

    with estate.read() as txn:
        inbox_ids = turns.list_receipt_ids(txn, turn_id)
    await _visit_items(estate, inbox_ids, add_request)
    return [all_ids, never_failed_ids]


def _had_failed(receipt: receipts.Receipt, turn: turns.Turn) -> bool:
    before = [step.state for step in receipt.steps if step.turn != turn.id]
    return before[-1:] == [ReceiptState.TURN_FAILED]


async def _read_receipts(estate: Estate, inbox_ids: Iterable[str]) -> list[receipts.Receipt]:
    loaded: list[receipts.Receipt] = []
    await _visit_items(
        estate, inbox_ids, lambda txn, each: loaded.append(receipts.RECEIPTS.require(txn, each))
    )
    return loaded


async def _find_new_messages(estate: Estate, strand: Strand, turn: turns.Turn) -> dict[str, int]:
    """Return the position of each message appended in this turn since the last reply."""
    new_messages: dict[str, int] = {}

    def scan_entries(txn: Txn, after: str | None) -> Iterator[tuple[str, timeline.Entry]]:
        last_seq = None if after is None else int(after) - 1
        entries = timeline.iter_entries(txn, strand, turn.first_seq, last_seq, reverse=True)
        return ((str(seq), entry) for seq, entry in entries)

    def add_message(_: Txn, seq: str, entry: timeline.Entry) -> bool:
        if not isinstance(entry, Message) or entry.role == "soul":
            return True
        new_messages[entry.id] = int(seq)
        return False

    await visit_rows(estate, scan_entries, add_message)
    return new_messages


async def _visit_items[T](
    estate: Estate, items: Iterable[T], visit_item: Callable[[Txn, T], bool | None]
) -> None:
    """Call `visit_item` for each item, until it returns True. Checkpoint every `STEP_SECONDS`."""
    remaining = iter(items)
    while True:
        deadline = trio.current_time() + STEP_SECONDS
        with estate.read() as txn:
            for item in remaining:
                if visit_item(txn, item):
                    return
                if trio.current_time() > deadline:
                    break
            else:
                return
        await trio.lowlevel.checkpoint()
