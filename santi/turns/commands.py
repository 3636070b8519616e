"""Send, drive and stop. Each only commits a ceremony, whose signals then reach the scheduler."""

from collections.abc import Sequence

import trio

from santi.concurrency.notifier import KeyedNotifier, wait_until
from santi.context.images import estimate_message_bytes
from santi.context.models import ModelRegistry
from santi.turns.scheduler import TurnScheduler
from santi_estate.ceremonies import ownership, sends
from santi_estate.errors import OverBudgetError, UnavailableError
from santi_estate.integrity.committer import Estate
from santi_estate.records import assignments, holds, inbox, receipts, strands, turns
from santi_estate.records.receipts import Receipt, Request
from santi_estate.storage.table import Txn
from santi_estate.values import Part

_STOP_TIMEOUT_SECONDS = 10


class MessageTooLargeError(OverBudgetError):
    def __init__(self, limit_bytes: int) -> None:
        super().__init__(
            f"The message alone is over the budget of {limit_bytes} bytes, so it was not stored. "
            "Send it in parts, or as an object.",
            field="content",
        )
        self.limit_bytes = limit_bytes


class TurnCommands:
    def __init__(
        self,
        estate: Estate,
        notifier: KeyedNotifier,
        models: ModelRegistry,
        scheduler: TurnScheduler,
    ) -> None:
        self._estate = estate
        self._notifier = notifier
        self._models = models
        self._scheduler = scheduler

    async def send_message(
        self,
        strand_id: str,
        parts: Sequence[Part],
        request: Request | None,
        *,
        interrupt: bool,
        source: str | None = None,
        response_schema: str | None = None,
    ) -> Receipt:
        """Commit `store_message`. The message is durable on return."""
        return await self._estate.commit(
            self.store_message, strand_id, parts, request, interrupt, source, response_schema
        )

    def store_message(
        self,
        txn: Txn,
        strand_id: str,
        parts: Sequence[Part],
        request: Request | None = None,
        interrupt: bool = False,
        source: str | None = None,
        response_schema: str | None = None,
    ) -> Receipt:
        """A ceremony: store the message and start its turn, except during a shutdown."""
        model = self._models.get_sizing_model(txn, strand_id)
        if model.profile.bytes and estimate_message_bytes(parts) > model.profile.bytes:
            raise MessageTooLargeError(model.profile.bytes)
        may_start = self._scheduler.is_accepting
        return sends.send_message(
            txn,
            strand_id,
            parts,
            request=request,
            interrupt=interrupt,
            source=source,
            response_schema=response_schema,
            budget_bytes=model.get_inbox_budget_bytes(strand_id) if may_start else None,
        )

    def drive_strand(self, txn: Txn, strand_id: str) -> turns.Turn | None:
        """A ceremony: start a turn on pending and failed receipts, unless one is running."""
        if not self._scheduler.is_accepting:
            raise UnavailableError("The server is shutting down. Try again once it is back.")
        if strands.STRANDS.require(txn, strand_id).held:
            for descendant_id in strands.list_descendant_ids(txn, strand_id):
                self.release_strand(txn, descendant_id)
        return turns.drive_strand(txn, strand_id, self._get_inbox_budget_bytes(txn, strand_id))

    def release_strand(self, txn: Txn, strand_id: str) -> None:
        """A ceremony: if the strand is held, release it and retry its failed receipts.

        A child's failure is not retried once its owner has received that ending.
        """
        strand = strands.STRANDS.get(txn, strand_id)
        if strand is None or not strand.held:
            return
        holds.release_hold(txn, strand, "strand.drive")
        is_reported = strand.owner and not assignments.ASSIGNMENTS.has(txn, strand_id)
        if not is_reported and receipts.list_failed_ids(txn, strand_id):
            self.drive_strand(txn, strand_id)
        else:
            # Queued through the scheduler, so that thousands of turns do not start at once.
            txn.emit(inbox.InboxReady(strand.id, strand.lane))

    async def stop_turn(self, turn_id: str, cause: turns.StopCause = "operator") -> turns.Turn:
        stopping = await self._estate.commit(ownership.stop_turn_tree, turn_id, cause)
        await self._wait_for_all(stopping)
        return await self._wait_for_end(self._estate.read_record(turns.TURNS, turn_id))

    async def stop_strand(
        self, strand_id: str, cause: turns.StopCause = "operator", *, cancel_jobs: bool = False
    ) -> ownership.TreeStop:
        """Stop the strand's tree, and wait for its turns to end."""
        stop = await self._estate.commit(
            lambda txn: ownership.stop_strand(
                txn,
                strand_id,
                self._get_inbox_budget_bytes(txn, strand_id),
                cause,
                cancel_jobs=cancel_jobs,
            )
        )
        await self._wait_for_all(stop.stopping_turns)
        return stop

    async def _wait_for_all(self, stopping: list[turns.Turn]) -> None:
        with trio.move_on_after(_STOP_TIMEOUT_SECONDS):
            for turn in stopping:
                await self._wait_for_end(turn)

    def _get_inbox_budget_bytes(self, txn: Txn, strand_id: str) -> int:
        return self._models.get_sizing_model(txn, strand_id).get_inbox_budget_bytes(strand_id)

    async def _wait_for_end(self, turn: turns.Turn) -> turns.Turn:
        return await wait_until(
            self._notifier,
            turn.id,
            lambda: self._estate.read_record(turns.TURNS, turn.id),
            lambda current: current.status != "running",
            _STOP_TIMEOUT_SECONDS,
        )
