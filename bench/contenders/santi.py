"""`santi-api up` with one provider and every other setting at its default."""

import asyncio
import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any
from uuid import uuid4

import psutil

from bench import ROOT, SANTI_BIN
from bench.checks import CheckFailed, check, wait_until
from bench.client import Connection, Subscriber
from bench.model_script import (
    DELTA_MARKER,
    REPLY,
    Mode,
    build_delegation_message,
    build_message,
    build_paced_message,
    build_shell_message,
)
from bench.server import Server

API = "/api/v1"
WAIT_SECONDS = 50
CONFIG = """provider = "bench"

[providers.bench]
kind = "chat_completions"
base_url = "{url}"
model = "bench"
api_key = "bench-api-key"
"""


class Santi(Server):
    name = "santi"
    program: tuple[Path | str, ...] = (SANTI_BIN / "santi-api",)
    config = CONFIG

    async def start_processes(self) -> None:
        # The expected state of every acknowledged receipt, by inbox id, or "any".
        self.expected_states: dict[str, str] = {}
        (self.directory / "santi.toml").write_text(self.config.format(url=self.model_url))
        self.spawn_process(*self.program, "up", SANTI_LISTEN_PORT="0")
        self.pid = self._processes[0].pid
        # A copy's first boot reads the whole estate.
        self.port = await wait_until(
            self._read_announced_port, "santi to listen", timeout_seconds=600, timed=True
        )
        self.zone = await self.add_zone("bench")

    def build_environment(self) -> dict[str, str]:
        witness_root = os.environ.get("SANTI_WITNESS_ROOT", "")
        variables = {"SANTI_HOME": str(self.directory), "SANTI_WITNESS_ROOT": witness_root}
        return super().build_environment() | variables

    async def _read_announced_port(self) -> int | None:
        self.check_alive()
        port_match = re.search(r"listening on http://127\.0\.0\.1:(\d+)\s", self.log.read_text())
        return int(port_match[1]) if port_match else None

    async def add_zone(self, name: str) -> Zone:
        """Derive the token from `name`, so that a restarted server can register it again."""
        token = f"{name}-benchmark-token"
        digest = hashlib.sha256(token.encode()).hexdigest()
        await self.request_once(
            "POST", "/downstreams", {"id": name, "prefix": f"{name}:", "digest": digest}
        )
        return Zone(name, f"Authorization: Bearer {token}\r\n")

    async def request_once(self, method: str, path: str, body: object = None) -> Any:
        """Send one operator request on a new connection."""
        connection = await Connection().open(self.port)
        try:
            return await connection.request(method, API + path, body, "")
        finally:
            connection.close()

    async def create_conversation(self) -> Conversation:
        connection = await self.connect()
        created = await connection.post(f"{API}/strands")
        return Conversation(self, connection, f"{API}/strands/{created['strand']['id']}")

    async def create_downstream_client(self, zone: Zone | None = None) -> DownstreamClient:
        zone = zone or self.zone
        return DownstreamClient(self, await self.connect(), f"{zone.name}:{uuid4().hex}", zone)

    def count_shell_calls(self) -> int:
        return len((self.directory / "execution" / "calls").read_text().splitlines())

    async def is_sleep_running(self) -> bool:
        """Return whether the `sleep` command of `Mode.SHELL` is running."""
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                if process.name() == "sleep":
                    return True
        return False

    async def verify_storage(self) -> None:
        """Send SIGKILL, then check that the estate contains every acknowledged receipt."""
        self.kill()
        lines = "".join(f"{inbox} {state}\n" for inbox, state in self.expected_states.items())
        await self.run_estate_command("verify", stdin=lines)

    async def run_estate_command(self, *arguments: str, stdin: str = "") -> None:
        """Run a `bench.estate_commands` command on this server's estate. It must be stopped."""
        command = (SANTI_BIN / "python", "-m", "bench.estate_commands", self.directory, *arguments)
        process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stderr=PIPE, cwd=ROOT)
        try:
            _, stderr = await process.communicate(stdin.encode())
        finally:
            if process.returncode is None:
                process.kill()
        check(process.returncode == 0, stderr.decode()[-2000:])


