"""Effects: listing, approving and denying them, and resolving unknown outcomes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from santi.operations.fields import NonBlankText
from santi.operations.paging import Page, Paging, read_page
from santi.runtime import Runtime
from santi.sandbox.permissions import get_permissions
from santi.security.principal import Principal
from santi.tools.escalation import is_unconfined_once_approved
from santi_estate import views
from santi_estate.ceremonies import approvals
from santi_estate.lifecycle import EffectState
from santi_estate.records import effects
from santi_estate.records.strands import STRANDS
from santi_estate.storage.table import Txn
from santi_estate.views import EffectStatus


class EffectQuery(Paging):
    state: EffectState | None = None


class Finding(Struct):
    outcome: Literal["applied", "not_applied"]
    evidence: Annotated[NonBlankText, Meta(max_length=10_000)]


class Denial(Struct):
    reason: Annotated[str, Meta(max_length=10_000)] | None = None


async def list_effects(
    runtime: Runtime, principal: Principal, query: EffectQuery
) -> Page[list[EffectStatus]]:
    """List effects, newest first."""
    table, key_prefix = (effects.BY_STATE, [query.state]) if query.state else (effects.EFFECTS, [])
    with runtime.estate.read() as txn:
        return read_page(
            query,
            lambda after: (
                (effect_id, _read_status(runtime, txn, effect_id))
                for effect_id, _ in table.scan(txn, *key_prefix, after=after, reverse=True)
            ),
        )


async def get_effect(runtime: Runtime, principal: Principal, effect_id: str) -> EffectStatus:
    with runtime.estate.read() as txn:
        return _read_status(runtime, txn, effect_id)


async def approve_effect(runtime: Runtime, principal: Principal, effect_id: str) -> EffectStatus:
    """Allow a call that awaits approval to run once."""
    return await runtime.estate.commit(
        lambda txn: views.build_effect_status(txn, approvals.approve_effect(txn, effect_id))
    )


async def deny_effect(
    runtime: Runtime, principal: Principal, effect_id: str, params: Denial
) -> EffectStatus:
    """Deny a call that awaits approval. The model receives `reason`."""
    reason = runtime.secrets.mask(params.reason or "")
    return await runtime.estate.commit(
        lambda txn: views.build_effect_status(txn, approvals.deny_effect(txn, effect_id, reason))
    )


async def resolve_effect(
    runtime: Runtime, principal: Principal, effect_id: str, params: Finding
) -> EffectStatus:
    """Record the outcome of an `unknown` effect. Nothing is retried."""
    return await runtime.estate.commit(
        lambda txn: views.build_effect_status(
            txn, effects.resolve_effect(txn, effect_id, params.outcome, params.evidence)
        )
    )


def _read_status(runtime: Runtime, txn: Txn, effect_id: str) -> EffectStatus:
    effect = effects.EFFECTS.require(txn, effect_id)
    status = views.build_effect_status(txn, effect)
    if effect.approval == "pending" and effect.kind in ("shell", "file"):
        match effect.kind, status.call.arguments:
            case "shell", {"escalate": str(reason)}:
                pass
            case _:
                reason = ""
        permissions = get_permissions(txn, STRANDS.require(txn, effect.strand))
        status.unconfined = is_unconfined_once_approved(runtime.sandbox, permissions, reason)
    return status
