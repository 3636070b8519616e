"""Start a contender's processes on loopback, measure their resource usage, and kill them."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Self

import psutil

from bench import ROOT
from bench.checks import check, wait_until
from bench.client import BaseConnection, Connection, Subscriber

MIB = 1024 * 1024


class Server:
    """Subclasses implement `start_processes`. Leaving `async with` kills the processes."""

    name: ClassVar[str]

    def __init__(self, directory: Path, model_url: str = "") -> None:
        self.directory = directory
        self.model_url = model_url
        self.log = directory / f"{self.name}.log"
        self.port = 0
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[BaseConnection] = []

    async def __aenter__(self) -> Self:
        self.log.write_bytes(b"")
        try:
            await self.start_processes()
        except BaseException:
            self.kill()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.kill()

    async def start_processes(self) -> None:
        """Start the processes, and return once `self.port` accepts connections."""
        raise NotImplementedError

    async def verify_storage(self) -> None:
        """Check that all acknowledged work is stored. The server is unusable afterwards."""

    def build_environment(self) -> dict[str, str]:
        """Inherit only PATH, so that no proxy, key or setting of the user's affects a contender."""
        return {"PATH": os.environ["PATH"], "HOME": str(self.directory), "LANG": "C.UTF-8"}

    def spawn_process(self, *command: str | Path, **variables: str) -> None:
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                command,
                cwd=self.directory,
                env=self.build_environment() | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(process)

    def spawn_module(self, module: str, *arguments: str) -> None:
        python = (sys.executable, "-m", module)
        self.spawn_process(*python, *arguments, PYTHONPATH=str(ROOT), MODEL_URL=self.model_url)

    async def serve_module(self, module: str) -> None:
        """Run a module that takes its port as its one argument."""
        self.port = find_free_port()
        self.spawn_module(module, str(self.port))
        await self.wait_for_port(self.port)

    async def wait_for_port(self, port: int) -> None:
        async def is_accepting() -> bool:
            self.check_alive()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        await wait_until(is_accepting, f"{self.name} to listen")

    def check_alive(self) -> None:
        for process in self._processes:
            if process.poll() is not None:
                check(False, f"{self.name} exited:\n{self.log.read_text()[-2000:]}")

    async def connect(self, port: int | None = None) -> Connection:
        connection = await Connection().open(port or self.port)
        self._connections.append(connection)
        return connection

    async def subscribe(
        self, path: str, marker: bytes, headers: str = "", port: int = 0
    ) -> Subscriber:
        subscriber = await Subscriber(marker).open(port or self.port)
        self._connections.append(subscriber)
        return await subscriber.subscribe(path, headers)

    def close_connections(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def list_processes(self) -> list[psutil.Process]:
        parents = [psutil.Process(process.pid) for process in self._processes]
        return parents + [child for parent in parents for child in parent.children(recursive=True)]

    def measure_resident_mib(self) -> float:
        return float(sum(process.memory_info().rss for process in self.list_processes()) / MIB)

    def measure_cpu_seconds(self) -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in self.list_processes()))

    async def cpu_percent(self, seconds: float) -> float:
        """Return the first process's CPU usage over the next `seconds`, in percent of one core."""
        process = psutil.Process(self._processes[0].pid)
        process.cpu_percent()
        await asyncio.sleep(seconds)
        return float(process.cpu_percent())

    def kill(self) -> None:
        self._processes = [process for process in self._processes if process.poll() is None]
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        while self._processes:
            self._processes.pop().wait()
        self.close_connections()


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
