"""Thread handlers. Headers are public; a body is visible only to its sender and recipients."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from santi.mail.calls import MailCall, VerbResult, select_columns
from santi.mail.handlers.formatting import MAX_TOTAL_BODY_BYTES, BodyCollector, format_headers
from santi.mail.handlers.reading import visit_page
from santi_estate.mail import messages, projects
from santi_estate.mail.purge import DELETED_MESSAGE_PARENTS
from santi_estate.storage.table import Txn, encode_ordinal

_MAX_MESSAGES = 1000  # Applies to ancestors and to descendants separately.


def get_thread(
    txn: Txn,
    call: MailCall,
    msg_id: int,
    fields: Sequence[str],
    full: bool,
    replies: bool,
    all_bodies: bool,
) -> VerbResult:
    projects.require_project(txn, call.project)
    if call.address and not call.tool_caller:
        projects.validate_address(call.address, call.project)
    if not DELETED_MESSAGE_PARENTS.has(txn, encode_ordinal(msg_id)):
        messages.require_message(txn, msg_id)
    ancestor_ids = list(islice(_iter_ancestor_ids(txn, msg_id), _MAX_MESSAGES + 1))
    descendant_ids = (
        list(islice(_iter_descendant_ids(txn, msg_id), _MAX_MESSAGES + 1)) if replies else []
    )
    ids = [*ancestor_ids[:_MAX_MESSAGES], *descendant_ids[:_MAX_MESSAGES]]
    thread_messages = [
        message for message_id in ids if (message := messages.get_message(txn, message_id))
    ]
    bodies, withheld, remaining_bytes = BodyCollector(call, full=full), 0, MAX_TOTAL_BODY_BYTES
    for (
        message
    ) in thread_messages:  # Nearest first, in case the byte budget does not cover all bodies.
        if remaining_bytes > 0 and (
            all_bodies or call.address in (message.sender, *message.recipients)
        ):
            remaining_bytes -= len(bodies.add(txn, message).encode())
        else:
            withheld += message.has_body
    chain = [message for message in reversed(thread_messages) if message.id <= msg_id]
    chain += [message for message in thread_messages if message.id > msg_id]
    result_fields: dict[str, Any] = {
        "chain": [{name: row[name] for name in fields} for row in map(format_headers, chain)],
        "bodies": dict(sorted(bodies.texts.items(), key=lambda item: int(item[0]))),
        "incomplete": len(thread_messages) < len(ancestor_ids) + len(descendant_ids),
    }
    hints = bodies.build_hints()
    if withheld:
        result_fields["withheld"] = withheld
        hints.append("A body is shown only to its sender and its recipients.")
    return VerbResult(result_fields, hints)


async def list_threads(
    call: MailCall, fields: Sequence[str], limit: int, offset: int
) -> VerbResult:
    with call.dependencies.estate.read() as txn:
        projects.require_project(txn, call.project)
    thread_rows = []

    def iter_latest_ids(txn: Txn, before: int) -> Iterator[int]:
        after = encode_ordinal(before) if before else None
        return (
            int(id_key, 16)
            for id_key, _ in messages.THREADS.scan(txn, call.project, after=after, reverse=True)
        )

    def visit_message(txn: Txn, latest: messages.MailMessage) -> None:
        thread_rows.append(
            format_headers(messages.require_message(txn, latest.root))
            | {
                "replies": messages.THREAD_SIZES.get(txn, encode_ordinal(latest.root)) or 0,
                "updated": format_headers(latest)["created"],
            }
        )

    has_more = await visit_page(call, iter_latest_ids, visit_message, limit, offset)
    return VerbResult(
        {
            "threads": select_columns(thread_rows, fields, f"0 threads in {call.project}"),
            "more": has_more,
        }
    )


def _iter_ancestor_ids(txn: Txn, message_id: int | None) -> Iterator[int]:
    """Yield `message_id` and then its ancestors' ids, including those of deleted messages."""
    while message_id is not None:
        yield message_id
        message = messages.get_message(txn, message_id)
        message_id = (
            message.re if message else DELETED_MESSAGE_PARENTS.get(txn, encode_ordinal(message_id))
        )


def _iter_descendant_ids(txn: Txn, message_id: int) -> Iterator[int]:
    """Yield the ids of direct and indirect replies, depth first."""
    stack = [messages.iter_replies(txn, message_id)]
    while stack:
        if reply := next(stack[-1], None):
            yield reply[0]
            stack.append(messages.iter_replies(txn, reply[0]))
        else:
            stack.pop()
