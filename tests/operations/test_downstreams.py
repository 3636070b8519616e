"""Registration, ingest and turn events."""

import hashlib
import json
import secrets
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.model import (
    build_error_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
)
from tests.support.programs import require_program
from tests.support.server import wait_until


@pytest.fixture
def zone(shared):
    return register_zone(shared)


def register_zone(server, **overrides):
    name = f"z{secrets.token_hex(4)}"
    token = server.register_zone(name, **overrides)
    client = server.create_client(token)
    client.name, client.token = name, token
    return client


def build_item(zone, request="1", who="alice", **overrides):
    label = f"{zone.name}:{who}"
    return {"soul": "soul_default", "label": label, "text": "hi", "request": request} | overrides


def ingest(zone, *args, **overrides):
    response = zone.post("/ingest", json=build_item(zone, *args, **overrides))
    assert response.status_code == 200, response.text
    return response.json()


def test_the_curl_examples(shared):
    script = r"""
    TOKEN=$(openssl rand -hex 32)
    DIGEST=$(printf %s "$TOKEN" | sha256sum | cut -d ' ' -f1)
    curl -X POST $URL/api/v1/downstreams -H 'Content-Type: application/json' \
      -d "{\"id\":\"stim\",\"prefix\":\"stim:\",\"digest\":\"$DIGEST\"}"; echo
    curl -X POST $URL/api/v1/ingest -H "Authorization: Bearer $TOKEN" \
      -H 'Content-Type: application/json' \
      -d '{"soul":"soul_default","label":"stim:alice","text":"hello","request":"message-42"}'; echo
    curl -H "Authorization: Bearer $TOKEN" "$URL/api/v1/turn-events?since=0&wait_seconds=30"; echo
    exec curl -N -m 30 -H "Authorization: Bearer $TOKEN" $URL/api/v1/turn-events/stream
    """
    require_program("curl")
    require_program("openssl")
    env = shared.env | {"URL": shared.url, "no_proxy": "*"}
    with subprocess.Popen(["bash", "-c", script], env=env, stdout=subprocess.PIPE) as process:
        lines = [process.stdout.readline().rstrip(b"\n") for _ in range(5)]
        process.kill()

    registered, receipt, page = map(json.loads, lines[:3])
    assert "digest" not in registered
    (event,) = page["events"]
    assert (event["strand"], event["label"], event["text"]) == (
        receipt["strand"],
        "stim:alice",
        "ok",
    )
    assert all(isinstance(value, str) for value in event.values()) and len(event) == 6
    assert lines[3:5] == [b"event: turn_event_available", b"data: {}"]


def test_registration_is_idempotent_and_rejects_conflicts(shared):
    first = {"id": "reg", "prefix": "reg:a:", "digest": "a" * 64}
    assert shared.post("/downstreams", first) == shared.post("/downstreams", first)
    other = {"id": "reg2", "prefix": "reg:b:", "digest": "b" * 64}
    for conflicting in [
        first | {"digest": "b" * 64},
        first | {"prefix": "reg:c:"},
        other | {"digest": "A" * 64},
        *(other | {"prefix": prefix} for prefix in ("reg:", "reg:a:", "reg:a:b:")),
    ]:
        assert shared.http.post("/downstreams", json=conflicting).status_code == 409, conflicting
    assert shared.http.post("/downstreams", json=other | {"prefix": "reg"}).status_code == 400
    shared.post("/downstreams", other)
    assert "a" * 64 not in shared.http.get("/downstreams").text


def test_rotation_and_removal_revoke_token_and_close_streams(shared, zone):
    receipt = ingest(zone)
    shared.wait_for_receipt(receipt)
    with shared.open_event_stream(
        "/turn-events/stream", authorization=f"Bearer {zone.token}"
    ) as frames:
        next(frames)
        digest = hashlib.sha256(b"new token").hexdigest()
        shared.post(f"/downstreams/{zone.name}/rotate", {"digest": digest})
        assert list(frames) == []

    assert zone.get("/turn-events").status_code == 401
    zone.headers["Authorization"] = "Bearer new token"
    assert ingest(zone)["inbox"] == receipt["inbox"]
    shared.call_api("DELETE", f"/downstreams/{zone.name}")
    assert zone.get("/turn-events").status_code == 401


def test_idempotency_key_has_one_receipt_across_races_and_restarts(server):
    zone = register_zone(server)
    with ThreadPoolExecutor(8) as pool:
        (inbox,) = set(pool.map(lambda _: ingest(zone)["inbox"], range(16)))
    server.wait_for_receipt(inbox)
    server.restart()
    zone.get("/health", headers={"Connection": "close"})

    assert ingest(zone)["inbox_id"] == inbox
    assert zone.post("/ingest", json=build_item(zone, text="changed")).status_code == 409
    assert len(zone.get("/turn-events").json()["events"]) == 1


def test_an_ingest_can_wait_for_its_reply(zone):
    response = zone.post("/ingest?wait_seconds=30", json=build_item(zone)).json()
    assert (response["state"], response["reply"]) == ("completed", "ok")
    assert ingest(zone) == response


def test_ingested_text_has_user_role_and_sanitized_header(shared, zone):
    shared.wait_for_receipt(ingest(zone, who="a]\nb", source="web"))
    (message,) = shared.model.requests[-1].messages
    assert (message.role, message.text) == ("user", f"[from {zone.name}:a) b (web)]\nhi")


