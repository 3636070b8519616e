"""Ingest one message per request, while the model takes seconds per reply.

Each run has new servers, because turns continue after the load has ended.
"""

from functools import partial

from bench.contenders.baselines import EmptyRouteServer
from bench.contenders.restate import Restate
from bench.context import BenchmarkContext
from bench.figures import Figure, at_least
from bench.load import CLIENTS
from bench.model_script import Mode


async def run_scenario(context: BenchmarkContext) -> list[Figure]:
    """One-message ingest with a slow model, against Restate and an empty route."""
    figure = Figure("Accepts/s, one a request, slow model", at_least(1, "restate"))
    for _ in context.runs:
        for server_class in context.select_contenders(Restate, EmptyRouteServer):
            async with context.run_server(server_class) as server:
                clients = [await server.create_downstream_client() for _ in range(CLIENTS)]
                operations = [partial(client.ingest_message, Mode.SLOW) for client in clients]
                figure.add(server.name, await context.measure_rate(operations))
                await server.verify_storage()
    return [figure]
