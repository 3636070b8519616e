"""Deleting a soul that owns one of everything, next to a soul that must be unaffected."""

import json
import pty
import re
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest

from santi.sandbox.support import detect_support
from santi_estate.integrity.schema import TABLES
from santi_estate.integrity.store import Store
from tests.support.model import (
    build_error_reply,
    build_shell_reply,
    build_stalled_reply,
    build_tool_reply,
)
from tests.support.server import is_running, wait_until

ADDRESS, PEER_ADDRESS = "Track 1 - Demo", "Mainline - Demo"
JOB_COMMAND = "echo $$ > pid; until [ -e end ]; do sleep 0.1; done"
ID_PATTERN = re.compile(rb"[a-z]+_[0-9a-f]{32}")


@pytest.fixture
def server(serve):
    return serve(env={"HOOK_SECRET": "not-a-real-secret"})


def read_rows(server):
    """Yield (table name, raw key and value) for every row of a stopped server's estate."""
    with Store(server.home / "runtime/db") as store, store.read() as txn:
        for name in TABLES:
            for key, value in txn.raw.cursor(txn.dbs[name]):
                yield name, bytes(key) + b" " + bytes(value)


def list_files(server):
    roots = [server.home / "runtime" / name for name in ("souls", "strands", "buckets", "jobs")]
    return {path for root in roots for path in root.rglob("[!.]*")}


def create_bystander(server):
    strand = server.create_strand()
    server.send_and_wait(strand, "the needle of another soul")
    server.post("/mail/setup", {"project_id": "Demo"})
    for address in (ADDRESS, PEER_ADDRESS):
        server.post("/mail/register", {"project_id": "Demo", "address": address})
    server.stop()
    known_ids = {each for _, row in read_rows(server) for each in ID_PATTERN.findall(row)}
    server.start()
    return SimpleNamespace(strand=strand, known_ids=known_ids, files=list_files(server))


def create_integrations(server, soul):
    webhook = {"name": "hook", "adaptor": "github", "soul": soul, "credential": "HOOK_SECRET"}
    server.post("/webhooks", webhook)
    server.register_zone("both", souls=[soul, "soul_default"])
    token = server.register_zone("only", souls=[soul])
    with server.create_client(token) as client:
        for label in ("only:kept", "only:ended"):
            item = {"soul": soul, "label": label, "text": "needle", "request": label}
            strand = client.post("/ingest?wait_seconds=30", json=item).json()["strand"]
    server.call_api("DELETE", f"/strands/{strand}")
    return token


def create_busy_soul(server, model, project, job_command):
    """Return the soul's id, the token of its own zone and the pid of its running job."""
    soul = server.post("/souls", {"name": "busy", "memory": "needle", "sandbox": "off"})["id"]
    for name, value in (("SANDESH_PROJECT", "Demo"), ("SANDESH_ADDRESS", ADDRESS)):
        server.post(f"/souls/{soul}/environment", {"name": name, "value": value})
    token = create_integrations(server, soul)
    body = {"soul": soul, "name": "first", "directory": str(project)}
    strand = server.post("/strands", body)["strand"]["id"]
    server.call_api("PATCH", f"/strands/{strand}", {"name": "second"})
    server.post(f"/strands/{strand}/environment", {"name": "COLOUR", "value": "green"})
    server.call_api("PUT", f"/bucket/{soul}/{strand}/note.json", {"text": "needle"})
    server.post("/schedules", {"strand": strand, "text": "needle", "every_seconds": 3600})
    model.queue_replies(
        build_shell_reply(
            'for d in "$SANTI_SOUL_MEMORY_DIR" "$SANTI_STRAND_MEMORY_DIR"; do '
            'mkdir -p "$d"; ln -s "$PWD" "$d/project"; done',
            f"santi-mail send --to '{PEER_ADDRESS}' --subject report",
            f"santi job create needle '{job_command}'",
        ),
        build_tool_reply("spawn_agent", {"task": "needle", "name": "helper"}),
    )
    server.send_and_wait(strand, "needle", request="key")
    pid_path = project / "pid"
    pid = int(wait_until(lambda: pid_path.exists() and pid_path.read_text(), "the job's pid"))
    fork = server.post(f"/strands/{strand}/fork")["strand"]["id"]
    model.queue_replies(build_error_reply(401), build_stalled_reply("needle"))
    server.send_and_wait(fork, "needle")
    request_count = len(model.requests)
    server.send(strand, "needle")
    wait_until(lambda: len(model.requests) > request_count, "the stalled request")
    server.send(strand, "a pending needle")
    assert len({hit["soul"] for hit in server.get("/search", query="needle")["hits"]}) == 2
    return SimpleNamespace(id=soul, token=token, job_pid=pid)


