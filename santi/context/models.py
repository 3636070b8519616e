"""The provider profiles in use, each with its open client and its learned limits."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import trio

from santi.concurrency.leases import LeaseCounter
from santi.config.holder import SettingsHolder
from santi.config.profiles import get_max_output_tokens, require_usable_profile
from santi.config.settings import Profile, Settings
from santi.context.pricing import Pricing
from santi.providers.protocol import ProviderClient
from santi_estate.errors import InvalidError
from santi_estate.records import souls, strands
from santi_estate.storage.table import Txn

type OpenClient = Callable[[str, Profile], AbstractAsyncContextManager[ProviderClient]]

BYTES_PER_TOKEN = 3.0  # Used until calibration. Low, so that requests are more likely to fit.
MIN_WINDOW_TOKENS = 512
INBOX_SHARE = 0.2  # The maximum share of the budget for one drain of the inbox.
_MAX_LEARNED_WINDOWS = 10_000
_log = logging.getLogger(__name__)


class Model:
    def __init__(self, name: str, profile: Profile, client: ProviderClient) -> None:
        self.name = name
        self.profile = profile
        self.client = client
        self.leases = LeaseCounter()  # A reload retires the model if its profile has changed.
        self.pricing = Pricing(profile)
        self.max_output_tokens = get_max_output_tokens(profile)
        # The size of a request that the provider seems to have silently truncated.
        self.truncated_bytes = 0
        self.max_accepted_bytes = 0  # The estimated size of the largest request it has answered.
        # By strand, so that one wrong or misread error cannot compact every other strand.
        self._learned_windows: dict[str, int] = {}

    def get_window_tokens(self, strand_id: str) -> int:
        return self._learned_windows.get(strand_id, self.profile.context_tokens)

    def get_budget_bytes(self, strand_id: str, bytes_per_token: float = BYTES_PER_TOKEN) -> int:
        """Return the maximum size of a request of the strand."""
        window_tokens = self.get_window_tokens(strand_id)
        tokens = window_tokens - min(self.max_output_tokens, window_tokens // 2)
        budget = int(tokens * bytes_per_token)
        return min(budget, self.profile.bytes or budget)

    def get_inbox_budget_bytes(self, strand_id: str) -> int:
        """Return the maximum size of the inbox items that a turn starts with."""
        return int(self.get_budget_bytes(strand_id) * INBOX_SHARE)

    def learn_window(self, strand_id: str, tokens: int) -> None:
        known_tokens = self._learned_windows.pop(strand_id, self.profile.context_tokens)
        self._learned_windows[strand_id] = min(known_tokens, max(tokens, MIN_WINDOW_TOKENS))
        if len(self._learned_windows) > _MAX_LEARNED_WINDOWS:
            del self._learned_windows[next(iter(self._learned_windows))]


class ModelRegistry:
    def __init__(self, settings: SettingsHolder, open_client: OpenClient) -> None:
        self._open_client = open_client
        self._settings = settings
        self._open_models: dict[str, Model] = {}
        self._open_lock = trio.Lock()
        self._nursery: trio.Nursery

    async def open_default_models(self, nursery: trio.Nursery) -> None:
        """Open the default profile and its fallbacks. Others open when first chosen."""
        self._nursery = nursery
        default = await self.open_model(self._settings.current.provider)
        for name in default.profile.fallback:
            await self.open_model(name)

    def get_profile_name(self, soul: souls.Soul, strand: strands.Strand) -> str:
        return strand.provider or soul.provider or self._settings.current.provider

    def get_sizing_model(self, txn: Txn, strand_id: str) -> Model:
        """Return the strand's model, or the default one if that is not open yet."""
        strand = strands.STRANDS.require(txn, strand_id)
        name = self.get_profile_name(souls.SOULS.require(txn, strand.soul), strand)
        return self._open_models.get(name) or self._open_models[self._settings.current.provider]

    async def open_model(self, name: str) -> Model:
        """Raises `InvalidError` if the profile cannot be used."""
        if name not in self._open_models:
            async with self._open_lock:
                if name not in self._open_models:
                    self._open_models[name] = await self._start_model(self._settings.current, name)
        return self._open_models[name]

    @asynccontextmanager
    async def replace_models(self, settings: Settings) -> AsyncIterator[dict[str, InvalidError]]:
        """Open the changed profiles of `settings`, and use them if the block succeeds.

        Yields the error of each open profile that becomes unusable. Raises `InvalidError` if the
        default profile or one of its fallbacks is unusable. The exit has no checkpoint.
        """
        default = require_usable_profile(settings, settings.provider)
        required_names = [settings.provider, *default.fallback]
        async with self._open_lock:
            models: dict[str, Model] = {}
            errors: dict[str, InvalidError] = {}
            old_models = self._open_models
            try:
                for name in dict.fromkeys([*required_names, *old_models]):
                    try:
                        models[name] = await self._reuse_or_start_model(settings, name)
                    except InvalidError as error:
                        if name in required_names:
                            raise
                        errors[name] = error
                for model in models.values():
                    await model.pricing.loaded.wait()  # Otherwise every turn would wait for it.
                yield errors
                self._open_models = models
            finally:
                for model in (*old_models.values(), *models.values()):
                    if self._open_models.get(model.name) is not model:
                        model.leases.retire()

    async def _reuse_or_start_model(self, settings: Settings, name: str) -> Model:
        model = self._open_models.get(name)
        if model and model.profile == require_usable_profile(settings, name):
            return model
        return await self._start_model(settings, name)

    async def _start_model(self, settings: Settings, name: str) -> Model:
        profile = require_usable_profile(settings, name)
        model: Model = await self._nursery.start(self._keep_client_open, name, profile)
        return model

    async def _keep_client_open(
        self, name: str, profile: Profile, task_status: trio.TaskStatus[Model]
    ) -> None:
        model = None
        try:
            async with self._open_client(name, profile) as client, trio.open_nursery() as nursery:
                model = Model(name, profile, client)
                nursery.start_soon(model.pricing.load_rules)
                task_status.started(model)
                await model.leases.drained.wait()
                nursery.cancel_scope.cancel()
                model.pricing.loaded.set()  # A turn may be waiting for the cancelled lookup.
        except Exception:
            if not (model and model.leases.is_retired):
                raise
            _log.exception("the replaced client of profile %r failed to close", name)
