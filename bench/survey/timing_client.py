"""A santi server that reports its longest loop iteration, and a client that records timings."""

import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from bench import ROOT, SANTI_BIN
from bench.checks import check
from bench.client import Connection
from bench.contenders.santi import API, CONFIG, WAIT_SECONDS, Santi
from bench.figures import Figure

BLOCKED_LABEL, BLOCKED_CPU_LABEL = "loop blocked", "on CPU"
HOOK_SECRET = "the-survey-webhook-secret"
_LONGEST_ITERATION = struct.Struct("dd")


class InstrumentedSanti(Santi):
    """If its directory contains `preload.so`, that library is loaded through LD_PRELOAD."""

    program = (SANTI_BIN / "python", "-m", "bench.survey.instrumented")
    config = CONFIG + (
        'context_tokens = 1_000_000\n[webhooks.github]\nallow = ["author"]\n'
        "[agents]\nmax_children = 100\n"
    )

    async def start_processes(self) -> None:
        (self.directory / "longest_iteration").write_bytes(bytes(_LONGEST_ITERATION.size))
        await super().start_processes()

    def build_environment(self) -> dict[str, str]:
        preload = self.directory / "preload.so"
        variables = {"PYTHONPATH": str(ROOT), "HOOK_SECRET": HOOK_SECRET}
        if preload.exists():
            variables["LD_PRELOAD"] = str(preload)
        return super().build_environment() | variables

    def pop_longest_iteration(self) -> tuple[float, ...]:
        with (self.directory / "longest_iteration").open("r+b", buffering=0) as file:
            longest = _LONGEST_ITERATION.unpack(file.read())
            file.seek(0)
            file.write(bytes(_LONGEST_ITERATION.size))
        return longest


@dataclass
class TimingClient:
    server: InstrumentedSanti
    connection: Connection
    setting: str
    figures: dict[str, Figure]
    ids: dict[str, Any] = field(default_factory=dict)  # Values for the placeholders in a path.
    scale: int = 1  # Multiplies the usual size of an input.

    @contextmanager
    def measure_duration(self, name: str, *, first_label: str = "") -> Iterator[None]:
        """With `first_label`, the first sample is a separate figure, as a median would hide it."""
        if (
            first_label
            and self._format_title(first_name := f"{name}: the first, {first_label}")
            not in self.figures
        ):
            name = first_name
        self.server.pop_longest_iteration()
        start_time = time.monotonic()
        yield
        figure = self.record_duration(name, time.monotonic() - start_time)
        for label, seconds in zip(
            (BLOCKED_LABEL, BLOCKED_CPU_LABEL), self.server.pop_longest_iteration(), strict=True
        ):
            figure.add(label, seconds * 1000)

    def record_duration(self, name: str, seconds: float) -> Figure:
        title = self._format_title(name)
        figure = self.figures.setdefault(title, Figure(title))
        figure.add("santi", seconds * 1000)
        return figure

    def _format_title(self, name: str) -> str:
        suffix = f", {self.scale}x the size" if self.scale > 1 else ""
        return f"{name} ({self.setting}{suffix}), ms"

    async def time_request(self, line: str, body: object = None, headers: str = "") -> Any:
        """Time a request such as `GET /souls/{soul_id}?limit=1`."""
        with self.measure_duration(line.partition("?")[0]):
            return await self.send_request(line, body, headers)

    async def send_request(self, line: str, body: object = None, headers: str = "") -> Any:
        method, path = line.format_map(self.ids).split()
        return await self.connection.request(method, API + path, body, headers)

    async def create_strand(self) -> str:
        strand: str = (await self.send_request("POST /strands"))["strand"]["id"]
        self.ids["strand_id"] = self.ids["strand"] = strand
        return strand

    async def send(self, text: str, wait_seconds: float = 0) -> Any:
        body = {"content": [{"type": "text", "text": text}], "wait_seconds": wait_seconds}
        return await self.send_request("POST /strands/{strand_id}/send", body)

    async def run_turn(self, text: str) -> Any:
        sent = await self.send(text, WAIT_SECONDS)
        check(sent["receipt"]["state"] == "completed", f"a turn failed: {sent['turn']}")
        return sent
