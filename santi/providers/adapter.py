"""Base classes of the HTTP adapters: request assembly, and conversion of a reply to events."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from typing import Any, Literal

from santi.config.settings import Profile
from santi.providers import codec
from santi.providers.delta_merger import DeltaMerger
from santi.providers.inline_reasoning import InlineReasoningParser, split_unopened_reasoning
from santi.providers.protocol import (
    AssistantItem,
    Call,
    Emit,
    End,
    ProviderError,
    Request,
    Reset,
    Text,
    Thinking,
    ToolSpec,
    Trouble,
    Usage,
)
from santi.providers.transport import Transport
from santi_estate.errors import InvalidError
from santi_estate.values import ImagePart, Replay

FinishReason = Literal["stop", "length", "filtered"]

PROGRESS_EVENT = Thinking("")
_MAX_CACHED_PREFIXES = 32
_COMPARED_CHARACTERS = 32
_MAX_TOKENS = 2**32
_MAX_COST_USD = 1_000_000
_MAX_ID_LENGTH = 40  # OpenAI's limit on chat completions, the lowest in common use.
_INVALID_NAME_CHARACTER = re.compile(r"[^a-zA-Z0-9_-]")


class Adapter:
    """A client whose request body is a cached JSON prefix, followed by the history items."""

    def __init__(self, name: str, profile: Profile, base_url: str, route: str) -> None:
        if not profile.model:
            raise build_missing_setting_error(
                name, "model", "the name of one of the provider's models"
            )
        self.profile = profile
        api_key = (profile.api_key or "").strip()
        headers = self.build_headers(api_key)
        self.transport = Transport(name, base_url, route, headers, api_key, profile.headers)
        self.issuer = _hash_text(f"{profile.kind} {base_url.rstrip('/')} {profile.model}")
        self.prefix_cache: dict[str, tuple[Sequence[ToolSpec], bytes]] = {}

    def build_headers(self, api_key: str) -> dict[str, str]:
        """Return the vendor's headers for every request. `api_key` is empty if none is set."""
        raise NotImplementedError

    async def list_models(self) -> list[str]:
        """Return the ids of the server's models, or an empty list if it does not provide them."""
        raise NotImplementedError

    def build_request_prefix(self, request: Request) -> dict[str, Any]:
        """Return the body without the history, which is appended to the list in its last field."""
        raise NotImplementedError

    def encode_request_prefix(self, request: Request) -> bytes:
        """Return the cached JSON of `build_request_prefix`, with its last list left open."""
        tools = tuple(request.tools)
        cached = self.prefix_cache.get(request.instructions)
        if cached is None or cached[0] != tools:
            if len(self.prefix_cache) >= _MAX_CACHED_PREFIXES:
                del self.prefix_cache[next(iter(self.prefix_cache))]
            fields = self.build_request_prefix(request)
            history_field, history = fields.popitem()
            fields = _merge_fields(fields, self.profile.extra_body) | {history_field: history}
            cached = tools, codec.encode_json(fields).removesuffix(b"]}")
            self.prefix_cache[request.instructions] = cached
        return cached[1]

    def encode_request(self, request: Request) -> bytes:
        # Attach the prefix and suffix to the outer items, so that the history is copied only once.
        items = [self.encode_request_prefix(request), *filter(None, request.items)]
        if items[0].endswith(b"["):
            items[:2] = [b"".join(items[:2])]
        items[-1] += b"]}"
        return b",".join(items)

    def get_replay_data(self, item: AssistantItem) -> bytes | None:
        return item.replay.data if item.replay and item.replay.issuer == self.issuer else None

    async def upkeep(self) -> None:
        await self.transport.pool.close_expired_connections()

    async def aclose(self) -> None:
        await self.transport.pool.aclose()


