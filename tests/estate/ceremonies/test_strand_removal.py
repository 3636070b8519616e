"""Ending strands, a step at a time, in any order."""

import random

import pytest

from santi_estate.ceremonies import (
    forks,
    open_calls,
    rounds,
    sends,
    strand_removal,
    turn_completion,
)
from santi_estate.ids import new_id
from santi_estate.integrity import custody
from santi_estate.integrity.store import Store
from santi_estate.records import (
    compacts,
    environment,
    inbox,
    receipts,
    schedules,
    strands,
    timeline,
)
from santi_estate.records.meta import COUNTERS
from santi_estate.records.strands import ENDING, STRANDS
from santi_estate.records.turns import drive_strand
from santi_estate.records.usage import Tokens
from santi_estate.values import Replay, TextPart
from tests.ops.estates import find_violations, list_nonempty_tables

BUDGET_BYTES = 1 << 20


@pytest.fixture
def store(tmp_path):
    custody.bootstrap_estate(tmp_path / "db", tmp_path / "sudo")
    with Store(tmp_path / "db") as opened:
        yield opened


def send_message(txn, strand_id, budget_bytes=BUDGET_BYTES):
    request = receipts.build_request(strand_id, new_id("request"), "")
    parts = (TextPart("hi"),)
    return sends.send_message(
        txn, strand_id, parts, request=request, interrupt=False, budget_bytes=budget_bytes
    )


def run_random_turn(txn, strand_id, generator):
    inbox.withdraw_receipt(txn, send_message(txn, strand_id, None).id)
    send_message(txn, strand_id)
    turn_id = STRANDS.require(txn, strand_id).turn
    if generator.random() < 0.4:
        turn_completion.abort_turn(
            txn, turn_id, turn_completion.TurnFailedError(turn_completion.PROVIDER_FAILED, "down")
        )
        if generator.random() < 0.5:
            return
        turn_id = drive_strand(txn, strand_id, BUDGET_BYTES).id
    intents = [rounds.CallRequest("a", "shell", "shell", "{}", False)]
    turn = rounds.record_reply(
        txn, turn_id, rounds.Reply("", None, intents, Replay("x", b"y"), Tokens())
    )
    rounds.record_result(txn, open_calls.list_open_effects(txn, turn)[0].id, error="no")
    rounds.record_reply(txn, turn_id, rounds.Reply("done", None, [], None, Tokens()))
    if generator.random() < 0.4:
        strand = STRANDS.require(txn, strand_id)
        compacts.store_compact(
            txn, compacts.build_compact(txn, strand, 1, strand.seen, new_id("summary"))
        )


def create_fork_tree(txn, generator):
    strand_ids = [strands.create_strand(txn, "soul_default").id]
    for _ in range(24):
        strand_id = generator.choice(strand_ids)
        if generator.random() < 0.4:
            strand_ids.append(forks.fork_strand(txn, strand_id, new_id("ss")).id)
        else:
            run_random_turn(txn, strand_id, generator)
    environment.set_declaration(txn, "strand", strand_ids[0], "NAME", "value")
    schedules.add_schedule(
        txn, strand_ids[0], "later", schedules.Rule(), "2999-01-01T00:00:00.000Z"
    )
    return strand_ids


def read_history(txn, strand):
    summaries = [each.summary for each in compacts.list_active_compacts(txn, strand)]
    return list(timeline.iter_entries(txn, strand)), summaries


@pytest.mark.parametrize("seed", range(8))
def test_forks_stay_intact_at_every_step_and_all_rows_are_removed(store, monkeypatch, seed):
    monkeypatch.setattr(strand_removal, "_ROWS_PER_STEP", 4)
    generator, before = random.Random(seed), list_nonempty_tables(store)
    remaining_ids = store.write(create_fork_tree, generator)
    with store.read() as txn:
        # These go stale, as the one that a running turn holds does.
        records = {each: STRANDS.require(txn, each) for each in remaining_ids}
        histories = {each: read_history(txn, records[each]) for each in remaining_ids}
    generator.shuffle(remaining_ids)
    ending = []
    while remaining_ids or ending:
        if remaining_ids and (not ending or generator.random() < 0.1):
            ending.append(remaining_ids.pop())
            store.write(strand_removal.begin_removal, ending[-1])
        elif store.write(strand_removal.finish_removal, strand_id := generator.choice(ending)):
            ending.remove(strand_id)
        assert find_violations(store) == []
        with store.read() as txn:
            assert {each: read_history(txn, records[each]) for each in remaining_ids} == {
                each: histories[each] for each in remaining_ids
            }
    assert list_nonempty_tables(store) == before | {"usage_by_day", "counters"}
    with store.read() as txn:
        assert not any(count for _, count in COUNTERS.scan(txn))


def test_a_schedule_that_falls_due_during_the_removal_is_dropped(store):
    strand_id = store.write(strands.create_strand, "soul_default").id
    due = store.write(
        schedules.add_schedule, strand_id, "x", schedules.Rule(), "2000-01-01T00:00:00.000Z"
    )
    store.write(strand_removal.begin_removal, strand_id)
    store.write(schedules.deliver_schedule, due, "x", None)
    assert store.write(strand_removal.finish_removal, strand_id)
    assert not list_nonempty_tables(store) & {"schedules", "inbox", ENDING.name}


def test_idempotency_key_of_an_agents_send_is_removed(store):
    strand_id = store.write(strands.create_strand, "soul_default").id
    request = receipts.build_request(f"{strand_id} strand:ss_sender", "key", "payload")
    options = {"request": request, "interrupt": False, "budget_bytes": None}
    receipt = store.write(sends.send_message, strand_id, (TextPart("x"),), **options)
    store.write(inbox.withdraw_receipt, receipt.id)
    store.write(strand_removal.begin_removal, strand_id)
    assert store.write(strand_removal.finish_removal, strand_id)
    assert not list_nonempty_tables(store) & {receipts.REQUESTS.name, receipts.STUBS.name}
