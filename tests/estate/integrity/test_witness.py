import os

import pytest

from santi_estate.ceremonies import copies
from santi_estate.integrity import custody, keyring, witness
from santi_estate.integrity.store import Store
from santi_estate.records import turn_events
from santi_estate.records.meta import COUNTERS
from tests.estate.integrity import estates


@pytest.fixture
def root(tmp_path):
    (tmp_path / "tmpfs").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(witness.ROOT_VARIABLE, str(tmp_path / "tmpfs"))
        yield tmp_path / "tmpfs"


@pytest.fixture
def database(root, tmp_path):
    return estates.create_estate(tmp_path / "runtime")


def read_verdict(database, mode="read"):
    with Store(database, mode) as store:
        return "copy" if store.is_copy else "crashed" if store.identity.host_crashed else "same"


def remove_closing_mark(database):
    for mark in database.parent.glob("db-mark-*"):
        mark.write_bytes(b"")


def get_witness_name(database):
    with Store(database, "read") as store:
        return witness.build_name(store.read_genesis().id, store.identity.lineage)


def test_a_new_estate_was_closed_cleanly(root, tmp_path):
    custody.bootstrap_estate(tmp_path / "db", tmp_path / "sudo")
    assert (read_verdict(tmp_path / "db"), os.listdir(root)) == ("same", [])


def test_a_witness_from_another_boot_does_not_rule_out_a_rollback(database, monkeypatch):
    remove_closing_mark(database)
    assert read_verdict(database) == "same"
    monkeypatch.setattr(witness, "get_boot_id", lambda: "0" * 36)
    assert [read_verdict(database, "write") for _ in range(2)] == ["crashed", "crashed"]
    with Store(database) as store:
        store.write(copies.clear_copy_flags)
    assert read_verdict(database) == "same"


def test_a_disk_clone_of_a_running_estate_is_a_copy(database):
    with witness.Witness(get_witness_name(database), 0):
        assert read_verdict(database) == "same"
        assert read_verdict(database, "write") == "copy"


@pytest.mark.parametrize("defect", ["mode", "owner", "symlink"])
def test_a_directory_that_is_not_private_is_neither_read_nor_written(database, root, defect):
    with witness.Witness(get_witness_name(database), 2**40):
        [directory] = root.iterdir()
    assert read_verdict(database) == "copy"
    if defect == "mode":
        directory.chmod(0o777)
    elif defect == "symlink":
        directory.symlink_to(directory.rename(root.with_name("elsewhere")))
    elif os.geteuid() == 0:
        os.chown(directory, 4242, 4242)
    else:
        pytest.skip("only root can give a directory to another user")
    contents = [path.read_bytes() for path in directory.iterdir()]
    assert read_verdict(database, "write") == "same"
    remove_closing_mark(database)
    assert read_verdict(database) == "same"
    assert [path.read_bytes() for path in directory.iterdir()] == contents


def test_without_a_usable_root_every_crash_is_a_host_crash(root, tmp_path, caplog):
    root.rmdir()
    database = estates.create_estate(tmp_path / "runtime")
    assert witness.ROOT_VARIABLE in caplog.text
    assert read_verdict(database) == "same"
    remove_closing_mark(database)
    assert read_verdict(database) == "crashed"


def test_the_cursor_follows_the_clock_forward_only_and_stays_below_2_to_the_53(database):
    with Store(database) as store:
        for clock_microseconds, expected in ((1000, 1000), (10, 1000), (2**60, 2**52)):
            store.write(turn_events.advance_cursor, clock_microseconds)
            assert store.write(COUNTERS.get, turn_events.CURSOR) == expected


def test_forged_or_deleted_file_cannot_lower_the_commit_number(tmp_path, monkeypatch):
    monkeypatch.delenv(witness.ROOT_VARIABLE)
    monkeypatch.setattr(witness, "_list_roots", lambda: [tmp_path])
    name = f"test-{os.getuid()}"  # Constant, so that repeated runs share one key.
    if not keyring.write_value(f"santi-witness:{name}", b"probe"):
        pytest.skip("the kernel keyring is unavailable")
    with witness.Witness(name, 1) as writer:
        (path,) = tmp_path.glob(f"*/{name}")
        earlier_record = path.read_bytes()
        writer.record_commit(2)

    path.write_bytes(earlier_record)
    assert witness.read_state(name, os.geteuid(), probe_lock=False).commit_number == 2
    path.unlink()
    assert witness.read_state(name, os.geteuid(), probe_lock=False).commit_number == 2
