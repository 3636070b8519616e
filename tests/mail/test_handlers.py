"""Each verb's handler, through its route."""

import inspect

import pytest

from santi.mail.handlers import VERB_HANDLERS
from santi_contract.mail_verbs import VERBS
from tests.mail.project import get_row_ids


def test_every_verb_has_a_handler_and_a_typed_route(project):
    paths = project.server.get("/openapi.json")["paths"]
    assert VERB_HANDLERS.keys() == VERBS.keys()
    assert all(map(inspect.iscoroutinefunction, VERB_HANDLERS.values()))
    for name in VERBS:
        operation = paths[f"/api/v1/mail/{name}"]["post"]
        assert "$ref" in operation["requestBody"]["content"]["application/json"]["schema"]
    assert "limit" in project.expect_error("inbox", recipient=project.mainline, limit=0)


def test_to_overrides_cc_and_the_sender_is_excluded(project):
    track_one, track_two = project.tracks
    sent = project.call_verb(
        "send",
        **{"from": track_one},
        to=[f"{track_two};{track_one}"],
        cc=["all-tracks"],
        subject="s",
        kind="fyi",
    )
    assert list(sent) == [
        *("verb", "ok", "id", "to", "cc", "kind", "subject", "delivered"),
        *("context", "help", "warnings"),
    ]
    assert (sent["to"], sent["cc"], sent["delivered"]) == (track_two, project.mainline, 2)
    assert sent["context"] == {"project": project.id, "address": track_one}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cc": ["Track 9 - Nowhere"]}, "not registered"),
        ({"body_text": "lost"}, "body_text"),
        ({"to": []}, "no recipient"),
        ({"subject": ""}, "subject is empty"),
        ({"subject": "s" * 1001}, "over 1000"),
        ({"body": "é" * 600_000}, "over 1 MiB"),
        ({"from": "Mainline - Other"}, "not an address in project"),
        ({"project_id": "x" * 900}, "no mail project"),
    ],
)
def test_a_bad_send_delivers_to_nobody(project, change, cause):
    draft = {"from": project.mainline, "to": project.tracks, "subject": "s"}
    assert cause in project.expect_error("send", **draft | change)
    assert project.list_inbox_ids(project.tracks[0]) == []


def test_read_state_is_per_recipient(project):
    track_one, track_two = project.tracks
    first = project.send(track_one, cc=[track_two], body="text")
    assert "peek" in project.expect_error("fetch", recipient=track_one, peek=True)
    assert project.call_verb("fetch", recipient=track_one, mark=False)["marked_read"] == 0
    fetched = project.call_verb("fetch", recipient=track_one)
    assert (fetched["bodies"], fetched["marked_read"]) == ({str(first): "text"}, 1)
    assert (
        project.call_verb("fetch", recipient=track_one)["messages"] == f"0 unread for {track_one}"
    )
    assert (
        project.list_inbox_ids(track_one),
        project.list_inbox_ids(track_one, unread_only=False),
    ) == ([], [first])
    assert project.call_verb("status", address=track_two)["unread"] == 1
    project.send_reply(first, track_two)
    (row,) = project.call_verb("sent", **{"from": project.mainline})["messages"]
    assert (row["read_by"], row["replied_by"]) == (track_one, track_two)


def test_filters_and_pages(project):
    track_one, track_two = project.tracks
    ids = [
        project.send(track_one, subject="Große Straße", kind="request"),
        project.send(cc=[track_one], sender=track_two, subject="other"),
        project.send(track_one, subject="third", kind="request"),
    ]
    day = project.call_verb("inbox", recipient=track_one, fields=["created"])["messages"][-1][
        "created"
    ][:10]
    assert (
        project.list_inbox_ids(track_one)
        == project.list_inbox_ids(track_one, until=day, sender_project=project.id)
        == ids
    )
    assert project.list_inbox_ids(track_one, subject_like="STRASSE") == ids[:1]
    assert (
        project.list_inbox_ids(track_one, sender=track_two)
        == project.list_inbox_ids(track_one, offset=1, limit=1)
        == ids[1:2]
    )
    assert project.list_inbox_ids(track_one, kind="request", offset=1) == ids[2:]
    assert project.list_inbox_ids(track_one, since="2999-01-01 00:00:00") == []
    assert (
        get_row_ids(
            project.call_verb("fetch", recipient=track_one, subject_like="third")["messages"]
        )
        == ids[2:]
    )
    assert (
        project.call_verb("inbox", recipient=track_one, kind="request", limit=1)["unread"]
        == "1 of 2"
    )
    assert project.list_inbox_ids(track_one, kind="request") == ids[:1]
    assert project.list_inbox_ids(track_one, kind="request", unread_only=False, offset=1) == ids[2:]
    assert project.call_verb("inbox", recipient=track_one)["unread"] == "2 of 3"
    assert "YYYY-MM-DD" in project.expect_error("inbox", recipient=track_one, since="2026-02-30")


