"""Deletion of a tombstoned project's mail, in batches that resume after a restart."""

from itertools import islice

from msgspec import Struct

from santi_estate.mail import messages, projects, wake, watchers
from santi_estate.mail.messages import (
    BODIES,
    LATEST_REPLIES,
    MAIL_MESSAGES,
    MAILBOX_COUNTS,
    RECEIVED,
    REPLIES,
    SENT,
    THREAD_SIZES,
    THREADS,
    UNREAD,
    MailMessage,
)
from santi_estate.records.meta import COUNTERS
from santi_estate.storage.table import SEPARATOR, Table, Txn, encode_ordinal, join_key

_BATCH_ROWS = 200
_PURGE_COUNT_KEY = "mail_erasures"


class ProjectTombstoned(Struct):
    project: str


class ProjectPurged(Struct):
    """Signal: all mail of a tombstoned project has been deleted."""


PURGING: Table[None] = Table("mail_purging", None)
# The parent id of each deleted cross-project message, which keeps its thread connected.
DELETED_MESSAGE_PARENTS: Table[int | None] = Table("mail_gaps", int | None)


def tombstone_project(txn: Txn, project: projects.Project) -> None:
    watchers.set_project_state(txn, project, "tombstoned")
    PURGING.put(txn, project.id, None)
    txn.emit(ProjectTombstoned(project.id))


def purge_batch(txn: Txn) -> None:
    """Delete one batch of rows. The purge is complete when `PURGING` is empty."""
    if (row := next(PURGING.scan(txn), None)) is None:
        return
    project_id = row[0]
    # Participants are deleted last, because they are the only list of the mailboxes to empty.
    if _delete_sent_messages(txn, project_id) or _delete_index_rows(txn, THREADS, project_id):
        return
    for participant in projects.list_participants(txn, project_id)[:_BATCH_ROWS]:
        if _delete_index_rows(txn, RECEIVED, participant.address) or _delete_index_rows(
            txn, UNREAD, participant.address
        ):
            return
        MAILBOX_COUNTS.delete(txn, participant.address)
        wake.RATE_WINDOWS.delete(txn, participant.address)
        projects.PARTICIPANTS.delete(txn, join_key(project_id, participant.address))
    if not projects.list_participants(txn, project_id):
        PURGING.delete(txn, project_id)
        COUNTERS.put(txn, _PURGE_COUNT_KEY, get_purge_count(txn) + 1)
        txn.emit(ProjectPurged())


def get_purge_count(txn: Txn) -> int:
    """The number of completed purges. A search index built at a different count is stale."""
    return COUNTERS.get(txn, _PURGE_COUNT_KEY) or 0


def _delete_sent_messages(txn: Txn, project_id: str) -> bool:
    row_keys = [row_key for row_key, _ in islice(SENT.scan(txn, project_id), _BATCH_ROWS)]
    delivery_count = 0
    for row_key in row_keys:
        message = MAIL_MESSAGES.require(txn, row_key.partition(SEPARATOR)[2])
        SENT.delete(txn, join_key(project_id, row_key))
        _delete_message(txn, message)
        if (delivery_count := delivery_count + len(message.recipients)) >= _BATCH_ROWS:
            break
    return bool(row_keys)


def _delete_message(txn: Txn, message: MailMessage) -> None:
    row_key = encode_ordinal(message.id)
    for address in message.recipients:
        if RECEIVED.delete(txn, join_key(address, row_key)):
            wake.mark_read(txn, address, [message], None)  # Also withdraws its wake.
            messages.adjust_mailbox_counts(txn, address, unread=0, total=-1)
    if message.re is None:
        messages.set_latest_message(txn, message.id, message.id)
    elif message.id == LATEST_REPLIES.get(txn, encode_ordinal(message.root)):
        messages.set_latest_message(txn, message.root, _find_previous_id(txn, message))
    for project_id in message.projects:
        THREADS.delete(txn, join_key(project_id, row_key))
    if len(message.projects) > 1:
        DELETED_MESSAGE_PARENTS.put(txn, row_key, message.re)
    elif message.re is not None:
        REPLIES.delete(txn, join_key(encode_ordinal(message.re), row_key))
    if message.re is not None:
        root = encode_ordinal(message.root)
        if remaining := THREAD_SIZES.require(txn, root) - 1:
            THREAD_SIZES.put(txn, root, remaining)
        else:
            THREAD_SIZES.delete(txn, root)
    BODIES.delete(txn, row_key)
    MAIL_MESSAGES.delete(txn, row_key)


def _find_previous_id(txn: Txn, latest: MailMessage) -> int:
    """Return the highest id in the thread of `latest`, other than its own or a deleted one."""
    previous_id, pending_ids = latest.root, [latest.root]
    while pending_ids:
        message_id = pending_ids.pop()
        pending_ids += (reply_id for reply_id, _ in messages.iter_replies(txn, message_id))
        if message_id != latest.id and MAIL_MESSAGES.has(txn, encode_ordinal(message_id)):
            previous_id = max(previous_id, message_id)
    return previous_id


def _delete_index_rows(txn: Txn, index: Table[None], prefix: str) -> bool:
    row_keys = [row_key for row_key, _ in islice(index.scan(txn, prefix), _BATCH_ROWS)]
    for row_key in row_keys:
        index.delete(txn, join_key(prefix, row_key))
    return bool(row_keys)
