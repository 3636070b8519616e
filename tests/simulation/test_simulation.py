"""Seeded schedules preserve the invariants, and the checker detects injected bugs."""

import os
from collections import Counter

import pytest

from santi_estate.ceremonies import open_calls, turn_completion
from santi_estate.lifecycle import EffectState
from santi_estate.records import effects, turns
from santi_estate.records.strands import STRANDS
from tests.simulation.schedule import open_simulator

FIRST_SEED = int(os.environ.get("SIMULATION_SEED", 0))
SCHEDULES = int(os.environ.get("SIMULATION_SCHEDULES", 60))
SEEDS = range(FIRST_SEED, FIRST_SEED + SCHEDULES)
SWEPT_SEEDS = SEEDS[::500]

pytestmark = pytest.mark.timeout(120 + SCHEDULES)


@pytest.fixture(scope="module")
def simulation():
    with open_simulator() as instance:
        yield instance


def run_cleanly(simulation, seed, crashes=None):
    try:
        world = simulation.run(seed, crashes)
        assert not world.violations, "\n".join(world.violations[:5])
    except BaseException as error:
        error.add_note(
            f"Seed {seed}, crashes: {'its own' if crashes is None else crashes}. To replay: "
            f"SIMULATION_SEED={seed} SIMULATION_SCHEDULES=1 pytest tests/simulation"
        )
        raise
    return world


def test_random_schedules_preserve_the_invariants(simulation):
    event_counts = Counter()
    for seed in SEEDS:
        event_counts += run_cleanly(simulation, seed).event_counts
    print(f"{SCHEDULES} schedules: {dict(event_counts.most_common())}")
    if SCHEDULES >= 60:
        expected = "crash retry recovered stopped withdrawn turn_failed unknown approved summary"
        assert {*expected.split(), "postponed", "role order rejected"} <= set(+event_counts)


def test_crash_before_or_after_any_commit_preserves_the_invariants(simulation):
    swept = 0
    for seed in SWEPT_SEEDS:
        for commit in range(1, run_cleanly(simulation, seed, []).event_counts["commit"] + 1):
            for side in ("before", "after"):
                assert run_cleanly(simulation, seed, [(commit, side)]).event_counts["crash"]
                swept += 1
    print(f"{swept} crash points in {len(SWEPT_SEEDS)} schedules")


def test_a_seed_replays_exactly(simulation):
    for seed in SEEDS[:3]:
        first, second = simulation.run(seed), simulation.run(seed)
        assert (first.event_counts, first.answers) == (second.event_counts, second.answers)


def dispatch_again(txn, turn_id):
    """A faulty recovery that treats an interrupted command as never dispatched."""
    turn = turns.TURNS.require(txn, turn_id)
    for effect in open_calls.list_open_effects(txn, turn):
        if effect.state is EffectState.DISPATCHING:
            effect.state, effect.transitions = EffectState.PREPARED, effect.transitions[:1]
            effects.save_effect(txn, effect)
    txn.emit(turns.TurnStarted(turn, STRANDS.require(txn, turn.strand)))


def complete_early(txn, turn_id, recover=turn_completion.recover_turn):
    """A recovery that completes the receipts without waiting for an answer."""
    if (turn := recover(txn, turn_id)) and not turn.open_calls:
        turn_completion.complete_turn(txn, turn, STRANDS.require(txn, turn.strand))


@pytest.mark.parametrize(
    ("planted", "verdict"),
    [(dispatch_again, "a command ran twice"), (complete_early, "completed early")],
)
def test_checker_detects_an_injected_bug(simulation, monkeypatch, planted, verdict):
    monkeypatch.setattr(turn_completion, "recover_turn", planted)
    faults = (fault for seed in range(200) for fault in simulation.run(seed).violations)
    assert any(fault.startswith(verdict) for fault in faults)
