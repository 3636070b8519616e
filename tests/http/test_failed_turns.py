"""A failed turn as a row of the timeline, of `GET /turns` and of the incident history."""

import json

import pytest
from msgspec import structs

from santi_estate.integrity.store import Store
from santi_estate.records import meta, turns
from tests.support.model import build_error_reply, build_stalled_reply, build_text_reply
from tests.support.server import wait_until


@pytest.fixture
def failed_strand(shared):
    """Two failed turns around a completed one."""
    strand = shared.create_strand()
    for text, reply in (
        ("first", build_error_reply(401, "the key was revoked")),
        ("second", build_text_reply("Done.")),
        ("third", build_error_reply(401, "the key has expired")),
    ):
        shared.model.queue_replies(reply)
        shared.send_and_wait(strand, text)
    return strand


def read_all_pages(server, path, **query):
    response = server.http.get(path, params=query)
    rows = response.json()
    while "next" in response.links:
        response = server.http.get(server.url + response.links["next"]["url"])
        assert 0 < len(response.json()) <= query["limit"]
        rows += response.json()
    return rows


def test_failure_follows_the_last_entry_of_its_turn(shared, failed_strand):
    rows = shared.get(f"/strands/{failed_strand}/timeline")
    assert [(row["seq"], row["kind"]) for row in rows] == [
        *((1, "message"), (1, "failure")),
        *((2, "message"), (3, "message")),
        *((4, "message"), (4, "failure")),
    ]
    failure = rows[1]["failure"]
    turn = shared.get(f"/turns/{failure['turn']}")
    assert "the key was revoked" in failure["message"]
    assert (failure["code"], failure["created"]) == ("provider.turn.failed", turn["finished"])
    assert failure["model"] == shared.model.requests[-1].body["model"]
    assert [each.text for each in shared.model.requests[-1].messages[-4:]] == [
        *("first", "second", "Done.", "third")
    ]


def test_pages_may_end_between_an_entry_and_its_failure(shared, failed_strand):
    path = f"/strands/{failed_strand}/timeline"
    expected = shared.get(path)
    for limit in (1, 2, 5):
        assert read_all_pages(shared, path, limit=limit) == expected
        assert read_all_pages(shared, path, limit=limit, order="desc") == expected[::-1]


def test_export_includes_failures(shared, failed_strand):
    exported = shared.run("santi", "strand", "export", failed_strand, "--format", "markdown")
    assert "## 4. failure" in exported.stdout and "the key has expired" in exported.stdout


def test_list_gives_time_strand_model_and_cause(shared, failed_strand):
    listed = shared.run("santi", "turn", "list", "--failed", "--since", "1d")
    rows = [row for row in json.loads(listed.stdout) if row["strand"] == failed_strand]
    assert rows == shared.get("/turns", failed=True, strand=failed_strand)
    newer, older = rows
    assert "has expired" in newer["error"] and "was revoked" in older["error"]
    assert (newer["title"], newer["model"]) == ("first", shared.model.requests[-1].body["model"])
    assert newer["time"] == shared.get(f"/turns/{newer['id']}")["finished"]
    assert shared.get("/turns", failed=True, since=newer["time"]) == [newer]
    assert shared.get("/turns", failed=True, since="9999-01-01T00:00:00Z") == []
    shared.call_api("DELETE", f"/strands/{failed_strand}")
    assert shared.get("/turns", failed=True, since=older["time"]) == []


def test_stopped_turn_is_not_a_failure(shared, failed_strand):
    shared.model.queue_replies(build_stalled_reply("Wait"))
    request_count = len(shared.model.requests)
    shared.send(failed_strand, "fourth")
    wait_until(lambda: len(shared.model.requests) > request_count)
    shared.post(f"/strands/{failed_strand}/stop")
    rows = shared.get("/turns", strand=failed_strand)
    assert [row["status"] for row in rows] == ["stopped", "failed", "completed", "failed"]
    assert read_all_pages(shared, "/turns", since=rows[-1]["time"], limit=1)[:4] == rows
    assert len(shared.get("/turns", strand=failed_strand, failed=True)) == 2
    assert shared.get(f"/strands/{failed_strand}/timeline")[-1]["kind"] == "message"


def test_invalid_since_names_the_accepted_forms(shared):
    listed = shared.run("santi", "turn", "list", "--since", "yesterday")
    assert listed.returncode == 2 and "12h or 1d" in listed.stderr
    assert shared.http.get("/turns", params={"since": "1d"}).json()["context"] == {"field": "since"}


def test_errors_all_includes_resolved_incidents(shared, failed_strand):
    def list_statuses(*options):
        incidents = json.loads(shared.run("santi", "errors", *options).stdout)
        return [each["status"] for each in incidents if each["scope"]["id"] == failed_strand]

    assert list_statuses() == ["active"]
    assert list_statuses("--all") == ["active", "resolved"]


def test_migration_indexes_earlier_failures(server, model):
    model.queue_replies(build_error_reply(401, "the key was revoked"))
    server.send_and_wait(server.create_strand(), "hello")
    (expected,) = server.get("/turns", failed=True)
    server.stop()

    def restore_format_2(txn):
        turns.FAILED.delete(txn, turns.build_failure_key(turns.TURNS.require(txn, expected["id"])))
        genesis = meta.GENESIS.require(txn, meta.GENESIS_KEY)
        meta.GENESIS.put(txn, meta.GENESIS_KEY, structs.replace(genesis, format=2))

    with Store(server.home / "runtime/db") as store:
        store.write(restore_format_2)
    server.start()
    assert server.get("/turns", failed=True) == [expected]
