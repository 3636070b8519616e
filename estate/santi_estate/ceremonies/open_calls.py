"""A turn's open calls, and the result that closes each."""

from collections.abc import Sequence
from typing import Any

from santi_estate.ceremonies import approvals
from santi_estate.ids import new_id
from santi_estate.lifecycle import EffectState
from santi_estate.records import effects, timeline
from santi_estate.records.strands import Strand
from santi_estate.records.turns import Turn
from santi_estate.storage.table import Txn
from santi_estate.values import ImagePart


def store_call_result(
    txn: Txn,
    turn: Turn,
    strand: Strand,
    effect: effects.Effect,
    *,
    output: str | dict[str, Any] | None = None,
    error: str | None = None,
    images: Sequence[ImagePart] = (),
) -> None:
    """Store a call's only result and settle `effect`. The caller saves `turn` and `strand`."""
    if effect.approval == "pending":
        approvals.lapse_approval(txn, effect)
    elif effect.approval == "denied":
        error = effect.error
    result = timeline.Result(
        id=new_id("result"), call=effect.call, output=output, error=error, created=txn.now
    )
    if images:
        result.image_count = len(images)
        timeline.RESULT_IMAGES.put(txn, result.id, list(images))
    effect.result, effect.error = result.id, error
    if effect.approval == "denied":  # The denial has settled it.
        effects.save_effect(txn, effect)
    elif error is None:
        effects.advance_effect(txn, effect, "capture")
    else:
        event = "reject" if effect.state is EffectState.PREPARED else "interrupt"
        effects.advance_effect(txn, effect, event, error)
    timeline.append_entry(txn, strand, turn.id, result)
    turn.open_calls.remove(effect.call)
    if not turn.open_calls:
        flush_notices(txn, turn, strand)


def list_open_effects(txn: Txn, turn: Turn) -> list[effects.Effect]:
    return [
        effects.EFFECTS.require(txn, timeline.CALLS.require(txn, call).effect)
        for call in turn.open_calls
    ]


def flush_notices(txn: Txn, turn: Turn, strand: Strand) -> None:
    for text in dict.fromkeys(turn.notices):
        timeline.append_notice(txn, strand, turn.id, text)
    turn.notices = []
