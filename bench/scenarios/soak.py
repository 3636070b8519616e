"""A long run of all workloads concurrently, at a low rate.

In the first half the server is restarted, alternately by SIGKILL and SIGTERM. The second half uses
one server, whose idle resource usage is measured after a warm-up and again at the end.
"""

import asyncio
import re
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path

import psutil

from bench.checks import check, wait_until
from bench.contenders.santi import Santi
from bench.context import BenchmarkContext
from bench.figures import Figure, format_table
from bench.mail_corpus import PROJECT, READER
from bench.scenarios.leaks import measure_resources
from bench.soak_workload import LAST_LINE, SoakWorkload

SECONDS = 1200
_RESTART_INTERVAL_SECONDS = 30
_IDLE_THREAD_SECONDS = 10  # trio's timeout for an idle worker thread.
_MEMORY_GROWTH = 1.1
_EXPECTED_FILES = re.compile(
    r"db(-lock|-owner|-address|-mark-[\w-]+)?|sudo|"
    r"jobs/stamp_\w+/((spec|state|result)\.json|std(out|err)\.log)"
)


async def run_scenario(context: BenchmarkContext) -> list[Figure]:
    """Every workload with reloads, copies and restarts, checked for loss and leaks."""
    half_seconds = context.options.seconds / 2
    workload = SoakWorkload(await context.start(Santi))
    await workload.set_up_project()
    async with asyncio.TaskGroup() as group:
        restarts = group.create_task(restart_periodically(context, workload, half_seconds))
        await run_workload(workload, half_seconds)
    restarts_end_time = datetime.now(UTC)
    await workload.trees.fill_sandbox_cache()
    await run_workload(workload, half_seconds / 4)
    before = await measure_idle_resources(context, workload)
    await run_workload(workload, half_seconds * 3 / 4)
    after = await measure_idle_resources(context, workload)

    counts = {f"Steps: {name}": count for name, count in workload.steps.items()}
    # Each copy leaves empty marker files, which the server deletes in bulk, so no limit applies.
    counts["Marker files from copies"] = len(
        list(workload.server.directory.glob("runtime/db-mark-*"))
    )
    counts["Restarts"] = restarts.result()
    counts["Reloads that changed a setting"] = workload.applied_reload_count
    check(workload.applied_reload_count, "no reload changed a setting")
    counts |= await workload.trees.check_trees()
    counts["Turns that a restart interrupted"] = await check_failed_turns(
        workload, restarts_end_time
    )
    figures = [Figure(name, None, {"santi": [count]}) for name, count in counts.items()]
    figures += [
        Figure(name, None, {"santi": [usage], "before": [before[name]]})
        for name, usage in after.items()
    ]
    await check_side_effects(workload)
    await check_events(workload)
    check_files(workload.server)
    workload.server.expected_states = workload.expected_states
    await workload.server.verify_storage()
    for name, usage in after.items():
        allowed = before[name] * (_MEMORY_GROWTH if name.startswith("Memory") else 1)
        check(usage <= allowed, f"{name} grew:\n{format_table(figures)}")
    return figures


async def run_workload(workload: SoakWorkload, seconds: float) -> None:
    deadline = time.monotonic() + seconds

    async def repeat_step(step: Callable[[], Awaitable[None]], pause_seconds: float) -> None:
        while (start_time := time.monotonic()) < deadline:
            await step()
            workload.steps[step.__name__] += 1
            # Checking a copy slows as the estate grows, so limit it to 1/9 of the time.
            is_copy = step in (workload.copy_estate, workload.copy_estate_slowly)
            backoff_seconds = 8 * (time.monotonic() - start_time) if is_copy else 0
            await asyncio.sleep(min(pause_seconds + backoff_seconds, deadline - time.monotonic()))

    async with asyncio.TaskGroup() as group:
        for step, pause_seconds in workload.get_step_intervals().items():
            group.create_task(repeat_step(step, pause_seconds))


async def restart_periodically(
    context: BenchmarkContext, workload: SoakWorkload, seconds: float
) -> int:
    count, start_time = max(2, int(seconds / _RESTART_INTERVAL_SECONDS)), time.monotonic()
    for number in range(count):
        await asyncio.sleep(start_time + seconds * (number + 0.8) / count - time.monotonic())
        old_server = workload.server
        # Only the server is signalled: the next server must recover its jobs and commands.
        process = psutil.Process(old_server.pid)
        process.send_signal(signal.SIGTERM if number % 2 else signal.SIGKILL)
        await asyncio.to_thread(process.wait, 60)
        check_log(old_server)
        workload.server = await context.start(Santi, old_server.directory)
    return count


