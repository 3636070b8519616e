"""Time each operation separately, to find those that are slow or block the event loop."""

import shutil
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

from bench import ROOT
from bench.context import BenchmarkContext
from bench.figures import Figure, at_most
from bench.scenarios.large import create_large_estate_copy, time_search
from bench.survey import bridges, commands, extreme_inputs, lists, mail, programs, routes, tools
from bench.survey.timing_client import (
    BLOCKED_CPU_LABEL,
    BLOCKED_LABEL,
    InstrumentedSanti,
    TimingClient,
)

_MAX_ITERATION_MS = 20
_SCALE = 10
_SCALABLE_CASES = (*tools.ALL, *lists.ALL, *bridges.ALL)


async def run_scenario(context: BenchmarkContext) -> list[Figure]:
    """Every route, command, tool and bridge, and large inputs: durations and loop blocking."""
    figures: dict[str, Figure] = {}
    homes: dict[str, Path | None] = {"empty": None}
    if context.options.large or context.options.quick:
        homes["large"] = await create_large_estate_copy(context)
    else:
        print("Skipping the large estate. Add it with --large HOME.\n")
    if slow_home := create_slow_disk_home(context):
        homes["10 ms fsync"] = slow_home
    for setting, home in homes.items():
        async with open_timing_client(context, setting, figures, home) as timer:
            if setting == "large":  # Build the index now, or idle indexing would skew the timings.
                await time_search(timer.server, "rare", 1)
            for _ in context.runs:
                await routes.time_all(timer)
                await mail.time_all(timer)
            await routes.check_coverage(timer)
            if home is not None and home == slow_home:
                for time_tools in tools.ALL:
                    await time_tools(timer)
                continue
            await commands.time_all(timer)
            for scale in (1, _SCALE):
                for time_case in _SCALABLE_CASES:
                    await time_case(replace(timer, scale=scale))
    for run_case in (*extreme_inputs.ALL, *programs.ALL):
        async with open_timing_client(context, "empty", figures) as timer:
            # The first turn loads the provider's client.
            await timer.create_strand()
            await timer.run_turn("Hello.")
            await run_case(context, timer)
    return rank_figures(list(figures.values()))


@asynccontextmanager
async def open_timing_client(
    context: BenchmarkContext, setting: str, figures: dict[str, Figure], home: Path | None = None
) -> AsyncIterator[TimingClient]:
    async with context.run_server(InstrumentedSanti, home) as server:
        yield TimingClient(server, await server.connect(), setting, figures)


def create_slow_disk_home(context: BenchmarkContext) -> Path | None:
    if not (compiler := shutil.which("cc")):
        print("Skipping the slow disk, because there is no C compiler.\n")
        return None
    home = context.directory / "slow"
    home.mkdir()
    source = ROOT / "bench" / "survey" / "slow_sync.c"
    subprocess.run([compiler, "-shared", "-fPIC", "-o", home / "preload.so", source], check=True)
    return home


def rank_figures(figures: list[Figure]) -> list[Figure]:
    """Sort slowest first, then append those whose longest loop iteration exceeds the limit."""
    blocking_figures = [
        Figure(
            f"Loop blocked by: {figure.name}",
            at_most(_MAX_ITERATION_MS),
            {
                "santi": [max(figure.samples[BLOCKED_LABEL])],
                "each time": figure.samples[BLOCKED_LABEL],
                BLOCKED_CPU_LABEL: figure.samples[BLOCKED_CPU_LABEL],
            },
        )
        for figure in figures
        if max(figure.samples.get(BLOCKED_LABEL, [0])) > _MAX_ITERATION_MS
    ]
    return [
        figure
        for group in (figures, blocking_figures)
        for figure in sorted(group, key=lambda figure: -median(figure.samples["santi"]))
    ]
