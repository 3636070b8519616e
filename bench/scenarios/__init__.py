"""The scenario registry. A scenario is an `async def run_scenario(context) -> list[Figure]`.

Its docstring is its line in `--help`. It raises if a check fails.
"""

from collections.abc import Awaitable, Callable

from bench.context import BenchmarkContext
from bench.figures import Figure
from bench.scenarios import (
    accepts,
    admission,
    backfill,
    caching,
    client_ingest,
    completions,
    copies,
    fanout,
    files,
    flood,
    idle,
    ingest,
    jobs,
    large,
    latency,
    leaks,
    mail,
    paced,
    receipts,
    sandbox,
    schedules,
    soak,
    stop,
    survey,
    trees,
    turns,
    wakeup,
)

SCENARIOS: dict[str, Callable[[BenchmarkContext], Awaitable[list[Figure]]]] = {
    "turns": turns.run_scenario,
    "shell-turns": turns.run_shell_turns,
    "paced": paced.run_scenario,
    "latency": latency.run_scenario,
    "completions": completions.run_scenario,
    "idle": idle.run_scenario,
    "ingest": ingest.run_scenario,
    "flood": flood.run_scenario,
    "client-ingest": client_ingest.run_scenario,
    "receipts": receipts.run_scenario,
    "accepts": accepts.run_scenario,
    "fanout": fanout.run_scenario,
    "admission": admission.run_scenario,
    "wakeup": wakeup.run_scenario,
    "backfill": backfill.run_scenario,
    "stop": stop.run_scenario,
    "delegation": trees.run_delegation,
    "tree-stop": trees.run_tree_stop,
    "files": files.run_scenario,
    "sandbox": sandbox.run_scenario,
    "jobs": jobs.run_scenario,
    "schedules": schedules.run_scenario,
    "copies": copies.run_scenario,
    "large": large.run_scenario,
    "slow-copy": large.run_slow_copy,
    "leaks": leaks.run_scenario,
    "mail": mail.run_scenario,
    "caching": caching.run_scenario,
}

# These run only when they are named.
OPT_IN_SCENARIOS: dict[str, Callable[[BenchmarkContext], Awaitable[list[Figure]]]] = {
    "soak": soak.run_scenario,
    "survey": survey.run_scenario,
}
