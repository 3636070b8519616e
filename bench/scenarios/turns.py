"""Each client sends to its own conversation, waits for the stored reply, and sends again."""

from collections import Counter
from functools import partial
from typing import Any

from bench.checks import check
from bench.contenders.agents import Agents
from bench.contenders.restate import Restate
from bench.context import BenchmarkContext
from bench.figures import Figure, at_least
from bench.load import CLIENTS, warm_up


async def run_scenario(context: BenchmarkContext) -> list[Figure]:
    """Durable turns a second on 64 strands."""
    figure = Figure(f"Durable turns/s, {CLIENTS} strands", at_least(3, "restate"))
    servers = [
        await context.start(server_class)
        for server_class in context.select_contenders(Restate, Agents)
    ]
    for server in servers:
        await warm_up(server.create_conversation)
    for _ in context.runs:
        for server in servers:
            clients = [await server.create_conversation() for _ in range(CLIENTS)]
            figure.add(
                server.name, await context.measure_rate([client.run_turn for client in clients])
            )
    for server in servers:
        await server.verify_storage()
    return [figure]


async def run_shell_turns(context: BenchmarkContext) -> list[Figure]:
    """Turns with one shell call each. santi's calls are sandboxed, and Restate's are not."""
    figure = Figure(f"Turns/s with one shell call, {CLIENTS} strands", at_least(3, "restate"))
    servers = [await context.start(each) for each in context.select_contenders(Restate)]
    turn_counts: Counter[str] = Counter()

    async def run_turn(name: str, client: Any) -> None:
        await client.run_shell_turn()
        turn_counts[name] += 1

    for server in servers:
        await warm_up(server.create_conversation)
    for _ in context.runs:
        for server in servers:
            clients = [await server.create_conversation() for _ in range(CLIENTS)]
            turns = [partial(run_turn, server.name, client) for client in clients]
            figure.add(server.name, await context.measure_rate(turns))
    for server in servers:
        call_count, turn_count = server.count_shell_calls(), turn_counts[server.name]
        check(call_count == turn_count, f"{server.name}: {call_count} calls, {turn_count} turns")
        await server.verify_storage()
    return [figure]
