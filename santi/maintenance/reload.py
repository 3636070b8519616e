"""Applies a changed config file and `.env` to a running server, completely or not at all."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import trio
from msgspec import Struct

from santi.config.holder import SettingsHolder
from santi.config.settings import DERIVED_FIELDS, Settings
from santi.config.source import Candidate, SettingsSource
from santi.context.models import ModelRegistry
from santi.processes.environment import ALLOWLIST
from santi.sandbox.policy_builder import PolicyBuilder
from santi.security.secrets import Secrets, add_stored_secrets, collect_secrets
from santi.tools.mcp.servers import McpServers, require_mcp_sdk
from santi.turns.scheduler import TurnScheduler
from santi_estate.errors import InvalidError, SantiError, UnavailableError
from santi_estate.integrity.committer import Estate
from santi_estate.integrity.witness import ROOT_VARIABLE
from santi_estate.records.souls import SOULS
from santi_estate.records.strands import STRANDS

# Sandbox policies, open connection pools and the witness were derived from these.
_FIXED_VARIABLES = ("SANTI_HOME", "SANTI_CONFIG", ROOT_VARIABLE, *ALLOWLIST)
_log = logging.getLogger(__name__)


class ReloadResult(Struct):
    changed: list[str]
    restart_required: list[str]


@dataclass(kw_only=True)
class Reloader:
    source: SettingsSource | None  # None if the runtime's settings were not read from files.
    holder: SettingsHolder
    estate: Estate
    secrets: Secrets
    policies: PolicyBuilder
    models: ModelRegistry
    mcp: McpServers
    scheduler: TurnScheduler
    _lock: trio.Lock = field(default_factory=trio.Lock, init=False)

    async def reload_settings(self) -> ReloadResult:
        """Log the outcome. After a `SantiError` or a cancellation, no setting has changed."""
        try:
            async with self._lock:
                result = await self._load_and_apply()
        except SantiError as error:
            message = self.secrets.mask(f"The settings were not reloaded: {error}")
            _log.error("%s", message)
            raise type(error)(message) from None
        _log.info("Reloaded the settings. Changed: %s.", ", ".join(result.changed) or "nothing")
        if result.restart_required:
            _log.warning("Restart the server to apply %s.", ", ".join(result.restart_required))
        return result

    async def _load_and_apply(self) -> ReloadResult:
        if self.source is None or not self.scheduler.is_accepting:
            raise UnavailableError("the server is stopping, or has no config file to read.")
        current = self.holder.current
        candidate = await trio.to_thread.run_sync(
            self.source.load_candidate, current, _FIXED_VARIABLES, abandon_on_cancel=True
        )
        settings = candidate.settings
        # First, since the error of a rejected reload may quote one.
        self.secrets.values |= collect_secrets(settings, candidate.environ).values
        require_mcp_sdk(settings)
        async with self.models.replace_models(settings) as profile_errors:
            # No checkpoint from here on, so that no task observes a partial reload.
            self._check_running_turns(settings, profile_errors)
            changed = [*_list_changed_keys(current, settings), *_list_changed_variables(candidate)]
            self._apply_candidate(candidate)
        return ReloadResult(changed, candidate.restart_required)

    def _check_running_turns(self, settings: Settings, errors: dict[str, InvalidError]) -> None:
        """Raise `InvalidError` if `settings` would fail the next round of a running turn."""
        with self.estate.read() as txn:
            for turn in self.scheduler.running_turns.values():
                if (strand := STRANDS.get(txn, turn.record.strand)) is None:
                    continue
                name = strand.provider or SOULS.require(txn, strand.soul).provider or ""
                profile = settings.providers.get(name)
                if unusable := errors.keys() & {name, *(profile.fallback if profile else ())}:
                    raise InvalidError(
                        f"{errors[min(unusable)]}. A running turn needs that profile: wait for it "
                        f"to end, or run santi strand set {strand.id} --provider NAME"
                    )

    def _apply_candidate(self, candidate: Candidate) -> None:
        settings = candidate.settings
        with self.estate.read() as txn:
            add_stored_secrets(self.secrets, txn, candidate.environ)
        self.policies.deny_private_paths(settings)
        for name in _list_changed_variables(candidate):
            if name in candidate.environ:
                os.environ[name] = candidate.environ[name]
            else:
                del os.environ[name]
        self.holder.swap_settings(settings)
        self.scheduler.slots.set_capacity(settings.turns.provider_calls)
        self.mcp.apply_settings(settings)


def _list_changed_variables(candidate: Candidate) -> list[str]:
    return sorted({name for name, _ in candidate.environ.items() ^ dict(os.environ).items()})


def _list_changed_keys(old: object, new: object, prefix: str = "") -> Iterator[str]:
    """Yield the dotted names of the differences. Values are omitted, as they may be secrets."""
    if isinstance(old, Struct) and isinstance(new, Struct):
        for name in old.__struct_fields__:
            if prefix or name not in DERIVED_FIELDS:
                old_value, new_value = getattr(old, name), getattr(new, name)
                yield from _list_changed_keys(old_value, new_value, f"{prefix}{name}.")
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _list_changed_keys(old.get(name), new.get(name), f"{prefix}{name}.")
    elif old != new:
        yield prefix.removesuffix(".")
