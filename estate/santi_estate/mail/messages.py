"""Mail messages, each stored once, with per-recipient indexes of received and unread ids."""

import heapq
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from santi_estate.errors import ForbiddenError, InvalidError, NotFoundError, TooLargeError
from santi_estate.ids import Timestamp
from santi_estate.mail import projects
from santi_estate.records.meta import COUNTERS
from santi_estate.storage.table import Table, Txn, encode_ordinal, join_key

BROADCAST = "all-tracks"
MAX_BODY_BYTES = 1 << 20
MAX_SUBJECT_CHARS = 1000
_LAST_ID_KEY = "mail"
_ROLES = ("to", "cc")


class MailMessage(Struct, array_like=True, gc=False):
    id: int
    sender: str
    to: list[str]
    cc: list[str]
    kind: str | None
    subject: str
    created: Timestamp
    has_body: bool
    re: int | None
    root: int
    hops: int  # Length of the causal chain of messages and turns, including this message.
    strand: str | None = None  # The sending strand, which may have ended since.

    @property
    def project(self) -> str:
        return self.sender.partition(" - ")[2]

    @property
    def recipients(self) -> list[str]:
        return self.to + self.cc

    @property
    def projects(self) -> set[str]:
        return {address.partition(" - ")[2] for address in (self.sender, *self.recipients)}


class Draft(Struct):
    sender: str
    to: Sequence[str]
    cc: Sequence[str]
    kind: str | None
    subject: str
    body: str | None
    hops: int
    parent: MailMessage | None = None
    strand: str | None = None


class MailboxCounts(Struct, array_like=True, gc=False):
    unread: int = 0
    total: int = 0


class MessagePosted(Struct):
    message: MailMessage


MAIL_MESSAGES: Table[MailMessage] = Table("mail_letters", MailMessage)
BODIES: Table[str] = Table("mail_bodies", str)
RECEIVED: Table[None] = Table("mail_received", None)  # Key: recipient, id.
UNREAD: Table[None] = Table("mail_unread", None)  # Key: recipient, role, id.
MAILBOX_COUNTS: Table[MailboxCounts] = Table("mail_tallies", MailboxCounts)
SENT: Table[None] = Table("mail_sent", None)  # Key: project, sender, id.
REPLIES: Table[str] = Table("mail_replies", str)  # Key: parent id, id. Value: sender.
# Key: each project of the root message, the id in `LATEST_REPLIES` or else the root id.
THREADS: Table[None] = Table("mail_threads", None)
LATEST_REPLIES: Table[int] = Table("mail_latest_replies", int)  # Reply id by root id.
THREAD_SIZES: Table[int] = Table("mail_thread_sizes", int)  # Reply count by root id.


def post_message(txn: Txn, project_id: str, draft: Draft) -> MailMessage:
    """Deliver to every recipient, or to none. `wake.wake_recipients` notifies their strands."""
    project = projects.require_active(txn, project_id)
    projects.validate_address(draft.sender, project_id)
    _validate_text(draft)
    to = _resolve_recipients(txn, project, draft.to, excluded={draft.sender})
    cc = _resolve_recipients(txn, project, draft.cc, excluded={draft.sender, *to})
    if not (to or cc):
        raise InvalidError(
            "There is no recipient but the sender. Name another address.", field="to"
        )
    message_id = get_last_id(txn) + 1
    COUNTERS.put(txn, _LAST_ID_KEY, message_id)
    message = MailMessage(
        id=message_id,
        sender=draft.sender,
        to=to,
        cc=cc,
        kind=draft.kind,
        subject=draft.subject,
        strand=draft.strand,
        created=txn.now,
        has_body=bool(draft.body),
        re=draft.parent.id if draft.parent else None,
        root=draft.parent.root if draft.parent else message_id,
        hops=draft.hops,
    )
    MAIL_MESSAGES.put(txn, encode_ordinal(message_id), message)
    if draft.body:
        BODIES.put(txn, encode_ordinal(message_id), draft.body)
    _index_message(txn, project, message)
    txn.emit(MessagePosted(message))
    return message


def get_last_id(txn: Txn) -> int:
    return COUNTERS.get(txn, _LAST_ID_KEY) or 0


def get_message(txn: Txn, message_id: int) -> MailMessage | None:
    return MAIL_MESSAGES.get(txn, encode_ordinal(message_id))


def require_message(txn: Txn, message_id: int) -> MailMessage:
    if (message := get_message(txn, message_id)) is None:
        raise NotFoundError(f"There is no message #{message_id}. Check the id.")
    return message


def read_body(txn: Txn, message: MailMessage) -> str:
    return BODIES.require(txn, encode_ordinal(message.id)) if message.has_body else ""


def get_mailbox_counts(txn: Txn, address: str) -> MailboxCounts:
    return MAILBOX_COUNTS.get(txn, address) or MailboxCounts()


def adjust_mailbox_counts(txn: Txn, address: str, *, unread: int, total: int) -> None:
    counts = get_mailbox_counts(txn, address)
    MAILBOX_COUNTS.put(txn, address, MailboxCounts(counts.unread + unread, counts.total + total))


def is_unread(txn: Txn, address: str, message: MailMessage) -> bool:
    return UNREAD.has(txn, build_unread_key(address, message))


