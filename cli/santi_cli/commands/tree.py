"""`santi strand tree`."""

import click

from santi_cli.children import fetch_descendants, format_tree_lines
from santi_cli.framework import Session, define_command, warn_list_truncated
from santi_cli.output import print_json, write_stdout
from santi_contract.http_client import build_path


@define_command("tree", example="santi strand tree STRAND_ID")
@click.argument("strand", required=False)
@click.option(
    "--limit", type=click.IntRange(min=1), default=1000, help="The maximum number of descendants."
)
@click.pass_obj
def command(session: Session, strand: str | None, limit: int) -> None:
    """Show a strand and its descendants, with state, tokens and age.

    A strand's tokens include its descendants'. In JSON, each strand has a `children` array.
    """
    path = build_path("strands", session.require_strand(strand))
    root = session.client.get(path, limit=1)["strand"]
    _, has_more = fetch_descendants(session.client, root, limit)
    if has_more:
        warn_list_truncated(limit)
    if session.is_json_output:
        print_json(root)
    else:
        write_stdout("".join(format_tree_lines(root)))
