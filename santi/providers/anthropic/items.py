"""Encodes history items as Messages API JSON.

User and assistant items become complete messages. A tool result becomes a single content block,
because the results of parallel calls must share one message.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from santi.providers import codec
from santi.providers.adapter import normalize_tool_name, omit_empty_fields
from santi.providers.protocol import AssistantItem, Call, Item, ResultItem, UserItem
from santi_estate.values import ImagePart, Part, TextPart

BLOCK_SEPARATOR = "\n\n"  # Between the text blocks, or the thinking blocks, of one reply.
_EMPTY_MESSAGE = {"type": "text", "text": "(empty message)"}
_VALID_CALL_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")

Block = dict[str, Any]


class ReplayBlock(msgspec.Struct, omit_defaults=True):
    """One content block of a reply. Text and calls are stored in the history, not here."""

    type: str
    fields: dict[str, str] = {}  # Of a thinking or redacted_thinking block.
    text_length: int = 0


_REPLAY_DECODER = msgspec.json.Decoder(list[ReplayBlock])


def encode_item(item: Item, replay: bytes | None) -> bytes:
    """Return empty bytes for an assistant item with no content that the API accepts."""
    if isinstance(item, UserItem):
        content = _convert_parts(item.parts) or [_EMPTY_MESSAGE]
        return codec.encode_json({"role": "user", "content": content})
    if isinstance(item, ResultItem):
        block = {"type": "tool_result", "tool_use_id": _convert_call_id(item.call)}
        return codec.encode_json(
            block | omit_empty_fields(content=_convert_parts([TextPart(item.output), *item.images]))
        )
    content = list(_convert_reply(item, _select_layout(item, replay)))
    while content and content[-1]["type"] not in ("text", "tool_use"):
        content.pop()  # The API rejects a message that ends with thinking.
    return codec.encode_json({"role": "assistant", "content": content}) if content else b""


def _convert_parts(parts: Iterable[Part]) -> list[Block]:
    """Omit blank text, which the API rejects."""
    blocks: list[Block] = []
    for part in parts:
        if isinstance(part, ImagePart):
            source = {"type": "base64", "media_type": part.mime_type, "data": part.data_base64}
            blocks.append({"type": "image", "source": source})
        elif part.text and not part.text.isspace():
            blocks.append({"type": "text", "text": part.text})
    return blocks


def _select_layout(item: AssistantItem, replay: bytes | None) -> list[ReplayBlock]:
    """Return the original block order if `item` still matches it, else one without thinking."""
    if replay:
        layout = _REPLAY_DECODER.decode(replay)
        lengths = [block.text_length for block in layout if block.type == "text"]
        joined_length = sum(lengths) + len(BLOCK_SEPARATOR) * (len(lengths) - 1)
        # Blank text, which Claude often sends before a call, is not stored in the history.
        text_matches = not item.text or len(lengths) == 1 or joined_length == len(item.text)
        if text_matches and sum(block.type == "tool_use" for block in layout) == len(item.calls):
            return layout
    return [ReplayBlock("text"), *[ReplayBlock("tool_use")] * len(item.calls)]


def _convert_reply(item: AssistantItem, layout: list[ReplayBlock]) -> Iterator[Block]:
    calls, text = iter(item.calls), item.text
    is_split = sum(block.type == "text" for block in layout) > 1
    for block in layout:
        if block.type == "tool_use":
            yield _convert_call(next(calls))
        elif block.type == "text":
            end = block.text_length if is_split else len(text)
            yield from _convert_parts([TextPart(text[:end])])
            text = text[end + len(BLOCK_SEPARATOR) :]
        else:
            yield {"type": block.type, **block.fields}


def _convert_call(call: Call) -> Block:
    return {
        "type": "tool_use",
        "id": _convert_call_id(call.id),
        "name": normalize_tool_name(call.name),
        "input": json.loads(call.arguments),
    }


def _convert_call_id(call_id: str) -> str:
    """Hash an invalid id: replacing its characters could make two ids equal."""
    if _VALID_CALL_ID.fullmatch(call_id):
        return call_id
    return f"toolu_{hashlib.sha256(call_id.encode(errors='surrogatepass')).hexdigest()[:24]}"
