"""The turns of a soul and the strands of a directory: results, paging and rows read."""

import random
from datetime import datetime
from types import SimpleNamespace

import pytest
import trio

from santi.concurrency import scanning
from santi.operations.strands import StrandQuery, list_strands
from santi.operations.turn_history import TurnQuery, list_turns
from santi_estate.ceremonies import soul_removal, strand_removal
from santi_estate.ceremonies.forks import fork_strand
from santi_estate.ids import build_id_bound, format_timestamp, new_id
from santi_estate.integrity import deep_check, formats
from santi_estate.integrity.committer import Estate
from santi_estate.records import directories, souls, strands, turns
from santi_estate.storage.table import encode_ordinal, join_key

DIRECTORIES = ["/project", "/project/nested", "/long" + "/x" * 600]
INDEXES = [directories.STRANDS_BY_DIRECTORY, directories.SOULS_BY_DIRECTORY]
START_SECONDS = 1_700_000_000


@pytest.fixture
def runtime(store):
    return SimpleNamespace(estate=Estate(store))


def list_all_ids(runtime, operation, query):
    ids = []
    while True:
        page = trio.run(operation, runtime, "operator", query)
        ids += [row.id for row in page.content]
        if page.next_query is None:
            return ids
        assert len(page.content) == query.limit
        query.cursor = page.next_query["cursor"]


def create_strand(txn, soul_id, directory=None):
    strand = strands.create_strand(txn, soul_id)
    return strands.configure_strand(txn, strand.id, {"directory": directory})


def create_turn(txn, strand, turn_id=None, status="completed"):
    position = sum(1 for _ in turns.BY_STRAND.scan(txn, strand.id)) + 1
    times = {"created": txn.now, "updated": txn.now, "finished": txn.now}
    turn = turns.Turn(
        id=turn_id or new_id("turn"),
        strand=strand.id,
        trigger="system",
        first_seq=position,
        status=status,
        **times,
    )
    turns.save_turn(txn, turn, strand)
    turns.index_if_failed(txn, turn)
    turns.BY_STRAND.put(txn, join_key(strand.id, encode_ordinal(position)), turn.id)


