import asyncio
import base64
import json
import subprocess
import sys

import pytest
from acp import RequestError, schema

from tests.acp_bridge.editor import open_editor, run_with_asyncio, wait_until
from tests.support.model import (
    build_error_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
    build_tool_reply,
)
from tests.support.server import BIN_DIRECTORY

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(32)).decode()


@pytest.fixture
def project(tmp_path):
    (directory := tmp_path / "my project").mkdir()
    return directory.resolve()


def enable_approvals(server, session):
    server.call_api("PATCH", f"/strands/{session}", {"approvals": True})


@run_with_asyncio
async def test_session_with_edit_approval_cancel_and_reload(shared, project):
    (source := project / "main.py").write_text("count = 1\n")
    edit = {"path": "main.py", "old_text": "count = 1", "new_text": "count = 2"}
    shared.model.queue_replies(
        build_tool_reply("edit_file", edit, text="Editing. ", thinking="Increment it."),
        build_text_reply("Edited.", deltas=3),
        build_stalled_reply("Partial"),
    )
    async with open_editor(shared.url) as editor:
        session = await editor.create_session(project)
        enable_approvals(shared, session)
        prompt = editor.start_prompt(session, "Increment count.")
        call, answer = await editor.permission_requests.get()
        [diff] = call.content
        assert (diff.path, diff.old_text, diff.new_text) == (str(source), "count = 1", "count = 2")
        assert (call.kind, call.locations[0].path) == ("edit", str(source))
        assert source.read_text() == "count = 1\n"
        answer.set_result("allow_once")
        assert await prompt == "end_turn"
        assert source.read_text() == "count = 2\n"
        statuses = editor.list_statuses(call.tool_call_id)
        assert (statuses[0], statuses[-1]) == ("pending", "completed")
        assert editor.list_updates("tool_call_update")[-1].content == [diff]
        assert editor.get_text() == "Editing. Edited."

        prompt = editor.start_prompt(session, "Continue.")
        await wait_until(lambda: editor.get_text().endswith("Partial"))
        await editor.agent.cancel(session_id=session)
        assert await prompt == "cancelled"
        assert editor.get_text() == "Editing. Edited.Partial"
        assert editor.get_text("agent_thought_chunk") == "Increment it."
        assert not editor.list_updates("user_message_chunk")
    assert editor.process.returncode == 0

    async with open_editor(shared.url) as editor:
        listed = await editor.agent.list_sessions(cwd=str(project))
        assert [(each.session_id, each.title) for each in listed.sessions] == [
            (session, "Increment count.")
        ]
        await editor.load_session(session, project)
        assert [each.session_update.split("_")[1] for each in editor.updates] == [
            *("message", "thought", "message", "call", "call", "message"),
            *("message", "message"),
        ]
        assert editor.get_text("user_message_chunk") == "Increment count.Continue."
        assert editor.get_text() == "Editing. Edited.Partial"
        assert editor.list_updates("tool_call")[0].content == [diff]
        assert await editor.start_prompt(session, "Again.") == "end_turn"

        editor.updates.clear()
        shared.send(session, "From another client.")
        await wait_until(lambda: editor.get_text() == "ok")
        assert editor.get_text("user_message_chunk") == "From another client."


