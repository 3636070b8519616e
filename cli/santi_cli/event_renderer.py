"""Translate a strand's events and timeline entries into calls on a `View`."""

from typing import Protocol

from santi_cli.entry_format import Json
from santi_cli.events import DISCONNECTED, Event

_MAX_RENDERED_IDS = 1000
_WAIT_REASON_LABELS = {
    "rate_limit": "Waiting for the provider's rate limit",
    "cost_cap": "Paused at the soul's daily cost cap (`santi soul set --daily-cost` lifts it)",
    "token_cap": "Paused at the soul's daily token cap (`santi soul set --daily-tokens` lifts it)",
    "agents": "Waiting for sub-agents",
    "approval": "Waiting for approval (`santi effect list --state prepared` shows the call)",
}


class View(Protocol):
    def append_delta(self, text: str) -> None:
        """Append `text` to the draft of the streaming reply."""

    def discard_draft(self) -> None:
        """Discard the deltas received since the last message."""

    def show_message(self, message: Json) -> None:
        """Display a stored message. A soul's message replaces the draft."""

    def show_call(self, call: Json) -> None: ...

    def show_result(self, result: Json) -> None: ...

    def show_notice(self, text: str) -> None: ...


class EventRenderer:
    """Renders each timeline entry once, whether it arrives as an event, from history or both."""

    def __init__(self, view: View, *, with_failures: bool = True) -> None:
        self._view = view
        self._with_failures = with_failures
        self._rendered_ids: dict[str, None] = {}
        self._is_disconnected = False

    def render_event(self, event: Event) -> None:
        view, payload = self._view, event.payload
        match event.name, payload.get("beat"):
            case "message", "delta":
                view.append_delta(payload["text"])
            case ("message", "reset") | ("turn", "started" | "completed"):
                view.discard_draft()
            case "message", "created":
                self.render_entry(payload["message"])
            case "message", "completed":
                self.render_entry(payload["message"] or {})
                view.discard_draft()  # History may have rendered the message before its deltas.
            case "tool", _:
                self.render_entry(payload)
            case "turn", "waiting":
                view.show_notice(format_wait_reason(payload["waiting"]))
            case "turn", "failed":
                view.discard_draft()
                self._render_failure(payload["turn"], payload["error"]["message"])
            case "open", _:
                self._handle_open(payload)
            case name, _ if name == DISCONNECTED:
                self._is_disconnected = True
                view.show_notice("Connection lost. Reconnecting…")

    def render_entry(self, entry: Json) -> None:
        """Render the message, call, result or failure of `entry`, unless it is already rendered."""
        if (message := entry.get("message")) and self._is_new(message):
            self._view.show_message(message)
            if message["state"] == "aborted":
                self._view.show_notice("[cut short]")
        elif (call := entry.get("call")) and self._is_new(call):
            self._view.show_call(call)
        elif (result := entry.get("result")) and self._is_new(result):
            self._view.show_result(result)
        elif failure := entry.get("failure"):
            self._render_failure(failure["turn"], failure["message"])

    def _render_failure(self, turn_id: str, message: str) -> None:
        if self._with_failures and self._is_new({"id": turn_id}):
            self._view.show_notice(message)

    def _handle_open(self, payload: Json) -> None:
        if self._is_disconnected:
            self._is_disconnected = False
            self._view.show_notice("Reconnected.")
        if not payload["resumed"]:
            self._view.discard_draft()
            if payload["text"]:
                self._view.append_delta(payload["text"])

    def _is_new(self, record: Json) -> bool:
        if record["id"] in self._rendered_ids:
            return False
        self._rendered_ids[record["id"]] = None
        if len(self._rendered_ids) > _MAX_RENDERED_IDS:
            del self._rendered_ids[next(iter(self._rendered_ids))]
        return True


def format_wait_reason(waiting: Json) -> str:
    until = f" until {waiting['until']}" if waiting.get("until") else ""
    return f"{_WAIT_REASON_LABELS.get(waiting['reason'], 'Waiting')}{until}."
