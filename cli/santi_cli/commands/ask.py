"""`santi ask`."""

from typing import IO

import click

from santi_cli.entry_format import Json
from santi_cli.framework import Session, define_command
from santi_cli.inputs import directory_option
from santi_cli.output import print_stderr
from santi_cli.sending import (
    build_content,
    file_option,
    image_option,
    response_schema_option,
    send_and_print_reply,
)

_EXAMPLE = """\
santi ask "How full is the disk?"
git diff | santi ask --strand STRAND_ID"""


@define_command("ask", example=_EXAMPLE)
@click.argument("arguments", nargs=-1, metavar="[TEXT]")
@image_option
@file_option
@response_schema_option
@directory_option
@click.pass_obj
def command(
    session: Session,
    arguments: tuple[str, ...],
    images: tuple[IO[bytes], ...],
    files: tuple[IO[bytes], ...],
    response_schema: Json | None,
    directory: str | None,
) -> None:
    """Send a message and show the reply. Exit 0 only if it completes.

    It creates a strand, unless --strand or SANTI_STRAND_ID names one. TEXT comes from stdin if it
    is absent or -. Put -- before TEXT that begins with -.
    """
    if len(arguments) > 1:
        raise click.UsageError("Put TEXT in quotes, as one argument. Name a strand with --strand.")
    # First, so that invalid input creates no strand.
    content = build_content(arguments[0] if arguments else None, images, files)
    strand = session.get_or_create_strand(directory=directory)
    send_and_print_reply(session, strand, {"content": content, "response_schema": response_schema})
    if strand != session.strand:
        print_stderr(f"Continue with `santi ask --strand {strand} TEXT`.")