@run_with_asyncio
async def test_permission_requests(shared, project):
    async with open_editor(shared.url) as editor:
        session = await editor.create_session(project)
        shared.model.queue_replies(build_shell_reply("touch escalated", escalate="Needs $HOME."))
        prompt = editor.start_prompt(session, "Escalate.")
        call = await editor.answer_permission("reject_once")
        assert (call.kind, call.title) == ("execute", "Outside the sandbox: touch escalated")
        assert "Needs $HOME." in call.content[0].content.text
        assert await prompt == "end_turn"
        assert editor.list_statuses(call.tool_call_id) == ["pending", "failed"]

        enable_approvals(shared, session)
        (project / "notes").write_text("old\n")
        shared.model.queue_replies(
            build_tool_reply("spawn_agent", {"task": "Write the notes.", "name": "writer"}),
            build_tool_reply("write_file", {"path": "notes", "content": "new\n"}),
        )
        prompt = editor.start_prompt(session, "Delegate.")
        await editor.answer_permission("allow_once")
        call = await editor.answer_permission("allow_once")
        assert call.title == "Sub-agent writer: Write notes"
        assert (call.content[0].old_text, call.content[0].new_text) == ("old\n", "new\n")
        assert await prompt == "end_turn"
        await wait_until(lambda: editor.list_statuses(call.tool_call_id)[-1] == "completed")
        listed = await editor.agent.list_sessions(cwd=str(project))
        assert [each.session_id for each in listed.sessions] == [session]

        shared.model.queue_replies(build_shell_reply("exit 3"))
        prompt = editor.start_prompt(session, "Decide elsewhere.")
        call, answer = await editor.permission_requests.get()
        effect = shared.get(f"/strands/{session}/timeline", order="desc")[0]["effect"]
        shared.post(f"/effects/{effect['id']}/approve")
        assert await prompt == "end_turn"
        await wait_until(answer.cancelled)
        assert editor.list_statuses(call.tool_call_id)[-1] == "failed"

        shared.model.queue_replies(build_shell_reply("touch cancelled"))
        prompt = editor.start_prompt(session, "Cancel.")
        call, answer = await editor.permission_requests.get()
        queued_prompt = editor.start_prompt(session, "Queued.")
        await wait_until(lambda: shared.get(f"/strands/{session}/inbox"))
        answer.set_result(None)
        await editor.agent.cancel(session_id=session)
        assert await asyncio.gather(prompt, queued_prompt) == ["cancelled", "cancelled"]
        assert "Queued." not in shared.list_message_texts(session)
        assert await editor.start_prompt(session, "After the cancel.") == "end_turn"
    assert {each.name: each.read_text() for each in project.iterdir()} == {"notes": "new\n"}


@run_with_asyncio
async def test_filtered_reply_stays_in_the_session_with_a_notice(shared, project):
    shared.model.queue_replies(
        build_text_reply("Partial", finish="content_filter"), build_text_reply("Complete.")
    )
    async with open_editor(shared.url) as editor:
        session = await editor.create_session(project)
        assert await editor.start_prompt(session, "First.") == "end_turn"
        assert editor.get_text().startswith("Partial\n\n[santi] ")
        assert editor.get_text().count("content filter") == 1
        assert await editor.start_prompt(session, "Second.") == "end_turn"
        assert any("First." in message.text for message in shared.model.requests[-1].messages)