def populate_estate(txn, seed):
    """Return the soul ids. Some turns have random ids, like those imported from v39."""
    generator = random.Random(seed)
    soul_ids = [souls.create_soul(txn).id for _ in range(4)]
    strand_ids = [create_strand(txn, soul_id).id for soul_id in soul_ids]
    for step in range(300):
        txn.now = format_timestamp(START_SECONDS + step // 2)
        soul_id = generator.choices(soul_ids, [30, 8, 2, 1])[0]
        directory = generator.choice([*DIRECTORIES, None, None])
        strand = strands.STRANDS.require(txn, generator.choice(strand_ids))
        match generator.randrange(20):
            case 0 | 1 | 2:
                strand_ids.append(create_strand(txn, soul_id, directory).id)
            case 3:
                strand_ids.append(fork_strand(txn, strand.id, new_id("ss")).id)
            case 4:
                strands.configure_strand(txn, strand.id, {"directory": directory})
            case 5:
                souls.configure_soul(txn, generator.choice(soul_ids), {"directory": directory})
            case 6:
                child = strands.create_strand(txn, soul_id)
                child.owner = strands.Owner(strand.id, "turn", "call")
                strands.set_directory(txn, child, directory)
                strands.CHILDREN.put(txn, join_key(strand.id, child.id), None)
                create_turn(txn, child)
            case 7 if strand.id not in strand_ids[:4]:
                strand_removal.begin_removal(txn, strand.id)
                strand_ids.remove(strand.id)
            case 8:
                create_turn(txn, strand, f"turn_f{generator.getrandbits(124):031x}")
            case _:
                turn_id = build_id_bound("turn", START_SECONDS + step / 2)
                create_turn(txn, strand, turn_id, generator.choice(["completed", "failed"]))
    return soul_ids


def find_violations(store):
    return deep_check.find_violations(store, lambda _label, _total: lambda _count: None)


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_pages_equal_a_filtered_full_scan(store, runtime, monkeypatch, batch_size):
    soul_ids = store.write(populate_estate, batch_size)
    since = datetime.fromisoformat(format_timestamp(START_SECONDS + 75))
    filters = [{}, {"failed": True}, {"since": since}, {"failed": True, "since": since}]
    all_turns = [
        trio.run(list_turns, runtime, "operator", TurnQuery(limit=1000, **each)).content
        for each in filters
    ]
    with store.read() as txn:
        roots = [row for _, row in strands.iter_recent_strands(txn, "", None) if not row.owner]
        directory_by_id = {root.id: strands.get_directory(txn, root) for root in roots}
    assert all(all_turns)
    assert set(directory_by_id.values()) >= set(DIRECTORIES)
    monkeypatch.setattr(scanning, "_ROWS_PER_BATCH", batch_size)
    for soul_id in soul_ids:
        for fields, rows in zip(filters, all_turns, strict=True):
            query = TurnQuery(soul=soul_id, limit=9, **fields)
            expected = [row.id for row in rows if row.soul == soul_id]
            assert list_all_ids(runtime, list_turns, query) == expected
    for soul_id in ["", *soul_ids]:
        for directory in [*DIRECTORIES, "/unused"]:
            expected = [
                root.id
                for root in roots
                if directory_by_id[root.id] == directory and soul_id in ("", root.soul)
            ]
            query = StrandQuery(soul=soul_id, directory=directory, limit=3)
            assert list_all_ids(runtime, list_strands, query) == expected
    assert not find_violations(store)


def test_rows_read_do_not_grow_with_the_estate(store, runtime, count_rows):
    def create_small_soul(txn):
        soul = souls.configure_soul(txn, souls.create_soul(txn).id, {"directory": "/small"})
        create_turn(txn, create_strand(txn, soul.id))
        create_turn(txn, create_strand(txn, soul.id, "/small"), status="failed")
        return soul.id

    def add_records(txn, count):
        for _ in range(count):
            souls.create_soul(txn)
            create_turn(txn, create_strand(txn, souls.DEFAULT, "/large"), status="failed")

    def count_request_rows(operation, query, expected_count):
        def read_first_page(_txn):
            assert len(trio.run(operation, runtime, "operator", query).content) == expected_count

        return count_rows(read_first_page)

    soul_id = store.write(create_small_soul)
    for added_count in (300, 2700):
        store.write(add_records, added_count)
        assert count_request_rows(list_turns, TurnQuery(soul=soul_id), 2) < 40
        assert count_request_rows(list_turns, TurnQuery(soul=soul_id, failed=True), 1) < 40
        assert count_request_rows(list_strands, StrandQuery(directory="/small"), 2) < 40
        assert count_request_rows(list_strands, StrandQuery(directory="/unused"), 0) < 5
        assert count_request_rows(list_turns, TurnQuery(soul=souls.DEFAULT, limit=5), 5) < 500
        assert count_request_rows(list_strands, StrandQuery(directory="/large", limit=5), 5) < 500


def test_the_migration_rebuilds_the_rows_that_the_deep_check_reports_missing(store):
    def clear_indexes(txn):
        rows_by_index = {index: list(index.scan(txn)) for index in INDEXES}
        for index, rows in rows_by_index.items():
            index.delete(txn, rows[0][0])
        return rows_by_index

    store.write(populate_estate, 1)
    expected = store.write(clear_indexes)
    violations = "\n".join(find_violations(store))
    assert all(f"needs {index.name}" in violations for index in INDEXES)
    store.write(formats.MIGRATIONS[2])
    with store.read() as txn:
        assert {index: list(index.scan(txn)) for index in INDEXES} == expected


def test_the_deep_check_reports_a_row_under_another_directory(store):
    index = directories.SOULS_BY_DIRECTORY
    store.write(directories.update_index, index, souls.DEFAULT, None, "/stale")
    (violation,) = find_violations(store)
    assert "does not match the `directory` of soul_default" in violation


def test_removal_deletes_the_index_rows(store):
    def create_and_remove(txn):
        soul = souls.configure_soul(txn, souls.create_soul(txn).id, {"directory": "/project"})
        strand = create_strand(txn, soul.id, "/project")
        assert [index.count(txn) for index in INDEXES] == [1, 1]
        soul_removal.begin_removal(txn, soul.id)
        soul_removal.end_strands(txn, [strand.id])
        assert strand_removal.finish_removal(txn, strand.id)
        soul_removal.finish_removal(txn, soul.id)
        assert [index.count(txn) for index in INDEXES] == [0, 0]

    store.write(create_and_remove)
