import marshal
import os
import subprocess
from pathlib import Path

import pytest

from santi.sandbox import restrictions
from santi.sandbox.tags import TagKind, read_hard_limit
from tests.sandbox.harness import PYTHON, SECRET, build_policy, create_files

_SIDECAR = """
import marshal, os, sys
directory, tag, seccomp_filter, ruleset_fd, command = marshal.loads(sys.stdin.buffer.read())
sys.path.append(directory)
import restrictions
if (pid := os.fork()) == 0:
    restrictions.restrict_payload(tag, seccomp_filter, ruleset_fd)
    os.execv("/bin/sh", ["sh", "-c", command])
os.waitpid(pid, 0)
open("stamp/result", "w").close()
"""


def read_filter_count(thread_directory=Path("/proc/self")):
    try:
        status = (thread_directory / "status").read_text()
    except FileNotFoundError, ProcessLookupError:  # An idle worker thread has just exited.
        return read_filter_count()
    return int(status.partition("Seccomp_filters:")[2].split()[0])


async def test_gate_is_tagged_and_runs_nothing_until_opened(runner, tmp_path):
    async with runner.start(build_policy(writable=[tmp_path]), "touch ran") as process:
        assert read_hard_limit(process.pid, process.tag.resource) == process.tag.value
        threads = Path("/proc/self/task").iterdir()
        assert {read_filter_count(each) for each in threads} == {read_filter_count()}
        process.stdin.close()
        assert await process.wait() == 1
    assert not (tmp_path / "ran").exists()


async def test_loader_variables_do_not_affect_the_gate(runner):
    variables = {"LD_PRELOAD": "/nonexistent/preload.so"}
    async with runner.start(build_policy(), ["env"], variables=variables) as process:
        process.stdin.close()
        await process.wait()
        assert process.read_output() == ""
    assert "cannot be preloaded" in await runner.get_output(None, ["env"], variables=variables)


async def test_variables_and_stdin_arrive_unchanged(runner):
    variables = {"TEXT": "a 'b' \"c\" $(d) `e` \\ * \n=é", "LARGE": "x" * 100_000, "EMPTY": ""}
    output = await runner.get_output(
        build_policy(), ["env", "-0"], variables=variables | {"not a name": "x"}
    )
    received = dict(item.split("=", 1) for item in output.split("\0")[:-1])
    assert variables.items() <= received.items() and "SANTI_GATE" not in output
    async with runner.start(build_policy(), ["cat"], pipe_stdin=True) as process:
        process.stdin.write(b"\nfirst\nsecond")
        process.stdin.close()
        assert (await process.wait(), process.read_output()) == (0, "first\nsecond")


async def test_child_inherits_no_ruleset_descriptor(runner):
    descriptors = await runner.get_output(build_policy(), "ls -l /proc/self/fd/")
    assert "landlock" not in descriptors and "seccomp" not in descriptors


async def test_child_inherits_no_inheritable_descriptor(runner, tmp_path):
    with open(tmp_path / "private", "w") as file:
        os.set_inheritable(file.fileno(), True)
        assert "private" not in await runner.get_output(build_policy(), "ls -l /proc/self/fd/")


async def test_tree_is_not_gone_while_a_detached_descendant_runs(runner):
    async with runner.start(build_policy(), "setsid sleep 60 <&- >&- 2>&- &") as process:
        assert not process.is_tree_gone()
        process.stdin.write(b"\n")
        assert await process.wait() == 0
        assert not process.is_tree_gone()


async def test_tree_is_gone_after_a_pipeline_exits(runner):
    async with runner.start(build_policy(), "echo text | cat") as process:
        process.stdin.write(b"\n")
        assert await process.wait() == 0
        # An outer filter may have the only listener, as when the tests run in a sandbox.
        assert process.is_tree_gone() or read_filter_count()


async def test_start_error_is_raised_in_the_caller(runner, tmp_path):
    runner.cwd = tmp_path / "missing"
    with pytest.raises(FileNotFoundError):
        await runner.run(build_policy(), "true")


@pytest.mark.parametrize("is_confined", [True, False])
def test_sidecar_restricts_only_its_payload(abi_runner, tmp_path, is_confined):
    create_files(tmp_path, "stamp/state")
    tag = abi_runner.allocator.allocate_tag(TagKind.JOB)
    policy = build_policy(writable=[tmp_path], denied=[tmp_path / "stamp"])
    command = "cat /proc/self/limits; ls -l /proc/self/fd/; echo changed > stamp/state"
    with abi_runner.sandbox.open_confinement(policy) as opened:
        seccomp_filter = opened.seccomp_filter if is_confined else None
        directory = os.path.dirname(restrictions.__file__)
        order = (directory, tuple(tag), seccomp_filter, opened.ruleset_fd, command)
        result = subprocess.run(
            [PYTHON, "-I", "-S", "-c", _SIDECAR],
            input=marshal.dumps(order),
            pass_fds=[opened.ruleset_fd] if is_confined else [],
            cwd=tmp_path,
            capture_output=True,
            check=True,
        )
    assert str(tag.value).encode() in result.stdout and b"landlock" not in result.stdout
    assert Path(tmp_path, "stamp/state").read_text() == (SECRET if is_confined else "changed\n")
    assert (tmp_path / "stamp/result").exists()
