"""A Chat Completions request, and its conversion to a validated history with prefix digests."""

import hashlib
import re
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import trio
from msgspec import Meta, Struct

from santi.operations import content
from santi_estate.errors import InvalidError
from santi_estate.values import ImagePart, Part, TextPart

_MESSAGES_PER_STEP = 500
_DATA_URL_HEADER = re.compile(r"data:([\w/+.-]+);base64,")
_TOOLS_REMEDY = "is not supported: a soul runs its own tools on the server. Remove it."
_INSTRUCTIONS_HEADING = TextPart("Instructions from the client application:")


class ImageUrl(Struct):
    url: str


class ContentPart(Struct):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None


class ChatMessage(Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    tool_calls: list[Any] | None = None


class JsonSchemaFormat(Struct):
    schema: dict[str, Any]


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    """Undeclared fields, such as the sampling parameters, are ignored."""

    model: str
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=10_000)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None
    safety_identifier: str | None = None
    n: int | None = None
    tools: list[Any] | None = None
    functions: list[Any] | None = None


class HistoryMessage(NamedTuple):
    is_reply: bool
    parts: list[Part]
    prefix_digest: str  # Of the messages before a reply. Empty for other messages.


class History(NamedTuple):
    messages: list[HistoryMessage]
    digest: str
    is_anonymous: bool  # The request identifies no end user, so several may have its digests.


def check_supported_fields(request: ChatRequest) -> None:
    for field in ("tools", "functions"):
        if getattr(request, field):
            raise InvalidError(f"`{field}` {_TOOLS_REMEDY}", field=field)
    if request.n not in (None, 1):
        raise InvalidError(f"`n` is {request.n}, but a turn has one reply. Omit it.", field="n")


def get_response_schema(request: ChatRequest) -> dict[str, Any] | None:
    response_format = request.response_format
    if response_format is None or response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return {"type": "object"}
    if response_format.json_schema is None:
        field = "response_format.json_schema"
        raise InvalidError(f"`{field}` is required for that type.", field="response_format")
    return response_format.json_schema.schema


async def build_history(
    request: ChatRequest, soul_id: str, caller: str, forwarded_ids: list[str]
) -> History:
    """Every digest covers `caller`, the end user and the soul, so that none shares a strand."""
    encode = msgspec.json.encode
    end_user_ids = (request.user, request.safety_identifier, *forwarded_ids)
    hasher = hashlib.sha256(encode((caller, end_user_ids, soul_id)))
    messages = []
    for index, message in enumerate(request.messages):
        if message.tool_calls or message.role in ("tool", "function"):
            field = f"messages[{index}]"
            raise InvalidError(f"The tool call or result in `{field}` {_TOOLS_REMEDY}", field=field)
        if isinstance(message.content, list):
            parts = await _convert_parts(message.content, f"messages[{index}].content")
        else:
            text = message.content
            parts = [TextPart(text)] if text and not text.isspace() else []
        if parts and message.role in ("system", "developer"):
            parts.insert(0, _INSTRUCTIONS_HEADING)
        is_reply = message.role == "assistant"
        messages.append(HistoryMessage(is_reply, parts, hasher.hexdigest() if is_reply else ""))
        hasher.update(encode((is_reply, parts)))
        if (index + 1) % _MESSAGES_PER_STEP == 0:
            await trio.lowlevel.checkpoint()
    if messages[-1].is_reply or not messages[-1].parts:
        raise InvalidError(
            "`messages` must end with a user message that has text or an image.", field="messages"
        )
    return History(messages, hasher.hexdigest(), is_anonymous=not any(end_user_ids))


async def _convert_parts(parts: list[ContentPart], field_path: str) -> list[Part]:
    if len(parts) > 100:
        raise InvalidError(f"`{field_path}` has over 100 parts. Split it.", field=field_path)
    converted: list[Part] = []
    for index, part in enumerate(parts):
        if part.type == "image_url":
            converted.append(await _convert_image(part, f"{field_path}[{index}].image_url"))
        elif part.text and not part.text.isspace():
            converted.append(TextPart(part.text))
    return converted


async def _convert_image(part: ContentPart, field: str) -> ImagePart:
    url = part.image_url.url if part.image_url else ""
    if not (header := _DATA_URL_HEADER.match(url)):
        raise InvalidError(
            f"`{field}` must be a URL such as data:image/png;base64,DATA. santi fetches no URL.",
            field=field,
        )
    try:
        (image,) = await content.validate_parts([ImagePart(header[1], url[header.end() :])])
    except InvalidError as error:
        raise InvalidError(error.message.replace("content[0]", field), field=field) from None
    assert isinstance(image, ImagePart)
    return image
