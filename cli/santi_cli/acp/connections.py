"""The bridge's two peers: the server and the editor."""

import logging
import math
from collections.abc import Iterable

from acp import Client, schema

from santi_cli.acp.transcript import Update, build_inline_notice
from santi_cli.entry_format import Json
from santi_client import AsyncClient
from santi_client.session import build_path
from santi_contract.http_client import RECONNECT_TIMEOUT_SECONDS

_SETUP_RETRY_SECONDS = 3
_logger = logging.getLogger(__name__)


class Server:
    """Clients that differ in how long they retry while the server is unreachable."""

    def __init__(self, base_url: str, api_key: str) -> None:
        self.setup, self.sending, self.following = (
            AsyncClient(base_url, api_key=api_key, retry_timeout_seconds=seconds)
            for seconds in (_SETUP_RETRY_SECONDS, RECONNECT_TIMEOUT_SECONDS, math.inf)
        )

    async def aclose(self) -> None:
        for client in (self.setup, self.sending, self.following):
            await client.aclose()


async def fetch_strand(client: AsyncClient, strand_id: str) -> Json:
    detail = await client.request("GET", build_path("strands", strand_id), query={"to": 1})
    strand: Json = detail["strand"]
    return strand


class Editor:
    """The editor's side of one session."""

    def __init__(self, client: Client, session_id: str, *, supports_notices: bool) -> None:
        self._client = client
        self._session_id = session_id
        self._supports_notices = supports_notices

    async def send_updates(self, updates: Iterable[Update]) -> None:
        for update in list(updates):  # A generator changes its state before the first suspension.
            await self._client.session_update(self._session_id, update)

    async def send_warning(self, text: str) -> None:
        _logger.warning("%s: %s", self._session_id, text)
        notice = schema.SessionUpdateNotice(severity="warning", title=text)
        await self.send_updates([notice if self._supports_notices else build_inline_notice(text)])

    async def request_permission(self, subject: schema.ToolCallUpdate) -> bool | None:
        """Return whether the user allowed the call, or None if the editor cancelled the request."""
        options = [
            schema.PermissionOption(option_id="allow", name="Allow", kind="allow_once"),
            schema.PermissionOption(option_id="reject", name="Reject", kind="reject_once"),
        ]
        response = await self._client.request_permission(self._session_id, subject, options)
        if isinstance(response.outcome, schema.AllowedOutcome):
            return response.outcome.option_id == "allow"
        return None