def build_unread_key(address: str, message: MailMessage) -> str:
    return join_key(address, "to" if address in message.to else "cc", encode_ordinal(message.id))


def iter_received_ids(txn: Txn, address: str, after: int = 0) -> Iterator[int]:
    return _iter_ids(RECEIVED, txn, [address], after)


def iter_sent_ids(txn: Txn, address: str, after: int = 0) -> Iterator[int]:
    return _iter_ids(SENT, txn, [address.partition(" - ")[2], address], after)


def iter_unread_ids(txn: Txn, address: str, after: int = 0) -> Iterator[int]:
    return heapq.merge(*(_iter_ids(UNREAD, txn, [address, role], after) for role in _ROLES))


def iter_waking_ids(txn: Txn, address: str, after: int = 0) -> Iterator[int]:
    """Ids of unread messages with `address` in `to`. A `cc` recipient is never woken."""
    return _iter_ids(UNREAD, txn, [address, "to"], after)


def iter_replies(txn: Txn, message_id: int) -> Iterator[tuple[int, str]]:
    """The id and sender of each direct reply."""
    return (
        (int(id_key, 16), sender)
        for id_key, sender in REPLIES.scan(txn, encode_ordinal(message_id))
    )


def set_latest_message(txn: Txn, root_id: int, message_id: int) -> None:
    """Move the thread's rows in `THREADS` to `message_id`, which may be `root_id`."""
    if (root := get_message(txn, root_id)) is None:
        return
    root_key = encode_ordinal(root_id)
    previous_key = encode_ordinal(LATEST_REPLIES.get(txn, root_key) or root_id)
    for project_id in root.projects:
        if THREADS.delete(txn, join_key(project_id, previous_key)):  # A purged project has none.
            THREADS.put(txn, join_key(project_id, encode_ordinal(message_id)), None)
    if message_id == root_id:
        LATEST_REPLIES.delete(txn, root_key)
    else:
        LATEST_REPLIES.put(txn, root_key, message_id)


def index_latest_replies(txn: Txn) -> None:
    for _, message in MAIL_MESSAGES.scan(txn):
        if message.re is not None:
            set_latest_message(txn, message.root, message.id)


def _iter_ids(index: Table[None], txn: Txn, prefix: list[str], after: int) -> Iterator[int]:
    return (int(id_key, 16) for id_key, _ in index.scan(txn, *prefix, after=encode_ordinal(after)))


def _validate_text(draft: Draft) -> None:
    if not draft.subject:
        raise InvalidError("The subject is empty. Give one.", field="subject")
    if len(draft.subject) > MAX_SUBJECT_CHARS:
        raise TooLargeError(
            f"The subject is over {MAX_SUBJECT_CHARS} characters. Move the rest to the body.",
            field="subject",
        )
    if draft.body and len(draft.body.encode()) > MAX_BODY_BYTES:
        raise TooLargeError(
            "The body is over 1 MiB. Put it in a file, and mail its path.", field="body"
        )


def _resolve_recipients(
    txn: Txn, project: projects.Project, names: Iterable[str], excluded: set[str]
) -> list[str]:
    requested = {part.strip() for name in names for part in name.replace(";", ",").split(",")} - {
        ""
    }
    if BROADCAST in requested:
        requested.remove(BROADCAST)
        requested |= {
            participant.address
            for participant in projects.list_participants(txn, project.id)
            if participant.active
        }
    if len(requested) > projects.MAX_ADDRESSES:
        raise TooLargeError(
            f"There are over {projects.MAX_ADDRESSES} recipients. Send it in parts."
        )
    addresses = sorted(requested - excluded)
    for address in addresses:
        if not projects.is_address_active(txn, address):
            raise NotFoundError(
                f"{address[:80]!r} is not registered, so nothing was sent. Check the address book."
            )
        if (recipient_project := address.partition(" - ")[2]) != project.id:
            if not project.cross_project:
                raise ForbiddenError(
                    f"{project.id} may not send to other projects, so nothing was sent. "
                    f"The admin can allow it with `grant --cross-project --project {project.id}`."
                )
            projects.require_active(txn, recipient_project)
    return addresses


def _index_message(txn: Txn, project: projects.Project, message: MailMessage) -> None:
    id_key, project_ids = encode_ordinal(message.id), message.projects
    SENT.put(txn, join_key(project.id, message.sender, id_key), None)
    for address in message.recipients:
        RECEIVED.put(txn, join_key(address, id_key), None)
        UNREAD.put(txn, build_unread_key(address, message), None)
        adjust_mailbox_counts(txn, address, unread=1, total=1)
    if message.re is None:
        for project_id in project_ids:
            THREADS.put(txn, join_key(project_id, id_key), None)
    else:
        REPLIES.put(txn, join_key(encode_ordinal(message.re), id_key), message.sender)
        root = encode_ordinal(message.root)
        THREAD_SIZES.put(txn, root, (THREAD_SIZES.get(txn, root) or 0) + 1)
        set_latest_message(txn, message.root, message.id)
    project.internal += len(project_ids) == 1
    project.outgoing += len(project_ids) > 1
    project.bodies += message.has_body
    projects.PROJECTS.put(txn, project.id, project)
