"""Plain-text `View` implementations: one for a terminal and one for a pipe."""

import os
import sys
from collections.abc import Callable
from textwrap import indent

from santi_cli.entry_format import (
    Json,
    format_call,
    format_message,
    format_result,
    get_sender_label,
    truncate_output,
)
from santi_cli.output import measure_width
from santi_contract.escaping import escape_control_characters


class PipeView:
    """Prints only complete entries, since a delta written to a pipe cannot be erased.

    With `omit_reply`, the soul's last message is omitted, because the caller prints it.
    """

    def __init__(self, print_line: Callable[[str], None], *, omit_reply: bool = False) -> None:
        self._print_line = print_line
        self._omit_reply = omit_reply
        self._pending_message: str | None = None

    def append_delta(self, text: str) -> None:
        pass

    def discard_draft(self) -> None:
        pass

    def show_message(self, message: Json) -> None:
        if not self._omit_reply:
            self._flush_and_print(f"{get_sender_label(message)}: {format_message(message)}")
        elif message["role"] == "soul":
            self._flush_and_print("")
            self._pending_message = format_message(message)

    def show_call(self, call: Json) -> None:
        self._flush_and_print(format_call(call))

    def show_result(self, result: Json) -> None:
        self._flush_and_print(indent(truncate_output(format_result(result)), "  "))

    def show_notice(self, text: str) -> None:
        self._print_line(text)

    def _flush_and_print(self, text: str) -> None:
        for line in filter(None, (self._pending_message, text)):
            self._print_line(line)
        self._pending_message = None


class TerminalView:
    """Prints deltas as they arrive, and erases a discarded draft."""

    def __init__(self, *, with_senders: bool) -> None:
        self._with_senders = with_senders
        self._draft: list[str] = []
        self.last_message: str | None = None

    def append_delta(self, text: str) -> None:
        self._draft.append(escape_control_characters(text))
        _write_raw(self._draft[-1])

    def discard_draft(self) -> None:
        draft = "".join(self._draft)
        self._draft.clear()
        if not draft:
            return
        size = os.get_terminal_size()
        row_count = _count_rows(draft, size.columns or 80)
        if row_count > size.lines or os.environ.get("TERM") == "dumb":
            _write_raw("\n[The text above was dropped.]\n")
        else:
            _write_raw("\r" + "\x1b[A" * (row_count - 1) + "\x1b[J")

    def show_message(self, message: Json) -> None:
        if message["role"] == "soul":
            self.finalize_draft(format_message(message))
        elif self._with_senders:
            self._print_above_draft(f"{get_sender_label(message)}: {format_message(message)}", "36")

    def finalize_draft(self, text: str) -> None:
        """Finalize the draft as `text`, rewriting it if deltas were missed."""
        self.last_message = text
        text = escape_control_characters(text)
        if not text.startswith("".join(self._draft)):
            self.discard_draft()
        _write_raw(text.removeprefix("".join(self._draft)) + ("" if text.endswith("\n") else "\n"))
        self._draft.clear()

    def show_call(self, call: Json) -> None:
        self._print_above_draft(format_call(call), "1")

    def show_result(self, result: Json) -> None:
        if text := truncate_output(format_result(result)):
            self._print_above_draft(indent(text, "  "), "2")

    def show_notice(self, text: str) -> None:
        self._print_above_draft(text, "33")

    def _print_above_draft(self, text: str, style: str) -> None:
        draft = "".join(self._draft)
        self.discard_draft()
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        _write_raw(
            f"{escape_control_characters(text)}\n"
            if plain
            else f"\x1b[{style}m{escape_control_characters(text)}\x1b[0m\n"
        )
        self.append_delta(draft)


def _write_raw(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


def _count_rows(text: str, columns: int) -> int:
    return sum(max(1, -(-measure_width(line.expandtabs()) // columns)) for line in text.split("\n"))
