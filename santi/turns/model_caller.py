"""Gets a turn's next reply. Retry, repair of the request and fallback are decided here."""

from dataclasses import dataclass
from functools import partial

import trio

from santi.context import compaction, request_retention, token_calibration
from santi.context.compaction import CompactionPlan
from santi.context.models import Model, ModelRegistry
from santi.context.request_prefix import RequestPrefix
from santi.context.strand_context import StrandContext
from santi.providers.protocol import ProviderError, Request, Trouble
from santi.security.secrets import Secrets
from santi.turns import incidents
from santi.turns.attempt import Attempt, build_reply
from santi.turns.context_builder import ContextBuilder
from santi.turns.request_sender import RequestSender, get_pause_seconds, retract_streamed_text
from santi.turns.turn_context import TurnContext
from santi.turns.waits import TurnWaiter
from santi_estate.ceremonies.rounds import Reply
from santi_estate.ceremonies.turn_completion import OVER_BUDGET, PROVIDER_FAILED, TurnFailedError
from santi_estate.errors import InvalidError, Scope
from santi_estate.integrity.committer import Estate
from santi_estate.records import souls, strands, turns
from santi_estate.records.incidents import Cause

PROVIDER_UNAVAILABLE = Cause("provider.unavailable", "unavailable")
_REPLY_TIMEOUT_SECONDS = 24 * 3600


@dataclass(slots=True)
class _Candidate:
    """A profile to try, and the state of its repairs."""

    model: Model
    is_fallback: bool
    overflow_bytes: int | None = None  # The size of the last request that overflowed the window.
    is_trial_used: bool = False


@dataclass(slots=True)
class _PreparedRequest:
    prefix: RequestPrefix
    context: StrandContext  # The strand's own.
    plan: CompactionPlan | None  # A compact that is stored only if the request is answered.
    sent_context: StrandContext  # `context`, with `plan` applied.
    size_bytes: int
    attempt_count: int = 0


