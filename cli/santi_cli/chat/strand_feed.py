"""The threads that follow one strand for the chat: events, questions, children and status."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from santi_cli.chat.child_panel import ChildPanel
from santi_cli.chat.question_feed import QuestionFeed
from santi_cli.chat.questions import Question
from santi_cli.chat.status_line import fetch_status_line, fetch_strand
from santi_cli.entry_format import Json
from santi_cli.events import Event, stream_events
from santi_contract.http_client import Client, CommandError, build_path

_HISTORY_ENTRIES = 100
_MAX_BACKLOG = 1000  # Maximum unrendered events. At the limit, the event thread blocks.
_STATUS_INTERVAL_SECONDS = 1.0  # The server encodes the strand's context for each refresh.


class StrandState(NamedTuple):
    entries: list[Json]
    turn: Json | None
    pending_texts: list[str]


class FeedListener(Protocol):
    """The `show_` methods are called on the event loop, and the others from any thread."""

    def show_event(self, event: Event) -> None: ...

    def show_state(self, state: StrandState) -> None: ...

    def show_questions(self, questions: list[Question]) -> None: ...

    def start_worker(self, worker: Callable[[], None]) -> None: ...

    def call_on_loop(self, function: Callable[..., None], *args: Any) -> None: ...


class StrandFeed:
    """After `close`, the listener receives nothing more, and each thread ends at its next read."""

    def __init__(self, client: Client, strand_id: str, listener: FeedListener) -> None:
        self.child_panel = ChildPanel(client, strand_id)
        self.status_line = ""
        self._client = client
        self._strand_id = strand_id
        self._listener = listener
        self._backlog = threading.Semaphore(_MAX_BACKLOG)
        self._status_requested = threading.Event()
        self._closed = threading.Event()

    def start(self) -> None:
        listener, closed = self._listener, self._closed
        questions = QuestionFeed(self._client, self._strand_id)
        for worker in (
            self._read_events,
            self._poll_status,
            partial(
                questions.follow_effects, partial(self._publish, listener.show_questions), closed
            ),
            partial(
                self.child_panel.poll_children, partial(self._publish, self._set_children), closed
            ),
        ):
            listener.start_worker(partial(self._run_until_closed, worker))

    def close(self) -> None:
        self._closed.set()
        self._backlog.release()
        self.request_status()
        self.child_panel.request_refresh()

    def request_status(self) -> None:
        self._status_requested.set()

    # Methods that run on the event loop.

    def _handle_event(self, event: Event) -> None:
        self._backlog.release()
        payload = event.payload
        match event.name, payload.get("beat"):
            case "tool", _:
                self.child_panel.record_entry(payload)
                self.request_status()
            case "effect", _ if payload["effect"]["kind"] == "agent":
                self.child_panel.request_refresh()
            case "open", _:
                self.child_panel.request_refresh()
                self.request_status()
            case "turn", "completed" | "failed":
                self.request_status()
        self._listener.show_event(event)

    def _handle_state(self, state: StrandState) -> None:
        for entry in state.entries:
            self.child_panel.record_entry(entry)
        self._listener.show_state(state)

    def _set_children(self, children: list[Json]) -> None:
        if self.child_panel.set_children(children):
            self.request_status()

    def _set_status_line(self, text: str) -> None:
        self.status_line = text

    # Methods that run in the worker threads.

    def _run_until_closed(self, worker: Callable[[], None]) -> None:
        try:
            worker()
        except CommandError:
            if not self._closed.is_set():
                raise

    def _publish[T](self, function: Callable[[T], None], value: T) -> None:
        self._listener.call_on_loop(lambda: None if self._closed.is_set() else function(value))

    def _publish_fetched[T](self, function: Callable[[T], None], fetch: Callable[[], T]) -> None:
        try:
            self._publish(function, fetch())
        except CommandError as error:
            if not error.transient:  # After a transient error, the reconnect fetches again.
                raise

    def _read_events(self) -> None:
        path = build_path("strands", self._strand_id, "events")
        for event in stream_events(self._client, path, self._closed):
            self._backlog.acquire()
            if self._closed.is_set():
                return
            self._publish(self._handle_event, event)
            withdrawn = event.payload.get("receipt", {}).get("state") == "withdrawn"
            if withdrawn or (event.name == "open" and not event.payload["resumed"]):
                self._publish_fetched(self._handle_state, self._fetch_state)

    def _poll_status(self) -> None:
        fetch = partial(fetch_status_line, self._client, self._strand_id)
        while self._status_requested.wait() and not self._closed.is_set():
            self._status_requested.clear()
            self._publish_fetched(self._set_status_line, fetch)
            time.sleep(_STATUS_INTERVAL_SECONDS)

    def _fetch_state(self) -> StrandState:
        client, turn_id = self._client, fetch_strand(self._client, self._strand_id)["turn"]
        turn = client.get(build_path("turns", turn_id)) if turn_id else None
        inbox = client.get(build_path("strands", self._strand_id, "inbox"))
        pending_texts = [get_first_text(item["message"]) for item in inbox]
        return StrandState(fetch_latest_entries(client, self._strand_id), turn, pending_texts)


def get_first_text(message: Json) -> str:
    """Return the text that was typed, without the attachments that follow it."""
    return str(message["content"]["parts"][0].get("text", "[image]"))


def fetch_latest_entries(client: Client, strand_id: str) -> list[Json]:
    path = build_path("strands", strand_id, "timeline")
    return client.fetch_items(path, _HISTORY_ENTRIES, order="desc")[0][::-1]
