"""Deciding whether a tool call is confined, runs unconfined, or needs approval first."""

from santi.sandbox.permissions import Permissions
from santi.sandbox.policy import SandboxPolicy
from santi.sandbox.service import SandboxService
from santi.tools.protocol import EscalationRequiredError, ToolError
from santi_estate.values import Origin


def select_policy(
    sandbox: SandboxService,
    origin: Origin,
    permissions: Permissions,
    *,
    is_approved: bool,
    reason: str | None = None,
) -> SandboxPolicy | None:
    """Return None if the call runs unconfined. `reason` is the call's `escalate` argument."""
    if permissions.sandbox == "off" or not _is_escalation(sandbox, reason):
        return sandbox.policies.build_policy(permissions, origin.soul, origin.strand)
    if permissions.sandbox == "isolated":
        remedy = sandbox.support.unavailable_reason or "Repeat the call without `escalate`."
        raise ToolError(f'Not run: sandbox="isolated" never escalates. {remedy}')
    if not is_approved:
        raise EscalationRequiredError
    return None


def is_unconfined_once_approved(
    sandbox: SandboxService, permissions: Permissions, reason: str | None
) -> bool:
    """Return whether `select_policy` returns None for an approved call."""
    if permissions.sandbox == "workspace":
        return _is_escalation(sandbox, reason)
    return permissions.sandbox == "off"


def _is_escalation(sandbox: SandboxService, reason: str | None) -> bool:
    return bool(sandbox.support.unavailable_reason or (reason or "").strip())
