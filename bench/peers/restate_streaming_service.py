"""One shard of Restate conversations that stream their deltas to subscribers.

Restate does not stream, so deltas bypass it through in-process queues. A subscriber must therefore
be connected to the process that runs its conversation, and each core gets a service of its own.
"""

import asyncio
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

import restate
import uvicorn
import uvloop
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from hypercorn.asyncio import serve

from bench.peers.restate_service import build_config, create_conversation_object
from bench.peers.sse_service import encode_delta_frame

events_app = FastAPI()
queues: defaultdict[str, list[asyncio.Queue[bytes]]] = defaultdict(list)


@events_app.get("/events/{key}")
async def stream_events(key: str) -> StreamingResponse:
    queue: asyncio.Queue[bytes] = asyncio.Queue()
    queues[key].append(queue)

    async def generate_chunks() -> AsyncIterator[bytes]:
        while True:
            first = await queue.get()
            yield first + b"".join([queue.get_nowait() for _ in range(queue.qsize())])

    return StreamingResponse(generate_chunks(), media_type="text/event-stream")


def publish_delta(key: str, text: str) -> None:
    frame = encode_delta_frame(text)
    for queue in queues[key]:
        queue.put_nowait(frame)


async def run_shard(name: str, service_port: int, events_port: int) -> None:
    service: Any = restate.app([create_conversation_object(name, publish_delta)])
    events_config = uvicorn.Config(events_app, "127.0.0.1", events_port, access_log=False)
    await asyncio.gather(
        serve(service, build_config(service_port)), uvicorn.Server(events_config).serve()
    )


if __name__ == "__main__":
    uvloop.run(run_shard(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
