"""`santi soul delete`."""

import sys
from typing import Any

import click

from santi_cli.framework import Session, define_command
from santi_cli.output import print_json, print_stderr
from santi_contract.http_client import CommandError, build_path

_REMOVAL_WAIT_SECONDS = 30  # How long the server waits before it responds.
_NOUN_BY_FIELD = {
    "strand_count": "strand",
    "sub_agent_count": "sub-agent",
    "entry_count": "timeline row",
    "running_turn_count": "running turn",
    "pending_message_count": "pending message",
    "job_count": "job",
    "schedule_count": "schedule",
    "variable_count": "variable",
}


@define_command("delete", example="santi soul delete builder\nsanti soul delete builder --yes")
@click.argument("soul")
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@click.pass_obj
def command(session: Session, soul: str, yes: bool) -> None:
    """Permanently delete a soul with all that it owns. Project directories are kept."""
    if not yes:
        inventory = session.client.get(build_path("souls", soul, "inventory"))
        soul = inventory["soul"]  # The name may move while the prompt is open.
        print_stderr(_describe_inventory(inventory))
        if not sys.stdin.isatty():
            raise CommandError("Nothing was deleted: stdin is not a terminal. Confirm with --yes.")
        if not click.confirm("Delete it?", err=True):
            raise CommandError("Nothing was deleted.")
    path = build_path("souls", soul)
    print_json(session.client.request_json("DELETE", path, wait_seconds=_REMOVAL_WAIT_SECONDS))


def _describe_inventory(inventory: dict[str, Any]) -> str:
    items = [
        _format_count(inventory[field], noun)
        for field, noun in _NOUN_BY_FIELD.items()
        if inventory[field]
    ]
    if file_count := inventory["file_count"]:
        size = _format_count(inventory["file_bytes"], "byte")
        items.append(
            f"{_format_count(file_count, 'file')} of memory, cache, workspaces and objects ({size})"
        )
    items += [f"the webhook {name}" for name in inventory["webhooks"]]
    items += [
        f"the downstream {name}, which has no other soul" for name in inventory["downstreams"]
    ]
    title = inventory["soul"] + (f" ({inventory['name']})" if inventory["name"] else "")
    lines = [f"  {item}" for item in (*items, "its settings and usage history")]
    return "\n".join([f"This permanently deletes {title}, with:", *lines])


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
