"""Brings a turn's context up to date and within its budget before each request."""

import logging
import math
from functools import partial
from itertools import count

import trio

from santi.concurrency.pacing import WorkQueue, wait_for_budget
from santi.config.holder import SettingsHolder
from santi.context import compaction, prompt_updates, request_retention
from santi.context.models import INBOX_SHARE
from santi.context.request_prefix import PrefixBuilder, RequestPrefix
from santi.context.strand_context import StrandContext
from santi.context.summarizer import Summary, SummaryResponse
from santi.providers.protocol import ProviderError, Request, Trouble
from santi.security.secrets import Secrets
from santi.streams.events import Events
from santi.turns.attempt import Attempt
from santi.turns.request_sender import RequestSender, get_pause_seconds
from santi.turns.turn_context import TurnContext
from santi.turns.waits import TurnWaiter
from santi_estate.ceremonies import rounds
from santi_estate.ceremonies.turn_completion import OVER_BUDGET, TurnFailedError
from santi_estate.integrity.committer import Estate
from santi_estate.records import prompts, strands, turns
from santi_estate.storage.table import Txn

_COMPACT_AT_SHARE = 0.8
# A compact is tried on a rejected request only if it removes this much of the body.
_MIN_TRIAL_GAIN_SHARE = 0.05
_MIN_TRIAL_GAIN_BYTES = 500
_log = logging.getLogger(__name__)