class ReplyReader:
    """Emits one reply's deltas as they arrive, and its calls only once the reply is complete."""

    def __init__(self, adapter: Adapter, emit: Emit) -> None:
        self.linger_seconds: float | None = None
        self.adapter = adapter
        self.merger = DeltaMerger(emit)
        self.emit = self.merger.add_event
        self.usage: Usage | None = None
        self.response: str | None = None
        self.reason: FinishReason = "stop"
        self.text_deltas: list[str] = []
        self.reasoning_deltas: list[str] = []
        self.is_reasoning = False
        self._has_reasoning_field = False
        self._withheld_deltas: list[str] = []  # Tagged text after a reasoning field.
        self._inline_parser = InlineReasoningParser()
        self._text_buffer = codec.SurrogateBuffer()
        self._reasoning_buffer = codec.SurrogateBuffer()
        self._call_ids: set[str] = set()

    def add_text(self, delta: str) -> None:
        self._emit_content(*self._inline_parser.feed(self._text_buffer.feed(delta)))

    def add_reasoning(self, delta: str) -> None:
        self._has_reasoning_field = True
        self._emit_reasoning(self._reasoning_buffer.feed(delta))

    def record_activity(self) -> None:
        if self.is_reasoning:
            self.emit(PROGRESS_EVENT)

    def flush_text(self, *, has_calls: bool) -> None:
        """Emit buffered text and reasoning once the last delta has arrived."""
        parser = self._inline_parser
        if remainder := self._reasoning_buffer.flush():
            self._emit_reasoning(remainder)
        for reasoning, text in (parser.feed(self._text_buffer.flush()), parser.flush()):
            if reasoning or text:
                self._emit_content(reasoning, text)
        if parts := self._reclassify_content(has_calls):
            self.emit(Reset())
            self.text_deltas.clear()
            self.reasoning_deltas.clear()
            self._emit_reasoning(parts[0])
            self._emit_content("", parts[1])

    def _reclassify_content(self, has_calls: bool) -> tuple[str, str] | None:
        """Return the reasoning and the text if the complete reply contradicts those emitted."""
        parser = self._inline_parser
        if self._has_reasoning_field:
            # MiniMax repeats the field's reasoning inline. Any other tagged text is the reply's.
            inline = "".join(self._withheld_deltas).strip()
            field = "".join(self.reasoning_deltas)
            if inline and not field.lstrip().startswith(inline[:_COMPARED_CHARACTERS]):
                return field, "".join(parser.deltas)
        elif not parser.found_tag:
            parts = split_unopened_reasoning("".join(self.text_deltas))
            if parts and (parts[1] or has_calls or self.reason != "stop"):
                return parts
        elif self.reason == "stop" and not has_calls and parser.is_tag_mentioned():
            return "", "".join(parser.deltas)
        return None

    def _emit_content(self, reasoning: str, text: str) -> None:
        if reasoning and not self._has_reasoning_field:
            self._emit_reasoning(reasoning)
        elif reasoning or not text:
            self._withheld_deltas.append(reasoning)
            self.emit(PROGRESS_EVENT)
        if text:
            self.is_reasoning = False
            self.text_deltas.append(text)
            self.emit(Text(text))

    def _emit_reasoning(self, delta: str) -> None:
        self.is_reasoning = True
        if delta:
            self.reasoning_deltas.append(delta)
        self.emit(Thinking(delta))

    def record_usage(
        self,
        input_tokens: int,
        output_tokens: int,
        cached_tokens: int,
        cache_write_tokens: int = 0,
        cost_usd: object = None,
    ) -> None:
        """Ignore counts that are out of range, such as -1 for unknown. They are then estimated."""
        counts = input_tokens, output_tokens, cached_tokens, cache_write_tokens
        if all(0 <= each < _MAX_TOKENS for each in counts):
            self.usage = Usage(*counts, _parse_cost(cost_usd))

    def build_call(self, call_id: str | None, name: str | None, arguments: str) -> Call:
        if not call_id or call_id in self._call_ids:
            call_id = f"call_{secrets.token_hex(12)}"
        self._call_ids.add(call_id)
        if not arguments and self.reason == "stop":  # Some servers send "" for no arguments.
            arguments = "{}"
        return Call(
            codec.repair_surrogates(call_id),
            codec.repair_surrogates(name or "unnamed"),
            codec.repair_surrogates(arguments),
        )

    def emit_final_events(self, calls: Sequence[Call], replay: object) -> None:
        """Emit the final events. Call `flush_text` first."""
        if self.reason == "length":
            self._check_context_overflow()
        for call in calls:
            self.emit(call)
        if self.usage:
            self.emit(self.usage)
        encoded_replay = Replay(self.adapter.issuer, codec.encode_json(replay)) if replay else None
        self.emit(
            End(
                self.reason,
                self.response and codec.repair_surrogates(self.response),
                encoded_replay,
            )
        )

    def _check_context_overflow(self) -> None:
        """A full window and an output limit both end as "length". Only the token counts differ."""
        if self.usage is None:
            return
        profile, output_tokens = self.adapter.profile, self.usage.output_tokens
        total = self.usage.input_tokens + output_tokens
        if output_tokens in (profile.max_tokens, profile.max_output_tokens):
            return
        # A server's output limit is a round output count, and its window is a round total.
        is_round_total = total % 256 == 0 and output_tokens % 256 != 0 and output_tokens % 100 != 0
        if is_round_total or total >= profile.context_tokens:
            raise ProviderError(
                Trouble.OVERFLOW,
                f"filled the model's context at {total} tokens before its reply was complete",
                window_tokens=total if is_round_total else None,
            )


def _merge_fields(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge objects recursively. Any other value in `overrides` replaces that in `fields`."""
    merged = fields | overrides
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(fields.get(key), dict):
            merged[key] = _merge_fields(fields[key], value)
    return merged


def _parse_cost(value: object) -> float | None:
    """Return None unless `value` is a plausible amount. Some servers send an object as `cost`."""
    return float(value) if isinstance(value, int | float) and 0 <= value < _MAX_COST_USD else None


def build_missing_setting_error(name: str, setting: str, example: str) -> InvalidError:
    message = f"[providers.{name}] has no {setting}: set it to {example}"
    return InvalidError(message, field=f"providers.{name}.{setting}")


def omit_empty_fields(**fields: Any) -> dict[str, Any]:
    """Return the truthy `fields`, because strict servers reject nulls and empty lists."""
    return {name: value for name, value in fields.items() if value}


def build_data_url(image: ImagePart) -> str:
    return f"data:{image.mime_type};base64,{image.data_base64}"


def normalize_call_id(call_id: str) -> str:
    """Return `call_id`, or a hash of it if it is too long for some provider."""
    return call_id if len(call_id) <= _MAX_ID_LENGTH else f"call_{_hash_text(call_id)}"


def normalize_tool_name(name: str) -> str:
    """A model can generate a tool name that its own API then rejects in every later request."""
    return _INVALID_NAME_CHARACTER.sub("_", name)[:64]


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]