def test_batch_may_refer_to_one_soul_by_name_and_by_id(shared, zone):
    soul = shared.post("/souls", {"name": f"soul-{secrets.token_hex(4)}"})
    references = [soul["id"], soul["name"], soul["name"]] * 4
    items = [
        build_item(zone, str(index), soul=reference, text=str(index))
        for index, reference in enumerate(references)
    ]
    results = zone.post("/ingest/batch", json={"items": items}).json()["results"]

    shared.wait_for_receipt(results[-1])
    assert shared.list_message_texts(results[0]["strand"]) == [*map(str, range(12)), "ok"]


def test_batch_returns_results_in_item_order(shared):
    soul = shared.post("/souls")["id"]
    zone = register_zone(shared, souls=["soul_default"])
    items = [
        build_item(zone, "1"),
        build_item(zone, "1"),
        build_item(zone, "1", text="changed"),
        build_item(zone, "2", label="other:alice"),
        build_item(zone, "3", soul=soul),
        build_item(zone, "4", text=5),
        build_item(zone, "5", who="x" * 500),
        build_item(zone, "6"),
    ]
    results = zone.post("/ingest/batch", json={"items": items}).json()["results"]

    assert results[0] == results[1]
    fields = [each["error"]["context"]["field"] for each in results[2:7]]
    assert fields == ["request", "label", "soul", "text", "label"]
    shared.wait_for_receipt(results[7])
    assert shared.list_message_texts(results[7]["strand"]) == ["hi", "hi", "ok"]
    assert zone.post("/ingest/batch", json={"items": items[:1] * 1001}).status_code == 400


def test_zone_reads_only_own_receipts_including_failures(shared, zone):
    other = register_zone(shared)
    shared.model.queue_replies(
        build_error_reply(400), build_shell_reply("true"), build_text_reply(" ")
    )
    failed = ingest(zone)
    assert zone.get(f"/receipts/{failed['inbox']}?wait_seconds=30").json()["state"] == "turn_failed"
    assert other.get(f"/receipts/{failed['inbox']}").status_code == 404
    shared.wait_for_receipt(ingest(zone, "blank reply"))
    before = zone.get("/turn-events").json()
    shared.wait_for_receipt(ingest(other))

    assert before["events"] == []
    assert zone.get("/turn-events").json() == {"cursor": before["cursor"] + 1, "events": []}


def test_pages_follow_the_cursor_and_a_long_poll_wakes(shared, zone):
    for number in range(3):
        shared.model.queue_replies(build_text_reply(f"reply {number}"))
        shared.wait_for_receipt(ingest(zone, str(number)))
    first = zone.get("/turn-events", params={"limit": 2}).json()
    second = zone.get("/turn-events", params={"since": first["cursor"]}).json()
    texts = [each["text"] for each in first["events"] + second["events"]]
    assert texts == ["reply 0", "reply 1", "reply 2"]
    assert zone.get("/turn-events", params={"since": 2**60}).json()["cursor"] == 2**60

    gate = threading.Event()
    shared.model.queue_replies(build_text_reply("late", gate=gate))
    ingest(zone, "late")
    with shared.open_event_stream(
        "/turn-events/stream", authorization=f"Bearer {zone.token}"
    ) as frames:
        next(frames)
        threading.Timer(0.05, gate.set).start()
        polled = zone.get("/turn-events", params={"since": second["cursor"], "wait_seconds": 30})
        assert [each["text"] for each in polled.json()["events"]] == ["late"]
        assert next(frames) == {"event": "turn_event_available", "data": {}}


def test_ingest_over_pending_limit_stores_nothing(server, model):
    model.queue_replies(build_stalled_reply())
    zone = register_zone(server)
    strand = ingest(zone, "running")["strand"]
    wait_until(lambda: model.requests)
    for batch in range(10):
        items = [build_item(zone, f"{batch}-{n}") for n in range(1000)]
        last = zone.post("/ingest/batch", json={"items": items}).json()["results"][-1]

    rejected = zone.post("/ingest", json=build_item(zone, "over"))
    assert rejected.status_code == 429 and rejected.headers["retry-after"]
    server.post(f"/receipts/{last['inbox']}/withdraw")
    accepted = ingest(zone, "over", text="not a replay, so not a conflict")
    server.post(f"/strands/{strand}/stop")
    assert server.wait_for_receipt(accepted)["state"] == "completed"


def test_busy_zone_starves_neither_other_zone_nor_operator(serve, model):
    server = serve(config="[turns]\nprovider_calls = 16\n")
    flood, quiet = register_zone(server), register_zone(server)
    model.default = lambda request: (
        build_stalled_reply() if flood.name in request.last_text else build_text_reply("ok")
    )
    flood.post("/ingest/batch", json={"items": [build_item(flood, str(n), n) for n in range(500)]})
    wait_until(lambda: len(model.requests) == 14)

    assert server.wait_for_receipt(ingest(quiet))["reply"] == "ok"
    assert server.send_and_wait(server.create_strand(), "hi")["reply"] == "ok"
    assert server.get("/status")["turns"] == 14


def test_a_page_of_huge_replies_ends_early_and_wakes_the_zone(shared, zone):
    shared.model.queue_replies(*[build_text_reply("x" * 2_200_000, usage=(10, 10))] * 2)
    for who in "abc":
        shared.wait_for_receipt(ingest(zone, who, who))
    with shared.open_event_stream(
        "/turn-events/stream", authorization=f"Bearer {zone.token}"
    ) as wake_ups:
        next(wake_ups)
        first = zone.get("/turn-events")
        assert len(first.json()["events"]) == 2
        assert next(wake_ups)["event"] == "turn_event_available"
    rest = zone.get("/turn-events", params=first.links["next"]["url"].partition("?")[2])
    assert [event["text"] for event in rest.json()["events"]] == ["ok"] and not rest.links
