"""Freeze an estate of today's format, with a row in every table: `python -m tests.estate.freeze`.

Once a format is released, its files in frozen/ must never be regenerated.
"""

import json
import shutil
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

import msgspec

from santi_estate.ceremonies import soul_removal, strand_removal
from santi_estate.integrity.schema import TABLES
from santi_estate.integrity.store import Store, hold_writer_lock
from santi_estate.mail import projects, purge
from santi_estate.records import meta, souls
from tests.estate import frozen_workload
from tests.ops.estates import list_nonempty_tables
from tests.support.model import ScriptedModel
from tests.support.server import Server, wait_until

FROZEN = Path(__file__).with_name("frozen")
# Sidecar files contain this host's environment.
EXCLUDED_PREFIXES = ("spec.json", "state.json", "db-")


def main():
    target = FROZEN / f"format-{meta.FORMAT}.tar.xz"
    if target.exists():
        sys.exit(f"{target.name} exists. Delete it first, and only if its format is unreleased.")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ScriptedModel() as model,
        socket.socket() as alert_socket,
    ):
        alert_socket.bind(("127.0.0.1", 0))
        home, packed = Path(scratch, "home"), Path(scratch, "packed")
        options = frozen_workload.build_server_options(alert_socket.getsockname()[1])
        server = Server(home, model, **options)
        try:
            with server:
                expected, ending = frozen_workload.run_workload(server, model)
                server.kill()
        finally:
            (home / "execution/release").touch()
        wait_until(
            lambda: all((job / "result.json").exists() for job in home.glob("runtime/jobs/*"))
        )
        with hold_writer_lock(home / "runtime/db"), Store(home / "runtime/db") as store:
            store.write(begin_removals, ending)
            store.write(redact_path, scratch)
            empty = sorted(TABLES.keys() - list_nonempty_tables(store))
        assert not empty, f"frozen_workload.py must put a row in each of: {empty}"
        backup = server.run("santi-api", "backup", packed)
        assert backup.returncode == 0, backup.stdout + backup.stderr
        write_archive(packed, Path(scratch, "estate.tar.xz"), scratch)
        FROZEN.mkdir(exist_ok=True)
        shutil.copy(Path(scratch, "estate.tar.xz"), target)
        text = json.dumps(expected, indent=1).replace(scratch, build_placeholder(scratch))
        (FROZEN / f"format-{meta.FORMAT}.json").write_text(text + "\n")


def begin_removals(txn, strand):
    """Simulate a crash just after each removal began. A server finishes them too fast for that."""
    strand_removal.begin_removal(txn, strand)
    soul_removal.begin_removal(txn, souls.create_soul(txn).id)
    purge.tombstone_project(txn, projects.PROJECTS.require(txn, frozen_workload.TOMBSTONED_PROJECT))


def redact_path(txn, path):
    """Replace `path` in all records with a placeholder of equal length, to keep msgpack valid."""
    for table in TABLES.values():
        for key, value in list(table.scan(txn)):
            if path.encode() in (data := msgspec.msgpack.encode(value)):
                table.put(
                    txn,
                    key,
                    msgspec.Raw(data.replace(path.encode(), build_placeholder(path).encode())),
                )


def build_placeholder(path):
    return "x" * len(path)


def write_archive(runtime, target, scratch):
    private = (scratch, sys.prefix, f"{Path.home()}/", socket.gethostname())
    with tarfile.open(target, "w:xz") as tar:
        for path in sorted(runtime.rglob("*")):
            if path.name.startswith(EXCLUDED_PREFIXES):
                continue
            data = path.read_bytes() if path.is_file() else b""
            leaked_values = [text for text in private if len(text) > 4 and text.encode() in data]
            assert not leaked_values, f"{path.name} holds {leaked_values}"
            name = "runtime" / path.relative_to(runtime)
            tar.add(path, name, recursive=False, filter=clear_owner)


def clear_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    main()
