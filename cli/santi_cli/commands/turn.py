"""`santi turn`."""

import time
from contextlib import suppress
lazy from datetime import UTC, datetime

import click

from santi_cli.framework import Session, create_group, limit_option
from santi_cli.inputs import parse_duration
from santi_cli.output import Columns, print_json, write_stdout
from santi_cli.time_format import format_local_time
from santi_contract.escaping import escape_single_line
from santi_contract.http_client import build_path

_COLUMNS: Columns = {
    "time": lambda turn: format_local_time(turn["time"]),
    "id": "id",
    "status": "status",
    "model": "model",
    "strand": lambda turn: turn["title"] or turn["strand"],
}

command = create_group(
    "turn", "Turns: a soul's work on what it was sent.", example="santi turn list --failed"
)


def _parse_since(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip()).astimezone(UTC).isoformat()
    try:
        seconds = parse_duration(ctx, param, text) or 0
    except click.BadParameter:
        message = f"{text!r} is neither a duration (12h or 1d) nor a time (2027-01-31T22:00)."
        raise click.BadParameter(message) from None
    return datetime.fromtimestamp(max(time.time() - seconds, 0), UTC).isoformat()


@command.command("list", example="santi turn list --failed --since 1d")
@click.option("--failed", is_flag=True, help="Only failed turns, each with its cause.")
@click.option(
    "--since", metavar="WHEN", callback=_parse_since, help="A duration such as 1d, or a local time."
)
@limit_option
@click.pass_obj
def list_turns(session: Session, failed: bool, since: str | None, limit: int) -> None:
    """List turns, newest first: all, or those of one --soul or --strand."""
    # Ignore the environment variables: a soul's shell always sets them, which would hide turns.
    scope = {name: session.flags.get(name) for name in ("soul", "strand")}
    rows = session.fetch_list(
        "/turns", limit, failed="true" if failed else None, since=since, **scope
    )
    if session.is_json_output or not (failed and rows):
        session.print_rows(rows, _COLUMNS)
        return
    for turn in rows:  # As paragraphs, since a table would truncate the causes.
        title = f" ({escape_single_line(turn['title'])})" if turn["title"] else ""
        model = f"{turn['model']} ({turn['provider']})" if turn["provider"] else "none"
        write_stdout(
            f"{format_local_time(turn['time'])}  {turn['strand']}{title}\n"
            f"  Turn {turn['id']}, model {model}\n"
            f"  {turn['error_code']}: {escape_single_line(turn['error'] or '')}\n\n"
        )


@command.command("get", example="santi turn get TURN_ID")
@click.argument("turn")
@click.pass_obj
def get_turn(session: Session, turn: str) -> None:
    """Show a turn."""
    print_json(session.client.get(build_path("turns", turn)))


@command.command("stop", example="santi turn stop TURN_ID")
@click.argument("turn")
@click.pass_obj
def stop_turn(session: Session, turn: str) -> None:
    """Stop a turn. It cannot be resumed or retried."""
    print_json(session.client.post(build_path("turns", turn, "stop")))