class ContextBuilder:
    def __init__(
        self,
        settings: SettingsHolder,
        estate: Estate,
        prefixes: PrefixBuilder,
        sender: RequestSender,
        waiter: TurnWaiter,
        events: Events,
        secrets: Secrets,
    ) -> None:
        self._settings = settings
        self._estate = estate
        self._prefixes = prefixes
        self._sender = sender
        self._waiter = waiter
        self._events = events
        self._secrets = secrets

    @property
    def _auto_compact(self) -> bool:
        return self._settings.current.turns.auto_compact

    async def build_context(
        self, turn: TurnContext, context: StrandContext, *, is_fallback: bool
    ) -> tuple[RequestPrefix, compaction.CompactionPlan | None]:
        """Load new history and pending inbox items into `context`, and compact it if needed.

        A fallback may still be skipped, so its compact is returned and not stored. The caller
        sends the request with that compact applied, and stores it only if the model answers.
        """
        estate, turn_id, strand_id = self._estate, turn.record.id, turn.record.strand
        steered = repaired = updated = False
        previous_bytes = math.inf
        while True:
            await turn.slot.acquire()
            await wait_for_budget(WorkQueue.TURNS)
            prefix = self._prefixes.build_prefix(strand_id, context.model, turn.unstored_prompt)
            # Once per round, so that a file that changes continuously cannot delay the request.
            if prefix.update and not updated:
                updated = await self._apply_prompt_update(turn, prefix, is_fallback)
                if updated:
                    continue
            await context.load_history(estate, prefix.strand)
            required = await self._has_hidden_request(turn, prefix.strand)
            if required and not self._auto_compact:
                requests = await request_retention.load_requests(estate, prefix.strand, turn_id)
                await estate.commit_with_retry(compaction.restore_hidden_requests, requests)
                continue
            budget_bytes, size_bytes = context.budget_bytes, prefix.size_bytes + context.size_bytes
            # A compaction that gained nothing is the last, since another would do the same.
            is_due = budget_bytes * _COMPACT_AT_SHARE < size_bytes < previous_bytes
            if (required or is_due) and (
                plan := await self._build_compact(turn, context, prefix, required, is_fallback)
            ):
                if is_fallback:
                    return prefix, plan
                await estate.commit_with_retry(compaction.store_compact, turn_id, plan)
                previous_bytes = previous_bytes if required else size_bytes
                updated = False
                continue
            is_over_budget = size_bytes > budget_bytes
            if prefix.strand.compacts and not repaired and not (is_fallback and is_over_budget):
                repaired = True
                if await self._repair_compact(turn, context, prefix):
                    continue
            # Nothing joins a message that may be too large, so that it is the only one to fail.
            inbox_bytes = budget_bytes * INBOX_SHARE
            is_isolated = not turn.reply_count and context.last_round_bytes > inbox_bytes
            if steered or is_isolated or is_over_budget or not prefix.strand.pending:
                return prefix, None
            steered, previous_bytes = True, math.inf
            max_bytes = int(min(inbox_bytes, budget_bytes - size_bytes))
            await estate.commit_with_retry(turns.steer_turn, turn_id, max_bytes)

    async def build_trial_compact(
        self,
        turn: TurnContext,
        context: StrandContext,
        prefix: RequestPrefix,
        rejected: StrandContext,
        min_postponed: int,
    ) -> compaction.CompactionPlan | None:
        """Return an unstored compact that makes the request smaller than it was with `rejected`.

        Return None if no compact would help, if it would postpone fewer than `min_postponed`
        requests, or if the summary is incomplete.
        """
        if not self._auto_compact:
            return None
        size_bytes = prefix.size_bytes + rejected.size_bytes
        plan = await compaction.plan_compaction(
            self._estate,
            turn.record.id,
            context,
            prefix,
            budget_bytes=size_bytes - 1,
            # Trials are few, so recent rounds stay only if the limit is known to be near.
            keep_tail=size_bytes < 2 * context.model.max_accepted_bytes,
            required=await self._has_hidden_request(turn, prefix.strand),
        )
        body_bytes = prefix.size_bytes + sum(map(len, rejected.items))
        min_gain_bytes = max(body_bytes * _MIN_TRIAL_GAIN_SHARE, _MIN_TRIAL_GAIN_BYTES)
        if plan is None or len(plan.retention.postponed) < min_postponed:
            return None
        if plan.gain_bytes < min_gain_bytes and not plan.retention.postponed:
            return None
        summary = await self._write_summary(turn, context, plan)
        if summary.error and _prevents_reply(summary.error):
            raise summary.error
        return None if summary.error else plan

    def build_size_failure(self, context: StrandContext, size_bytes: int) -> TurnFailedError:
        """Return the failure for a request that compaction did not bring within the budget."""
        message = (
            f"The request is {size_bytes} bytes, and the budget of {context.model.name} is about "
            f"{context.budget_bytes} bytes."
        )
        if self._auto_compact:
            message += " Compacting cannot help: the newest message or the prompt is too large."
            remedy = "Send it in smaller parts and run santi strand withdraw INBOX_ID"
        else:
            remedy = f"santi compact exec {context.strand_id} --from 1 --to N --summary TEXT"
        return TurnFailedError(OVER_BUDGET, message, remedy)

    async def _apply_prompt_update(
        self, turn: TurnContext, prefix: RequestPrefix, is_fallback: bool
    ) -> bool:
        """Store `prefix.update`. Return True if that appended a notice to the history."""
        update, notice, unstored = prefix.update, "", turn.unstored_prompt
        assert update is not None
        if update.previous_text is not None:
            notice = await trio.to_thread.run_sync(
                prompt_updates.format_notice, update.previous_text, update.text
            )
        elif is_fallback:
            return False  # A smaller window must not replace the prompt of the strand's profile.
        elif unstored or not self._has_snapshot(prefix.strand):
            turn.unstored_prompt = update  # The reply's commit stores it.
            return False

        def store_updates(txn: Txn) -> None:
            if unstored:
                prompt_updates.store_update(txn, turn.record.id, unstored)
            prompt_updates.store_update(txn, turn.record.id, update, notice)

        await self._estate.commit_with_retry(store_updates)
        turn.unstored_prompt = None
        return bool(notice)

    def _has_snapshot(self, strand: strands.Strand) -> bool:
        with self._estate.read() as txn:
            return prompts.SNAPSHOTS.has(txn, strand.id)

    async def _has_hidden_request(self, turn: TurnContext, strand: strands.Strand) -> bool:
        if strand.compacts != turn.checked_compact_ids:
            requests = await request_retention.load_requests(self._estate, strand, turn.record.id)
            with self._estate.read() as txn:
                if request_retention.find_hidden_requests(txn, strand, requests):
                    return True
            turn.checked_compact_ids = strand.compacts
        return False

    async def _build_compact(
        self,
        turn: TurnContext,
        context: StrandContext,
        prefix: RequestPrefix,
        required: bool,
        is_fallback: bool,
    ) -> compaction.CompactionPlan | None:
        """Return a compact with its summary written, or None to leave the history unchanged."""
        budget_bytes, turn_id = context.budget_bytes, turn.record.id
        optional = not required and prefix.size_bytes + context.size_bytes <= budget_bytes
        if not self._auto_compact or (optional and _is_backing_off(turn, context)):
            return None
        plan = await compaction.plan_compaction(
            self._estate, turn_id, context, prefix, budget_bytes=budget_bytes, required=required
        )
        if plan is None:
            return None
        if is_fallback and prefix.size_bytes + plan.retention.kept_bytes >= context.ceiling_bytes:
            return plan  # The request cannot fit with any summary, so none is requested.
        summary = await self._write_summary(turn, context, plan)
        if summary.error and _prevents_reply(summary.error):
            if summary.piece_count and not is_fallback:  # So that the next run resumes here.
                await self._estate.commit_with_retry(compaction.store_compact, turn_id, plan)
            raise summary.error
        return None if summary.error and optional and not summary.piece_count else plan

    async def _repair_compact(
        self, turn: TurnContext, context: StrandContext, prefix: RequestPrefix
    ) -> bool:
        """Summarise what an earlier compact left unsummarised. Return True if that replaced it."""
        if not self._auto_compact or _is_backing_off(turn, context):
            return False
        plan = await compaction.plan_repair(
            self._estate, turn.record.id, prefix, context.budget_bytes
        )
        if plan is None:
            return False
        summary = await self._write_summary(turn, context, plan)
        replaced = bool(summary.piece_count) or not summary.error
        if replaced:
            await self._estate.commit_with_retry(compaction.store_compact, turn.record.id, plan)
        if summary.error and _prevents_reply(summary.error):
            raise summary.error
        return replaced

    async def _write_summary(
        self, turn: TurnContext, context: StrandContext, plan: compaction.CompactionPlan
    ) -> Summary:
        self._events.publish_activity(turn.record, "compacting")
        send_request = partial(self._send_summary_request, turn, context)
        summary = await compaction.write_summary(self._estate, send_request, context, plan)
        if summary.error and not _prevents_reply(summary.error):
            turn.summary_retry_rounds[context.model.name] = 2 * turn.reply_count + 1
            cause = self._secrets.mask(str(summary.error))
            _log.warning("the summary is incomplete: %s", cause, extra=turn.log_fields)
        return summary

    async def _send_summary_request(
        self, turn: TurnContext, context: StrandContext, request: Request, size_bytes: int
    ) -> SummaryResponse:
        """Transient errors are retried. A summary request has no fallback."""
        await self._waiter.wait_for_token_budget(turn)
        sender, model = self._sender, context.model
        for attempt_count in count(1):
            result = await sender.send_request(turn, model, request, size_bytes, publish=False)
            if isinstance(result, Attempt):
                break
            if not await sender.wait_before_retry(turn, model, result, attempt_count):
                raise result
        assert isinstance(result, Attempt) and result.end is not None
        await self._estate.commit_with_retry(
            rounds.record_usage, turn.record.id, tuple(turn.pending_rounds)
        )
        turn.pending_rounds.clear()
        return SummaryResponse(
            result.text, result.end.reason, bool(result.calls), result.input_tokens
        )


def _is_backing_off(turn: TurnContext, context: StrandContext) -> bool:
    return turn.reply_count < turn.summary_retry_rounds.get(context.model.name, 0)


def _prevents_reply(error: ProviderError) -> bool:
    """Whether the turn's own request would have to wait or fail for the same reason."""
    return error.trouble is Trouble.CREDENTIALS or get_pause_seconds(error) is not None
