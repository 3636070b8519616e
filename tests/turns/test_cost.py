"""The cost of rounds, its reports and the cost cap."""

import json
from types import SimpleNamespace

import msgspec
import pytest

from santi.operations.usage import _iter_souls, _sum_by_soul
from santi_estate.integrity import custody
from santi_estate.integrity.store import Store
from santi_estate.records import usage
from santi_estate.storage.table import join_key
from tests.support.model import (
    build_error_reply,
    build_raw_reply,
    build_shell_reply,
    build_stalled_reply,
    build_summary_handler,
    build_text_reply,
    build_tool_reply,
)
from tests.support.server import wait_until

PRICES = "prices = { input = 2, output = 10, cached = 0.2 }\n"


def build_reply_with_usage(**fields):
    choice = {"index": 0, "delta": {"content": "ok"}, "finish_reason": "stop"}
    counts = {"prompt_tokens": 1000, "completion_tokens": 100} | fields
    frames = [{"choices": [choice]}, {"choices": [], "usage": counts}]
    return build_raw_reply(
        *(f"data: {json.dumps(each)}\n\n".encode() for each in frames), b"data: [DONE]\n\n"
    )


@pytest.fixture
def priced(serve, model):
    """A server whose default profile has prices, and whose fallback `local` has none."""
    fallback = f'kind = "chat_completions"\nmodel = "local"\nbase_url = "{model.url}"\n'
    return serve(
        profile={"fallback": ["local"], "context_tokens": 16_000},
        config=f'{PRICES}[providers.local]\n{fallback}api_key = "{model.key}"\n',
    )


def test_rounds_are_priced_and_reported(priced, model):
    strand = priced.create_strand()
    model.queue_replies(
        build_text_reply("", usage=(500, 50)),
        build_shell_reply("true", usage=(1000, 10)),
        build_reply_with_usage(prompt_tokens_details={"cached_tokens": 500}),
        build_reply_with_usage(cost=0.5),
        build_error_reply(401),
        build_text_reply("from the fallback", usage=(1500, 1)),
    )
    turn_ids = [priced.send_and_wait(strand, text)["turn"]["id"] for text in "abc"]
    rounds = priced.get("/usage", by="round", turn=turn_ids[0])[::-1]
    assert [(row["purpose"], row["tokens"]["cost_usd"]) for row in rounds] == [
        ("discarded", 0.0015),
        ("reply", 0.0021),
        ("reply", 0.0021),
    ]
    assert {(row["provider"], row["model"]) for row in rounds} == {("test", "scripted")}
    turns = priced.get("/usage", by="turn", strand=strand)[::-1]
    assert [row["turn"] for row in turns] == turn_ids
    costs = [(row["tokens"]["cost_usd"], row["tokens"]["cost_partial"]) for row in turns]
    assert costs == [(0.0057, False), (0.5, False), (None, True)]
    for by in ("day", "soul", "strand", "tree"):
        (row,) = priced.get("/usage", by=by)
        assert (row["tokens"]["cost_usd"], row["tokens"]["cost_partial"]) == (0.5057, True)
        assert row["cache_hit_rate"] == 0.1

    first_page = priced.http.get("/usage", params={"by": "model", "limit": 1})
    rows = first_page.json() + priced.http.get(priced.url + first_page.links["next"]["url"]).json()
    assert sorted((row["model"], row["tokens"]["cost_usd"]) for row in rows) == [
        ("local", None),
        ("scripted", 0.5057),
    ]
    for query in ({"by": "round"}, {"by": "turn"}, {"strand": strand}, {"by": "hour"}):
        assert priced.http.get("/usage", params=query).status_code == 400

    metrics = priced.http.get(f"{priced.url}/metrics").text
    for line in ("cost_usd_total 0.5057", "cost_partial 1.0", "cache_hit_ratio 0.1"):
        assert f"santi_{line}\n" in metrics
    assert len(json.loads(priced.run("santi", "usage", "--by", "model").stdout)) == 2
    assert len(json.loads(priced.run("santi", "usage", "--by", "soul").stdout)) == 1
    export = priced.run("santi", "strand", "export", strand, "--format", "markdown").stdout
    assert "cost: $0.5057 (partial)\ncache hit rate: 10%" in export


