"""Deleting a soul scans the idempotency keys only if one of its strands left a receipt stub."""

import pytest

from santi_estate.ceremonies import soul_removal, strand_removal
from santi_estate.integrity.store import Store
from santi_estate.records import inbox, receipts, souls, zones
from tests.estate.integrity.estates import create_estate, ingest_text


@pytest.mark.parametrize("is_ended_earlier", [False, True])
def test_only_a_strand_removed_before_the_deletion_leaves_a_stub(tmp_path, is_ended_earlier):
    def remove_strand(txn):
        bystander = ingest_text(txn, "z:other")
        soul_id = souls.create_soul(txn).id
        item = zones.Ingest(soul_id, "z:own", "hello", "key")
        (receipt,) = zones.ingest_items(txn, zones.ZONES.require(txn, "z"), [item])
        inbox.withdraw_receipt(txn, receipt.id)
        if not is_ended_earlier:
            soul_removal.begin_removal(txn, soul_id)
        strand_removal.begin_removal(txn, receipt.strand)
        assert strand_removal.finish_removal(txn, receipt.strand)
        return soul_id, bystander.id

    with Store(create_estate(tmp_path / "runtime")) as store:
        soul_id, bystander_id = store.write(remove_strand)
        with store.read() as txn:
            stubs = [stub for _, stub in receipts.STUBS.scan(txn)]
            has_stubs = any(soul_removal.is_soul_stub(txn, stub, soul_id) for stub in stubs)
            inbox_ids = [inbox_id for _, (_, inbox_id) in receipts.REQUESTS.scan(txn)]

    assert sorted(inbox_ids) == sorted([bystander_id, *(stub.id for stub in stubs)])
    tables = [sweep.table for sweep in soul_removal.list_sweeps(soul_id, has_stubs=has_stubs)]
    assert (receipts.REQUESTS in tables) == has_stubs == is_ended_earlier
