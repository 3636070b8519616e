"""A strict Telegram Bot API server, after https://core.telegram.org/bots/api."""

import contextlib
import itertools
import json
import threading
import time
from urllib.parse import unquote

from tests.support.http_server import RequestHandler, run_http_server

BOT_TOKEN = "4242:dummy-secret_of-the-bot"
_MAX_DOWNLOAD_BYTES = 20 * 1024 * 1024


class _RequestError(Exception):
    def __init__(self, status, description, *, is_client_bug=False, **parameters):
        self.status, self.is_client_bug = status, is_client_bug
        self.body = {"ok": False, "error_code": status, "description": description}
        self.body |= {"parameters": parameters} if parameters else {}


def _require(condition, description):
    if not condition:
        raise _RequestError(400, f"Bad Request: {description}", is_client_bug=True)


def validate_message(text, entities=()):
    encoded = text.encode("utf-16-le")
    _require(text.strip(), "message text is empty")
    _require(len(encoded) <= 2 * 4096, "message is too long")
    for entity in entities:
        start, end = 2 * entity["offset"], 2 * (entity["offset"] + entity["length"])
        _require(entity["type"] in ("bold", "code", "pre"), "unsupported entity type")
        _require(0 <= start < end <= len(encoded), "entity ends after the end of the text")
        encoded[start:end].decode("utf-16-le")  # Raises if it splits a surrogate pair.


class TelegramApi:
    """Each Bot API method is an attribute of the same name, which rejects unknown parameters."""

    def __init__(self):
        self.updates, self.messages, self.actions, self.rejections = [], [], [], []
        self.blocked_chats = set()
        self.migrated_chats = {}  # From a group's id to its supergroup's.
        self.topics = set()  # The (chat id, thread id) of each open forum topic.
        self.flood_wait_seconds = 0  # The next sendMessage gets a 429 with this `retry_after`.
        self.files = {}
        self._chats = set()
        self._ids = itertools.count(1)
        self._condition = threading.Condition()
        self._poll_count = self._retry_time = 0

    def add_message(self, user_id, text=None, *, chat_id=None, **fields):
        with self._condition:
            number, chat_id = next(self._ids), chat_id or user_id
            self._chats.add(chat_id)
            message = {
                "message_id": number,
                "date": int(time.time()),
                "from": {"id": user_id, "is_bot": False, "first_name": "User"},
                "chat": {"id": chat_id, "type": "private" if chat_id > 0 else "group"},
            }
            message |= fields | ({"text": text} if text else {})
            self.updates.append({"update_id": 7000 + number, "message": message})
            self._condition.notify_all()

    def add_file(self, data, **fields):
        file_id = f"file{len(self.files)}"
        self.files[file_id] = data
        return {
            "file_id": file_id,
            "file_unique_id": f"u{file_id}",
            "file_size": len(data),
        } | fields

    def list_texts(self, chat_id):
        return [each["text"] for each in self.messages if each["chat_id"] == chat_id]

    def getMe(self):
        return {"id": 4242, "is_bot": True, "first_name": "santi", "username": "santi_bot"}

    def getUpdates(self, offset=0, limit=100, timeout=0, allowed_updates=()):
        _require(1 <= limit <= 100 and offset >= 0, "invalid limit or offset")
        with self._condition:
            self._poll_count += 1
            poll_number = self._poll_count
            self.updates[:] = [each for each in self.updates if each["update_id"] >= offset]
            self._condition.notify_all()
            self._condition.wait_for(
                lambda: self.updates or self._poll_count != poll_number, timeout
            )
            if self._poll_count != poll_number:
                raise _RequestError(409, "Conflict: terminated by other getUpdates request")
            return self.updates[:limit]

    def getFile(self, file_id):
        _require(file_id in self.files, "invalid file_id")
        _require(len(self.files[file_id]) <= _MAX_DOWNLOAD_BYTES, "file is too big")
        return {"file_id": file_id, "file_unique_id": f"u{file_id}", "file_path": f"d/{file_id}"}

    def _check_destination(self, chat_id, thread_id):
        _require(chat_id in self._chats, "chat not found")
        if new_id := self.migrated_chats.get(chat_id):
            description = "Bad Request: group chat was upgraded to a supergroup chat"
            raise _RequestError(400, description, migrate_to_chat_id=new_id)
        if thread_id and (chat_id, thread_id) not in self.topics:
            raise _RequestError(400, "Bad Request: message thread not found")

    def sendChatAction(self, chat_id, action, message_thread_id=0):
        self._check_destination(chat_id, message_thread_id)
        _require(action == "typing", "wrong parameter action in request")
        self.actions.append(chat_id)
        return True

    def sendMessage(
        self, chat_id, text, entities=(), link_preview_options=None, message_thread_id=0
    ):
        self._check_destination(chat_id, message_thread_id)
        _require(time.monotonic() >= self._retry_time, "retry_after was not honoured")
        validate_message(text, entities)
        if chat_id in self.blocked_chats:
            raise _RequestError(403, "Forbidden: bot was blocked by the user")
        if seconds := self.flood_wait_seconds:
            self.flood_wait_seconds, self._retry_time = 0, time.monotonic() + seconds
            raise _RequestError(429, "Too Many Requests", retry_after=seconds)
        self.messages.append(
            {"chat_id": chat_id, "text": text, "entities": entities, "topic": message_thread_id}
        )
        return {"message_id": next(self._ids), "chat": {"id": chat_id}, "text": text}


class _Handler(RequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        data = self.server.api.files.get(
            unquote(self.path).removeprefix(f"/file/bot{BOT_TOKEN}/d/")
        )
        self.send_body(404 if data is None else 200, data or b"")

    def do_POST(self):
        api, data = self.server.api, self.read_body()
        if len(data) < int(self.headers["Content-Length"]):
            return  # The client was killed.
        token, _, method = self.path.removeprefix("/bot").partition("/")
        try:
            if token != BOT_TOKEN:  # The path is quoted, as some reverse proxies do.
                raise _RequestError(401, f"Unauthorized: {self.path}")
            _require(self.headers["Content-Type"] == "application/json", "wrong content type")
            _require(None not in json.loads(data).values(), "a parameter is null")
            try:
                result = getattr(api, method)(**json.loads(data))
            except (AttributeError, TypeError, ValueError) as error:
                raise _RequestError(400, f"Bad Request: {error}", is_client_bug=True) from error
            status, body = 200, {"ok": True, "result": result}
        except _RequestError as error:
            status, body = error.status, error.body
            if error.is_client_bug:
                api.rejections.append(body)
        self.send_body(status, json.dumps(body).encode(), {"Content-Type": "application/json"})


@contextlib.contextmanager
def run_telegram_api():
    api = TelegramApi()
    with run_http_server(_Handler, api=api) as server:
        api.url = server.url
        yield api
        api.getUpdates()  # Ends the last long poll.
    assert not api.rejections
