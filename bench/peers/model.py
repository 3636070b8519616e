"""A mock chat completions server. Replies are pre-encoded to minimise its CPU usage."""

import asyncio
import json
import sys
import time
from dataclasses import dataclass
from typing import cast

import httptools
import uvloop

from bench import model_script
from bench.model_script import Mode

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}


def encode_frame(**fields: object) -> bytes:
    common = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "bench"}
    return f"data: {json.dumps(common | fields, separators=(',', ':'))}\n\n".encode()


def encode_delta(finish_reason: str | None = None, **fields: object) -> bytes:
    return encode_frame(choices=[{"index": 0, "delta": fields, "finish_reason": finish_reason}])


def encode_chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def encode_stream_end(finish_reason: str, prefix: bytes = b"") -> bytes:
    last = encode_delta(finish_reason) + encode_frame(choices=[], usage=USAGE) + b"data: [DONE]\n\n"
    return encode_chunk(prefix + last) + encode_chunk(b"")


def encode_completion(finish_reason: str, **fields: object) -> bytes:
    """Encode the whole response to a request that does not stream."""
    choice = {
        "index": 0,
        "message": {"role": "assistant", **fields},
        "finish_reason": finish_reason,
    }
    common = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "bench"}
    body = json.dumps(common | {"choices": [choice], "usage": USAGE}).encode()
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % len(body) + body


INSTANT_COMPLETION = encode_completion("stop", content=model_script.REPLY)
PACED_DELTA_TEMPLATE = encode_delta(content=f"{model_script.TIME_MARKER}%.6f ")


def build_replies() -> dict[Mode, bytes]:
    first, word = (
        encode_delta(role="assistant", content=model_script.WORD),
        encode_delta(content=model_script.WORD),
    )
    instant_reply = HEAD + encode_stream_end("stop", first + word * (model_script.REPLY_DELTAS - 1))
    function = {"name": "shell", "arguments": json.dumps({"command": "sleep 60"})}
    call = {"index": 0, "id": "call_1", "type": "function", "function": function}
    capability_arguments = {"command": "echo $SANTI_JOB_CREATE_CAPABILITY > capability"}
    capability_call = call | {
        "function": {"name": "shell", "arguments": json.dumps(capability_arguments)}
    }
    # Closing keeps idle pooled connections out of the count of leaked descriptors.
    closing_head = HEAD[:-2] + b"Connection: close\r\n\r\n"
    return {
        Mode.INSTANT: instant_reply,
        Mode.SLOW: instant_reply,
        Mode.BURST: HEAD
        + encode_stream_end("stop", first + word * (model_script.BURST_DELTAS - 1)),
        Mode.CAPABILITY: HEAD
        + encode_stream_end(
            "tool_calls", encode_delta(role="assistant", tool_calls=[capability_call])
        ),
        Mode.REJECT: b"HTTP/1.1 400 Bad Request\r\nContent-Length: 2\r\n\r\n{}",
        Mode.HANG: HEAD + encode_chunk(first),
        Mode.SHELL: closing_head
        + encode_stream_end("tool_calls", encode_delta(role="assistant", tool_calls=[call])),
    }


@dataclass
class State:
    replies: dict[Mode, bytes]
    calls: int = 0
    hanging: int = 0
    replied_at: float = 0
    last_request: bytes = b""


class ModelProtocol(asyncio.Protocol):
    def __init__(self, state: State) -> None:
        self.state = state
        self.parser = httptools.HttpRequestParser(self)
        self.body: list[bytes] = []
        self.hanging = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.state.hanging -= self.hanging

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.body.append(body)

    def on_message_complete(self) -> None:
        request, self.body = b"".join(self.body), []
        if self.parser.get_method() == b"GET":
            self.send_state()
            return
        self.state.calls += 1
        self.state.last_request = request
        mode = parse_mode(request)
        is_streaming = b'"stream":true' in request
        if mode is Mode.CALLS:
            self.send_tool_calls(parse_tool_calls(request, self.state.calls), is_streaming)
        elif not is_streaming:
            self.write(INSTANT_COMPLETION)
        elif mode is Mode.PACED:
            self.write(HEAD)
            delta_count, rate = map(int, get_mode_argument(request).split(b","))
            self.send_paced_delta(delta_count, time.monotonic(), 1 / rate)
        elif mode is Mode.SLOW:
            loop = asyncio.get_running_loop()
            loop.call_later(model_script.SLOW_SECONDS, self.write, self.state.replies[mode])
        else:
            self.hanging = mode is Mode.HANG
            self.state.hanging += self.hanging
            self.write(self.state.replies[mode])

    def send_tool_calls(self, calls: list[dict[str, object]], is_streaming: bool) -> None:
        if is_streaming:
            delta = encode_delta(role="assistant", tool_calls=calls)
            self.write(HEAD + encode_stream_end("tool_calls", delta))
        else:
            self.write(encode_completion("tool_calls", tool_calls=calls))

    def send_paced_delta(self, remaining_count: int, due_time: float, interval: float) -> None:
        if not remaining_count:
            self.write(encode_stream_end("stop"))
            return
        now, due_time = time.monotonic(), due_time + interval
        self.write(encode_chunk(PACED_DELTA_TEMPLATE % now))
        asyncio.get_running_loop().call_later(
            due_time - now, self.send_paced_delta, remaining_count - 1, due_time, interval
        )

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.state.replied_at = time.monotonic()
            self.transport.write(data)

    def send_state(self) -> None:
        state = self.state
        messages = state.last_request.count(b'"role"')
        counts = {"calls": state.calls, "hanging": state.hanging, "messages": messages}
        counts["replies"] = state.last_request.count(model_script.REPLY.strip().encode())
        body = json.dumps(counts | {"replied_at": state.replied_at}).encode()
        self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


def parse_mode(request: bytes) -> Mode:
    """Search from the end, so that a long history costs no more than a short one."""
    marker_index = request.rfind(model_script.MODE_MARKER.encode())
    if marker_index < 0:
        return Mode.INSTANT
    start = marker_index + len(model_script.MODE_MARKER)
    mode = Mode(request[start : request.index(b";", start)].decode())
    is_single_use = mode in (Mode.CAPABILITY, Mode.CALLS)
    return Mode.INSTANT if is_single_use and request.find(b'"tool_call_id"', start) > 0 else mode


def get_mode_argument(request: bytes) -> bytes:
    return request.rpartition(model_script.MODE_MARKER.encode())[2].split(b";", 2)[1]


def parse_tool_calls(request: bytes, request_number: int) -> list[dict[str, object]]:
    encoded_calls = get_mode_argument(request)
    return [
        {
            "index": index,
            "id": f"call_{request_number}_{index}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for index, (name, arguments) in enumerate(json.loads(bytes.fromhex(encoded_calls.decode())))
    ]


async def run_server(port: int) -> None:
    state = State(build_replies())
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: ModelProtocol(state), "127.0.0.1", port, backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(run_server(int(sys.argv[1])))
