"""Every configured MCP server, as a source of tools."""

import importlib.util
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

import trio

from santi.config.holder import SettingsHolder
from santi.config.mcp import EMBEDDED_REFERENCE, resolve_headers
from santi.config.settings import McpServer, Settings
from santi.files.objects import ObjectStore
from santi.processes.identity import (
    is_alive,
)
from santi.processes.sessions import (
    terminate_orphaned_sessions,
)
from santi.sandbox.service import SandboxService
from santi.security.secrets import Secrets
from santi.tools.mcp.connection import UNAVAILABLE, McpSupervisor
from santi.tools.mcp.tool import McpTool, ResultFormatter
from santi_estate.errors import InvalidError, Scope
from santi_estate.integrity.committer import Estate
from santi_estate.records import incidents
from santi_estate.records.mcp_processes import MCP_PROCESSES
from santi_estate.records.strands import Strand
from santi_estate.storage.table import SEPARATOR, Txn


def require_mcp_sdk(settings: Settings) -> None:
    if settings.mcp and importlib.util.find_spec("mcp") is None:
        raise InvalidError(
            f"[mcp.{min(settings.mcp)}] needs the MCP SDK, which is not installed. "
            "Install santi with its extra (pip install 'santi[mcp]'), or remove that table."
        )


class McpServers:
    def __init__(
        self,
        holder: SettingsHolder,
        estate: Estate,
        objects: ObjectStore,
        secrets: Secrets,
        sandbox: SandboxService,
    ) -> None:
        require_mcp_sdk(holder.current)
        self._holder, self._estate, self._secrets, self._sandbox = holder, estate, secrets, sandbox
        self._formatter = ResultFormatter(holder, objects, secrets)
        self._supervisors: dict[str, McpSupervisor] = {}
        self._launch_parameters: dict[str, object] = {}
        self._unstarted: list[McpSupervisor] = []
        self._tools: dict[str, tuple[object, list[McpTool]]] = {}
        self.apply_settings(holder.current)

    def apply_settings(self, settings: Settings) -> None:
        """Replace each server whose process or connection would differ. Active calls continue."""
        previous, self._supervisors = self._supervisors, {}
        for name in sorted(settings.mcp):
            supervisor = old = previous.pop(name, None)
            parameters = self._build_launch_parameters(name, settings.mcp[name])
            if supervisor is None or parameters != self._launch_parameters[name]:
                supervisor = McpSupervisor(
                    name, settings, self._estate, self._secrets, self._sandbox
                )
                self._unstarted.append(supervisor)
                if old:
                    supervisor.take_over(old)
                    old.leases.retire()
            supervisor.settings = settings
            self._supervisors[name], self._launch_parameters[name] = supervisor, parameters
        for removed in previous.values():
            removed.start_attempted.set()
            removed.leases.retire()

    def list_tools(self, strand: Strand, declared: Mapping[str, str]) -> Iterator[McpTool]:
        """Yield the strand's tools, even of unavailable servers, to keep the prompt prefix."""
        for name, supervisor in self._supervisors.items():
            if supervisor.is_enabled_for(strand.soul):
                if name not in self._tools or self._tools[name][0] is not supervisor.specs:
                    tools = [
                        McpTool(supervisor, spec, self._formatter) for spec in supervisor.specs
                    ]
                    self._tools[name] = (supervisor.specs, tools)
                yield from self._tools[name][1]

    def list_startup_events(self, soul_id: str) -> list[trio.Event]:
        supervisors = self._supervisors.values()
        return [
            supervisor.start_attempted
            for supervisor in supervisors
            if supervisor.is_enabled_for(soul_id) and not supervisor.start_attempted.is_set()
        ]

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Supervise the servers without delaying boot. Cancellation terminates every child."""
        task_status.started()
        await self._clean_up_previous_run()
        async with trio.open_nursery() as nursery:
            while True:
                snapshot = self._holder.current
                if self._unstarted:
                    # The SDK is slow to import. A supervisor's incident reports an import error.
                    with suppress(ImportError):
                        await trio.to_thread.run_sync(
                            importlib.import_module, "santi.tools.mcp.sdk", abandon_on_cancel=True
                        )
                while self._unstarted:
                    nursery.start_soon(self._run_supervisor, self._unstarted.pop(0))
                await self._holder.wait_for_swap(snapshot)

    async def _run_supervisor(self, supervisor: McpSupervisor) -> None:
        await supervisor.run()
        if supervisor.name not in self._supervisors:
            await self._estate.commit_with_retry(_delete_server_state, supervisor.name)

    def _build_launch_parameters(self, name: str, server: McpServer) -> object:
        if server.url:
            return server.url, resolve_headers(server, os.environ)
        references = EMBEDDED_REFERENCE.findall(" ".join(server.environment.values()))
        values = [os.environ.get(variable) for variable in references]
        policy = self._sandbox.policies.build_mcp_policy(name)
        return server.command, server.args, server.environment, values, policy

    async def _clean_up_previous_run(self) -> None:
        with self._estate.read() as txn:
            recorded = dict(MCP_PROCESSES.scan(txn))
            names_with_incidents = {
                key.partition(SEPARATOR)[0] for key, _ in incidents.ACTIVE.scan(txn, "mcp")
            }
        await terminate_orphaned_sessions(
            each.child for each in recorded.values() if not is_alive(each.parent)
        )
        for name in (recorded.keys() | names_with_incidents) - self._supervisors.keys():
            await self._estate.commit_with_retry(_delete_server_state, name)


def _delete_server_state(txn: Txn, name: str) -> None:
    MCP_PROCESSES.delete(txn, name)
    incidents.resolve_incident(txn, UNAVAILABLE, Scope("mcp", name), "removed")
