"""From santi to Telegram: replies, failures and the typing indicator."""

from contextlib import aclosing, suppress

import trio

from santi_cli.telegram.bot_api import BotApi
from santi_cli.telegram.formatting import build_messages
from santi_cli.telegram.state import StateStore
from santi_client import AsyncClient, NotFoundError, PermissionDeniedError
from santi_client.models import TurnEvent

_TYPING_INTERVAL_SECONDS = 4  # Telegram shows the indicator for 5 s.


class OutboundRelay:
    """Progress is stored after each send, so a crash can repeat a message but not lose one."""

    def __init__(
        self,
        santi: AsyncClient,
        bot: BotApi,
        store: StateStore,
        allowed_users: frozenset[int],
        nursery: trio.Nursery,
    ) -> None:
        self._santi = santi
        self._bot = bot
        self._store = store
        self._state = store.state
        self._allowed_users = allowed_users
        self._nursery = nursery
        self._strand_scopes: dict[int, trio.CancelScope] = {}
        self._typing_scopes: dict[str, trio.CancelScope] = {}

    def start_tasks(self) -> None:
        self._nursery.start_soon(self._deliver_replies)
        for chat_id in self._state.chats:
            self.watch_chat(chat_id)

    def watch_chat(self, chat_id: int) -> None:
        """Follow the events of the chat's current strand, instead of its previous one."""
        if previous_scope := self._strand_scopes.pop(chat_id, None):
            previous_scope.cancel()
        if (strand := self._state.chats[chat_id].strand) and self._is_allowed(chat_id):
            scope = self._strand_scopes[chat_id] = trio.CancelScope()
            self._nursery.start_soon(self._follow_strand, chat_id, strand, scope)

    def _is_allowed(self, chat_id: int) -> bool:
        """A private chat has its user's id, and a group has a negative one."""
        return chat_id in self._state.chats and (chat_id < 0 or chat_id in self._allowed_users)

    async def _deliver_replies(self) -> None:
        pages = self._santi.follow_turn_events(self._state.cursor, include_failed=True)
        async with aclosing(pages):
            async for page in pages:
                for event in page.events:
                    chat_id = self._find_chat_id(event.label)
                    if chat_id is not None and self._is_allowed(chat_id):
                        await self._send_reply(chat_id, event.id, _get_event_text(event))
                self._state.cursor = page.cursor
                for event in page.events:
                    self._state.sent_counts.pop(event.id, None)
                await self._store.save_state()

    def _find_chat_id(self, label: str) -> int | None:
        """The labels of one chat's strands differ only after the last slash."""
        stem = label.rpartition("/")[0]
        chats = self._state.chats.items()
        return next((key for key, chat in chats if chat.label.rpartition("/")[0] == stem), None)

    async def _send_reply(self, chat_id: int, event_id: str, text: str) -> None:
        sent_counts = self._state.sent_counts
        for content in build_messages(text)[sent_counts.setdefault(event_id, 0) :]:
            await self._bot.send_message(chat_id, self._state.chats[chat_id].topic_id, content)
            sent_counts[event_id] += 1
            await self._store.save_state()

    async def _follow_strand(self, chat_id: int, strand: str, scope: trio.CancelScope) -> None:
        with scope, suppress(NotFoundError, PermissionDeniedError):  # The strand was removed.
            async with aclosing(self._santi.stream_events(strand)) as events:
                async for event in events:
                    payload, beat = event.payload, event.payload.get("beat")
                    if event.type == "open" and not payload.get("resumed"):
                        self._set_typing(chat_id, strand, bool(payload.get("turn")))
                    elif event.type == "turn":
                        self._set_typing(chat_id, strand, beat in ("started", "active", "resumed"))
        self._set_typing(chat_id, strand, False)

    def _set_typing(self, chat_id: int, strand: str, is_typing: bool) -> None:
        if is_typing and strand not in self._typing_scopes:
            scope = self._typing_scopes[strand] = trio.CancelScope()
            self._nursery.start_soon(self._repeat_typing, chat_id, scope)
        elif not is_typing and strand in self._typing_scopes:
            self._typing_scopes.pop(strand).cancel()

    async def _repeat_typing(self, chat_id: int, scope: trio.CancelScope) -> None:
        with scope:
            while True:
                await self._bot.send_typing(chat_id, self._state.chats[chat_id].topic_id)
                await trio.sleep(_TYPING_INTERVAL_SECONDS)


def _get_event_text(event: TurnEvent) -> str:
    """Return the reply or a failure notice. A stopped turn has empty text, so nothing is sent."""
    if event.status != "failed":
        return event.text
    return (
        f"The turn failed ({event.error_code}). On the server, `santi errors` shows the "
        f"cause, and `santi strand drive {event.strand}` retries it."
    )
