"""Best-case FastAPI fan-out: pre-encoded frames, no model call, and no storage."""

import asyncio
import sys
from collections.abc import AsyncIterator

import msgspec
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from bench import model_script

app = FastAPI()
queues: set[asyncio.Queue[bytes]] = set()


@app.get("/events")
async def stream_events() -> StreamingResponse:
    queue: asyncio.Queue[bytes] = asyncio.Queue()
    queues.add(queue)

    async def generate_frames() -> AsyncIterator[bytes]:
        try:
            while True:
                yield await queue.get()
        finally:
            queues.discard(queue)

    return StreamingResponse(generate_frames(), media_type="text/event-stream")


@app.post("/burst")
async def publish_burst() -> None:
    frame = encode_delta_frame(model_script.WORD)
    for queue in queues:
        for _ in range(model_script.BURST_DELTAS):
            queue.put_nowait(frame)


def encode_delta_frame(text: str) -> bytes:
    """Return a frame with santi's fields, so that both send about as many bytes."""
    key = "0" * 32
    payload = {"type": "message", "beat": "delta", "message": f"stream_turn_{key}"}
    payload |= {"turn": f"turn_{key}", "role": "soul", "text": text}
    event = {"id": f"stream_{key}", "strand": f"ss_{key}", "created": "2026-01-01T00:00:00.000Z"}
    data = msgspec.json.encode({**event, "payload": payload}).decode()
    return f"id: {event['id']}\nevent: message\ndata: {data}\n\n".encode()


if __name__ == "__main__":
    port = int(sys.argv[1])
    uvicorn.run(app, host="127.0.0.1", port=port, access_log=False, timeout_keep_alive=3600)
