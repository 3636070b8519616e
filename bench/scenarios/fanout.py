"""Many subscribers stream one strand. A burst ends when each has received every delta."""

from bench import model_script
from bench.checks import check
from bench.contenders.baselines import FastApiServer
from bench.contenders.santi import Santi
from bench.context import BenchmarkContext
from bench.figures import Figure, at_least
from bench.load import compute_p99

SUBSCRIBER_COUNTS = (100, 1000)
PACED_RATE = 100


async def run_scenario(context: BenchmarkContext) -> list[Figure]:
    """Deltas to 100 and 1,000 subscribers: deliveries a second in bursts, and delay when paced."""
    servers = [await context.start(each) for each in context.select_contenders(FastApiServer)]
    figures = []
    for full_count in SUBSCRIBER_COUNTS:
        count = context.select_size(full_count, quick=full_count // 10)
        deliveries = Figure(f"Deliveries/s, {count:,} subscribers", at_least(10, "fastapi"))
        delay = Figure(f"p99 delay at {PACED_RATE} deltas/s, {count:,} subscribers, ms")
        for _ in context.runs:
            for server in servers:
                deliveries.add(server.name, await measure_burst_rate(context, server, count))
                if isinstance(server, Santi):
                    delay.add(server.name, await measure_paced_delay_ms(context, server, count))
        figures += [deliveries, delay]
    for server in servers:
        await server.verify_storage()
    return figures


async def measure_burst_rate(
    context: BenchmarkContext, server: Santi | FastApiServer, subscriber_count: int
) -> float:
    conversation = await server.create_conversation()
    subscribers = [await conversation.subscribe_to_events() for _ in range(subscriber_count)]
    sent_count = 0

    async def stream_reply() -> int:
        nonlocal sent_count
        sent_count += model_script.BURST_DELTAS
        await conversation.stream_reply()
        for subscriber in subscribers:
            await subscriber.wait_for_count(sent_count)
        return model_script.BURST_DELTAS * subscriber_count

    rate = await context.measure_rate([stream_reply])
    check(
        all(subscriber.count == sent_count for subscriber in subscribers),
        f"{server.name} repeated a delta",
    )
    server.close_connections()
    return rate


async def measure_paced_delay_ms(
    context: BenchmarkContext, server: Santi, subscriber_count: int
) -> float:
    """Return the p99 delay from the model's write to a subscriber's read."""
    conversation = await server.create_conversation()
    subscribers = [await conversation.subscribe_to_events() for _ in range(subscriber_count)]
    for subscriber in subscribers:
        subscriber.is_recording = True
    delta_count = PACED_RATE * context.select_size(2, quick=1)
    await conversation.stream_paced_reply(delta_count, PACED_RATE)
    delays_ms = []
    for subscriber in subscribers:
        await subscriber.wait_for_count(delta_count)
    for subscriber in subscribers:
        delays_ms += model_script.compute_delays_ms(subscriber.reads, delta_count).values()
    server.close_connections()
    return compute_p99(delays_ms)
