"""`santi errors`."""

import click

from santi_cli.framework import Session, define_command, limit_option
from santi_cli.output import print_json, print_stderr, write_stdout
from santi_contract.constants import SCOPE_KINDS
from santi_contract.http_client import build_path


@define_command(
    "errors", example="santi errors --all\nsanti errors --scope-kind provider --scope-id openai"
)
@click.option(
    "--scope-kind", type=click.Choice(SCOPE_KINDS), help="List one scope's history instead."
)
@click.option("--scope-id", metavar="ID", help="The scope's id. Optional for the runtime scope.")
@click.option("--all", "include_resolved", is_flag=True, help="Include resolved incidents.")
@click.option("--acknowledge", is_flag=True, help="Resolve the incident about a corrupt copy.")
@limit_option
@click.pass_obj
def command(
    session: Session,
    scope_kind: str | None,
    scope_id: str | None,
    include_resolved: bool,
    acknowledge: bool,
    limit: int,
) -> None:
    """List the active incidents, each with its remedy.

    With --strand, --soul or a scope, list its history.
    """
    if acknowledge:
        print_json(session.client.post("/errors/acknowledge"))
        return
    query: dict[str, str] = {}
    if scope_kind or scope_id:
        scope = [scope_kind or "runtime", scope_id or "default"]
        if scope != ["runtime", "default"] and not (scope_kind and scope_id):
            raise click.UsageError("Give both --scope-kind and --scope-id.")
        path = build_path("errors", *scope)
    elif strand := session.flags.get("strand"):
        path = build_path("strands", strand, "errors")
    elif soul := session.flags.get("soul"):
        path = build_path("errors", "soul", soul)
    else:
        path, query = "/errors", {"all": "true"} if include_resolved else {}
    print_incidents(session, path, limit, **query)


def print_incidents(session: Session, path: str, limit: int, **query: str) -> None:
    """Print incidents as paragraphs, since a table would truncate messages and remedies."""
    incidents = session.fetch_list(path, limit, **query)
    if session.is_json_output:
        print_json(incidents)
        return
    if not incidents:
        print_stderr("No incidents.")
    for incident in incidents:
        scope, latest = incident["scope"], incident["latest"]
        write_stdout(
            f"{incident['code']} on {scope['kind']} {scope['id']}\n"
            f"  {incident['status']}, seen {incident['occurrences']}x, last {latest['seen']}\n"
            f"  {latest['message']}\n"
            + (f"  Remedy: {incident['remedy']}\n\n" if incident["status"] == "active" else "\n")
        )
