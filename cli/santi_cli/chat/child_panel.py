"""The chat's live rows for child strands, each under the call that spawned it."""

import threading
import time
from collections.abc import Callable

from santi_cli.children import count_tokens, format_age, get_strand_name
from santi_cli.entry_format import Json, format_call, format_strand_state
from santi_contract.escaping import escape_single_line
from santi_contract.http_client import Client, CommandError, build_path

SPAWN_TOOL = "spawn_agent"
_POLL_SECONDS = 0.5
_MAX_FETCHED_CHILDREN = 10_000
_MAX_VISIBLE_CHILDREN = 5
_MAX_CALL_CHARS = 200


class ChildPanel:
    """Polls only while it has a child to show, so a chat without children makes no requests."""

    def __init__(self, client: Client, strand_id: str) -> None:
        self._client = client
        self._strand_id = strand_id
        self._refresh_requested = threading.Event()
        self._call_texts: dict[str, str] = {}  # By call id.
        self._children: list[Json] = []

    def record_entry(self, entry: Json) -> None:
        if (call := entry.get("call")) and call["tool"] == SPAWN_TOOL:
            self._call_texts[call["id"]] = escape_single_line(format_call(call)[:_MAX_CALL_CHARS])

    def request_refresh(self) -> None:
        self._refresh_requested.set()

    def set_children(self, children: list[Json]) -> bool:
        """Return whether anything changed."""
        previous = self._children
        self._children = sorted(children, key=lambda child: not _is_working(child))
        return self._children != previous

    def format_lines(self) -> list[str]:
        lines: list[str] = []
        for child in self._children[:_MAX_VISIBLE_CHILDREN]:
            name = escape_single_line(get_strand_name(child) or child["id"])
            state, token_count = format_strand_state(child), count_tokens(child)
            lines += (
                self._call_texts.get(child["owner"]["call"], SPAWN_TOOL),
                f"└─ {name} · {state} · {token_count:,} tokens · {format_age(child)}",
            )
        if (hidden_count := len(self._children) - _MAX_VISIBLE_CHILDREN) > 0:
            lines.append(f"{hidden_count} more: /agents")
        return lines

    def poll_children(self, publish: Callable[[list[Json]], None], closed: threading.Event) -> None:
        """Run in a thread of its own, until a refresh is requested after `closed` is set."""
        while self._refresh_requested.wait() and not closed.is_set():
            self._refresh_requested.clear()
            try:
                children = self._fetch_visible_children()
            except CommandError as error:
                if not error.transient:
                    raise
                children = []  # The event stream's reconnection requests a refresh.
            publish(children)
            if children:
                time.sleep(_POLL_SECONDS)
                self.request_refresh()

    def _fetch_visible_children(self) -> list[Json]:
        """Return the children that are working, and those of the running turn."""
        children, _ = self._client.fetch_items(
            "/strands", _MAX_FETCHED_CHILDREN, owner=self._strand_id
        )
        if not children:
            return []
        turn_id = self._client.get(build_path("strands", self._strand_id), limit=1)["strand"][
            "turn"
        ]
        return [each for each in children if _is_working(each) or each["owner"]["turn"] == turn_id]


def _is_working(child: Json) -> bool:
    return bool(child["turn"] or child["pending"])
