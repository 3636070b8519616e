"""The waits that a turn reports in its `waiting` field: approval, daily caps and rate limit."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal, NamedTuple

import trio

from santi.concurrency.notifier import KeyedNotifier, wait_until
from santi.turns.incidents import open_incident, resolve_incident
from santi.turns.turn_context import TurnContext
from santi_estate.ceremonies import ownership
from santi_estate.errors import Scope
from santi_estate.ids import format_timestamp
from santi_estate.integrity.committer import Estate
from santi_estate.records import effects, incidents, souls, timeline, turns, usage
from santi_estate.storage.table import Txn

TOKEN_CAP_REACHED = incidents.Cause("runtime.soul.token_cap_reached", "exhausted")
COST_CAP_REACHED = incidents.Cause("runtime.soul.cost_cap_reached", "exhausted")
_DAY_SECONDS = 86_400
_RECHECK_SECONDS = 60  # The wall clock may step, and Trio's clock does not follow it.


class _ReachedCap(NamedTuple):
    cause: incidents.Cause
    reason: Literal["token_cap", "cost_cap"]
    description: str
    flag: str


class TurnWaiter:
    """A waiting turn holds no slot and does not delay a shutdown."""

    def __init__(self, estate: Estate, notifier: KeyedNotifier) -> None:
        self._estate = estate
        self._notifier = notifier

    async def wait_for_approval(self, turn: TurnContext, effect_id: str) -> effects.Effect:
        """Return the effect once its `approval` is not "pending"."""

        def read_effect() -> effects.Effect:
            with self._estate.read() as txn:
                return effects.EFFECTS.require(txn, effect_id)

        if (effect := read_effect()).approval != "pending":
            return effect
        async with self._report_wait(turn, turns.Waiting("approval")):
            await wait_until(
                self._notifier, effect_id, read_effect, lambda each: each.approval != "pending"
            )
        return read_effect()

    async def wait_for_token_budget(self, turn: TurnContext) -> souls.Soul:
        """Return the root strand's soul once it is below its daily caps, which fail no turn."""
        soul_id, scope = turn.root_soul_id, Scope("soul", turn.root_soul_id)

        def read_cap_state() -> tuple[souls.Soul, _ReachedCap | None]:
            with self._estate.read() as txn:
                soul = souls.SOULS.require(txn, soul_id)
                return soul, _find_reached_cap(txn, soul)

        soul, cap = read_cap_state()
        while reported := cap:
            message = (
                f"{soul_id} has reached its {reported.description}. "
                "Its turns wait until midnight UTC, or until the cap is raised."
            )
            remedy = f"santi soul set {soul_id} {reported.flag}"
            await open_incident(self._estate, reported.cause, scope, message, remedy)
            waiting = turns.Waiting(reported.reason, format_timestamp(_get_midnight()))
            async with self._report_wait(turn, waiting):
                while cap == reported:
                    seconds = min(_get_midnight() - time.time(), _RECHECK_SECONDS)
                    soul, cap = await wait_until(
                        self._notifier,
                        soul_id,
                        read_cap_state,
                        lambda each: each[1] != reported,
                        seconds,
                    )
        for cause in (TOKEN_CAP_REACHED, COST_CAP_REACHED):
            await resolve_incident(self._estate, cause, scope, turn.record.id)
        return soul

    async def wait_for_children(self, turn: TurnContext) -> None:
        """Return once the turn has no open call. The endings of its children close them."""

        def read_last_open_effect_id() -> str | None:
            with self._estate.read() as txn:
                call_ids = turns.TURNS.require(txn, turn.record.id).open_calls
                return timeline.CALLS.require(txn, call_ids[-1]).effect if call_ids else None

        turn.slot.release()
        await self._estate.commit_with_retry(ownership.begin_wait, turn.record.id)
        turn.is_waiting = True
        while effect_id := read_last_open_effect_id():
            await wait_until(
                self._notifier, effect_id, read_last_open_effect_id, lambda each: each != effect_id
            )
        turn.is_waiting = False

    async def wait_for_rate_limit(self, turn: TurnContext, seconds: float) -> None:
        async with self._report_wait(
            turn, turns.Waiting("rate_limit", format_timestamp(time.time() + seconds))
        ):
            await trio.sleep(seconds)

    @asynccontextmanager
    async def _report_wait(self, turn: TurnContext, waiting: turns.Waiting) -> AsyncIterator[None]:
        """If the body is cancelled, `waiting` stays stored until the turn ends or is recovered."""
        turn.slot.release()
        await self._estate.commit_with_retry(turns.set_waiting, turn.record.id, waiting)
        turn.is_waiting = True
        yield
        turn.is_waiting = False
        await self._estate.commit_with_retry(turns.set_waiting, turn.record.id, None)


def _find_reached_cap(txn: Txn, soul: souls.Soul) -> _ReachedCap | None:
    if soul.daily_tokens is None and soul.daily_cost_usd is None:
        return None
    spent = usage.get_daily_usage(txn, format_timestamp()[:10], soul.id)
    if soul.daily_tokens is not None and spent.input + spent.output >= soul.daily_tokens:
        description = f"token cap (daily_tokens={soul.daily_tokens})"
        return _ReachedCap(TOKEN_CAP_REACHED, "token_cap", description, "--daily-tokens N")
    if soul.daily_cost_usd is not None and (spent.cost_usd or 0) >= soul.daily_cost_usd:
        description = f"cost cap (daily_cost_usd={soul.daily_cost_usd:g})"
        return _ReachedCap(COST_CAP_REACHED, "cost_cap", description, "--daily-cost USD")
    return None


def _get_midnight() -> float:
    """Return the Unix time of the next midnight UTC."""
    return (time.time() // _DAY_SECONDS + 1) * _DAY_SECONDS
