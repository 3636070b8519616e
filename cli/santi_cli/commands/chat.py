"""`santi chat`."""

import os
import sys

import click

from santi_cli.framework import Session, define_command
from santi_cli.inputs import directory_option
from santi_cli.output import print_stderr
from santi_cli.watch import format_running_turn_hint
lazy from santi_cli.chat.controller import ChatController  # Loads rich and prompt-toolkit.
lazy from santi_cli.chat.resuming import find_latest_strand, prompt_for_strand


@define_command("chat", example="santi chat\nsanti chat --continue\nsanti chat STRAND_ID")
@click.argument("strand", required=False)
@click.option(
    "--continue", "-c", "use_latest", is_flag=True, help="This directory's latest strand."
)
@click.option("--resume", "-r", "use_list", is_flag=True, help="Choose a strand from a list.")
@directory_option
@click.pass_obj
def command(
    session: Session, strand: str | None, use_latest: bool, use_list: bool, directory: str | None
) -> None:
    """Chat with a soul, on a new strand unless one is named.

    Enter sends, and steers a running turn. Ctrl-C stops the turn. Ctrl-D exits without stopping
    it. /help lists the other keys and the commands.
    """
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise click.UsageError("Chat needs a terminal. In a pipe, use `santi ask`.")
    if use_latest + use_list + (strand is not None or "strand" in session.flags) > 1:
        raise click.UsageError("Give only one of STRAND, --continue and --resume.")
    if use_latest or use_list:
        if directory == "default":
            raise click.UsageError("With --continue or --resume, --directory takes a path.")
        select_strand = find_latest_strand if use_latest else prompt_for_strand
        strand = select_strand(session.client, session.soul, directory or os.getcwd())
    else:
        strand = session.get_or_create_strand(strand, directory)
    strand, is_busy = ChatController(session.client, strand).run()
    if is_busy:
        print_stderr(format_running_turn_hint(strand).lstrip())
    print_stderr(f"Resume with `santi chat {strand}`.")
