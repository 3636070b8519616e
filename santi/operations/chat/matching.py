"""Finding the earlier completion that a request repeats or continues."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from santi.operations.chat.request import History
from santi_estate.ids import format_timestamp
from santi_estate.lifecycle import RECEIPT_SETTLED, ReceiptState
from santi_estate.records import completions
from santi_estate.records.completions import COMPLETIONS, Completion
from santi_estate.records.receipts import RECEIPTS, Receipt
from santi_estate.records.strands import STRANDS, require_related_strand
from santi_estate.storage.table import Txn
from santi_estate.values import TextPart

_RETRY_WINDOW_SECONDS = 3600
_MAX_CANDIDATES = 100  # Of the completions that have one history, the newest are compared.


class HistoryMatch(NamedTuple):
    """The first `message_count` messages are on the timeline of `strand_id`, up to `last_seq`."""

    strand_id: str
    last_seq: int
    message_count: int
    can_continue: bool  # If False, the request needs a fork.


def find_retried_receipt(txn: Txn, history: History, request_digest: str) -> Receipt | None:
    """Return the newest identical request's receipt, unless it settled before the retry window."""
    oldest = format_timestamp(time.time() - _RETRY_WINDOW_SECONDS)
    for completion, receipt in _iter_candidates(txn, history.digest):
        is_recent = receipt.state not in RECEIPT_SETTLED or receipt.steps[-1].occurred >= oldest
        if is_recent and completion.request_digest == request_digest:
            return receipt
    return None


def match_history(txn: Txn, history: History) -> HistoryMatch | None:
    """Find the longest prefix of `history` that ends with a reply that this server gave.

    If `history.is_anonymous` and unrelated strands have that prefix, any of them may be another
    end user's, so none is returned.
    """
    has_later_reply = False
    for index in txn.iterate_cooperatively(reversed(range(len(history.messages)))):
        if not history.messages[index].is_reply:
            continue
        matches: list[HistoryMatch] = []
        for match in _iter_matches(txn, history, index, has_later_reply):
            if not history.is_anonymous:
                if match.can_continue:
                    return match
            elif matches and not _have_same_root(txn, match.strand_id, matches[0].strand_id):
                return None
            matches.append(match)
        if matches:
            continuation = next((match for match in matches if match.can_continue), None)
            return continuation or _select_fork_source(txn, history, matches)
        has_later_reply = True
    return None


def _iter_matches(
    txn: Txn, history: History, reply_index: int, has_later_reply: bool
) -> Iterator[HistoryMatch]:
    """Yield the strands that gave the reply at `reply_index` to the same messages, newest first."""
    reply = history.messages[reply_index]
    text = "".join(part.text for part in reply.parts if type(part) is TextPart).strip()
    for completion, receipt in _iter_candidates(txn, reply.prefix_digest):
        turn = completions.find_last_turn(txn, receipt)
        if turn and turn.last_seq and _is_reply(txn, completion, receipt, text):
            can_continue = not has_later_reply and completions.is_latest(txn, receipt)
            yield HistoryMatch(receipt.strand, turn.last_seq, reply_index + 1, can_continue)


def _have_same_root(txn: Txn, first_id: str, second_id: str) -> bool:
    return _find_root_id(txn, first_id) == _find_root_id(txn, second_id)


def _find_root_id(txn: Txn, strand_id: str) -> str:
    while parent_id := require_related_strand(txn, strand_id).parent:
        strand_id = parent_id
    return strand_id


def _select_fork_source(txn: Txn, history: History, matches: list[HistoryMatch]) -> HistoryMatch:
    """Prefer a strand that already received all of `history`, as in a regeneration.

    The other `matches` share only a prefix with `history`, and their workspaces may differ.
    """
    strand_ids = {completion.strand for completion, _ in _iter_candidates(txn, history.digest)}
    return next((match for match in matches if match.strand_id in strand_ids), matches[0])


def _iter_candidates(txn: Txn, history_digest: str) -> Iterator[tuple[Completion, Receipt]]:
    rows = COMPLETIONS.scan(txn, history_digest, reverse=True)
    for _, completion in islice(rows, _MAX_CANDIDATES):
        if STRANDS.has(txn, completion.strand):  # Otherwise its removal is in progress.
            yield completion, RECEIPTS.require(txn, completion.receipt)


def _is_reply(txn: Txn, completion: Completion, receipt: Receipt, text: str) -> bool:
    if text in (completion.delivered_text, receipt.output):
        return True
    texts = completions.list_reply_texts(txn, receipt)
    streamed_text = completions.MESSAGE_SEPARATOR.join(texts).strip()
    if receipt.state is not ReceiptState.COMPLETED:  # The client kept a part of the stream.
        return streamed_text.startswith(text)
    return text == streamed_text or any(text == last.strip() for last in texts[-1:])
