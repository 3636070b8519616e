"""Runs a round's tool calls in order. The children of `spawn_agent` calls work concurrently."""

import hashlib
from collections import deque
from itertools import takewhile

import msgspec

from santi.security.secrets import Secrets
from santi.streams.events import Events
from santi.tools.agents import SpawnAgentTool
from santi.tools.protocol import DEFERRED_OUTCOME, ToolError
from santi.turns.tool_calls import ToolCallRunner
from santi.turns.turn_context import TurnContext
from santi.turns.waits import TurnWaiter
from santi_estate.ceremonies import rounds
from santi_estate.ceremonies.rounds import SpawnResult
from santi_estate.integrity.committer import Estate
from santi_estate.records import assignments, effects, timeline, turns
from santi_estate.storage.table import Txn
from santi_estate.values import Origin

_SPAWN_TOOL = SpawnAgentTool.spec.name


class RoundRunner:
    """A call that waits for a child stays open while the later calls run."""

    def __init__(
        self,
        estate: Estate,
        call_runner: ToolCallRunner,
        waiter: TurnWaiter,
        events: Events,
        secrets: Secrets,
    ) -> None:
        self._estate = estate
        self._call_runner = call_runner
        self._waiter = waiter
        self._events = events
        self._secrets = secrets

    async def run_open_calls(self, turn: TurnContext) -> bytes:
        """Return once every open call has a result, with a digest of the calls and results."""
        with self._estate.read() as txn:
            call_ids = turns.TURNS.require(txn, turn.record.id).open_calls
            calls = (timeline.CALLS.require(txn, call_id) for call_id in call_ids)
            unstarted = deque(each for each in calls if not _is_waiting_for_child(txn, each))
        awaits_children = len(unstarted) < len(call_ids)
        digest = hashlib.blake2b()
        while unstarted:
            outputs = await self._spawn_children(turn, unstarted) or [
                await self._call_runner.run_call(turn, unstarted[0])
            ]
            for output in outputs:
                call = unstarted.popleft()
                is_deferred = output is DEFERRED_OUTCOME
                awaits_children |= is_deferred
                # Every child is different, so a call that spawned one is never a repeat.
                result = call.id if is_deferred else output
                digest.update(msgspec.json.encode((call.tool, call.arguments, result)))
        if awaits_children:
            await self._waiter.wait_for_children(turn)
        return digest.digest()

    async def _spawn_children(self, turn: TurnContext, calls: deque[timeline.Call]) -> list[object]:
        """Run the leading `spawn_agent` calls that are ready in one commit. There may be none.

        Return for each what `ToolCallRunner.run_call` would.
        """
        if calls[0].tool != _SPAWN_TOOL:
            return []
        tool = self._call_runner.load_tools(turn)[0].get(_SPAWN_TOOL)
        if not isinstance(tool, SpawnAgentTool):
            return []
        with self._estate.read() as txn:
            ready_calls = list(takewhile(lambda each: _is_ready_to_spawn(txn, each), calls))
        if not ready_calls:
            return []

        def spawn_child(txn: Txn, call: timeline.Call) -> SpawnResult:
            origin = Origin(turn.soul_id, turn.record.strand, call.turn, call.id, call.effect)
            try:
                outcome = tool.spawn_child(txn, origin, msgspec.json.decode(call.arguments))
            except ToolError as error:
                return SpawnResult(call.effect, error=self._secrets.mask(str(error)))
            return SpawnResult(call.effect, None if outcome is DEFERRED_OUTCOME else outcome.output)

        def store_children(txn: Txn) -> list[object]:
            results = [spawn_child(txn, call) for call in txn.iterate_cooperatively(ready_calls)]
            rounds.record_spawns(txn, turn.record.id, results)
            return [each.error or each.output or DEFERRED_OUTCOME for each in results]

        self._events.publish_activity(turn.record, "running")
        return await self._estate.commit_with_retry(store_children)


def _is_waiting_for_child(txn: Txn, call: timeline.Call) -> bool:
    return call.tool == _SPAWN_TOOL and assignments.BY_EFFECT.has(txn, call.effect)


def _is_ready_to_spawn(txn: Txn, call: timeline.Call) -> bool:
    if call.tool != _SPAWN_TOOL or call.broken:
        return False
    if msgspec.json.decode(call.arguments).get("response_schema") is not None:
        return False  # `SpawnAgentTool.run` validates the schema, outside a transaction.
    return effects.EFFECTS.require(txn, call.effect).approval in (None, "approved")
