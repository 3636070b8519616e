"""Subscribe to a server's event stream, reconnecting after disconnects and restarts."""

import json
import time
from collections.abc import Generator, Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple
lazy import threading

from santi_contract.http_client import (
    RECONNECT_TIMEOUT_SECONDS,
    Client,
    CommandError,
    UnreachableError,
)
from santi_contract.sse import EventParser

DISCONNECTED = "lost"  # Name of the synthetic event that `stream_events` yields on a disconnect.


class Event(NamedTuple):
    name: str
    payload: dict[str, Any]
    frame: str = ""  # In the server's wire format.
    id: str | None = None


def stream_events(
    client: Client, path: str, closed: threading.Event | None = None
) -> Generator[Event]:
    """Yield events indefinitely. Each connection begins with `open` and ends with `DISCONNECTED`.

    Failure of the first connection raises. Reconnects are retried for `RECONNECT_TIMEOUT_SECONDS`.
    Once `closed` is set, the stream ends at its next event or keep-alive.
    """

    def is_open() -> bool:
        return not (closed and closed.is_set())

    headers = {"Accept": "text/event-stream"}
    disconnected_at: float | None = None
    while is_open():
        connected = False
        try:
            with client.open("GET", path, headers=headers) as response:
                for event in _parse_events(takewhile(lambda _: is_open(), response.iter_chunks())):
                    connected = True
                    if event.id:
                        headers["Last-Event-ID"] = event.id
                    yield event
            raise UnreachableError(f"The server at {client.base_url} ended the event stream.")
        except CommandError as error:
            if not error.transient:
                raise
            if connected:
                disconnected_at = time.monotonic()
            elif (
                disconnected_at is None
                or time.monotonic() - disconnected_at > RECONNECT_TIMEOUT_SECONDS
            ):
                raise
        if connected:
            yield Event(DISCONNECTED, {})
        assert disconnected_at is not None
        time.sleep(min(0.05 + (time.monotonic() - disconnected_at) / 10, 2))


def _parse_events(chunks: Iterable[bytes]) -> Iterator[Event]:
    parser = EventParser()  # Unlimited, since a subscription has no end.
    for chunk in chunks:
        for fields in parser.feed(chunk):
            name, data, event_id = (field.decode(errors="replace") for field in fields)
            frame = (f"id: {event_id}\n" if event_id else "") + f"event: {name}\ndata: {data}"
            yield Event(name, json.loads(data).get("payload", {}), frame, event_id or None)
