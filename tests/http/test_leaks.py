"""A disconnected client leaks no socket."""

import contextlib
import sys
from pathlib import Path

from tests.http.test_connections import HOST, connect
from tests.support.server import Server, wait_until

# Only root can list the descriptors of a non-dumpable process.
DUMPABLE_SERVER = """
from santi.ops.main import main
from santi.sandbox import confinement

confinement.protect_process_memory = lambda: None
main()
"""


def list_sockets(server):
    link_targets = set()
    for entry in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            link_targets.add(entry.readlink().name)
    return {each for each in link_targets if each.startswith("socket:")}


def test_disconnect_during_pipelined_requests_releases_socket(tmp_path):
    with Server(tmp_path, command=[sys.executable, "-c", DUMPABLE_SERVER, "up"]) as server:
        server.get("/health")
        before = list_sockets(server)
        for _ in range(5):
            with connect(server) as connection:
                connection.sendall((b"GET /api/v1/health" + HOST + b"\r\n") * 20)
                connection.recv(1)
        wait_until(lambda: list_sockets(server) <= before, "the server to close its ends")
