"""A zone's files, event streams, stops and failure events."""

import base64
import secrets
from types import SimpleNamespace

import pytest

from tests.support.model import (
    build_error_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
)
from tests.support.server import wait_until

PNG_BASE64 = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
    "DUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def create_zone(server):
    name = f"z{secrets.token_hex(4)}"
    token = server.register_zone(name)
    client = server.create_client(token)

    def build_item(**fields):
        item = {"soul": "soul_default", "label": f"{name}:a", "text": "hi"}
        return item | {"request": secrets.token_hex(4)} | fields

    def ingest_message(wait_seconds=30, **fields):
        path = f"/ingest?wait_seconds={wait_seconds}"
        return client.post(path, json=build_item(**fields)).raise_for_status().json()

    return SimpleNamespace(**locals(), authorization=f"Bearer {token}")


@pytest.fixture
def zone(shared):
    return create_zone(shared)


def read_until_turn_ends(frames):
    received = []
    for frame in frames:
        received.append(frame)
        if frame["event"] == "turn" and frame["data"]["payload"]["beat"] in ("completed", "failed"):
            break
    return received


def test_ingest_stores_images_and_files_once(shared, zone):
    content = [
        {"type": "image", "mime_type": "image/png", "data_base64": PNG_BASE64},
        {"type": "file", "name": "a.txt", "data_base64": base64.b64encode(b"file text").decode()},
    ]
    shared.model.queue_replies(build_shell_reply("cat $SANTI_STRAND_MEMORY_DIR/attachments/*/*"))
    receipt = zone.ingest_message(text="", content=content, request="1")
    assert "file text" in shared.model.requests[-1].last_text
    assert "data:image/png" in str(shared.model.requests[-1].body)
    assert zone.ingest_message(text="", content=content, request="1") == receipt

    items = [
        zone.build_item(text="", content=content[:1], request="1"),
        zone.build_item(content=[content[1] | {"name": "../a"}]),
        zone.build_item(content=content, label="other:a"),
        zone.build_item(response_schema={"description": "x" * 70_000}),
        zone.build_item(),
    ]
    *rejected, accepted = zone.client.post("/ingest/batch", json={"items": items}).json()["results"]
    fields = [each["error"]["context"]["field"] for each in rejected]
    assert fields == ["request", "content[0].name", "label", "response_schema"]
    assert shared.wait_for_receipt(accepted)["state"] == "completed"


def test_live_and_resumed_streams_omit_tool_arguments_and_output(shared, zone):
    path = f"/strands/{zone.ingest_message()['strand']}/events"
    shared.model.queue_replies(
        build_shell_reply("echo confidential", thinking="planning"), build_text_reply("finished")
    )
    with shared.open_event_stream(path, authorization=zone.authorization) as frames:
        first_id = next(frames)["id"]
        zone.ingest_message(text="confidential input")
        live = read_until_turn_ends(frames)
    headers = {"last_event_id": first_id}
    with shared.open_event_stream(path, **headers) as frames:
        assert "confidential" in str(read_until_turn_ends(frames))
    with shared.open_event_stream(path, authorization=zone.authorization, **headers) as frames:
        assert read_until_turn_ends(frames)[1:] == live
    assert "confidential" not in str(live)
    assert all(expected in str(live) for expected in ("planning", "'shell'", "finished"))


def test_rotation_ends_a_strand_stream(shared, zone):
    path = f"/strands/{zone.ingest_message()['strand']}/events"
    with shared.open_event_stream(path, authorization=zone.authorization) as frames:
        next(frames)
        shared.post(f"/downstreams/{zone.name}/rotate", {"digest": secrets.token_hex(32)})
        assert list(frames) == []


def test_other_strands_are_not_found(shared, zone):
    for strand in (create_zone(shared).ingest_message()["strand"], shared.create_strand()):
        turn = shared.send_and_wait(strand, "hi")["turn"]["id"]
        assert zone.client.get(f"/strands/{strand}/events").status_code == 404
        assert zone.client.post(f"/strands/{strand}/stop").status_code == 404
        assert zone.client.post(f"/turns/{turn}/stop").status_code == 404


def test_stopped_and_failed_turns_are_listed_only_on_request(shared, zone):
    shared.model.queue_replies(build_stalled_reply("partial"), build_error_reply(401))
    strand = zone.ingest_message(wait_seconds=0)["strand"]
    wait_until(lambda: shared.model.requests)
    assert zone.client.post(f"/strands/{strand}/stop?jobs=true").status_code == 403
    stopped = zone.client.post(f"/strands/{strand}/stop").json()
    assert (stopped["accepted"], stopped["cause"]) == (True, "zone")
    assert shared.post(f"/turns/{stopped['turn']}/stop") == stopped
    assert "operator" not in shared.get(f"/turns/{stopped['turn']}")["error"]
    assert "client application stopped" in shared.list_message_texts(strand)[-1]
    assert zone.ingest_message()["state"] == "turn_failed"
    shared.send_and_wait(strand, "a turn that the zone did not cause")

    (event,) = zone.client.get("/turn-events").json()["events"]
    assert set(event) == {"id", "strand", "turn", "label", "text", "completed"}
    events = zone.client.get("/turn-events?include_failed=true").json()["events"]
    assert [(each["status"], each.get("error_code")) for each in events] == [
        ("stopped", "runtime.turn.interrupted"),
        ("failed", "provider.turn.failed"),
        ("completed", None),
    ]
    shared.call_api("DELETE", f"/strands/{strand}")
    assert zone.client.get("/turn-events?include_failed=true").json()["events"] == []
