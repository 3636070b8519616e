"""Runs one tool call as a durable effect."""

from collections.abc import Callable, Mapping

import msgspec
import trio

from santi.sandbox.permissions import Permissions, get_permissions
from santi.security.secrets import Secrets
from santi.streams.events import Events
from santi.tools.protocol import (
    DEFERRED_OUTCOME,
    EscalationRequiredError,
    Invocation,
    Outcome,
    Tool,
    ToolError,
)
from santi.tools.toolbox import ToolRegistry
from santi.turns.turn_context import TurnContext
from santi.turns.waits import TurnWaiter
from santi_estate.ceremonies import approvals, rounds
from santi_estate.errors import UnavailableError
from santi_estate.integrity.committer import Estate
from santi_estate.records import environment, strands, timeline
from santi_estate.storage.table import Txn
from santi_estate.values import Origin

_INVALID_JSON = "Not run: the arguments are not a complete JSON object. Send the whole call again."


class ToolCallRunner:
    def __init__(
        self,
        estate: Estate,
        toolbox: ToolRegistry,
        waiter: TurnWaiter,
        events: Events,
        secrets: Secrets,
    ) -> None:
        self._estate = estate
        self._toolbox = toolbox
        self._waiter = waiter
        self._events = events
        self._secrets = secrets

    def load_tools(
        self, turn: TurnContext
    ) -> tuple[Mapping[str, Tool], dict[str, str], Permissions]:
        """Return the strand's current tools, declared variables and permissions."""
        with self._estate.read() as txn:
            strand = strands.STRANDS.require(txn, turn.record.strand)
            declared = environment.get_declared_variables(txn, strand.soul, strand.id)
            permissions = get_permissions(txn, strand)
        tools = self._toolbox.get_tool_set(strand, declared, permissions.tools).tools
        return tools, declared, permissions

    async def run_call(self, turn: TurnContext, call: timeline.Call) -> object:
        """Return the call's output or error, or `DEFERRED_OUTCOME` if it waits for a child."""
        effect = await self._waiter.wait_for_approval(turn, call.effect)
        tools, declared, permissions = self.load_tools(turn)
        try:
            if effect.approval == "denied":
                raise ToolError(effect.error)
            if call.broken:
                raise ToolError(_INVALID_JSON)
            if call.tool not in tools:
                raise ToolError(f"Not run: there is no such tool. Use one of: {', '.join(tools)}.")
            self._events.publish_activity(turn.record, "running")
            invocation = Invocation(
                Origin(turn.soul_id, turn.record.strand, call.turn, call.id, call.effect),
                msgspec.json.decode(call.arguments),
                declared,
                lambda process: self._estate.commit_with_retry(
                    rounds.dispatch_effect, call.effect, process
                ),
                permissions=permissions,
                is_approved=effect.approval == "approved",
            )
            outcome = await tools[call.tool].run(invocation)
            if not isinstance(outcome, Outcome):
                return await self._estate.commit_with_retry(
                    self._apply_tool_ceremony, call, outcome
                )
        except EscalationRequiredError:
            await self._estate.commit_with_retry(
                approvals.request_escalation, call.effect, call.tool
            )
            return await self.run_call(turn, call)
        except ToolError as error:
            message = self._secrets.mask(str(error))
            await self._commit_result(
                lambda txn: rounds.record_result(txn, call.effect, error=message)
            )
            return message
        await self._commit_result(lambda txn: self._record_outcome(txn, call, outcome))
        return outcome.output

    def _apply_tool_ceremony(
        self, txn: Txn, call: timeline.Call, ceremony: Callable[[Txn], Outcome]
    ) -> object:
        rounds.dispatch_effect(txn, call.effect, None)
        if (outcome := ceremony(txn)) is DEFERRED_OUTCOME:
            return outcome
        self._record_outcome(txn, call, outcome)
        return outcome.output

    def _record_outcome(self, txn: Txn, call: timeline.Call, outcome: Outcome) -> None:
        output = self._secrets.mask_output(outcome.output)
        rounds.record_result(
            txn, call.effect, output=output, notices=outcome.notices, images=outcome.images
        )

    async def _commit_result(self, ceremony: Callable[[Txn], None]) -> None:
        """Shielded, because a stop would otherwise turn a known result into `unknown`."""
        try:
            with trio.CancelScope(shield=True):
                await self._estate.commit(ceremony)
        except UnavailableError:
            await self._estate.commit_with_retry(ceremony)
