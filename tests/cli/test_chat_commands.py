"""Slash commands, calls, the status line and resuming in `santi chat`, on a terminal."""

import re

import pytest
from PIL import Image

from santi_cli.chat.slash_syntax import COMMANDS, parse_command
from santi_contract.http_client import InvalidInputError
from tests.support.model import (
    ScriptedModel,
    build_error_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
    build_tool_reply,
)
from tests.support.server import Server, wait_until

IDLE = "Enter sends"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with ScriptedModel() as model:
        config = f"""
            [providers.test.prices]
            input = 10.0
            output = 100.0
            [providers.second]
            kind = "chat_completions"
            model = "other-model"
            base_url = "{model.url}"
            api_key = "{model.key}"
        """
        with Server(tmp_path_factory.mktemp("home"), model, config=config) as server:
            server.model = model
            yield server
    assert not model.rejections
    assert "Traceback" not in server.log, server.log


def open_chat(santi, *args, **options):
    chat = santi.open_terminal("chat", *args, **{"rows": 100} | options)
    chat.wait_for_text(IDLE)
    return chat


def submit_line(chat, line, expected_text):
    chat.send_keys(line + "\r")
    chat.wait_for_text(expected_text)


@pytest.mark.parametrize(
    "text", ["/etc/hosts is wrong", "/notes.md", "// comment", "/new\nsecond line", " /new", "a /b"]
)
def test_paths_and_multiple_lines_are_messages(text):
    assert parse_command(text) is None


@pytest.mark.parametrize("text", ["/", "/tmp", "/NEW", "/new strand please", "/attach "])
def test_invalid_command_raises(text):
    with pytest.raises(InvalidInputError):
        parse_command(text)


def test_help_completion_and_unknown_command(santi, shared, strand):
    chat = open_chat(santi, strand, columns=40)
    chat.send_keys("/h")
    chat.wait_for_text("List commands and keys")
    chat.send_keys("\t")
    chat.wait_for_text("> /help\n")
    submit_line(chat, "", "Ctrl-O")
    assert all(f"\n/{name} " in chat.text for name in COMMANDS)

    submit_line(chat, "/tmp is full", "Unknown command /tmp")
    submit_line(chat, "\x01 ", "\nok")  # Ctrl-A moves to the start of the kept text.
    assert shared.list_message_texts(strand) == [" /tmp is full", "ok"]


def test_status_line_cost_and_model(santi, shared, strand):
    chat = open_chat(santi, strand, columns=40)
    chat.wait_for_text("scripted · context 1% · 0 tokens")
    shared.model.queue_replies(build_text_reply("First.", usage=(6400, 100)))
    shared.send(strand, "word " * 5000)
    chat.wait_for_text("scripted · context 5% · $0.0740")
    submit_line(chat, "/cost", "of 128,000 tokens")
    assert "This strand: $0.0740\n  6,400 in (0% cached), 100 out" in chat.text

    submit_line(chat, "/model", "* test  scripted")
    submit_line(chat, "/model secnod", "'second'")
    chat.send_keys("/model s\t")
    chat.wait_for_text("> /model second\n")
    submit_line(chat, "", "other-model · context")
    submit_line(chat, "/model default", "The next request uses test.")
    assert shared.get(f"/strands/{strand}")["strand"]["provider"] is None


def test_fork_and_new_switch_the_strand(santi, shared, strand, tmp_path):
    settings = {"provider": "second", "approvals": True, "directory": str(tmp_path)}
    shared.call_api("PATCH", f"/strands/{strand}", settings)
    shared.send_and_wait(strand, "original")
    shared.model.queue_replies(build_text_reply("In the fork."), build_text_reply("In the new."))
    chat = open_chat(santi, strand)
    submit_line(chat, "/fork\rforked", "In the fork.")
    submit_line(chat, "/new\rfresh", "In the new.")
    chat.send_keys("\x04")
    assert chat.wait_for_exit() == 0

    _, fork_id, new_id = re.findall(r"Strand (ss_\w+)", chat.text)
    assert shared.list_message_texts(strand) == ["original", "ok"]
    assert shared.list_message_texts(fork_id) == ["original", "ok", "forked", "In the fork."]
    assert shared.list_message_texts(new_id) == ["fresh", "In the new."]
    assert settings.items() <= shared.get(f"/strands/{new_id}")["strand"].items()
    assert chat.text.count("> original") == 1
    assert f"Resume with `santi chat {new_id}`" in chat.text


def test_compact_stores_only_a_complete_summary(santi, shared, strand):
    chat = open_chat(santi, strand)
    submit_line(chat, "/compact", "nothing to compact")
    shared.send_and_wait(strand, "the original text")
    shared.model.queue_replies(
        build_stalled_reply("Stalled"),
        build_text_reply("<summary>\nIncomplete"),
        build_text_reply("<summary>\nThe notes.\n</summary>"),
        build_text_reply("Afterwards."),
    )
    submit_line(chat, "/compact", "Stalled")
    chat.send_keys("\x03")
    chat.wait_for_text("Not compacted")
    submit_line(chat, "/compact\r/compact the paths\rcontinue", "Afterwards.")
    assert (chat.text.count("Not compacted"), chat.text.count("Compacted the context")) == (2, 1)
    assert shared.model.requests[-2].messages[-1].text.endswith("Focus: the paths")
    context = "\n".join(message.text for message in shared.model.requests[-1].messages)
    assert "The notes." in context
    assert "the original text" not in context


