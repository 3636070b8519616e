"""The search index, over mail and transcripts."""

import json
import shutil
import sqlite3
import stat
from contextlib import closing

import pytest

from tests.mail.project import MailProject, get_row_ids
from tests.support.model import build_shell_reply, build_text_reply
from tests.support.server import Server, wait_until


def search_mail(project, query, address=None, **arguments):
    return project.call_verb(
        "search", query=query, recipient=address or project.mainline, **arguments
    )["hits"]


def send_to_mainline(project, subject, body=None):
    return project.send(project.mainline, sender=project.tracks[0], subject=subject, body=body)


def search_transcripts(server, query, **arguments):
    answer = server.get("/search", query=query, **arguments)
    assert answer["total"] == len(answer["hits"])
    return [(hit["strand"], hit["kind"]) for hit in answer["hits"]]


def read_index_bytes(server):
    return b"".join(path.read_bytes() for path in (server.home / "search").glob("*.sqlite"))


@pytest.fixture(scope="module")
def indexed_project(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home")) as server:
        project = MailProject(server)
        send_to_mainline(project, "Gateway timeout", "see foo.py and CR-01 at the café")
        send_to_mainline(
            project, "Lunch", "the gateway to a long and winding afternoon, with no timeout"
        )
        project.send(project.tracks[1], subject="Gateway")
        send_to_mainline(project, "明日の天気予報", "오늘날씨는 วันนี้อากาศดี")
        yield project


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ("gateway", [1, 2]),
        ('"gateway timeout"', [1]),
        ("CAFE", [1]),
        ("gate* NOT lunch", [1]),
        ("subject:lunch OR absent", [2]),
        ("NEAR(gateway timeout, 1)", [1]),
        ("foo.py", [1]),
        ("gateway AND (CR-01 OR it's)", [1]),
        ("body:foo.p*", [1]),
        ("timeouts", []),
        ("天気", [4]),
        ("subject:天気* NOT 気天", [4]),
        ("날씨 อากาศ", [4]),
    ],
)
def test_queries(indexed_project, query, ids):
    assert get_row_ids(search_mail(indexed_project, query)) == ids


@pytest.mark.parametrize("query", ['"unclosed', "a AND", "(a", "", "a\0b", "(" * 500, "a " * 1500])
def test_invalid_query_is_rejected(indexed_project, query):
    assert "query" in indexed_project.expect_error(
        "search", query=query, recipient=indexed_project.mainline
    )


def test_pages_snippets_and_the_sender_filter(indexed_project):
    page = indexed_project.call_verb(
        "search", query="gateway", recipient=indexed_project.mainline, limit=1, offset=1
    )
    assert (get_row_ids(page["hits"]), page["total"]) == ([2], 2)
    assert (
        search_mail(indexed_project, "winding")[0]["snippet"]
        == "the gateway to a long and [winding] afternoon…"
    )
    assert search_mail(indexed_project, "gateway", sender_project="Far") == '0 for "gateway"'


def test_index_is_private_rebuilds_itself_and_drops_tombstoned_mail(server):
    project, index_directory = MailProject(server), server.home / "search"
    index = index_directory / "mail.sqlite"
    assert not index_directory.exists()
    sent = [send_to_mainline(project, "zanzibar")]
    wait_until(lambda: b"zanzibar" in read_index_bytes(server), "mail to be indexed unasked")
    for damage in (
        lambda: shutil.rmtree(index_directory),
        lambda: index.write_bytes(b"not a database" * 500),
        lambda: index.write_bytes(index.read_bytes()[:5000]),
        lambda: project.call_verb("reindex"),
    ):
        damage()
        sent.append(send_to_mainline(project, "zanzibar"))
        assert sorted(get_row_ids(search_mail(project, "zanzibar"))) == sent
    assert [stat.S_IMODE(path.stat().st_mode) for path in (index_directory, index)] == [
        0o700,
        0o600,
    ]

    project.call_verb("init", admin="operator")
    project.call_verb("archive", by=project.mainline)
    project.call_verb("tombstone", by="operator", yes=True)
    assert b"zanzibar" not in read_index_bytes(server)
    assert get_row_ids(search_mail(project, "zanzibar")) == []


