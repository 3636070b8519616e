"""Constructs the components of a server. `boot.py` runs them."""

import os
import resource
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial

from santi.concurrency.notifier import KeyedNotifier
from santi.concurrency.pacing import is_under_high_load
from santi.config.holder import SettingsHolder
from santi.config.settings import Settings
from santi.config.source import SettingsSource
from santi.context.budget import ContextInspector
from santi.context.cache import ContextCache
from santi.context.models import ModelRegistry, OpenClient
from santi.context.prompt import PromptBuilder
from santi.context.request_prefix import PrefixBuilder
from santi.files.objects import ObjectStore
from santi.files.workspaces import Workspaces
from santi.hooks import ServerHooks
from santi.jobs.service import JobService
from santi.jobs.watching import WallClockTimer
from santi.mail.calls import MailDependencies
from santi.mail.long_polls import LongPolls
from santi.mail.service import MailService, build_wake_limits
from santi.mail.tools import MailTools
from santi.maintenance import retention
from santi.maintenance.reload import Reloader
from santi.maintenance.restore import BootCursor
from santi.maintenance.soul_removal import SoulRemover
from santi.maintenance.strand_removal import StrandRemover
from santi.monitoring.alerts import Alerts
from santi.monitoring.metrics import Metrics
from santi.providers import registry
from santi.sandbox.service import SandboxService
from santi.schedules.scheduler import run_schedules
from santi.search.service import SearchService
from santi.security.agent_tokens import AgentTokens
from santi.security.operator_key import OperatorKey
from santi.security.secrets import add_stored_secrets, collect_secrets
from santi.streams.events import Events
from santi.streams.hub import Hub
from santi.subscriptions import register_listeners
from santi.tools.agents import create_agent_tools, restrict_to_ancestors
from santi.tools.files.access import FileAccess
from santi.tools.files.tools import FileTools
from santi.tools.mcp.servers import McpServers
from santi.tools.protocol import Tool
from santi.tools.shell import ShellTool, build_api_variables
from santi.tools.toolbox import ToolRegistry
from santi.turns.batch_throttle import BatchThrottle
from santi.turns.commands import TurnCommands
from santi.turns.context_builder import ContextBuilder
from santi.turns.loop import TurnLoop
from santi.turns.model_caller import ModelCaller
from santi.turns.request_sender import RequestSender
from santi.turns.round_runner import RoundRunner
from santi.turns.scheduler import TurnScheduler
from santi.turns.slots import SlotPool
from santi.turns.tool_calls import ToolCallRunner
from santi.turns.waits import TurnWaiter
from santi_estate.integrity import custody
from santi_estate.integrity.committer import CommitOptions, Estate
from santi_estate.integrity.store import Store
from santi_estate.mail.watchers import Watchers
from santi_estate.records.souls import SandboxMode
from santi_estate.values import Origin

_COMMIT_OPTIONS = CommitOptions(is_under_load=is_under_high_load)