@run_with_asyncio
async def test_prompt_content_warnings_and_errors(shared, project):
    notices = schema.ClientSessionCapabilities(notices=schema.NoticeCapabilities())
    async with open_editor(shared.url, schema.ClientCapabilities(session=notices)) as editor:
        mcp_server = schema.McpServerStdio(name="tracker", command="/bin/true", args=[], env=[])
        session = await editor.create_session(project, [mcp_server])
        uri = (project / "a.py").as_uri()
        resources = (
            schema.TextResourceContents(uri=uri, text="```\nunsaved"),
            schema.BlobResourceContents(uri=uri + "c", blob=base64.b64encode(b"\0").decode()),
        )
        stop_reason = await editor.start_prompt(
            session,
            "Compare ",
            schema.ResourceContentBlock(type="resource_link", name="a.py", uri=uri),
            *(schema.EmbeddedResourceContentBlock(type="resource", resource=r) for r in resources),
            schema.ImageContentBlock(type="image", mime_type="image/png", data=PNG),
        )
        assert stop_reason == "end_turn"
        message = shared.get(f"/strands/{session}/messages")[0]
        path = project / "a.py"
        assert f"Compare [a.py]({path})\n{path}:\n````\n```\nunsaved\n````" in message["text"]
        assert "/a.pyc" in message["text"]
        assert PNG in json.dumps(message["message"])
        assert not editor.list_updates("user_message_chunk")
        assert "not connected: tracker" in editor.list_updates("notice")[0].title

        shared.model.queue_replies(build_text_reply("Truncat", finish="length"))
        assert await editor.start_prompt(session, "Write a lot.") == "max_tokens"

        succeed, shared.model.default = shared.model.default, lambda _: build_error_reply(400)
        with pytest.raises(RequestError, match="scripted failure 400") as failure:
            await editor.start_prompt(session, "Fail.")
        assert failure.value.data["code"] == "provider.turn.failed"
        assert "failure 400" not in editor.get_text()
        shared.post(f"/strands/{session}/drive")
        await wait_until(lambda: "failure 400" in editor.get_text())
        editor.updates.clear()
        await editor.load_session(session, project)
        assert editor.get_text().count("The turn failed") == 2
        shared.post(f"/receipts/{failure.value.data['receipt']}/withdraw")
        shared.model.default = succeed

        audio = schema.AudioContentBlock(type="audio", mime_type="audio/wav", data="")
        image = schema.ImageContentBlock(type="image", mime_type="image/bmp", data=PNG)
        for send_request, code, text in (
            (lambda: editor.start_prompt(session, " "), -32602, "is empty"),
            (lambda: editor.start_prompt(session, "\ud800"), -32602, "surrogate"),
            (lambda: editor.start_prompt(session, audio), -32602, "audio"),
            (lambda: editor.start_prompt(session, image), -32602, "image/png"),
            (lambda: editor.start_prompt("ss_missing", "hello"), -32002, "not open"),
            (lambda: editor.load_session("ss_missing", project), -32002, "ss_missing"),
            (lambda: editor.load_session(session, project.parent), -32602, "--directory"),
            (lambda: editor.create_session("relative"), -32602, "absolute"),
            (lambda: editor.create_session("/a\tb"), -32602, "printable"),
            (lambda: editor.agent.list_sessions(cursor="x"), -32602, "nextCursor"),
        ):
            with pytest.raises(RequestError, match=text) as failure:
                await send_request()
            assert failure.value.code == code

        session = await editor.create_session(shared.home.parent)
        assert await editor.start_prompt(session, "hello") == "end_turn"
        assert shared.get(f"/strands/{session}")["strand"]["directory"] is None
        assert "does not work in" in editor.list_updates("notice")[-1].title


@run_with_asyncio
async def test_restarts_lose_no_message_and_repeat_no_command(server, model, project):
    model.queue_replies(
        build_shell_reply("echo ran >> marker"),
        build_stalled_reply("The command"),
        build_text_reply("The command ran.", deltas=8),
    )
    async with open_editor(server.url) as editor:
        session = await editor.create_session(project)
        enable_approvals(server, session)
        prompt = editor.start_prompt(session, "Run it.")
        await editor.permission_requests.get()
        editor.process.kill()
        with pytest.raises(ConnectionError):
            await prompt

    async with open_editor(server.url) as editor:
        await editor.load_session(session, project)
        _, answer = await editor.permission_requests.get()
        server.kill()
        answer.set_result("allow_once")
        await asyncio.to_thread(server.start)
        await wait_until(lambda: editor.get_text() == "The command")
        await editor.load_session(session, project)
        assert editor.get_text() == "The command" * 2
        editor.updates.clear()

        server.kill()
        model.default = lambda _: build_text_reply(" Second reply.")
        prompt = editor.start_prompt(session, "Sent during the outage.")
        await asyncio.to_thread(server.start)
        assert await prompt == "end_turn"
        # The prompt joins the resumed round if it arrives before that round begins.
        assert editor.get_text() in (" ran.", " ran. Second reply.")
        assert editor.permission_requests.empty()

        model.queue_replies(build_shell_reply("echo interrupted >> marker; sleep 60"))
        prompt = editor.start_prompt(session, "Crash during a command.")
        call = await editor.answer_permission("allow_once")
        await wait_until(lambda: "interrupted" in (project / "marker").read_text())
        await wait_until(lambda: editor.list_statuses(call.tool_call_id)[-1] == "in_progress")
        await asyncio.to_thread(server.restart)
        with pytest.raises(RequestError, match="outcome is unknown"):
            await prompt
        assert editor.list_statuses(call.tool_call_id)[-1] == "failed"
    assert (project / "marker").read_text() == "ran\ninterrupted\n"
    texts = server.list_message_texts(session)
    assert (texts.count("Run it."), texts.count("Sent during the outage.")) == (1, 1)


