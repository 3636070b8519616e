"""Reading and replacing a soul's memory through the API."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server, wait_until

# A server whose memory writes block while the file `write-gate` exists, after creating it.
GATED_WRITE_PROGRAM = """
import pathlib, time
from santi.operations import memory, soul_deletion
from santi.ops.main import main

def write_after_gate(*arguments, write_memory=memory._write_memory):
    gate = pathlib.Path("write-gate")
    gate.touch()
    while gate.exists():
        time.sleep(0.01)
    write_memory(*arguments)

memory._write_memory = write_after_gate
soul_deletion._REMOVAL_TIMEOUT_SECONDS = 0.5
main()
"""


def create_soul(server, **fields):
    """Return the API path and the file path of a new soul's memory."""
    soul_id = server.post("/souls", fields)["id"]
    return f"/souls/{soul_id}/memory", server.home / f"runtime/souls/{soul_id}/memory/MEMORY.md"


def put_memory(server, route, text, version):
    return server.http.put(route, json={"text": text, "expected_version": version})


def test_a_missing_file_is_empty_and_can_be_written(shared):
    route, path = create_soul(shared)
    memory = shared.get(route)
    assert memory["text"] == ""
    assert put_memory(shared, route, "Grüße\n", memory["version"]).json() == shared.get(route)
    assert path.read_text() == "Grüße\n"


def test_a_stale_version_changes_nothing(shared):
    route, path = create_soul(shared, memory="first\n")
    version = shared.get(route)["version"]
    path.write_text("first\nappended by the agent\n")
    assert put_memory(shared, route, "edited\n", version).status_code == 409
    assert path.read_text() == "first\nappended by the agent\n"
    assert os.listdir(path.parent) == ["MEMORY.md"]


def test_only_one_concurrent_update_succeeds(shared):
    route, path = create_soul(shared, memory="first\n")
    version = shared.get(route)["version"]
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda text: put_memory(shared, route, text, version), "abcdef"))
    assert sorted(each.status_code for each in responses) == [200] + [409] * 5
    assert [each.json()["text"] for each in responses if each.is_success] == [path.read_text()]


@pytest.mark.parametrize(
    ("create_file", "expected_problem"),
    [
        (lambda path: path.symlink_to(path.with_name("other")), "regular file"),
        (os.mkfifo, "regular file"),
        (lambda path: path.write_bytes(b"\xff"), "UTF-8"),
        (lambda path: path.write_bytes(b"a" * (2**20 + 1)), "1048576 bytes"),
    ],
)
def test_an_uneditable_file_is_neither_read_nor_replaced(shared, create_file, expected_problem):
    route, path = create_soul(shared, memory="first\n")
    version = shared.get(route)["version"]
    path.rename(path.with_name("other"))
    create_file(path)
    for response in (shared.http.get(route), put_memory(shared, route, "edited", version)):
        assert response.status_code == 409
        assert expected_problem in response.json()["message"]


def test_oversized_text_and_unknown_souls_are_rejected(shared):
    route, _ = create_soul(shared)
    assert put_memory(shared, route, "é" * 2**19 + "a", "").status_code == 413
    assert put_memory(shared, "/souls/soul_missing/memory", "text", "").status_code == 404


def test_a_write_that_overlaps_deletion_leaves_no_directory(tmp_path):
    command, gate = [sys.executable, "-c", GATED_WRITE_PROGRAM, "up"], tmp_path / "write-gate"
    with ThreadPoolExecutor(1) as pool, Server(tmp_path, command=command) as server:
        route, path = create_soul(server)
        soul_route = route.removesuffix("/memory")
        write = pool.submit(put_memory, server, route, "late", server.get(route)["version"])
        wait_until(gate.exists, "the write to start")
        server.call_api("DELETE", soul_route)
        gate.unlink()
        assert write.result().status_code == 200
        wait_until(lambda: server.http.get(soul_route).status_code == 404, "the soul's removal")
        assert not path.parents[1].exists()
