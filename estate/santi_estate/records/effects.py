"""An effect is one attempt to execute a tool call. It is recorded before execution starts."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from santi_estate import lifecycle
from santi_estate.errors import Scope
from santi_estate.ids import Timestamp
from santi_estate.records import incidents, meta
from santi_estate.storage.table import Table, Txn, join_key
from santi_estate.values import FileWrite, ProcessRef


class EffectTransition(Struct, gc=False):
    state: lifecycle.EffectState
    occurred: Timestamp
    evidence: str | None = None
    reconstructed_from: str | None = None


class Effect(Struct, kw_only=True):
    id: str
    strand: str
    turn: str
    call: str
    kind: str
    state: lifecycle.EffectState = lifecycle.EffectState.PREPARED
    # None unless an operator has to review the call first. `lapsed`: its turn ended undecided.
    approval: Literal["pending", "approved", "denied", "lapsed"] | None = None
    process: ProcessRef | None = None
    file_write: FileWrite | None = None
    result: str | None = None
    error: str | None = None
    transitions: list[EffectTransition]
    created: Timestamp
    updated: Timestamp
    dispatched: Timestamp | None = None
    settled: Timestamp | None = None


class EffectChanged(Struct):
    effect: Effect


EFFECTS: Table[Effect] = Table("effects", Effect, "effect")
BY_STATE: Table[None] = Table("effects_by_state", None)
BY_TURN: Table[None] = Table("effects_by_turn", None)


def add_effects(txn: Txn, new_effects: Sequence[Effect]) -> None:
    """`new_effects` has one or more effects, all in the same state."""
    meta.update_state_counts(txn, EFFECTS, None, new_effects[0].state, len(new_effects))
    for effect in txn.iterate_cooperatively(new_effects):
        BY_TURN.put(txn, join_key(effect.turn, effect.id), None)
        BY_STATE.put(txn, join_key(effect.state, effect.id), None)
        save_effect(txn, effect)


def remove_effect(txn: Txn, effect_id: str) -> None:
    """Delete the effect. The caller deletes its `BY_TURN` row."""
    state = EFFECTS.require(txn, effect_id).state
    BY_STATE.delete(txn, join_key(state, effect_id))
    meta.update_state_counts(txn, EFFECTS, state, None)
    EFFECTS.delete(txn, effect_id)


def advance_effect(txn: Txn, effect: Effect, event: str, evidence: str | None = None) -> None:
    previous_state = effect.state
    _apply_event(txn, effect, event, evidence)
    meta.update_state_counts(txn, EFFECTS, previous_state, effect.state)


def dispatch_effects(txn: Txn, prepared: Sequence[Effect]) -> None:
    for effect in txn.iterate_cooperatively(prepared):
        _apply_event(txn, effect, "dispatch", None)
    states = lifecycle.EffectState
    meta.update_state_counts(txn, EFFECTS, states.PREPARED, states.DISPATCHING, len(prepared))


def _apply_event(txn: Txn, effect: Effect, event: str, evidence: str | None) -> None:
    """The caller updates the state counts."""
    state = lifecycle.get_next_state(lifecycle.EFFECT_TRANSITIONS, effect.id, effect.state, event)
    BY_STATE.delete(txn, join_key(effect.state, effect.id))
    BY_STATE.put(txn, join_key(state, effect.id), None)
    effect.state = state
    effect.transitions.append(EffectTransition(state, txn.now, evidence))
    if state is lifecycle.EffectState.DISPATCHING:
        effect.dispatched = txn.now
    elif state is not lifecycle.EffectState.UNKNOWN:
        effect.settled = txn.now
    save_effect(txn, effect)


def save_effect(txn: Txn, effect: Effect) -> None:
    effect.updated = txn.now
    EFFECTS.put(txn, effect.id, effect)
    txn.emit(EffectChanged(effect))


def resolve_effect(
    txn: Txn, effect_id: str, outcome: Literal["applied", "not_applied"], evidence: str
) -> Effect:
    """Record the `outcome` that an operator found. No retry starts; no turn or receipt changes."""
    effect = EFFECTS.require(txn, effect_id)
    advance_effect(txn, effect, f"resolve as {outcome}", evidence)
    incidents.drop_remedy_step(txn, Scope("strand", effect.strand), effect.id)
    return effect


def list_turn_effects(txn: Txn, turn_id: str) -> list[Effect]:
    return [EFFECTS.require(txn, effect_id) for effect_id, _ in BY_TURN.scan(txn, turn_id)]


def list_dispatching_effects(txn: Txn) -> list[Effect]:
    rows = BY_STATE.scan(txn, lifecycle.EffectState.DISPATCHING)
    return [EFFECTS.require(txn, effect_id) for effect_id, _ in rows]


def list_dispatched_processes(txn: Txn) -> list[ProcessRef]:
    return [effect.process for effect in list_dispatching_effects(txn) if effect.process]
