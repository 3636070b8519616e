"""The SDK's own client, connected to a `santi acp` subprocess."""

import asyncio
import contextlib
import functools
import json
import re
from pathlib import Path

import acp
from acp import schema

from tests.support.server import BIN_DIRECTORY, TIMEOUT_SECONDS, build_clean_environment

MANUAL = Path(__file__).parents[2] / "docs" / "acp.md"


def run_with_asyncio(test):
    """The SDK needs asyncio, and pytest would run a coroutine function under Trio."""

    @functools.wraps(test)
    def run_test(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), TIMEOUT_SECONDS * 3))

    return run_test


async def wait_until(condition):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not (value := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return value


def build_text(text):
    return schema.TextContentBlock(type="text", text=text)


class Editor:
    """Records updates, and leaves each permission request open until the test answers it."""

    def __init__(self):
        self.updates = []
        self.permission_requests = asyncio.Queue()

    async def session_update(self, session_id, update, **_):
        self.updates.append(update)

    async def request_permission(self, session_id, tool_call, options, **_):
        assert self.list_statuses(tool_call.tool_call_id), "the call was not announced first"
        answer = asyncio.get_running_loop().create_future()
        self.permission_requests.put_nowait((tool_call, answer))
        kind = await answer
        outcome = schema.DeniedOutcome(outcome="cancelled")
        if kind:
            [option] = [each for each in options if each.kind == kind]
            outcome = schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
        return schema.RequestPermissionResponse(outcome=outcome)

    async def answer_permission(self, kind):
        tool_call, answer = await self.permission_requests.get()
        answer.set_result(kind)
        return tool_call

    async def create_session(self, directory, mcp_servers=()):
        created = await self.agent.new_session(cwd=str(directory), mcp_servers=list(mcp_servers))
        return created.session_id

    async def load_session(self, session, directory):
        await self.agent.load_session(cwd=str(directory), session_id=session, mcp_servers=[])

    def start_prompt(self, session, *blocks):
        """Return a task whose result is the stop reason."""

        async def send_prompt():
            prompt = [build_text(each) if isinstance(each, str) else each for each in blocks]
            return (await self.agent.prompt(session_id=session, prompt=prompt)).stop_reason

        return asyncio.create_task(send_prompt())

    def list_updates(self, kind):
        return [each for each in self.updates if each.session_update == kind]

    def get_text(self, kind="agent_message_chunk"):
        return "".join(getattr(each.content, "text", "") for each in self.list_updates(kind))

    def list_statuses(self, call_id):
        return [each.status for each in self.updates if getattr(each, "tool_call_id", 0) == call_id]


@contextlib.asynccontextmanager
async def open_editor(url, capabilities=None):
    """Start the bridge with the manual's Zed settings. It must write no traceback."""
    settings = json.loads(re.search(r"```json\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    entry, editor = settings["agent_servers"]["santi"], Editor()
    environment = build_clean_environment(**entry["env"])
    environment["SANTI_API_URL"] = url
    async with acp.spawn_agent_process(
        editor,
        str(BIN_DIRECTORY / entry["command"]),
        *entry["args"],
        env=environment,
        transport_kwargs={"stderr": asyncio.subprocess.PIPE, "shutdown_timeout": TIMEOUT_SECONDS},
    ) as (editor.agent, editor.process):
        editor.initialized = await editor.agent.initialize(
            protocol_version=acp.PROTOCOL_VERSION, client_capabilities=capabilities
        )
        yield editor
    log = (await editor.process.stderr.read()).decode()
    assert "Traceback" not in log, log
