"""The chat window. Complete entries go to the scrollback, above a live area and the input."""

import sys
from asyncio import get_running_loop
from collections import deque
from collections.abc import Callable
from textwrap import indent

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import ANSI
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.layout import (
    BufferControl,
    ConditionalContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.layout.menus import CompletionsMenu
from prompt_toolkit.output.vt100 import Vt100_Output

from santi_cli.chat.calls import (
    CallBlock,
    build_result_block,
    build_review_block,
    format_call_title,
)
from santi_cli.chat.child_panel import SPAWN_TOOL
from santi_cli.chat.questions import Question, QuestionPrompt
from santi_cli.chat.rendering import render_draft_tail, render_markdown, render_styled_text
from santi_cli.entry_format import Json, format_message, get_sender_label
from santi_contract.escaping import escape_control_characters, escape_single_line

_RESERVED_ROWS = 6  # For the activity, the input and the footer.
_MAX_MENU_ROWS = 9
_MAX_RUNNING_CALLS = 3
_MAX_RUNNING_CALL_CHARS = 200
_MAX_FOLDED_BLOCKS = 100
_DIM_STYLE = "fg:ansibrightblack"


class ChatWindow:
    """A `View` implementation. Use it only from the event loop's thread."""

    def __init__(
        self,
        input_buffer: Buffer,
        prompt: QuestionPrompt,
        keys: KeyBindings,
        format_activity: Callable[[], str],
        format_footer: Callable[[], str],
    ) -> None:
        self._prompt = prompt
        self._draft: list[str] = []
        self._running_calls: dict[str, Json] = {}  # By call id.
        self._folded_blocks: deque[CallBlock] = deque(maxlen=_MAX_FOLDED_BLOCKS)
        self._question_cache: tuple[tuple[Question, int], list[str]] | None = None
        self._printed_question: Question | None = None  # The last one too long for the live area.
        self._output = Vt100_Output.from_pty(sys.stdout)
        self._output.enable_cpr = False  # The live area is only as tall as its content.
        draft = Window(FormattedTextControl(self._render_draft), dont_extend_height=True)
        rows = [
            ConditionalContainer(draft, Condition(lambda: bool(self._draft))),
            _build_text_window(self._format_running_calls, style="bold", wrap_lines=True),
            _build_text_window(format_activity, style=_DIM_STYLE),
            Window(
                FormattedTextControl(lambda: ANSI("\n".join(self._render_question()))),
                height=lambda: len(self._render_question()),  # Exact, so it is never clipped.
            ),
            Window(
                BufferControl(input_buffer),
                wrap_lines=True,
                dont_extend_height=True,
                get_line_prefix=lambda line, wrap: [("bold", "  " if line or wrap else "> ")],
            ),
            CompletionsMenu(max_height=_MAX_MENU_ROWS),
            _build_text_window(format_footer, style=_DIM_STYLE, wrap_lines=True),
        ]
        self.app: Application[None] = Application(
            Layout(HSplit(rows), focused_element=input_buffer),
            key_bindings=keys,
            output=self._output,
            erase_when_done=True,
            min_redraw_interval=0.04,
        )
        self.app.key_processor.after_key_press += prompt.record_key_press

    def append_delta(self, text: str) -> None:
        self._draft.append(text)

    def discard_draft(self) -> None:
        self._draft.clear()

    def show_message(self, message: Json) -> None:
        text, sender_label = format_message(message), get_sender_label(message)
        if message["role"] == "soul":
            self.discard_draft()
            self._print_to_scrollback(render_markdown(text, self._column_count) + "\n")
        elif sender_label == "operator":
            self.show_text("> " + indent(text, "  ")[2:], "bold cyan")
        else:
            self.show_text(f"{sender_label}: {text}", "dim italic")

    def show_call(self, call: Json) -> None:
        """Keep `call` in the live area, so that it is printed together with its result."""
        self._running_calls[call["id"]] = call

    def show_result(self, result: Json) -> None:
        block = build_result_block(self._running_calls.pop(result["call"], None), result)
        rendered = (folded := block.fold()).render(self._column_count)
        if folded != block:
            self._folded_blocks.append(block)
            rendered += render_styled_text("  Ctrl-O shows all", "dim italic", self._column_count)
        self._print_to_scrollback(rendered + "\n")

    def show_notice(self, text: str) -> None:
        self.show_text(text, "yellow")

    def show_text(self, text: str, style: str = "") -> None:
        self._print_to_scrollback(render_styled_text(text + "\n", style, self._column_count))

    def expand_folded_block(self) -> None:
        """Print the latest folded block that has not been expanded yet."""
        if self._folded_blocks:
            self._print_to_scrollback(self._folded_blocks.pop().render(self._column_count) + "\n")
        else:
            self.show_notice("No folded output is left to show.")

    def clear_live_area(self) -> None:
        self.discard_draft()
        self._running_calls.clear()

    def discard_calls(self, turn_id: str) -> None:
        """Remove the calls of an ended turn, whose results a long disconnect can skip."""
        calls = self._running_calls
        self._running_calls = {key: call for key, call in calls.items() if call["turn"] != turn_id}

    @property
    def _column_count(self) -> int:
        return self._output.get_size().columns

    def _render_draft(self) -> ANSI:
        self._draft[:] = ["".join(self._draft)]
        rows = max(self._output.get_size().rows - _RESERVED_ROWS - len(self._render_question()), 1)
        return ANSI(render_draft_tail(self._draft[0], self._column_count, rows) + "\n")

    def _format_running_calls(self) -> str:
        question = self._prompt.current
        calls = [
            call
            for call in self._running_calls.values()
            if call["tool"] != SPAWN_TOOL and not (question and question.call["id"] == call["id"])
        ]
        lines = [
            escape_single_line(format_call_title(call)[:_MAX_RUNNING_CALL_CHARS])
            for call in calls[:_MAX_RUNNING_CALLS]
        ]
        if (hidden_count := len(calls) - _MAX_RUNNING_CALLS) > 0:
            lines.append(f"{hidden_count} more calls")
        return "\n".join(lines)

    def _render_question(self) -> list[str]:
        if not (question := self._prompt.current):
            return []
        rows, footer = self._render_review(question), self._prompt.format_keys()
        max_rows = max(self._output.get_size().rows // 2 - 2, 2)
        if (hidden_count := len(rows) - max_rows) > 0:
            if self._printed_question != question:
                self._printed_question = question
                # Deferred, because this runs while the live area is being drawn.
                get_running_loop().call_soon(self._print_to_scrollback, "\n".join(rows) + "\n\n")
            rows = rows[:-hidden_count]
            footer = f"… {hidden_count} more rows, printed above\n{footer}"
        return rows + render_styled_text(footer, "bold yellow", self._column_count).splitlines()

    def _render_review(self, question: Question) -> list[str]:
        columns = self._column_count
        if self._question_cache is None or self._question_cache[0] != (question, columns):
            rendered = render_styled_text(question.format_heading(), "bold yellow", columns)
            rendered += build_review_block(question.call).render(columns)
            self._question_cache = (question, columns), rendered.removesuffix("\n").split("\n")
        return self._question_cache[1]

    def _print_to_scrollback(self, rendered: str) -> None:
        # Not `run_in_terminal`: that leaves raw mode, and keys typed meanwhile would be echoed.
        self.app.renderer.erase()
        self._output.write_raw(rendered)
        self._output.flush()
        self.app.invalidate()


def _build_text_window(
    get_text: Callable[[], str], *, style: str, wrap_lines: bool = False
) -> Window:
    """Return a window that has no rows while `get_text()` is empty."""
    return Window(
        FormattedTextControl(lambda: escape_control_characters(get_text())),
        height=lambda: None if get_text() else 0,
        style=style,
        wrap_lines=wrap_lines,
        dont_extend_height=True,
    )
