"""Supervises one MCP server: connects, checks its health, and reconnects if it exits or hangs."""

import math
from typing import Any, NoReturn

import trio

from santi.concurrency.leases import LeaseCounter
from santi.config.settings import McpServer, Settings
from santi.providers.protocol import ToolSpec
from santi.sandbox.service import SandboxService
from santi.security.secrets import Secrets
from santi.tools.mcp.protocol import Connection, McpConnectionError, McpResult, format_error
from santi_estate.errors import Scope
from santi_estate.integrity.committer import Estate
from santi_estate.records import incidents
from santi_estate.records.references import resolve_soul_names
lazy from santi.tools.mcp import sdk

UNAVAILABLE = incidents.Cause("mcp.server.unavailable", "unavailable")

_MIN_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 60
_MIN_START_TIMEOUT_SECONDS = 60  # A package runner may have to download the server first.
_PROBE_SECONDS = 5
_POLL_SECONDS = 0.02


class McpSupervisor:
    def __init__(
        self,
        name: str,
        settings: Settings,
        estate: Estate,
        secrets: Secrets,
        sandbox: SandboxService,
    ) -> None:
        self.name = name
        self.settings = settings
        self.leases = LeaseCounter()
        self.specs: list[ToolSpec] = []  # Replaced only when they differ.
        # Set once the first start has succeeded, failed or exceeded `wait_seconds`.
        self.start_attempted = trio.Event()
        self._estate, self._secrets = estate, secrets
        self._start_ended = trio.Event()  # As `start_attempted`, without the limit.
        self._stopped = trio.Event()
        self._predecessor_stopped: trio.Event | None = None
        self._sandbox = sandbox
        self._scope = Scope("mcp", name)
        self._connection: Connection | None = None
        self._error_message = "it is still starting"
        self._active_call_count = 0
        self._probe_requested = trio.Event()
        self._backoff_seconds = _MIN_BACKOFF_SECONDS

    @property
    def server(self) -> McpServer:
        return self.settings.mcp[self.name]

    def take_over(self, predecessor: McpSupervisor) -> None:
        """Offer the tools of `predecessor` until this server has listed its own."""
        self.specs = list(predecessor.specs)
        # If no tool is known, new turns wait for this start as they do for a first one.
        if self.specs or not predecessor.start_attempted.is_set():
            self.start_attempted = predecessor.start_attempted
        # Two processes may conflict over a port or a lock, so only active calls cause an overlap.
        if not predecessor.leases.count:
            self._predecessor_stopped = predecessor._stopped

    def is_enabled_for(self, soul_id: str) -> bool:
        if soul_id in self.server.souls or "*" in self.server.souls:
            return True
        with self._estate.read() as txn:
            return soul_id in resolve_soul_names(txn, self.server.souls)

    async def run(self) -> None:
        """Return once the supervisor is retired, its calls have ended and its server has exited."""
        if self._predecessor_stopped is not None:
            await self._predecessor_stopped.wait()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._enforce_startup_wait)
            nursery.start_soon(self._connect_repeatedly)
            await self.leases.drained.wait()
            nursery.cancel_scope.cancel()
        self._stopped.set()

    async def _connect_repeatedly(self) -> NoReturn:
        while True:
            try:
                await self._connect_and_watch()
            except* Exception as group:
                self._error_message = self._secrets.mask(format_error(group))
            self.start_attempted.set()
            self._start_ended.set()
            await self._report_incident()
            await trio.sleep(self._backoff_seconds)
            self._backoff_seconds = min(self._backoff_seconds * 2, _MAX_BACKOFF_SECONDS)

    async def wait_for_connection(self) -> Connection:
        """Return a usable connection, waiting briefly for one. Raises `McpConnectionError`."""
        if self.specs:  # After a reload, calls wait for the replacement's first start.
            await self._start_ended.wait()
        with trio.move_on_after(max(self.server.wait_seconds, _PROBE_SECONDS)):
            while True:
                connection = self._connection
                if connection is None:
                    await trio.sleep(_POLL_SECONDS)
                elif self.server.command or await self._probe_connection(connection):
                    return connection
        self._probe_requested.set()
        raise McpConnectionError("it does not answer" if self._connection else self._error_message)

    async def call_tool(
        self, connection: Connection, tool: str, arguments: dict[str, Any]
    ) -> McpResult:
        """Raises `McpConnectionError` if no response arrives within `timeout_seconds`."""
        self._active_call_count += 1
        try:
            with trio.move_on_after(self.server.timeout_seconds):
                result = await connection.call_tool(tool, arguments)
                self._backoff_seconds = _MIN_BACKOFF_SECONDS
                return result
            error_message = f"a call had no answer in {self.server.timeout_seconds:g} s"
            # A restart would fail other strands' calls, so with any active it is only probed.
            if self._active_call_count == 1:
                self._invalidate_connection(connection, error_message)
            raise McpConnectionError(error_message)
        except BaseException:
            self._probe_requested.set()
            raise
        finally:
            self._active_call_count -= 1

    async def _connect_and_watch(self) -> NoReturn:
        start_seconds = max(self.server.timeout_seconds, _MIN_START_TIMEOUT_SECONDS)
        with trio.move_on_after(start_seconds) as start_scope:
            async with sdk.open_connection(
                self.name,
                self.settings,
                self._estate,
                self._secrets,
                self._sandbox,
                lambda: self._probe_requested.set(),
            ) as connection:
                self._probe_requested = trio.Event()
                self._update_specs(await connection.list_tools())
                start_scope.deadline = math.inf
                try:
                    self._connection = connection
                    self.start_attempted.set()
                    self._start_ended.set()
                    await self._estate.commit_with_retry(
                        incidents.resolve_incident, UNAVAILABLE, self._scope, "start"
                    )
                    await self._monitor_connection(connection)
                finally:
                    self._connection = None
        raise McpConnectionError(f"it did not start in {start_seconds:g} s")

    async def _monitor_connection(self, connection: Connection) -> NoReturn:
        """List the tools on each probe request, which detects both a hang and a changed list."""
        connected_time = trio.current_time()
        try:
            while True:
                await self._probe_requested.wait()
                self._probe_requested = trio.Event()
                if self._connection is not connection:
                    raise McpConnectionError(self._error_message)
                timeout_seconds = (
                    self.server.timeout_seconds if self._active_call_count else _PROBE_SECONDS
                )
                with trio.move_on_after(timeout_seconds) as probe:
                    self._update_specs(await connection.list_tools())
                if probe.cancelled_caught:
                    raise McpConnectionError("it stopped answering")
        finally:
            if trio.current_time() - connected_time > _MAX_BACKOFF_SECONDS:
                self._backoff_seconds = _MIN_BACKOFF_SECONDS

    async def _probe_connection(self, connection: Connection) -> bool:
        """Detect a lost remote server or session before dispatch makes the call `unknown`."""
        try:
            self._update_specs(await connection.list_tools())
        except McpConnectionError as error:
            if (
                self._active_call_count
            ):  # The active calls may still get responses on this connection.
                raise
            self._invalidate_connection(connection, self._secrets.mask(str(error)))
        return self._connection is connection

    def _invalidate_connection(self, connection: Connection, error_message: str) -> None:
        if self._connection is connection:
            self._connection, self._error_message = None, error_message
            self._probe_requested.set()

    def _update_specs(self, specs: list[ToolSpec]) -> None:
        # A provider rejects the whole request if it has a duplicate tool name.
        ordered = sorted({spec.name: spec for spec in specs}.values(), key=lambda spec: spec.name)
        if ordered != self.specs:
            self.specs = ordered

    async def _enforce_startup_wait(self) -> None:
        with trio.move_on_after(self.server.wait_seconds):
            await self.start_attempted.wait()
        if not self.start_attempted.is_set():
            self.start_attempted.set()
            await self._report_incident()

    async def _report_incident(self) -> None:
        if self.leases.is_retired:
            return
        message = f"The tools of the MCP server {self.name} cannot be used: {self._error_message}."
        remedy = f"santi keeps trying. If it lasts, check [mcp.{self.name}] and reload"
        await self._estate.commit_with_retry(
            incidents.report_incident, UNAVAILABLE, self._scope, message, remedy
        )