def test_jobs_and_agents(santi, shared, strand):
    chat = open_chat(santi, strand)
    submit_line(chat, "/jobs\r/agents", "no sub-agents")
    assert "This strand has no jobs." in chat.text
    shared.model.queue_replies(
        build_tool_reply("spawn_agent", {"task": "Build it", "name": "builder"}),
        build_text_reply("Built."),
        build_shell_reply("santi job create 'long build' 'sleep 600' >/dev/null"),
        build_text_reply("Started."),
    )
    submit_line(chat, "go", "Started.")
    submit_line(chat, "/jobs\r/agents\r/cost", "Sub-agents: $")
    assert re.search(r"long build · \w+ · \d+[sm]\n  job_", chat.text)
    assert re.search(r"└─ ss_\w+  idle  \d+ tokens  \d+[sm]  builder", chat.text)
    shared.call_api("POST", f"/strands/{strand}/stop", jobs="true")


def test_attach_sends_image_and_file_once(santi, shared, strand, tmp_path, monkeypatch):
    Image.new("RGB", (4, 4)).save(tmp_path / "picture.png")
    (tmp_path / "my notes.txt").write_text("notes")
    monkeypatch.chdir(tmp_path)
    chat = open_chat(santi, strand)
    submit_line(chat, "/attach missing.txt", "missing.txt is not a regular file")
    chat.send_keys("/attach pic\t")
    chat.wait_for_text("> /attach picture.png\n")
    submit_line(chat, "\r/attach my\\ notes.txt", "attached: picture.png\nattached: my notes.txt")
    shared.model.queue_replies(build_text_reply("First."), build_text_reply("Second."))
    submit_line(chat, "look", "First.")
    submit_line(chat, "again", "Second.\n\n>\n")
    messages = shared.get(f"/strands/{strand}/messages")
    text, image, file = messages[0]["message"]["content"]["parts"]
    assert (text["text"], image["mime_type"]) == ("look", "image/png")
    assert file["text"].endswith("/my notes.txt")
    assert len(messages[2]["message"]["content"]["parts"]) == 1


def test_calls_are_shown_with_results_diffs_and_folds(santi, shared, tmp_path):
    calls = [
        ("write_file", {"path": "a.txt", "content": "one\ntwo\n"}),
        ("edit_file", {"path": "a.txt", "old_text": "two", "new_text": "2\x1b]0;stolen\x07"}),
        ("shell", {"command": "seq 101 130"}),
        ("shell", {"command": "echo broken; exit 3"}),
    ]
    shared.model.queue_replies(build_text_reply("", calls=calls), build_text_reply("Finished."))
    chat = open_chat(santi, "--directory", str(tmp_path), columns=80)
    submit_line(chat, "go", "Finished.")
    assert "Write a.txt\n  Created the file (8 bytes).\n  +one\n  +two\n" in chat.text
    assert "$ seq 101 130\n  101\n" in chat.text
    assert "$ echo broken; exit 3\n  broken\n  [exit 3]" in chat.text
    colors = [chat.get_color(text) for text in ("-two", r"+2\x1b]0;stolen\x07", "$ echo broken")]
    assert (colors, chat.screen.title) == (["red", "green", "red"], "")
    assert (chat.text.count("Ctrl-O shows all"), "  115\n" in chat.text) == (1, False)
    chat.send_keys("\x0f")
    chat.wait_for_text("\n  ".join(map(str, range(101, 131))))


def test_history_shows_a_failed_turn_once(santi, shared, strand):
    shared.model.queue_replies(build_error_reply(401))
    shared.wait_for_receipt(shared.send(strand, "go"))
    chat = open_chat(santi, strand, columns=300)
    shared.model.queue_replies(build_text_reply("Recovered."))
    submit_line(chat, "again", "Recovered.")
    assert chat.text.count("scripted failure 401") == 1


def test_continue_and_resume(santi, shared, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat = santi.open_terminal("chat", "--continue", columns=300)
    assert chat.wait_for_exit() == 1
    assert f"No strand with messages has the project directory {tmp_path}" in chat.text
    other_directory, strand_ids = tmp_path_factory.mktemp("other"), []
    for directory, text in (
        (tmp_path, "older\x1b]0;x\x07"),
        (tmp_path, "newer"),
        (other_directory, "far"),
    ):
        strand_ids.append(shared.post("/strands", {"directory": str(directory)})["strand"]["id"])
        shared.send_and_wait(strand_ids[-1], text)
    shared.post("/strands", {"directory": str(tmp_path)})  # Without messages, so it is skipped.

    assert f"Strand {strand_ids[1]}" in open_chat(santi, "--continue").text
    chat = santi.open_terminal("chat", "--resume", columns=80)
    chat.wait_for_text("far")
    assert re.search(r"1\..*newer\n.*2\..*older.*\n.*3\..*other.*far", chat.text)
    submit_line(chat, "\x1b[B", IDLE)
    submit_line(chat, "resumed", "> resumed")
    wait_until(lambda: "resumed" in shared.list_message_texts(strand_ids[0]))
    assert chat.screen.title == ""
    assert santi.open_terminal("chat", "--resume", strand_ids[0]).wait_for_exit() == 2
