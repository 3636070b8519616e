"""Trees of strands keep their invariants, and the checker detects an injected bug of each kind."""

import os
from collections import Counter

import pytest

from santi_estate.ceremonies import open_calls, ownership, turn_completion
from santi_estate.records import assignments, effects, strands, turns
from santi_estate.values import Origin
from tests.simulation.schedule import open_simulator
from tests.simulation.trees import FAULT_KINDS, run_tree_schedule

FIRST_SEED = int(os.environ.get("SIMULATION_SEED", 0))
SCHEDULES = int(os.environ.get("SIMULATION_SCHEDULES", 30))
SEEDS = range(FIRST_SEED, FIRST_SEED + SCHEDULES)

pytestmark = pytest.mark.timeout(120 + SCHEDULES)


@pytest.fixture(scope="module")
def simulator():
    with open_simulator() as instance:
        yield instance


def run_cleanly(simulator, seed, faults=None):
    world = run_tree_schedule(simulator, seed, faults)
    assert not world.violations, f"SIMULATION_SEED={seed}, {faults=}: {world.violations[:3]}"
    return world.event_counts


def test_random_trees_preserve_the_invariants(simulator):
    event_counts = sum((run_cleanly(simulator, seed) for seed in SEEDS), Counter())
    print(f"{SCHEDULES} schedules: {dict(event_counts.most_common())}")
    if SCHEDULES >= 30:
        expected = {"crash", "restore", "grandchild", "message_agent", "stop_agent"}
        assert expected | {"child completed", "child was"} <= set(event_counts)


def test_a_stop_crash_or_restore_at_any_commit_preserves_the_invariants(simulator):
    """A long run sweeps every fault at every commit. A short one alternates the faults."""
    is_long_run = SCHEDULES >= 500
    for first_seed in SEEDS[::500]:
        for seed in range(first_seed, first_seed + 500):
            counts = run_cleanly(simulator, seed, [])
            if counts["grandchild"] and (is_long_run or counts["commit"] < 50):
                break
        for commit in range(1, counts["commit"] + 1):
            for kind in FAULT_KINDS if is_long_run else [FAULT_KINDS[commit % len(FAULT_KINDS)]]:
                run_cleanly(simulator, seed, [(commit, kind)])


def spawn_again(txn, turn_id, recover=turn_completion.recover_turn):
    turn = turns.TURNS.require(txn, turn_id)
    for effect in open_calls.list_open_effects(txn, turn):
        if assignments.BY_EFFECT.has(txn, effect.id):
            soul = strands.STRANDS.require(txn, turn.strand).soul
            origin = Origin(soul, turn.strand, turn.id, effect.call, effect.id)
            options = {"name": None, "soul": soul, "provider": None, "is_background": True}
            ownership.spawn_child(txn, origin, "work", **options)
    return recover(txn, turn_id)


def drop_background_ending(txn, endings, deliver=ownership._deliver_endings):
    for ending in endings:
        if ending.assignment.effect:
            deliver(txn, [ending])
        else:
            assignments.close_assignments(txn, {ending.child.id: ending.assignment})


def deliver_twice(txn, endings, deliver=ownership._deliver_endings):
    deliver(txn, endings)
    assignments.defer_message(txn, endings[0].assignment.owner, "agent", endings[0].text)


def save_without_signal(txn, effect, save=effects.save_effect):
    """The waiting parent is never notified of its child's result."""
    if effect.kind == "agent":
        effects.EFFECTS.put(txn, effect.id, effect)
    else:
        save(txn, effect)


@pytest.mark.parametrize(
    ("module", "name", "planted", "verdict"),
    [
        (strands, "list_descendant_ids", lambda *_: [], "orphan"),
        (turn_completion, "recover_turn", spawn_again, "second spawn"),
        (ownership, "_deliver_endings", drop_background_ending, "lost result"),
        (ownership, "_deliver_endings", deliver_twice, "doubled result"),
        (effects, "save_effect", save_without_signal, "deadlock"),
    ],
)
def test_checker_detects_an_injected_bug(simulator, monkeypatch, module, name, planted, verdict):
    monkeypatch.setattr(module, name, planted)
    worlds = (run_tree_schedule(simulator, seed) for seed in range(200))
    assert any(each.startswith(verdict) for world in worlds for each in world.violations)