class Runtime:
    """A reload reads `source`. The other keyword arguments are replaced in a simulation."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        api_url: str,
        *,
        source: SettingsSource | None = None,
        open_client: OpenClient = registry.open_client,
        create_shell_tool: Callable[..., Tool] = ShellTool,
        commit_options: CommitOptions = _COMMIT_OPTIONS,
    ) -> None:
        sudo = custody.verify_custody(store, settings.paths.sudo)
        self.settings_holder = holder = SettingsHolder(settings)
        self.api_url = api_url
        self.agent_tokens = AgentTokens(sudo)
        holds = LongPolls()
        watchers = Watchers(holder.derive(build_wake_limits), holds.by_address)
        self.boot_cursor = BootCursor()
        self.estate = Estate(store, ServerHooks(holder, watchers, self.boot_cursor), commit_options)
        self.is_copy = store.is_copy
        self.workspaces = Workspaces(settings.paths)
        self.sandbox = SandboxService(settings)
        self.objects = ObjectStore(settings.paths.runtime_root)
        self.secrets = collect_secrets(settings, os.environ)
        self.secrets.add(sudo)
        with self.estate.read() as txn:
            add_stored_secrets(self.secrets, txn, os.environ)
        self.operator_key = OperatorKey(self.estate, sudo, self.secrets)

        # Half of the descriptors stay free for requests, provider calls and shells.
        self.hub = Hub(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        self.events = Events(self.estate, self.hub)
        self.metrics = Metrics(self.estate, self.hub)
        self.notifier = KeyedNotifier()

        self.jobs = JobService(
            self.estate,
            holder,
            self.workspaces,
            self.secrets,
            self.sandbox,
            api_url,
            self.agent_tokens,
        )
        self.search = SearchService(self.estate, settings.home / "search")
        self.mail = MailService(
            MailDependencies(self.estate, watchers, holds, self.search, settings.paths.database)
        )
        self._get_api_variables = lru_cache(1)(
            partial(build_api_variables, api_url, require_key=settings.listen.require_key)
        )
        get_shell_tool = holder.derive(
            partial(
                create_shell_tool,
                workspaces=self.workspaces,
                objects=self.objects,
                secrets=self.secrets,
                sandbox=self.sandbox,
                reserved=self._build_shell_credentials,
            )
        )
        agent_tools = create_agent_tools(holder, lambda: self.scheduler.is_accepting)
        self.file_access = FileAccess(self.sandbox, self.workspaces)
        file_tools = FileTools(holder, self.file_access, self.secrets).tools
        mail_tools = MailTools(self.mail, holder, self.objects, self.secrets)
        mcp = McpServers(holder, self.estate, self.objects, self.secrets, self.sandbox)
        self.toolbox = ToolRegistry(
            [
                lambda *_: (get_shell_tool(), *file_tools),
                lambda *_: agent_tools if holder.current.agents.max_depth else (),
                mail_tools.offer,
                restrict_to_ancestors(self.estate, mcp.list_tools),
            ],
            mcp.list_startup_events,
        )
        self.models = ModelRegistry(holder, open_client)
        prompts = PromptBuilder(self.workspaces, settings.paths.runtime_root, self.sandbox.policies)
        prefixes = PrefixBuilder(self.estate, prompts, self.toolbox, self.events, self.secrets)
        contexts = ContextCache()
        self.context_inspector = ContextInspector(
            self.estate,
            self.models,
            prefixes,
            lambda strand: (
                turn.strand_context
                if (turn := self.scheduler.running_turns.get(strand.turn or ""))
                else contexts.get(strand.id)
            ),
        )
        self.scheduler = self._build_scheduler(prefixes, contexts)
        self.batch_throttle = BatchThrottle(self.estate)
        self.turn_commands = TurnCommands(self.estate, self.notifier, self.models, self.scheduler)

        self.reloader = Reloader(
            source=source,
            holder=holder,
            estate=self.estate,
            secrets=self.secrets,
            policies=self.sandbox.policies,
            models=self.models,
            mcp=mcp,
            scheduler=self.scheduler,
        )
        self.remover = StrandRemover(self.estate, self.workspaces, self.objects)
        self.soul_remover = SoulRemover(
            self.estate,
            self.workspaces,
            self.objects,
            self.sandbox.policies,
            self.search.transcripts,
        )
        alerts = Alerts(self.estate, holder)
        schedule_alarm = WallClockTimer()
        register_listeners(
            self.estate,
            alerts=alerts,
            batch_throttle=self.batch_throttle,
            contexts=contexts,
            scheduler=self.scheduler,
            events=self.events,
            holds=holds,
            hub=self.hub,
            jobs=self.jobs,
            mail=self.mail,
            metrics=self.metrics,
            notifier=self.notifier,
            remover=self.remover,
            schedule_alarm=schedule_alarm,
            search=self.search,
            secrets=self.secrets,
        )

        # Each runs for the runtime's life, and reports through `task_status` when it is ready.
        self.workers: list[Callable[..., Awaitable[object]]] = [
            self.scheduler.run,
            contexts.run,
            self.sandbox.expire_rulesets,
            partial(self.jobs.run, self.is_copy),
            partial(run_schedules, self.estate, schedule_alarm),
            self.mail.run,
            self.search.run,
            mcp.run,
            self.metrics.run,
            self.remover.run,
            self.soul_remover.run,
            partial(retention.run_retention, self.estate, self.objects, holder),
            alerts.run,
        ]

    @property
    def settings(self) -> Settings:
        return self.settings_holder.current

    def _build_shell_credentials(self, origin: Origin, mode: SandboxMode) -> dict[str, str]:
        """`mode` is the call's effective one, which is "off" for an approved escalation."""
        if mode == "isolated":
            return {}
        variables = self._get_api_variables(
            self.operator_key.value
        ) | self.jobs.issue_capability_variables(origin)
        if mode == "workspace":
            variables["SANTI_API_KEY"] = self.agent_tokens.issue_token(origin.effect)
        return variables

    def _build_scheduler(self, prefixes: PrefixBuilder, contexts: ContextCache) -> TurnScheduler:
        holder, estate, secrets = self.settings_holder, self.estate, self.secrets
        waiter = TurnWaiter(estate, self.notifier)
        sender = RequestSender(self.events, secrets, self.metrics.observe_first_token)
        builder = ContextBuilder(holder, estate, prefixes, sender, waiter, self.events, secrets)
        model_caller = ModelCaller(estate, self.models, builder, sender, waiter, secrets)
        call_runner = ToolCallRunner(estate, self.toolbox, waiter, self.events, secrets)
        tool_runner = RoundRunner(estate, call_runner, waiter, self.events, secrets)
        loop = TurnLoop(holder, estate, model_caller, tool_runner, self.toolbox, contexts, secrets)
        slots = SlotPool(self.settings.turns.provider_calls)
        return TurnScheduler(estate, self.models, slots, loop)
