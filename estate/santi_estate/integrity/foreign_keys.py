"""The foreign keys and invariants of each table. A table with no entry here is still decoded.

A reference that is allowed to outlive its target is not listed.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from santi_estate.lifecycle import ReceiptState
from santi_estate.mail import members, messages, projects
from santi_estate.records import (
    assignments,
    compacts,
    completions,
    directories,
    effects,
    fork_shortcuts,
    holds,
    inbox,
    incidents,
    jobs,
    prompts,
    receipts,
    schedules,
    souls,
    strands,
    turn_events,
    turns,
    usage,
    zones,
)
from santi_estate.records.souls import SOULS
from santi_estate.records.timeline import CALLS, MESSAGES, RESULTS, TABLE_BY_PREFIX, TIMELINE
from santi_estate.records.webhooks import WEBHOOKS
from santi_estate.storage.table import SEPARATOR, Table, Txn, encode_ordinal, join_key

ForeignKey = tuple[Table[Any], str | None]  # A key that must be in a table, unless it is None.
# Takes a record's key and value. Returns its foreign keys, and a message for each other violation.
Rule = Callable[[Txn, str, Any], Iterable[ForeignKey | str]]


def _build_value_rule(table: Table[Any]) -> Rule:
    return lambda _txn, _at, value: [(table, value)]


def _build_key_suffix_rule(table: Table[Any]) -> Rule:
    return lambda _txn, row_key, _value: [(table, row_key.rpartition(SEPARATOR)[2])]


def _build_directory_rule(table: Table[Any]) -> Rule:
    def check_index_row(txn: Txn, row_key: str, _: None) -> Iterator[ForeignKey | str]:
        record_id = row_key.rpartition(SEPARATOR)[2]
        yield table, record_id
        record = table.get(txn, record_id)
        if record and directories.build_index_key(record.directory, record_id) != row_key:
            yield f"does not match the `directory` of {record_id}, {record.directory!r}"

    return check_index_row


def _get_owner_key(txn: Txn, strand_id: str | None) -> ForeignKey:
    return strands.get_strand_table(txn, strand_id), strand_id


def _check_request(txn: Txn, _: str, request_record: tuple[bytes, str]) -> Iterator[ForeignKey]:
    yield (
        receipts.STUBS if receipts.STUBS.has(txn, request_record[1]) else receipts.RECEIPTS,
        request_record[1],
    )


def _check_strand(txn: Txn, row_key: str, strand: strands.Strand) -> Iterator[ForeignKey | str]:
    yield from (
        (SOULS, strand.soul),
        (turns.RUNNING, strand.turn),
        _get_owner_key(txn, strand.parent),
    )
    yield strands.BY_UPDATE, join_key(strand.soul, strand.updated, row_key)
    yield strands.ALL_BY_UPDATE, join_key(strand.updated, row_key)
    yield strands.BY_LABEL, strand.label and join_key(strand.soul, strand.label)
    yield (
        strands.BY_NAME,
        None if strand.owner else strand.name and strands.build_name_key(strand, strand.name),
    )
    yield (
        directories.STRANDS_BY_DIRECTORY,
        None if strand.owner else directories.build_index_key(strand.directory, row_key),
    )
    yield strands.CHILDREN, join_key(strand.owner.strand, row_key) if strand.owner else None
    yield holds.HELD, row_key if strand.held else None
    yield from ((compacts.COMPACTS, compact) for compact in strand.compacts)
    if (pending := sum(1 for _ in inbox.INBOX.scan(txn, row_key))) != strand.pending:
        yield f"counts {strand.pending} pending items, but has {pending}"
    own_positions = range((strand.fork or 0) + 1, strand.next)
    if (entry_count := sum(1 for _ in TIMELINE.scan(txn, row_key))) < len(own_positions):
        yield f"counts {len(own_positions)} timeline entries, but has {entry_count}"


def _check_receipt(txn: Txn, row_key: str, receipt: receipts.Receipt) -> Iterator[ForeignKey | str]:
    yield from (_get_owner_key(txn, receipt.strand), (receipts.REQUESTS, receipt.request))
    state, turn_id = receipt.state, receipt.steps[-1].turn
    if state is not ReceiptState.WITHDRAWN:
        yield MESSAGES, receipt.message
    if state is ReceiptState.ACCEPTED:
        yield inbox.INBOX, join_key(receipt.strand, encode_ordinal(receipt.position))
    elif state is ReceiptState.DRIVING:
        yield turns.RUNNING, turn_id
    elif state is ReceiptState.TURN_FAILED:
        yield receipts.UNANSWERED, join_key(state, receipt.strand, row_key)
    elif state is ReceiptState.COMPLETED:
        turn = turns.TURNS.get(txn, turn_id or "")
        if turn is None or turn.status != "completed":
            yield "is completed, but its turn is not"


def _check_turn(txn: Txn, row_key: str, turn: turns.Turn) -> Iterator[ForeignKey]:
    yield from (_get_owner_key(txn, turn.strand), (MESSAGES, turn.reply))
    yield turns.RUNNING, row_key if turn.status == "running" else None
    yield turns.FAILED, turns.build_failure_key(turn) if turn.is_failure else None
    yield from ((CALLS, call) for call in turn.open_calls)


def _check_effect(_: Txn, row_key: str, effect: effects.Effect) -> Iterator[ForeignKey]:
    yield from ((turns.TURNS, effect.turn), (CALLS, effect.call), (RESULTS, effect.result))
    yield from (
        (effects.BY_STATE, join_key(effect.state, row_key)),
        (effects.BY_TURN, join_key(effect.turn, row_key)),
    )


def _check_incident(_: Txn, row_key: str, incident: incidents.Incident) -> Iterator[ForeignKey]:
    scope = join_key(incident.scope.kind, incident.scope.id)
    yield incidents.BY_SCOPE, join_key(scope, row_key)
    yield incidents.ACTIVE, join_key(scope, incident.code) if incident.status == "active" else None


def _check_job(txn: Txn, row_key: str, job: jobs.Job) -> Iterator[ForeignKey]:
    yield _get_owner_key(txn, job.origin.strand)
    yield jobs.ACTIVE, None if job.state in jobs.TERMINAL_STATES else row_key
    yield jobs.BY_SOUL, join_key(job.origin.soul, row_key)
    yield jobs.BY_STRAND, join_key(job.origin.strand, row_key)


def _check_schedule(txn: Txn, row_key: str, schedule: schedules.Schedule) -> Iterator[ForeignKey]:
    yield from (_get_owner_key(txn, schedule.strand), (schedules.COUNTS, schedule.strand))
    yield schedules.BY_NEXT_TIME, join_key(schedule.next, row_key)
    yield schedules.BY_STRAND, join_key(schedule.strand, row_key)


def _check_mail_message(
    _: Txn, row_key: str, message: messages.MailMessage
) -> Iterator[ForeignKey]:
    yield projects.PROJECTS, message.project
    yield messages.SENT, join_key(message.project, message.sender, row_key)
    yield messages.BODIES, row_key if message.has_body else None


def _check_mail_counts(txn: Txn, address: str, tally: messages.MailboxCounts) -> Iterator[str]:
    # A tombstoned project's rows are erased before its tallies.
    if projects.require_project(txn, address.partition(" - ")[2]).state != "tombstoned":
        indexes = (messages.UNREAD, messages.RECEIVED)
        actual = messages.MailboxCounts(
            *(sum(1 for _ in index.scan(txn, address)) for index in indexes)
        )
        if actual != tally:
            yield f"says {tally}, but the mail indexes give {actual}"


RULES_BY_TABLE: dict[Table[Any], Rule] = {
    prompts.SNAPSHOTS: lambda _txn, strand_id, snapshot: [
        (strands.STRANDS, strand_id),
        (prompts.TEXTS, snapshot.initial),
        (prompts.TEXTS, snapshot.latest),
    ],
    prompts.TEXTS: lambda _txn, digest, _text: [(prompts.REFERENCE_COUNTS, digest)],
    SOULS: lambda _txn, _key, soul: [
        (souls.BY_NAME, soul.name),
        (directories.SOULS_BY_DIRECTORY, directories.build_index_key(soul.directory, soul.id)),
        (souls.DELETING, soul.id if soul.deleting else None),
    ],
    souls.DELETING: _build_key_suffix_rule(SOULS),
    strands.ENDED_LABELS: _build_value_rule(strands.FORMER_IDS),
    souls.BY_NAME: _build_value_rule(SOULS),
    directories.SOULS_BY_DIRECTORY: _build_directory_rule(SOULS),
    directories.STRANDS_BY_DIRECTORY: _build_directory_rule(strands.STRANDS),
    strands.STRANDS: _check_strand,
    strands.BY_NAME: _build_key_suffix_rule(strands.STRANDS),
    strands.BY_LABEL: _build_value_rule(strands.STRANDS),
    strands.BY_UPDATE: _build_key_suffix_rule(strands.STRANDS),
    strands.ALL_BY_UPDATE: _build_key_suffix_rule(strands.STRANDS),
    fork_shortcuts.SHORTCUTS: lambda txn, at, _: [_get_owner_key(txn, at)],
    strands.FORKS: lambda txn, at, _: [_get_owner_key(txn, each) for each in at.split(SEPARATOR)],
    strands.CHILDREN: lambda _txn, key, _: [
        (strands.STRANDS, each) for each in key.split(SEPARATOR)
    ],
    assignments.ASSIGNMENTS: lambda _txn, child_id, assignment: [
        (strands.CHILDREN, join_key(assignment.owner, child_id)),
        (assignments.LIVE_COUNTS, assignment.owner),
        (assignments.BY_EFFECT, assignment.effect),
        (effects.EFFECTS, assignment.effect),
    ],
    assignments.BY_EFFECT: _build_value_rule(assignments.ASSIGNMENTS),
    assignments.STOPPED: _build_key_suffix_rule(strands.STRANDS),
    holds.HELD: _build_key_suffix_rule(strands.STRANDS),
    TIMELINE: lambda _txn, _at, entry: [(TABLE_BY_PREFIX[entry.partition("_")[0]], entry)],
    RESULTS: lambda _txn, _at, result: [(CALLS, result.call)],
    inbox.INBOX: lambda _txn, _at, item: [(receipts.RECEIPTS, item.receipt)],
    inbox.COALESCING: _build_value_rule(receipts.RECEIPTS),
    receipts.RECEIPTS: _check_receipt,
    receipts.REQUESTS: _check_request,
    receipts.UNANSWERED: _build_key_suffix_rule(receipts.RECEIPTS),
    turns.TURNS: _check_turn,
    turns.RUNNING: _build_key_suffix_rule(turns.TURNS),
    turns.FAILED: _build_key_suffix_rule(turns.TURNS),
    turns.BY_STRAND: _build_value_rule(turns.TURNS),
    turns.TURN_RECEIPTS: lambda _txn, _at, ids: [(receipts.RECEIPTS, each) for each in ids],
    usage.ROUNDS: lambda _txn, row_key, _round: [(turns.TURNS, row_key.partition(SEPARATOR)[0])],
    effects.EFFECTS: _check_effect,
    effects.BY_STATE: _build_key_suffix_rule(effects.EFFECTS),
    effects.BY_TURN: _build_key_suffix_rule(effects.EFFECTS),
    compacts.BY_STRAND: _build_key_suffix_rule(compacts.COMPACTS),
    completions.COMPLETIONS: lambda _txn, _key, each: [(receipts.RECEIPTS, each.receipt)],
    completions.BY_STRAND: _build_value_rule(completions.COMPLETIONS),
    completions.BY_KEY_DIGEST: _build_value_rule(completions.COMPLETIONS),
    incidents.INCIDENTS: _check_incident,
    incidents.ACTIVE: _build_value_rule(incidents.INCIDENTS),
    incidents.BY_SCOPE: _build_key_suffix_rule(incidents.INCIDENTS),
    turn_events.EVENTS: lambda _txn, _at, event: [(MESSAGES, event.message)],
    turn_events.BY_TURN: _build_value_rule(turn_events.EVENTS),
    zones.ZONES: lambda _txn, at, zone: [(zones.DIGESTS, at), (zones.BY_PREFIX, zone.prefix)],
    zones.BY_DIGEST: _build_value_rule(zones.ZONES),
    zones.BY_PREFIX: _build_value_rule(zones.ZONES),
    WEBHOOKS: lambda _txn, _at, webhook: [(SOULS, webhook.soul)],
    jobs.JOBS: _check_job,
    jobs.ACTIVE: _build_key_suffix_rule(jobs.JOBS),
    jobs.BY_STRAND: _build_value_rule(jobs.USED_CAPABILITIES),
    jobs.USED_CAPABILITIES: lambda _txn, _at, spent: [(jobs.JOBS, spent[1])],
    schedules.SCHEDULES: _check_schedule,
    messages.MAIL_MESSAGES: _check_mail_message,
    messages.BODIES: _build_key_suffix_rule(messages.MAIL_MESSAGES),
    messages.RECEIVED: _build_key_suffix_rule(messages.MAIL_MESSAGES),
    messages.SENT: _build_key_suffix_rule(messages.MAIL_MESSAGES),
    messages.UNREAD: _build_key_suffix_rule(messages.MAIL_MESSAGES),
    messages.MAILBOX_COUNTS: _check_mail_counts,
    projects.PARTICIPANTS: lambda _txn, at, _: [(projects.PROJECTS, at.partition(SEPARATOR)[0])],
    members.MEMBERS: _build_key_suffix_rule(strands.STRANDS),
    members.WATCHERS: _build_value_rule(members.MEMBERS),
    members.PROJECT_WATCHERS: _build_key_suffix_rule(members.MEMBERS),
}

# Pairs of tables whose row counts must be equal.
EQUAL_COUNT_TABLES: list[tuple[Table[Any], Table[Any]]] = [
    (completions.COMPLETIONS, completions.BY_STRAND),
    (effects.EFFECTS, effects.BY_STATE),
    (jobs.JOBS, jobs.BY_SOUL),
    (jobs.JOBS, jobs.BY_STRAND),
    (schedules.SCHEDULES, schedules.BY_NEXT_TIME),
    (schedules.SCHEDULES, schedules.BY_STRAND),
    (strands.STRANDS, strands.BY_UPDATE),
    (strands.BY_NAME, strands.NAME_HISTORY),
    (zones.ZONES, zones.BY_DIGEST),
]
