"""Kill the server, sidecar or payload at each step: the state is correct and nothing runs twice."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import trio
from msgspec import structs

from santi.jobs import launch, sidecar
from santi.jobs.stamps import Stamp
from santi.processes.identity import (
    identify_process,
    is_alive,
)
from santi.processes.spawn import ProcessSpec
from santi.sandbox.tags import TagKind
from santi_estate.errors import Scope, UnavailableError
from santi_estate.records import incidents, jobs
from santi_estate.records.souls import DEFAULT
from tests.jobs.harness import GATED_COMMAND, JobHarness, wait_until, wait_until_exited

ABORTED = ("failed", "submission_aborted")
SUCCEEDED = ("succeeded", None)
UNKNOWN = ("unknown", "sidecar_evidence_missing")
CANCELLED = ("cancelled", "cancel_requested")
BACKGROUND_COMMANDS = (
    "echo $$ >> pids; (setsid sleep 300 & echo $! >> pids); env -i sleep 300 & echo $! >> pids"
)
DYING_SIDECAR = """
import importlib.util, os, sys
_, path, when, function, subject, *sys.argv[1:] = sys.argv
spec = importlib.util.spec_from_file_location("sidecar", path)
module = importlib.util.module_from_spec(spec)
sys.path.append(os.path.join(os.path.dirname(path), "../sandbox"))
spec.loader.exec_module(module)
module.restrictions = importlib.import_module("restrictions")
owner = module.Sidecar if hasattr(module.Sidecar, function) else module
original = getattr(owner, function)
def wrapped(*args):
    chosen = subject == "any" or str(args[0]).startswith(subject)
    if chosen and when == "before":
        os.kill(os.getpid(), 9)
    result = original(*args)
    if chosen:
        os.kill(os.getpid(), 9)
    return result
