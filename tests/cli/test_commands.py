"""The commands that make one request, against a real server."""

import os

from tests.support.model import (
    build_error_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
)
from tests.support.server import wait_until


def test_create_send_and_inspect_strand(santi, shared):
    assert santi("health")["ok"]
    strand = santi("strand", "create")["strand"]["id"]
    inbox_id = santi("strand", "send", strand, "hello")["receipt"]["inbox_id"]
    assert santi("receipt", inbox_id, "--wait", "30")["reply"] == "ok"
    messages = santi("strand", "messages", env={"SANTI_STRAND_ID": strand})
    assert [message["text"] for message in messages] == ["hello", "ok"]
    assert santi("strand", "fork", "--strand", strand)["strand"]["parent"] == strand
    assert santi("strand", "budget", strand)["estimate"]["total"] > 0


def test_rejected_request_exits_1_with_server_message(santi, shared):
    result = santi.run("strand", "get", "ss_none", status=1)
    assert shared.http.get("/strands/ss_none").json()["message"] in result.stderr
    assert not result.stdout


def test_soul_and_strand_settings_and_usage(santi, shared):
    soul = santi("soul", "create", "--memory-file", "-", input="\ufeffLikes tea.")["id"]
    strand = santi("--soul", soul, "strand", "create")["strand"]["id"]
    assert [each["id"] for each in santi("strand", "list", "--soul", soul)] == [strand]
    assert "Likes tea." in santi("strand", "materials", strand)["text"]
    changed = santi("soul", "set", soul, "--daily-tokens", "9000", "--approvals", "on")
    assert (changed["daily_tokens"], changed["approvals"]) == (9000, True)
    changed = santi("soul", "set", soul, "--daily-tokens", "none")
    assert (changed["daily_tokens"], changed["approvals"]) == (None, True)
    assert santi("strand", "set", strand, "--provider", "test")["strand"]["provider"] == "test"
    assert santi("strand", "set", strand, "--provider", "default")["strand"]["provider"] is None
    assert "'off'" in santi.run("strand", "set", strand, "--provider", "off", status=1).stderr

    shared.model.queue_replies(build_text_reply("hi", usage=(70, 5)))
    turn = shared.send_and_wait(strand, "hello")["turn"]["id"]
    (day,) = santi("usage", "--soul", soul)
    rows = [day, santi("usage", "--strand", strand), santi("usage", "--turn", turn)]
    expected = {"input": 70, "output": 5, "cached": 0, "cache_write": 0}
    expected |= {"cost_usd": None, "cost_partial": True}
    assert [row["tokens"] for row in rows] == [expected] * 3


def test_resolve_unknown_effect_and_withdraw_pending_message(santi, shared, strand):
    shared.model.queue_replies(build_shell_reply("true\nsleep 60" + " " * 1000 + "; unseen"))
    turn = shared.send(strand, "go")["turn"]["id"]
    wait_until(lambda: shared.get("/effects", state="dispatching"))
    pending_id = shared.send(strand, "never mind")["receipt"]["inbox_id"]
    inbox = santi.open_terminal("strand", "inbox", strand)
    inbox.wait_for_text(f"{pending_id}  never mind")
    assert santi("strand", "withdraw", pending_id)["state"] == "withdrawn"
    assert santi("turn", "stop", turn)["accepted"]

    effect = santi("effect", "list", "--state", "unknown")[0]["effect"]["id"]
    table = santi.open_terminal("effect", "list")
    table.wait_for_text(f"{effect}  unknown")
    table.wait_for_text("$ true ⏎ sleep 60…")
    santi("effect", "resolve", effect, "--outcome", "not-applied", "--evidence", "no marker")
    assert santi("effect", "query", effect)["effect"]["state"] == "resolved_not_applied"


def test_failed_turn_is_listed_with_remedy_and_retried(santi, shared, strand):
    shared.model.queue_replies(build_error_reply(401))
    result = santi.run("strand", "send", strand, "hello", "--wait", "30", status=1)
    assert f"santi strand drive {strand}" in result.stderr
    (failed,) = santi("receipt", "--state", "turn-failed")
    assert santi("receipt", "--state", "turn-failed", "--strand", strand[:-4]) == [failed]
    assert santi("receipt", "--state", "turn-failed", "--strand", shared.create_strand()) == []
    (incident,) = santi("errors", "--scope-kind", "strand", "--scope-id", strand)
    assert santi("errors", "--strand", strand) == [incident]
    assert santi("errors", "--strand", shared.create_strand()) == []
    santi.open_terminal("errors", columns=400).wait_for_text(f"Remedy: {incident['remedy']}")
    assert santi("strand", "drive", strand)["state"] == "started"
    assert shared.wait_for_receipt(failed)["state"] == "completed"


def test_send_with_stdin_image_idempotency_key_and_interrupt(santi, shared, strand, tmp_path):
    (image := tmp_path / "misnamed.jpg").write_bytes(b"\x89PNG")
    shared.model.queue_replies(build_stalled_reply())
    first = shared.send(strand, "slow")
    wait_until(lambda: shared.model.open_stream_count)
    send = ("strand", "send", strand, "--request", "k", "--image", str(image), "--wait", "30")
    sent = santi(*send, "--interrupt", input="é\nfrom stdin")
    assert sent["message"]["message"]["content"]["parts"] == [
        {"type": "text", "text": "é\nfrom stdin"},
        {"type": "image", "mime_type": "image/png", "data_base64": "iVBORw=="},
    ]
    assert shared.wait_for_receipt(first)["state"] == "stopped"
    assert santi(*send, input="é\nfrom stdin")["receipt"] == sent["receipt"]


