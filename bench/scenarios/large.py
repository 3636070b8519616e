"""An estate of 1,000,000 messages over 100,000 strands, compared with an empty one.

Generating it takes minutes, so `--large HOME` caches it. Scenarios use a copy that has booted once.
"""

import shutil
import time
from pathlib import Path

import psutil

from bench import ROOT, SANTI_BIN
from bench.checks import check, wait_until
from bench.contenders.santi import Santi
from bench.context import BenchmarkContext
from bench.figures import Figure, at_least, at_most
from bench.load import CLIENTS
from bench.scenarios.copies import run_checked, run_copy_trial
from bench.server import MIB

_TEXT_BYTES_PER_STRAND = 10_000
_QUIET_SECONDS = 3  # Longer than the delay before the server starts indexing.


async def run_scenario(context: BenchmarkContext) -> list[Figure]:
    """Start-up, memory, file size, turns a second and search on the large estate."""
    ready = Figure("Start to ready, s", at_most(1.5))
    memory = Figure("Private memory, MiB", at_most(120))
    size = Figure("File size over its text, while served", at_most(3))
    turns = Figure(f"Durable turns/s, {CLIENTS} strands", at_least(0.85, "empty estate"))
    home = await create_large_estate_copy(context)
    async with context.run_server(Santi, home):
        text_bytes = get_strand_count(context) * _TEXT_BYTES_PER_STRAND
        size.add("santi", (home / "runtime" / "db").stat().st_size / text_bytes)
    for _ in context.runs:
        start_time = time.monotonic()
        async with context.run_server(Santi, home) as server:
            ready.add("santi", time.monotonic() - start_time)
            turns.add("santi", await measure_turn_rate(context, server))
            memory.add("santi", measure_private_mib(server))
            await server.verify_storage()
        async with context.run_server(Santi) as server:
            turns.add("empty estate", await measure_turn_rate(context, server))
    return [ready, memory, size, turns, *await measure_search(context, home)]


async def measure_search(context: BenchmarkContext, home: Path) -> list[Figure]:
    """Each run times the first searches after a boot's idle indexing, and then a rebuild."""
    strand_count = get_strand_count(context)
    hit_counts = {"rare": 1, "common": strand_count, "ubiquitous": 5 * strand_count}
    searches = {
        word: Figure(f"First search, for a word in {count:,} of the messages, ms", at_most(200))
        for word, count in hit_counts.items()
    }
    memory = Figure("Private memory after idle indexing, MiB", at_most(90))
    rebuild = Figure("A search that rebuilds the index, s")
    for _ in context.runs:
        async with context.run_server(Santi, home) as server:
            await wait_for_idle_indexing(server)
            memory.add("santi", measure_private_mib(server))
            for word, count in hit_counts.items():
                searches[word].add("santi", 1000 * await time_search(server, word, count))
            shutil.rmtree(home / "search")
            rebuild.add("santi", await time_search(server, "rare", 1))
    return [*searches.values(), memory, rebuild]


async def wait_for_idle_indexing(server: Santi) -> None:
    """Observe CPU use, since a search would do the remaining indexing itself."""

    async def is_caught_up() -> bool:
        has_index = (server.directory / "search" / "transcripts.sqlite").exists()
        return await server.cpu_percent(_QUIET_SECONDS) < 1 and has_index

    await wait_until(is_caught_up, "the transcript index to catch up", timeout_seconds=600)


async def time_search(server: Santi, word: str, expected_total: int) -> float:
    start_time = time.monotonic()
    # `wait_seconds` keeps each request of a rebuild under the client's timeout.
    path = f"/search?query={word}&wait_seconds=10"
    while "indexing_percent" in (response := await server.request_once("GET", path)):
        pass
    total = response["total"]
    duration_seconds = time.monotonic() - start_time
    check(
        total == expected_total,
        f"{word!r} has {total} hits, not {expected_total}. If `--large` is old, delete it.",
    )
    return duration_seconds


def measure_private_mib(server: Santi) -> float:
    memory_info = psutil.Process(server.pid).memory_info()
    return float(memory_info.rss - memory_info.shared) / MIB


async def run_slow_copy(context: BenchmarkContext) -> list[Figure]:
    """One live copy of the large estate, slowed to take a minute."""
    home = await create_large_estate_copy(context)
    async with context.run_server(Santi, home) as server:
        kib_per_second = (
            (home / "runtime" / "db").stat().st_size // 1024 // context.select_size(60, quick=2)
        )
        count = await run_copy_trial(
            context, server, f'rsync -a --bwlimit={kib_per_second} runtime "$1"'
        )
    accepts = Figure("Accepts during the copy, with none rejected", at_least(1))
    accepts.add("santi", count)
    return [accepts]


def get_strand_count(context: BenchmarkContext) -> int:
    return context.select_size(100_000, quick=200)


async def create_large_estate_copy(context: BenchmarkContext) -> Path:
    home = context.directory / "large"
    cached_home = None if context.options.quick else context.options.large
    unstarted = Santi(home)
    if cached_home is None or not (cached_home / "runtime").exists():
        arguments = (cached_home or home, str(get_strand_count(context)))
        await run_checked(
            unstarted, ROOT, SANTI_BIN / "python", "-m", "bench.large_estate", *arguments
        )
    if cached_home:
        home.mkdir()
        await run_checked(unstarted, home, "cp", "-a", cached_home / "runtime", ".")
    return home


async def measure_turn_rate(context: BenchmarkContext, server: Santi) -> float:
    clients = [await server.create_conversation() for _ in range(CLIENTS)]
    return await context.measure_rate([client.run_turn for client in clients])
