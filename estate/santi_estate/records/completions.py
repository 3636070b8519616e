"""Chat completions: the index from a client's resent history to the strand that contains it."""

from msgspec import Struct

from santi_estate.records import receipts, timeline, turns
from santi_estate.records.strands import STRANDS
from santi_estate.storage.table import Table, Txn, encode_ordinal, join_key

MESSAGE_SEPARATOR = "\n\n"


class Completion(Struct, array_like=True, gc=False):
    """One accepted request. Its reply is read from the timeline, so a turn's end writes no row."""

    strand: str
    receipt: str
    request_digest: str  # Of the history and the response schema.
    key_digest: str | None  # Of the caller and its idempotency key.
    # What the client received, if that is neither the turn's last message nor all of them.
    delivered_text: str | None = None


# Key: (history digest, creation time, receipt id). The digest covers the caller and the soul.
COMPLETIONS: Table[Completion] = Table("completions", Completion, "completion")
# Key: (strand, the receipt's inbox position). Value: the key in `COMPLETIONS`.
BY_STRAND: Table[str] = Table("completions_by_strand", str)
BY_KEY_DIGEST: Table[str] = Table("completions_by_key_digest", str)


def add_completion(
    txn: Txn,
    receipt: receipts.Receipt,
    history_digest: str,
    request_digest: str,
    key_digest: str | None,
) -> None:
    row_key = join_key(history_digest, txn.now, receipt.id)
    COMPLETIONS.put(
        txn, row_key, Completion(receipt.strand, receipt.id, request_digest, key_digest)
    )
    BY_STRAND.put(txn, _build_strand_key(receipt), row_key)
    if key_digest:
        BY_KEY_DIGEST.put(txn, key_digest, row_key)


def remove_completion(txn: Txn, row_key: str) -> None:
    """The caller deletes the row in `BY_STRAND`."""
    key_digest = COMPLETIONS.require(txn, row_key).key_digest
    if key_digest and BY_KEY_DIGEST.get(txn, key_digest) == row_key:
        BY_KEY_DIGEST.delete(txn, key_digest)
    COMPLETIONS.delete(txn, row_key)


def find_by_key_digest(txn: Txn, key_digest: str) -> Completion | None:
    completion = COMPLETIONS.get(txn, BY_KEY_DIGEST.get(txn, key_digest) or "")
    return completion if completion and STRANDS.has(txn, completion.strand) else None


def set_delivered_text(txn: Txn, receipt: receipts.Receipt, text: str) -> None:
    if row_key := BY_STRAND.get(txn, _build_strand_key(receipt)):
        completion = COMPLETIONS.require(txn, row_key)
        completion.delivered_text = text
        COMPLETIONS.put(txn, row_key, completion)


def is_latest(txn: Txn, receipt: receipts.Receipt) -> bool:
    """Return whether `receipt` belongs to the last completion of its strand."""
    position, _ = next(BY_STRAND.scan(txn, receipt.strand, reverse=True))
    return position == encode_ordinal(receipt.position)


def find_last_turn(txn: Txn, receipt: receipts.Receipt) -> turns.Turn | None:
    return turns.TURNS.get(txn, receipt.steps[-1].turn or "")


def list_reply_texts(
    txn: Txn, receipt: receipts.Receipt, after_seq: int = 0, last_seq: int | None = None
) -> list[str]:
    """Return the soul's messages that answer `receipt`, within the given timeline positions."""
    if (turn := find_last_turn(txn, receipt)) is None:
        return []
    strand = STRANDS.require(txn, receipt.strand)
    first_seq = max(receipt.seq + 1, turn.first_seq, after_seq + 1)
    last_seq = min(turn.last_seq or strand.next, last_seq or strand.next)
    messages = (
        timeline.MESSAGES.require(txn, entry_id)
        for _, entry_id in timeline.iter_entry_ids(txn, strand, first_seq, last_seq)
        if entry_id.startswith("msg_")
    )
    return [message.text.lstrip() for message in messages if message.role == "soul"]


def _build_strand_key(receipt: receipts.Receipt) -> str:
    return join_key(receipt.strand, encode_ordinal(receipt.position))