async def measure_idle_resources(
    context: BenchmarkContext, workload: SoakWorkload
) -> dict[str, float]:
    async def is_idle() -> bool:
        jobs = await workload.send_request("GET", "/jobs?all=true")
        running = (await workload.send_request("GET", "/status"))["turns"]
        return not running and all(job.get("finished") for job in jobs)

    await wait_until(is_idle, "turns and jobs to end")
    await workload.reload_settings()  # Closes the idle provider connections, whose count varies.
    await asyncio.sleep(_IDLE_THREAD_SECONDS)
    usage = await measure_resources(workload.server)
    return usage | {"Threads": psutil.Process(workload.server.pid).num_threads()}


async def check_failed_turns(workload: SoakWorkload, restarts_end_time: datetime) -> int:
    """Only a restart may fail a turn, so a reload may not. Return the number of failed turns."""
    turns = await workload.send_request("GET", "/turns?failed=true&limit=1000")
    for turn in turns:
        is_during_restarts = datetime.fromisoformat(turn["time"]) < restarts_end_time
        is_interrupted = turn["error_code"] == "runtime.turn.interrupted"
        check(
            is_during_restarts and (is_interrupted or "The server went down" in turn["error"]),
            f"a turn failed without a restart: {turn}",
        )
    return len(turns)


async def check_side_effects(workload: SoakWorkload) -> None:
    home = workload.server.directory / "execution"
    check(not (home / "unconfined").exists(), "a command read santi.toml, despite the sandbox")
    *edits, last_line = read_lines(home / "edits")
    check(last_line == LAST_LINE, f"the edited file ends with {last_line!r}")
    subjects: list[str] = []
    while True:
        body = {"project_id": PROJECT, "recipient": READER}
        response = (await workload.send_request("POST", "/mail/fetch", body))["axi"]
        check(response["ok"], f"mail fetch was rejected: {response}")
        if isinstance(response["messages"], str):  # An empty result is a string, not a list.
            break
        subjects += [message["subject"] for message in response["messages"]]
    for name, observed, expected_states in (
        ("commands", read_lines(home / "commands"), workload.confirmed_markers["commands"]),
        ("edits", edits, workload.confirmed_markers["edits"]),
        ("child commands", read_lines(home / "child-commands"), workload.trees.confirmed_markers),
        ("jobs", read_lines(home / "jobs"), set(read_lines(home / "accepted"))),
        ("mail messages", subjects, workload.confirmed_markers["mail messages"]),
    ):
        check(expected_states, f"no {name} were acknowledged")
        check_exactly_once(name, Counter(observed), expected_states)


async def check_events(workload: SoakWorkload) -> None:
    cursor = -1
    while cursor != workload.cursor:
        cursor = workload.cursor
        await workload.consume_events()
    turns = set()
    for inbox in workload.ingested:
        receipt = await workload.send_request("GET", f"/receipts/{inbox}")
        check(receipt["state"] in ("completed", "turn_failed"), f"left unsettled: {receipt}")
        if receipt["state"] == "completed":
            turns.add(receipt["transitions"][-1]["turn"])
    check_exactly_once("events", workload.events, turns)


def check_exactly_once(name: str, observed: Counter[str], expected_states: set[str]) -> None:
    duplicates = [marker for marker, count in observed.items() if count > 1]
    check(not duplicates, f"{name} were duplicated: {duplicates[:10]}")
    lost = sorted(expected_states - observed.keys())
    check(not lost, f"{len(lost)} {name} were lost: {lost[:10]}")


def check_files(server: Santi) -> None:
    check_log(server)
    runtime = server.directory / "runtime"
    files = (str(path.relative_to(runtime)) for path in runtime.rglob("*") if not path.is_dir())
    unexpected_files = [name for name in files if not _EXPECTED_FILES.fullmatch(name)]
    check(
        not unexpected_files, f"{len(unexpected_files)} unexpected files: {unexpected_files[:20]}"
    )


def check_log(server: Santi) -> None:
    _, found, rest = server.log.read_text().partition("Traceback")
    check(not found, f"the server logged a traceback: {rest[:3000]}")


def read_lines(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
