"""/v1, `santi acp`, `santi telegram` and `santi_client`. Sizes grow with `timer.scale`."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack
from subprocess import DEVNULL, PIPE
from typing import Any
from uuid import uuid4

from bench import ROOT
from bench.checks import check
from bench.client import TIMEOUT_SECONDS
from bench.load import run_concurrently
from bench.model_script import REPLY, Mode, build_message
from bench.scenarios.completions import run_completion
from bench.survey.bot_api import BOT_TOKEN, USER_ID, MockBotApi
from bench.survey.lists import TURN_COUNT, create_history
from bench.survey.programs import run_in_background
from bench.survey.timing_client import TimingClient

_CHAT_COUNT = 10
_INGEST_COUNT = 30
_QUESTION = build_message(Mode.INSTANT)


async def time_completions(timer: TimingClient) -> None:
    user, messages = uuid4().hex, list[dict[str, str]]()
    for _ in range(TURN_COUNT * timer.scale):
        await run_completion(timer.connection, user, messages)
    for name, history, end_user in (
        ("continues a history", messages, user),
        ("forks a history", messages[:-2], user),
        ("imports a history", messages[:], uuid4().hex),
    ):
        with timer.measure_duration(f"A /v1 completion that {name}"):
            await run_completion(timer.connection, end_user, history)


async def time_acp(timer: TimingClient) -> None:
    directory = timer.server.directory.with_name(f"project-{uuid4().hex}")
    directory.mkdir()
    session = {"cwd": str(directory), "mcpServers": []}
    created = await timer.send_request("POST /strands", {"directory": str(directory)})
    strand_id = timer.ids["strand_id"] = created["strand"]["id"]
    await create_history(timer)
    prompt = {"sessionId": strand_id, "prompt": [{"type": "text", "text": _QUESTION}]}
    async with run_in_background(timer, "santi", "acp", stdin=PIPE) as process:
        for method, parameters in (
            ("initialize", {"protocolVersion": 1}),  # Includes the start of the process.
            ("session/new", session),
            ("session/list", {"cwd": str(directory)}),
            ("session/load", session | {"sessionId": strand_id}),
            ("session/prompt", prompt),
        ):
            with timer.measure_duration(f"`santi acp`: {method}"):
                result = await _call_acp_method(process, method, parameters)
    check(result["stopReason"] == "end_turn", f"the ACP prompt did not complete: {result}")


async def _call_acp_method(
    process: asyncio.subprocess.Process, method: str, parameters: object
) -> Any:
    assert process.stdin
    assert process.stdout
    request = {"jsonrpc": "2.0", "id": method, "method": method, "params": parameters}
    process.stdin.write(json.dumps(request).encode() + b"\n")
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while (response := json.loads(await process.stdout.readline())).get("id") != method:
            pass
    check("result" in response, f"{method} failed: {response}")
    return response["result"]


async def time_telegram(timer: TimingClient) -> None:
    bot, zone = MockBotApi(), await timer.server.add_zone(f"z{uuid4().hex}")
    async with bot.serve(), AsyncExitStack() as stack, asyncio.timeout(TIMEOUT_SECONDS):
        variables = {
            "SANTI_API_KEY": zone.bearer.split()[-1],
            "TELEGRAM_BOT_TOKEN": BOT_TOKEN,
            "TELEGRAM_API_URL": bot.url,
            "TELEGRAM_ALLOWED_USERS": str(USER_ID),
            "TELEGRAM_ZONE_PREFIX": f"{zone.name}:",
            "TELEGRAM_STATE_DIRECTORY": str(timer.server.directory / zone.name),
        }
        with timer.measure_duration("`santi telegram`, to its first poll"):
            await stack.enter_async_context(
                run_in_background(timer, "santi", "telegram", stderr=DEVNULL, variables=variables)
            )
            await bot.is_polled.wait()
        for name, chat_ids in (
            ("a message", [USER_ID]),
            ("a message in each of several chats", range(-_CHAT_COUNT * timer.scale, 0)),
        ):
            with timer.measure_duration(f"`santi telegram`: answering {name}"):
                for chat_id in chat_ids:
                    bot.add_message(chat_id, _QUESTION)
                texts = {(await bot.sent_texts.get()).strip() for _ in chat_ids}
            check(texts == {REPLY.strip()}, f"the bot sent unexpected replies: {texts}")


async def time_python_client(timer: TimingClient) -> None:
    sys.path.append(str(ROOT / "cli"))  # santi is not installed in the harness's environment.
    from santi_client import AsyncClient

    url, zone = f"http://127.0.0.1:{timer.server.port}", timer.server.zone
    strand_id = await timer.create_strand()
    await create_history(timer)
    async with AsyncClient(url) as client:
        await client.request("GET", "/health")  # Opens the connection.
        with timer.measure_duration("`client.list_messages`"):
            messages = [message async for message in client.list_messages(strand_id)]
        check(len(messages) == 2 * TURN_COUNT * timer.scale, f"{len(messages)} were listed")
        with timer.measure_duration("`client.ask`"):
            await client.ask(strand_id, _QUESTION)
        with timer.measure_duration("`client.stream`"):
            deltas = [event.text_delta async for event in client.stream(strand_id, _QUESTION)]
        check("".join(deltas) == REPLY, f"`client.stream` yielded {deltas}")
    async with AsyncClient(url, api_key=zone.bearer.split()[-1]) as client:
        label = f"{zone.name}:{uuid4().hex}"
        with timer.measure_duration("Concurrent `client.ingest` calls, to the last reply"):
            receipts = await run_concurrently(
                client.ingest(soul="soul_default", label=label, text=_QUESTION)
                for _ in range(_INGEST_COUNT * timer.scale)
            )
            await client.wait_for_receipt(receipts[-1].inbox_id)


ALL = (time_completions, time_acp, time_telegram, time_python_client)
