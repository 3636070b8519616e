"""The in-memory state of one running turn."""

from dataclasses import dataclass, field

import trio

from santi.context.models import Model
from santi.context.prompt_updates import PromptUpdate
from santi.context.strand_context import StrandContext
from santi.turns.attempt import Attempt
from santi.turns.slots import Slot
from santi_estate.records import turns, usage


@dataclass(slots=True)
class TurnContext:
    """Data only. None of it is durable: a recovered turn starts with a new instance."""

    record: turns.Turn  # As it was when the turn started.
    soul_id: str
    root_soul_id: str  # Of its tree's root strand. Usage counts against this soul's caps.
    slot: Slot
    log_fields: dict[str, str]
    stop_scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    is_waiting: bool = False
    reply_count: int = 0
    last_model: Model | None = None  # Stored if the turn fails.
    # Removed from the cache for the duration of the turn.
    strand_context: StrandContext | None = None
    # The strand's first prompt snapshot. The next reply or the turn's end commits it.
    unstored_prompt: PromptUpdate | None = None
    # The attempt whose text has been published to clients and is not committed yet.
    streaming_attempt: Attempt | None = None
    # Billed requests that the next reply, summary or the turn's end commits.
    pending_rounds: list[usage.Round] = field(default_factory=list)
    # The fallback profile that last replied. Later rounds try it first.
    preferred_profile: str | None = None
    # The compacts that are known to hide no unread request.
    checked_compact_ids: list[str] = field(default_factory=list)
    # By profile: after a failed summary, the `reply_count` from which an optional one is tried.
    summary_retry_rounds: dict[str, int] = field(default_factory=dict)
