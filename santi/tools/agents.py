"""The `spawn_agent`, `message_agent` and `stop_agent` tools. Each is one ceremony."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

from msgspec import Meta

from santi.config.holder import SettingsHolder
from santi.config.profiles import require_usable_profile
from santi.config.settings import Agents
from santi.providers.protocol import ToolSpec
from santi.tools.arguments import ToolArguments, build_parameters_schema, parse_arguments
from santi.tools.protocol import DEFERRED_OUTCOME, Invocation, Outcome, Tool, ToolError
from santi.tools.response_schemas import validate_schema
from santi.tools.toolbox import ToolSource
from santi_estate.ceremonies import ownership
from santi_estate.errors import InvalidError, LimitExceededError, UnavailableError
from santi_estate.integrity.committer import Estate
from santi_estate.records import assignments, references, strands, turns
from santi_estate.records.souls import SOULS
from santi_estate.records.strands import STRANDS, Strand
from santi_estate.storage.table import Txn
from santi_estate.values import Origin

_Text = Annotated[str, Meta(pattern=r"\S")]
_Identifier = Annotated[str, Meta(max_length=80)]


class _SpawnArguments(ToolArguments, frozen=True):
    task: _Text
    name: _Identifier | None = None
    soul: _Identifier | None = None
    provider: _Identifier | None = None
    background: bool | None = None
    response_schema: dict[str, Any] | None = None


class _StopArguments(ToolArguments, frozen=True):
    strand: _Identifier


class _MessageArguments(_StopArguments, frozen=True):
    text: _Text
    interrupt: bool | None = None


class SpawnAgentTool:
    kind = "agent"
    spec = ToolSpec(
        "spawn_agent",
        "Give a task to a child agent, which sees only the task, and return its final reply. "
        "Calls in one reply run concurrently. With background, return its strand id at once; "
        "the reply arrives later as a message. Omit soul and provider to use yours.",
        build_parameters_schema(_SpawnArguments),
    )

    def __init__(self, settings: SettingsHolder, is_accepting: Callable[[], bool]) -> None:
        self._settings = settings
        self._is_accepting = is_accepting  # False during a shutdown.

    async def run(self, call: Invocation) -> Callable[[Txn], Outcome]:
        arguments = parse_arguments(call.arguments, _SpawnArguments)
        try:
            schema = await validate_schema(arguments.response_schema)
        except (InvalidError, UnavailableError) as error:
            raise ToolError(f"Not run: {error.message}") from None
        return lambda txn: self.spawn_child(txn, call.origin, call.arguments, schema)

    def spawn_child(
        self,
        txn: Txn,
        origin: Origin,
        raw_arguments: Mapping[str, Any],
        validated_schema: str | None = None,
    ) -> Outcome:
        """Any `ToolError` is raised before the first write."""
        arguments = parse_arguments(raw_arguments, _SpawnArguments)
        owner, limits = STRANDS.require(txn, origin.strand), self._settings.current.agents
        _check_limits(txn, owner, limits)
        soul_id = owner.soul
        allowed_ids = [owner.soul, *references.resolve_soul_names(txn, limits.souls)]
        if arguments.soul:
            with _convert_invalid_error():
                soul_id = references.resolve_soul(txn, arguments.soul, allowed_ids)
        soul = SOULS.get(txn, soul_id) if soul_id in allowed_ids else None
        if soul is None or soul.deleting:
            raise ToolError(
                f"Not run: {soul_id!r} is not a soul that the operator lists in agents.souls. "
                "Omit `soul` to use yours."
            )
        if arguments.provider:
            with _convert_invalid_error():
                require_usable_profile(self._settings.current, arguments.provider)
        child_id = ownership.spawn_child(
            txn,
            origin,
            arguments.task,
            name=" ".join((arguments.name or "").split()) or None,
            soul=soul_id,
            provider=arguments.provider or (owner.provider if soul_id == owner.soul else None),
            is_background=bool(arguments.background),
            response_schema=validated_schema,
            starts_turn=self._can_start_turn(txn),
        )
        if arguments.background:
            return Outcome(assignments.describe_background_child(child_id))
        return DEFERRED_OUTCOME

    def _can_start_turn(self, txn: Txn) -> bool:
        """With fewer running turns than slots, a child need not queue, which saves a commit."""
        slot_count = self._settings.current.turns.provider_calls
        return self._is_accepting() and turns.RUNNING.count(txn) < slot_count


class MessageAgentTool:
    kind = "agent"
    spec = ToolSpec(
        "message_agent",
        "Steer or continue your child agent. interrupt stops its turn first.",
        build_parameters_schema(_MessageArguments),
    )

    def __init__(self, settings: SettingsHolder) -> None:
        self._settings = settings

    async def run(self, call: Invocation) -> Callable[[Txn], Outcome]:
        arguments = parse_arguments(call.arguments, _MessageArguments)

        def message_child(txn: Txn) -> Outcome:
            child = _require_child(txn, call.origin, arguments.strand)
            if not assignments.ASSIGNMENTS.has(txn, child.id):
                owner = STRANDS.require(txn, call.origin.strand)
                _check_limits(txn, owner, self._settings.current.agents)
            try:
                ownership.message_child(
                    txn, child, arguments.text, interrupt=bool(arguments.interrupt)
                )
            except LimitExceededError as error:
                raise ToolError(error.message) from None
            return Outcome(f"Sent. The result of {child.id} will arrive when it finishes.")

        return message_child


class StopAgentTool:
    kind = "agent"
    spec = ToolSpec(
        "stop_agent",
        "Stop your child agent and its descendants.",
        build_parameters_schema(_StopArguments),
    )

    async def run(self, call: Invocation) -> Callable[[Txn], Outcome]:
        arguments = parse_arguments(call.arguments, _StopArguments)

        def stop_child(txn: Txn) -> Outcome:
            child_id = _require_child(txn, call.origin, arguments.strand).id
            was_live = assignments.ASSIGNMENTS.has(txn, child_id)
            ownership.stop_child(txn, child_id)
            return Outcome(f"Stopped {child_id}." if was_live else f"{child_id} was not working.")

        return stop_child


def create_agent_tools(
    settings: SettingsHolder, is_accepting: Callable[[], bool]
) -> tuple[Tool, ...]:
    return SpawnAgentTool(settings, is_accepting), MessageAgentTool(settings), StopAgentTool()


def restrict_to_ancestors(estate: Estate, source: ToolSource) -> ToolSource:
    """Wrap a source that selects by soul, so that a child gets only what its ancestors get."""

    def list_tools(strand: Strand, declared: Mapping[str, str]) -> Iterable[Tool]:
        if strand.owner is None:
            return source(strand, declared)
        tools = list(source(strand, declared))
        with estate.read() as txn:
            ancestors = strands.list_ancestors(txn, strand) if tools else []
        for ancestor in ancestors:
            names = {tool.spec.name for tool in source(ancestor, declared)}
            tools = [tool for tool in tools if tool.spec.name in names]
        return tools

    return list_tools


def _require_child(txn: Txn, origin: Origin, strand_id: str) -> Strand:
    child_ids = (child_id for child_id, _ in strands.CHILDREN.scan(txn, origin.strand))
    with _convert_invalid_error():
        child = STRANDS.get(txn, references.resolve_strand(txn, strand_id, child_ids))
    if child is None or child.owner is None or child.owner.strand != origin.strand:
        raise ToolError(
            f"Not run: {strand_id!r} is not your child. Use a strand id that spawn_agent returned."
        )
    return child


@contextmanager
def _convert_invalid_error() -> Iterator[None]:
    try:
        yield
    except InvalidError as error:
        raise ToolError(f"Not run: {error.message}") from None


def _check_limits(txn: Txn, owner: Strand, limits: Agents) -> None:
    """Raise `ToolError` if `owner` may not have one more working child."""
    lineage = [owner, *strands.list_ancestors(txn, owner)]
    for name, count in (
        ("max_depth", len(lineage) - 1),
        ("max_children", assignments.get_live_counts(txn, owner.id).children),
        ("max_descendants", assignments.get_live_counts(txn, lineage[-1].id).descendants),
    ):
        if count >= (limit := getattr(limits, name)):
            raise ToolError(
                f"Not run: the limit agents.{name}={limit} is reached. Do the task yourself"
                + ("." if name == "max_depth" else ", or wait for an agent to finish.")
            )
