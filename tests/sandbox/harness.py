"""Running real commands under a policy, with tags that belong to the test."""

import os
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from santi.sandbox.launch import start_gated_process
from santi.sandbox.policy import SandboxPolicy
from santi.sandbox.tags import TagKind
from santi.sandbox.termination import terminate_tagged

PYTHON = os.path.realpath(sys.executable)
SECRET = "dummy-secret"
VARIABLES = {
    "PATH": os.environ["PATH"],
    "PYTHONPATH": os.pathsep.join(os.path.realpath(path) for path in sys.path),
    "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
}


def build_policy(*, readable=("/",), writable=(), denied=(), read_only=(), sockets=(), **options):
    return SandboxPolicy(
        readable_roots=frozenset(map(Path, readable)),
        writable_roots=frozenset(map(Path, writable)),
        denied_paths=frozenset(map(Path, denied)),
        read_only_paths=frozenset(map(Path, read_only)),
        socket_paths=frozenset(map(Path, sockets)),
        **options,
    )


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(SECRET)


class Runner:
    def __init__(self, sandbox, allocator, cwd):
        self.sandbox, self.allocator, self.cwd = sandbox, allocator, cwd

    @asynccontextmanager
    async def start(self, policy, argv, *, variables=None, kind=TagKind.SHELL, pipe_stdin=False):
        """Yield a process whose gate is closed, with the attributes tag, stdin and read_output."""
        tag = self.allocator.allocate_tag(kind)
        read_fd, write_fd = os.pipe()
        with (
            os.fdopen(read_fd, "rb") as child_stdin,
            os.fdopen(write_fd, "wb", buffering=0) as stdin,
            tempfile.TemporaryFile() as output,
        ):
            process = await start_gated_process(
                ["bash", "-c", argv] if isinstance(argv, str) else argv,
                sandbox=self.sandbox,
                policy=policy,
                tag=tag,
                cwd=self.cwd,
                variables=VARIABLES | (variables or {}),
                umask=0o022,
                stdio=(child_stdin.fileno(), output.fileno(), output.fileno()),
                pipe_stdin=pipe_stdin,
            )
            child_stdin.close()
            process.tag, process.stdin = tag, stdin
            process.read_output = lambda: os.pread(output.fileno(), 1 << 20, 0).decode()
            try:
                yield process
            finally:
                await terminate_tagged(tag, grace_seconds=0)
                await process.wait()
                process.close()

    async def run(self, policy, argv, **options):
        async with self.start(policy, argv, **options) as process:
            process.stdin.write(b"\n")
            return subprocess.CompletedProcess(argv, await process.wait(), process.read_output())

    async def get_output(self, policy, argv, **options):
        result = await self.run(policy, argv, **options)
        assert result.returncode == 0, result.stdout
        return result.stdout

    async def assert_denied(self, policy, *commands):
        for command in commands:
            result = await self.run(policy, command)
            assert result.returncode != 0, command
            assert "denied" in result.stdout or "not permitted" in result.stdout, result
            assert SECRET not in result.stdout, command

    async def list_errors(self, policy, *statements):
        """Execute each Python statement, and return its errno's name or "ok"."""
        output = await self.get_output(policy, [PYTHON, "-S", "-c", _PROBE, *statements])
        return output.split()


async def wait_until(predicate):
    with trio.fail_after(60):
        while not (result := predicate()):  # noqa: ASYNC110
            await trio.sleep(0.01)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except FileNotFoundError, ProcessLookupError:
        return False


_PROBE = """
import ctypes, errno, fcntl, os, resource, socket, sys, termios
def syscall(*arguments):
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments) < 0:
        raise OSError(ctypes.get_errno(), "")
for statement in sys.argv[1:]:
    try:
        exec(statement)
        print("ok")
    except OSError as error:
        print(errno.errorcode[error.errno])
"""
