"""Approvals, escalations and `unknown` effects in `santi chat`, through a pseudo-terminal."""

import asyncio

import pytest
from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.layout import BufferControl, Layout, Window
from prompt_toolkit.output import DummyOutput

from santi_cli.chat import questions
from tests.support.model import build_shell_reply, build_text_reply, build_tool_reply
from tests.support.server import wait_until

APPROVAL_KEYS = "[y] approve  [n] deny"
RESOLUTION_KEYS = "[y] applied  [n] not applied  [s] skip"
DRAFT_HINT = "Tab to answer"


@pytest.fixture
def reviewed_strand(shared, strand):
    shared.call_api("PATCH", f"/strands/{strand}", {"approvals": True})
    return strand


def list_effects(server, strand):
    effects = [status["effect"] for status in reversed(server.get("/effects"))]
    return [effect for effect in effects if effect["strand"] == strand]


def test_one_key_answers_each_approval(santi, shared, reviewed_strand):
    shared.model.queue_replies(
        build_shell_reply("echo first-$((1 + 1))", "echo second"), build_text_reply("Finished.")
    )
    chat = santi.open_terminal("chat", reviewed_strand, columns=40)
    chat.wait_for_text("Enter sends")
    chat.send_keys("go\r")
    chat.wait_for_text(f"Run this call?\n$ echo first-$((1 + 1))\n{APPROVAL_KEYS}  (+1 more)")
    chat.send_keys("y")
    chat.wait_for_text(f"$ echo second\n{APPROVAL_KEYS}")
    chat.send_keys("n")
    chat.wait_for_text("Finished.")
    assert "$ echo first-$((1 + 1))\n  first-2" in chat.text
    assert "$ echo second\n  [Not run: the operator denied" in chat.text
    assert shared.list_message_texts(reviewed_strand) == ["go", "Finished."]


def test_typed_and_pasted_text_never_approves(santi, shared, reviewed_strand):
    shared.model.queue_replies(build_shell_reply("echo guarded"), build_text_reply("Finished."))
    shared.send(reviewed_strand, "go")
    wait_until(lambda: list_effects(shared, reviewed_strand))
    chat = santi.open_terminal("chat", reviewed_strand)
    chat.send_keys("y")  # Typed before the question appears.
    chat.wait_for_text(f"{DRAFT_HINT}; the draft is kept\n> y\n")
    chat.send_keys("\x7f")
    chat.wait_for_text(APPROVAL_KEYS)
    chat.send_keys("y\r")  # A paste in a terminal without bracketed paste.
    chat.wait_for_text("Not sent.")
    chat.wait_for_text(APPROVAL_KEYS)
    chat.send_keys("\x1b[200~y\x1b[201~")
    chat.wait_for_text(DRAFT_HINT)
    chat.send_keys("\x7f")
    chat.wait_for_text(APPROVAL_KEYS)
    chat.send_keys("you decide, y")
    chat.wait_for_text("> you decide, y\n")
    chat.send_keys("\t")
    chat.wait_for_text(APPROVAL_KEYS)
    assert [each["approval"] for each in list_effects(shared, reviewed_strand)] == ["pending"]

    chat.send_keys("y")
    chat.wait_for_text("Finished.")
    chat.wait_for_text("> you decide, y\n")
    assert shared.list_message_texts(reviewed_strand) == ["go", "Finished."]


def test_escalation_of_sub_agent_is_shown_in_full(santi, shared, strand):
    other_strand = shared.create_strand()
    shared.model.queue_replies(build_shell_reply("echo unrelated", escalate="other"))
    shared.send(other_strand, "go")
    wait_until(lambda: shared.get(f"/strands/{other_strand}")["strand"]["state"] == "waiting")
    command = ": '\x1b]0;stolen\x07\r'" + "\n" * 20 + "echo last line"
    shared.model.queue_replies(
        build_tool_reply("spawn_agent", {"task": "Fetch it", "name": "fetcher"}),
        build_shell_reply(command, escalate="needs the network"),
        build_text_reply("Child finished."),
        build_text_reply("Owner finished."),
    )
    chat = santi.open_terminal("chat", strand)
    chat.wait_for_text("Enter sends")
    chat.send_keys("go\r")
    chat.wait_for_text(f"more rows, printed above\n{APPROVAL_KEYS}\n")
    assert "Sub-agent fetcher: Run this call OUTSIDE THE SANDBOX?" in chat.text
    assert r"$ : '\x1b]0;stolen\x07\r'" in chat.text
    assert 'echo last line\n  escalate: "needs the network"' in chat.text
    chat.send_keys("y")
    chat.wait_for_text("Owner finished.")
    assert (chat.screen.title, "unrelated" in chat.text) == ("", False)
    assert [each["approval"] for each in list_effects(shared, other_strand)] == ["pending"]
    shared.post(f"/strands/{other_strand}/stop")


