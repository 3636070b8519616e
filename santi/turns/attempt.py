"""One provider request: its timeouts, its live events and the reply that the estate stores."""

from datetime import UTC, datetime
from typing import Literal

import msgspec
import trio

from santi import jsontext
from santi.context.models import Model
from santi.providers.protocol import (
    Call,
    End,
    Event,
    ProviderError,
    Request,
    Reset,
    Text,
    Thinking,
    Trouble,
    Usage,
)
from santi.streams.events import Events
from santi.streams.frames import ActivityState, MessageStreamed, ThinkingStreamed
from santi.tools.toolbox import ToolSet
from santi_contract.constants import TRUNCATION_NOTICES
from santi_estate.ceremonies.rounds import CallRequest, Reply
from santi_estate.ids import format_timestamp, new_id
from santi_estate.records import timeline, turns
from santi_estate.records.usage import COST_DIGITS, Purpose, Round, Tokens

_MAX_REPLY_CHARS = 16 * 1024 * 1024
_DEADLINE_SLACK = 0.05
_OBJECT_DECODER = msgspec.json.Decoder(dict[str, object])
_EMPTY_REPLY_NOTICE = "The model ended its turn after the tool results above, without a reply."


class Attempt:
    """If `events` is None, as for a summary, deltas are not published."""

    def __init__(self, model: Model, turn: turns.Turn, events: Events | None) -> None:
        self.model = model
        self.calls: list[Call] = []
        self.usage: Usage | None = None
        self.end: End | None = None
        self.char_count = 0
        self.first_token_seconds: float | None = None
        self._turn = turn
        self._events = events
        self._text_deltas: list[str] = []
        self._thinking_deltas: list[str] = []
        self._thinking: timeline.Thinking | None = None
        self._scope = trio.CancelScope()
        self._start_time = self._renew_at = self._total_deadline = 0.0

    @property
    def text(self) -> str:
        return "".join(self._text_deltas)

    @property
    def is_empty(self) -> bool:
        """Whether the reply has neither text nor calls. Reasoning does not count."""
        return not self.calls and all(map(str.isspace, self._text_deltas))

    @property
    def input_tokens(self) -> int:
        """0 if the provider reported none. Some gateways exclude cached tokens from the input."""
        usage = self.usage or Usage(0, 0)
        return usage.input_tokens + usage.cached_tokens * (usage.cached_tokens > usage.input_tokens)

    async def run(self, request: Request) -> End:
        """Return once the reply is complete, or raise `ProviderError`."""
        profile = self.model.profile
        now = self._start_time = trio.current_time()
        self._total_deadline = now + profile.total_seconds
        self._scope.deadline = min(now + profile.first_token_seconds, self._total_deadline)
        self._publish_activity("requesting")
        with self._scope:
            await self.model.client.stream(request, self._handle_event)
        if self.end is None:
            raise ProviderError(Trouble.TRANSIENT, self._describe_incomplete_stream())
        return self.end

    def build_round(self, purpose: Purpose, request_bytes: int, bytes_per_token: float) -> Round:
        """Use the provider's counts and cost. A missing count is estimated."""
        usage, model = self.usage or Usage(0, 0), self.model
        estimate = min(int(request_bytes / bytes_per_token) + 1, model.profile.context_tokens)
        output_tokens = int(self.char_count / bytes_per_token) + 1
        if usage.output_tokens:  # An interrupted stream may have reported only its first tokens.
            output_tokens = max(usage.output_tokens, 0 if self.end else output_tokens)
        counts = (
            self.input_tokens or estimate,
            output_tokens,
            usage.cached_tokens,
            usage.cache_write_tokens,
        )
        cost_usd = usage.cost_usd
        if cost_usd is None:
            cost_usd = model.pricing.compute_cost(Tokens(*counts), datetime.now(UTC))
        tokens = Tokens(*counts, cost_usd and round(cost_usd, COST_DIGITS))
        return Round(new_id("round"), model.name, model.profile.model, purpose, tokens)

    def retract_deltas(self) -> None:
        """Publish a reset, so that clients discard this attempt's deltas."""
        if self._events and (self._text_deltas or self._thinking_deltas):
            self._events.publish(self._turn.strand, self._build_message_event("reset"))
        self._text_deltas, self._thinking_deltas = [], []

    def finish_thinking(self) -> timeline.Thinking | None:
        thinking = self._thinking
        if thinking and self.end:
            thinking.state, thinking.finished = "completed", format_timestamp()
            thinking.summary, thinking.response = "".join(self._thinking_deltas), self.end.response
            thinking.completion_reason = (
                "spoke" if self._text_deltas else "called" if self.calls else "finished"
            )
        return thinking

    def _handle_event(self, event: Event) -> None:
        now = trio.current_time()
        if now >= self._renew_at:
            if not self._renew_at:
                self.first_token_seconds = now - self._start_time
            # Moving a deadline costs more than handling a delta, so it moves in steps.
            limit = self.model.profile.progress_seconds
            self._renew_at = now + limit * _DEADLINE_SLACK
            self._scope.deadline = min(self._renew_at + limit, self._total_deadline)
        if type(event) is Text:
            self._handle_text(event.delta)
        elif type(event) is Thinking:
            if event.delta:
                self._handle_thinking(event.delta)
        elif type(event) is Call:
            self.calls.append(event)
            self.char_count += len(event.arguments)
            self._publish_activity("calling")
        elif type(event) is Usage:
            self.usage = event
        elif type(event) is Reset:
            self.char_count -= sum(map(len, self._text_deltas + self._thinking_deltas))
            self.retract_deltas()
        elif type(event) is End:
            self.end = event
        if self.char_count > _MAX_REPLY_CHARS:
            raise ProviderError(
                Trouble.REJECTED, f"the reply exceeds {_MAX_REPLY_CHARS} characters"
            )

    def _handle_text(self, delta: str) -> None:
        if not self._text_deltas:
            self._publish_activity("generating")
        self._text_deltas.append(delta)
        self.char_count += len(delta)
        if self._events and self._events.is_watched(self._turn.strand):
            self._events.publish(self._turn.strand, self._build_message_event("delta", delta))

    def _handle_thinking(self, delta: str) -> None:
        beat: Literal["created", "updated"] = "updated"
        if self._thinking is None:
            beat = "created"
            self._thinking = timeline.Thinking(
                id=new_id("thinking"),
                turn=self._turn.id,
                state="running",
                created=format_timestamp(),
            )
            self._publish_activity("thinking")
        self._thinking_deltas.append(delta)
        self.char_count += len(delta)
        if self._events and self._events.is_watched(self._turn.strand):
            self._events.publish(self._turn.strand, ThinkingStreamed(beat, self._thinking, delta))

    def _build_message_event(
        self, beat: Literal["delta", "reset"], text: str = ""
    ) -> MessageStreamed:
        return MessageStreamed(beat, f"stream_{self._turn.id}", self._turn.id, "soul", text)

    def _publish_activity(self, state: ActivityState) -> None:
        if self._events:
            self._events.publish_activity(self._turn, state)

    def _describe_incomplete_stream(self) -> str:
        profile = self.model.profile
        if not self._scope.cancelled_caught:
            return "the stream ended without its final event"
        if self._scope.deadline >= self._total_deadline:
            return f"the reply took over {profile.total_seconds:g} s (total_seconds)"
        if self._renew_at:
            return f"no progress for {profile.progress_seconds:g} s (progress_seconds)"
        return f"no first token in {profile.first_token_seconds:g} s (first_token_seconds)"