def assert_no_trace(server, soul, bystander, project):
    assert not is_running(soul.job_pid)
    with closing(sqlite3.connect(server.home / "search/transcripts.sqlite")) as index:
        assert index.execute("SELECT strand FROM strands").fetchall() == [(bystander.strand,)]
    hits = server.get("/search", query="needle")["hits"]
    assert {hit["strand"] for hit in hits} == {bystander.strand}
    assert list_files(server) == bystander.files
    assert (project / "pid").exists()
    assert [(zone["id"], zone["souls"]) for zone in server.get("/downstreams")] == [
        ("both", ["soul_default"])
    ]
    with server.create_client(soul.token) as client:
        assert client.get("/turn-events").status_code == 401
    draft = {"project_id": "Demo", "from": PEER_ADDRESS, "to": [ADDRESS], "subject": "s"}
    assert "is not registered" in server.http.post("/mail/send", json=draft).text
    inbox = server.post("/mail/inbox", {"project_id": "Demo", "recipient": PEER_ADDRESS})
    assert "report" in str(inbox)
    assert server.get("/errors") == []
    server.stop()
    remaining = [
        (table, row)
        for table, row in read_rows(server)
        if table != "identity"
        and (set(ID_PATTERN.findall(row)) - bystander.known_ids or b"busy" in row)
    ]
    assert remaining == []
    assert_doctor_passes(server)


def assert_doctor_passes(server):
    doctor = server.run("santi-api", "doctor", "--deep")
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr


@pytest.fixture
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    yield directory
    (directory / "end").touch()


def test_deleted_soul_leaves_no_record_file_or_search_hit(server, model, project):
    bystander = create_bystander(server)
    soul = create_busy_soul(server, model, project, JOB_COMMAND)
    refused = server.run("santi", "soul", "delete", "busy", input="y\n")
    assert refused.returncode == 1 and "--yes" in refused.stderr
    for line in (
        *("3 strands", "1 sub-agent", "1 running turn", "1 pending message", "1 job"),
        *("1 schedule", "3 variables", "5 files", "the webhook hook", "the downstream only"),
    ):
        assert f"\n  {line}" in refused.stderr
    deleted = server.run("santi", "soul", "delete", "busy", "--yes")
    assert json.loads(deleted.stdout) == {"soul": soul.id, "removed": True}
    assert_no_trace(server, soul, bystander, project)


def test_deletion_finishes_after_sigkill(server, model, project):
    """The job ignores SIGTERM and the index is locked, so the deletion cannot finish first."""
    bystander = create_bystander(server)
    soul = create_busy_soul(server, model, project, f'trap "" TERM; {JOB_COMMAND}')
    with closing(sqlite3.connect(server.home / "search/transcripts.sqlite")) as index:
        index.execute("BEGIN EXCLUSIVE")
        with server.create_client() as client, pytest.raises(httpx.ReadTimeout):
            client.delete(f"/souls/{soul.id}", timeout=0.5)
        wait_until(lambda: len(server.get("/strands", soul=soul.id)) <= 2, "the idle strands' end")
        assert server.http.post("/strands", json={"soul": soul.id}).status_code == 404
        assert server.get(f"/souls/{soul.id}")["deleting"]
        server.kill()
    assert_doctor_passes(server)
    (project / "end").touch()
    server.start()
    wait_until(lambda: server.http.get(f"/souls/{soul.id}").status_code == 404, "the removal")
    assert_no_trace(server, soul, bystander, project)


@pytest.mark.skipif(not detect_support().is_available, reason="No sandbox here.")
def test_cache_directory_is_counted_and_removed(shared):
    souls = [shared.post("/souls")["id"] for _ in range(2)]
    for soul in souls:
        shared.model.queue_replies(build_shell_reply("echo needle > $XDG_CACHE_HOME/file"))
        shared.send_and_wait(shared.create_strand(soul), "go")
    assert shared.get(f"/souls/{souls[0]}/inventory")["file_count"] == 1
    assert shared.call_api("DELETE", f"/souls/{souls[0]}")["removed"]
    assert [(shared.home / "cache" / soul).exists() for soul in souls] == [False, True]


def test_confirmation_on_a_terminal(shared):
    soul = shared.post("/souls")["id"]
    for answer, expected_status in ((b"\n", 200), (b"y\n", 404)):
        controller, terminal = pty.openpty()
        with open(controller, "wb", 0) as keyboard, open(terminal, "rb") as stdin:
            keyboard.write(answer)
            shared.run("santi", "soul", "delete", soul, stdin=stdin)
        assert shared.http.get(f"/souls/{soul}").status_code == expected_status
    assert shared.http.delete("/souls/soul_default").status_code == 409


def test_owner_of_another_soul_continues_without_its_deleted_child(server, model):
    souls = [server.post("/souls", {"name": name})["id"] for name in ("worker", "manager")]
    server.stop()
    with (server.home / "santi.toml").open("a") as config:
        config.write(f'\n[agents]\nsouls = ["{souls[0]}"]\n')
    server.start()
    owner = server.create_strand("manager")
    spawn = build_tool_reply("spawn_agent", {"task": "Work.", "soul": "worker"})
    model.queue_replies(spawn, build_stalled_reply("Working"))
    sent = server.send(owner, "Delegate.")
    wait_until(lambda: len(model.requests) == 2, "the child's request")
    assert server.call_api("DELETE", "/souls/worker")["removed"]
    assert server.wait_for_receipt(sent)["state"] == "completed"
    assert "was stopped" in model.requests[-1].messages[-1].text
    assert [each["id"] for each in server.get("/strands")] == [owner]
    assert_doctor_passes(server)
