"""What a stop delivers to the strands above it, and how many writes it takes."""

from collections import Counter

import pytest

from santi_estate.ceremonies import open_calls, ownership, rounds, turn_completion
from santi_estate.records import assignments, inbox, strands, turns
from santi_estate.records.strands import STRANDS
from santi_estate.records.usage import Tokens
from santi_estate.storage.table import Table
from santi_estate.values import Origin
from tests.estate.ceremonies.test_strand_removal import BUDGET_BYTES, send_message
from tests.estate.ceremonies.test_strand_removal import store as store
from tests.ops.estates import find_violations


def create_root(txn):
    root_id = strands.create_strand(txn, "soul_default").id
    send_message(txn, root_id)
    return root_id


def record_reply(txn, strand_id, text, call_count=0):
    turns.start_pending_turn(txn, strand_id, BUDGET_BYTES)
    requests = [rounds.CallRequest("a", "spawn_agent", "agent", "{}", False)] * call_count
    reply = rounds.Reply(text, None, requests, None, Tokens())
    return rounds.record_reply(txn, STRANDS.require(txn, strand_id).turn, reply)


def spawn_children(txn, owner_id, count, *, is_background, starts_turn=False):
    """Return the ids of queued children. With `is_background`, the owner's turn completes."""
    child_ids = []
    for effect in open_calls.list_open_effects(txn, record_reply(txn, owner_id, "", count)):
        rounds.dispatch_effect(txn, effect.id, None)
        origin = Origin("soul_default", owner_id, effect.turn, effect.call, effect.id)
        options = {"name": None, "soul": origin.soul, "provider": None, "starts_turn": starts_turn}
        child_ids.append(
            ownership.spawn_child(txn, origin, "work", is_background=is_background, **options)
        )
        if is_background:
            rounds.record_result(txn, effect.id, output="spawned")
    if is_background:
        record_reply(txn, owner_id, "delegated")
    return child_ids


def create_background_chain(txn):
    """Return the ids of three idle strands and a queued one. Each owns the next."""
    chain_ids = [create_root(txn)]
    for _ in range(3):
        chain_ids += spawn_children(txn, chain_ids[-1], 1, is_background=True)
    return chain_ids


def stop_tree(txn, strand_id):
    ownership.stop_tree(txn, strand_id, "operator")


def withdraw_task(txn, strand_id):
    [(_, item)] = inbox.INBOX.scan(txn, strand_id)
    turn_completion.withdraw_and_resolve(txn, item.receipt)


@pytest.mark.parametrize("stop_leaf", [stop_tree, withdraw_task])
def test_stopping_the_last_descendant_reports_each_ending_once_and_wakes_none(store, stop_leaf):
    *owner_ids, leaf_id = store.write(create_background_chain)
    store.write(stop_leaf, leaf_id)
    with store.read() as txn:
        owners = [STRANDS.require(txn, each) for each in owner_ids]
        assert [(each.pending, each.deferred) for each in owners] == [(0, 1)] * 3
        [(_, (_, text))] = assignments.DEFERRED.scan(txn, owner_ids[0])
        assert text.startswith(f"Agent {owner_ids[1]} completed:\ndelegated\n")
        assert "was stopped" in text
        assert assignments.ASSIGNMENTS.count(txn) == 0
    assert not find_violations(store)


def test_stop_is_accepted_for_descendants_that_have_no_turn(store):
    root_id = store.write(create_background_chain)[0]
    stop = store.write(ownership.stop_strand, root_id, BUDGET_BYTES, "operator")
    assert stop.requested and not stop.stopping_turns
    assert store.write(ownership.stop_strand, root_id, BUDGET_BYTES, "operator").requested is None


@pytest.mark.parametrize("stop_turn", [ownership.request_stop, ownership.stop_turn_tree])
def test_stop_saves_the_owner_once_for_all_its_children(store, monkeypatch, stop_turn):
    root_id = store.write(create_root)
    store.write(lambda txn: spawn_children(txn, root_id, 20, is_background=False))
    turn_id = store.write(STRANDS.require, root_id).turn
    put_counts, put = Counter(), Table.put

    def count_put(table, txn, row_key, value):
        put_counts[table.name, row_key] += 1
        put(table, txn, row_key, value)

    monkeypatch.setattr(Table, "put", count_put)
    store.write(stop_turn, turn_id, "operator")
    assert store.write(turns.TURNS.require, turn_id).open_calls == []
    assert (put_counts["strands", root_id], put_counts["turns", turn_id]) == (1, 2)


def test_child_starts_in_the_spawning_commit_and_its_ending_resumes_the_owner(store):
    def spawn_started_child(txn):
        root_id = create_root(txn)
        [child_id] = spawn_children(txn, root_id, 1, is_background=False, starts_turn=True)
        ownership.begin_wait(txn, STRANDS.require(txn, root_id).turn)
        return STRANDS.require(txn, root_id), STRANDS.require(txn, child_id)

    root, child = store.write(spawn_started_child)
    assert (root.state, child.state, child.pending) == ("waiting", "running", 0)
    store.write(record_reply, child.id, "done")
    store.write(ownership.begin_wait, root.turn)  # A wait that begins too late has no effect.
    assert store.write(STRANDS.require, root.id).state == "running"
    assert store.write(turns.TURNS.require, root.turn).waiting is None
    assert not find_violations(store)
