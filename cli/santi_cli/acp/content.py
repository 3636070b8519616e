"""Convert between the protocol's content blocks and a message's parts."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from acp import RequestError, schema

from santi_cli.entry_format import Json
from santi_client.models import FilePart, ImagePart, TextPart
from santi_contract.constants import IMAGE_SIGNATURES

INVALID_PARAMS = -32602

type Part = TextPart | ImagePart | FilePart
type Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)


def convert_prompt(blocks: Sequence[Block]) -> list[Part]:
    """Adjacent text is joined, because an editor splits a sentence at each mention of a file."""
    parts: list[Part] = []
    for is_text, group in groupby(map(_convert_block, blocks), lambda each: isinstance(each, str)):
        items = list(group)
        if not is_text:
            parts += [each for each in items if not isinstance(each, str)]
        elif (text := "".join(map(str, items))).strip():
            parts.append(TextPart(text=text))
    if not parts:
        raise RequestError(INVALID_PARAMS, "`prompt` is empty. Add text, an image or a resource.")
    return parts


def convert_message_part(part: Json) -> Block:
    if part["type"] == "image":
        return schema.ImageContentBlock(
            type="image", data=part["data_base64"], mime_type=part["mime_type"]
        )
    return build_text_block(part["text"])


def build_text_block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(type="text", text=text)


def format_code_block(text: str) -> str:
    """Return `text` in a Markdown fence that no backticks in it can close."""
    fence = "`" * (max(map(len, re.findall("`{3,}", text)), default=2) + 1)
    return f"{fence}\n{text.removesuffix('\n')}\n{fence}"


def _convert_block(block: Block) -> str | ImagePart | FilePart:
    match block:
        case schema.TextContentBlock():
            return block.text
        case schema.ImageContentBlock():
            return ImagePart(mime_type=block.mime_type, data_base64=block.data)
        case schema.ResourceContentBlock():
            return f"[{block.name}]({_format_uri(block.uri)})"
        case schema.EmbeddedResourceContentBlock():
            return _convert_resource(block.resource)
    raise RequestError(INVALID_PARAMS, "`prompt` has audio, which is unsupported. Send text.")


def _convert_resource(
    resource: schema.TextResourceContents | schema.BlobResourceContents,
) -> str | ImagePart | FilePart:
    if isinstance(resource, schema.TextResourceContents):
        return f"\n{_format_uri(resource.uri)}:\n{format_code_block(resource.text)}\n"
    if resource.mime_type in IMAGE_SIGNATURES:
        return ImagePart(mime_type=resource.mime_type, data_base64=resource.blob)
    try:
        name = PurePosixPath(unquote(urlsplit(resource.uri).path)).name
    except ValueError as error:
        message = f"The resource's `uri` {resource.uri[:200]!r} is invalid: {error}."
        raise RequestError(INVALID_PARAMS, message) from None
    return FilePart(name=name or "attachment", data_base64=resource.blob)


def _format_uri(uri: str) -> str:
    """Return a local file's URI as the path that the file tools accept."""
    return unquote(uri.removeprefix("file://")) if uri.startswith("file:///") else uri
