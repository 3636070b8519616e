"""The protocol's methods. The SDK calls them with keyword arguments."""

import asyncio
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from importlib.metadata import version
from typing import Any, Protocol, cast

import acp
from acp import RequestError, schema

from santi_cli.acp.connections import Editor, Server, fetch_strand
from santi_cli.acp.content import INVALID_PARAMS, Block, convert_prompt
from santi_cli.acp.session import INTERNAL_ERROR, Session
from santi_cli.entry_format import Json
from santi_client import APIError, ClientError, InvalidRequestError, NotFoundError
from santi_client.session import build_path

_NOT_FOUND = -32002
_PAGE_SIZE = 100


class _McpServer(Protocol):
    name: str


def serve_stdio(base_url: str, api_key: str, soul: str) -> None:
    """Serve until stdin is closed. Running turns continue on the server."""
    logging.basicConfig(format="santi acp: %(message)s")  # To stderr.

    async def serve_editor() -> None:
        async with aclosing(Agent(Server(base_url, api_key), soul)) as agent:
            # The SDK answers a method that the agent lacks with "Method not found".
            await acp.run_agent(cast(acp.Agent, agent))

    asyncio.run(serve_editor())


class Agent:
    """A session's id is its strand's, so the bridge stores nothing."""

    _client: acp.Client

    def __init__(self, server: Server, soul: str) -> None:
        self._server = server
        self._soul = soul
        self._sessions: dict[str, Session] = {}
        self._supports_notices = False

    def on_connect(self, conn: acp.Client) -> None:
        self._client = conn

    async def aclose(self) -> None:
        for session in self._sessions.values():
            await session.detach()
        await self._server.aclose()

    async def initialize(
        self, client_capabilities: schema.ClientCapabilities | None = None, **_: Any
    ) -> schema.InitializeResponse:
        session = client_capabilities.session if client_capabilities else None
        self._supports_notices = session is not None and session.notices is not None
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="santi", version=version("santi")),
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(
                    image=True, audio=False, embedded_context=True
                ),
                mcp_capabilities=schema.McpCapabilities(http=False, sse=False),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities()
                ),
            ),
            auth_methods=[],
        )

    async def new_session(
        self, cwd: str, mcp_servers: Sequence[_McpServer] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        # Unlike `directory`, `client_directory` never makes a home directory writable.
        body = {"soul": self._soul, "client_directory": _resolve_cwd(cwd)}
        with _convert_errors():
            strand = (await self._server.setup.request("POST", "/strands", body))["strand"]
            await self._attach_session(strand, cwd, mcp_servers or ())
        return schema.NewSessionResponse(session_id=strand["id"])

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[_McpServer] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        if session_id in ("", ".", ".."):
            raise RequestError.session_not_found(session_id)
        with _convert_errors():
            strand = await fetch_strand(self._server.setup, session_id)
            if strand["id"] != session_id:  # The API also resolves names and prefixes.
                raise RequestError.session_not_found(session_id)
            if strand["directory"] not in (None, _resolve_cwd(cwd)):
                raise RequestError(
                    INVALID_PARAMS,
                    f"The session works in {strand['directory']}, not in cwd={cwd}. Open that "
                    f"directory, or run `santi strand set {session_id} --directory PATH`.",
                )
            await self._attach_session(strand, cwd, mcp_servers or ())
        return schema.LoadSessionResponse()

    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        """List the soul's strands that have a directory and no owner. `cursor` is an offset."""
        if cursor and not (cursor.isdecimal() and len(cursor) < 10):
            raise RequestError(INVALID_PARAMS, "`cursor` must be the `nextCursor` of a response.")
        offset, matches = int(cursor or 0), []
        end = offset + _PAGE_SIZE
        query = {"soul": self._soul, "directory": _resolve_cwd(cwd) if cwd else None}
        with _convert_errors():
            async with aclosing(self._server.setup.paginate("/strands", query=query)) as rows:
                async for row in rows:
                    if (cwd or row["directory"]) and not row["owner"]:
                        matches.append(row)
                    if len(matches) > end:
                        break
        return schema.ListSessionsResponse(
            sessions=[
                schema.SessionInfo(
                    session_id=row["id"],
                    cwd=cwd or row["directory"],
                    title=row["name"] or row["title"],
                    updated_at=row["updated"],
                )
                for row in matches[offset:end]
            ],
            next_cursor=str(end) if len(matches) > end else None,
        )

    async def prompt(
        self, session_id: str, prompt: Sequence[Block], **_: Any
    ) -> schema.PromptResponse:
        if (session := self._sessions.get(session_id)) is None:
            message = f"Session {session_id[:80]!r} is not open. Call session/load first."
            raise RequestError(_NOT_FOUND, message)
        with _convert_errors():
            stop_reason = await session.run_prompt(convert_prompt(prompt))
        return schema.PromptResponse(stop_reason=stop_reason)

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.get(session_id):
            await session.cancel()

    async def _attach_session(
        self, strand: Json, cwd: str, mcp_servers: Sequence[_McpServer]
    ) -> None:
        soul = await self._server.setup.request("GET", build_path("souls", strand["soul"]))
        strand_id, directory, warnings = strand["id"], strand["directory"] or soul["directory"], []
        if soul["sandbox"] == "isolated":
            directory = None
            warnings.append(f'This session cannot use {cwd}: its soul has sandbox="isolated".')
        elif directory != _resolve_cwd(cwd):
            warnings.append(
                f"This session does not work in {cwd}. A new session gets a directory that exists "
                "on the server, contains no home directory and is outside the santi home. To set "
                f"one, run `santi strand set {strand_id} --directory PATH`."
            )
        if mcp_servers:
            names = ", ".join(each.name for each in mcp_servers)
            warnings.append(
                f"The editor's MCP servers are not connected: {names}. Add them under [mcp] in "
                "santi.toml."
            )
        if strand_id not in self._sessions:
            editor = Editor(self._client, strand_id, supports_notices=self._supports_notices)
            self._sessions[strand_id] = Session(self._server, editor, strand_id)
        await self._sessions[strand_id].attach(directory, warnings)


def _resolve_cwd(cwd: str) -> str:
    if not (os.path.isabs(cwd) and cwd.isprintable()):
        message = f"`cwd` must be an absolute path of printable characters, not {cwd[:200]!r}."
        raise RequestError(INVALID_PARAMS, message)
    return os.path.realpath(cwd)


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise a client exception as a JSON-RPC error with the server's message and code."""
    try:
        yield
    except UnicodeEncodeError as error:
        surrogate = error.object[error.start]
        message = f"The request has the unpaired surrogate {surrogate!a}. Remove it."
        raise RequestError(INVALID_PARAMS, message) from error
    except ClientError as error:
        codes = {InvalidRequestError: INVALID_PARAMS, NotFoundError: _NOT_FOUND}
        code = next((codes[each] for each in codes if isinstance(error, each)), INTERNAL_ERROR)
        data = {"code": error.fault.code} if isinstance(error, APIError) and error.fault else None
        raise RequestError(code, str(error), data) from error
