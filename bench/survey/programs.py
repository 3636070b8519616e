"""Time long-running programs: event streams, chat, the mail watcher, MCP, and a boot."""

import asyncio
import fcntl
import os
import struct
import termios
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from subprocess import DEVNULL, PIPE
from typing import Any
from uuid import uuid4

from bench import SANTI_BIN
from bench.checks import check, wait_until
from bench.client import TIMEOUT_SECONDS
from bench.context import BenchmarkContext
from bench.model_script import WORD, Mode, build_message, build_tool_call_message
from bench.survey.commands import build_environment, run_program
from bench.survey.extreme_inputs import time_batch_completion
from bench.survey.routes import build_ingest_item
from bench.survey.timing_client import InstrumentedSanti, TimingClient

_MCP_SERVER = SANTI_BIN / "mcp-server-time"
_ONLINE_COMMANDS = (
    *("key", "key --rotate", "provider", "reload", "doctor", "doctor --deep", "audit"),
    *("export-openapi", "backup copy"),
)


class SantiWithMcp(InstrumentedSanti):
    config = InstrumentedSanti.config + f'[mcp.time]\ncommand = "{_MCP_SERVER}"\n'


async def time_strand_events(context: BenchmarkContext, timer: TimingClient) -> None:
    for _ in context.runs:
        strand = await timer.create_strand()
        async with AsyncExitStack() as stack:
            with timer.measure_duration("`santi strand events`, to its first frame"):
                arguments = ("santi", "strand", "events", strand)
                process = await stack.enter_async_context(run_in_background(timer, *arguments))
                await wait_for_output(process.stdout, "event: open")
            with timer.measure_duration(
                "`santi strand events`, from a send to the end of its turn"
            ):
                await timer.send(build_message(Mode.INSTANT))
                await wait_for_output(process.stdout, '"type":"turn","beat":"completed"')


async def time_chat(context: BenchmarkContext, timer: TimingClient) -> None:
    for _ in context.runs:
        async with AsyncExitStack() as stack:
            screen, master_fd, slave_fd = await stack.enter_async_context(open_terminal())
            with timer.measure_duration("`santi chat`, to its prompt"):
                started = run_in_background(timer, "santi", "chat", stdin=slave_fd, stdout=slave_fd)
                await stack.enter_async_context(started)
                await wait_for_output(screen, "Enter sends")
            with timer.measure_duration("`santi chat`, from Enter to the reply"):
                os.write(master_fd, b"Hello.\r")
                await wait_for_output(screen, WORD.strip())


async def time_mail_notify(context: BenchmarkContext, timer: TimingClient) -> None:
    address = "Mainline - Survey"
    project: dict[str, object] = {"project_id": "Survey"}
    fields = project | {"address": address}
    mail_message = project | {"from": "Track 1 - Survey", "to": [address], "subject": "ping"}
    arguments = ("santi-mail", "--project", "Survey", "--format", "json", "notify", "--to", address)

    async def is_listening() -> Any:
        return (await timer.send_request("POST /mail/status", fields))["axi"]["listening"]

    await timer.send_request("POST /mail/setup", project)
    await timer.send_request("POST /mail/register", fields)
    for _ in context.runs:
        async with run_in_background(timer, *arguments) as process:
            await wait_until(is_listening, "the watcher to listen")
            with timer.measure_duration("`santi-mail notify`, from a send to its wake"):
                await timer.send_request("POST /mail/send", mail_message)
                await wait_for_output(process.stdout, '"unread"')
            check(await process.wait() == 0, "the watcher was not woken by mail")
        with timer.measure_duration("`santi-mail notify`, with mail waiting"):
            await run_program(timer, *arguments)
        await timer.send_request("POST /mail/fetch", project | {"recipient": address})