async def test_soul_totals_include_all_days_on_every_page(tmp_path):
    def store_daily_usage(txn):
        for day, soul, cost_usd in (("01", "a", 0.1), ("02", "b", None), ("03", "a", 0.2)):
            tokens = usage.Tokens(10, cost_usd=cost_usd)
            usage.BY_DAY.put(txn, join_key(f"2026-01-{day}", soul), tokens)

    custody.bootstrap_estate(tmp_path / "db", tmp_path / "sudo")
    with Store(tmp_path / "db") as store:
        store.write(store_daily_usage)
        runtime = SimpleNamespace(estate=store)
        totals, filtered_totals = await _sum_by_soul(runtime, ""), await _sum_by_soul(runtime, "a")
    first, second = _iter_souls(totals, None)
    assert (first[1].day, first[1].tokens) == ("2026-01-03", usage.Tokens(20, cost_usd=0.3))
    assert (second[1].soul, second[1].tokens.cost_usd) == ("b", None)
    assert list(_iter_souls(totals, first[0])) == [second]
    assert list(_iter_souls(filtered_totals, None)) == [first]


def test_summaries_and_stopped_attempts_are_priced(priced, model):
    strand = priced.create_strand()
    model.default = build_summary_handler(lambda request: build_text_reply("word " * 2000))
    turn_ids = [priced.send_and_wait(strand, "more")["turn"]["id"] for _ in range(8)]
    model.default = build_summary_handler(lambda request: build_stalled_reply("partial"))
    with priced.open_event_stream(f"/strands/{strand}/events") as frames:
        turn_ids.append(priced.send(strand, "last")["turn"]["id"])
        next(frame for frame in frames if '"partial"' in json.dumps(frame["data"]))
    priced.post(f"/turns/{turn_ids[-1]}/stop")
    rounds = [row for each in turn_ids for row in priced.get("/usage", by="round", turn=each)]
    assert {row["purpose"] for row in rounds} == {"reply", "summary", "discarded"}
    assert len(rounds) == len(model.requests)
    (day,) = priced.get("/usage")
    assert day["tokens"]["cost_usd"] == pytest.approx(sum(r["tokens"]["cost_usd"] for r in rounds))


def test_the_cost_cap_pauses_and_rejects_unpriced_models(priced, model):
    strand = priced.create_strand()
    model.default = lambda request: build_text_reply("ok", usage=(1000, 100))
    assert (
        priced.run("santi", "soul", "set", "soul_default", "--daily-cost", "$0.003").returncode == 0
    )
    priced.send_and_wait(strand, "a")
    sent = priced.send(strand, "b")
    waiting = wait_until(lambda: priced.get(f"/turns/{sent['turn']['id']}")["waiting"])
    (incident,) = priced.get("/errors")
    assert waiting["reason"] == "cost_cap" and "--daily-cost" in incident["remedy"]
    assert len(model.requests) == 1
    priced.call_api("PATCH", "/souls/soul_default", {"daily_cost_usd": 5})
    assert priced.wait_for_receipt(sent)["reply"] == "ok"
    assert priced.get("/errors") == []

    model.queue_replies(build_error_reply(401))
    assert priced.send_and_wait(strand, "c")["turn"]["status"] == "failed"  # No fallback.
    strand = priced.create_strand()
    priced.call_api("PATCH", f"/strands/{strand}", {"provider": "local"})
    assert "price of model 'local' is unknown" in priced.send_and_wait(strand, "d")["turn"]["error"]
    assert len(model.requests) == 3


def test_usage_stored_without_a_cost_makes_totals_partial():
    stored = msgspec.msgpack.encode({"input": 90, "output": 20, "cached": 0})
    priced_tokens = usage.Tokens(1, 1, cost_usd=0.25)
    total = msgspec.msgpack.decode(stored, type=usage.Tokens) + priced_tokens
    assert (total.cost_usd, total.cost_partial) == (0.25, True)
    assert usage.Tokens() + priced_tokens == priced_tokens


def test_a_child_counts_toward_its_tree_and_the_cost_cap(priced, model):
    priced.call_api("PATCH", "/souls/soul_default", {"daily_cost_usd": 0.006})
    model.queue_replies(
        build_tool_reply("spawn_agent", {"task": "count"}, usage=(1000, 100)),
        build_text_reply("three", usage=(1000, 100)),
    )
    strand = priced.create_strand()
    priced.send(strand, "delegate")
    (incident,) = wait_until(lambda: priced.get("/errors"))
    assert incident["code"] == "runtime.soul.cost_cap_reached" and len(model.requests) == 2
    rows = [priced.get("/usage", by=by, strand=strand)[0] for by in ("strand", "tree")]
    assert [row["tokens"]["cost_usd"] for row in rows] == [0.003, 0.006]
