"""Keep the editor's view of a strand up to date, across disconnects and server restarts."""

import asyncio
from contextlib import aclosing

from santi_cli.acp.connections import Editor
from santi_cli.acp.transcript import Transcript
from santi_cli.entry_format import Json
from santi_cli.event_renderer import format_wait_reason
from santi_client import AsyncClient
from santi_client.session import build_path

_MAX_SEQ = 2**53


class Follower:
    """Sends each timeline entry once and in order, whether an event or a fetch delivers it."""

    def __init__(
        self, client: AsyncClient, editor: Editor, strand_id: str, transcript: Transcript
    ) -> None:
        self.transcript = transcript
        self._client = client
        self._editor = editor
        self._strand_id = strand_id
        self._lock = asyncio.Lock()
        self._stream_next_seq = 1  # Below `transcript.next_seq`, the stream's deltas are stale.

    async def fetch_new_entries(self) -> None:
        """On return, the editor has every entry that was stored before the call."""
        async with self._lock:
            await self._fetch_entries(_MAX_SEQ)

    async def handle_event(self, payload: Json) -> None:
        async with self._lock:
            match payload["type"], payload.get("beat"):
                case _ if "seq" in payload:
                    await self._handle_entry(payload)
                case "open", _ if not payload["resumed"]:
                    await self._handle_snapshot(payload)
                case "effect", _:
                    await self._editor.send_updates(
                        self.transcript.update_effect(payload["effect"])
                    )
                case "turn", "waiting":
                    await self._report_wait(payload["waiting"])
                case "turn", "failed":
                    await self._fetch_entries(self._stream_next_seq - 1)
                case _ if self._is_stream_current:
                    await self._handle_delta(payload)

    @property
    def _is_stream_current(self) -> bool:
        return self._stream_next_seq >= self.transcript.next_seq

    async def _handle_entry(self, payload: Json) -> None:
        seq = payload["seq"]
        self._stream_next_seq = seq + 1
        if seq > self.transcript.next_seq:
            await self._fetch_entries(seq - 1)
        entry = {**payload["message"], "seq": seq} if payload["type"] == "message" else payload
        await self._editor.send_updates(self.transcript.add_entry(entry))

    async def _handle_snapshot(self, payload: Json) -> None:
        self._stream_next_seq, known_calls = (
            payload["next"],
            list(self.transcript.open_calls.values()),
        )
        await self._fetch_entries(payload["next"] - 1)
        if self._is_stream_current:
            await self._editor.send_updates(self.transcript.restart_text(payload["text"]))
        for call in known_calls:  # It may have been dispatched during the disconnect.
            status = await self._client.request("GET", build_path("effects", call.effect_id))
            await self._editor.send_updates(self.transcript.update_effect(status["effect"]))
        if payload["turn"]:
            turn = await self._client.request("GET", build_path("turns", payload["turn"]))
            await self._report_wait(turn["waiting"])

    async def _handle_delta(self, payload: Json) -> None:
        transcript = self.transcript
        match payload["type"], payload.get("beat"):
            case "message", "delta":
                updates = transcript.append_text(payload["text"])
            case ("message", "reset") | ("turn", "started"):
                updates = transcript.restart_text("")
            case "thinking", _:
                updates = transcript.append_thinking(payload["thinking"]["id"], payload["text"])
            case _:
                return
        await self._editor.send_updates(updates)

    async def _report_wait(self, waiting: Json | None) -> None:
        if waiting and waiting["reason"] not in ("approval", "agents"):  # A tool call shows those.
            await self._editor.send_warning(format_wait_reason(waiting))

    async def _fetch_entries(self, last_seq: int) -> None:
        first_seq = max(self.transcript.next_seq - 1, 1)  # A failure repeats the last entry's seq.
        if first_seq > last_seq:
            return
        path = build_path("strands", self._strand_id, "timeline")
        query = {"from": first_seq, "to": last_seq, "limit": 1000}
        async with aclosing(self._client.paginate(path, query=query)) as entries:
            async for entry in entries:
                await self._editor.send_updates(self.transcript.add_entry(entry))
