"""`santi strand`, except for the streaming subcommands."""

from typing import Any

import click

from santi_cli.commands.errors import print_incidents
from santi_cli.entry_format import (
    describe_entry,
    format_message,
    format_strand_state,
    get_sender_label,
)
from santi_cli.framework import Session, create_group, limit_option, warn_list_truncated
from santi_cli.inputs import build_patch_body, directory_option, name_option, provider_option
from santi_cli.output import Columns, print_json, write_stdout
from santi_cli.time_format import format_local_time
from santi_contract.http_client import MAX_PAGE_SIZE, build_path

_STRAND_COLUMNS: Columns = {
    "id": "id",
    "state": lambda strand: (
        format_strand_state(strand) + (f" +{strand['pending']}" if strand["pending"] else "")
    ),
    "updated": lambda strand: format_local_time(strand["updated"]),
}
_MESSAGE_COLUMNS: Columns = {
    "seq": "relation.seq",
    "from": lambda placed: get_sender_label(placed["message"]),
    "text": "text",
}
_TIMELINE_COLUMNS: Columns = {
    "seq": "seq",
    "kind": lambda entry: describe_entry(entry)[0],
    "text": lambda entry: describe_entry(entry)[1],
}
_INBOX_COLUMNS: Columns = {
    "inbox id": "inbox_id",
    "text": lambda item: format_message(item["message"]),
}
_ENTRY_KINDS = ("messages", "thinking", "calls", "results")

command = create_group(
    "strand", "Strands: conversations with a soul.", example="santi strand create"
)
command.set_lazy_commands({"events": "events", "export": "export", "send": "send", "tree": "tree"})

strand_argument = click.argument("strand", required=False)


def build_strand_path(session: Session, strand: str | None, *segments: str) -> str:
    return build_path("strands", session.require_strand(strand), *segments)


@command.command("create", example="santi strand create --soul soul_default --name release")
@name_option
@directory_option
@click.pass_obj
def create_strand(session: Session, name: str | None, directory: str | None) -> None:
    """Start a strand, with --soul or the default soul."""
    settings = {"name": name, "directory": directory}
    body = {"soul": session.soul} | {
        key: value for key, value in settings.items() if value != "default"
    }
    print_json(session.client.post("/strands", body))


@command.command("list", example="santi strand list --soul soul_default")
@click.option(
    "--directory",
    metavar="PATH",
    type=click.Path(resolve_path=True),
    help="Only this project directory's.",
)
@limit_option
@click.pass_obj
def list_strands(session: Session, directory: str | None, limit: int) -> None:
    """List strands, last updated first, each by its name or its first message."""
    rows = session.fetch_list("/strands", limit, soul=session.soul, directory=directory)
    soul_names = {}
    if not session.is_json_output:
        souls, _ = session.client.fetch_items("/souls", MAX_PAGE_SIZE)
        soul_names = {soul["id"]: soul["name"] for soul in souls}
    columns: Columns = {
        "soul": lambda strand: soul_names.get(strand["soul"]) or strand["soul"],
        "title": _format_title,
    }
    session.print_rows(rows, {**_STRAND_COLUMNS, **columns})


def _format_title(strand: dict[str, Any]) -> str:
    origin = "sub-agent" if strand["owner"] else strand["label"]
    return " ".join(filter(None, (origin and f"[{origin}]", strand["title"])))


@command.command("set", example="santi strand set STRAND_ID --provider ollama")
@strand_argument
@name_option
@provider_option
@click.option(
    "--approvals", type=click.Choice(["on", "off", "default"]), help="Hold tool calls for review."
)
@directory_option
@click.pass_obj
def set_strand(
    session: Session,
    strand: str | None,
    name: str | None,
    provider: str | None,
    approvals: str | None,
    directory: str | None,
) -> None:
    """Change a strand's name, provider, approvals or directory. `default` follows its soul."""
    body = build_patch_body(name=name, provider=provider, approvals=approvals, directory=directory)
    print_json(session.client.request_json("PATCH", build_strand_path(session, strand), body))


@command.command("messages", example="santi strand messages STRAND_ID --limit 500")
@strand_argument
@limit_option
@click.pass_obj
def list_messages(session: Session, strand: str | None, limit: int) -> None:
    """List the latest messages, in order."""
    latest = session.fetch_list(build_strand_path(session, strand, "messages"), limit, order="desc")
    session.print_rows(latest[::-1], _MESSAGE_COLUMNS)


@command.command("get", example="santi strand get STRAND_ID")
@strand_argument
@limit_option
@click.pass_obj
def get_strand(session: Session, strand: str | None, limit: int) -> None:
    """Show a strand and its latest messages."""
    print_json(_fetch_latest_detail(session, build_strand_path(session, strand), limit))


@command.command("runtime", example="santi strand runtime STRAND_ID --limit 1000")
@strand_argument
@limit_option
@click.pass_obj
def get_runtime(session: Session, strand: str | None, limit: int) -> None:
    """Show a strand's latest turns, calls and effects, and its errors."""
    print_json(_fetch_latest_detail(session, build_strand_path(session, strand, "runtime"), limit))


