"""Transcript indexing in idle time, its slices, and the progress that a search reports."""

import logging
import sqlite3
import time
from contextlib import closing
from unittest.mock import Mock

import pytest
import trio
import trio.testing

from santi.concurrency import idle
from santi.search import service, transcript_backlog, transcript_batches, transcripts
from santi.search.transcripts import IndexingTimeoutError
from santi_estate.mail import members
from santi_estate.records import strands, timeline
from santi_estate.records.strands import STRANDS
from tests.search.test_projection import count_transcript_hits, open_search


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(service, "_DEBOUNCE_SECONDS", 0)
    monkeypatch.setattr(idle, "_SHORT_SAMPLE_SECONDS", 0.001)
    monkeypatch.setattr(idle, "_LONG_SAMPLE_SECONDS", 0.02)


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(transcripts, "BATCH_ROWS", 2)
    monkeypatch.setattr(transcripts, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(transcript_batches, "_WRITE_ROWS", 4)


@pytest.fixture
def busy_server(monkeypatch):
    monkeypatch.setattr(service, "wait_until_idle", trio.sleep_forever)


def create_strands(txn, text, strand_count=1, entry_count=1):
    created = [strands.create_strand(txn, "soul_default") for _ in range(strand_count)]
    for strand in created:
        for _ in range(entry_count):
            timeline.append_notice(txn, strand, "turn", text)
        strands.save_strand(txn, strand)
    return [strand.id for strand in created]


def end_strand(txn, strand_id):
    STRANDS.delete(txn, strand_id)
    members.delete_strand_state(txn, strand_id)


def count_rows(directory):
    """Read the file directly, since a search would update it."""
    uri = f"file:{directory}/transcripts.sqlite?mode=ro"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as db:
            return db.execute("SELECT count(*) FROM entries").fetchone()[0]
    except sqlite3.Error:
        return None


async def wait_until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.05)


def has_no_timer():
    return trio.lowlevel.current_statistics().seconds_to_next_deadline > 20  # `wait_until` has one.


async def test_boot_and_changes_are_indexed_and_then_nothing_wakes(tmp_path, small_slices):
    runtime, directory = tmp_path / "runtime", tmp_path / "search"
    async with open_search(runtime, directory) as (estate, _):
        await estate.commit(create_strands, "", entry_count=0)
        await trio.testing.wait_all_tasks_blocked()
        await wait_until(has_no_timer)
        assert not directory.exists()
        strand_ids = await estate.commit(create_strands, "word", 5, 3)
        await wait_until(lambda: count_rows(directory) == 15)
    async with open_search(runtime, tmp_path / "unused") as (estate, _):
        await estate.commit(end_strand, strand_ids[2])
        await estate.commit(create_strands, "word")
    async with open_search(runtime, directory) as (estate, _):
        await wait_until(lambda: count_rows(directory) == 13)
        await estate.commit(create_strands, "word", 3)
        await wait_until(lambda: count_rows(directory) == 16)
        await wait_until(has_no_timer)


async def test_busy_process_is_not_idle(monkeypatch):
    monkeypatch.setattr(time, "process_time", time.monotonic)
    with trio.move_on_after(0.1) as scope:
        await idle.pause_while_busy()
    assert scope.cancelled_caught


async def test_busy_server_deletes_ended_strands_but_indexes_nothing(tmp_path, busy_server):
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, search):
        ended_id, _ = await estate.commit(create_strands, "word", 2)
        assert await count_transcript_hits(search, "word") == 2
        await estate.commit(create_strands, "word", 5)
        await estate.commit(end_strand, ended_id)
        await wait_until(lambda: count_rows(tmp_path) == 1)


async def test_merge_in_several_steps_removes_ended_words(tmp_path, monkeypatch):
    monkeypatch.setattr(transcript_batches, "_MERGE_STEP_PAGES", 1)
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, search):
        await estate.commit(create_strands, " ".join(f"a{number}" for number in range(5000)))
        [ended_id] = await estate.commit(create_strands, "zanzibar")
        assert await count_transcript_hits(search, "zanzibar") == 1
        await estate.commit(end_strand, ended_id)
        await wait_until(lambda: b"zanzibar" not in (tmp_path / "transcripts.sqlite").read_bytes())
        assert await count_transcript_hits(search, "a4999") == 1


