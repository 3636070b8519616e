"""A client of the Telegram Bot API. Its URLs contain the token, so no error may quote one."""

from contextlib import suppress
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec
import trio
from msgspec import Struct, field

from santi_cli.output import print_stderr
from santi_contract.http_client import CommandError

_LONG_POLL_SECONDS = 50
_MAX_DELAY_SECONDS = 30


class Peer(Struct):
    """A user or a chat."""

    id: int


class File(Struct):
    file_id: str
    file_unique_id: str
    file_size: int = 0
    file_name: str = "document"
    width: int = 0


class Message(Struct):
    message_id: int
    chat: Peer
    sender: Peer | None = field(name="from", default=None)
    sender_chat: Peer | None = None  # If set, `sender` is a placeholder that many people share.
    message_thread_id: int | None = None
    is_topic_message: bool = False
    text: str = ""
    caption: str = ""
    photo: list[File] = []
    document: File | None = None
    voice: File | None = None
    # Unsupported content, declared to distinguish it from a service message.
    audio: Any = None
    video: Any = None
    video_note: Any = None
    sticker: Any = None
    contact: Any = None
    location: Any = None
    poll: Any = None

    @property
    def topic_id(self) -> int | None:
        """Outside a forum topic, `message_thread_id` is a reply chain, which takes no messages."""
        return self.message_thread_id if self.is_topic_message else None

    @property
    def has_content(self) -> bool:
        """False for a service message, such as a pin or a new member."""
        media = (self.photo, self.document, self.voice, self.audio, self.video, self.video_note)
        return any((self.text, *media, self.sticker, self.contact, self.location, self.poll))


class Update(Struct):
    update_id: int
    message: Message | None = None


class _Parameters(Struct):
    retry_after: int = 0
    migrate_to_chat_id: int | None = None


class _ErrorBody(Struct):
    description: str = ""
    parameters: _Parameters = field(default_factory=_Parameters)


class BotApiError(CommandError):
    """Telegram rejected a request, and would reject a retry."""

    def __init__(self, message: str, migrate_to_chat_id: int | None) -> None:
        super().__init__(message)
        self.migrate_to_chat_id = migrate_to_chat_id


class BotApi:
    def __init__(self, http: httpx2.AsyncClient, base_url: str, token: str) -> None:
        self._http = http
        self._base_url = base_url.rstrip("/")
        self._token = token

    async def call_method(self, method: str, **parameters: Any) -> Any:
        """Return the result. Network errors, 409, 429 and 5xx are retried indefinitely."""
        parameters = {name: value for name, value in parameters.items() if value is not None}
        response = await self._send_request(method, f"/bot{self._token}/{method}", parameters)
        try:
            return response.json()["result"]
        except ValueError, LookupError, TypeError:
            raise CommandError(f"{method} returned no result. Check --telegram-url.") from None

    async def get_updates(self, offset: int | None) -> list[Update]:
        """Confirm the updates before `offset`, and wait for unconfirmed ones."""
        result = await self.call_method(
            "getUpdates",
            offset=offset,
            timeout=_LONG_POLL_SECONDS,
            allowed_updates=["message"],
        )
        return msgspec.convert(result, list[Update])

    async def download_file(self, file: File) -> bytes:
        path = (await self.call_method("getFile", file_id=file.file_id)).get("file_path", "")
        response = await self._send_request("download", f"/file/bot{self._token}/{quote(path)}")
        return response.content

    async def send_message(
        self, chat_id: int, topic_id: int | None, content: dict[str, Any]
    ) -> None:
        """Send `content`, or log why Telegram rejects it, such as a user who blocked the bot."""
        # A preview would make Telegram fetch any URL that the model writes.
        options = {"chat_id": chat_id, "link_preview_options": {"is_disabled": True}}
        try:
            await self.call_method("sendMessage", message_thread_id=topic_id, **options, **content)
        except BotApiError as error:
            if error.migrate_to_chat_id:  # The group became a supergroup, which has another id.
                await self.send_message(error.migrate_to_chat_id, None, content)
            elif content.get("entities"):
                await self.send_message(chat_id, topic_id, {"text": content["text"]})
            elif topic_id:  # The topic may be closed or deleted.
                await self.send_message(chat_id, None, content)
            else:
                print_stderr(f"Skipped a message to chat {chat_id}. {error}")

    async def send_typing(self, chat_id: int, topic_id: int | None) -> None:
        with suppress(BotApiError):
            await self.call_method(
                "sendChatAction", chat_id=chat_id, message_thread_id=topic_id, action="typing"
            )

    async def _send_request(
        self, operation: str, path: str, body: dict[str, Any] | None = None
    ) -> httpx2.Response:
        delay_seconds = 0.25
        while True:
            error_body = _ErrorBody()
            try:
                response = await self._http.request(
                    "GET" if body is None else "POST",
                    self._base_url + path,
                    json=body,
                    timeout=_LONG_POLL_SECONDS + 20,
                )
            except httpx2.RequestError as error:
                status, reason = None, repr(error)
            else:
                if response.is_success:
                    return response
                with suppress(msgspec.DecodeError):
                    error_body = msgspec.json.decode(response.content, type=_ErrorBody)
                status = response.status_code
                reason = f"{status} {error_body.description}".strip()
            secret = self._token.partition(":")[2]
            summary = f"Telegram's {operation} failed: {reason}.".replace(secret, "[masked]")
            if status in (400, 403, 413) or (status == 404 and body is None):
                raise BotApiError(summary, error_body.parameters.migrate_to_chat_id)
            if status and status < 500 and status not in (408, 409, 429):
                raise CommandError(f"{summary} Check TELEGRAM_BOT_TOKEN and --telegram-url.")
            sleep_seconds = error_body.parameters.retry_after or delay_seconds
            print_stderr(f"{summary} Retrying in {sleep_seconds} s.")
            await trio.sleep(sleep_seconds)
            delay_seconds = min(delay_seconds * 2, _MAX_DELAY_SECONDS)
