"""One tool of an MCP server, in a form that providers accept and with calls that are effects."""

import hashlib
import re
from collections.abc import AsyncIterator

import trio

from santi.config.holder import SettingsHolder
from santi.files.images import UnusableImageError, scale_image
from santi.files.objects import ObjectStore
from santi.providers.protocol import ToolSpec
from santi.security.secrets import Secrets
from santi.tools.mcp.connection import McpSupervisor
from santi.tools.mcp.protocol import Attachment, McpConnectionError, McpResult
from santi.tools.mcp.schemas import flatten_schema
from santi.tools.output import CHUNK_BYTES, capture_text
from santi.tools.protocol import Invocation, Outcome, ToolError
from santi_estate.errors import SantiError
from santi_estate.values import Origin

_MAX_NAME_CHARS = 64
_MAX_ERROR_CHARS = 2000
_MAX_ATTACHMENTS = 16


class McpTool:
    kind = "mcp"

    def __init__(
        self, supervisor: McpSupervisor, server_spec: ToolSpec, formatter: ResultFormatter
    ) -> None:
        self._supervisor = supervisor
        self._name = server_spec.name
        self._formatter = formatter
        name = build_tool_name(supervisor.name, server_spec.name)
        self.spec = ToolSpec(name, server_spec.description, flatten_schema(server_spec.parameters))

    async def run(self, call: Invocation) -> Outcome:
        supervisor = self._supervisor
        error_prefix = f"Not run: the MCP server {supervisor.name} is unavailable"
        try:
            with supervisor.leases:
                connection = await supervisor.wait_for_connection()
                await call.dispatch(None)
                error_prefix = (
                    f"Outcome unknown, it may have run: the MCP server {supervisor.name} failed"
                )
                result = await supervisor.call_tool(connection, self._name, call.arguments)
        except McpConnectionError as error:
            cause = self._formatter.secrets.mask(str(error))[:_MAX_ERROR_CHARS]
            raise ToolError(f"{error_prefix} ({cause}).") from None
        return await self._formatter.format_result(result, call.origin)


class ResultFormatter:
    """Formats a result as bounded, masked text and images. Attachments are stored as objects."""

    def __init__(self, settings: SettingsHolder, objects: ObjectStore, secrets: Secrets) -> None:
        self.secrets = secrets
        self._settings = settings
        self._objects = objects

    async def format_result(self, result: McpResult, origin: Origin) -> Outcome:
        lines = ["The tool reported an error:"] if result.is_error else []
        images = []
        attachment_count = 0
        for part in result.parts:
            if isinstance(part, str):
                lines.append(part)
            else:
                attachment_count += 1
                storage_note = await self._store_attachment(part, origin, attachment_count)
                lines.append(f"[{part.media_type}, {len(part.data)} bytes. {storage_note}]")
                if part.media_type.startswith("image/") and attachment_count <= _MAX_ATTACHMENTS:
                    try:
                        images.append(await scale_image(part.data))
                    except UnusableImageError as error:
                        lines.append(f"[The image is not shown: {error}.]")
        text = "\n".join(lines) or "The tool returned nothing."
        output = await capture_text(
            text, origin, self._settings.current.shell, self._objects, self.secrets
        )
        return Outcome(output, images=images)

    async def _store_attachment(self, attachment: Attachment, origin: Origin, number: int) -> str:
        if number > _MAX_ATTACHMENTS:
            await trio.lowlevel.checkpoint()
            return f"Only the first {_MAX_ATTACHMENTS} are stored."
        data, masker = attachment.data, self.secrets.create_masker()

        async def iterate_masked_chunks() -> AsyncIterator[bytes]:
            for start in range(0, len(data), CHUNK_BYTES):
                yield masker.feed(data[start : start + CHUNK_BYTES])
            yield masker.feed(b"", final=True)

        key = f"output/{origin.effect}.{number}.bin"
        try:
            info = await self._objects.put(origin.soul, origin.strand, key, iterate_masked_chunks())
        except OSError, SantiError:
            return "It could not be stored."
        return f"To read it: santi object get {info.uri}"


def build_tool_name(server: str, tool: str) -> str:
    """Return `SERVER__TOOL`. A sanitized or truncated name ends in a hash, to stay unique."""
    full_name = f"{server}__{tool}"
    name = re.sub(r"[^A-Za-z0-9_-]", "_", full_name)
    if name == full_name and len(name) <= _MAX_NAME_CHARS:
        return name
    suffix = hashlib.sha256(full_name.encode()).hexdigest()[:12]
    return f"{name[: _MAX_NAME_CHARS - len(suffix) - 1]}_{suffix}"
