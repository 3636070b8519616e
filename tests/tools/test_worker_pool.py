"""`WorkerPool`, with a module that responds with its process id."""

import pytest
import trio

from santi.processes.worker_pool import WorkerPool
from tests.support.server import is_running

WORKER_SOURCE = """
import os, sys, time
for line in sys.stdin:
    if line == "exit\\n":
        sys.exit(3)
    time.sleep(float(line))
    print(os.getpid(), flush=True)
"""


@pytest.fixture(autouse=True)
def worker_module(tmp_path, monkeypatch):
    (tmp_path / "pid_worker.py").write_text(WORKER_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


async def test_worker_is_reused_until_it_exits_or_a_request_is_cancelled():
    pool = WorkerPool("pid_worker", max_workers=1, idle_timeout_seconds=60)
    first_pid = int(await pool.send_request(b"0"))
    assert int(await pool.send_request(b"0")) == first_pid
    with trio.move_on_after(0.1):
        await pool.send_request(b"60")
    assert not is_running(first_pid)
    with pytest.raises(OSError, match="status 3"):
        await pool.send_request(b"exit")
    assert int(await pool.send_request(b"0")) != first_pid


@pytest.mark.parametrize("idle_timeout_seconds", [0, 60])
def test_idle_worker_ends_at_the_timeout_or_with_the_event_loop(idle_timeout_seconds):
    async def start_worker():
        pool = WorkerPool("pid_worker", max_workers=1, idle_timeout_seconds=idle_timeout_seconds)
        pid = int(await pool.send_request(b"0"))
        while not idle_timeout_seconds and is_running(pid):  # noqa: ASYNC110
            await trio.sleep(0.01)
        return pid

    assert not is_running(trio.run(start_worker))
