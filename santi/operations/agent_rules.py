"""What a scoped token may call: one rule for each operation id.

A rule receives the operation's decoded arguments. It raises `ForbiddenError`, or narrows them to
the token's scope. A record outside the scope gets the same error as one that does not exist.
"""

from collections.abc import Callable, Mapping
from typing import Any

from santi.operations.mail import AGENT_VERBS
from santi.security.scope import AgentScope
from santi_contract.mail_verbs import VERBS
from santi_estate.errors import ForbiddenError
from santi_estate.records.compacts import COMPACTS
from santi_estate.records.effects import EFFECTS
from santi_estate.records.jobs import JOBS
from santi_estate.records.receipts import RECEIPTS
from santi_estate.records.schedules import SCHEDULES
from santi_estate.records.strands import STRANDS
from santi_estate.records.turns import TURNS
from santi_estate.storage.table import Table, Txn

type Arguments = dict[str, Any]
type AgentRule = Callable[[Txn, AgentScope, Arguments], None]
type _StrandCheck = Callable[[Txn, AgentScope, str | None], None]


def get_agent_rule(operation_id: str) -> AgentRule | None:
    """Return None if no scoped token may call it. Raise `LookupError` if it is undeclared."""
    if operation_id not in AGENT_RULES:
        raise LookupError(f"Operation {operation_id!r} has no rule. Add it to {__name__}.")
    return AGENT_RULES[operation_id]


def _require_in_scope(txn: Txn, scope: AgentScope, strand_id: str | None) -> None:
    if strand_id is None or not scope.includes_strand(txn, strand_id):
        covered = f"the strands of {scope.soul}" if scope.covers_soul else f"strand {scope.strand}"
        raise ForbiddenError(
            f"This token covers only {covered}. Check the id, or ask the operator."
        )


def _require_own_strand(txn: Txn, scope: AgentScope, strand_id: str | None) -> None:
    if strand_id != scope.strand:
        raise ForbiddenError(
            f"This token permits that only on strand {scope.strand}. "
            "Check the id, or ask the operator."
        )


def _require_own_soul(scope: AgentScope, soul_id: str | None) -> None:
    if soul_id and soul_id != scope.soul:
        raise ForbiddenError(f"This token covers only soul {scope.soul}. Name that soul.")


def _build_strand_rule(check: _StrandCheck) -> AgentRule:
    return lambda txn, scope, arguments: check(txn, scope, arguments["strand_id"])


