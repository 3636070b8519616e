"""Usage and daily caps across midnight UTC, on a server whose local time zone is not UTC."""

import threading
import time
from datetime import UTC, datetime

import pytest

from tests.support.model import build_shell_reply, build_text_reply
from tests.support.server import wait_until
from tests.support.shifted_clock import ShiftedClock

MIDNIGHT = datetime(2041, 1, 1, tzinfo=UTC).timestamp()
OLD_DAY, NEW_DAY = "2040-12-31", "2041-01-01"
USAGE = (900, 100)  # 1,000 tokens, and 0.001 USD.


def set_time(clock, unix_seconds):
    clock.set_offset(int(unix_seconds - time.time()))


def list_daily_totals(server, unit="day"):
    return [
        (row["day"], row["tokens"]["input"], row["tokens"]["cost_usd"])
        for row in server.get("/usage", by=unit)
    ]


def wait_for_cap(server, strand):
    turn_id = wait_until(lambda: server.get(f"/strands/{strand}")["strand"]["turn"])
    return wait_until(lambda: server.get(f"/turns/{turn_id}").get("waiting"))


@pytest.fixture
def clock(tmp_path):
    shifted = ShiftedClock(tmp_path)
    set_time(shifted, MIDNIGHT - 3600)
    return shifted


@pytest.fixture
def server(serve, model, clock):
    model.default = lambda request: build_text_reply("ok", usage=USAGE)
    config = "prices = { input = 1, output = 1 }\n"
    return serve(command=clock.command, config=config, env={"TZ": "LOCAL-9"})


def test_turn_that_spans_midnight_is_billed_by_round(server, model, clock):
    gate, strand = threading.Event(), server.create_strand()
    model.queue_replies(
        build_shell_reply("true", usage=USAGE), build_text_reply("ok", usage=(1900, 100), gate=gate)
    )
    sent = server.send(strand, "go")
    wait_until(lambda: len(model.requests) == 2)
    set_time(clock, MIDNIGHT + 5)
    gate.set()
    server.wait_for_receipt(sent)
    expected = [(NEW_DAY, 1900, 0.002), (OLD_DAY, 900, 0.001)]
    assert list_daily_totals(server) == list_daily_totals(server, "model") == expected
    (turn,) = server.get("/usage", by="turn", strand=strand)
    (soul,) = server.get("/usage", by="soul")
    assert turn["tokens"]["cost_usd"] == soul["tokens"]["cost_usd"] == 0.003


@pytest.mark.parametrize(
    ("cap", "reason"),
    [({"daily_tokens": 1000}, "token_cap"), ({"daily_cost_usd": 0.001}, "cost_cap")],
)
def test_capped_turn_resumes_at_midnight_and_cap_applies_again(server, model, clock, cap, reason):
    server.call_api("PATCH", "/souls/soul_default", cap)
    strand = server.create_strand()
    server.send_and_wait(strand, "reaches the cap")
    sent = server.send(strand, "waits")
    assert wait_for_cap(server, strand) == {"reason": reason, "until": f"{NEW_DAY}T00:00:00.000Z"}
    assert [each["code"] for each in server.get("/errors")] == [f"runtime.soul.{reason}_reached"]
    assert len(model.requests) == 1

    server.kill()
    set_time(clock, MIDNIGHT + 5)
    server.start()
    assert server.wait_for_receipt(sent)["state"] == "completed"
    assert list_daily_totals(server) == [(NEW_DAY, 900, 0.001), (OLD_DAY, 900, 0.001)]
    assert server.get("/errors") == []

    # The new day's cap is reached too, and this time the turn's own timer ends its wait.
    set_time(clock, MIDNIGHT + 86_400 - 1)
    assert server.send_and_wait(strand, "waits again")["reply"] == "ok"
    days = ("2041-01-02", NEW_DAY, OLD_DAY)
    assert list_daily_totals(server) == [(day, 900, 0.001) for day in days]
    assert server.get("/errors") == []
