"""The chat's status line: the model, the share of its window in use, and the cost."""

from santi_cli.entry_format import Json
from santi_cli.usage_format import format_cost
from santi_contract.escaping import escape_single_line
from santi_contract.http_client import Client, HttpStatusError, build_path


def fetch_strand(client: Client, strand_id: str) -> Json:
    strand: Json = client.get(build_path("strands", strand_id), limit=1)["strand"]
    return strand


def fetch_status_line(client: Client, strand_id: str) -> str:
    usage = sum_tree_usage(fetch_strand(client, strand_id))
    try:
        report = client.get(build_path("strands", strand_id, "budget"))
    except HttpStatusError as error:
        if error.status != 400:
            raise
        return "No usable model: see /model"
    if usage["cost_usd"] is None:
        cost = f"{usage['input'] + usage['output']:,} tokens"
    else:
        cost = format_cost(usage)
    model = escape_single_line(report["model"] or report["provider"])
    return f"{model} · context {compute_context_share(report):.0%} · {cost}"


def compute_context_share(report: Json) -> float:
    """`report` is the response of a strand's `budget` route."""
    return float(report["used_tokens"] / report["budget"]["window_tokens"])


def sum_tree_usage(strand: Json) -> Json:
    """Return the usage of `strand` and its descendants."""
    parts = strand["usage"], strand["descendant_usage"]
    costs = [part["cost_usd"] for part in parts if part["cost_usd"] is not None]
    return {name: sum(part[name] for part in parts) for name in ("input", "output", "cached")} | {
        "cost_usd": sum(costs) if costs else None,
        "cost_partial": any(
            part["cost_partial"] or (part["cost_usd"] is None and part["input"]) for part in parts
        ),
    }
