"""Starting a child from a `ProcessSpec`: as the server's own child, or under a supervisor."""

import io
import os
import shutil
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cache
from pathlib import Path

import trio
from msgspec import Struct, field

from santi.processes.file_limit import restore_file_limit
from santi.processes.sessions import GRACE_SECONDS, terminate_session, wait_until_session_empty
from santi.processes.umask import get_operator_umask
from santi.sandbox.launch import ChildProcess, start_gated_process
from santi.sandbox.service import Containment
from santi.sandbox.termination import terminate_tagged, wait_until_tagged_exit
from santi_estate.errors import UnavailableError


class ProcessSpec(Struct, frozen=True):
    """Everything that a child is given. It may hold secrets, so it is never stored."""

    argv: Sequence[str]
    cwd: Path
    variables: Mapping[str, str]
    containment: Containment
    umask: int = field(default_factory=get_operator_umask)


class GatedProcess:
    """A session leader that runs nothing until `open_gate`. Its pipes are non-blocking."""

    def __init__(
        self,
        process: ChildProcess,
        containment: Containment,
        stdin: io.FileIO,
        stdout: io.FileIO,
        stderr: io.FileIO,
    ) -> None:
        self.process = process
        self._containment = containment
        self.stdin, self.stdout, self.stderr = stdin, stdout, stderr
        self._has_session_ended = False

    def open_gate(self) -> None:
        """Call only once the pid is committed, so that the next boot can terminate the session."""
        with suppress(BrokenPipeError):
            self.stdin.write(b"\n")

    async def end_session(self, wait_seconds: float = 0) -> bool:
        """Terminate the leader and all its descendants, and return whether any was running.

        If the leader has exited, the others first get `wait_seconds` to exit by themselves.
        Later calls do nothing, because the session id may have been reused by then.
        """
        if self._has_session_ended:
            return False
        has_exited = self.process.returncode is not None
        is_empty = has_exited and (
            self.process.is_tree_gone()
            or await wait_until_tagged_exit(self._containment.tag, wait_seconds)
        )
        # An unconfined process can change its tag, so its session is checked too.
        is_confined = self._containment.policy is not None
        if is_empty and not is_confined:
            is_empty = await wait_until_session_empty(self.process.pid, 0)
        if not is_empty:
            with trio.CancelScope(shield=True):
                await terminate_tagged(self._containment.tag)
                if not is_confined:
                    await terminate_session(self.process.pid)
                with trio.move_on_after(GRACE_SECONDS):  # It may be blocked in the kernel.
                    await self.process.wait()
        self._has_session_ended = True
        return not is_empty


def build_bash_argv(command: str) -> list[str]:
    return [_find_bash(), "-c", "--", command, "bash"]


@asynccontextmanager
async def spawn_gated(spec: ProcessSpec, *, pipe_stdin: bool) -> AsyncIterator[GatedProcess]:
    """Start `spec` behind its gate. Without `pipe_stdin`, the program's stdin is /dev/null.

    Entering raises OSError or ValueError if the process cannot be started. However the block
    ends, the session has ended and the pipes are closed.
    """
    with ExitStack() as parent_ends:
        with ExitStack() as child_ends:
            child_stdin, stdin = _open_pipe(child_ends, parent_ends)
            stdout, child_stdout = _open_pipe(parent_ends, child_ends)
            stderr, child_stderr = _open_pipe(parent_ends, child_ends)
            for pipe in (stdin, stdout, stderr):
                os.set_blocking(pipe.fileno(), False)
            process = await start_gated_process(
                spec.argv,
                sandbox=spec.containment.sandbox,
                policy=spec.containment.policy,
                tag=spec.containment.tag,
                cwd=spec.cwd,
                variables=spec.variables,
                umask=spec.umask,
                stdio=(child_stdin.fileno(), child_stdout.fileno(), child_stderr.fileno()),
                pipe_stdin=pipe_stdin,
            )
        parent_ends.callback(process.close)
        restore_file_limit(process.pid)
        child = GatedProcess(process, spec.containment, stdin, stdout, stderr)
        try:
            yield child
        finally:
            stdin.close()
            with trio.CancelScope(shield=True):
                await child.end_session()


def spawn_supervisor(argv: Sequence[str], channel_fd: int, ruleset_fd: int | None) -> int:
    """Run this interpreter with `argv`. It may outlive the server. Returns its pid; blocking.

    `channel_fd` is its stdin, stdout and stderr, over which it is sent `encode_spec`'s result.
    `ruleset_fd` becomes its descriptor 3.
    """
    # The interpreter itself may need this one variable to start.
    variables = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    actions = [(os.POSIX_SPAWN_DUP2, channel_fd, descriptor) for descriptor in (0, 1, 2)]
    if ruleset_fd is not None:
        actions.append((os.POSIX_SPAWN_DUP2, ruleset_fd, 3))
    pid = os.posix_spawn(sys.executable, list(argv), variables, file_actions=actions)
    restore_file_limit(pid)
    return pid


def encode_spec(spec: ProcessSpec) -> dict[str, object]:
    """`spec` as built-in types, with bytes for text, because a supervisor has no locale."""
    return {
        "argv": [argument.encode() for argument in spec.argv],
        "cwd": bytes(spec.cwd),
        "variables": {
            os.fsencode(name): os.fsencode(text) for name, text in spec.variables.items()
        },
        "umask": spec.umask,
        "tag": tuple(spec.containment.tag),
    }


@cache
def _find_bash() -> str:
    bash = shutil.which("bash", path="/bin:/usr/bin") or shutil.which("bash")
    if bash is None:
        raise UnavailableError("bash is not installed on the server. Install it.")
    return bash


def _open_pipe(read_owner: ExitStack, write_owner: ExitStack) -> tuple[io.FileIO, io.FileIO]:
    read_fd, write_fd = os.pipe()
    read_end = read_owner.enter_context(io.FileIO(read_fd, "r"))
    return read_end, write_owner.enter_context(io.FileIO(write_fd, "w"))