def test_named_strand_without_sandbox_warns_of_unconfined_call(santi, shared):
    soul = shared.post("/souls", {"sandbox": "off"})["id"]
    shared.call_api("PATCH", f"/souls/{soul}", {"approvals": True})
    shared.post("/strands", {"soul": soul, "name": "unconfined café"})
    shared.model.queue_replies(build_shell_reply("true"), build_text_reply("Finished."))
    chat = santi.open_terminal("chat", "unconfined café")
    chat.wait_for_text("Enter sends")
    chat.send_keys("go\r")
    chat.wait_for_text(f"Run this call OUTSIDE THE SANDBOX?\n$ true\n{APPROVAL_KEYS}")
    chat.send_keys("n")
    chat.wait_for_text("Finished.")


def test_unknown_effect_is_skipped_and_later_resolved(santi, shared, strand):
    shared.model.queue_replies(build_shell_reply("sleep 600"))
    shared.send(strand, "go")
    wait_until(lambda: [each for each in list_effects(shared, strand) if each["dispatched"]])
    chat = santi.open_terminal("chat", strand)
    chat.wait_for_text("Ctrl-C stops")
    chat.send_keys("\x03")
    chat.wait_for_text(f"Did it take effect?\n$ sleep 600\n{RESOLUTION_KEYS}")
    chat.send_keys("s")
    chat.wait_for_text("Left unknown: $ sleep 600")

    chat = santi.open_terminal("chat", strand)
    chat.wait_for_text(RESOLUTION_KEYS)
    chat.send_keys("n")
    chat.wait_for_text("Resolved as not applied: $ sleep 600")
    assert [each["state"] for each in list_effects(shared, strand)] == ["resolved_not_applied"]


def test_decision_made_elsewhere_removes_the_question(santi, shared, reviewed_strand):
    edit = {"path": "a.txt", "old_text": "keep\nold", "new_text": "keep\nnew", "replace_all": True}
    shared.model.queue_replies(build_tool_reply("edit_file", edit), build_text_reply("Finished."))
    shared.send(reviewed_strand, "go")
    chat = santi.open_terminal("chat", reviewed_strand)
    chat.wait_for_text("Edit a.txt\n  replace_all: true\n   keep\n  -old\n  +new\n")
    shared.post(f"/effects/{list_effects(shared, reviewed_strand)[0]['id']}/deny", {})
    chat.wait_for_text("Finished.\n\n>\n")


@pytest.mark.parametrize(
    ("next_key", "expected_actions", "expected_draft"), [("e", [], "ye"), ("\r", ["approve"], "")]
)
def test_key_after_y_decides_whether_it_is_text(
    monkeypatch, next_key, expected_actions, expected_draft
):
    monkeypatch.setattr(questions, "_IDLE_BEFORE_SECONDS", 0)
    monkeypatch.setattr(questions, "_IDLE_AFTER_SECONDS", 3600)
    draft, keys, actions = Buffer(), KeyBindings(), []
    prompt = questions.QuestionPrompt(draft, lambda _, answer: actions.append(answer.action))
    prompt.add_key_bindings(keys)

    async def press_keys(app, pipe):
        prompt.set_questions([questions.Question("effect", {}, True, None)])
        for key, is_ready in (
            ("y", lambda: prompt.format_keys() == APPROVAL_KEYS),
            (next_key, lambda: draft.text == "y"),
            ("", lambda: draft.text != "y"),
        ):
            while not is_ready():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            pipe.send_text(key)
        app.exit()

    with create_pipe_input() as pipe:
        layout = Layout(Window(BufferControl(draft)))
        app = Application(layout, key_bindings=keys, input=pipe, output=DummyOutput())
        app.key_processor.after_key_press += prompt.record_key_press
        app.run(lambda: app.create_background_task(press_keys(app, pipe)), handle_sigint=False)
    assert (actions, draft.text) == (expected_actions, expected_draft)