class ModelCaller:
    def __init__(
        self,
        estate: Estate,
        models: ModelRegistry,
        builder: ContextBuilder,
        sender: RequestSender,
        waiter: TurnWaiter,
        secrets: Secrets,
    ) -> None:
        self._estate = estate
        self._models = models
        self._builder = builder
        self._sender = sender
        self._waiter = waiter
        self._secrets = secrets

    async def get_reply(self, turn: TurnContext) -> Reply:
        """After an error: resend the request, else repair it, else try the next profile.

        With no profile left, pause and restart if one is rate limited, or raise `TurnFailedError`.
        """
        deadline = trio.current_time() + _REPLY_TIMEOUT_SECONDS
        if turn.strand_context:  # The previous turn may have ended on a rejected repair.
            turn.strand_context.discard_unconfirmed_constraints()
        candidates = await self._list_candidates(turn)
        errors: dict[str, ProviderError] = {}
        request: _PreparedRequest | None = None
        while True:
            if not candidates:
                await self._pause_or_fail(turn, errors, deadline)
                candidates, errors = await self._list_candidates(turn), {}
            candidate, model = candidates[0], candidates[0].model
            if model.leases.is_retired:
                candidates, errors, request = await self._list_candidates(turn), {}, None
                continue
            turn.last_model = model
            retract_streamed_text(turn)
            try:
                with model.leases:
                    request = request or await self._prepare_request(turn, candidate)
                    result = await self._send_request(turn, request)
                    if isinstance(result, Attempt):
                        return await self._accept_reply(turn, request, result, errors)
                    if not await self._sender.wait_before_retry(
                        turn, model, result, request.attempt_count
                    ):
                        request = await self._repair_request(turn, candidate, request, result)
                continue
            except ProviderError as error:
                if model.leases.is_retired:  # Its key may have been revoked since the reload.
                    continue
                errors[model.name] = error
            except TurnFailedError as failure:
                if failure.cause is not OVER_BUDGET or not candidate.is_fallback:
                    raise
                turn.preferred_profile = None  # A fallback whose window is too small is skipped.
            candidates, request = candidates[1:], None

    async def _list_candidates(self, turn: TurnContext) -> list[_Candidate]:
        """Return the strand's profile and its fallbacks, with `turn.preferred_profile` first."""
        soul = root_soul = await self._waiter.wait_for_token_budget(turn)
        if root_soul.id != turn.soul_id:
            soul = self._estate.read_record(souls.SOULS, turn.soul_id)
        with self._estate.read() as txn:
            strand = strands.STRANDS.require(txn, turn.record.strand)
        try:
            primary = await self._models.open_model(self._models.get_profile_name(soul, strand))
            fallbacks = [await self._models.open_model(name) for name in primary.profile.fallback]
        except InvalidError as error:
            remedy = f"santi strand set {strand.id} --provider NAME"
            raise TurnFailedError(PROVIDER_FAILED, error.message, remedy) from None
        models = await _filter_priced_models(root_soul, [primary, *fallbacks])
        candidates = [_Candidate(model, model is not primary) for model in models]
        return sorted(candidates, key=lambda each: each.model.name != turn.preferred_profile)

    async def _prepare_request(self, turn: TurnContext, candidate: _Candidate) -> _PreparedRequest:
        if turn.strand_context is None or turn.strand_context.model is not candidate.model:
            turn.strand_context = StrandContext(candidate.model, turn.record.strand)
        context = turn.strand_context
        prefix, plan = await self._builder.build_context(
            turn, context, is_fallback=candidate.is_fallback
        )
        return await self._apply_plan(candidate, prefix, context, plan)

    async def _apply_plan(
        self,
        candidate: _Candidate,
        prefix: RequestPrefix,
        context: StrandContext,
        plan: CompactionPlan | None,
    ) -> _PreparedRequest:
        """Raise `TurnFailedError` if the resulting request is known to be too large."""
        sent_context = context
        if plan:
            await context.load_history(self._estate, prefix.strand)  # A repair may have cleared it.
            sent_context = await context.preview_compact(self._estate, prefix.strand, plan.compact)
        size_bytes = prefix.size_bytes + sent_context.size_bytes
        limit_bytes = context.ceiling_bytes
        if size_bytes >= min(candidate.overflow_bytes or limit_bytes, limit_bytes):
            raise self._builder.build_size_failure(context, size_bytes)
        return _PreparedRequest(prefix, context, plan, sent_context, size_bytes)

    async def _send_request(
        self, turn: TurnContext, request: _PreparedRequest
    ) -> Attempt | ProviderError:
        prefix = request.prefix

        async def allows_empty() -> bool:
            return not await request_retention.is_reply_required(
                self._estate, prefix.strand, turn.record.id
            )

        request.attempt_count += 1
        body = Request(
            prefix.instructions, prefix.tool_set.specs, request.sent_context.items, prefix.strand.id
        )
        return await self._sender.send_request(
            turn, request.context.model, body, request.size_bytes, allows_empty=allows_empty
        )

    async def _repair_request(
        self,
        turn: TurnContext,
        candidate: _Candidate,
        request: _PreparedRequest,
        error: ProviderError,
    ) -> _PreparedRequest | None:
        """Return the request to send next, or None to prepare a new one. Raise if none can help."""
        context, plan = request.context, request.plan
        if error.trouble is Trouble.OVERFLOW and not error.byte_limit:
            token_calibration.learn_from_overflow(context, error, request.size_bytes)
            candidate.overflow_bytes = request.size_bytes
            return None
        if not await self._repair_history(turn, request, error):
            plan = await self._plan_trial(turn, candidate, request, error)
        return await self._apply_plan(candidate, request.prefix, context, plan) if plan else None

    async def _plan_trial(
        self,
        turn: TurnContext,
        candidate: _Candidate,
        request: _PreparedRequest,
        error: ProviderError,
    ) -> CompactionPlan:
        """Return a compact that tests whether size caused `error`, or raise if there is none.

        There is one trial, and then more only while each postpones more of a batch of requests.
        """
        context, size_bytes = request.context, request.size_bytes
        postponed = request.plan.retention.postponed if request.plan else []
        is_largest = 0 < context.model.max_accepted_bytes < size_bytes
        is_size_error = error.byte_limit or (error.unexplained and is_largest)
        is_first, candidate.is_trial_used = not candidate.is_trial_used, True
        if _record_rejection(context, error, size_bytes) if is_first else is_size_error:
            min_postponed = 0 if is_first else len(postponed) + 1
            if plan := await self._builder.build_trial_compact(
                turn, context, request.prefix, request.sent_context, min_postponed
            ):
                return plan
        if postponed and is_size_error and not candidate.is_fallback:
            # They were not in the rejected request, so they pass to the next turn.
            await self._estate.commit_with_retry(turns.postpone_receipts, turn.record.id, postponed)
        elif not error.byte_limit:
            raise error
        remedy = "Send a smaller message or image and run santi strand withdraw INBOX_ID"
        raise TurnFailedError(OVER_BUDGET, str(error), remedy)

    async def _repair_history(
        self, turn: TurnContext, request: _PreparedRequest, error: ProviderError
    ) -> bool:
        """Remove a possible cause of `error` from the history. Return False if there is none."""
        context, is_rejected = request.context, error.trouble is Trouble.REJECTED
        if error.trouble is Trouble.REPLAY_REJECTED:
            return context.drop_replays()
        if is_rejected and context.repair_history(request.sent_context, str(error)):
            return True
        if not (is_rejected or error.byte_limit) or not context.has_images:
            return False
        exemptions = await request_retention.list_image_exemptions(self._estate, turn.record.id)
        return any(map(context.drop_images, exemptions))

    async def _accept_reply(
        self,
        turn: TurnContext,
        request: _PreparedRequest,
        attempt: Attempt,
        errors: dict[str, ProviderError],
    ) -> Reply:
        context, size_bytes, turn_id = request.context, request.size_bytes, turn.record.id
        context.confirm_constraints()
        if request.plan:
            store_compact = partial(compaction.store_compact, answered=True)
            await self._estate.commit_with_retry(store_compact, turn_id, request.plan)
        text_chars = request.prefix.size_bytes + request.sent_context.text_chars
        input_tokens = attempt.input_tokens
        if input_tokens and size_bytes >= token_calibration.MIN_CALIBRATION_BYTES:
            is_truncated = token_calibration.is_truncated(text_chars, input_tokens)
            await incidents.update_truncation_incident(
                self._estate, turn_id, attempt, size_bytes, is_truncated=is_truncated
            )
            if not is_truncated:
                token_calibration.learn_from_usage(context, input_tokens, size_bytes)
        await self._report_errors(errors)
        if errors:
            turn.preferred_profile = context.model.name
        scope = Scope("provider", context.model.name)
        await incidents.resolve_incident(self._estate, PROVIDER_UNAVAILABLE, scope, turn_id)
        turn.reply_count += 1
        return build_reply(attempt, request.prefix.tool_set, turn.pending_rounds)

    async def _pause_or_fail(
        self, turn: TurnContext, errors: dict[str, ProviderError], deadline: float
    ) -> None:
        pauses = [pause for error in errors.values() if (pause := get_pause_seconds(error))]
        if not pauses or trio.current_time() + min(pauses) > deadline:
            name, error = next(iter(errors.items()))
            is_bad_key = error.trouble is Trouble.CREDENTIALS
            remedy = (
                f"Fix api_key in [providers.{name}] and run santi-api reload" if is_bad_key else ""
            )
            raise TurnFailedError(PROVIDER_FAILED, "; ".join(map(str, errors.values())), remedy)
        retract_streamed_text(turn)
        await self._report_errors(errors)
        await self._waiter.wait_for_rate_limit(turn, min(pauses))

    async def _report_errors(self, errors: dict[str, ProviderError]) -> None:
        for name, error in errors.items():
            scope, message = Scope("provider", name), self._secrets.mask(str(error))
            await incidents.open_incident(
                self._estate, PROVIDER_UNAVAILABLE, scope, message, "santi-api doctor"
            )