setattr(owner, function, wrapped)
module.main()
"""


def get_outcome(job):
    return job.state, job.reason


@pytest.mark.parametrize(
    ("point", "outcomes"),
    [
        ("after submit_job", [ABORTED]),
        ("before order", [ABORTED]),
        ("after order", [ABORTED, SUCCEEDED]),
        ("before record_claim", [SUCCEEDED]),
        ("after record_claim", [SUCCEEDED]),
        ("after request_cancel", [CANCELLED]),
        ("before finish_job", [SUCCEEDED]),
        ("after finish_job", [SUCCEEDED]),
    ],
)
async def test_job_runs_at_most_once_if_server_is_killed(stopped, tmp_path, point, outcomes):
    command = [sys.executable, "-m", "tests.jobs.dying_server", tmp_path, *point.split()]
    completed = await trio.run_process(command, cwd=Path(__file__).parents[2], check=False)
    assert completed.returncode == -signal.SIGKILL
    async with stopped.run_service() as harness:
        if outcomes != [CANCELLED]:
            harness.open_gate()
        job = await harness.wait_for_ending(*harness.list_jobs())
        assert get_outcome(job) in outcomes
        assert harness.count_runs() == (get_outcome(job) != ABORTED)
        (notice,) = harness.list_notices()
        assert f"state {job.state}" in notice


@pytest.mark.parametrize(
    ("point", "expected", "expected_run_counts"),
    [
        ("before _fork_from_keeper any", ABORTED, {0}),
        ("before claim_stamp any", ABORTED, {0}),
        ("after _write_file claim.", ABORTED, {0}),
        ("after claim_stamp any", UNKNOWN, {0}),
        ("before _update_state any", UNKNOWN, {0, 1}),
        ("after _start_payload any", UNKNOWN, {0, 1}),
        ("after _supervise_payload any", UNKNOWN, {1}),
        ("after _write_file result.json", UNKNOWN, {1}),
        ("after _replace_file result.json", SUCCEEDED, {1}),
    ],
)
async def test_job_runs_at_most_once_if_sidecar_is_killed(
    harness, monkeypatch, point, expected, expected_run_counts
):
    python = [sys.executable, "-I", "-S", "-c", DYING_SIDECAR, sidecar.__file__, *point.split()]
    monkeypatch.setattr(launch, "build_sidecar_argv", lambda stamp: [*python, str(stamp)])
    with suppress(UnavailableError):
        await harness.create_job("echo ran >> marks")
    assert get_outcome(await harness.wait_for_ending(*harness.list_jobs())) == expected
    assert harness.count_runs() in expected_run_counts and len(harness.list_notices()) == 1


async def test_a_killed_sidecar_leaves_no_payload_even_with_no_server(stopped):
    async with stopped.run_service() as harness:
        job = await harness.create_job(f"{BACKGROUND_COMMANDS}; {GATED_COMMAND}")
        payload = await harness.wait_for_processes(3)
    os.kill(harness.read_state(job)["sidecar_pid"], signal.SIGKILL)
    await wait_until_exited(*payload)
    async with stopped.run_service():
        assert get_outcome(await harness.wait_for_ending(job)) == UNKNOWN


@pytest.mark.parametrize(
    ("killed_roles", "expected"),
    [
        (["keeper", "sidecar"], UNKNOWN),
        (["keeper"], SUCCEEDED),
        (["payload"], ("failed", "signal")),
    ],
)
async def test_outcome_after_job_processes_are_killed(harness, killed_roles, expected):
    job = await harness.create_job(f"{BACKGROUND_COMMANDS}; {GATED_COMMAND}")
    payload = await harness.wait_for_processes(3)
    for role in killed_roles:
        process = identify_process(harness.read_state(job)[f"{role}_pid"])
        os.kill(process.pid, signal.SIGKILL)
        await wait_until_exited(process)
    if expected == SUCCEEDED:
        harness.open_gate()
    assert get_outcome(await harness.wait_for_ending(job)) == expected
    assert not any(map(is_alive, payload))


async def test_limits_and_cancel_hold_while_the_server_is_down(stopped):
    async with stopped.run_service() as harness:
        started = [
            await harness.create_job(f"{GATED_COMMAND}; echo finished alone"),
            await harness.create_job(f"{GATED_COMMAND}; yes", output_limit_bytes=100),
            await harness.create_job("sleep 300"),
            await harness.create_job("sleep 300", timeout_seconds=1),
        ]
    harness.open_gate()
    os.kill(harness.read_state(started[2])["sidecar_pid"], signal.SIGTERM)
    await wait_until(
        lambda: all((harness.get_stamp_path(job) / "result.json").exists() for job in started)
    )
    for _ in range(2):
        async with stopped.run_service():
            assert [get_outcome(await harness.wait_for_ending(job)) for job in started] == [
                SUCCEEDED,
                ("failed", "output_limit"),
                ("cancelled", "terminated"),
                ("timed_out", "runtime_limit"),
            ]
            assert len(harness.list_notices()) == 4 and "finished alone" in "".join(
                harness.list_notices()
            )


async def test_a_stamp_is_claimed_once_and_never_after_it_is_withdrawn(harness):
    job = await harness.run_job("echo ran >> marks")
    containment = harness.sandbox.create_containment(None, TagKind.JOB)
    spec = ProcessSpec(["/bin/sh", "-c", job.command], harness.work, {}, containment)
    arguments = launch.encode_sidecar_arguments(job, launch.LaunchSpec(spec), None)
    before = harness.read_state(job)
    again = await trio.run_process(
        launch.build_sidecar_argv(harness.get_stamp_path(job)),
        stdin=arguments,
        capture_stderr=True,
        check=False,
    )
    assert b"FileExistsError" in again.stderr and harness.read_state(job) == before
    assert not Stamp(harness.runtime / "jobs", job).withdraw()

    late = Stamp(harness.runtime / "jobs", structs.replace(job, stamp="stamp_late"))
    late.path.mkdir()
    stamp_fd = os.open(late.path, os.O_RDONLY)
    assert late.withdraw()
    # This sidecar entered its stamp before the stamp was withdrawn.
    options = {"cwd": f"/proc/self/fd/{stamp_fd}", "capture_stderr": True, "check": False}
    rejected = await trio.run_process(
        launch.build_sidecar_argv(Path(".")), stdin=arguments, **options
    )
    os.close(stamp_fd)
    assert b"claim." in rejected.stderr and harness.count_runs() == 1


async def test_a_damaged_stamp_makes_only_that_job_unknown(stopped):
    damages = [
        lambda stamp: (stamp / "state.json").write_bytes(b'{"job": "\xff'),
        lambda stamp: (stamp / "state.json").write_bytes(b""),
        lambda stamp: (stamp / "state.json").unlink(),
        lambda stamp: (stamp / "result.json").write_text("[" * 4000),
        lambda stamp: (stamp / "result.json").symlink_to("/dev/zero"),
        lambda stamp: shutil.copy(harness.get_stamp_path(intact_job) / "state.json", stamp),
    ]
    async with stopped.run_service() as harness:
        intact_job = await harness.create_job(GATED_COMMAND)
        damaged = [await harness.create_job("sleep 300") for _ in damages]
    payloads = [identify_process(harness.read_state(job)["payload_pid"]) for job in damaged]
    for job, damage in zip(damaged, damages, strict=True):
        damage(harness.get_stamp_path(job))
    async with stopped.run_service():
        assert [get_outcome(await harness.wait_for_ending(job)) for job in damaged] == [
            UNKNOWN
        ] * len(damages)
        assert not any(map(is_alive, payloads))
        harness.open_gate()
        assert get_outcome(await harness.wait_for_ending(intact_job)) == SUCCEEDED

        def read_incident():
            with harness.estate.read() as txn:
                return incidents.find_active_incident(
                    txn, jobs.UNKNOWN_OUTCOME, Scope("job", damaged[0].id)
                )

        assert read_incident().remedy == f"santi --soul {DEFAULT} job ack {damaged[0].id}"
        await harness.estate.commit(jobs.acknowledge_job, DEFAULT, damaged[0].id)
        assert read_incident() is None


async def test_session_started_after_payload_exit_is_not_signalled(harness):
    job = await harness.create_job(GATED_COMMAND)
    state = harness.read_state(job)
    payload = identify_process(state["payload_pid"])
    (harness.get_stamp_path(job) / "result.json.new").symlink_to(
        "/dev/full"
    )  # The sidecar stalls on it.
    harness.open_gate()
    await wait_until_exited(payload)
    later_seconds = time.monotonic() + 0.05  # Start times are counted in hundredths.
    await wait_until(lambda: time.monotonic() > later_seconds)
    leaderless = ["sh", "-c", "sleep 300 >/dev/null & echo $$ $!"]
    spawned = await trio.run_process(leaderless, capture_stdout=True, start_new_session=True)
    session, member = map(int, spawned.stdout.split())
    unrelated_process = identify_process(member)
    try:
        (harness.get_stamp_path(job) / "state.json").write_text(
            json.dumps(state | {"payload_pid": session})
        )
        os.kill(state["sidecar_pid"], signal.SIGKILL)
        assert get_outcome(await harness.wait_for_ending(job)) == UNKNOWN
        assert is_alive(unrelated_process)
    finally:
        with suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)


async def test_no_signal_goes_to_a_reused_pid(stopped):
    async with stopped.run_service() as harness:
        job = await harness.create_job(GATED_COMMAND)
        state = harness.read_state(job)
        keeper = identify_process(state["keeper_pid"])
    os.kill(state["sidecar_pid"], signal.SIGKILL)
    await wait_until_exited(keeper)
    unrelated_process = await trio.lowlevel.open_process(["sleep", "300"], start_new_session=True)
    try:
        for role in ("sidecar", "keeper", "payload"):
            state |= {
                f"{role}_pid": unrelated_process.pid,
                f"{role}_ticks": state[f"{role}_ticks"] - 1,
            }
        (harness.get_stamp_path(job) / "state.json").write_text(json.dumps(state))
        claim = Stamp(harness.runtime / "jobs", job).read_state().claim
        harness.commit_offline(jobs.ACTIVE.put, job.id, jobs.Progress(claim))
        harness.commit_offline(jobs.request_cancel, DEFAULT, job.id)
        async with stopped.run_service():
            assert get_outcome(await harness.wait_for_ending(job)) == UNKNOWN
        assert unrelated_process.poll() is None
    finally:
        unrelated_process.kill()
        await unrelated_process.wait()


@pytest.mark.parametrize("copy_method", ["a copy", "hard links", "told so"])
async def test_restored_copy_never_signals_the_original_job(stopped, tmp_path, copy_method):
    async with stopped.run_service() as harness:
        job = await harness.create_job(GATED_COMMAND)
    copy_home = tmp_path / "copy"
    copy_home.mkdir()
    await trio.run_process(["cp", "-a", harness.runtime, copy_home])
    if copy_method != "a copy":
        shutil.rmtree(copy_home / "runtime/jobs")
        flag = "-al" if copy_method == "hard links" else "-s"
        program = "cp" if copy_method == "hard links" else "ln"
        await trio.run_process([program, flag, harness.runtime / "jobs", copy_home / "runtime"])
    copy = JobHarness(copy_home)
    copy.commit_offline(jobs.request_cancel, DEFAULT, job.id)
    async with copy.run_service(is_copy=copy_method == "told so"):
        assert get_outcome(await copy.wait_for_ending(job)) == ("unknown", "restored_copy")
    async with stopped.run_service():
        harness.open_gate()
        assert get_outcome(await harness.wait_for_ending(job)) == SUCCEEDED
    assert harness.count_runs() == 1


async def test_a_runtime_that_is_moved_keeps_its_running_jobs(stopped, tmp_path):
    async with stopped.run_service() as harness:
        job = await harness.create_job(f"{GATED_COMMAND}; echo moved")
    (tmp_path / "moved").mkdir()
    harness.runtime.rename(tmp_path / "moved/runtime")
    async with JobHarness(tmp_path / "moved").run_service() as moved:
        harness.open_gate()
        assert get_outcome(await moved.wait_for_ending(job)) == SUCCEEDED
        assert await moved.read_log(job) == "moved\n"


def test_the_sidecar_imports_only_the_standard_library():
    completed = subprocess.run(
        [sys.executable, "-I", "-S", sidecar.__file__, "--sweep"], check=False
    )
    assert completed.returncode == 0