def build_reply(attempt: Attempt, tool_set: ToolSet, rounds: list[Round]) -> Reply:
    assert attempt.end is not None
    intents: dict[str, CallRequest] = {}
    for call in attempt.calls:
        provider_id = new_id("call") if call.id in intents else call.id
        tool = tool_set.tools.get(call.name)
        arguments = _validate_arguments(call.arguments, attempt.end.reason)
        intents[provider_id] = CallRequest(
            provider_id,
            call.name,
            tool.kind if tool else "none",
            arguments or call.arguments,
            broken=arguments is None,
        )
    return Reply(
        attempt.text,
        attempt.finish_thinking(),
        list(intents.values()),
        attempt.end.replay,
        sum((each.tokens for each in rounds), Tokens()),
        _EMPTY_REPLY_NOTICE if attempt.is_empty else TRUNCATION_NOTICES.get(attempt.end.reason),
        tuple(rounds),
    )


def _validate_arguments(arguments: str, finish_reason: str) -> str | None:
    """Return `arguments` if it is a JSON object, else None. Invalid JSON is never repaired."""
    if not arguments.strip() and finish_reason == "stop":
        return "{}"
    try:
        value = jsontext.decode(_OBJECT_DECODER, arguments.encode())
    except msgspec.DecodeError:
        return None
    if not jsontext.is_shallow(value):
        return None
    # An escape may be a lone surrogate, which providers reject in a later request.
    return msgspec.json.encode(value).decode() if "\\u" in arguments else arguments
