"""Extreme inputs: large messages, many tool calls, backlogs and high concurrency."""

import asyncio
import base64
import os
import time
from statistics import median
from uuid import uuid4

from bench.checks import check, wait_until
from bench.contenders.santi import WAIT_SECONDS, Conversation
from bench.context import BenchmarkContext
from bench.load import CLIENTS, run_concurrently
from bench.model_script import TIME_MARKER, Mode, build_message, build_tool_call_message
from bench.survey.routes import build_ingest_item
from bench.survey.timing_client import TimingClient

_PACED_DELTAS = 100
_PROSE = "Seven plain words make up this line.\n"
_NON_ASCII = "Größe, 大きさ, размер, حجم 📏\n"


async def time_large_messages(context: BenchmarkContext, timer: TimingClient) -> None:
    for name, line in (("", _PROSE), (" of non-ASCII text", _NON_ASCII)):
        text = line * (10**6 // len(line.encode()))
        await timer.create_strand()
        with timer.measure_duration(f"A turn on 1 MB{name}"):
            await timer.run_turn(text)
        with timer.measure_duration(f"Reading back 1 MB{name}"):
            await timer.send_request("GET /strands/{strand_id}/messages")
    with timer.measure_duration("Four more turns on 1 MB, with compaction"):
        for _ in range(4):
            await timer.run_turn(text)
    await timer.create_strand()
    photo = base64.encodebytes(b"\xff\xd8\xff" + os.urandom(3 * 10**6)).decode()
    image = {"type": "image", "mime_type": "image/jpeg", "data_base64": photo}
    body = {"content": [{"type": "text", "text": "Look."}, image], "wait_seconds": WAIT_SECONDS}
    with timer.measure_duration("A turn on a photo of 3 MB"):
        sent = await timer.send_request("POST /strands/{strand_id}/send", body)
    check(sent["receipt"]["state"] == "completed", f"the photo's turn failed: {sent['turn']}")
    await timer.create_strand()
    text = _PROSE * (15 * 2**20 // len(_PROSE))
    with timer.measure_duration("A send of 15 MiB, which is over the budget"):
        await timer.send(text, WAIT_SECONDS)


async def time_tool_heavy_turns(context: BenchmarkContext, timer: TimingClient) -> None:
    for name, commands in (
        ("50 shell calls", [f"seq {1000 + number}" for number in range(50)]),
        ("a shell call that prints 15 MB", ["seq 2000000"]),
    ):
        await timer.create_strand()
        with timer.measure_duration(f"A turn with {name}"):
            await timer.run_turn(
                build_tool_call_message(*[("shell", {"command": command}) for command in commands])
            )


async def time_backlogs(context: BenchmarkContext, timer: TimingClient) -> None:
    bearer, label = timer.server.zone.bearer, uuid4().hex
    hanging = await timer.send_request(
        "POST /ingest", build_ingest_item(label, build_message(Mode.HANG)), bearer
    )
    timer.ids["strand_id"] = hanging["strand"]
    await context.model.wait_for_open_streams(1)
    for _ in range(3):
        batch = {"items": [build_ingest_item(label) for _ in range(1000)]}
        with timer.measure_duration("A batch of 1,000 items for one strand"):
            await timer.send_request("POST /ingest/batch", batch, bearer)
    with timer.measure_duration("Listing 1,000 pending items"):
        await timer.send_request("GET /strands/{strand_id}/inbox?limit=1000")
    with timer.measure_duration("Answering 3,000 pending items"):
        await timer.send_request("POST /strands/{strand_id}/stop")
        await timer.run_turn(build_message(Mode.INSTANT))
    for page in ("messages", "runtime"):
        with timer.measure_duration(f"A page of 1,000 from `{page}`"):
            await timer.send_request(f"GET /strands/{{strand_id}}/{page}?limit=1000")
    with timer.measure_duration("Ending a strand of 3,000 messages"):
        await timer.send_request("DELETE /strands/{strand_id}")
    batch = {"items": [build_ingest_item(uuid4().hex) for _ in range(1000)]}
    with timer.measure_duration("A batch of 1,000 items for 1,000 new strands"):
        response = await timer.send_request("POST /ingest/batch", batch, bearer)
    await time_batch_completion(timer, "Answering 1,000 strands", response["results"])


async def time_failed_receipt_retry(context: BenchmarkContext, timer: TimingClient) -> None:
    label = uuid4().hex
    for _ in range(5):
        batch = {
            "items": [build_ingest_item(label, build_message(Mode.REJECT)) for _ in range(1000)]
        }
        results = await timer.send_request("POST /ingest/batch", batch, timer.server.zone.bearer)
    last = results["results"][-1]
    timer.ids |= {"strand_id": last["strand"], "inbox_id": last["inbox"]}
    settled = f"GET /receipts/{{inbox_id}}?wait_seconds={WAIT_SECONDS}"
    await timer.send_request(settled)
    with timer.measure_duration("A drive of 5,000 failed receipts, which fail again"):
        await timer.send_request("POST /strands/{strand_id}/drive")
        receipt = await timer.send_request(settled)
    states = [step["state"] for step in receipt["transitions"]]
    check(states.count("turn_failed") == 2, f"the receipt was not retried: {states}")


async def time_high_concurrency(context: BenchmarkContext, timer: TimingClient) -> None:
    count = context.select_size(1000, quick=50)
    clients = [await timer.server.create_conversation() for _ in range(count)]
    subscribers = [await client.subscribe_to_events(TIME_MARKER.encode()) for client in clients]
    with timer.measure_duration(f"Paced streams on {count:,} watched strands"):
        streaming = asyncio.create_task(
            run_concurrently([client.stream_paced_reply(_PACED_DELTAS, 100) for client in clients])
        )
        latencies = []
        while not streaming.done():
            start_time = time.monotonic()
            await timer.send_request("GET /health")
            latencies.append(time.monotonic() - start_time)
            await asyncio.sleep(0.02)
        await streaming
        for subscriber in subscribers:
            await subscriber.wait_for_count(_PACED_DELTAS)
    for name, seconds in (("median", median(latencies)), ("slowest", max(latencies))):
        timer.record_duration(f"The {name} health check during those streams", seconds)
    with timer.measure_duration(f"{2 * count:,} clients disconnecting at once"):
        for connection in (*subscribers, *(client.connection for client in clients)):
            connection.close()
        await wait_until(lambda: has_few_tasks(timer), "their tasks to end", timed=True)
    for _ in range(count):
        await timer.send_request("POST /souls")
    for name in ("souls", "strands"):
        with timer.measure_duration(f"Listing {name}, with {count:,} souls"):
            listed = await timer.send_request(f"GET /{name}?limit={count}")
        check(len(listed) == count, f"{len(listed)} {name} were listed")


async def time_saturating_load(context: BenchmarkContext, timer: TimingClient) -> None:
    clients = [await timer.server.create_conversation() for _ in range(CLIENTS)]
    with timer.measure_duration(f"Twenty turns on each of {CLIENTS} strands"):
        await run_concurrently([run_twenty_turns(client) for client in clients])


async def run_twenty_turns(client: Conversation) -> None:
    for _ in range(20):
        await client.run_turn()


async def has_few_tasks(timer: TimingClient) -> bool:
    return bool((await timer.send_request("GET /status"))["tasks"] < 100)


async def time_batch_completion(
    timer: TimingClient, name: str, results: list[dict[str, str]]
) -> None:
    """Time until the last receipt in `results` is completed and no turn is running."""

    async def check_completed(result: dict[str, str]) -> None:
        receipt = await timer.send_request(
            f"GET /receipts/{result['inbox']}?wait_seconds={WAIT_SECONDS}"
        )
        check(receipt["state"] == "completed", f"a receipt did not complete: {receipt}")

    async def is_idle() -> bool:
        return not (await timer.send_request("GET /status"))["turns"]

    with timer.measure_duration(name):
        await check_completed(results[-1])
        await wait_until(is_idle, "every turn to end", timed=True)
    for result in results:
        await check_completed(result)


ALL = (
    time_large_messages,
    time_tool_heavy_turns,
    time_backlogs,
    time_failed_receipt_retry,
    time_high_concurrency,
    time_saturating_load,
)