def test_latest_history_is_merged_across_pages(santi, shared, strand):
    # Large enough that the server's page size limit splits the history.
    shared.model.queue_replies(
        *(build_text_reply("ok", thinking=character * 2_200_000) for character in "abc")
    )
    turns = [shared.send_and_wait(strand, str(number))["turn"]["id"] for number in range(3)]
    assert "Link" in shared.http.get(f"/strands/{strand}/runtime?order=desc").headers
    runtime = santi("strand", "runtime", strand)
    assert [turn["id"] for turn in runtime["turns"]] == turns
    assert [message["text"] for message in runtime["messages"]] == shared.list_message_texts(strand)
    assert [entry["seq"] for entry in santi("strand", "timeline", strand)] == [*range(1, 10)]
    latest = santi("strand", "get", strand, "--limit", "2")["messages"]
    assert [message["text"] for message in latest] == ["2", "ok"]


def test_compact_exec_capsule_and_query(santi, shared, strand):
    shared.send_and_wait(strand, "deploy the site")
    span = ("--from", "1", "--to", "2", "--summary", "Deployed.")
    assert santi("compact", "exec", strand, *span, "--dry")["dry"]
    record = ("--source", "me", "--reason", "long", "--risk", "none")
    compact = santi("compact", "capsule", "--strand", strand, *span, *record)["compact"]
    found = santi("compact", "query", "--compact", compact, "--keyword", "DEPLOY")
    assert [entry["text"] for entry in found["entries"]] == ["deploy the site"]
    first_page = santi.run("compact", "query", "--compact", compact, "--page-size", "1")
    assert "--page-index 1" in first_page.stderr
    rejected = santi.run("compact", "query", "--compact", compact, "--page-size", "9999", status=1)
    assert "--page-size" in rejected.stderr


def test_object_upload_and_download_round_trip(santi, strand, tmp_path):
    bucket, data = f"santi://soul_default/{strand}", os.urandom(300_000)
    (source := tmp_path / "source").write_bytes(data)
    unusual_uri = f"{bucket}/a dir/100% é?#.bin"
    assert santi("object", "put", unusual_uri, str(source))["bytes"] == len(data)
    santi("object", "put", f"{bucket}/piped", input=data, text=False)
    assert santi.run("object", "get", unusual_uri, input=b"", text=False).stdout == data
    santi.run("object", "get", f"{bucket}/piped", str(tmp_path / "copy"))
    assert (tmp_path / "copy").read_bytes() == data
    (listed,) = santi("object", "list", f"{bucket}/a ")
    santi.run("object", "delete", listed["uri"])
    assert [each["key"] for each in santi("object", "list", bucket)] == ["piped"]
    # An infinite upload, so this returns only if the client checks for a response while sending.
    rejected = santi.run("object", "put", "santi://soul_default/ss_none/k", "/dev/zero", status=1)
    assert "ss_none" in rejected.stderr


def test_downstream_token_is_valid_until_rotated_or_removed(santi, shared):
    def get_status_code(token):
        with shared.create_client(token) as client:
            return client.get("/turn-events").status_code

    first = santi("downstream", "add", "stim", "--soul", "soul_default")["token"]
    assert get_status_code(first) == 200
    santi.open_terminal("downstream", "list").wait_for_text("stim  stim:   soul_default")
    second = santi("downstream", "rotate", "stim")["token"]
    assert (get_status_code(first), get_status_code(second)) == (401, 200)
    santi.run("downstream", "remove", "stim")
    assert get_status_code(second) == 401


def test_variables_and_webhooks(santi, strand):
    santi("env", "set", "strand", strand, "SITE", "https://example.com/?a=b")
    assert santi("env", "list", "strand", strand)[0]["value"] == "https://example.com/?a=b"
    santi.run("env", "end", "strand", strand, "SITE")
    assert santi("env", "list", "strand", strand) == []
    hook = ("--adaptor", "github", "--soul", "soul_default", "--credential", "HOOK_SECRET")
    santi("webhook", "ensure", "issues", *hook, "--strategy", "per-thread")
    assert santi("webhook", "list")[0]["strategy"] == "per_thread"


def test_terminal_output_is_escaped_in_table_and_json(santi, shared, strand):
    shared.model.queue_replies(build_text_reply("a\x1b]0;title\x07\nb\x9b2J " + "漢" * 100))
    shared.send_and_wait(strand, "hello")
    table = santi.open_terminal("strand", "messages", strand)
    assert table.wait_for_exit() == 0
    heading, question, answer, warning = table.text.splitlines()
    assert (heading, question) == ("SEQ  FROM      TEXT", "1    operator  hello")
    assert answer.startswith(r"2    soul      a\x1b]0;title\x07 b\x9b2J 漢")
    assert answer.endswith("…")
    assert "--json" in warning
    document = santi.open_terminal("strand", "messages", strand, "--json")
    assert document.wait_for_exit() == 0
    assert rb"a\u001b]0;title\u0007\nb\u009b2J" in document.raw
