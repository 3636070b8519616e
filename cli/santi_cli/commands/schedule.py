"""`santi schedule`."""

import os
from typing import Any

import click

from santi_cli.framework import Session, create_group, limit_option
from santi_cli.inputs import STRAND_ID_PATTERN, parse_duration
from santi_cli.output import Columns, print_json
from santi_contract.http_client import build_path

_ADD_EXAMPLE = """\
santi schedule add "check the build" --in 10m
santi schedule add "plan the day" --cron "0 9 * * MON-FRI" --tz Europe/Berlin"""

command = create_group(
    "schedule", "Schedules: texts that wake a strand at set times.", example=_ADD_EXAMPLE
)


@command.command("add", example=_ADD_EXAMPLE)
@click.argument("words", nargs=-1, required=True, metavar="[STRAND_ID] TEXT")
@click.option("--at", metavar="TIME", help="Once, at a time such as 2030-07-02T09:00.")
@click.option(
    "--in", "in_seconds", metavar="DURATION", callback=parse_duration, help="Once, in 10m."
)
@click.option(
    "--every", "every_seconds", metavar="DURATION", callback=parse_duration, help="Every 2h."
)
@click.option("--cron", metavar="EXPRESSION", help="Minute, hour, day, month and day of week.")
@click.option("--tz", metavar="ZONE", help="The time zone of --cron or --at (UTC).")
@click.pass_obj
def add_schedule(
    session: Session, /, words: tuple[str, ...], tz: str | None, **timing: object
) -> None:
    """Deliver TEXT to a strand once or repeatedly. A soul's shell defaults to its own strand."""
    if len(words) > 2:
        raise click.UsageError("Put TEXT in quotes, and the --cron expression too.")
    if len(words) == 1 and STRAND_ID_PATTERN.fullmatch(words[0]):
        raise click.UsageError("Give the TEXT to deliver, after the strand.")
    if sum(value is not None for value in timing.values()) != 1:
        raise click.UsageError("Give exactly one of --at, --in, --every and --cron.")
    strand = session.require_strand(words[0] if len(words) == 2 else None)
    body = {"strand": strand, "text": words[-1], "tz": tz} | timing
    if os.environ.get("SANTI_TURN_ID"):
        body["from_agent"] = True
    print_json(session.client.post("/schedules", body))


@command.command("list", example="santi schedule list\nsanti schedule list --all")
@click.argument("strand", required=False, metavar="[STRAND_ID]")
@click.option("--all", "every_strand", is_flag=True, help="Every strand's, even if one is named.")
@limit_option
@click.pass_obj
def list_schedules(session: Session, strand: str | None, every_strand: bool, limit: int) -> None:
    """List a strand's schedules, or all if no strand is named."""
    session.reject_filter_flags("soul")
    columns: Columns = {"id": "id", "next": "next", "repeats": _format_recurrence, "text": "text"}
    strand_id = session.strand if strand is None else session.require_strand(strand)
    session.print_list("/schedules", columns, limit, strand=None if every_strand else strand_id)


@command.command("get", example="santi schedule get SCHEDULE_ID")
@click.argument("schedule")
@click.pass_obj
def get_schedule(session: Session, schedule: str) -> None:
    """Show a schedule and its next three times."""
    print_json(session.client.get(build_path("schedules", schedule)))


@command.command("remove", example="santi schedule remove SCHEDULE_ID")
@click.argument("schedule")
@click.pass_obj
def remove_schedule(session: Session, schedule: str) -> None:
    """Remove a schedule. Delivered messages are retained."""
    print_json(session.client.request_json("DELETE", build_path("schedules", schedule)))


def _format_recurrence(schedule: Any) -> str:
    if schedule["cron"]:
        return f"{schedule['cron']} {schedule['tz']}"
    return f"every {schedule['every_seconds']}s" if schedule["every_seconds"] else "no"