async def time_mcp_tools(context: BenchmarkContext, timer: TimingClient) -> None:
    if not _MCP_SERVER.exists():
        print("Skipping MCP tools, because the `dev` extra is not installed.\n")
        return
    text = build_tool_call_message(("time__get_current_time", {"timezone": "UTC"}))
    async with context.run_server(SantiWithMcp) as server:
        timer = replace(timer, server=server, connection=await server.connect())
        for name in ("The first MCP tool call after a boot", *["An MCP tool"] * len(context.runs)):
            await timer.create_strand()
            with timer.measure_duration(name):
                await timer.run_turn(text)
            (result,) = (await timer.send_request("GET /strands/{strand_id}/runtime"))["results"]
            check("datetime" in (result["output"] or ""), f"the MCP call failed: {result}")


async def time_boot_with_backlog(context: BenchmarkContext, timer: TimingClient) -> None:
    """Time a boot at which each strand has an interrupted turn and a pending message."""
    count = context.select_size(1000, quick=50)
    labels = [uuid4().hex for _ in range(count)]
    for mode in (Mode.HANG, Mode.INSTANT):
        batch = {"items": [build_ingest_item(label, build_message(mode)) for label in labels]}
        response = await timer.send_request("POST /ingest/batch", batch, timer.server.zone.bearer)
    timer.server.kill()
    async with AsyncExitStack() as stack:
        with timer.measure_duration(f"A boot with {count:,} pending strands"):
            server = await stack.enter_async_context(
                context.run_server(InstrumentedSanti, timer.server.directory)
            )
            server.pop_longest_iteration()  # Iterations before it listens delay no request.
        timer = replace(timer, server=server, connection=await server.connect())
        await time_batch_completion(
            timer, f"Answering {count:,} strands after a boot", response["results"]
        )


async def time_operator_commands(context: BenchmarkContext, timer: TimingClient) -> None:
    """The `santi-api` commands, once each. Some work only while no server runs."""

    async def time_command(line: str) -> None:
        with timer.measure_duration(f"`santi-api {line}`"):
            await run_program(timer, "santi-api", *line.split(), **variables)

    variables = {"SANTI_STRAND_ID": timer.ids["strand_id"]}
    for line in _ONLINE_COMMANDS:
        await time_command(line)
    timer.server.kill()
    variables |= {f"SANTI_CAPABILITY_{name}": "survey" for name in ("ISSUER", "AUDIENCE", "KEY_ID")}
    variables["SANTI_CAPABILITY_PRIVATE_KEY"] = "A" * 43
    for line in ("bootstrap", "capability public", "inbox seed hello", "shrink"):
        await time_command(line)


@asynccontextmanager
async def run_in_background(
    timer: TimingClient,
    program: str,
    *arguments: str,
    variables: dict[str, str] | None = None,
    **streams: Any,
) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(
        SANTI_BIN / program,
        *arguments,
        env=build_environment(timer) | (variables or {}),
        **{"stdin": DEVNULL, "stdout": PIPE} | streams,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@asynccontextmanager
async def open_terminal() -> AsyncIterator[tuple[asyncio.StreamReader, int, int]]:
    """Open a pseudo-terminal. Yield its output reader, and its master and slave descriptors."""
    master_fd, slave_fd = os.openpty()
    fcntl.ioctl(master_fd, termios.TIOCSWINSZ, struct.pack("4H", 40, 100, 0, 0))
    screen = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(screen),
        os.fdopen(os.dup(master_fd), "rb", buffering=0),
    )
    try:
        yield screen, master_fd, slave_fd
    finally:
        transport.close()
        os.close(master_fd)
        os.close(slave_fd)


async def wait_for_output(output: asyncio.StreamReader | None, text: str) -> None:
    assert output
    await asyncio.wait_for(output.readuntil(text.encode()), TIMEOUT_SECONDS)


ALL = (
    time_strand_events,
    time_chat,
    time_mail_notify,
    time_mcp_tools,
    time_boot_with_backlog,
    time_operator_commands,
)