async def test_one_strand_search_overtakes_a_build(tmp_path, small_slices, busy_server):
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, search):
        strand_ids = await estate.commit(create_strands, "word", 20, 2)
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(count_transcript_hits, search, "word")
            await wait_until(lambda: count_rows(tmp_path))
            initial_count = count_rows(tmp_path)
            assert await count_transcript_hits(search, "word", strand_ids[-1]) == 2
            assert count_rows(tmp_path) <= initial_count + 3 * 4


async def test_build_reports_progress(tmp_path, small_slices, busy_server, monkeypatch, caplog):
    monkeypatch.setattr(transcript_backlog, "_LONG_BUILD_SECONDS", 0)
    caplog.set_level(logging.INFO, "santi.search")
    percents, total = [], None
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, search):
        await estate.commit(create_strands, "word", 6, 5)
        while total is None:
            try:
                _, total = await search.transcripts.search(
                    "word", soul=None, strand=None, limit=1, offset=0, timeout_seconds=0
                )
            except IndexingTimeoutError as error:
                percents.append(error.percent)
    assert total == 30
    assert percents == sorted(percents)
    assert percents[0] < 10 < 50 < percents[-1] < 100
    assert [message.split()[0] for message in caplog.messages] == ["Indexing", "Indexed"]


@pytest.mark.parametrize("fault", ["low disk space", "failing writes"])
async def test_failure_backs_off_and_is_logged_once(tmp_path, monkeypatch, caplog, fault):
    attempt_count, wait_until_idle = 0, service.wait_until_idle

    async def count_attempt():
        nonlocal attempt_count
        attempt_count += 1
        await wait_until_idle()

    monkeypatch.setattr(service, "wait_until_idle", count_attempt)
    monkeypatch.setattr(service, "_MIN_RETRY_SECONDS", 0.01)
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, _):
        with monkeypatch.context() as patch:
            if fault == "low disk space":
                patch.setattr(service, "_MIN_FREE_MIB", 2**40)
            else:
                patch.setattr(transcript_batches, "_ADD_ENTRIES", "INSERT INTO missing VALUES {}")
            await estate.commit(create_strands, "word")
            await wait_until(lambda: attempt_count >= 3)
            assert not count_rows(tmp_path)
        await wait_until(lambda: count_rows(tmp_path) == 1)
    [message] = caplog.messages
    assert message.startswith("Transcript indexing is paused")


async def test_damaged_file_is_rebuilt_without_a_search(tmp_path):
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, _):
        await estate.commit(create_strands, "word", 3)
        await wait_until(lambda: count_rows(tmp_path) == 3 and has_no_timer())
        (tmp_path / "transcripts.sqlite").write_bytes(b"damaged" * 1000)
        await estate.commit(create_strands, "word")
        await wait_until(lambda: count_rows(tmp_path) == 4)


async def test_purge_drops_strands_that_ended_before_boot(tmp_path, small_slices, busy_server):
    runtime = tmp_path / "runtime"
    async with open_search(runtime, tmp_path) as (estate, search):
        await estate.commit(create_strands, "word", 3)
        ended_ids = await estate.commit(create_strands, "zanzibar", 3, 3)
        assert await count_transcript_hits(search, "zanzibar") == 9
    async with open_search(runtime, tmp_path / "unused") as (estate, _):
        for strand_id in ended_ids:
            await estate.commit(end_strand, strand_id)
    async with open_search(runtime, tmp_path) as (_, search):
        await search.transcripts.purge_ended()
    assert count_rows(tmp_path) == 3
    assert b"zanzibar" not in (tmp_path / "transcripts.sqlite").read_bytes()


async def test_concurrent_purges_share_a_pass(tmp_path, monkeypatch, busy_server):
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, search):
        (ended_id,) = await estate.commit(create_strands, "zanzibar")
        await estate.commit(create_strands, "word")
        assert await count_transcript_hits(search, "zanzibar") == 1
        await estate.commit(end_strand, ended_id)
        merge_segments = Mock(wraps=transcript_batches.merge_segments)
        monkeypatch.setattr(transcript_batches, "merge_segments", merge_segments)
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(search.transcripts.purge_ended)
        assert count_rows(tmp_path) == 1
        assert merge_segments.call_count <= 4  # Each pass ends with at least one call.
        merge_segments.reset_mock()
        await search.transcripts.purge_ended()
        assert merge_segments.called
