"""The memory of an idle server, and the duration of one CLI command.

Memory is read after one turn, so that whatever a contender loads lazily is counted. santi's
turn is priced and uses TLS, and its transcript is indexed before the reading.
"""

import asyncio
import subprocess
import time
from pathlib import Path
from statistics import median

from bench import SANTI_BIN
from bench.checks import check
from bench.contenders.agents import Agents
from bench.contenders.priced_santi import PricedSanti
from bench.contenders.restate import Restate
from bench.contenders.santi import Santi
from bench.context import BenchmarkContext
from bench.figures import Figure, at_most
from bench.scenarios.large import wait_for_idle_indexing

COMMANDS: dict[str, list[str | Path]] = {
    "santi": [SANTI_BIN / "santi", "strand", "list"],
    "python -c pass": [SANTI_BIN / "python", "-c", "pass"],
}


async def run_scenario(context: BenchmarkContext) -> list[Figure]:
    """Idle memory, and `santi strand list` against Python's start-up."""
    memory = Figure("Idle memory after a priced turn, MiB resident", at_most(90))
    command = Figure("`santi strand list`, ms", at_most(2.5, "python -c pass"))
    _, *peers = context.select_contenders(Restate, Agents)
    for _ in context.runs:
        async with context.run_server(PricedSanti) as santi:
            await (await santi.create_conversation()).run_turn()
            [usage] = await santi.request_once("GET", "/usage")
            check(bool(usage["tokens"]["cost_usd"]), f"the turn has no cost: {usage}")
            await wait_for_idle_indexing(santi)
            memory.add(santi.name, santi.measure_resident_mib())
            time_commands(santi, command, context.select_size(10, quick=2))
            await santi.verify_storage()
        for peer_class in peers:
            async with context.run_server(peer_class) as peer:
                await (await peer.create_conversation()).run_turn()
                await asyncio.sleep(context.options.ramp_seconds)
                memory.add(peer.name, peer.measure_resident_mib())
                await peer.verify_storage()
    return [memory, command]


def time_commands(server: Santi, figure: Figure, repeat_count: int) -> None:
    environment = server.build_environment() | {"SANTI_API_URL": f"http://127.0.0.1:{server.port}"}
    durations_ms: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for _ in range(repeat_count + 1):
        for name, command in COMMANDS.items():
            start_time = time.monotonic()
            subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
            durations_ms[name].append((time.monotonic() - start_time) * 1000)
    for name, values in durations_ms.items():
        # The first run may have compiled bytecode.
        figure.add(name, median(values[1:]))
