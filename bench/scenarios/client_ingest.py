"""Tasks submit one message per call, as fast as it is acknowledged, while the turns run.

Each task has its own conversation. santi's tasks share one `AsyncClient`. Each of Restate's has a
connection of the harness's own client, which costs less CPU than httpx2. Each run has new servers,
because the load leaves a backlog.
"""

import sys
from contextlib import AsyncExitStack
from functools import partial
from uuid import uuid4

from bench import ROOT
from bench.contenders.santi import Santi
from bench.context import BenchmarkContext
from bench.figures import Figure, at_least
from bench.load import Operation
from bench.model_script import Mode, build_message
from bench.scenarios.ingest import measure_accepts

TASK_COUNT = 256


async def run_scenario(context: BenchmarkContext) -> list[Figure]:
    """One-message `client.ingest` calls from 256 tasks, against Restate's durable accepts."""
    accepts = Figure(f"Durable accepts/s, one a call, {TASK_COUNT} tasks", at_least(3, "restate"))
    return await measure_accepts(context, accepts, TASK_COUNT, _create_santi_operations)


async def _create_santi_operations(server: Santi, stack: AsyncExitStack) -> list[Operation]:
    sys.path.append(str(ROOT / "cli"))  # santi is not installed in the harness's environment.
    from santi_client import AsyncClient

    client = AsyncClient(f"http://127.0.0.1:{server.port}", api_key=server.zone.bearer.split()[-1])
    await stack.enter_async_context(client)

    async def ingest_message(label: str) -> None:
        text = build_message(Mode.INSTANT)
        receipt = await client.ingest(soul="soul_default", label=label, text=text)
        server.expected_states[receipt.inbox_id] = "any"

    labels = [f"{server.zone.name}:{uuid4().hex}" for _ in range(TASK_COUNT)]
    return [partial(ingest_message, label) for label in labels]
