"""Every operation succeeds at least once, every event type is sent, and all match the schema.

A new route fails this until the walk calls it.
"""

import hashlib
import hmac
import json
import typing
from contextlib import ExitStack

import pytest
from schemathesis.errors import FailureGroup

from santi.streams import frames
from tests.http.conformance import HOOK, HOOK_SECRET, ResponseValidator
from tests.support.model import (
    build_error_reply,
    build_raw_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
)
from tests.support.server import TIMEOUT_SECONDS, wait_until

SOUL = "soul_default"
DELTA = b'data: {"choices":[{"index":0,"delta":{"%s":"Hal"}}]}\n\n'
TRUNCATED_STREAM = DELTA % b"reasoning" * 2 + DELTA % b"content"


def test_every_operation_and_event_matches_schema(serve, model):
    config = '[webhooks.github]\nallow = ["author"]\n'
    server = serve(env={"HOOK_SECRET": HOOK_SECRET}, config=config)
    validator, strand = ResponseValidator(server), server.create_strand()
    bearer = {"Authorization": f"Bearer {server.register_zone('z')}"}
    strand_events_path, stale = f"/strands/{strand}/events", {"last_event_id": "stale"}
    paths = {
        strand_events_path: stale,
        "/events": stale,
        "/errors/events": {},
        "/turn-events/stream": bearer,
    }
    with ExitStack() as stack:
        streams = {
            path: stack.enter_context(server.open_event_stream(path, **paths[path]))
            for path in paths
        }
        for call_routes in (
            call_turn_routes,
            call_effect_routes,
            call_job_routes,
            call_history_routes,
        ):
            call_routes(server, model, strand)
        for call_routes in (call_settings_routes, call_webhook_routes, call_mail_routes):
            call_routes(server, strand)
        call_downstream_routes(server, bearer)
        last = server.send_and_wait(strand, "the last")["turn"]["id"]
        fork = server.post(f"/strands/{strand}/fork")["strand"]["id"]
        server.call_api("DELETE", f"/strands/{fork}")
        for path, declared, is_last in (
            (
                strand_events_path,
                frames.STRAND,
                lambda p: (p.get("beat"), p.get("turn")) == ("completed", last),
            ),
            ("/events", frames.OVERVIEW, lambda payload: payload.get("beat") == "ended"),
        ):
            received_frames = read_until(streams[path], is_last)
            validator.validate_frames(path, received_frames)
            payloads = [frame["data"]["payload"] for frame in received_frames]
            assert {(each["type"], each.get("beat")) for each in payloads} == get_declared_beats(
                declared
            )
        for path in ("/errors/events", "/turn-events/stream"):
            validator.validate_frames(path, [next(streams[path]), next(streams[path])])

    assert not validator.get_uncovered_operations()
    received_frames[0]["data"]["payload"]["undeclared"] = True
    with pytest.raises(FailureGroup, match="violates"):
        validator.validate_frames("/events", received_frames[:1])


def read_until(stream, is_last):
    received_frames = [next(stream)]
    while not is_last(received_frames[-1]["data"]["payload"]):
        received_frames.append(next(stream))
    return received_frames


def get_declared_beats(declared):
    """Return every (type, beat) pair that a stream declares."""
    return {
        (name, beat)
        for name, events in declared.items()
        for (payload,) in map(typing.get_args, events)
        for beat in typing.get_args(payload.__annotations__.get("beat")) or [None]
    }


