"""Fetches and formats child strands, for `strand tree` and the chat."""

from collections.abc import Iterator
from datetime import UTC, datetime

from santi_cli.entry_format import Json, format_strand_state
from santi_contract.escaping import escape_single_line
from santi_contract.http_client import Client

_AGE_UNITS = (("d", 86_400), ("h", 3600), ("m", 60))


def get_strand_name(strand: Json) -> str:
    name: str = strand["name"] or strand["label"] or ""
    return name


def count_tokens(strand: Json) -> int:
    """Return the input and output tokens of the strand and all of its descendants."""
    return sum(
        strand[field]["input"] + strand[field]["output"] for field in ("usage", "descendant_usage")
    )


def format_age(record: Json, field: str = "created") -> str:
    age = datetime.now(UTC) - datetime.fromisoformat(record[field])
    age_seconds = max(int(age.total_seconds()), 0)
    for unit, unit_seconds in _AGE_UNITS:
        if age_seconds >= unit_seconds:
            return f"{age_seconds // unit_seconds}{unit}"
    return f"{age_seconds}s"


def fetch_descendants(client: Client, root: Json, limit: int) -> tuple[list[Json], bool]:
    """Set `children` on each strand, breadth first. Return them, and whether more remain."""
    strands = [root]
    root["children"] = []
    for strand in strands:  # The list grows during the iteration.
        remaining_count = limit + 1 - len(strands)
        children, has_more = client.fetch_items(
            "/strands", max(remaining_count, 1), owner=strand["id"]
        )
        strand["children"] = [child | {"children": []} for child in children[:remaining_count]]
        if has_more or len(children) > remaining_count:
            return strands[1:] + strand["children"], True
        strands += strand["children"]
    return strands[1:], False


def format_tree_lines(strand: Json, branch: str = "", indent: str = "") -> Iterator[str]:
    fields = (
        strand["id"],
        format_strand_state(strand),
        f"{count_tokens(strand):,} tokens",
        format_age(strand),
        escape_single_line(get_strand_name(strand)),
    )
    yield branch + "  ".join(fields).rstrip() + "\n"
    for child in strand["children"]:
        child_branch, child_indent = (
            ("└─ ", "   ") if child is strand["children"][-1] else ("├─ ", "│  ")
        )
        yield from format_tree_lines(child, indent + child_branch, indent + child_indent)
