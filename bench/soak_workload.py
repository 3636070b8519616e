"""The soak workload. Its clients retry across restarts and record every acknowledgement."""

import asyncio
import shutil
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from typing import Any
from uuid import uuid4

from bench import SANTI_BIN
from bench.checks import CheckFailed, check, wait_until
from bench.client import Connection
from bench.contenders.santi import API, WAIT_SECONDS, Santi
from bench.mail_corpus import PROJECT, READER, SENDER
from bench.model_script import Mode, build_message, build_tool_call_message
from bench.scenarios.copies import run_checked
from bench.soak_trees import TreeWorkload

_TURNS_PER_STRAND = 30
_LABEL_COUNT = 200
_SLOW_COPY_SECONDS = 8
LAST_LINE = "END"  # Of the file `edits`. Each edit inserts a marker before it.
_OUTAGE_ERRORS = ("closed the connection", "returned 503")


class SoakWorkload:
    def __init__(self, server: Santi) -> None:
        self.server = server  # Replaced at each restart.
        self.expected_states: dict[str, str] = {}
        self.ingested: list[str] = []
        self.events: Counter[str] = Counter()
        self.cursor = 0
        # The unique markers of the calls whose effects were confirmed, by category.
        self.confirmed_markers: defaultdict[str, set[str]] = defaultdict(set)
        self.trees = TreeWorkload(self.send_request, self.expected_states)
        self.applied_reload_count = 0
        self.steps: Counter[str] = Counter()
        self._strand_paths: dict[str, str] = {}

    def get_step_intervals(self) -> dict[Callable[[], Awaitable[None]], float]:
        """Map each step to the seconds between two runs of it."""
        return {
            self.run_turn: 0.05,
            self.run_shell: 0.25,
            self.edit_file: 0.25,
            self.stop_turn: 0.25,
            self.trees.delegate_tasks: 1,
            self.trees.stop_tree: 1,
            self.reload_settings: 1,
            self.ingest_message: 0.1,
            self.consume_events: 0.1,
            self.create_job: 2,
            self.send_mail: 0.5,
            self.copy_estate: 15,
            self.copy_estate_slowly: 15,
        }

    async def set_up_project(self) -> None:
        await self.send_request("POST", "/mail/setup", {"project_id": PROJECT})
        for address in (SENDER, READER):
            await self.send_request(
                "POST", "/mail/register", {"project_id": PROJECT, "address": address}
            )
        await self._create_strand("reader")
        (self.server.directory / "execution").mkdir(exist_ok=True)
        (self.server.directory / "execution" / "edits").write_text(f"{LAST_LINE}\n")

    async def run_turn(self) -> None:
        await self._send("run_turn", build_message(Mode.INSTANT), WAIT_SECONDS)

    async def run_shell(self) -> None:
        marker = uuid4().hex
        # The sandbox denies the config file, so `unconfined` is never created.
        probe = f"cat {self.server.directory}/santi.toml && echo {marker} >> unconfined"
        call = ("shell", {"command": f"echo {marker} >> commands; {probe}; sleep 0.2"})
        await self._call_tool("run_shell", call, "commands", marker)

    async def edit_file(self) -> None:
        marker = uuid4().hex
        arguments = {"path": "edits", "old_text": LAST_LINE, "new_text": f"{marker}\n{LAST_LINE}"}
        await self._call_tool("edit_file", ("edit_file", arguments), "edits", marker)

    async def reload_settings(self) -> None:
        """Change the API key, which replaces the provider client under the running turns."""
        config = self.server.config.format(url=self.server.model_url)
        new_path = self.server.directory / "santi.toml.new"
        new_path.write_text(config.replace("bench-api-key", uuid4().hex))
        new_path.replace(self.server.directory / "santi.toml")
        # A restart between the write and the request leaves nothing to change.
        self.applied_reload_count += bool((await self.send_request("POST", "/reload"))["changed"])

    async def create_job(self) -> None:
        marker = uuid4().hex
        # A server that is shutting down may reject the job, so the shell records its acceptance.
        create = f"santi job create soak 'echo {marker} >> jobs; sleep 1'"
        call = ("shell", {"command": f"{create} && echo {marker} >> accepted"})
        await self._send("create_job", build_tool_call_message(call), WAIT_SECONDS)

    async def send_mail(self) -> None:
        marker = uuid4().hex
        call = ("sandesh_send", {"to": [READER], "subject": marker})
        await self._call_tool("send_mail", call, "mail messages", marker)

    async def stop_turn(self) -> None:
        mode = Mode.HANG if self.steps["stop_turn"] % 4 else Mode.SHELL
        await self._send("stop_turn", build_message(mode), 0)
        await asyncio.sleep(0.05)
        # By strand, since a server that is shutting down accepts the message and starts no turn.
        await self.send_request("POST", f"{self._strand_paths['stop_turn']}/stop")

    async def ingest_message(self) -> None:
        label = f"{self.server.zone.name}:{self.steps['ingest_message'] % _LABEL_COUNT}"
        item = {"soul": "soul_default", "label": label, "text": build_message(Mode.INSTANT)}
        response = await self.send_request(
            "POST", "/ingest", item | {"request": uuid4().hex}, self.server.zone.bearer
        )
        self.expected_states[response["inbox"]] = "kept"
        self.ingested.append(response["inbox"])

    async def consume_events(self) -> None:
        path = f"/turn-events?since={self.cursor}&wait_seconds=1"
        page = await self.send_request("GET", path, None, self.server.zone.bearer)
        check(page["cursor"] >= self.cursor, f"the cursor decreased from {self.cursor}: {page}")
        self.cursor = page["cursor"]
        self.events.update(event["turn"] for event in page["events"])

    async def copy_estate(self) -> None:
        # Status 1 means that a temporary file was deleted.
        await self._check_copy("copy", 'cp -a runtime "$0"; [ $? -le 1 ]')

    async def copy_estate_slowly(self) -> None:
        size_kib = (self.server.directory / "runtime" / "db").stat().st_size // 1024
        rsync = f'rsync -a --bwlimit={size_kib // _SLOW_COPY_SECONDS + 1} runtime "$0"'
        await self._check_copy("slow-copy", f"{rsync} || [ $? = 24 ]")  # 24: as for cp's 1.

    async def _check_copy(self, directory_name: str, command: str) -> None:
        """Run `command`, which copies ./runtime into $0, and validate the copy."""
        source = self.server.directory
        home = source.with_name(directory_name)
        home.mkdir()
        acknowledged = "".join(f"{inbox} kept\n" for inbox in self.expected_states)
        copy = Santi(home)
        await run_checked(copy, source, "sh", "-c", command, home)
        await run_checked(
            copy, home, SANTI_BIN / "santi-api", "--provider=offline", "doctor", "--deep"
        )
        await copy.run_estate_command("verify", stdin=acknowledged)
        shutil.rmtree(home)

    async def send_request(
        self, method: str, path: str, body: object = None, headers: str = ""
    ) -> Any:
        """Send a request, retrying for up to 120 s while the server is unavailable."""

        async def try_request() -> tuple[Any] | None:
            try:
                connection = await Connection().open(self.server.port)
            except OSError:
                return None
            try:
                return (await connection.request(method, API + path, body, headers),)
            except CheckFailed as failure:
                check(
                    any(error_text in str(failure) for error_text in _OUTAGE_ERRORS), str(failure)
                )
                return None
            finally:
                connection.close()

        return (
            await wait_until(try_request, f"a response to {method} {path}", timeout_seconds=120)
        )[0]

    async def _call_tool(
        self, step_name: str, call: tuple[str, object], category: str, marker: str
    ) -> None:
        response = await self._send(step_name, build_tool_call_message(call), WAIT_SECONDS)
        # A turn also completes after a crash left its call `not_dispatched`.
        receipt = await self.send_request("GET", f"/receipts/{response['receipt']['inbox_id']}")
        if any(effect["state"] == "confirmed" for effect in receipt["effects"]):
            self.confirmed_markers[category].add(marker)

    async def _send(self, step_name: str, text: str, wait_seconds: float) -> Any:
        if self.steps[step_name] % _TURNS_PER_STRAND == 0:
            await self._create_strand(step_name)
        body = {"content": [{"type": "text", "text": text}], "request": uuid4().hex}
        path = f"{self._strand_paths[step_name]}/send"
        response = await self.send_request("POST", path, body | {"wait_seconds": wait_seconds})
        receipt = response["receipt"]
        completed = receipt["state"] == "completed"
        self.expected_states[receipt["inbox_id"]] = "completed" if completed else "kept"
        return response

    async def _create_strand(self, step_name: str) -> None:
        path = f"/strands/{(await self.send_request('POST', '/strands'))['strand']['id']}"
        self._strand_paths[step_name] = path
        variables_by_step = {
            "send_mail": {"PROJECT": PROJECT, "ADDRESS": SENDER},
            "reader": {"PROJECT": PROJECT, "ADDRESS": READER, "AUTOSTART": "1"},
        }
        for name, value in variables_by_step.get(step_name, {}).items():
            await self.send_request(
                "POST", f"{path}/environment", {"name": f"SANDESH_{name}", "value": value}
            )
