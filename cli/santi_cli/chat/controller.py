"""The chat controller: maps key presses to requests, and a strand's events to the window.

prompt-toolkit's asyncio loop owns all display state. Threads block on HTTP, and return results
through `call_on_loop`. As daemons, they never delay an exit.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import has_completions
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from santi_cli.chat.actions import ChatActions
from santi_cli.chat.questions import Answer, Question, QuestionPrompt
from santi_cli.chat.slash_syntax import CommandCompleter, complete_command, parse_command
from santi_cli.chat.status_line import fetch_strand
from santi_cli.chat.strand_feed import StrandFeed, StrandState, fetch_latest_entries, get_first_text
from santi_cli.chat.window import ChatWindow
from santi_cli.entry_format import Json, format_message, get_sender_label
from santi_cli.event_renderer import EventRenderer, format_wait_reason
from santi_cli.events import Event
from santi_contract.escaping import escape_single_line
from santi_contract.http_client import Client, CommandError

type _Request = Callable[[], str | None]  # Returns the text to show.


class ChatController:
    """A `FeedListener` implementation."""

    def __init__(self, client: Client, strand_reference: str) -> None:
        self._client = client
        self._first_strand = fetch_strand(client, strand_reference)
        strand_id = self._first_strand["id"]
        self._actions = ChatActions(
            client, strand_id, partial(self.call_on_loop, self._switch_strand)
        )
        self._feed = StrandFeed(client, strand_id, self)
        completer = CommandCompleter(lambda: self._actions.profile_names)
        self._input = Buffer(multiline=True, completer=completer, complete_while_typing=True)
        self._prompt = QuestionPrompt(self._input, self._submit_answer)
        self._window = ChatWindow(
            self._input,
            self._prompt,
            self._build_key_bindings(),
            self._format_activity,
            self._format_footer,
        )
        self._renderer = EventRenderer(self._window)
        self._requests: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._activity: str | None = None  # None while no turn runs.
        self._queued: list[str] = []  # Texts sent by this client and not yet on the timeline.
        self._is_exiting = False

    def run(self) -> tuple[str, bool]:
        """Run until the user exits. Return the last strand's id, and whether it was still busy."""
        entries = fetch_latest_entries(self._client, self._first_strand["id"])
        self._show_heading(self._first_strand)
        if entries and entries[0]["seq"] > 1:
            self._window.show_notice("For earlier messages, see `santi strand messages`.")
        for entry in entries:
            self._renderer.render_entry(entry)
            if "message" in entry and get_sender_label(entry["message"]) == "operator":
                self._input.history.append_string(format_message(entry["message"]))
        self._actions.fetch_profiles()
        self._window.app.run(pre_run=self._start_threads)
        return self._actions.strand_id, self._is_busy

    def _start_threads(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._feed.start()
        self.start_worker(self._serve_requests)

    # Methods that run on the event loop.

    def show_event(self, event: Event) -> None:
        payload = event.payload
        if not _is_approval_wait(payload.get("waiting")):
            self._renderer.render_event(event)
        match event.name, payload.get("beat"):
            case "message", "created":
                self._remove_queued_text(get_first_text(payload["message"]["message"]))
            case "turn", "started" | "resumed":
                self._activity = "requesting"
            case "turn", "active":
                self._activity = payload["activity"]["state"]
            case "turn", "waiting":
                self._activity = "waiting"
            case "turn", "completed" | "failed":
                self._activity = None
                self._window.discard_calls(payload["turn"])

    def show_state(self, state: StrandState) -> None:
        for entry in state.entries:
            self._renderer.render_entry(entry)
        self._queued = state.pending_texts
        waiting = state.turn and state.turn["waiting"]
        self._activity = "waiting" if waiting else "working" if state.turn else None
        if waiting and not _is_approval_wait(waiting):
            self._window.show_notice(format_wait_reason(waiting))

    def show_questions(self, questions: list[Question]) -> None:
        self._prompt.set_questions(questions)

    @property
    def _is_busy(self) -> bool:
        return bool(self._activity or self._queued)

    def _build_key_bindings(self) -> KeyBindings:
        keys = KeyBindings()
        keys.add("enter")(self._handle_enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
        keys.add("c-c")(self._handle_interrupt)
        keys.add("<sigint>")(self._handle_interrupt)
        keys.add("c-d")(self._handle_eof)
        keys.add("tab", filter=~has_completions)(complete_command)
        keys.add("c-o")(lambda _: self._window.expand_folded_block())
        self._prompt.add_key_bindings(keys)
        return keys

    def _format_activity(self) -> str:
        lines = self._feed.child_panel.format_lines()
        lines += [f"queued: {escape_single_line(text[:200])}" for text in self._queued[-2:]]
        lines += [f"attached: {escape_single_line(name)}" for name, _ in self._actions.attachments]
        return "\n".join(lines)

    def _format_footer(self) -> str:
        hint = "Enter sends · /help · Ctrl-D exits"
        if self._activity:
            hint = f"{self._activity}… · Enter steers · Ctrl-C stops"
        return f"{self._feed.status_line}\n{hint}"

    def _show_heading(self, strand: Json) -> None:
        directory = f" in {strand['directory']}" if strand["directory"] else ""
        name = strand["name"] or strand["id"]
        self._window.show_notice(f"Strand {name} with {strand['soul']}{directory}")

    def _switch_strand(self, strand: Json, notice: str) -> None:
        self._feed.close()
        self._window.clear_live_area()
        self._prompt.set_questions([])
        self._activity, self._queued = None, []
        self._window.show_notice(notice)
        self._show_heading(strand)
        self._feed = StrandFeed(self._client, strand["id"], self)
        self._feed.start()

    def _handle_enter(self, event: KeyPressEvent) -> None:
        text = self._input.text
        if not (text.strip() or self._actions.attachments):
            return
        if self._prompt.current and text.lower() in self._prompt.current.answers:
            self._window.show_notice("Not sent. To answer, wait for the keys, then press one.")
            self._input.reset()
            return
        try:
            command = parse_command(text)
        except CommandError as error:
            self._window.show_notice(str(error))
            return
        self._input.reset(append_to_history=True)
        if command:
            self._window.show_text(f"> {text.strip()}", "cyan")
            request: _Request = partial(self._actions.run_command, *command)
        else:
            self._queued += [text] if text.strip() else []
            request = partial(self._actions.send_message, text)
        self._enqueue_request(request, partial(self._restore_input, text, bool(command)))

    def _handle_interrupt(self, event: KeyPressEvent) -> None:
        if self._actions.is_awaiting_summary:  # That request blocks the queue.
            self.start_worker(partial(self._run_request, self._actions.stop_turn))
        elif self._is_busy:
            self._enqueue_request(self._actions.stop_turn)
        elif self._input.text:
            self._input.reset()
        else:
            self._enqueue_request(self._actions.discard_attachments)

    def _handle_eof(self, event: KeyPressEvent) -> None:
        if self._input.text:
            self._input.delete()
        elif self._is_exiting:
            self._exit_app()
        else:
            self._is_exiting = True  # Exit after pending sends. A second press exits immediately.
            self._requests.put(partial(self.call_on_loop, self._exit_app))

    def _exit_app(self, error: Exception | None = None) -> None:
        app = self._window.app
        if app.is_running and not app.is_done:
            app.exit(exception=error) if error else app.exit()

    def _enqueue_request(
        self, request: _Request, on_error: Callable[[], None] | None = None
    ) -> None:
        self._requests.put(partial(self._run_request, request, on_error))

    def _submit_answer(self, question: Question, answer: Answer) -> None:
        post_answer = partial(self._actions.post_answer, question, answer)
        # Not queued, since `/compact` may be waiting for the turn that asks.
        reopen = partial(self._prompt.reopen_question, question)
        self.start_worker(partial(self._run_request, post_answer, reopen))

    def _show_output(self, text: str | None) -> None:
        if text:
            self._window.show_text(text)
        self._feed.request_status()

    def _remove_queued_text(self, text: str) -> None:
        with suppress(ValueError):
            self._queued.remove(text)

    def _restore_input(self, text: str, is_command: bool) -> None:
        """Return a rejected message to the input. Like a command, it is also in the history."""
        if not is_command:
            self._remove_queued_text(text)
            if not self._input.text:
                self._input.insert_text(text)

    # Methods that any thread may call.

    def start_worker(self, worker: Callable[[], None]) -> None:
        def run_worker() -> None:
            try:
                worker()
            except Exception as error:
                self.call_on_loop(self._exit_app, error)

        threading.Thread(target=run_worker, daemon=True).start()

    def call_on_loop(self, function: Callable[..., None], *args: Any) -> None:
        def run_callback() -> None:
            if not self._window.app.is_done:
                function(*args)
                self._window.app.invalidate()

        with suppress(RuntimeError):  # The user has exited, and the loop is closed.
            self._loop.call_soon_threadsafe(run_callback)

    # Methods that run in the worker threads.

    def _serve_requests(self) -> None:
        """Run requests serially, so that a stop cannot precede the send that it targets."""
        while True:
            self._requests.get()()

    def _run_request(self, request: _Request, on_error: Callable[[], None] | None = None) -> None:
        try:
            self.call_on_loop(self._show_output, request())
        except CommandError as error:
            self.call_on_loop(self._window.show_notice, str(error))
            if on_error:
                self.call_on_loop(on_error)


def _is_approval_wait(waiting: Json | None) -> bool:
    """The question prompt shows such a wait, so it needs no notice."""
    return waiting is not None and waiting["reason"] == "approval"