def _build_record_rule(table: Table[Any], parameter: str, check: _StrandCheck) -> AgentRule:
    """Apply `check` to the `strand` of the record in `table` whose id is `parameter`."""

    def check_record(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
        record = table.get(txn, arguments[parameter])
        check(txn, scope, record.strand if record else None)

    return check_record


def _build_bucket_rule(check: _StrandCheck) -> AgentRule:
    def check_bucket(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
        _require_own_soul(scope, arguments["soul"])
        check(txn, scope, arguments["strand"])

    return check_bucket


def _allow_call(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
    """For an operation that is public, or that applies its principal's scope itself."""


def _check_soul(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
    _require_own_soul(scope, arguments["soul_id"])


def _check_job(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
    job = JOBS.get(txn, arguments["job_id"])
    _require_in_scope(txn, scope, job.origin.strand if job else None)


def _check_compact(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
    compact = COMPACTS.get(txn, arguments["compact_id"])
    # A fork's active compacts can belong to its parent.
    if compact is None or compact.id not in STRANDS.require(txn, scope.strand).compacts:
        _require_in_scope(txn, scope, compact.strand if compact else None)


def _check_send(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
    _require_in_scope(txn, scope, arguments["strand_id"])
    if arguments["params"].interrupt:
        raise ForbiddenError("Only the operator stops a turn. Omit `interrupt`.", field="interrupt")


def _check_new_schedule(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
    _require_own_strand(txn, scope, arguments["params"].strand)


def _narrow_soul_filter(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
    _require_own_soul(scope, arguments["query"].soul)
    arguments["query"].soul = scope.soul


def _narrow_strand_filter(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
    query = arguments["query"]
    if query.strand is not None:
        _require_in_scope(txn, scope, query.strand)
    elif not scope.covers_soul:
        query.strand = scope.strand


def _narrow_strand_list(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
    _narrow_soul_filter(txn, scope, arguments)
    if owner_id := arguments["query"].owner:
        _require_in_scope(txn, scope, owner_id)


def _narrow_search(txn: Txn, scope: AgentScope, arguments: Arguments) -> None:
    _narrow_soul_filter(txn, scope, arguments)
    _narrow_strand_filter(txn, scope, arguments)


_OPEN_OPERATIONS = ("console_page", "console_file", "health", "deliver_webhook")
_STRAND_READS = (
    *("get_strand", "list_messages", "list_entries", "get_runtime", "strand_events"),
    *("list_inbox", "list_strand_errors", "get_budget"),
)
_FORBIDDEN_OPERATIONS = (
    *("register_downstream", "list_downstreams", "rotate_downstream", "remove_downstream"),
    *("ingest", "ingest_batch", "list_turn_events", "turn_event_wake_ups"),
    *("list_models", "get_model", "create_chat_completion"),
    *("ensure_webhook", "list_webhooks", "reload_settings", "rotate_operator_key"),
    *("list_effects", "approve_effect", "deny_effect", "resolve_effect"),
    *("list_soul_environment", "declare_soul_variable", "end_soul_variable"),
    *("list_strand_environment", "declare_strand_variable", "end_strand_variable"),
    *("list_active_errors", "acknowledge_errors", "error_events", "list_errors"),
    *("metrics", "status", "overview_events", "list_usage", "withdraw"),
    *("list_unanswered", "count_failed_receipts"),
    *("create_soul", "configure_soul"),
    *("get_soul_memory", "replace_soul_memory", "list_result_images"),
    *("delete_soul", "get_soul_inventory"),
    *("create_strand", "configure_strand", "end_strand", "fork_strand"),
    *("drive", "drive_held", "stop_strand", "stop_turn", "pause_strand", "resume_strand"),
)

AGENT_RULES: Mapping[str, AgentRule | None] = {
    **dict.fromkeys(_FORBIDDEN_OPERATIONS),
    **dict.fromkeys((*_OPEN_OPERATIONS, "get_openapi"), _allow_call),
    **dict.fromkeys(_STRAND_READS, _build_strand_rule(_require_in_scope)),
    **dict.fromkeys(("get_material", "compact"), _build_strand_rule(_require_own_strand)),
    "query_compact": _check_compact,
    "get_effect": _build_record_rule(EFFECTS, "effect_id", _require_in_scope),
    "get_receipt": _build_record_rule(RECEIPTS, "inbox_id", _require_in_scope),
    "get_turn": _build_record_rule(TURNS, "turn_id", _require_in_scope),
    "send": _check_send,
    **dict.fromkeys(("search", "list_turns"), _narrow_search),
    "list_strands": _narrow_strand_list,
    "get_soul": _check_soul,
    **dict.fromkeys(("list_souls", "create_job", "list_jobs"), _allow_call),
    **dict.fromkeys(("get_job", "get_job_logs", "cancel_job", "acknowledge_job"), _check_job),
    "add_schedule": _check_new_schedule,
    "list_schedules": _narrow_strand_filter,
    "get_schedule": _build_record_rule(SCHEDULES, "schedule_id", _require_in_scope),
    "remove_schedule": _build_record_rule(SCHEDULES, "schedule_id", _require_own_strand),
    **dict.fromkeys(("get_object", "list_objects"), _build_bucket_rule(_require_in_scope)),
    **dict.fromkeys(("put_object", "delete_object"), _build_bucket_rule(_require_own_strand)),
    **{f"mail_{name}": _allow_call if name in AGENT_VERBS else None for name in VERBS},
}
