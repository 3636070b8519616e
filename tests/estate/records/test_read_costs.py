"""The number of rows that a read touches grows with its result, not with the estate."""

import random
from functools import partial
from itertools import islice

import pytest

from santi_estate.ceremonies.forks import fork_strand
from santi_estate.ids import new_id
from santi_estate.records import fork_shortcuts, souls, strands, timeline, usage


def create_fork_chain(txn, entry_counts):
    """Return the last fork, and the texts on its timeline."""
    strand, texts = strands.create_strand(txn, souls.DEFAULT), []
    for entry_count in entry_counts:
        for _ in range(entry_count):
            texts.append(str(len(texts)))
            timeline.append_notice(txn, strand, "turn", texts[-1])
        strand.seen = strand.next - 1
        strands.save_strand(txn, strand)
        strand = fork_strand(txn, strand.id, new_id("ss"))
    return strand, texts


def test_lists_read_only_the_requested_page_among_many_souls(store, count_rows):
    def create_souls(txn):
        soul_ids = sorted(souls.create_soul(txn).id for _ in range(500))
        for day in ("2020-01-01", "2020-01-02"):
            txn.now = f"{day}T00:00:00.000Z"
            for soul_id in soul_ids:
                strands.create_strand(txn, soul_id)
                usage.add_usage(txn, soul_id, usage.Tokens(1, 1))
        return soul_ids[250]

    soul_id = store.write(create_souls)
    assert count_rows(lambda txn: next(strands.iter_recent_strands(txn, "", None))) <= 2
    assert count_rows(lambda txn: list(usage.iter_daily_usage(txn, soul_id, None))) <= 4
    with store.read() as txn:
        keys = [key for key, _ in strands.iter_recent_strands(txn, "", None)]
        assert len(keys) == 1000
        assert keys == sorted(keys, reverse=True)
        newer, older = usage.iter_daily_usage(txn, soul_id, None)
        assert (newer[1].day, older[1].day) == ("2020-01-02", "2020-01-01")
        assert list(usage.iter_daily_usage(txn, soul_id, newer[0])) == [older]


@pytest.mark.parametrize("entry_counts", [[1] * 1000, [1000] + [0] * 999])
def test_a_timeline_read_at_fork_depth_1000_skips_most_ancestors(store, count_rows, entry_counts):
    strand, _ = store.write(create_fork_chain, entry_counts)

    def read_page(txn, first):
        return list(islice(timeline.iter_entry_ids(txn, strand, first), 10))

    for first in (1, 500, 990):
        assert count_rows(partial(read_page, first=first)) < 150
    assert count_rows(lambda txn: list(timeline.iter_entry_ids(txn, strand))) < 10 * 1000


@pytest.mark.parametrize("seed", range(4))
def test_every_range_of_a_fork_chain_is_read_in_order(store, seed):
    generator = random.Random(seed)
    strand, texts = store.write(create_fork_chain, generator.choices([0, 0, 1, 3], k=100))
    with store.read() as txn:
        for _ in range(50):
            first, last = sorted(generator.choices(range(1, len(texts) + 1), k=2))
            for step in (1, -1):
                entries = timeline.iter_entries(txn, strand, first, last, reverse=step < 0)
                assert [entry.text for _, entry in entries] == texts[first - 1 : last][::step]


def test_the_migration_builds_the_same_shortcuts_as_forking(store):
    def rebuild_shortcuts(txn):
        expected = list(fork_shortcuts.SHORTCUTS.scan(txn))
        for fork_id, _ in expected:
            fork_shortcuts.SHORTCUTS.delete(txn, fork_id)
        fork_shortcuts.index_all_forks(txn)
        assert list(fork_shortcuts.SHORTCUTS.scan(txn)) == expected

    store.write(create_fork_chain, [1] * 40)
    store.write(rebuild_shortcuts)
