"""Automatic compaction in three steps: plan a compact, write its summary, and store it."""

from msgspec import Struct
from msgspec.structs import replace

from santi.concurrency.pacing import WorkQueue, wait_for_budget
from santi.context import request_retention, transcript
from santi.context.request_prefix import RequestPrefix
from santi.context.strand_context import StrandContext
from santi.context.summarizer import SendRequest, Summarizer, Summary
from santi_estate.errors import ConflictError
from santi_estate.ids import new_id
from santi_estate.integrity.committer import Estate
from santi_estate.records import compacts, strands, turns
from santi_estate.storage.table import Txn

# Shares of the budget that instructions and tools leave.
_TAIL_SHARE = 0.25
_KEPT_SHARE = 0.4
_SUMMARY_SHARE = 0.15
_MIN_GAIN_SHARE = 0.05

_MAX_SUMMARY_BYTES = 16_000
_FRAME_BYTES = 400  # The text around a summary.


class CompactionPlan(Struct, kw_only=True):
    """A compact that is not stored yet. It has no summary until `write_summary` returns."""

    strand: strands.Strand
    compact: compacts.Compact
    segments: list[compacts.Segment]
    retention: request_retention.Retention
    budget_bytes: int
    summary_bytes: int
    gain_bytes: int = 0


async def plan_compaction(
    estate: Estate,
    turn_id: str,
    context: StrandContext,
    prefix: RequestPrefix,
    *,
    budget_bytes: int,
    keep_tail: bool = True,
    required: bool = False,
) -> CompactionPlan | None:
    """Plan to compact all but the newest rounds. None if that would gain too little.

    A `required` compact is planned whatever it gains, to restore requests that a summary hides.
    """
    strand = prefix.strand
    history_bytes = _get_history_budget(budget_bytes, prefix)
    requests = await request_retention.load_requests(estate, strand, turn_id)

    async def select_cut(tail_bytes: float) -> tuple[int, int, request_retention.Retention]:
        cut_seq, cut_bytes = context.find_cut(tail_bytes)
        retention = await request_retention.select_requests(
            estate, context, requests, cut_seq, history_bytes * _KEPT_SHARE
        )
        return cut_seq, cut_bytes - retention.kept_bytes - _FRAME_BYTES, retention

    tail_bytes = history_bytes * _TAIL_SHARE if keep_tail and not required else 0
    cut_seq, gain_bytes, retention = await select_cut(tail_bytes)
    if retention.postponed and not required:
        if prefix.size_bytes + context.size_bytes <= budget_bytes:
            return None  # It all still fits, and can be summarised once the model has read it.
        cut_seq, gain_bytes, retention = await select_cut(0)
    summary_bytes = _get_summary_budget(history_bytes)
    if not (required or retention.postponed):
        if gain_bytes < history_bytes * _MIN_GAIN_SHARE:
            return None
        summary_bytes = min(summary_bytes, gain_bytes // 2)  # So every pass shrinks the context.
    await wait_for_budget(WorkQueue.TURNS)
    with estate.read() as txn:
        compact = compacts.build_compact(txn, strand, 1, cut_seq - 1, "")
        segments = transcript.list_segments(
            compacts.list_active_compacts(txn, strand), compact.last_seq
        )
    compact.kept, compact.automatic = retention.kept, True
    return CompactionPlan(
        strand=strand,
        compact=compact,
        segments=segments,
        retention=retention,
        budget_bytes=budget_bytes,
        summary_bytes=summary_bytes,
        gain_bytes=gain_bytes,
    )


async def plan_repair(
    estate: Estate, turn_id: str, prefix: RequestPrefix, budget_bytes: int
) -> CompactionPlan | None:
    """Plan to replace a compact that holds a digest, or omits a message that no turn will read."""
    strand = prefix.strand
    with estate.read() as txn:
        active_compacts = compacts.list_active_compacts(txn, strand)
    for compact in active_compacts:
        if not (compact.backlog or compact.omitted):
            continue
        unread_ids = (await request_retention.load_requests(estate, strand, turn_id)).unread_ids
        if compact.backlog or not unread_ids.issuperset(compact.omitted):
            return CompactionPlan(
                strand=strand,
                compact=_copy_compact(compact, strand),
                segments=transcript.list_compact_segments(compact),
                retention=request_retention.Retention(compact.kept, 0, [], unread_ids, set()),
                budget_bytes=budget_bytes,
                summary_bytes=_get_summary_budget(_get_history_budget(budget_bytes, prefix)),
            )
    return None


async def write_summary(
    estate: Estate, send_request: SendRequest, context: StrandContext, plan: CompactionPlan
) -> Summary:
    """Fill in `plan.compact`. If the result has an `error`, the compact is provisional."""
    compact, retention = plan.compact, plan.retention
    source = transcript.Transcript(
        estate, plan.strand, plan.segments, retention.unread_ids | retention.quote_ids
    )
    summary = await Summarizer(
        send_request,
        context,
        source,
        budget_bytes=plan.budget_bytes,
        target_bytes=plan.summary_bytes,
        size_suspected=context.had_unexplained_rejection,
    ).summarize()
    compact.summary, compact.backlog = summary.text, summary.backlog
    postponed_ids = retention.unread_ids.difference(compact.kept)
    compact.omitted = [each for each in dict.fromkeys(source.skipped_ids) if each in postponed_ids]
    return summary


def store_compact(txn: Txn, turn_id: str, plan: CompactionPlan, *, answered: bool = False) -> None:
    """A ceremony. `answered` says that the model has already replied to the compacted context."""
    try:
        compacts.store_compact(txn, plan.compact)
    except ConflictError:  # An operator compacted meanwhile, as the next round will see.
        if not answered:
            return
    if plan.retention.postponed:
        turns.postpone_receipts(txn, turn_id, plan.retention.postponed)


def restore_hidden_requests(txn: Txn, requests: request_retention.TurnRequests) -> None:
    """A ceremony: repeat each hidden request after the summary that hides it. Needs no model."""
    strand = strands.STRANDS.require(txn, requests.turn.strand)
    for compact, message_ids in request_retention.find_hidden_requests(txn, strand, requests):
        replacement = _copy_compact(compact, strand)
        replacement.kept = [*compact.kept, *message_ids]
        restored_ids = set(message_ids)
        replacement.omitted = [each for each in compact.omitted if each not in restored_ids]
        compacts.store_compact(txn, replacement)


def _copy_compact(compact: compacts.Compact, strand: strands.Strand) -> compacts.Compact:
    return replace(compact, id=new_id("compact"), strand=strand.id, absorbed=[compact.id])


def _get_history_budget(budget_bytes: int, prefix: RequestPrefix) -> int:
    return max(budget_bytes - prefix.size_bytes, budget_bytes // 4)


def _get_summary_budget(history_bytes: int) -> int:
    return int(min(history_bytes * _SUMMARY_SHARE, _MAX_SUMMARY_BYTES))