@dataclass(frozen=True)
class Zone:
    name: str
    bearer: str


@dataclass
class Conversation:
    """An operator client for one strand."""

    server: Santi
    connection: Connection
    path: str

    async def run_turn(self) -> None:
        await self._request_reply(build_message(Mode.INSTANT))

    async def run_shell_turn(self) -> None:
        await self._request_reply(build_shell_message())

    async def delegate_tasks(self, child_count: int) -> None:
        await self._request_reply(build_delegation_message("task", child_count))

    async def _request_reply(self, text: str) -> None:
        response = await self.send_text(text, "completed", wait_seconds=WAIT_SECONDS)
        if response["reply"] != REPLY:
            raise CheckFailed(f"santi returned an unexpected reply: {response}")

    async def stream_reply(self, mode: Mode = Mode.BURST) -> None:
        await self._send(mode, "completed", wait_seconds=WAIT_SECONDS)

    async def stream_paced_reply(self, delta_count: int, deltas_per_second: int) -> None:
        text = build_paced_message(delta_count, deltas_per_second)
        await self.send_text(text, "completed", wait_seconds=WAIT_SECONDS)

    async def subscribe_to_events(self, marker: bytes = DELTA_MARKER) -> Subscriber:
        return await self.server.subscribe(f"{self.path}/events", marker)

    async def start_turn(self, mode: Mode) -> str:
        """Start a turn that the caller will stop, and return its id."""
        response = await self._send(mode, "stopped")
        return str(response["turn"]["id"])

    async def stop_turn(self, turn: str) -> None:
        response = await self.connection.post(f"{API}/turns/{turn}/stop")
        check(response["accepted"] and response["settled"], f"the turn did not stop: {response}")

    async def _send(self, mode: Mode, expected_state: str, **fields: object) -> Any:
        return await self.send_text(build_message(mode), expected_state, **fields)

    async def send_text(self, text: str, expected_state: str, **fields: object) -> Any:
        body = {"content": [{"type": "text", "text": text}], "request": uuid4().hex}
        response = await self.connection.post(f"{self.path}/send", body | fields)
        self.server.expected_states[response["receipt"]["inbox_id"]] = expected_state
        return response


@dataclass
class DownstreamClient:
    """A downstream client for one label."""

    server: Santi
    connection: Connection
    label: str
    zone: Zone

    async def run_turn(self) -> None:
        path, item = f"{API}/ingest?wait_seconds={WAIT_SECONDS}", self._build_item(Mode.INSTANT)
        self._check_completed(await self.connection.post(path, item, self.zone.bearer))

    async def run_turn_in_two_requests(self) -> None:
        inbox = await self.ingest_message()
        path = f"{API}/receipts/{inbox}?wait_seconds={WAIT_SECONDS}"
        self._check_completed(await self.connection.get(path, self.zone.bearer))

    def _check_completed(self, receipt: Any) -> None:
        if receipt["reply"] != REPLY:
            raise CheckFailed(f"a receipt did not complete: {receipt}")
        self.server.expected_states[receipt["inbox"]] = "completed"

    async def ingest_message(self, mode: Mode = Mode.INSTANT) -> str:
        bearer = self.zone.bearer
        inbox: str = (await self.connection.post(f"{API}/ingest", self._build_item(mode), bearer))[
            "inbox"
        ]
        self.server.expected_states[inbox] = "any"
        return inbox

    async def ingest_batch(self, size: int) -> int:
        """Return the number of accepted items. Those over the pending limit are rejected."""
        item = self._build_item(Mode.INSTANT)
        body = {"items": [item | {"request": f"{item['request']}-{n}"} for n in range(size)]}
        response = await self.connection.post(f"{API}/ingest/batch", body, self.zone.bearer)
        accepted = {
            result["inbox"]: "any" for result in response["results"] if "error" not in result
        }
        self.server.expected_states |= accepted
        return len(accepted)

    def _build_item(self, mode: Mode) -> dict[str, str]:
        text, request = build_message(mode), uuid4().hex
        return {"soul": "soul_default", "label": self.label, "text": text, "request": request}
