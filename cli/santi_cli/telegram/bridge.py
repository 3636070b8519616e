"""The bridge's start-up, and its loop from Telegram to santi."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2
import trio

from santi_cli.output import print_stderr
from santi_cli.telegram.bot_api import BotApi, BotApiError, Message
from santi_cli.telegram.content import ContentBuilder, UnsupportedMessageError
from santi_cli.telegram.outbound import OutboundRelay
from santi_cli.telegram.state import Chat, StateStore, open_state_store
from santi_client import (
    AsyncClient,
    AuthenticationError,
    ClientError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    PermissionDeniedError,
    RateLimitError,
)
from santi_client.models import Acceptance
from santi_client.session import Backoff
from santi_contract.http_client import CommandError

_MAX_PAGE_SIZE = 100  # Of getUpdates. Only the last page can be unconfirmed.
_REJECTION_ERRORS = (
    UnsupportedMessageError,
    BotApiError,
    InvalidRequestError,
    ConflictError,
    RateLimitError,
)
_HELP_TEXT = "Send a message to begin. /new starts a new conversation, and /stop stops the turn."


@dataclass(frozen=True, kw_only=True)
class Settings:
    santi_url: str
    zone_token: str = field(repr=False)
    telegram_url: str
    bot_token: str = field(repr=False)
    allowed_users: frozenset[int]
    soul: str
    prefix: str
    state_directory: Path
    transcription_model: str | None

    @property
    def bot_id(self) -> str:
        return self.bot_token.partition(":")[0]


def run_bridge(settings: Settings) -> None:
    """Run until interrupted. Raises CommandError for an error that a retry cannot resolve."""
    try:
        with open_state_store(settings.state_directory, settings.bot_id) as store:
            trio.run(_run_tasks, settings, store)
    except* (CommandError, ClientError, OSError, KeyboardInterrupt) as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, AuthenticationError | PermissionDeniedError | NotFoundError):
            error = CommandError(f"{error} Check --prefix, --soul and the zone's SANTI_API_KEY.")
        elif isinstance(error, ClientError | OSError):
            error = CommandError(str(error))
        raise error from None


async def _run_tasks(settings: Settings, store: StateStore) -> None:
    is_local = httpx2.URL(settings.telegram_url).host in ("127.0.0.1", "::1", "localhost")
    async with (
        AsyncClient(
            settings.santi_url, api_key=settings.zone_token, retry_timeout_seconds=math.inf
        ) as santi,
        AsyncClient(
            settings.santi_url, api_key=settings.zone_token, retry_timeout_seconds=0
        ) as ingest_client,
        httpx2.AsyncClient(trust_env=not is_local) as http,
        trio.open_nursery() as nursery,
    ):
        bot = BotApi(http, settings.telegram_url, settings.bot_token)
        username = (await bot.call_method("getMe"))["username"]
        print_stderr(f"Polling as @{username}. Allowed user ids: {sorted(settings.allowed_users)}.")
        outbound = OutboundRelay(santi, bot, store, settings.allowed_users, nursery)
        if settings.allowed_users:
            outbound.start_tasks()
        inbound = InboundRelay(settings, santi, ingest_client, bot, store, outbound, username)
        await inbound.poll_updates()


class InboundRelay:
    def __init__(
        self,
        settings: Settings,
        santi: AsyncClient,
        ingest_client: AsyncClient,
        bot: BotApi,
        store: StateStore,
        outbound: OutboundRelay,
        username: str,
    ) -> None:
        self._settings = settings
        self._santi = santi
        self._ingest_client = ingest_client
        self._bot = bot
        self._store = store
        self._state = store.state
        self._outbound = outbound
        self._username = username
        self._content = ContentBuilder(bot, store, settings.transcription_model)

    async def poll_updates(self) -> None:
        """Confirm each page only after santi has stored it, so Telegram resends it after a crash.

        An offset is used once: after an idle week, Telegram restarts its ids at a random value.
        """
        offset = None
        while True:
            updates = await self._bot.get_updates(offset)
            offset = updates[-1].update_id + 1 if updates else None
            for update in updates:
                message = update.message
                if not message or not message.sender or not message.has_content:
                    continue
                if message.sender_chat:
                    print_stderr(f"Ignored an anonymous message in chat {message.chat.id}.")
                elif message.sender.id not in self._settings.allowed_users:
                    user_id = message.sender.id
                    print_stderr(f"Ignored user {user_id}. To allow them, add --allow {user_id}.")
                elif update.update_id not in self._state.handled_updates:
                    await self._handle_message(message)
                    self._state.handled_updates.append(update.update_id)
                    del self._state.handled_updates[:-_MAX_PAGE_SIZE]
                    self._state.transcripts.clear()
                    await self._store.save_state()

    async def _handle_message(self, message: Message) -> None:
        """Repeating this for the last message, after a crash, changes nothing more in santi."""
        chat_id = message.chat.id
        if chat_id not in self._state.chats:
            self._state.chats[chat_id] = Chat(self._build_label(chat_id, 0))
            await self._store.save_state()  # A reply is delivered only to a stored chat.
        command, _, addressee = message.text.strip().lower().partition("@")
        notice = None
        match command if addressee in ("", self._username.lower()) else None:
            case "/start" | "/help":
                notice = _HELP_TEXT
            case "/stop":
                notice = "Stopped." if await self._stop_turn(chat_id) else "No turn is running."
            case "/new":
                await self._stop_turn(chat_id)
                label = self._build_label(chat_id, message.message_id)
                self._state.chats[chat_id] = Chat(label, topic_id=message.topic_id)
                self._outbound.watch_chat(chat_id)
                notice = "Started a new conversation."
            case _:
                try:
                    await self._ingest_message(message)
                except _REJECTION_ERRORS as error:
                    if not _is_duplicate(error):
                        notice = f"This message was not accepted. {error}"
        if notice:
            await self._bot.send_message(chat_id, message.topic_id, {"text": notice[:1000]})

    def _build_label(self, chat_id: int, first_message_id: int) -> str:
        return f"{self._settings.prefix}{self._settings.bot_id}/{chat_id}/{first_message_id}"

    async def _stop_turn(self, chat_id: int) -> bool:
        """Return whether a turn was running."""
        if strand := self._state.chats[chat_id].strand:
            with suppress(NotFoundError, PermissionDeniedError):  # The strand was removed.
                # Later updates wait for this call, so a retry cannot stop one of their turns.
                return (await self._santi.stop_strand(strand, idempotent=True)).accepted
        return False

    async def _ingest_message(self, message: Message) -> None:
        chat_id = message.chat.id
        chat = self._state.chats[chat_id]
        content = await self._content.build_parts(message)
        if chat.topic_id != message.topic_id:
            chat.topic_id = message.topic_id
            await self._store.save_state()
        sender_id = message.sender.id if message.sender else chat_id
        receipt = await self._ingest_with_retries(
            soul=self._settings.soul,
            label=chat.label,
            text="",
            content=content,
            request=f"{self._settings.bot_id}/{chat_id}/{message.message_id}",
            source=None if sender_id == chat_id else f"user {sender_id}",
        )
        if chat.strand != receipt.strand:
            chat.strand = receipt.strand
            self._outbound.watch_chat(chat_id)

    async def _ingest_with_retries(self, **fields: Any) -> Acceptance:
        """Retry during an outage, but not for a full inbox, which would block every other chat."""
        backoff = Backoff(math.inf)
        while True:
            try:
                return await self._ingest_client.ingest(**fields)
            except ClientError as error:
                if isinstance(error, RateLimitError) and error.fault:
                    raise
                await trio.sleep(backoff.compute_delay(error))


def _is_duplicate(error: Exception) -> bool:
    """Return whether santi already has the message, with another payload such as another `soul`."""
    fault = error.fault if isinstance(error, ConflictError) else None
    return fault is not None and fault.context.get("field") == "request"
