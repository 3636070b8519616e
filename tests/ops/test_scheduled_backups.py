"""`[backup]` takes verified backups on a schedule."""

import os
import time

import pytest

from santi.config.load import load_settings
from santi.ops.backup_set import BackupSet
from santi_estate.errors import InvalidError
from tests.support.model import build_shell_reply
from tests.support.server import Server, wait_until
from tests.support.shifted_clock import ShiftedClock

DAY_SECONDS = 86_400


def list_incident_codes(server):
    return [incident["code"] for incident in server.get("/errors")]


def wait_for_backup_count(server, count):
    wait_until(lambda: server.log.count("Took a backup") >= count, f"backup {count}")


def load_config(home, text):
    (home / "santi.toml").write_text(text)
    return load_settings({"SANTI_HOME": str(home)})


def test_backups_recur_expire_and_catch_up(serve, model, tmp_path):
    clock, directory = ShiftedClock(tmp_path), tmp_path / "backups"
    server = serve(command=clock.command)
    strand = server.create_strand()
    model.queue_replies(build_shell_reply("true"))  # Caches the strand's sandbox policy.
    server.send_and_wait(strand, "remember this")
    unrelated = directory / "santi-20200101T000000Z-0123456789ab"
    unrelated.mkdir(parents=True)
    (unrelated / "db").touch()
    with open(server.home / "santi.toml", "a") as file:
        file.write(f'[backup]\ndirectory = "{directory}"\nkeep = 1\n')
    server.post("/reload")
    wait_for_backup_count(server, 1)
    (first,) = set(directory.iterdir()) - {unrelated}
    model.queue_replies(build_shell_reply(f"cat {first}/sudo; rm {first}/db"))
    server.send_and_wait(strand, "go")
    assert model.requests[-1].messages[-1].text.count("Permission denied") == 2

    server.stop()
    clock.set_offset(3 * DAY_SECONDS)
    server.start()
    wait_for_backup_count(server, 2)
    (second,) = set(directory.iterdir()) - {unrelated}
    assert second != first and (unrelated / "db").exists()
    with Server(tmp_path / "restored", env={"SANTI_PATHS_RUNTIME_ROOT": str(second)}) as restored:
        assert "remember this" in restored.list_message_texts(strand)


def test_failure_opens_incident_and_keeps_good_backups(serve):
    server = serve(config="[backup]\ninterval_seconds = 1\nkeep = 1\n")
    directory = server.home / "backups"
    wait_for_backup_count(server, 2)
    # A path that is valid here, and too long once it is below the backup directory.
    deep_path = server.home / "runtime"
    while len(str(deep_path)) < os.pathconf("/", "PC_PATH_MAX") - 30:
        deep_path /= "d" * 20
    deep_path.mkdir(parents=True)
    incident = wait_until(lambda: server.get("/errors"))[0]
    assert incident["code"] == "runtime.backup.failed"
    assert str(directory) in incident["latest"]["message"]
    assert [path.is_file() for path in directory.glob("santi-*/db")] == [True]
    os.removedirs(deep_path)
    wait_until(lambda: not list_incident_codes(server))


def test_only_own_unused_backups_expire(tmp_path):
    settings = load_config(tmp_path, "[backup]\nkeep = 2\n")
    backups = BackupSet(settings.paths, settings.backup, "estate_a")
    assert backups.get_due_time() == 0
    now = int(time.time())
    own = [backups.build_path(now + hours * 3600) for hours in (5, -4, -3, -2)]
    served, link = backups.build_path(now - 10), backups.build_path(now - 20)
    other_estate = BackupSet(settings.paths, settings.backup, "estate_b").build_path(now - 30)
    for path in (*own, served, other_estate, own[1].with_suffix(".keep")):
        path.mkdir(parents=True)
        (path / "db").touch()
    (served / "db-owner").touch()
    link.symlink_to(other_estate)
    assert backups.list_expired_backups() == own[:2]
    assert backups.get_due_time() == now - 2 * 3600 + DAY_SECONDS


def test_empty_table_enables_backups(tmp_path):
    assert load_config(tmp_path, "").backup is None
    assert load_config(tmp_path, "[backup]\n").backup.directory == tmp_path / "backups"


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ('directory = "runtime/backups"', "backup.directory is inside"),
        ('directory = "execution"', "backup.directory is inside"),
        ('directory = ".."', "holds only backups"),
        ("keep = 0", "backup.keep must be a whole number, at least 1"),
        ('interval_seconds = "1d"', "backup.interval_seconds must be a number"),
    ],
)
def test_invalid_setting_is_rejected(tmp_path, line, expected_error):
    with pytest.raises(InvalidError, match=expected_error):
        load_config(tmp_path, f"[backup]\n{line}\n")