def test_stdout_has_only_protocol_after_errors(shared, project):
    requests = [("initialize", {"protocolVersion": 99}), ("session/set_mode", {})]
    requests.append(("session/new", {"cwd": str(project), "mcpServers": []}))
    command = [BIN_DIRECTORY / "santi", "acp", "--base-url", f"{shared.url}/missing"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def exchange_line(line):
            process.stdin.write(line.encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        assert exchange_line("not JSON")["error"]["code"] == -32700
        initialized, unsupported, created = (
            exchange_line(json.dumps({"jsonrpc": "2.0", "id": 1, "method": name, "params": params}))
            for name, params in requests
        )
        assert (process.communicate()[0], process.returncode) == (b"", 0)
    assert initialized["result"]["protocolVersion"] == 1
    capabilities = initialized["result"]["agentCapabilities"]
    assert capabilities["mcpCapabilities"] == {"http": False, "sse": False}
    assert capabilities["sessionCapabilities"] == {"list": {}}
    assert unsupported["error"]["code"] == -32601
    assert "/missing" in created["error"]["message"]


@pytest.mark.parametrize(
    ("setup", "exit_code", "expected"),
    [("sys.modules['acp'] = None", 1, "pip install 'santi[acp]'"), ("pass", 2, "must be pipes")],
)
def test_startup_error_names_the_remedy(setup, exit_code, expected):
    code = f"import sys; {setup}; from santi_cli.main import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "acp"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (exit_code, "")
    assert expected in result.stderr


@run_with_asyncio
async def test_cancel_during_outage_and_round_limit(serve, model, project):
    server = serve(config="[turns]\nmax_rounds = 2\n")
    model.default = lambda _: build_text_reply("Working", "Planning", stay_open=True)
    async with open_editor(server.url) as editor:
        session = await editor.create_session(project)
        prompt = editor.start_prompt(session, "Cancelled at once.")
        await asyncio.sleep(0)
        await editor.agent.cancel(session_id=session)
        assert await prompt == "cancelled"

        editor.updates.clear()
        prompt = editor.start_prompt(session, "Cancelled during the outage.")
        await wait_until(lambda: editor.get_text() == "Working")
        assert editor.get_text("agent_thought_chunk") == "Planning"
        server.kill()
        with pytest.raises(RequestError, match="Is the server running"):
            await editor.create_session(project)
        await editor.agent.cancel(session_id=session)
        await asyncio.to_thread(server.start)
        assert await prompt == "cancelled"
        model.default = lambda _: build_text_reply("Done.")
        assert await editor.start_prompt(session, "Not cancelled.") == "end_turn"
        assert editor.get_text().endswith("Done.")

        model.default = lambda _: build_shell_reply("true")
        assert await editor.start_prompt(session, "Loop.") == "max_turn_requests"
        assert editor.get_text().count("turns.max_rounds") == 1

        for _ in range(100):
            server.post("/strands", {"directory": str(project)})
        first_page = await editor.agent.list_sessions()
        last_page = await editor.agent.list_sessions(cursor=first_page.next_cursor)
        assert (len(first_page.sessions), last_page.next_cursor) == (100, None)
        assert [each.session_id for each in last_page.sessions] == [session]