@pytest.mark.parametrize("address", ["Track 7 - Typo", "junk\0to", "x" * 1000])
def test_an_unknown_address_is_empty_with_a_warning(project, address):
    for verb, arguments in (("inbox", {}), ("fetch", {}), ("search", {"query": "x"})):
        assert (
            "not in the address book"
            in project.call_verb(verb, recipient=address, **arguments)["warnings"][0]
        )


def test_a_thread_shows_bodies_only_to_their_parties(project):
    track_one, track_two = project.tracks
    root = project.send(track_one, cc=[track_two], subject="RE: plan", body="a")
    answer = project.send_reply(root, track_one, body="b", all=True)
    private = project.send_reply(answer, project.mainline, body="c")
    sibling_reply = project.send_reply(root, track_two)
    visible_thread = project.call_verb("thread", msg_id=private, requester=track_two)
    assert [(row["id"], row["subject"]) for row in visible_thread["chain"]] == [
        (item, "RE: plan") for item in (root, answer, private)
    ]
    assert (list(visible_thread["bodies"].values()), visible_thread["withheld"]) == (["a", "b"], 1)
    full_thread = project.call_verb("thread", msg_id=root, replies=True, all_bodies=True)
    assert get_row_ids(full_thread["chain"]) == [root, answer, private, sibling_reply]
    assert (list(full_thread["bodies"].values()), full_thread["incomplete"]) == (
        ["a", "b", "c"],
        False,
    )
    later = project.send(track_two)
    listed = project.call_verb("threads")["threads"]
    assert [(row["id"], row["replies"]) for row in listed] == [(later, 0), (root, 3)]
    assert project.call_verb("threads", limit=1)["more"]


def test_mail_survives_unregistering_and_registering_again(project):
    track_one, track_two = project.tracks
    first = project.send(track_one)
    assert "Only" in project.expect_error("unregister", address=track_one, requester=track_two)
    assert (
        project.call_verb("unregister", address=track_one, requester=track_one)["result"]
        == "unregistered"
    )
    assert (
        project.call_verb("unregister", address=track_one, requester=project.mainline)["result"]
        == "absent"
    )
    participants = project.call_verb("addressbook", fields=["address", "status"])["participants"]
    assert participants[-1] == {"address": track_one, "status": "inactive"}
    assert (
        project.call_verb("send", **{"from": project.mainline}, to=["all-tracks"], subject="s")[
            "to"
        ]
        == track_two
    )
    assert project.call_verb("register", address=track_one)["result"] == "registered"
    assert project.call_verb("register", address=track_one)["result"] == "already"
    assert project.list_inbox_ids(track_one) == [first]


def test_a_grant_covers_outgoing_mail_only(project, create_project):
    other_project, grant = create_project(), {"cross_project": True, "by": "operator"}
    draft = {"from": project.mainline, "to": [other_project.mainline], "subject": "s"}
    assert "may not send" in project.expect_error("send", **draft)
    assert "admin" in project.expect_error("grant", **grant | {"by": "stranger"})
    project.call_verb("grant", **grant)
    sent = project.send(other_project.mainline)
    assert "may not send" in other_project.expect_error(
        "reply", **{"from": other_project.mainline}, parent_id=sent
    )
    other_project.call_verb("archive", by=other_project.mainline)
    assert "archived" in project.expect_error("send", **draft)
    assert other_project.list_inbox_ids(other_project.mainline) == [sent]
    other_project.call_verb("unarchive", by=other_project.mainline)
    project.call_verb("revoke", **grant)
    assert "may not send" in project.expect_error("send", **draft)
    assert "set once" in project.expect_error("init", admin="another")


