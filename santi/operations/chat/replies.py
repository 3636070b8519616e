"""Following an accepted completion until its receipt settles."""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, cast

import msgspec
import trio

from santi.operations import strands
from santi.operations.receipts import wait_for_receipt
from santi.runtime import Runtime
from santi_contract.sse import EventParser
from santi_estate import views
from santi_estate.ceremonies import ownership, turn_completion
from santi_estate.errors import ConflictError, SantiError, UnavailableError
from santi_estate.lifecycle import RECEIPT_SETTLED, ReceiptState
from santi_estate.records import completions
from santi_estate.records.completions import MESSAGE_SEPARATOR
from santi_estate.records.receipts import RECEIPTS, Receipt
from santi_estate.records.usage import Tokens
from santi_estate.storage.table import Txn

_KEEPALIVE_SECONDS = 10
_client_counts: Counter[str] = Counter()  # Connected clients, by receipt id.


class TurnStoppedError(ConflictError):
    code, retry = turn_completion.INTERRUPTED_CODE, "never"


class TurnFailedError(SantiError):
    status, code, category = 502, "runtime.turn.failed", "unavailable"


@asynccontextmanager
async def stop_on_disconnect(runtime: Runtime, receipt_id: str) -> AsyncIterator[None]:
    """Stop the receipt's turn if its last client leaves. A shutdown leaves the turn to resume."""
    _client_counts[receipt_id] += 1
    try:
        yield
    finally:
        _client_counts[receipt_id] -= 1
        if not _client_counts[receipt_id]:
            del _client_counts[receipt_id]
            with trio.CancelScope(shield=True), suppress(SantiError):
                state = runtime.estate.read_record(RECEIPTS, receipt_id).state
                if state not in RECEIPT_SETTLED and runtime.scheduler.is_accepting:
                    await runtime.estate.commit(_cancel_receipt, receipt_id)


def _cancel_receipt(txn: Txn, receipt_id: str) -> None:
    receipt = RECEIPTS.require(txn, receipt_id)
    if receipt.state is ReceiptState.ACCEPTED:
        turn_completion.withdraw_and_resolve(txn, receipt_id)
    elif turn_id := receipt.steps[-1].turn:
        ownership.request_stop(txn, turn_id, "disconnect")


class ReplyReader:
    """Reads one completion's content. `usage` is set once `iter_text` is exhausted."""

    def __init__(self, runtime: Runtime, receipt: Receipt) -> None:
        self.usage = Tokens()
        self._runtime = runtime
        self._receipt = receipt
        self._fragments: list[str] = []
        self._yielded_count = 0
        self._message_start = 0  # The index in `_fragments` of the message being generated.
        self._last_seq = 0  # The timeline position up to which messages are in `_fragments`.
        self._accepts_deltas = True

    async def iter_text(self, *, is_streamed: bool) -> AsyncGenerator[str]:
        """Yield the content in fragments, and "" as a keepalive. Raise unless the turn completes.

        A stream has every message of the turn. Otherwise the content is the last message.
        """
        if self._receipt.response_schema:  # Only a validated answer may be sent.
            is_streamed = False
        if is_streamed:
            with suppress(UnavailableError):  # At the subscriber limit, the text comes at the end.
                async with aclosing(self._follow_events()) as fragments:
                    async for fragment in fragments:
                        yield fragment
        while True:
            receipt = await wait_for_receipt(self._runtime, self._receipt.id, _KEEPALIVE_SECONDS)
            if receipt.state in RECEIPT_SETTLED:
                break
            yield ""
        with self._runtime.estate.read() as txn:
            self.usage = _require_usage(txn, receipt)
            if is_streamed:
                self._append_stored_messages(txn, receipt, None)
                expected = MESSAGE_SEPARATOR.join(completions.list_reply_texts(txn, receipt))
            else:
                expected = receipt.output or views.get_reply_text(txn, receipt) or ""
                self._fragments.append(expected)
        if (delivered := "".join(self._fragments).strip()) != expected.strip():
            await self._runtime.estate.commit(completions.set_delivered_text, receipt, delivered)
        if text := self._pop_new_text():
            yield text

    async def _follow_events(self) -> AsyncGenerator[str]:
        """End when the receipt settles, or when the subscription does."""
        parser, written_at = EventParser(), trio.current_time()
        chunks = await strands.subscribe_to_strand(
            self._runtime, "operator", self._receipt.strand, ""
        )
        async with aclosing(cast("AsyncGenerator[bytes]", chunks)):
            async for chunk in chunks:
                for name, data, _ in parser.feed(chunk):
                    if name in (b"open", b"message", b"receipt"):
                        self._handle_event(msgspec.json.decode(data)["payload"])
                    if self._receipt.state in RECEIPT_SETTLED:
                        return
                text = self._pop_new_text()
                if text or trio.current_time() - written_at >= _KEEPALIVE_SECONDS:
                    yield text
                    written_at = trio.current_time()

    def _handle_event(self, event: dict[str, Any]) -> None:
        if event.get("beat") == "delta":
            self._append_delta(event["text"])
        elif event.get("beat") == "reset":
            # Sent text cannot be retracted. The stored message is compared with it instead.
            self._accepts_deltas = False
        else:
            with self._runtime.estate.read() as txn:
                self._receipt = RECEIPTS.require(txn, self._receipt.id)
                if last_seq := event.get("seq") or event.get("next", 1) - 1:
                    self._append_stored_messages(txn, self._receipt, last_seq)
            if event["type"] == "open" and event["text"]:
                # After a stored message, the snapshot's text may be that same message.
                self._accepts_deltas = not self._fragments
                self._append_delta(event["text"])

    def _append_delta(self, text: str) -> None:
        if self._accepts_deltas and 0 < self._receipt.seq <= self._last_seq:
            self._append_text(text)

    def _append_text(self, text: str) -> None:
        if self._message_start == len(self._fragments):
            if not (text := text.lstrip()):
                return
            if self._fragments:
                self._fragments.append(MESSAGE_SEPARATOR)
                self._message_start += 1
        self._fragments.append(text)

    def _append_stored_messages(self, txn: Txn, receipt: Receipt, last_seq: int | None) -> None:
        """Append what the deltas have not delivered of the messages up to `last_seq`."""
        for text in completions.list_reply_texts(txn, receipt, self._last_seq, last_seq):
            partial_text = "".join(self._fragments[self._message_start :])
            if not text.startswith(partial_text.rstrip()):
                self._message_start, partial_text = len(self._fragments), ""
            self._append_text(text[len(partial_text) :])
            self._message_start, self._accepts_deltas = len(self._fragments), True
        self._last_seq = max(self._last_seq, last_seq or 0)

    def _pop_new_text(self) -> str:
        start, self._yielded_count = self._yielded_count, len(self._fragments)
        return "".join(self._fragments[start:])


def _require_usage(txn: Txn, receipt: Receipt) -> Tokens:
    """Return the usage of the turn that completed `receipt`. Raise if it settled otherwise."""
    turn = completions.find_last_turn(txn, receipt)
    if turn and receipt.state is ReceiptState.COMPLETED:
        return turn.usage
    if turn and receipt.state is ReceiptState.TURN_FAILED:
        # The error's text can quote a provider or a command, so a zone gets only its code.
        detail = "The operator can read the cause." if receipt.zone else turn.error
        raise TurnFailedError(f"The turn failed ({turn.error_code}). {detail}")
    raise TurnStoppedError(
        f"Request {receipt.id} was stopped by a disconnect or by a stop request. A retry does not "
        "run it again, since its commands may have run. Send a new request."
    )
