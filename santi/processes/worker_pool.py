"""Reusable interpreters that run one of santi's own modules, and are terminated when idle."""

import subprocess

import trio

from santi.processes.python_module import build_module_command, build_module_environment


class WorkerPool:
    """`module` must write one line to stdout for each line of stdin, and exit at end of file."""

    def __init__(self, module: str, *, max_workers: int, idle_timeout_seconds: float) -> None:
        self._module = module
        self._limiter = trio.CapacityLimiter(max_workers)
        self._idle_timeout_seconds = idle_timeout_seconds
        self._idle_scopes: dict[trio.Process, trio.CancelScope] = {}

    async def send_request(self, line: bytes) -> bytes:
        """Return the response. Raise `OSError` if the worker exits. Cancellation terminates it."""
        async with self._limiter:
            worker = await self._acquire_worker()
            try:
                response = await _exchange_lines(worker, line)
                if response is None:
                    raise OSError(f"{self._module} exited with status {await worker.wait()}")
            except BaseException:
                await _terminate_worker(worker)
                raise
            scope = self._idle_scopes[worker] = trio.CancelScope()
            # A system task outlives the caller, and is cancelled when the event loop ends.
            trio.lowlevel.spawn_system_task(self._expire_worker, worker, scope)
            return response

    async def _acquire_worker(self) -> trio.Process:
        if self._idle_scopes:
            worker, scope = self._idle_scopes.popitem()  # The newest, so that the others expire.
            scope.cancel()
            return worker
        return await trio.lowlevel.open_process(
            build_module_command(self._module),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=build_module_environment(),
            start_new_session=True,  # A terminal's SIGINT must not fail a turn that is draining.
        )

    async def _expire_worker(self, worker: trio.Process, scope: trio.CancelScope) -> None:
        try:
            with scope, trio.move_on_after(self._idle_timeout_seconds):
                await worker.wait()
        finally:
            if self._idle_scopes.get(worker) is scope:
                del self._idle_scopes[worker]
                await _terminate_worker(worker)


async def _exchange_lines(worker: trio.Process, line: bytes) -> bytes | None:
    """Return None if `worker` closed a pipe before it responded."""
    assert worker.stdio
    try:
        await worker.stdio.send_all(line + b"\n")
    except trio.BrokenResourceError:
        return None
    response = b""
    async for chunk in worker.stdio:
        if (response := response + chunk).endswith(b"\n"):
            return response
    return None


async def _terminate_worker(worker: trio.Process) -> None:
    assert worker.stdio
    worker.kill()
    with trio.CancelScope(shield=True):
        await worker.stdio.aclose()
        await worker.wait()
