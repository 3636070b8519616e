"""Translate a strand's timeline entries and deltas into session updates. It performs no I/O.

An editor cannot erase text, so this tracks what it has been sent and sends only the remainder.
"""

from collections.abc import Iterator
from typing import Protocol
from uuid import uuid4

from acp import schema

from santi_cli.acp.content import build_text_block, convert_message_part
from santi_cli.acp.tool_calls import ToolCall
from santi_cli.entry_format import Json, format_message, get_sender_label
from santi_contract.constants import TRUNCATION_NOTICES

type Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.SessionUpdateNotice
)

_STOP_REASONS: dict[str, schema.StopReason] = {
    TRUNCATION_NOTICES["length"]: "max_tokens",
    # Not "refusal", which promises that later requests omit the prompt.
    TRUNCATION_NOTICES["filtered"]: "end_turn",
}


def build_inline_notice(text: str) -> schema.AgentMessageChunk:
    content = build_text_block(f"\n\n[santi] {text}\n\n")
    return schema.AgentMessageChunk(content=content, message_id=str(uuid4()))


def format_failure(message: str) -> str:
    return f"The turn failed: {message}"


class OpenPrompts(Protocol):
    """The editor's unanswered prompts, whose messages and failures need no update."""

    def claim_message(self, text: str) -> bool:
        """Return whether an operator message with `text` is one of the prompts."""

    def has_claimed_message(self) -> bool:
        """Return whether the latest turn has a prompt, whose response will report its failure."""


class Transcript:
    def __init__(self, directory: str | None, prompts: OpenPrompts) -> None:
        self.next_seq = 1
        self.stop_reason: schema.StopReason = "end_turn"  # That of the latest reply.
        self.open_calls: dict[str, ToolCall] = {}
        self._directory = directory
        self._prompts = prompts
        self._failed_turns: set[str] = set()
        self._draft = _Draft()
        self._thinking_deltas: dict[str, list[str]] = {}  # By thinking id.

    def add_entry(self, entry: Json) -> Iterator[Update]:
        """An entry that was already added yields nothing."""
        if failure := entry.get("failure"):
            yield from self._add_failure(failure)
        if failure or entry["seq"] < self.next_seq:
            return
        self.next_seq = entry["seq"] + 1
        if message := entry.get("message"):
            yield from self._add_message(message)
        elif thinking := entry.get("thinking"):
            sent, summary = (
                "".join(self._thinking_deltas.get(thinking["id"], ())),
                thinking["summary"],
            )
            self._thinking_deltas.clear()
            if summary and summary != sent and summary.startswith(sent):
                yield schema.AgentThoughtChunk(content=build_text_block(summary[len(sent) :]))
        elif call := entry.get("call"):
            yield from self.finish_reply("")
            self.open_calls[call["id"]] = ToolCall(call, self._directory)
            yield self.open_calls[call["id"]].build_start()
            if effect := entry.get("effect"):
                yield from self.update_effect(effect)
        elif (result := entry.get("result")) and result["call"] in self.open_calls:
            yield self.open_calls.pop(result["call"]).build_result(result)

    def update_effect(self, effect: Json) -> Iterator[Update]:
        if effect["state"] == "dispatching" and effect["call"] in self.open_calls:
            yield schema.ToolCallProgress(tool_call_id=effect["call"], status="in_progress")

    def append_thinking(self, thinking_id: str, delta: str) -> Iterator[Update]:
        self._thinking_deltas.setdefault(thinking_id, []).append(delta)
        if delta:
            yield schema.AgentThoughtChunk(content=build_text_block(delta))

    def append_text(self, delta: str) -> Iterator[Update]:
        return self._draft.append_delta(delta)

    def restart_text(self, text: str) -> Iterator[Update]:
        """Continue from `text`: all that a new attempt, or a new subscription, has streamed."""
        return self._draft.replace_text(text)

    def finish_reply(self, text: str) -> Iterator[Update]:
        """End the draft. `text` is the stored reply, or empty if none was stored."""
        yield from self._draft.finish_text(text)
        self._draft, self.stop_reason = _Draft(), "end_turn"

    def _add_failure(self, failure: Json) -> Iterator[Update]:
        if failure["turn"] not in self._failed_turns:
            self._failed_turns.add(failure["turn"])
            if not self._prompts.has_claimed_message():
                yield build_inline_notice(format_failure(failure["message"]))

    def _add_message(self, message: Json) -> Iterator[Update]:
        sender, text = get_sender_label(message), format_message(message)
        if message["role"] == "soul":
            yield from self.finish_reply(text)
        elif sender == "santi":  # A notice that is addressed to the model.
            if text in _STOP_REASONS:
                self.stop_reason = _STOP_REASONS[text]
                yield build_inline_notice(text)
        else:
            yield from self.finish_reply("")
            if sender == "operator" and self._prompts.claim_message(text):
                return
            header = [] if sender == "operator" else [build_text_block(f"[from {sender}]\n")]
            message_id = str(uuid4())
            for block in (*header, *map(convert_message_part, message["content"]["parts"])):
                yield schema.UserMessageChunk(content=block, message_id=message_id)


class _Draft:
    """The reply that is streaming. An attempt that repeats the text already sent adds nothing."""

    def __init__(self) -> None:
        self._message_id = str(uuid4())
        self._sent: list[str] = []
        self._repeated_text: str | None = None  # Set while the attempt is a prefix of `_sent`.

    def append_delta(self, delta: str) -> Iterator[Update]:
        if self._repeated_text is None:
            return self._send_text(delta)
        return self.replace_text(self._repeated_text + delta)

    def replace_text(self, text: str) -> Iterator[Update]:
        sent = "".join(self._sent)
        self._sent = [sent]
        self._repeated_text = text if sent.startswith(text) else None
        if self._repeated_text is None:
            yield from self.finish_text(text)

    def finish_text(self, text: str) -> Iterator[Update]:
        sent = "".join(self._sent)
        if text.strip().startswith(sent.strip()):
            remainder = (
                text[len(sent) :] if text.startswith(sent) else text.strip()[len(sent.strip()) :]
            )
            yield from self._send_text(remainder)
            return
        yield build_inline_notice("The reply above was interrupted and discarded.")
        self._message_id, self._sent = str(uuid4()), []
        yield from self._send_text(text)

    def _send_text(self, text: str) -> Iterator[Update]:
        if text:
            self._sent.append(text)
            content = build_text_block(text)
            yield schema.AgentMessageChunk(content=content, message_id=self._message_id)
