import os
import signal

import pytest

from santi_estate.errors import CorruptEstateError
from santi_estate.integrity import custody, formats, schema
from santi_estate.integrity.store import OutdatedFormatError, Store
from santi_estate.mail import messages
from santi_estate.records import meta
from santi_estate.records.meta import COUNTERS
from santi_estate.storage.table import Table
from tests.estate.integrity import estates
from tests.mail.project import MailProject, get_row_ids


@pytest.fixture
def database(tmp_path):
    return estates.create_estate(tmp_path / "runtime")


def count_step(txn):
    COUNTERS.put(txn, "steps", (COUNTERS.get(txn, "steps") or 0) + 1)


def add_two_formats(patch, second=count_step):
    patch.setattr(formats, "MIGRATIONS", {meta.FORMAT: count_step, meta.FORMAT + 1: second})
    patch.setattr(meta, "FORMAT", meta.FORMAT + 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_migration_resumes_and_runs_each_step_once(database, monkeypatch):
    def fatal_step(txn):
        count_step(txn)
        os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            add_two_formats(monkeypatch, fatal_step)
            Store(database)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    add_two_formats(monkeypatch)
    with pytest.raises(OutdatedFormatError, match="santi-api bootstrap"):
        Store(database, "read")
    custody.bootstrap_estate(database, database.with_name("sudo"))
    with Store(database, "read") as store, store.read() as txn:
        assert (store.read_genesis().format, COUNTERS.get(txn, "steps")) == (meta.FORMAT, 2)
        assert not store.is_copy


@pytest.mark.parametrize("change", ["format", "table"])
def test_a_newer_estate_is_rejected_and_unchanged(database, monkeypatch, change):
    with monkeypatch.context() as patch:
        if change == "format":
            add_two_formats(patch)
        else:
            patch.setitem(schema.TABLES, "novel", Table("novel", int))
        with Store(database):
            pass
    before = database.read_bytes()
    with pytest.raises(CorruptEstateError, match="Upgrade santi"):
        Store(database)
    assert database.read_bytes() == before


def test_migration_from_format_1_orders_threads_by_their_latest_reply(server):
    project = MailProject(server)
    first, second, third = root_ids = [project.send(project.tracks[0]) for _ in range(3)]
    reply = project.send_reply(second, project.tracks[0])
    project.send_reply(first, project.tracks[0])
    project.send_reply(reply, project.mainline)

    def revert_and_migrate(txn):
        for root_id in root_ids:  # Format 1 keys each thread by its root.
            messages.set_latest_message(txn, root_id, root_id)
        assert [int(key, 16) for key, _ in messages.THREADS.scan(txn, project.id)] == root_ids
        formats.MIGRATIONS[1](txn)

    server.stop()
    with Store(server.home / "runtime" / "db") as store:
        store.write(revert_and_migrate)
    server.start()
    assert get_row_ids(project.call_verb("threads")["threads"]) == [second, first, third]
