"""Render tool calls: with a result, while running, and in full for an approval."""

import difflib
import json
from textwrap import indent
from typing import NamedTuple

from rich.text import Text

from santi_cli.chat.rendering import render_ansi
from santi_cli.entry_format import Json, format_call, format_result, truncate_output
from santi_contract.escaping import escape_control_characters

_MAX_TITLE_LINES = 4
_MAX_OUTPUT_LINES = 8
_MAX_DIFF_LINES = 24
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_FILE_VERBS = {"read_file": "Read", "edit_file": "Edit", "write_file": "Write"}


class CallBlock(NamedTuple):
    """With `is_diff`, `body` is coloured by line prefix."""

    title: str
    body: str
    is_diff: bool = False
    is_error: bool = False

    def fold(self) -> CallBlock:
        """Return a shortened block, which equals this one if nothing was omitted."""
        max_lines = _MAX_DIFF_LINES if self.is_diff else _MAX_OUTPUT_LINES
        return self._replace(
            title=truncate_output(self.title, _MAX_TITLE_LINES),
            body=truncate_output(self.body, max_lines),
        )

    def render(self, columns: int) -> str:
        title = Text(escape_control_characters(self.title), "bold red" if self.is_error else "bold")
        if not self.body:
            return render_ansi(title, columns)
        body = Text("\n").join(
            Text(line, _DIFF_STYLES.get(line[:1], "dim") if self.is_diff else "dim")
            for line in escape_control_characters(self.body).split("\n")
        )
        return render_ansi(title, columns) + indent(render_ansi(body, max(columns - 2, 1)), "  ")


def format_call_title(call: Json) -> str:
    arguments = call["arguments"]
    if call["tool"] in _FILE_VERBS and isinstance(arguments, dict) and "path" in arguments:
        return f"{_FILE_VERBS[call['tool']]} {arguments['path']}"
    return format_call(call)


def build_result_block(call: Json | None, result: Json) -> CallBlock:
    """`call` is None if it precedes the history that the chat loaded."""
    body, output = format_result(result), result.get("output")
    details = output if isinstance(output, dict) else {}
    is_error = result.get("error") is not None or bool(details.get("exit_code"))
    if "exit_code" in details and details.get("note"):
        body += f"\n[{details['note']}]"
    tool = call["tool"] if call and not is_error else None
    if call and tool == "write_file" and body.startswith(("Created", "Replaced")):
        body += "\n" + _format_change(call)
    title = format_call_title(call) if call else "Result of an earlier call"
    is_diff = tool in ("edit_file", "write_file") or body.startswith("diff --git ")
    body = _normalize_lines(body).strip("\n") or "[no output]"
    return CallBlock(_normalize_lines(title), body, is_diff, is_error)


def build_review_block(call: Json) -> CallBlock:
    """Return a block with every argument of `call`, for an operator who has to decide on it."""
    arguments, title = call["arguments"], format_call_title(call)
    lines, change = [], _format_change(call)
    if isinstance(arguments, dict) and call["tool"] in ("shell", *_FILE_VERBS):
        shown_names = {"command" if call["tool"] == "shell" else "path"}
        shown_names |= {"old_text", "new_text", "content"} if change else set()
        lines = [
            f"{name}: {json.dumps(value, ensure_ascii=False)}"
            for name, value in arguments.items()
            if name not in shown_names and value is not None
        ]
    body = "\n".join([*lines, change] if change else lines)
    # Escaping removes a CR, but to a shell it is a character of a word.
    return CallBlock(title.replace("\r", r"\r"), body.replace("\r", r"\r"), bool(change))


def _format_change(call: Json) -> str:
    """Return the diff that a file tool's arguments describe, or "" for any other call."""
    match call["tool"], call["arguments"]:
        case "write_file", {"content": str(content)}:
            return "\n".join(f"+{line}" for line in content.removesuffix("\n").split("\n"))
        case "edit_file", {"old_text": str(old_text), "new_text": str(new_text)}:
            old_lines, new_lines = old_text.split("\n"), new_text.split("\n")
            diff = difflib.unified_diff(old_lines, new_lines, n=len(old_lines), lineterm="")
            return "\n".join(list(diff)[3:])  # Without the file and hunk headers.
    return ""


def _normalize_lines(text: str) -> str:
    """Split lines as `truncate_output` does, so that a short text is unchanged by folding."""
    return "\n".join(escape_control_characters(text).splitlines())
