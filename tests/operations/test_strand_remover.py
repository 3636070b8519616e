"""The removal of many ended strands."""

import trio

from santi.hooks import ServerHooks
from santi.maintenance.strand_removal import StrandRemover
from santi_estate.ceremonies import strand_removal
from santi_estate.integrity.committer import BatchCommitted
from santi_estate.records import incidents, strands
from tests.search.test_projection import open_search

STRAND_COUNT = 100


class FileRemover:
    """Stands in for the workspaces and the object store, and fails for `failing_id`."""

    def __init__(self, failing_id):
        self.failing_id = failing_id

    def remove_strand(self, *ids):
        if self.failing_id in ids:
            raise PermissionError("the directory is immutable")


def create_ended_strands(txn):
    strand_ids = [strands.create_strand(txn, "soul_default").id for _ in range(STRAND_COUNT)]
    for strand_id in strand_ids:
        strand_removal.begin_removal(txn, strand_id)
    return strand_ids


async def test_removals_share_commits_and_a_failure_affects_only_its_strand(tmp_path, monkeypatch):
    monkeypatch.setattr(ServerHooks, "is_alerting", lambda _: False)
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, _):
        failing_id = (await estate.commit(create_ended_strands))[3]
        commits = []
        estate.add_listeners(BatchCommitted, commits.append)
        files = FileRemover(failing_id)
        with trio.fail_after(60):
            assert not await StrandRemover(estate, files, files)._remove_all()
        with estate.read() as txn:
            assert [strand_id for strand_id, _ in strands.ENDING.scan(txn)] == [failing_id]
            (incident,) = (incident for _, incident in incidents.INCIDENTS.scan(txn))
        assert incident.code == "runtime.strand.end_unfinished"
        assert len(commits) < 2 * STRAND_COUNT  # Each removal has two ceremonies.
