import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

from santi.processes.identity import (
    identify_process,
    is_alive,
)
from santi.processes.sessions import (
    terminate_orphaned_sessions,
)
from tests.support.server import wait_until


@pytest.fixture
def start():
    """Starts a session whose leader, once its input closes, exits and leaves a child."""
    started = []

    def start(**variables):
        leader = subprocess.Popen(
            ["bash", "-c", "sleep 300 & echo $!; read"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": os.environ["PATH"], **variables},
            start_new_session=True,
        )
        child = identify_process(int(leader.stdout.readline()))
        started.append((leader, child))
        # During exec, /proc shows an empty environment.
        process_directory = Path(f"/proc/{child.pid}")
        wait_until(lambda: (process_directory / "comm").read_text() == "sleep\n")
        wait_until(lambda: b"PATH=" in (process_directory / "environ").read_bytes())
        return leader, identify_process(leader.pid), child

    yield start
    for leader, child in started:
        if is_alive(child):
            with suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGKILL)
        with leader:
            leader.kill()


async def test_only_the_recorded_process_is_ended(start):
    _, ref, child = start()
    await terminate_orphaned_sessions(
        [replace(ref, start_ticks=ref.start_ticks - 1), replace(ref, boot_id="x")]
    )
    assert is_alive(ref) and is_alive(child)
    await terminate_orphaned_sessions([ref])
    assert not is_alive(ref) and not is_alive(child)


@pytest.mark.parametrize("ours", [True, False])
async def test_leaderless_session_is_terminated_only_if_owned(start, ours):
    leader, ref, child = start(**({"SANTI_EFFECT_ID": "effect_a"} if ours else {}))
    leader.stdin.close()
    leader.wait()
    await terminate_orphaned_sessions([ref])
    assert is_alive(child) != ours