def call_turn_routes(server, model, strand):
    strand_path = f"/strands/{strand}"
    model.queue_replies(
        build_error_reply(400),
        build_raw_reply(TRUNCATED_STREAM),
        build_text_reply("Hello.", "Let me think about it.", deltas=2),
    )
    failed = server.send_and_wait(strand, "hello")
    assert server.get("/receipts/failed")
    assert server.get("/receipts") and server.get("/errors") and server.get(f"{strand_path}/errors")
    assert server.get(f"/errors/strand/{strand}")
    server.get(f"{strand_path}/budget")
    server.post(f"{strand_path}/drive")
    server.wait_for_receipt(failed)
    model.queue_replies(build_stalled_reply("Wait"))
    turn = server.send(strand, "go on")["turn"]["id"]
    wait_until(lambda: model.open_stream_count and "go on" in model.requests[-1].messages[-1].text)
    waiting = server.send(strand, "never mind")["receipt"]["inbox_id"]
    assert server.get(f"{strand_path}/inbox")
    server.post(f"/receipts/{waiting}/withdraw")
    server.post(f"/turns/{turn}/stop")
    server.get(f"/turns/{turn}")
    assert server.get("/turns") and server.get("/turns", failed=True)
    server.post("/strands/drive")
    server.post(f"{strand_path}/pause")
    server.post(f"{strand_path}/resume")
    server.post("/errors/acknowledge")


def call_effect_routes(server, model, strand):
    def create_effect(state, command):
        model.queue_replies(build_shell_reply(command))
        sent = server.send(strand, "run it")
        effects = wait_until(lambda: server.get("/effects", state=state))
        return sent, f"/effects/{effects[0]['effect']['id']}"

    server.call_api("PATCH", f"/strands/{strand}", {"approvals": True})
    for verdict in ("deny", "approve"):
        sent, effect = create_effect("prepared", f"echo {verdict}")
        server.post(f"{effect}/{verdict}")
        server.wait_for_receipt(sent)
    server.call_api("PATCH", f"/strands/{strand}", {"approvals": None})
    _, effect = create_effect("dispatching", "sleep 60")
    server.post(f"/strands/{strand}/stop")
    server.post(f"{effect}/resolve", {"outcome": "applied", "evidence": "Seen."})
    server.get(effect)
    result = server.get(f"/strands/{strand}/runtime")["results"][0]
    assert server.get(f"/results/{result['id']}/images") == []


def call_job_routes(server, model, strand):
    capability_path = server.home / "execution/capability"
    write_memory_command = 'echo "A fact." > "$SANTI_STRAND_MEMORY_DIR/MEMORY.md"'
    model.queue_replies(
        build_shell_reply(
            f'printf %s "$SANTI_JOB_CREATE_CAPABILITY" > {capability_path}; {write_memory_command}'
        )
    )
    server.send_and_wait(strand, "lend it")
    server.http.headers["x-santi-job-capability"] = capability_path.read_text()
    server.http.headers["x-santi-soul-id"] = SOUL
    job = (
        "/jobs/" + server.post("/jobs", {"description": "nap", "command": "sleep 60"})["job"]["id"]
    )
    server.post(f"{job}/cancel")
    server.get(job, wait_seconds=TIMEOUT_SECONDS)
    server.get(f"{job}/logs")
    server.post(f"{job}/ack")
    assert server.get("/jobs")


def call_history_routes(server, model, strand):
    strand_path = f"/strands/{strand}"
    capsule = {"source": "operator", "reason": "size", "risk": "none"}
    compact = server.post(
        f"{strand_path}/compact", {"from": 1, "to": 3, "summary": "Hi.", "capsule": capsule}
    )
    assert server.get(f"/compacts/{compact['compact']}")["entries"]
    for page in ("", "/messages", "/timeline", "/runtime"):
        assert server.get(strand_path + page)
    server.post(f"{strand_path}/materials", {"kind": "system_prompt"})
    assert server.get("/search", query="hello")["hits"]
    for name in ("health", "status", "openapi.json", "usage", "souls", "strands"):
        assert server.get(f"/{name}")
    assert server.post("/reload") == {"changed": [], "restart_required": []}
    assert server.post("/operator-key/rotate") is None


