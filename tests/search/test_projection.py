"""The search index when the estate is restored or replaced, or a strand is removed."""

import contextlib
import shutil

import pytest
import trio

from santi.hooks import ServerHooks
from santi.search import transcript_batches, transcripts
from santi.search.database import BATCH_ROWS
from santi.search.service import SearchService
from santi_estate.integrity import custody
from santi_estate.integrity.committer import Estate
from santi_estate.integrity.schema import TABLES
from santi_estate.integrity.store import Store
from santi_estate.mail import members, messages, projects, wake
from santi_estate.mail.messages import Draft
from santi_estate.mail.watchers import Watchers
from santi_estate.records import environment, strands, timeline
from santi_estate.records.strands import STRANDS

READER = "Track 1 - Demo"


@contextlib.asynccontextmanager
async def open_search(runtime, index_directory):
    runtime.mkdir(exist_ok=True)
    custody.bootstrap_estate(runtime / "db", runtime / "sudo")
    with Store(runtime / "db") as store:
        watchers = Watchers(lambda: wake.WakeLimits(1, 1, 1), ())
        estate = Estate(store, ServerHooks(None, watchers, None))
        search = SearchService(estate, index_directory)
        estate.add_listeners(messages.MessagePosted, search.on_mail_changed)
        estate.add_listeners(members.StrandRemoved, search.on_strand_removed)
        estate.add_listeners(timeline.EntryAppended, search.transcripts.on_appended)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(estate.run)
            await nursery.start(search.run)
            yield estate, search
            nursery.cancel_scope.cancel()


def create_strand(txn):
    projects.create_project(txn, "Demo")
    projects.register_address(txn, "Demo", READER, None, None)
    return strands.create_strand(txn, "soul_default").id


def write_text(txn, strand_id, text, count=1):
    """Add `text` both as mail and to the transcript, `count` times."""
    strand = STRANDS.require(txn, strand_id)
    for _ in range(count):
        messages.post_message(
            txn, "Demo", Draft("Mainline - Demo", [READER], [], None, text, None, 0)
        )
        timeline.append_notice(txn, strand, "turn", text)
    strands.save_strand(txn, strand)


async def count_all_hits(search, query):
    _, mail = await search.mail.search(query, READER, None, 1, 0)
    return mail, await count_transcript_hits(search, query)


async def test_index_is_rebuilt_for_a_restored_or_different_estate(tmp_path):
    runtime, backup, index_directory = (
        tmp_path / "runtime",
        tmp_path / "backup",
        tmp_path / "search",
    )
    entry_count = BATCH_ROWS + 7
    async with open_search(runtime, index_directory) as (estate, search):
        strand = await estate.commit(create_strand)
        await estate.commit(write_text, strand, "old", entry_count)
    shutil.copytree(runtime, backup)
    async with open_search(runtime, index_directory) as (estate, search):
        await estate.commit(write_text, strand, "lost")
        assert await count_all_hits(search, "lost OR old") == (entry_count + 1, entry_count + 1)
    async with open_search(backup, index_directory) as (estate, search):
        await estate.commit(write_text, strand, "kept", 2)
        assert await count_all_hits(search, "lost") == (0, 0)
        assert await count_all_hits(search, "kept OR old") == (entry_count + 2, entry_count + 2)
    async with open_search(tmp_path / "other", index_directory) as (estate, search):
        await estate.commit(write_text, await estate.commit(create_strand), "foreign")
        assert await count_all_hits(search, "kept OR old OR foreign") == (1, 1)