def test_only_the_mainline_can_archive_and_a_dry_run_changes_nothing(project):
    assert "Only" in project.expect_error("archive", by="operator")
    assert project.call_verb("archive", by=project.mainline, dry_run=True)["dry_run"]
    project.send(project.tracks[0])
    assert project.call_verb("archive", by=project.mainline)["state"] == "archived"
    assert project.call_verb("archive", by=project.mainline)["result"] == "already"
    assert "already" in project.expect_error("archive", by=project.mainline, dry_run=True)
    assert "archived" in project.expect_error("register", address=f"Track 3 - {project.id}")


def test_admin_can_archive_a_project_without_participants(project):
    empty = {"project_id": f"{project.id}_empty"}
    project.call_verb("setup", **empty)
    assert project.call_verb("archive", by="operator", **empty)["state"] == "archived"


def test_a_tombstone_erases_what_the_project_sent(create_project):
    purged_project, other_project = create_project(tracks=60), create_project()
    for item in (purged_project, other_project):
        item.call_verb("grant", cross_project=True, by="operator")
    inside = [purged_project.send("all-tracks", body="x") for _ in range(5)]
    question = other_project.send(purged_project.mainline, body="question")
    answer = purged_project.send_reply(question, purged_project.mainline, body="answer")
    thanks = other_project.send_reply(answer, other_project.mainline)
    assert "Archive it first" in purged_project.expect_error("tombstone", by="operator", yes=True)
    purged_project.call_verb("archive", by=purged_project.mainline)
    assert "Confirm" in purged_project.expect_error("tombstone", by="operator")
    counts = purged_project.call_verb("tombstone", by="operator", dry_run=True)
    assert (counts["messages"], counts["bodies"], counts["cross_project"]) == (5, 6, 1)
    purged_project.call_verb("tombstone", by="operator", yes=True)

    assert other_project.call_verb("inbox", recipient=other_project.mainline)["unread"] == "0 of 0"
    thread = other_project.call_verb("thread", msg_id=thanks, requester=other_project.mainline)
    assert (get_row_ids(thread["chain"]), thread["incomplete"]) == ([question, thanks], True)
    assert get_row_ids(
        other_project.call_verb("thread", msg_id=question, replies=True)["chain"]
    ) == [
        question,
        thanks,
    ]
    assert "no message" in other_project.expect_error("thread", msg_id=inside[0])
    assert purged_project.call_verb("addressbook")["listening"] == "0/0"
    assert (
        purged_project.call_verb("inbox", recipient=purged_project.mainline)["unread"] == "0 of 0"
    )
    assert "retired" in purged_project.expect_error("setup")
    assert purged_project.id not in [
        row["project"] for row in other_project.call_verb("projects")["projects"]
    ]


def test_threads_are_ordered_by_their_latest_surviving_message(create_project):
    def list_thread_ids():
        return get_row_ids(project.call_verb("threads")["threads"])

    project, purged_project = create_project(), create_project()
    for item in (project, purged_project):
        item.call_verb("grant", cross_project=True, by="operator")
    incoming = purged_project.send(project.mainline)
    first, second = project.send(purged_project.mainline), project.send(project.tracks[0])
    answer = purged_project.send_reply(first, purged_project.mainline)
    project.send_reply(answer, project.mainline)
    third = project.send(project.tracks[0])
    purged_project.send_reply(first, purged_project.mainline)
    project.send_reply(incoming, project.mainline)
    assert list_thread_ids() == [incoming, first, third, second]

    purged_project.call_verb("archive", by=purged_project.mainline)
    purged_project.call_verb("tombstone", by="operator", yes=True)
    assert list_thread_ids() == [third, first, second]


def test_inbox_limits_total_body_size(project):
    track_one = project.tracks[0]
    sent = [project.send(track_one, body="." * 2**20) for _ in range(9)]
    answer = project.call_verb("inbox", recipient=track_one, with_body=True, full=True)
    assert list(answer["bodies"]) == [str(item) for item in sent[:8]]
    assert "offset 8" in answer["warnings"][0]
