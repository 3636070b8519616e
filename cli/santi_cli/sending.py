"""Shared by `ask` and `strand send`: build a message's content and print its reply."""

import base64
import json
import os
import re
import sys
from collections.abc import Iterable
from typing import IO

import click

from santi_cli.entry_format import Json
from santi_cli.framework import Session
from santi_cli.inputs import read_bytes, read_text
from santi_cli.output import print_json, print_stderr, write_stdout
from santi_contract.constants import IMAGE_SIGNATURES
from santi_contract.http_client import InvalidInputError
lazy from santi_cli.commands.events import print_frame
lazy from santi_cli.event_renderer import EventRenderer
lazy from santi_cli.views import PipeView, TerminalView
lazy from santi_cli.watch import require_completed, send_and_watch

image_option = click.option(
    "--image", "images", type=click.File("rb"), multiple=True, help="Attach an image."
)
file_option = click.option(
    "--file",
    "files",
    type=click.File("rb"),
    multiple=True,
    help="Copy a file to the strand's workspace.",
)


def _read_response_schema(
    _context: click.Context, _option: click.Parameter, file: IO[bytes] | None
) -> Json | None:
    if file is None:
        return None
    try:
        schema = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{file.name} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise click.BadParameter(f"{file.name} must contain a JSON Schema object.")
    return schema


response_schema_option = click.option(
    "--response-schema",
    type=click.File("rb"),
    metavar="FILE",
    callback=_read_response_schema,
    help="Require a reply that conforms to this JSON Schema.",
)


def build_content(
    text: str | None, images: Iterable[IO[bytes]], files: Iterable[IO[bytes]]
) -> list[Json]:
    """Build a message's content parts. If `text` is None or `-`, it is read from stdin."""
    attachments = [*map(_read_image_part, images), *map(_read_file_part, files)]
    if text is None and sys.stdin.isatty():
        if attachments:
            return attachments
        raise click.UsageError("Give the TEXT, or pipe it in.")
    if text is None or text == "-":
        text = read_text(sys.stdin.buffer)
    if text.strip():
        return [{"type": "text", "text": text}, *attachments]
    if not attachments:
        raise click.UsageError("The message is empty. Give the TEXT, or pipe it in.")
    return attachments


def send_and_print_reply(session: Session, strand: str, body: Json, *, raw: bool = False) -> None:
    """Raise `CommandError` unless the receipt completes. With `raw`, print event frames."""
    client = session.client
    if raw:
        receipt = send_and_watch(client, strand, body, print_frame)
    elif session.is_json_output:
        # A retry can invalidate any delta, so nothing goes to stdout until the reply is stored.
        renderer = EventRenderer(PipeView(print_stderr, omit_reply=True), with_failures=False)
        receipt = send_and_watch(client, strand, body, renderer.render_event)
        if "json" in session.flags:
            print_json(receipt)
        elif body.get("response_schema") is not None and receipt["state"] == "completed":
            print_json(receipt["output"])  # `reply` may be inside a code fence.
        elif reply := receipt["reply"]:
            write_stdout(reply.removesuffix("\n") + "\n")
    else:
        view = TerminalView(with_senders=False)
        receipt = send_and_watch(
            client, strand, body, EventRenderer(view, with_failures=False).render_event
        )
        if receipt["reply"] and receipt["reply"] != view.last_message:
            view.finalize_draft(receipt["reply"])
        view.discard_draft()
    require_completed(client, receipt)


def read_attachment_part(file: IO[bytes]) -> Json:
    """Return an image part if the seekable `file` has an image's content, or else a file part."""
    try:
        return _read_image_part(file)
    except InvalidInputError:
        file.seek(0)
        return _read_file_part(file)


def _read_file_part(file: IO[bytes]) -> Json:
    encoded = base64.b64encode(read_bytes(file)).decode()
    return {"type": "file", "name": os.path.basename(file.name), "data_base64": encoded}


def _read_image_part(file: IO[bytes]) -> Json:
    """Detect the MIME type from the content, since providers reject a mismatched type."""
    data = read_bytes(file)
    for mime_type, signature in IMAGE_SIGNATURES.items():
        if re.match(signature, data):
            encoded = base64.b64encode(data).decode()
            return {"type": "image", "mime_type": mime_type, "data_base64": encoded}
    raise InvalidInputError(
        f"{file.name} is not a PNG, JPEG, GIF or WebP image. Convert it to one."
    )
