"""Restate's server with its default settings, and a Python service behind it."""

import json
import os
from dataclasses import dataclass
from functools import partial
from uuid import uuid4

from bench import PEERS_VENV
from bench.checks import CheckFailed, check, wait_until
from bench.client import Connection, Subscriber
from bench.model_script import (
    REPLY,
    Mode,
    build_message,
    build_paced_message,
    build_shell_message,
)
from bench.server import Server, find_free_port

BINARY = "restate/node_modules/@restatedev/restate-server-linux-*/bin/restate-server"


@dataclass
class Conversation:
    server: Server
    connection: Connection
    path: str
    events_port: int
    turn_count: int = 0
    call_count: int = 0
    accept_count: int = 0

    async def run_turn(self) -> None:
        await self._request_reply(build_message(Mode.INSTANT))

    async def run_shell_turn(self) -> None:
        await self._request_reply(build_shell_message())
        self.call_count += 1

    async def stream_paced_reply(self, delta_count: int, deltas_per_second: int) -> None:
        await self._invoke_handler("turn", build_paced_message(delta_count, deltas_per_second))
        self.turn_count += 1

    async def subscribe_to_events(self, marker: bytes) -> Subscriber:
        path = f"/events/{self.path.rpartition('/')[2]}"
        return await self.server.subscribe(path, marker, port=self.events_port)

    async def ingest_message(self, mode: Mode = Mode.INSTANT) -> None:
        await self._invoke_handler("turn/send", build_message(mode))
        self.accept_count += 1

    async def _request_reply(self, text: str) -> None:
        reply = await self._invoke_handler("turn", text)
        check(reply == REPLY, "restate returned an unexpected reply")
        self.turn_count += 1

    async def _invoke_handler(self, handler: str, text: str) -> object:
        key = f"Idempotency-Key: {uuid4().hex}\r\n"
        return await self.connection.post(f"{self.path}/{handler}", text, key)


@dataclass(frozen=True)
class Service:
    name: str
    port: int
    events_port: int = 0


class Restate(Server):
    name = "restate"

    async def start_processes(self) -> None:
        self._conversations: list[Conversation] = []
        self.port, self._admin_port = find_free_port(), find_free_port()
        self._services = self.spawn_services()
        self.spawn_process(
            next(PEERS_VENV.glob(BINARY)),
            RESTATE_DISABLE_TELEMETRY="true",
            RESTATE_LISTEN_MODE="tcp",
            RESTATE_BIND_IP="127.0.0.1",
            RESTATE_ADVERTISED_HOST="127.0.0.1",
            RESTATE_BIND_PORT=str(find_free_port()),
            RESTATE_INGRESS__BIND_PORT=str(self.port),
            RESTATE_ADMIN__BIND_PORT=str(self._admin_port),
        )
        for port in (*(each.port for each in self._services), self._admin_port, self.port):
            await self.wait_for_port(port)
        for service in self._services:
            await wait_until(partial(self._register, service), "restate to register the service")
        # Every partition must have elected its leader before anything is timed.
        connection = await self.connect()
        for key in range(100):
            await connection.post(f"/{self._services[0].name}/ready-{key}/length")

    def spawn_services(self) -> list[Service]:
        service = Service("Conversation", find_free_port())
        self.spawn_module("bench.peers.restate_service", str(service.port))
        return [service]

    def count_shell_calls(self) -> int:
        return len((self.directory / "calls").read_text().splitlines())

    async def _register(self, service: Service) -> bool:
        self.check_alive()
        try:
            admin = await self.connect(self._admin_port)
            await admin.post("/deployments", {"uri": f"http://127.0.0.1:{service.port}"})
            await (await self.connect()).post(f"/{service.name}/ready/length")
        except CheckFailed:
            return False
        return True

    async def create_conversation(self) -> Conversation:
        service = self._services[len(self._conversations) % len(self._services)]
        path = f"/{service.name}/{uuid4().hex}"
        conversation = Conversation(self, await self.connect(), path, service.events_port)
        self._conversations.append(conversation)
        return conversation

    # Restate does not distinguish operators from downstreams.
    create_downstream_client = create_conversation

    async def verify_storage(self) -> None:
        # After unawaited sends, a `length` call would block until the backlog is processed.
        if not any(conversation.accept_count for conversation in self._conversations):
            await self._verify_lengths()
        expected_count = sum(
            conversation.turn_count + conversation.accept_count
            for conversation in self._conversations
        )
        admin = await self.connect(self._admin_port)
        query = "select count(*) as n from sys_invocation_status where target_handler_name = 'turn'"
        response = await admin.post("/query", {"query": query}, "Accept: application/json\r\n")
        check(
            response["rows"] == [{"n": expected_count}],
            f"restate accepted {expected_count}, has {json.dumps(response)}",
        )

    async def _verify_lengths(self) -> None:
        connection = await self.connect()
        for conversation in self._conversations:
            stored = await connection.post(f"{conversation.path}/length")
            expected_count = 2 * (conversation.turn_count + conversation.call_count)
            check(stored == expected_count, f"restate has {stored} of {expected_count} messages")


class StreamingRestate(Restate):
    def spawn_services(self) -> list[Service]:
        services = [
            Service(f"Conversation{index}", find_free_port(), find_free_port())
            for index in range(os.cpu_count() or 1)
        ]
        for service in services:
            arguments = service.name, str(service.port), str(service.events_port)
            self.spawn_module("bench.peers.restate_streaming_service", *arguments)
        return services