@command.command("timeline", example="santi strand timeline STRAND_ID --limit 20")
@strand_argument
@limit_option
@click.pass_obj
def list_timeline(session: Session, strand: str | None, limit: int) -> None:
    """List the latest messages, thinking, calls, results and failures."""
    entries = session.fetch_list(
        build_strand_path(session, strand, "timeline"), limit, order="desc"
    )
    session.print_rows(entries[::-1], _TIMELINE_COLUMNS)


@command.command("inbox", example="santi strand inbox STRAND_ID")
@strand_argument
@limit_option
@click.pass_obj
def list_inbox(session: Session, strand: str | None, limit: int) -> None:
    """List the messages that are queued for a turn."""
    session.print_list(build_strand_path(session, strand, "inbox"), _INBOX_COLUMNS, limit)


@command.command("withdraw", example="santi strand withdraw INBOX_ID")
@click.argument("inbox_id")
@click.pass_obj
def withdraw_message(session: Session, inbox_id: str) -> None:
    """Withdraw a pending or failed message."""
    print_json(session.client.post(build_path("receipts", inbox_id, "withdraw")))


@command.command("errors", example="santi strand errors STRAND_ID")
@strand_argument
@limit_option
@click.pass_obj
def list_incidents(session: Session, strand: str | None, limit: int) -> None:
    """List a strand's incidents."""
    print_incidents(session, build_strand_path(session, strand, "errors"), limit)


@command.command("materials", example="santi strand materials STRAND_ID")
@strand_argument
@click.pass_obj
def get_materials(session: Session, strand: str | None) -> None:
    """Show the system prompt that the next turn would get."""
    path = build_strand_path(session, strand, "materials")
    material = session.client.post(path, {"kind": "system_prompt"})
    if session.is_json_output:
        print_json(material)
    else:
        write_stdout(material["text"] + "\n")


@command.command("end", example="santi strand end STRAND_ID")
@click.argument("strand")
@click.pass_obj
def end_strand(session: Session, strand: str) -> None:
    """Permanently delete an idle strand and its data. Its forks keep their history."""
    print_json(session.client.request_json("DELETE", build_strand_path(session, strand)))


@command.command("drive", example="santi strand drive STRAND_ID")
@strand_argument
@click.option("--all", "every", is_flag=True, help="Drive every strand that a restore left held.")
@click.pass_obj
def drive_strand(session: Session, strand: str | None, every: bool) -> None:
    """Start a turn, and retry failed receipts."""
    if every and strand is not None:
        raise click.UsageError("Give a strand or --all, not both.")
    path = build_path("strands", "drive") if every else build_strand_path(session, strand, "drive")
    print_json(session.client.request_json("POST", path))


def _add_simple_command(name: str, method: str, summary: str, *segments: str) -> None:
    """Add a subcommand that sends one request without a body, and prints the response."""

    @command.command(name, help=summary, example=f"santi strand {name} STRAND_ID")
    @strand_argument
    @click.pass_obj
    def send_request(session: Session, strand: str | None) -> None:
        print_json(
            session.client.request_json(method, build_strand_path(session, strand, *segments))
        )


_add_simple_command("budget", "GET", "Show a strand's context usage.", "budget")
_add_simple_command("fork", "POST", "Start a strand that shares this one's history.", "fork")
_add_simple_command("pause", "POST", "Accept messages, but start no turn until resumed.", "pause")
_add_simple_command("resume", "POST", "End a pause, and process what is pending.", "resume")


@command.command("stop", example="santi strand stop STRAND_ID --jobs")
@strand_argument
@click.option("--jobs", is_flag=True, help="Also cancel their jobs.")
@click.pass_obj
def stop_strand(session: Session, strand: str | None, jobs: bool) -> None:
    """Stop a strand's turn and all its descendants."""
    path = build_strand_path(session, strand, "stop")
    print_json(session.client.request_json("POST", f"{path}?jobs=true" if jobs else path))


def _fetch_latest_detail(session: Session, path: str, limit: int) -> dict[str, Any]:
    """Merge the pages of an object of lists until they contain `limit` timeline entries."""
    detail: dict[str, Any] = {}
    query: dict[str, str] | None = {"order": "desc"}
    remaining_count = limit
    while query and remaining_count > 0:
        page, query = session.client.fetch_page(
            path, query | {"limit": min(remaining_count, MAX_PAGE_SIZE)}
        )
        remaining_count -= sum(len(page.get(kind, ())) for kind in _ENTRY_KINDS)
        detail.setdefault("strand", page.pop("strand"))
        for name, rows in page.items():
            # Entries and their effects come newest first. The rest can repeat on every page.
            if name in (*_ENTRY_KINDS, "effects"):
                detail[name] = rows[::-1] + detail.get(name, [])
            else:
                detail[name] = list({r["id"]: r for r in rows + detail.get(name, [])}.values())
    if query:
        warn_list_truncated(limit)
    return detail