async def test_an_ended_strand_leaves_nothing_in_mail_or_on_disk(tmp_path):
    def end_strand(txn, strand_id):
        STRANDS.delete(txn, strand_id)
        members.delete_strand_state(txn, strand_id)

    def find_rows(txn, text):
        tables = [table for name, table in TABLES.items() if name.startswith("mail_")]
        return [row for table in tables for row in table.scan(txn) if text in repr(row)]

    async with open_search(tmp_path / "runtime", tmp_path) as (estate, search):
        ended, other = await estate.commit(create_strand), await estate.commit(create_strand)
        await estate.commit(write_text, ended, "zanzibar")
        await estate.commit(write_text, other, "timbuktu")
        for name, value in (("PROJECT", "Demo"), ("ADDRESS", READER), ("AUTOSTART", "1")):
            await estate.commit(
                environment.set_declaration, "strand", ended, f"SANDESH_{name}", value
            )
        assert await count_all_hits(search, "zanzibar") == (1, 1)
        with estate.read() as txn:
            assert find_rows(txn, ended)

        await estate.commit(end_strand, ended)
        with estate.read() as txn:
            assert find_rows(txn, ended) == []
        with trio.fail_after(30):
            while b"zanzibar" in (tmp_path / "transcripts.sqlite").read_bytes():  # noqa: ASYNC110
                await trio.sleep(0.02)
        assert await count_all_hits(search, "zanzibar OR timbuktu") == (2, 1)


async def test_strand_recreated_with_an_ended_id_is_found(tmp_path):
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, search):
        strand_id = await estate.commit(create_strand)
        await estate.commit(write_text, strand_id, "again")
        assert await count_all_hits(search, "again") == (1, 1)
        # Simulates a strand that ends and is recreated during a search, which indexes the new one.
        search.transcripts.schedule_removal(strand_id, None)
        await search.transcripts.drop_ended()
        assert await count_all_hits(search, "again") == (1, 1)


async def count_transcript_hits(search, query, strand=None):
    _, total = await search.transcripts.search(query, soul=None, strand=strand, limit=1, offset=0)
    return total


async def test_a_search_of_one_strand_indexes_no_other_and_hides_none_from_the_next(tmp_path):
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, search):
        one, other = await estate.commit(create_strand), await estate.commit(create_strand)
        await estate.commit(write_text, one, "zanzibar")
        await estate.commit(write_text, other, "timbuktu")
        assert await count_transcript_hits(search, "zanzibar OR timbuktu", one) == 1
        assert b"timbuktu" not in (tmp_path / "transcripts.sqlite").read_bytes()
        assert await count_transcript_hits(search, "zanzibar OR timbuktu") == 2
        for strand in (one, other):
            await estate.commit(write_text, strand, "later")
        assert (
            await count_transcript_hits(search, "later", other),
            await count_transcript_hits(search, "later"),
        ) == (1, 2)


@pytest.mark.parametrize("indexed_before", [False, True])
async def test_cancelled_index_build_resumes_without_gaps(tmp_path, monkeypatch, indexed_before):
    write_batch, scope = transcript_batches.write_batch, trio.CancelScope()

    def write_and_cancel(db, batch):
        write_batch(db, batch)
        trio.from_thread.run_sync(scope.cancel)

    monkeypatch.setattr(transcript_batches, "_WRITE_ROWS", 7)
    monkeypatch.setattr(transcripts, "BATCH_ROWS", 3)
    monkeypatch.setattr(transcript_batches, "write_batch", write_and_cancel)
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, search):
        if indexed_before:
            assert await count_transcript_hits(search, "word") == 0
        sizes = (0, 1, 7, 20, 0, 6, 8, 3)
        for size in sizes:
            await estate.commit(write_text, await estate.commit(create_strand), "nul\0 word", size)
        with scope:
            await count_transcript_hits(search, "word")
        assert scope.cancelled_caught
        assert await count_transcript_hits(search, "word") == sum(sizes)


async def test_index_corrupted_during_a_build_is_rebuilt(tmp_path, monkeypatch):
    write_batch, faults = transcript_batches.write_batch, ["DROP TABLE entries"]

    def break_once(db, batch):
        while faults:
            db.execute(faults.pop())
        write_batch(db, batch)

    monkeypatch.setattr(transcript_batches, "_WRITE_ROWS", 7)
    monkeypatch.setattr(transcript_batches, "write_batch", break_once)
    async with open_search(tmp_path / "runtime", tmp_path) as (estate, search):
        await estate.commit(write_text, await estate.commit(create_strand), "word", 20)
        assert (await count_transcript_hits(search, "word"), faults) == (20, [])
