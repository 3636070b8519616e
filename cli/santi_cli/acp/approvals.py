"""Ask the editor to decide each call that awaits approval in a strand or its descendants."""

import asyncio
from contextlib import aclosing, suppress

from acp import RequestError, schema

from santi_cli.acp.connections import Editor, fetch_strand
from santi_cli.acp.follower import Follower
from santi_cli.acp.tool_calls import ToolCall
from santi_cli.children import get_strand_name
from santi_cli.entry_format import Json
from santi_client import AsyncClient, ClientError, ConflictError, NotFoundError
from santi_client.session import build_path

_STATUSES: dict[str, schema.ToolCallStatus] = {
    "prepared": "pending",
    "dispatching": "in_progress",
    "confirmed": "completed",
}


class ApprovalRelay:
    """Reads the server-wide event stream, because a strand's own omits its descendants' effects."""

    def __init__(
        self, client: AsyncClient, editor: Editor, strand_id: str, follower: Follower
    ) -> None:
        self._client = client
        self._editor = editor
        self._strand_id = strand_id
        self._follower = follower
        self._requests: dict[str, asyncio.Task[None]] = {}  # By effect id, while it is pending.
        self._descendant_effects: set[str] = set()  # Displayed in the editor, and not settled.

    async def relay_approvals(self) -> None:
        """Run until cancelled. A call that has no decision by then stays pending on the server."""
        try:
            async with aclosing(self._client.stream_events()) as events:
                async for event in events:
                    if event.type == "effect":
                        await self._handle_effect(event.payload["effect"])
                    elif event.type == "open" and not event.payload["resumed"]:
                        await self._reload_effects()
        finally:
            for request in self._requests.values():
                request.cancel()

    async def _reload_effects(self) -> None:
        for effect_id in {*self._requests, *self._descendant_effects}:
            with suppress(NotFoundError):
                await self._handle_effect((await self._fetch_status(effect_id))["effect"])
        rows = self._client.paginate("/effects", query={"state": "prepared"})
        for effect in reversed([row["effect"] async for row in rows]):  # Oldest first.
            await self._handle_effect(effect)

    async def _handle_effect(self, effect: Json) -> None:
        effect_id = effect["id"]
        if effect["approval"] == "pending":
            if effect_id not in self._requests:
                with suppress(NotFoundError):  # Its strand has been removed.
                    await self._start_request(effect)
            return
        if request := self._requests.pop(effect_id, None):
            request.cancel()  # Withdraws the editor's dialog if the call was decided elsewhere.
        if effect_id in self._descendant_effects:
            status = _STATUSES.get(effect["state"], "failed")
            if status in ("completed", "failed"):
                self._descendant_effects.remove(effect_id)
            update = schema.ToolCallProgress(tool_call_id=effect["call"], status=status)
            await self._editor.send_updates([update])

    async def _start_request(self, effect: Json) -> None:
        strand = await fetch_strand(self._client, effect["strand"])
        if not await self._is_in_tree(strand):
            return
        await self._follower.fetch_new_entries()  # The editor must know a call before its request.
        status = await self._fetch_status(effect["id"])
        if strand["id"] == self._strand_id:
            call = self._follower.transcript.open_calls.get(effect["call"])
        else:
            call = ToolCall(
                status["call"], strand["directory"], get_strand_name(strand) or strand["id"]
            )
            self._descendant_effects.add(effect["id"])
            await self._editor.send_updates([call.build_start()])
        if call:
            call.is_unconfined = status["unconfined"]
            request = self._request_decision(effect["id"], call)
            self._requests[effect["id"]] = asyncio.create_task(request)

    async def _request_decision(self, effect_id: str, call: ToolCall) -> None:
        with suppress(ConnectionError):  # The editor has exited.
            try:
                is_allowed = await self._editor.request_permission(call.build_permission_subject())
                if is_allowed is not None:
                    path = build_path("effects", effect_id, "approve" if is_allowed else "deny")
                    await self._client.request("POST", path, {}, idempotent=True)
            except ConflictError as error:
                await self._editor.send_warning(str(error))
            except (RequestError, ClientError, ValueError) as error:
                await self._editor.send_warning(
                    f"The permission request failed: {error}. Decide the call with "
                    f"`santi effect approve|deny {effect_id}`."
                )

    async def _is_in_tree(self, strand: Json) -> bool:
        while strand["id"] != self._strand_id:
            if not strand["owner"]:
                return False
            strand = await fetch_strand(self._client, strand["owner"]["strand"])
        return True

    async def _fetch_status(self, effect_id: str) -> Json:
        status: Json = await self._client.request("GET", build_path("effects", effect_id))
        return status
