"""Operations on a history, a list or a set of souls, whose length grows with `timer.scale`."""

import json
from functools import partial
from uuid import uuid4

from bench.checks import check
from bench.contenders.santi import WAIT_SECONDS
from bench.load import run_concurrently
from bench.model_script import Mode, build_message
from bench.survey.commands import time_command
from bench.survey.routes import build_ingest_item
from bench.survey.timing_client import TimingClient

TURN_COUNT = 10
_STRAND_COUNT = 30
_SOUL_COUNT = 3
_PROPERTY_COUNT = 20


async def create_history(timer: TimingClient) -> None:
    """Add turns to the current strand."""
    for _ in range(TURN_COUNT * timer.scale):
        await timer.run_turn(build_message(Mode.INSTANT))


async def time_history_operations(timer: TimingClient) -> None:
    await timer.create_strand()
    await create_history(timer)
    with timer.measure_duration("A turn after a history"):
        await timer.run_turn(build_message(Mode.INSTANT))
    for name, line in (
        ("Listing a history", "GET /strands/{strand_id}/timeline?limit=1000"),
        ("Listing a history's turns", "GET /turns?strand={strand_id}&limit=1000"),
        ("Forking a history", "POST /strands/{strand_id}/fork"),
        ("Ending a forked history", "DELETE /strands/{strand_id}"),
    ):
        with timer.measure_duration(name):
            await timer.send_request(line)


async def time_strand_lists(timer: TimingClient) -> None:
    """One soul gets many strands, each with a failed turn, and is then deleted."""
    count = _STRAND_COUNT * timer.scale
    name = timer.ids["soul_name"] = f"s{uuid4().hex}"
    await timer.send_request("POST /souls", {"name": name})
    item = partial(build_ingest_item, text=build_message(Mode.REJECT))
    batch = {"items": [item(uuid4().hex) | {"soul": name} for _ in range(count)]}
    response = await timer.send_request("POST /ingest/batch", batch, timer.server.zone.bearer)
    for result in response["results"]:
        await timer.send_request(f"GET /receipts/{result['inbox']}?wait_seconds={WAIT_SECONDS}")
    for title, path, expected_count in (
        ("Listing a soul's strands", "/strands?soul={soul_name}", count),
        ("Listing a soul's failed turns", "/turns?soul={soul_name}&failed=true", count),
        ("Listing a soul's turns", "/turns?soul={soul_name}", count),
        ("Listing the strands of an unused directory", "/strands?directory=/unused", 0),
    ):
        with timer.measure_duration(title):
            rows = await timer.send_request(f"GET {path}&limit={count}")
        check(len(rows) == expected_count, f"{path} has {len(rows)} rows, not {expected_count}")
    await time_command(timer, f"strand list --soul {name} --limit {count}", "of a soul")
    with timer.measure_duration("The inventory of a soul with strands"):
        await timer.send_request("GET /souls/{soul_name}/inventory")
    with timer.measure_duration("Deleting a soul with strands"):
        await _delete_soul(timer, name)


async def time_soul_deletions(timer: TimingClient) -> None:
    souls = [await timer.send_request("POST /souls") for _ in range(_SOUL_COUNT * timer.scale)]
    for soul in souls:
        await timer.send_request("POST /strands", {"soul": soul["id"]})
    with timer.measure_duration("Deleting several souls at once"):
        await run_concurrently([_delete_soul(timer, soul["id"]) for soul in souls])


async def time_structured_output(timer: TimingClient) -> None:
    """The mock's reply is not JSON, so the turn fails after its last validation."""
    names = [f"field_{index}" for index in range(_PROPERTY_COUNT * timer.scale)]
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    content = [{"type": "text", "text": build_message(Mode.INSTANT)}]
    body = {"content": content, "response_schema": schema, "wait_seconds": WAIT_SECONDS}
    first_label = "which starts a validator" if timer.scale == 1 else ""
    for _ in range(2):
        await timer.create_strand()
        with timer.measure_duration("A turn that violates its schema", first_label=first_label):
            sent = await timer.send_request("POST /strands/{strand_id}/send", body)
        check("output_invalid" in json.dumps(sent), f"the reply was not rejected: {sent}")
        await timer.send_request("DELETE /strands/{strand_id}")


async def _delete_soul(timer: TimingClient, soul: str) -> None:
    response = await timer.server.request_once("DELETE", f"/souls/{soul}")
    check(response["removed"], f"the removal of {soul} timed out")


ALL = (time_history_operations, time_strand_lists, time_soul_deletions, time_structured_output)
