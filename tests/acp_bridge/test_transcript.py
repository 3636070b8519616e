import pytest

from santi_cli.acp.tool_calls import ToolCall
from santi_cli.acp.transcript import Transcript

DISCARDED = "\n\n[santi] The reply above was interrupted and discarded.\n\n"


@pytest.mark.parametrize(
    ("attempts", "stored", "expected"),
    [
        ([["a", "b"]], "abc", "abc"),
        ([["\n", "a", " "]], "a", "\na "),
        ([["ab"], ["a", "b", "c"]], "abc", "abc"),
        ([["ab"], ["a", "x", "y"]], "axy", f"ab{DISCARDED}axy"),
        ([["ab"], ["a"]], "a", f"ab{DISCARDED}a"),
        ([["ab"], []], "", f"ab{DISCARDED}"),
    ],
)
def test_retried_reply_is_not_repeated(attempts, stored, expected):
    transcript, updates = Transcript(None, prompts=None), []
    for deltas in attempts:
        updates += transcript.restart_text("")
        for delta in deltas:
            updates += transcript.append_text(delta)
    updates += transcript.finish_reply(stored)
    assert "".join(each.content.text for each in updates) == expected


@pytest.mark.parametrize("tool", ["shell", "read_file", "edit_file", "write_file", "other"])
@pytest.mark.parametrize(
    "arguments",
    [
        '{"broken',
        {"path": 1, "command": [], "escalate": 1},
        {"path": "a\0", "content": "", "start_line": -1},
        {"path": "soul://a", "old_text": "a", "new_text": "b"},
    ],
)
def test_malformed_arguments_are_displayed(tool, arguments):
    call = ToolCall(
        {"id": "call_1", "effect": "effect_1", "tool": tool, "arguments": arguments}, "/project"
    )
    assert call.build_start().title.isprintable()
    assert call.build_permission_subject().content
    assert call.build_result({"output": None, "error": "Invalid."}).status == "failed"


def test_permission_request_shows_the_whole_command():
    command = "echo " + "a" * 300 + "\n```\n\u202erm -r src"
    call = ToolCall(
        {"id": "call_1", "effect": "effect_1", "tool": "shell", "arguments": {"command": command}},
        None,
    )
    subject = call.build_permission_subject()
    assert subject.title.endswith("…")
    assert subject.content[0].content.text.endswith("\n```\n\\u202erm -r src\n````")
