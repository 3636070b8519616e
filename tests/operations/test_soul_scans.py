"""Lists that visit every soul, in batches between which the event loop runs."""

from types import SimpleNamespace

import pytest
import trio.testing

from santi.concurrency import scanning
from santi.operations.strands import StrandQuery, list_strands
from santi.operations.usage import UsageQuery, list_usage
from santi_estate.records import souls, strands, usage
from tests.search.test_projection import open_search

SOUL_COUNT = 12


def create_souls(txn):
    """Every soul has usage and two labels. Every fourth also has two labels that start with m."""
    soul_ids = [souls.create_soul(txn).id for _ in range(SOUL_COUNT)]
    for index, soul_id in enumerate(soul_ids):
        usage.add_usage(txn, soul_id, usage.Tokens(index + 1, 1))
        for label in ("a", "z") if index % 4 else ("a", "m", "m2", "z"):
            strands.create_strand(txn, soul_id, label)
    return soul_ids


@pytest.fixture
async def runtime(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "_ROWS_PER_BATCH", 2)
    async with open_search(tmp_path / "runtime", tmp_path / "search") as (estate, _):
        yield SimpleNamespace(estate=estate, soul_ids=await estate.commit(create_souls))


async def read_all_pages(runtime, list_page, query_type, **fields):
    rows, next_query = [], {}
    while next_query is not None:
        page = await list_page(runtime, "operator", query_type(**fields, **next_query))
        rows, next_query = rows + page.content, page.next_query
    return rows


@pytest.mark.parametrize("limit", [1, 3, 100])
async def test_pages_have_each_row_once(runtime, limit):
    rows = await read_all_pages(runtime, list_strands, StrandQuery, label="m", limit=limit)
    expected = [(soul, label) for soul in sorted(runtime.soul_ids[::4]) for label in ("m", "m2")]
    assert [(row.soul, row.label) for row in rows] == expected
    rows = await read_all_pages(runtime, list_usage, UsageQuery, by="soul", limit=limit)
    assert sorted(row.tokens.input for row in rows) == list(range(1, SOUL_COUNT + 1))


async def test_scans_yield_even_without_a_match(runtime):
    with trio.testing.assert_checkpoints():
        assert (await list_strands(runtime, "operator", StrandQuery(label="none"))).content == []
    with trio.testing.assert_checkpoints():
        await list_usage(runtime, "operator", UsageQuery(by="soul", limit=1))
