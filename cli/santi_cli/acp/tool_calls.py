"""Describe a tool call and its result in the protocol's terms."""

import os
from contextlib import suppress
from pathlib import Path

from acp import schema

from santi_cli.acp.content import build_text_block, format_code_block
from santi_cli.entry_format import Json, format_call, format_result
from santi_contract.escaping import escape_control_characters, escape_single_line

_MAX_TITLE_CHARS = 200
_MAX_PREVIEW_BYTES = 8 << 20  # The largest file that `write_file` replaces.
_FILE_VERBS = {"read_file": "Read", "edit_file": "Edit", "write_file": "Write"}
_KINDS: dict[str, schema.ToolKind] = {
    "shell": "execute",
    "read_file": "read",
    "edit_file": "edit",
    "write_file": "edit",
}


class ToolCall:
    """`call` is the API's. Its arguments are the model's, so they may have any shape."""

    def __init__(self, call: Json, directory: str | None, agent_name: str | None = None) -> None:
        self.effect_id: str = call["effect"]
        self._call = call
        self._agent_name = agent_name
        self._arguments: Json = call["arguments"] if isinstance(call["arguments"], dict) else {}
        self.is_unconfined = False  # Set from the effect's status before a permission request.
        self._path_argument = self._get_text("path") if call["tool"] in _FILE_VERBS else None
        self._path = _resolve_path(self._path_argument, directory)
        self._diff = self._build_diff()

    def build_start(self) -> schema.ToolCallStart:
        start_line = self._arguments.get("start_line")
        line = start_line if type(start_line) is int and 0 < start_line < 2**32 else None
        return schema.ToolCallStart(
            tool_call_id=self._call["id"],
            title=self._format_title(),
            kind=_KINDS.get(self._call["tool"], "other"),
            status="pending",
            content=[self._diff] if self._diff else None,
            locations=[schema.ToolCallLocation(path=self._path, line=line)] if self._path else None,
            raw_input=self._call["arguments"],
        )

    def build_permission_subject(self) -> schema.ToolCallUpdate:
        """Show the whole call, because its title may be truncated."""
        if self._diff and self._call["tool"] == "write_file":
            self._diff.old_text = _read_current_text(self._diff.path)
        fields = self.build_start().model_dump(exclude={"session_update"}, exclude_none=True)
        subject = schema.ToolCallUpdate(**fields)
        if not self._diff or self._arguments.get("replace_all"):
            text = format_call(self._call)
            if self._call["tool"] == "shell":
                options = (each for each in self._arguments.items() if each[0] != "command")
                text += "".join(f"\n# {name}: {value!r}" for name, value in options)
            subject.content = [*(subject.content or ()), _build_code_content(text)]
        return subject

    def build_result(self, result: Json) -> schema.ToolCallProgress:
        output, text = result["output"], format_result(result)
        has_failed = (
            result["error"] is not None
            or (self._call["tool"] == "shell" and _get_exit_code(output) != 0)
            or (self._path_argument is not None and text.startswith("Not written: "))
        )
        update = schema.ToolCallProgress(
            tool_call_id=self._call["id"], status="failed" if has_failed else "completed"
        )
        update.content = [self._diff] if self._diff and not has_failed else []
        # The result of an edit repeats its diff.
        if text and not (update.content and self._call["tool"] == "edit_file"):
            update.content.append(_build_code_content(text))
        return update

    def _format_title(self) -> str:
        if self._path_argument:
            title = f"{_FILE_VERBS[self._call['tool']]} {self._path_argument}"
        else:
            title = format_call(self._call).removeprefix("$ ")
        if self.is_unconfined:
            title = f"Outside the sandbox: {title}"
        if self._agent_name:
            title = f"Sub-agent {self._agent_name}: {title}"
        if len(title) > _MAX_TITLE_CHARS:
            title = title[:_MAX_TITLE_CHARS] + "…"
        # A newline separates shell commands, so it must not be displayed as a space.
        return escape_single_line(title.replace("\n", " ⏎ "))

    def _build_diff(self) -> schema.FileEditToolCallContent | None:
        match self._call["tool"], self._arguments:
            case "edit_file", {"old_text": str(old), "new_text": str(new)} if self._path:
                return schema.FileEditToolCallContent(path=self._path, old_text=old, new_text=new)
            case "write_file", {"content": str(new)} if self._path:
                return schema.FileEditToolCallContent(path=self._path, new_text=new)
        return None

    def _get_text(self, name: str) -> str | None:
        value = self._arguments.get(name)
        return value if isinstance(value, str) else None


def _get_exit_code(output: object) -> object:
    return output.get("exit_code") if isinstance(output, dict) else 0


def _resolve_path(path: str | None, directory: str | None) -> str | None:
    """Return None for a path that only the server can resolve."""
    if not path or path.startswith(("soul://", "strand://", "~/")):
        return None
    if os.path.isabs(path):
        return path
    return str(Path(directory, path)) if directory else None


def _read_current_text(path: str) -> str | None:
    with suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= _MAX_PREVIEW_BYTES:
            return Path(path).read_text(encoding="utf-8-sig")
    return None


def _build_code_content(text: str) -> schema.ContentToolCallContent:
    code_block = format_code_block(escape_control_characters(text))
    return schema.ContentToolCallContent(content=build_text_block(code_block))
