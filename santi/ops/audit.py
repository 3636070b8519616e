"""`santi-api audit`: lists the agents' tool calls, read directly from the estate."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Any

import click
from msgspec import Struct

from santi.ops.options import Options, print_json
from santi_estate import views
from santi_estate.ids import Timestamp
from santi_estate.integrity.store import Store
from santi_estate.lifecycle import EffectState
from santi_estate.records import effects, references, strands, turns
from santi_estate.records.timeline import CALLS, RESULTS
from santi_estate.storage.table import Txn


class Activity(Struct):
    created: Timestamp
    strand: str
    turn: str
    effect: str
    state: EffectState
    failed: bool
    tool: str
    arguments: Any
    output: Any
    error: str | None


@click.command(epilog="Example: santi-api audit --failed -n 10")
@click.option("--turn", help="Only this turn's calls.")
@click.option("--failed", is_flag=True, help="Only calls with an error or a non-zero exit code.")
@click.option("-n", "--limit", type=click.IntRange(1), default=30, help="How many (30).")
@click.pass_obj
def audit(options: Options, turn: str | None, failed: bool, limit: int) -> None:
    """Print the latest tool calls with their results, oldest first. The server may be running."""
    latest = _LatestCalls(limit, failed)
    with Store(options.settings.paths.database, "read") as store, store.read() as txn:
        if turn is not None:
            latest.add_turn(txn, turns.TURNS.require(txn, turn))
        elif options.strand_id is not None:
            strand_id = references.resolve_strand(txn, options.strand_id)
            latest.add_strands(txn, [strands.STRANDS.require(txn, strand_id)])
        else:
            latest.add_strands(
                txn, (strand for _, strand in strands.iter_recent_strands(txn, "", None))
            )
    print_json([row for *_, row in sorted(latest.rows)])


class _LatestCalls:
    def __init__(self, limit: int, only_failed: bool) -> None:
        self.rows: list[tuple[Timestamp, str, Activity]] = []  # A min-heap by creation time.
        self._limit = limit
        self._only_failed = only_failed

    def add_strands(self, txn: Txn, latest_first: Iterable[strands.Strand]) -> None:
        """Add calls, newest first, until the rest are too old. Imported ids are not ordered."""
        for strand in latest_first:
            if self._is_too_old(strand.updated):
                return
            for turn in _scan_turns_newest_first(txn, strand):
                if self._is_too_old(turn.updated):
                    break
                self.add_turn(txn, turn)

    def add_turn(self, txn: Txn, turn: turns.Turn) -> None:
        for effect in effects.list_turn_effects(txn, turn.id):
            row = _build_activity(txn, effect)
            if row.failed or not self._only_failed:
                push = heapq.heappush if len(self.rows) < self._limit else heapq.heappushpop
                push(self.rows, (row.created, row.effect, row))

    def _is_too_old(self, updated: Timestamp) -> bool:
        return len(self.rows) == self._limit and updated < self.rows[0][0]


def _scan_turns_newest_first(txn: Txn, strand: strands.Strand) -> Iterator[turns.Turn]:
    for _, turn_id in turns.BY_STRAND.scan(txn, strand.id, reverse=True):
        yield turns.TURNS.require(txn, turn_id)


def _build_activity(txn: Txn, effect: effects.Effect) -> Activity:
    call = views.build_tool_call(CALLS.require(txn, effect.call))
    result = RESULTS.require(txn, effect.result) if effect.result else None
    output, error = (result.output, result.error) if result else (None, None)
    exit_code = output.get("exit_code", 0) if isinstance(output, dict) else 0
    return Activity(
        created=effect.created,
        strand=effect.strand,
        turn=effect.turn,
        effect=effect.id,
        state=effect.state,
        failed=error is not None or exit_code != 0,
        tool=call.tool,
        arguments=call.arguments,
        output=output,
        error=error,
    )
