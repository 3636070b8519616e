"""Owns every turn's task: starts it when a strand has work, cancels it, and recovers it at boot."""

import logging

import trio

from santi.context.models import ModelRegistry
from santi.processes.sessions import terminate_orphaned_sessions
from santi.turns.loop import TurnLoop
from santi.turns.slots import Slot, SlotPool
from santi.turns.turn_context import TurnContext
from santi_estate.ceremonies import turn_completion
from santi_estate.errors import UnavailableError
from santi_estate.integrity.committer import Estate
from santi_estate.records import effects, inbox, strands, turns
from santi_estate.storage.table import Txn

_DRAIN_POLL_SECONDS = 0.01
# A request then waits behind the work of few turns, even if its last batch woke hundreds.
_MAX_STARTS_PER_COMMIT = 8
_log = logging.getLogger(__name__)


class TurnScheduler:
    def __init__(
        self, estate: Estate, models: ModelRegistry, slots: SlotPool, loop: TurnLoop
    ) -> None:
        self.running_turns: dict[str, TurnContext] = {}
        self.is_accepting = True
        self._estate = estate
        self._models = models
        self.slots = slots
        self._loop = loop
        # A queued strand has no task and no turn, so a long queue is cheap.
        self._queued_strand_ids: set[str] = set()
        self._granted_slots: dict[str, Slot] = {}  # By strand, until its turn has started.
        self._nursery: trio.Nursery | None = None
        self._start_limiter = trio.Semaphore(_MAX_STARTS_PER_COMMIT)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Report started once every unfinished turn has been ended or resumed.

        On a full disk, recovery continues in the background, so that reads are served meanwhile.
        """
        with self._estate.read() as txn:
            orphaned_processes = effects.list_dispatched_processes(txn)
            unfinished_ids = [turn_id for turn_id, _ in turns.RUNNING.scan(txn)]
        await terminate_orphaned_sessions(orphaned_processes)
        async with trio.open_nursery() as nursery:
            self._nursery = nursery
            try:
                async with trio.open_nursery() as recovery:
                    for turn_id in unfinished_ids:
                        recovery.start_soon(self._recover_turn, turn_id, nursery)
                with self._estate.read() as txn:
                    pending_ids = list(inbox.INBOX.scan_key_prefixes(txn))
                for strand_id in pending_ids:
                    self.wake_strand(strand_id)
                task_status.started()
                await trio.sleep_forever()
            finally:
                self.is_accepting, self._nursery = False, None

    async def drain_turns(self) -> None:
        """Start no more turns, and return when all have ended or are waiting. Sends still work."""
        self.is_accepting = False
        while any(not turn.is_waiting for turn in self.running_turns.values()):  # noqa: ASYNC110
            await trio.sleep(_DRAIN_POLL_SECONDS)

    def get_streamed_text(self, turn_id: str) -> str:
        """Return the text of the current round, which is not stored yet."""
        turn = self.running_turns.get(turn_id)
        return turn.streaming_attempt.text if turn and turn.streaming_attempt else ""

    def wake_strand(self, strand_id: str) -> None:
        """Queue the strand for a slot if it has pending items, unless busy, held or paused."""
        if strand_id in self._queued_strand_ids or self._nursery is None:
            return
        with self._estate.read() as txn:
            strand = strands.STRANDS.get(txn, strand_id)
        if strand and strand.pending and not (strand.turn or strand.held or strand.paused):
            self._queued_strand_ids.add(strand_id)
            slot = Slot(self.slots, strand.lane)
            self.slots.request_slot(slot, lambda: self._on_slot_granted(strand_id, slot))

    def on_turn_started(self, signal: turns.TurnStarted) -> None:
        # At shutdown, postponed requests are left for the next boot to recover.
        if self._nursery and (self.is_accepting or not signal.follows):
            record, strand = signal.turn, signal.strand
            slot = self._granted_slots.pop(strand.id, None) or Slot(self.slots, strand.lane)
            log_fields = {"strand": strand.id, "turn": record.id}
            turn = TurnContext(
                record, strand.soul, self._get_root_soul_id(strand), slot, log_fields
            )
            self.running_turns[record.id] = turn
            self._nursery.start_soon(self._run_turn, turn)

    def on_stop_requested(self, signal: turns.StopRequested) -> None:
        if turn := self.running_turns.get(signal.turn):
            turn.stop_scope.cancel()

    def _get_root_soul_id(self, strand: strands.Strand) -> str:
        if strand.owner is None:
            return strand.soul
        with self._estate.read() as txn:
            return strands.list_ancestors(txn, strand)[-1].soul

    async def _recover_turn(self, turn_id: str, retry_nursery: trio.Nursery) -> None:
        try:
            await self._estate.commit(turn_completion.recover_turn, turn_id)
        except UnavailableError:
            retry_nursery.start_soon(
                self._estate.commit_with_retry, turn_completion.recover_turn, turn_id
            )

    def _on_slot_granted(self, strand_id: str, slot: Slot) -> None:
        if self._nursery and self.is_accepting:
            self._nursery.start_soon(self._begin_turn, strand_id, slot)
        elif self._nursery:
            # Deferred, because each release would grant the next slot one stack frame deeper.
            trio.lowlevel.current_trio_token().run_sync_soon(slot.release)

    async def _begin_turn(self, strand_id: str, slot: Slot) -> None:
        def store_turn(txn: Txn) -> None:
            if self.is_accepting and strands.STRANDS.get(txn, strand_id):
                model = self._models.get_sizing_model(txn, strand_id)
                turns.start_pending_turn(txn, strand_id, model.get_inbox_budget_bytes(strand_id))

        # Registered first, so that a send that starts the turn meanwhile takes this slot.
        if self._granted_slots.setdefault(strand_id, slot) is not slot:
            slot.release()
        try:
            async with self._start_limiter:
                # Dequeue before the commit, so that a wake after the commit is not ignored.
                self._queued_strand_ids.discard(strand_id)
                await self._estate.commit_with_retry(store_turn)
        except Exception:
            _log.exception("a turn could not begin", extra={"strand": strand_id})
        finally:
            if self._granted_slots.get(strand_id) is slot:
                self._granted_slots.pop(strand_id).release()

    async def _run_turn(self, turn: TurnContext) -> None:
        try:
            await self._loop.run_turn(turn)
        except Exception:
            message = "a turn could not be ended, so the next boot will recover it"
            _log.exception(message, extra=turn.log_fields)
        finally:
            del self.running_turns[turn.record.id]
