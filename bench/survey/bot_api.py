"""A mock of the Telegram Bot API methods that a text conversation needs, on loopback."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

BOT_TOKEN = "1:dummy-survey-token"
USER_ID = 7


class MockBotApi:
    def __init__(self) -> None:
        self.url = ""
        self.is_polled = asyncio.Event()
        self.sent_texts: asyncio.Queue[str] = asyncio.Queue()
        self._updates: list[dict[str, Any]] = []
        self._has_updates = asyncio.Event()
        self._update_count = 0

    def add_message(self, chat_id: int, text: str) -> None:
        self._update_count += 1
        sender = {"chat": {"id": chat_id}, "from": {"id": USER_ID}}
        message = sender | {"message_id": self._update_count, "text": text}
        self._updates.append({"update_id": self._update_count, "message": message})
        self._has_updates.set()

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[None]:
        server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield
        finally:
            self._has_updates.set()  # Ends a pending long poll.
            server.close()

    async def _handle_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = re.search(r"(?i)content-length: (\d+)", head)
                parameters = json.loads(await reader.readexactly(int(length[1]))) if length else {}
                method = head.split()[1].removeprefix(f"/bot{BOT_TOKEN}/")
                result = await self._call_method(method, parameters)
                status = b"404 Not Found" if result is None else b"200 OK"
                body = json.dumps({"ok": result is not None, "result": result}).encode()
                writer.write(b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n" % (status, len(body)))
                writer.write(body)
        writer.close()

    async def _call_method(self, method: str, parameters: dict[str, Any]) -> object:
        """Return None for an unknown method or a wrong token."""
        match method:
            case "getMe":
                return {"id": 1, "username": "survey_bot"}
            case "getUpdates":
                self.is_polled.set()
                offset = parameters.get("offset", 0)
                self._updates = [each for each in self._updates if each["update_id"] >= offset]
                if not self._updates:
                    self._has_updates.clear()
                    await self._has_updates.wait()
                return self._updates[:100]
            case "sendMessage":
                self.sent_texts.put_nowait(parameters["text"])
                return {"message_id": 1}
            case "sendChatAction":
                return True
        return None
