"""Sends single provider requests for a turn, and computes the delay after a failed one."""

import logging
import random
from collections.abc import Awaitable, Callable

import trio

from santi.context.models import BYTES_PER_TOKEN, Model
from santi.providers.protocol import ProviderError, Request, Trouble
from santi.security.secrets import Secrets
from santi.streams.events import Events
from santi.turns.attempt import Attempt
from santi.turns.turn_context import TurnContext
from santi_estate.records.usage import Purpose

# For a longer delay, the model caller tries a fallback or reports the turn as waiting.
_MAX_BACKOFF_SECONDS = 10
_RATE_LIMIT_PAUSE_SECONDS = 30
_EMPTY_REPLY_ERRORS = {
    "stop": "sent an empty reply",
    "length": "reached its output limit before any reply: raise max_output_tokens or max_tokens",
    "filtered": "sent an empty reply, because its content filter blocked the answer",
}
_log = logging.getLogger(__name__)


class RequestSender:
    """`record_first_token` receives the profile's name and the latency in seconds."""

    def __init__(
        self, events: Events, secrets: Secrets, record_first_token: Callable[[str, float], None]
    ) -> None:
        self._events = events
        self._secrets = secrets
        self._record_first_token = record_first_token

    async def send_request(
        self,
        turn: TurnContext,
        model: Model,
        request: Request,
        size_bytes: int,
        *,
        publish: bool = True,
        allows_empty: Callable[[], Awaitable[bool]] | None = None,
    ) -> Attempt | ProviderError:
        """Send `request` once, holding the turn's slot. Return the complete reply or the error.

        An empty reply is a transient error, unless it ended normally and `allows_empty()`.
        """
        await turn.slot.acquire()
        attempt = Attempt(model, turn.record, self._events if publish else None)
        turn.streaming_attempt = attempt if publish else None
        try:
            end = await attempt.run(request)
        except ProviderError as error:
            return error
        finally:
            turn.slot.release()
            if (attempt.char_count or attempt.usage) and not attempt.end:
                _add_pending_round(turn, attempt, "discarded", size_bytes)
            if attempt.first_token_seconds is not None:
                self._record_first_token(model.name, attempt.first_token_seconds)
        model.max_accepted_bytes = max(model.max_accepted_bytes, size_bytes)
        is_valid = not attempt.is_empty
        if not is_valid and end.reason == "stop" and allows_empty:
            with trio.CancelScope(shield=True):  # A cancellation must not lose the round's usage.
                is_valid = await allows_empty()
        if not is_valid:
            _add_pending_round(turn, attempt, "discarded", size_bytes)
            message = f"provider {model.name!r} {_EMPTY_REPLY_ERRORS[end.reason]}"
            return ProviderError(Trouble.TRANSIENT, message)
        _add_pending_round(turn, attempt, "reply" if publish else "summary", size_bytes)
        return attempt

    async def wait_before_retry(
        self, turn: TurnContext, model: Model, error: ProviderError, attempt_count: int
    ) -> bool:
        """Back off and return True, or return False if the request must not be sent again."""
        profile, min_seconds = model.profile, error.retry_after_seconds or 0
        retryable = error.trouble in (Trouble.TRANSIENT, Trouble.RATE_LIMITED)
        if not retryable or attempt_count >= profile.attempts or min_seconds > _MAX_BACKOFF_SECONDS:
            return False
        _log.info("retrying after: %s", self._secrets.mask(str(error)), extra=turn.log_fields)
        retract_streamed_text(turn)
        multiplier = 2.0 ** min(attempt_count - 1, 20)
        half_seconds = min(profile.backoff_seconds * multiplier, _MAX_BACKOFF_SECONDS) / 2
        await trio.sleep(max(min_seconds, half_seconds) + random.uniform(0, half_seconds))
        return True


def _add_pending_round(
    turn: TurnContext, attempt: Attempt, purpose: Purpose, size_bytes: int
) -> None:
    context = turn.strand_context
    bytes_per_token = context.bytes_per_token if context else BYTES_PER_TOKEN
    turn.pending_rounds.append(attempt.build_round(purpose, size_bytes, bytes_per_token))


def retract_streamed_text(turn: TurnContext) -> None:
    if turn.streaming_attempt:
        turn.streaming_attempt.retract_deltas()
        turn.streaming_attempt = None


def get_pause_seconds(error: ProviderError) -> float | None:
    """Return how long to pause after a profile's last retry, or None if a pause cannot help."""
    seconds = error.retry_after_seconds or 0
    is_outage = error.trouble is Trouble.TRANSIENT and seconds > _MAX_BACKOFF_SECONDS
    if is_outage or error.trouble is Trouble.RATE_LIMITED:
        return (seconds or _RATE_LIMIT_PAUSE_SECONDS) * random.uniform(1, 1.1)
    return None
