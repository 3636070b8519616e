"""Reports the size of a strand's next request against its token budget."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from santi.context.models import Model, ModelRegistry
from santi.context.request_prefix import PrefixBuilder
from santi.context.strand_context import StrandContext
from santi_estate.ceremonies.turn_completion import OVER_BUDGET
from santi_estate.errors import Scope
from santi_estate.integrity.committer import Estate
from santi_estate.records import compacts, incidents, souls, strands


class Estimate(Struct, kw_only=True):
    """In bytes, as the provider's adapter encodes them, with an image sized by its dimensions."""

    estimator: str = "provider_json_bytes_v1"
    items: int
    input: int
    instructions: int
    tools: int
    total: int


class Budget(Struct):
    bytes: int
    source: str
    window_tokens: int


class BudgetReport(Struct):
    strand: str
    estimate: Estimate
    budget: Budget
    incident: incidents.Incident | None
    provider: str
    model: str
    used_tokens: int


class ContextInspector:
    """Builds a strand's request outside a turn, without sending it.

    `find_context` returns the context that the strand's turns use, which holds their calibration.
    """

    def __init__(
        self,
        estate: Estate,
        models: ModelRegistry,
        prefixes: PrefixBuilder,
        find_context: Callable[[strands.Strand], StrandContext | None],
    ) -> None:
        self._estate = estate
        self._models = models
        self._prefixes = prefixes
        self._find_context = find_context

    async def build_system_prompt(self, strand_id: str) -> str:
        model = await self._open_strand_model(strand_id)
        return self._prefixes.build_prefix(strand_id, model).current_prompt

    async def build_budget_report(
        self, strand_id: str, active_compacts: Sequence[compacts.Compact] | None = None
    ) -> BudgetReport:
        """`active_compacts` replaces the strand's stored compacts, for a dry run."""
        model = await self._open_strand_model(strand_id)
        prefix = self._prefixes.build_prefix(strand_id, model)
        context = StrandContext(model, strand_id)
        await context.load_history(self._estate, prefix.strand, active_compacts)
        estimate = Estimate(
            items=len(context.items),
            input=context.size_bytes,
            instructions=prefix.size_bytes - prefix.tool_set.size_bytes,
            tools=prefix.tool_set.size_bytes,
            total=prefix.size_bytes + context.size_bytes,
        )
        key = "bytes" if context.budget_bytes == model.profile.bytes else "context_tokens"
        source = f"providers.{model.name}.{key}"
        budget = Budget(context.budget_bytes, source, context.window_tokens)
        with self._estate.read() as txn:
            incident = incidents.find_active_incident(txn, OVER_BUDGET, Scope("strand", strand_id))
        calibrated = self._find_context(prefix.strand)
        if calibrated is None or calibrated.model is not model:
            calibrated = context
        used_tokens = round(estimate.total / calibrated.bytes_per_token)
        return BudgetReport(
            strand_id, estimate, budget, incident, model.name, model.profile.model, used_tokens
        )

    async def _open_strand_model(self, strand_id: str) -> Model:
        with self._estate.read() as txn:
            strand = strands.STRANDS.require(txn, strand_id)
            name = self._models.get_profile_name(souls.SOULS.require(txn, strand.soul), strand)
        return await self._models.open_model(name)
