"""Clients submit messages as fast as they are acknowledged, while the turns run.

Restate takes one message per request. Each run has new servers, because the load leaves a backlog.
"""

import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

from bench.checks import check
from bench.contenders.restate import Restate
from bench.contenders.santi import Santi
from bench.context import BenchmarkContext
from bench.figures import Figure, at_least
from bench.load import CLIENTS, Operation, warm_up

BATCH_SIZE = 100


async def run_scenario(context: BenchmarkContext) -> list[Figure]:
    """Batched ingest against Restate's durable accepts."""
    accepts = Figure(f"Durable accepts/s, {BATCH_SIZE} a request", at_least(8, "restate"))
    return await measure_accepts(context, accepts, CLIENTS, _create_batch_operations)


async def measure_accepts(
    context: BenchmarkContext,
    accepts: Figure,
    task_count: int,
    create_santi_operations: Callable[[Santi, AsyncExitStack], Awaitable[list[Operation]]],
) -> list[Figure]:
    """Return `accepts` with its samples, and the rate of model calls during the load."""
    calls = Figure("Model calls/s meanwhile")
    for _ in context.runs:
        for server_class in context.select_contenders(Restate):
            async with context.run_server(server_class) as server, AsyncExitStack() as stack:
                await warm_up(server.create_downstream_client)
                if isinstance(server, Santi):
                    operations = await create_santi_operations(server, stack)
                else:
                    clients = [await server.create_downstream_client() for _ in range(task_count)]
                    operations = [client.ingest_message for client in clients]
                initial_call_count = (await context.model.get_state())["calls"]
                start_time = time.monotonic()
                accepts.add(server.name, await context.measure_rate(operations))
                call_count = (await context.model.get_state())["calls"] - initial_call_count
                calls.add(server.name, call_count / (time.monotonic() - start_time))
                check(call_count, f"{server.name} ran no turn under ingest load")
                await server.verify_storage()
    return [accepts, calls]


async def _create_batch_operations(server: Santi, stack: AsyncExitStack) -> list[Operation]:
    clients = [await server.create_downstream_client() for _ in range(CLIENTS)]
    return [partial(client.ingest_batch, BATCH_SIZE) for client in clients]