async def _filter_priced_models(soul: souls.Soul, models: list[Model]) -> list[Model]:
    """Wait for prices. Under a cost cap, omit unpriced fallbacks and reject an unpriced primary."""
    for model in models:
        if not model.pricing.loaded.is_set():
            await model.pricing.loaded.wait()
    if soul.daily_cost_usd is None:
        return models
    if not (primary := models[0]).pricing.is_known:
        raise TurnFailedError(
            PROVIDER_FAILED,
            f"{soul.id} has a cost cap (daily_cost_usd={soul.daily_cost_usd:g}), which cannot be "
            f"enforced because the price of model {primary.profile.model!r} is unknown.",
            f"Set prices in [providers.{primary.name}] and run santi-api reload, or run "
            f"santi soul set {soul.id} --daily-cost none",
        )
    return [model for model in models if model.pricing.is_known]


def _record_rejection(context: StrandContext, error: ProviderError, size_bytes: int) -> bool:
    """Return whether the request's size may have caused `error`."""
    if not error.unexplained:
        return error.byte_limit
    # Tokens vary in size, so a limit in tokens can reject fewer bytes than were once accepted.
    is_repeat, context.had_unexplained_rejection = context.had_unexplained_rejection, True
    return is_repeat or size_bytes > context.model.max_accepted_bytes
