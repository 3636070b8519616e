"""`santi search`."""

import sys
from typing import Any

import click

from santi_cli.framework import Session, define_command
from santi_cli.output import print_stderr

_COLUMNS = {name: name for name in ("strand", "seq", "kind", "created", "snippet")}
_INDEXING_TIMEOUT_SECONDS = 3600  # A search waits while the index is built.
_PROGRESS_INTERVAL_SECONDS = 0.5
_ERASE_LINE = "\r\x1b[K"


@define_command(
    "search", example="santi search gateway timeout\nsanti search 'deploy* NOT staging'"
)
@click.argument("query", nargs=-1, required=True)
@click.option("--limit", type=click.IntRange(1, 1000), default=20, metavar="N", help="(20)")
@click.option("--offset", type=click.IntRange(0), default=0, metavar="N", help="Skip the best N.")
@click.pass_obj
def command(session: Session, query: tuple[str, ...], limit: int, offset: int) -> None:
    """Search all transcripts, or those of one --soul or --strand, best match first."""
    # Ignore the environment variables: a soul's shell always sets them, which would hide hits.
    scope = {name: session.flags.get(name) for name in ("soul", "strand")}
    parameters = {"query": " ".join(query), "limit": limit, "offset": offset, **scope}
    response = _fetch_hits(session, parameters)
    session.print_rows(response["hits"], _COLUMNS)
    if response["total"] > offset + limit:
        print_stderr(f"{response['total']} hits in total: raise --limit or --offset to see others.")


def _fetch_hits(session: Session, parameters: dict[str, Any]) -> Any:
    """If stderr is a terminal, show the progress of an index build that delays the search."""
    query = parameters | {
        "wait_seconds": _PROGRESS_INTERVAL_SECONDS if sys.stderr.isatty() else None
    }
    has_progress_line = False
    try:
        while True:
            response = session.client.request_json(
                "GET", "/search", query=query, wait_seconds=_INDEXING_TIMEOUT_SECONDS
            )
            if (percent := response.get("indexing_percent")) is None:
                return response
            has_progress_line = True
            line = f"{_ERASE_LINE}Indexing transcripts: {percent:d}%"
            print(line, end="", file=sys.stderr, flush=True)
    finally:
        if has_progress_line:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
