"""The real `santi telegram` process, between a real server and the local Bot API server."""

import contextlib
import io
import itertools
import json
import os
import random
import re
import secrets
import shlex
import subprocess
import time
from pathlib import Path

import pytest
from PIL import Image

from santi_estate.records.inbox import MAX_PENDING_ITEMS
from tests.support.http_server import RequestHandler, run_http_server
from tests.support.model import (
    build_error_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
)
from tests.support.server import BIN_DIRECTORY, wait_until
from tests.support.telegram_api import BOT_TOKEN, run_telegram_api

USER, OTHER_USER, GROUP = 123456789, 555, -100
MANUAL = Path(__file__).parents[2] / "docs/telegram.md"


class Bridge:
    def __init__(self, server, telegram, directory):
        zone = f"tg{secrets.token_hex(4)}"
        self.prefix, self.log_path, self.process = f"{zone}:", directory / "bridge.log", None
        self.env = server.env | {
            "SANTI_API_URL": server.url,
            "SANTI_API_KEY": server.register_zone(zone),
            "TELEGRAM_API_URL": telegram.url,
            "TELEGRAM_BOT_TOKEN": BOT_TOKEN,
            "TELEGRAM_STATE_DIRECTORY": str(directory / "state"),
            "TELEGRAM_ZONE_PREFIX": self.prefix,
        }

    def start(self, *arguments, **env):
        with self.log_path.open("ab") as log:
            command = [BIN_DIRECTORY / "santi", "telegram", *arguments]
            self.process = subprocess.Popen(command, env=self.env | env, stdout=log, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def read_log(self):
        return self.log_path.read_text()


@contextlib.contextmanager
def open_bridge(server, telegram, directory):
    bridge = Bridge(server, telegram, directory)
    try:
        yield bridge
    finally:
        bridge.kill()
        print(bridge.read_log())
    assert "Traceback" not in bridge.read_log()
    assert bridge.env["TELEGRAM_BOT_TOKEN"].partition(":")[2] not in bridge.read_log()


@pytest.fixture
def telegram():
    with run_telegram_api() as api:
        yield api


@pytest.fixture
def bridge(shared, telegram, tmp_path):
    with open_bridge(shared, telegram, tmp_path) as each:
        yield each


def exchange_message(telegram, text=None, *, reply_count=1, chat_id=USER, **fields):
    """Send a message as USER, and return the next `reply_count` texts in the chat, joined."""
    start = len(telegram.list_texts(chat_id))
    telegram.add_message(USER, text, chat_id=chat_id, **fields)
    wait_until(lambda: len(telegram.list_texts(chat_id)) >= start + reply_count, "a reply")
    return "".join(telegram.list_texts(chat_id)[start:])


def test_manual_example_carries_a_conversation(shared, telegram, bridge):
    model = shared.model
    bridge.start(
        *shlex.split(re.search(r"^santi telegram (--allow \d+)", MANUAL.read_text(), re.M)[1])
    )
    assert "/new" in exchange_message(telegram, "/start")
    telegram.add_message(OTHER_USER, "unlisted", chat_id=GROUP)
    long_text = "<b> & _word " * 500
    telegram.flood_wait_seconds = 1
    model.queue_replies(build_text_reply(long_text + "end"))
    assert exchange_message(telegram, "first", reply_count=2) == long_text + "end"
    assert len(model.requests) == 1

    model.queue_replies(build_stalled_reply())
    telegram.add_message(USER, "second")
    wait_until(lambda: len(model.requests) == 2 and USER in telegram.actions, "typing")
    assert "first" in model.requests[-1].data.decode()
    assert exchange_message(telegram, "/stop@santi_bot") == "Stopped."
    wait_until(lambda: not model.open_stream_count, "the stop")

    assert "new conversation" in exchange_message(telegram, "/new")
    model.queue_replies(build_error_reply(400))
    assert "failed" in exchange_message(telegram, "third")
    assert len(model.requests[-1].messages) == 1

    model.queue_replies(build_text_reply("in the group"))
    assert exchange_message(telegram, "fourth", chat_id=GROUP) == "in the group"
    assert len(shared.get("/strands", label=bridge.prefix)) == 3
    assert sum("failed" in text for text in telegram.list_texts(USER)) == 1

    model.queue_replies(
        build_shell_reply("santi job create check 'sleep 300'"),
        build_text_reply("started"),
    )
    model.default = lambda request: build_text_reply("the job ended")
    assert exchange_message(telegram, "run a job") == "started"
    strands = {each["id"] for each in shared.get("/strands", label=bridge.prefix)}
    (job,) = [each for each in shared.get("/jobs", all=True) if each["origin"]["strand"] in strands]
    shared.http.post(f"/jobs/{job['id']}/cancel", headers={"x-santi-soul-id": "soul_default"})
    wait_until(lambda: "the job ended" in telegram.list_texts(USER), "the job's reply")

    (strand,) = shared.get("/strands", label=f"{bridge.prefix}4242/{GROUP}/")
    bridge.kill()
    model.queue_replies(build_error_reply(400))
    shared.send_and_wait(strand["id"], "fails while the bridge is down")
    bridge.start(f"--allow={USER}")
    wait_until(lambda: "failed" in telegram.list_texts(GROUP)[-1], "the failure")


def test_group_senders_topics_and_a_scheduled_reply_after_a_migration(shared, telegram, bridge):
    anonymous_admin, supergroup = 1087968824, -1001000
    bridge.start(f"--allow={USER},{anonymous_admin}")
    telegram.add_message(anonymous_admin, "anonymous", chat_id=GROUP, sender_chat={"id": GROUP})
    telegram.add_message(USER, chat_id=GROUP, new_chat_title="a service message")
    assert exchange_message(telegram, "hello", chat_id=GROUP) == "ok"
    (strand,) = shared.get("/strands", label=bridge.prefix)
    assert shared.list_message_texts(strand["id"]) == ["hello", "ok"]

    telegram.topics.add((supergroup, 7))
    for thread_id, is_topic, expected in [(7, True, 7), (7, False, 0), (8, True, 0)]:
        fields = {"message_thread_id": thread_id, "is_topic_message": is_topic}
        assert exchange_message(telegram, "topic", chat_id=supergroup, **fields) == "ok"
        assert telegram.messages[-1]["topic"] == expected

    telegram.migrated_chats[GROUP] = supergroup
    shared.model.queue_replies(build_text_reply("a reminder"))
    shared.post("/schedules", {"strand": strand["id"], "text": "remind them", "in_seconds": 1})
    wait_until(lambda: "a reminder" in telegram.list_texts(supergroup), "the schedule's reply")


def test_full_inbox_rejects_its_message_and_blocks_no_other_chat(server, telegram, tmp_path):
    with open_bridge(server, telegram, tmp_path) as bridge:
        bridge.start(f"--allow={USER}")
        assert exchange_message(telegram, "hello") == "ok"
        (strand,) = server.get("/strands", label=bridge.prefix)
        server.post(f"/strands/{strand['id']}/pause")
        zone = server.create_client(bridge.env["SANTI_API_KEY"])
        item = {"soul": "soul_default", "label": f"{bridge.prefix}4242/{USER}/0", "text": "x"}
        for keys in itertools.batched(range(MAX_PENDING_ITEMS), 1000, strict=True):
            items = [item | {"request": str(key)} for key in keys]
            zone.post("/ingest/batch", json={"items": items}).raise_for_status()

        assert "not accepted" in exchange_message(telegram, "one too many")
        assert exchange_message(telegram, "another chat", chat_id=GROUP) == "ok"


class _TranscriptionHandler(RequestHandler):
    def do_POST(self):
        body = self.read_body()
        is_valid = self.path == "/v1/audio/transcriptions" and all(
            each in body for each in (b'filename="voice.ogg"', b"OggS", b"whisper-1")
        )
        headers = {"Content-Type": "application/json"}
        self.send_body(200 if is_valid else 400, json.dumps({"text": "spoken"}).encode(), headers)


def test_photos_documents_and_voice_notes_reach_the_model(shared, telegram, bridge):
    requests = shared.model.requests
    with run_http_server(_TranscriptionHandler) as transcriber:
        bridge.start(
            f"--allow={USER}, {OTHER_USER}",
            "--transcription-model=whisper-1",
            OPENAI_BASE_URL=f"{transcriber.url}/v1",
            OPENAI_API_KEY="dummy",
        )
        Image.new("RGB", (64, 64)).save(jpeg := io.BytesIO(), "JPEG")
        sizes = [
            telegram.add_file(b"thumbnail", width=8),
            telegram.add_file(jpeg.getvalue(), width=64),
        ]
        exchange_message(telegram, photo=sizes, caption="a caption")
        assert "a caption" in requests[-1].messages[-1].text
        assert len(requests[-1].messages[-1].images) == 1

        name = f"{secrets.token_hex(4)} é.txt"
        exchange_message(telegram, document=telegram.add_file(b"content", file_name=name))
        (path,) = shared.home.rglob(name)
        assert path.read_bytes() == b"content"
        attachments = path.parents[1]
        attachments.symlink_to(attachments.rename(attachments.with_name("moved")))
        assert "not a symlink" in exchange_message(telegram, document=telegram.add_file(b"second"))

        exchange_message(telegram, voice=telegram.add_file(b"OggS", duration=1))
        assert "spoken" in requests[-1].messages[-1].text
        for fields, expected in [
            ({"voice": telegram.add_file(b"noise", duration=1)}, "Transcription failed"),
            ({"document": telegram.add_file(b"", file_size=2**24)}, "the limit is"),
            ({"location": {"latitude": 0, "longitude": 0}}, "Send text"),
        ]:
            assert expected in exchange_message(telegram, **fields)
        assert len(requests) == 3

    telegram.blocked_chats.add(OTHER_USER)
    telegram.add_message(OTHER_USER, "hello")
    wait_until(lambda: "blocked by the user" in bridge.read_log(), "the skipped reply")
    assert exchange_message(telegram, "later replies are delivered")


def test_without_allowed_users_it_prints_ids_and_answers_nobody(shared, telegram, bridge):
    bridge.start()
    telegram.add_message(USER, "/start")
    telegram.add_message(OTHER_USER, "hello")
    wait_until(lambda: not telegram.updates, "the confirmation")
    assert f"--allow {USER}" in bridge.read_log()
    assert f"--allow {OTHER_USER}" in bridge.read_log()
    assert (telegram.messages, shared.get("/strands", label=bridge.prefix)) == ([], [])


def test_rejected_bot_token_ends_the_bridge_without_being_logged(bridge):
    bridge.env["TELEGRAM_BOT_TOKEN"] = "4242:another-dummy"
    bridge.start()
    assert bridge.process.wait(60) == 1
    assert "Check TELEGRAM_BOT_TOKEN" in bridge.read_log()


KILL_COUNT = int(os.environ.get("TELEGRAM_KILLS", "3"))


@pytest.mark.timeout(120 + 10 * KILL_COUNT)
def test_random_kills_lose_no_message_and_answer_none_twice(server, model, telegram, tmp_path):
    def find_markers(texts):
        return re.findall(r"marker-\d+", " ".join(texts))

    def echo_new_markers(request):
        roles = [each.role for each in request.messages]
        start = max((i + 1 for i, role in enumerate(roles) if role == "assistant"), default=0)
        markers = find_markers(each.text for each in request.messages[start:])
        return build_text_reply(" ".join(["echo", *markers]), delay_seconds=0.02)

    model.default = echo_new_markers
    rng = random.Random(int(os.environ.get("TELEGRAM_SEED", "1")))
    expected = {USER: [], OTHER_USER: []}
    with open_bridge(server, telegram, tmp_path) as bridge:
        bridge.env["TELEGRAM_ALLOWED_USERS"] = f"{USER},{OTHER_USER}"
        bridge.start()
        for kill_index in range(KILL_COUNT):
            request_count = len(model.requests)
            for index in range(12):
                user = rng.choice(list(expected))
                expected[user].append(f"marker-{kill_index * 12 + index}")
                telegram.add_message(user, expected[user][-1])
            wait_until(lambda count=request_count: len(model.requests) > count, "a turn")
            time.sleep(rng.uniform(0, 0.1))
            if kill_index % 3 != 1:
                bridge.kill()
                bridge.start()
            if kill_index % 3 != 0:
                server.restart()
        for user, markers in expected.items():
            wait_until(
                lambda user=user, markers=markers: (
                    set(find_markers(telegram.list_texts(user))) == set(markers)
                ),
                "every reply",
            )
        wait_until(lambda: not telegram.updates, "the confirmation")
    for user, markers in expected.items():
        (strand,) = server.get("/strands", label=f"{bridge.prefix}4242/{user}/")
        texts = server.list_message_texts(strand["id"])
        assert find_markers(text for text in texts if not text.startswith("echo")) == markers
        assert find_markers(text for text in texts if text.startswith("echo")) == markers
