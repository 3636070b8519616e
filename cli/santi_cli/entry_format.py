"""Format timeline entries as plain text."""

import json
from typing import Any

Json = dict[str, Any]


def describe_entry(entry: Json) -> tuple[str, str]:
    """Return the entry's label (its sender or kind) and its text."""
    if message := entry.get("message"):
        return get_sender_label(message), format_message(message)
    if call := entry.get("call"):
        return "call", format_call(call)
    if result := entry.get("result"):
        return "result", format_result(result)
    if failure := entry.get("failure"):
        return "failure", failure["message"]
    return "thinking", entry["thinking"].get("summary") or ""


def get_sender_label(message: Json) -> str:
    """Return `soul`, `operator`, or the `source` of any other message."""
    if message["role"] == "soul":
        return "soul"
    return message.get("source") or ("operator" if message["kind"] == "text" else "santi")


def format_message(message: Json) -> str:
    return "\n".join(part.get("text", "[image]") for part in message["content"]["parts"])


def format_call(call: Json) -> str:
    arguments = call["arguments"]
    if call["tool"] == "shell" and isinstance(arguments, dict) and "command" in arguments:
        return f"$ {arguments['command']}"
    return f"{call['tool']} {json.dumps(arguments, ensure_ascii=False)}"


def format_result(result: Json) -> str:
    output = result.get("output")
    if result.get("error") is not None:
        return f"[{result['error']}]"
    if not isinstance(output, dict):
        return output or ""
    if "exit_code" not in output:
        return json.dumps(output, ensure_ascii=False)
    status = f"[exit {output['exit_code']}]" if output["exit_code"] else None
    pieces = (output.get("stdout"), output.get("stderr"), status)
    return "\n".join(piece.rstrip("\n") for piece in pieces if piece)


def truncate_output(text: str, max_lines: int = 8, max_line_chars: int = 200) -> str:
    """Keep the first and last lines, `max_lines` in total, each truncated to `max_line_chars`."""
    lines = text.splitlines()
    if len(lines) > max_lines:
        half = max_lines // 2
        lines[half:-half] = [f"… {len(lines) - 2 * half} more lines"]
    return "\n".join(
        line if len(line) <= max_line_chars else line[:max_line_chars] + "…" for line in lines
    )


def format_strand_state(strand: Json) -> str:
    state: str = strand["state"]
    return "paused" if strand["paused"] and state == "idle" else state
