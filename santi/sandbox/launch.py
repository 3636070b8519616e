"""Starting a tagged and optionally confined child, without forking the server."""

import _thread
import errno
import io
import os
import select
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import outcome
import trio

from santi.processes.pidfd import open_pidfd
from santi.sandbox.confinement import Confinement, Sandbox
from santi.sandbox.policy import SandboxPolicy
from santi.sandbox.restrictions import call_kernel, install_filter, restrict_file_access
from santi.sandbox.tags import Tag, set_tag

type _Popen = subprocess.Popen[bytes]

_SECCOMP_FILTER_FLAG_NEW_LISTENER = 8
_SYS_CLOSE_RANGE, _CLOSE_RANGE_CLOEXEC, _MAX_DESCRIPTOR = 436, 4, 2**32 - 1


class ChildProcess:
    """The members of `trio.Process` that callers use. Trio cannot adopt an existing `Popen`."""

    def __init__(self, popen: _Popen, filter_listener: io.FileIO | None) -> None:
        self._popen = popen
        self._filter_listener = filter_listener
        self.pid = popen.pid

    @property
    def returncode(self) -> int | None:
        return self._popen.poll()

    async def wait(self) -> int:
        if self.returncode is not None:
            await trio.lowlevel.checkpoint()
            return self.returncode
        with open_pidfd(self.pid) as pidfd:
            if pidfd is not None:
                await trio.lowlevel.wait_readable(pidfd)
        return self._popen.wait()

    def is_tree_gone(self) -> bool:
        """Return True if the process and all its descendants have exited. False proves nothing.

        No descendant can remove the seccomp filter, whose listener hangs up once no process uses
        it. Unlike a scan of /proc, this does not depend on the number of processes on the host.
        """
        if self._filter_listener is None:
            return False
        poller = select.poll()
        poller.register(self._filter_listener, select.POLLHUP)
        return any(events & select.POLLHUP for _, events in poller.poll(0))

    def close(self) -> None:
        if self._filter_listener:
            self._filter_listener.close()


async def start_gated_process(
    argv: Sequence[str],
    *,
    sandbox: Sandbox,
    policy: SandboxPolicy | None,
    tag: Tag,
    cwd: Path,
    variables: Mapping[str, str],
    umask: int,
    stdio: tuple[int, int, int],
    pipe_stdin: bool,
) -> ChildProcess:
    """Start a session leader that executes `argv` after it reads one line from its stdin.

    At end of file it exits instead. If `policy` is None, it is tagged but not confined. Without
    `pipe_stdin`, the program's stdin is /dev/null. The caller closes the `stdio` descriptors and
    the result. If this raises (OSError, ValueError or Cancelled), no process remains.
    """
    script, gate_variables = _build_gate(variables, pipe_stdin=pipe_stdin)

    def create_process() -> _Popen:
        if policy is not None:
            # Python's `close_fds` may list /proc/self/fd, at about 10 µs for each connection.
            call_kernel(_SYS_CLOSE_RANGE, 3, _MAX_DESCRIPTOR, _CLOSE_RANGE_CLOEXEC)
        return subprocess.Popen(
            ["/bin/sh", "-c", script, "sh", *argv],
            stdin=stdio[0],
            stdout=stdio[1],
            stderr=stdio[2],
            cwd=cwd,
            env=gate_variables,
            umask=umask,
            start_new_session=True,
            close_fds=policy is None,
        )

    if policy is None:
        process = ChildProcess(await trio.to_thread.run_sync(create_process), None)
    else:
        confinement = sandbox.open_cached_confinement(policy)
        confinement = confinement or await trio.to_thread.run_sync(sandbox.open_confinement, policy)
        with confinement:
            process = await _run_in_restricted_thread(create_process, confinement)
    try:
        set_tag(process.pid, tag)
    except BaseException:
        os.kill(process.pid, signal.SIGKILL)
        with closing(process), trio.CancelScope(shield=True):
            await process.wait()
        raise
    return process


def _build_gate(variables: Mapping[str, str], *, pipe_stdin: bool) -> tuple[str, dict[str, str]]:
    """Return the gate's script and environment.

    The gate starts before it is tagged, so a variable such as LD_PRELOAD must not affect it. Each
    assignment is the value of a numbered variable, and is exported only after the gate opens.
    Like dash, this drops names that are not shell identifiers. The shell sets PWD itself.
    """
    assignments = [
        f"{name}={value}"
        for name, value in variables.items()
        if name.isascii() and name.isidentifier() and name != "PWD"
    ]
    numbered = {f"SANTI_GATE_{index}": text for index, text in enumerate(assignments)}
    script = "read -r SANTI_GATE || exit; "
    if numbered:
        # With `command`, a name that is read-only in bash, such as UID, is not a fatal error.
        references = " ".join(f'"${name}"' for name in numbered)
        script += f"command export {references} 2>/dev/null; unset {' '.join(numbered)}; "
    return script + ('exec "$@"' if pipe_stdin else 'exec "$@" </dev/null'), numbered


async def _run_in_restricted_thread(
    create_process: Callable[[], _Popen], confinement: Confinement
) -> ChildProcess:
    """Restrictions cannot be removed, so the thread is a new one, never one from Trio's cache."""
    task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()

    def restrict_and_create() -> tuple[ChildProcess, int]:
        restrict_file_access(confinement.ruleset_fd)
        with ExitStack() as on_error:
            if listener := _install_watched_filter(confinement.seccomp_filter):
                on_error.enter_context(listener)
            process = ChildProcess(create_process(), listener)
            on_error.pop_all()
        return process, _thread.get_native_id()

    def run_and_reschedule() -> None:
        token.run_sync_soon(trio.lowlevel.reschedule, task, outcome.capture(restrict_and_create))

    await trio.lowlevel.checkpoint_if_cancelled()
    _thread.start_new_thread(run_and_reschedule, ())  # `Thread.start` would block the event loop.
    result: tuple[ChildProcess, int] = await trio.lowlevel.wait_task_rescheduled(
        lambda _: trio.lowlevel.Abort.FAILED
    )
    process, thread_id = result
    # The child shares the thread's Landlock domain, so it could signal the server through the
    # thread until the kernel has removed it.
    while os.path.exists(f"/proc/self/task/{thread_id}"):
        os.sched_yield()
    return process


def _install_watched_filter(seccomp_filter: bytes) -> io.FileIO | None:
    """Return the filter's listener, or None if an outer filter has the only one that is allowed."""
    try:
        return io.FileIO(install_filter(seccomp_filter, _SECCOMP_FILTER_FLAG_NEW_LISTENER))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
    install_filter(seccomp_filter)
    return None
