"""The requests of a large turn are read in steps, between which the event loop runs."""

from collections import Counter
from types import SimpleNamespace

import trio

from santi.context import request_retention
from santi_estate.integrity.store import Store
from santi_estate.records import strands, turns
from santi_estate.storage.table import Table
from tests.estate.integrity.estates import create_estate, ingest_text

REQUEST_COUNT = 500


def start_large_turn(txn):
    accepted = [ingest_text(txn, "z:large") for _ in range(REQUEST_COUNT)]
    turn = turns.start_pending_turn(txn, accepted[0].strand, 10**9)
    return strands.STRANDS.require(txn, turn.strand), turn, accepted


async def test_each_task_step_reads_a_bounded_number_of_rows(tmp_path, monkeypatch, mock_clock):
    read_counts, step_count, require_row = Counter(), 0, Table.require

    class StepCounter(trio.abc.Instrument):
        def before_task_step(self, task):
            nonlocal step_count
            step_count += 1

    def require_and_count(table, txn, key):
        read_counts[step_count] += 1
        mock_clock.jump(0.000_02)
        return require_row(table, txn, key)

    with Store(create_estate(tmp_path / "runtime")) as store:
        strand, turn, accepted = store.write(start_large_turn)
        monkeypatch.setattr(Table, "require", require_and_count)
        trio.lowlevel.add_instrument(StepCounter())
        context = SimpleNamespace(estimate_item_bytes=lambda item: 1)
        requests = await request_retention.load_requests(store, strand, turn.id)
        retention = await request_retention.select_requests(
            store, context, requests, strand.next, 450
        )
        exemptions = await request_retention.list_image_exemptions(store, turn.id)

    message_ids = [each.message for each in accepted]
    assert retention.kept == message_ids[:450]
    assert retention.postponed == [each.id for each in accepted[450:]]
    assert exemptions == [set(message_ids)] * 2
    assert read_counts.total() > 2 * REQUEST_COUNT
    assert max(read_counts.values()) < 400
