"""The text by which a strand is listed."""

from collections.abc import Iterator
from itertools import islice

from santi_estate.records import inbox, receipts, timeline
from santi_estate.records.strands import Strand
from santi_estate.storage.table import Txn

MAX_TITLE_CHARS = 100
_MAX_SCANNED_ENTRIES = 16  # Only runtime notices precede the first message.


def build_title(txn: Txn, strand: Strand) -> str | None:
    """Return the name of `strand`, or else the start of its first message, on one line."""
    if strand.name:
        return strand.name
    for message_id in _iter_first_message_ids(txn, strand):
        message = timeline.MESSAGES.require(txn, message_id)
        if message.source != timeline.RUNTIME:
            text = " ".join(message.text.lstrip()[: 10 * MAX_TITLE_CHARS].split()) or "[image]"
            return text if len(text) <= MAX_TITLE_CHARS else text[: MAX_TITLE_CHARS - 1] + "…"
    return None


def _iter_first_message_ids(txn: Txn, strand: Strand) -> Iterator[str]:
    for _, entry_id in timeline.iter_entry_ids(txn, strand, last=_MAX_SCANNED_ENTRIES):
        if entry_id.startswith("msg_"):
            yield entry_id
    for _, item in islice(inbox.INBOX.scan(txn, strand.id), _MAX_SCANNED_ENTRIES):
        yield receipts.RECEIPTS.require(txn, item.receipt).message
