"""One zone runs turns, first alone and then while another zone floods `/ingest/batch`.

Each measurement has a new server, because the flood leaves a backlog.
"""

from functools import partial

from bench.contenders.santi import Santi
from bench.context import BenchmarkContext
from bench.figures import Figure, at_least
from bench.load import CLIENTS, run_concurrently
from bench.scenarios.ingest import BATCH_SIZE


async def run_scenario(context: BenchmarkContext) -> list[Figure]:
    """The share of its turns/s that a zone keeps while another zone floods the server."""
    figures = []
    for strand_count in (1, CLIENTS):
        share = Figure(f"Turns/s kept by {strand_count} strands during a flood, %", at_least(50))
        accepts = Figure(f"The flood's accepts/s beside {strand_count} strands")
        for _ in context.runs:
            async with context.run_server(Santi) as server:
                zone = await server.add_zone("other")
                clients = [await server.create_downstream_client(zone) for _ in range(strand_count)]
                turns = [client.run_turn for client in clients]
                flooders = [await server.create_downstream_client() for _ in range(CLIENTS)]
                batches = [partial(each.ingest_batch, BATCH_SIZE) for each in flooders]
                initial_rate = await context.measure_rate(turns)
                turn_rate, accept_rate = await run_concurrently(
                    [context.measure_rate(turns), context.measure_rate(batches)]
                )
                share.add(server.name, 100 * turn_rate / initial_rate)
                accepts.add(server.name, accept_rate)
                await server.verify_storage()
        figures += [share, accepts]
    return figures