def call_settings_routes(server, strand):
    soul = "/souls/" + server.post("/souls")["id"]
    server.call_api("PATCH", soul, {"daily_tokens": 1000})
    server.get(soul)
    update = {"text": "A note.", "expected_version": server.get(f"{soul}/memory")["version"]}
    server.call_api("PUT", f"{soul}/memory", update)
    for owner in (soul, f"/strands/{strand}"):
        server.post(f"{owner}/environment", {"name": "COLOUR", "value": "green"})
        assert server.get(f"{owner}/environment")
        server.call_api("DELETE", f"{owner}/environment/COLOUR")
    server.get(f"{soul}/inventory")
    server.call_api("DELETE", "/souls/" + server.post("/souls")["id"])
    bucket = f"/bucket/{SOUL}/{strand}"
    server.call_api("PUT", f"{bucket}/note.json", {"a": "note"})
    assert server.get(bucket) and server.get(f"{bucket}/note.json")
    server.call_api("DELETE", f"{bucket}/note.json")
    schedule = server.post("/schedules", {"strand": strand, "text": "Plan.", "every_seconds": 3600})
    assert server.get("/schedules") and server.get(f"/schedules/{schedule['id']}")
    server.call_api("DELETE", f"/schedules/{schedule['id']}")


def call_webhook_routes(server, strand):
    server.post("/webhooks", HOOK)
    assert server.get("/webhooks")
    issue = {"number": 1, "user": {"login": "author"}, "body": "It broke."}
    body = json.dumps({"action": "opened", "issue": issue, "repository": {"full_name": "o/r"}})
    signature = hmac.new(HOOK_SECRET.encode(), body.encode(), hashlib.sha256).hexdigest()
    headers = {"X-Hub-Signature-256": f"sha256={signature}", "X-GitHub-Delivery": "1"}
    for event, status in (("issues", 202), ("ping", 200)):
        headers["X-GitHub-Event"] = event
        response = server.http.post("/webhooks/hook", content=body, headers=headers)
        assert response.status_code == status


def call_downstream_routes(server, bearer):
    item = {"soul": SOUL, "label": "z:a", "text": "hello", "request": "1"}
    for method, path, body in (
        ("POST", f"/ingest?wait_seconds={TIMEOUT_SECONDS}", item),
        ("POST", "/ingest/batch", {"items": [item, {}]}),
        ("GET", "/turn-events", None),
    ):
        response = server.http.request(method, path, json=body, headers=bearer).raise_for_status()
    assert response.json()["events"]
    server.register_zone("other")
    server.post("/downstreams/other/rotate", {"digest": "0" * 64})
    assert server.get("/downstreams")
    server.call_api("DELETE", "/downstreams/other")


def call_mail_routes(server, strand):
    lead, track = "Mainline - P", "Track 1 - P"
    admin, project = {"by": "admin", "cross_project": True}, {"project_id": "P"}
    watcher = {"project": "P", "address": lead}
    for name, value in (("SANDESH_PROJECT", "P"), ("SANDESH_ADDRESS", lead)):
        server.post(f"/strands/{strand}/environment", {"name": name, "value": value})
    for verb, fields in (
        ("init", {"admin": "admin"}),
        ("setup", project),
        ("projects", {}),
        *(("register", project | {"address": each}) for each in (lead, track)),
        ("send", project | {"from": lead, "to": [track], "subject": "ping", "body": "text"}),
        ("reply", project | {"from": track, "parent_id": 1, "body": "pong"}),
        ("notify", project | {"recipient": lead, "timeout_seconds": 0}),
        ("status", project | {"address": lead}),
        ("inbox", project | {"recipient": lead, "with_body": True}),
        ("fetch", project | {"recipient": lead}),
        ("thread", project | {"msg_id": 2, "requester": lead}),
        ("sent", project | {"from": lead}),
        ("search", {"recipient": lead, "query": "pong"}),
        *((each, project) for each in ("threads", "addressbook", "reindex")),
        ("notify_start", watcher | {"strand": strand}),
        ("notify_status", {"project": "P"}),
        *((each, watcher) for each in ("notify_resume", "notify_stop")),
        ("unregister", project | {"address": track, "requester": lead}),
        *((each, project | admin) for each in ("grant", "revoke")),
        *((each, project | {"by": lead}) for each in ("archive", "unarchive", "archive")),
        *(("tombstone", project | {"by": "admin", each: True}) for each in ("dry_run", "yes")),
    ):
        assert server.post(f"/mail/{verb}", fields)["axi"]["ok"], verb
    as_toon = server.http.post("/mail/projects", headers={"Accept": "text/toon"})
    assert as_toon.text.startswith("axi:")