@pytest.fixture(scope="module")
def indexed_transcript(indexed_project):
    server = indexed_project.server
    strand = server.create_strand()
    server.send_and_wait(strand, "Kubernetes is NOT on port8080 (tank 2) 今日の天気はAPIで")
    return server


@pytest.mark.parametrize(
    ("query", "plain", "match"),
    [
        ("Kuber", True, "[Kubernetes]"),
        ("port80", True, "[port8080]"),
        ("天気", True, "今日の[天気]はAPIで"),
        ("天気", False, "今日の[天気]はAPIで"),
        ("api", False, "は[API]で"),
        ("(tank", True, "([tank] 2)"),
        ("(tank", False, "([tank] 2)"),
        ('"tank', False, "([tank] 2)"),
        ("NOT on ->", True, "[NOT] [on]"),
        ('"is not" Kub', True, "[Kubernetes] [is NOT]"),
        ('"Kuber"', True, None),
        ("Kuber", False, None),
        ("K", True, None),
        ('"', True, None),
        ("*", True, None),
    ],
)
def test_transcript_queries(indexed_transcript, query, plain, match):
    hits = indexed_transcript.get("/search", query=query, plain=plain)["hits"]
    snippets = [hit["snippet"] for hit in hits if hit["kind"] == "incoming"]
    assert [match in snippet for snippet in snippets] == ([True] if match else [])


def test_invalid_operator_is_explained(indexed_transcript):
    response = indexed_transcript.http.get("/search", params={"query": "tank AND"})
    assert response.status_code == 400
    assert "both sides of AND" in response.json()["message"]


def test_index_with_an_old_tokenization_is_rebuilt(indexed_transcript):
    assert search_transcripts(indexed_transcript, "天気")
    with closing(sqlite3.connect(indexed_transcript.home / "search/transcripts.sqlite")) as db:
        db.executescript("DELETE FROM entries; PRAGMA user_version = 0")
    assert search_transcripts(indexed_transcript, "天気")


def test_transcripts(server, model):
    parent, soul = server.create_strand(), server.post("/souls", {})["id"]
    model.queue_replies(build_shell_reply("echo needle"), build_text_reply("a needle, indeed"))
    assert not (server.home / "search").exists()
    server.send_and_wait(parent, "find the needle")
    wait_until(lambda: b"indeed" in read_index_bytes(server), "indexing without a search")
    kinds = ["call", "incoming", "result", "spoken"]
    assert sorted(search_transcripts(server, "needle")) == [(parent, kind) for kind in kinds]

    fork, unrelated_strand = (
        server.post(f"/strands/{parent}/fork")["strand"]["id"],
        server.create_strand(soul),
    )
    for strand in (parent, fork, unrelated_strand):
        server.send_and_wait(strand, "haystack")
    assert len(search_transcripts(server, "haystack")) == 3
    assert search_transcripts(server, "haystack", soul=soul) == [(unrelated_strand, "incoming")]
    assert sorted(search_transcripts(server, "haystack OR indeed", strand=fork)) == [
        (parent, "spoken"),
        (fork, "incoming"),
    ]
    (hit,) = json.loads(server.run("santi", "search", "find", "needle").stdout)
    assert (hit["seq"], hit["snippet"]) == (1, "[find] the [needle]")

    server.call_api("DELETE", f"/strands/{parent}")
    assert sorted(search_transcripts(server, "needle")) == [(fork, kind) for kind in kinds]
    assert len(search_transcripts(server, "haystack")) == 2


def test_ranking_pages_and_totals(server):
    strand = server.create_strand()
    for padding_count in (20, 0, 40, 10):
        server.send_and_wait(strand, "needle " + "hay " * padding_count)
    seqs = [3, 7, 1, 5]  # Shortest first.
    for scope in ({}, {"strand": strand}, {"soul": "soul_default"}):
        for offset in (0, 3, 100):
            page = server.get("/search", query="needle", limit=2, offset=offset, **scope)
            assert [hit["seq"] for hit in page["hits"]] == seqs[offset : offset + 2]
            assert page["total"] == len(seqs)
