"""Selects the strand for `santi chat --continue` and `--resume`."""

import os

from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.shortcuts import choice

from santi_cli.children import format_age
from santi_cli.entry_format import Json
from santi_cli.output import pad_or_truncate
from santi_contract.escaping import escape_single_line
from santi_contract.http_client import Client, CommandError

_MAX_FETCHED_STRANDS = 200
_MAX_CHOICES = 50
_MARKER_COLUMNS = 9  # For the cursor and the number that precede each choice.
_MIN_COLUMNS_FOR_DIRECTORY = 50
_DIRECTORY_COLUMNS = 16


def find_latest_strand(client: Client, soul: str | None, directory: str) -> str:
    """A labelled strand belongs to a webhook, a downstream or a mail thread, so it is skipped."""
    for strand in _fetch_conversations(client, soul=soul, directory=directory):
        if not strand["label"]:
            return str(strand["id"])
    raise CommandError(
        f"No strand with messages has the project directory {directory}. "
        "Choose another with --resume, or start one with `santi chat`."
    )


def prompt_for_strand(client: Client, soul: str | None, directory: str) -> str:
    """Offer recent strands, those of `directory` first. Cancelling raises `KeyboardInterrupt`."""
    strands = {
        strand["id"]: strand
        for each in (directory, None)
        for strand in _fetch_conversations(client, soul=soul, directory=each)
    }
    if not strands:
        raise CommandError("No strand has messages yet. Start one with `santi chat`.")
    columns = (os.get_terminal_size().columns or 80) - _MARKER_COLUMNS
    options = [(key, _format_choice(strand, columns)) for key, strand in strands.items()]
    keys = KeyBindings()
    for key in ("escape", "c-d"):
        keys.add(key)(lambda event: event.app.exit(exception=KeyboardInterrupt))
    message = "Resume which strand? (Esc cancels)"
    return str(choice(message, options=options[:_MAX_CHOICES], key_bindings=keys))


def _fetch_conversations(client: Client, **query: str | None) -> list[Json]:
    """Return the latest strands, without sub-agents and without those that have no messages."""
    strands, _ = client.fetch_items("/strands", _MAX_FETCHED_STRANDS, **query)
    return [each for each in strands if not each["owner"] and (each["next"] > 1 or each["pending"])]


def _format_choice(strand: Json, columns: int) -> str:
    prefix = f"{format_age(strand, 'updated'):>4}  "
    if columns >= _MIN_COLUMNS_FOR_DIRECTORY:
        name = escape_single_line(os.path.basename(strand["directory"] or "-"))
        prefix += pad_or_truncate(name, _DIRECTORY_COLUMNS) + "  "
    title = escape_single_line(strand["title"] or strand["id"])
    return pad_or_truncate(prefix + title, max(columns, 1)).rstrip()
