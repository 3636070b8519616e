"""`santi strand send`."""

import os
import stat
from typing import IO

import click

from santi_cli.entry_format import Json
from santi_cli.framework import Session, define_command
from santi_cli.inputs import STRAND_ID_PATTERN, wait_option
from santi_cli.output import print_json, print_stderr
from santi_cli.sending import (
    build_content,
    file_option,
    image_option,
    response_schema_option,
    send_and_print_reply,
)
from santi_contract.http_client import CommandError, build_path
lazy from santi_cli.watch import format_running_turn_hint, require_completed

_EXAMPLE = """\
santi strand send STRAND_ID "hello" --watch
git diff | santi strand send STRAND_ID --wait 300 | jq -r .reply"""


@define_command("send", example=_EXAMPLE)
@click.argument("words", nargs=-1, metavar="[STRAND] [TEXT]")
@click.option("--watch", is_flag=True, help="Show the reply. Exit 0 only if it completes.")
@click.option(
    "--watch-format",
    type=click.Choice(["filtered", "raw"]),
    help="Watch as text (the default), or as event frames.",
)
@wait_option
@click.option("--interrupt", is_flag=True, help="Stop the running turn first.")
@click.option("--request", metavar="KEY", help="An idempotency key, which makes a retry safe.")
@image_option
@file_option
@response_schema_option
@click.pass_obj
def command(
    session: Session,
    words: tuple[str, ...],
    watch: bool,
    watch_format: str | None,
    wait_seconds: int | None,
    interrupt: bool,
    request: str | None,
    images: tuple[IO[bytes], ...],
    files: tuple[IO[bytes], ...],
    response_schema: Json | None,
) -> None:
    """Send a message. TEXT comes from stdin if it is absent or -.

    A running turn takes the message at its next round. Put -- before TEXT that begins with -.
    """
    watch = watch or watch_format is not None
    if watch and wait_seconds is not None:
        raise click.UsageError("Give --watch or --wait, not both.")
    strand, text = _parse_strand_and_text(session, words)
    body: Json = {
        "content": build_content(text, images, files),
        "request": request,
        "interrupt": interrupt,
        "response_schema": response_schema,
    }
    if watch:
        send_and_print_reply(session, strand, body, raw=watch_format == "raw")
    else:
        _send_and_print_response(session, strand, body, wait_seconds)


def _parse_strand_and_text(session: Session, words: tuple[str, ...]) -> tuple[str, str | None]:
    match words:
        case (explicit_id, text):
            return session.require_strand(explicit_id), text
        case (explicit_id,) if STRAND_ID_PATTERN.fullmatch(explicit_id):
            return explicit_id, None
        case (name,) if session.strand is None and name != "-" and _is_stdin_redirected():
            return session.require_strand(name), None
        case (text,):
            return session.require_strand(), text
        case ():
            return session.require_strand(), None
        case _:
            raise click.UsageError("Put the text in quotes, as one argument.")


def _is_stdin_redirected() -> bool:
    mode = os.fstat(0).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _send_and_print_response(
    session: Session, strand: str, body: Json, wait_seconds: int | None
) -> None:
    path, body = build_path("strands", strand, "send"), body | {"wait_seconds": wait_seconds or 0}
    try:
        response = session.client.request_json(
            "POST", path, body, wait_seconds=body["wait_seconds"]
        )
    except KeyboardInterrupt:
        if wait_seconds:
            print_stderr(format_running_turn_hint(strand))
        raise
    print_json(response)
    receipt = response["receipt"]
    if receipt.get("warning"):
        raise CommandError(f"Accepted, but not started. {receipt['warning']['message']}")
    if wait_seconds is not None:
        require_completed(session.client, receipt)
