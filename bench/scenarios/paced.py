"""Many strands stream at a real model's pace, and each has one subscriber.

The turns start evenly over the ramp. CPU time is that of all the contender's processes during the
measurement, divided by the deltas that reached subscribers during it. Delays are those of the
deltas that the model sent during it.
"""

import asyncio
import time
from dataclasses import replace
from typing import Any

from bench.client import Subscriber
from bench.contenders.restate import StreamingRestate
from bench.contenders.santi import CONFIG, Santi
from bench.context import BenchmarkContext
from bench.figures import Figure, at_most
from bench.load import compute_p99, run_concurrently
from bench.model_script import TIME_MARKER, compute_delays_ms

# The number of strands, and the deltas that each is offered per second.
WORKLOADS = ((1, 100), (256, 100), (1000, 50))
STARTS_PER_SECOND = 200
MAX_SECONDS = 3  # A contender that lags takes several times as long to drain its backlog.


class ManyStreamsSanti(Santi):
    config = CONFIG + "[turns]\nprovider_calls = 1024\n"


async def run_scenario(context: BenchmarkContext) -> list[Figure]:
    """CPU time and delay of paced deltas, on 1, 256 and 1,000 watched strands."""
    seconds = min(context.options.seconds, MAX_SECONDS)
    context = replace(context, options=replace(context.options, seconds=seconds))
    server_classes = [ManyStreamsSanti, *context.select_contenders(StreamingRestate)[1:]]
    servers = [await context.start(server_class) for server_class in server_classes]
    for server in servers:
        await run_concurrently([(await server.create_conversation()).run_turn() for _ in range(4)])
    figures = []
    for full_count, rate in WORKLOADS:
        strand_count = context.select_size(full_count, quick=min(full_count, 8))
        workload = f"{strand_count:,} paced at {rate}/s"
        cpu_target = at_most(0.25, "restate") if full_count > 1 else None
        cpu = Figure(f"CPU a delta, {workload}, µs", cpu_target)
        throughput = Figure(f"Deltas/s, {workload}")
        delay = Figure(f"p99 delay, {workload}, ms", at_most(50))
        for _ in context.runs:
            for server in servers:
                samples = await measure_streams(context, server, strand_count, rate)
                for figure, sample in zip((cpu, throughput, delay), samples, strict=True):
                    figure.add(server.name, sample)
        figures += [cpu, throughput, delay]
    for server in servers:
        await server.verify_storage()
    return figures


async def measure_streams(
    context: BenchmarkContext, server: Any, strand_count: int, rate: int
) -> tuple[float, float, float]:
    """Return the CPU microseconds per delta, the deltas per second and the p99 delay in ms."""
    seconds = context.options.seconds
    ramp_seconds = max(context.options.ramp_seconds, strand_count / STARTS_PER_SECOND)
    delta_count = int((ramp_seconds + seconds) * rate)
    conversations = [await server.create_conversation() for _ in range(strand_count)]
    marker = TIME_MARKER.encode()  # One frame may have several deltas.
    subscribers: list[Subscriber] = [
        await each.subscribe_to_events(marker) for each in conversations
    ]
    for subscriber in subscribers:
        subscriber.is_recording = True

    async def stream_reply(index: int) -> None:
        await asyncio.sleep(ramp_seconds * index / strand_count)
        await conversations[index].stream_paced_reply(delta_count, rate)
        await subscribers[index].wait_for_count(delta_count)

    async def take_sample(delay_seconds: float) -> tuple[float, int, float]:
        await asyncio.sleep(delay_seconds)
        now = time.monotonic()
        return server.measure_cpu_seconds(), sum(each.count for each in subscribers), now

    samplers = [take_sample(ramp_seconds), take_sample(ramp_seconds + seconds)]
    first, last, *_ = await run_concurrently([*samplers, *map(stream_reply, range(strand_count))])
    cpu_seconds, delivered_count, elapsed_seconds = (
        end - start for start, end in zip(first, last, strict=True)
    )
    server.close_connections()
    delays_ms = [
        delay_ms
        for each in subscribers
        for sent_at, delay_ms in compute_delays_ms(each.reads, delta_count).items()
        if first[-1] <= sent_at <= last[-1]
    ]
    cpu_microseconds = cpu_seconds * 1e6 / delivered_count
    return cpu_microseconds, delivered_count / elapsed_seconds, compute_p99(delays_ms)
