"""`santi chat`, through a pseudo-terminal."""

from santi_cli.chat.rendering import render_draft_tail, render_markdown
from tests.support.model import build_shell_reply, build_stalled_reply, build_text_reply
from tests.support.server import wait_until

IDLE = "Enter sends"


def test_history_markdown_commands_and_steering(santi, shared, strand, tmp_path):
    shared.send_and_wait(strand, "an earlier question")
    command = f"until [ -e {tmp_path}/go ]; do sleep 0.02; done; echo $((6 * 7))00"
    shared.model.queue_replies(
        build_shell_reply(command), build_text_reply("It is **bold**.\n\n- item", deltas=5)
    )
    chat = santi.open_terminal("chat", strand, columns=200)
    chat.wait_for_text("> an earlier question")
    chat.wait_for_text(IDLE)
    chat.send_keys("first line\x1b\rsecond line\r")
    chat.wait_for_text(f"$ {command}")
    chat.send_keys("be brief\r")
    chat.wait_for_text("queued: be brief")
    wait_until(lambda: shared.get(f"/strands/{strand}/inbox"))
    (tmp_path / "go").touch()
    chat.wait_for_text("• item")
    chat.wait_for_text(IDLE)
    chat.send_keys("\x04")
    assert chat.wait_for_exit() == 0

    assert shared.list_message_texts(strand)[2:4] == ["first line\nsecond line", "be brief"]
    shown = ["> first line", "  4200", "> be brief", "It is bold.", f"santi chat {strand}"]
    assert [chat.text.count(each) for each in shown] == [1] * len(shown)
    assert sorted(shown, key=chat.text.index) == shown
    assert "queued" not in chat.text


def test_ctrl_c_stops_turn_without_exiting_chat(santi, shared):
    shared.model.queue_replies(
        build_stalled_reply("*Streaming* \x1b]0;stolen\x07"), build_text_reply("Second answer.")
    )
    chat = santi.open_terminal("chat")
    chat.wait_for_text(IDLE)
    chat.send_keys("go\r")
    chat.wait_for_text(r"Streaming \x1b]0;stolen\x07")
    chat.send_keys("\x03")
    chat.wait_for_text("[cut short]")
    chat.wait_for_text(IDLE)
    chat.send_keys("\x1b[A again\r")
    chat.wait_for_text("Second answer.")
    strand = shared.get("/strands")[0]["id"]
    assert "go again" in shared.list_message_texts(strand)
    assert chat.screen.title == ""


def test_chat_attaches_to_running_turn_and_survives_crash(santi, shared, strand):
    shared.model.queue_replies(build_stalled_reply("lost words"), build_text_reply("Recovered."))
    shared.send(strand, "go")
    chat = santi.open_terminal("chat", strand)
    chat.wait_for_text("lost words")
    shared.kill()
    chat.wait_for_text("Reconnecting")
    chat.send_keys("kept\r")
    chat.wait_for_text("Cannot connect to")
    shared.start()
    chat.wait_for_text("Recovered.")
    chat.wait_for_text(IDLE)
    assert "lost words" not in chat.text
    chat.send_keys("\r")
    wait_until(lambda: "kept" in shared.list_message_texts(strand)[:-1], "its answer")


def test_chat_requires_terminal(santi):
    assert "santi ask" in santi.run("chat", status=2).stderr


def test_markdown_keeps_html_and_links_as_text():
    shown = render_markdown(
        "List<String> &#x202e; [here](http://a.example)\n\n<div>block</div>", 80
    )
    for text in ("List<String>", r"\u202e", "http://a.example", "<div>block</div>"):
        assert text in shown
    assert "\x1b]" not in shown


def test_tail_of_long_draft_keeps_code_fence():
    tail = render_draft_tail("```\n" + "**not bold**\n" * 5000 + "last", 80, 5)
    assert "**not bold**" in tail
    assert "last" in tail
    assert len(tail.splitlines()) == 5


def test_soul_flag_overrides_strand_variable(santi, shared, strand):
    soul = shared.post("/souls", {})["id"]
    santi.env["SANTI_STRAND_ID"] = strand
    santi.open_terminal("chat", "--soul", soul).wait_for_text(f"with {soul}")
