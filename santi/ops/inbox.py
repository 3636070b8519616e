"""`santi-api inbox seed`: enqueues a message for a strand, with the server running or stopped."""

import sys
from contextlib import ExitStack
from typing import BinaryIO

import click
from msgspec import Struct

from santi.config.settings import Settings
from santi.ops import address
from santi.ops.options import Options, print_json
from santi_contract.http_client import CommandError, HttpStatusError, build_path
from santi_estate.ceremonies import sends
from santi_estate.errors import (
    ConflictError,
    InvalidError,
    SantiError,
    TooLargeError,
    UnavailableError,
)
from santi_estate.integrity import custody
from santi_estate.integrity.store import Store, hold_writer_lock, require_estate_file
from santi_estate.records import references
from santi_estate.values import TextPart

_EXAMPLE = 'Example: SANTI_STRAND_ID=ss_... santi-api inbox seed "come look"'
_MAX_TEXT_BYTES = 8 * 1024 * 1024


class SeedResult(Struct):
    strand: str
    accepted: bool
    error: object = None  # A Fault.
    inbox_id: str | None = None


@click.group(epilog=_EXAMPLE)
def inbox() -> None:
    """Manage strand inboxes."""


@inbox.command(epilog=_EXAMPLE)
@click.argument("text", required=False)
@click.option("--file", type=click.File("rb"), help="Read the text from this file.")
@click.option("--stdin", is_flag=True, help="Read the text from standard input.")
@click.pass_obj
def seed(options: Options, text: str | None, file: BinaryIO | None, stdin: bool) -> None:
    """Put a message in a strand's inbox. A stopped server answers it when it starts."""
    if (text is not None) + (file is not None) + stdin != 1:
        raise click.UsageError("Give the message in one way: as TEXT, --file or --stdin.")
    if not (strand := options.strand_id):
        raise click.UsageError("Name a strand, with --strand or SANTI_STRAND_ID.")
    try:
        result = SeedResult(
            strand, True, None, _send_message(options.settings, strand, _read_text(text, file))
        )
    except SantiError as error:
        print_json(SeedResult(strand, False, error.to_fault("inbox.seed")))
        raise
    except HttpStatusError as http_error:
        print_json(SeedResult(strand, False, http_error.body))
        raise SantiError(str(http_error)) from None
    except CommandError as failure:
        # No result is printed, since the server may have stored the message.
        raise UnavailableError(f"Another santi-api is using the estate. {failure}") from None
    print_json(result)


def _read_text(text: str | None, file: BinaryIO | None) -> str:
    data = (file or sys.stdin.buffer).read(_MAX_TEXT_BYTES + 1) if text is None else text.encode()
    if len(data) > _MAX_TEXT_BYTES:
        raise TooLargeError(f"The text is over {_MAX_TEXT_BYTES >> 20} MiB. Send it in parts.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidError("The text is not UTF-8. Save it as UTF-8.", field="text") from None
    if not text.strip():
        raise InvalidError("The text is blank. Give some text.", field="text")
    return text


def _send_message(settings: Settings, strand: str, text: str) -> str:
    """Return the inbox id. The estate has one writer, so a running server is called over HTTP."""
    paths = settings.paths
    require_estate_file(paths.database)
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_writer_lock(paths.database))
        except ConflictError:
            client = address.create_client(paths)
            body = {"content": [{"type": "text", "text": text}]}
            return str(
                client.post(build_path("strands", strand, "send"), body)["receipt"]["inbox_id"]
            )
        store = stack.enter_context(Store(paths.database))
        custody.verify_custody(store, paths.sudo)
        parts = (TextPart(text),)
        with store.read() as txn:
            strand = references.resolve_strand(txn, strand)
        return store.write(
            sends.send_message, strand, parts, request=None, interrupt=False, budget_bytes=None
        ).id
