"""A scripted model behind a strict local HTTP server that implements both OpenAI APIs.

with ScriptedModel() as model:
    model.queue_replies(build_shell_reply("ls"), build_text_reply("done"))
    ...  # Point a profile at model.url with model.key.
    assert model.requests[-1].messages[-1].role == "tool"
"""

import collections
import contextlib
import itertools
import json
import re
import select
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from tests.support.model_requests import (
    RequestRejectedError,
    check_alternation,
    check_short_ids,
    read_request,
    validate_request,
)
from tests.support.model_streams import generate_chat_stream, generate_responses_stream

ESTIMATED_USAGE = object()


@dataclass
class Reply:
    deltas: list = field(default_factory=list)
    thinking: str | None = None
    calls: list = field(default_factory=list)
    usage: object = ESTIMATED_USAGE
    finish: str = "stop"
    delay_seconds: float = 0
    gate: threading.Event | None = None
    stay_open: bool = False
    status: int = 200
    headers: dict = field(default_factory=dict)
    chunks: list | None = None


def build_text_reply(text, thinking=None, *, deltas=1, calls=(), **options):
    """Stream `text` as `deltas` (a count, or a list of strings), followed by `calls`.

    `calls` contains (name, arguments) pairs. The shell and tool builders accept these options too:
    `usage`: (input, output) tokens, or None to report none. `finish`: "stop" or "length".
    `delay_seconds`: a delay before each event. `gate`: a threading.Event to wait for first.
    """
    if isinstance(deltas, int):
        offsets = [len(text) * n // deltas for n in range(deltas + 1)]
        deltas = [text[start:end] for start, end in itertools.pairwise(offsets)]
    calls = [(name, a if isinstance(a, str) else json.dumps(a)) for name, a in calls]
    return Reply([delta for delta in deltas if delta], thinking, calls, **options)


def build_shell_reply(*commands, **args):
    """One shell call per command. Keywords that are not reply options become its arguments."""
    option_names = ("text", "thinking", "usage", "finish", "delay_seconds", "gate")
    options = {"text": ""} | {name: args.pop(name) for name in option_names if name in args}
    return build_text_reply(calls=[("shell", {"command": c, **args}) for c in commands], **options)


def build_tool_reply(name, arguments, *, text="", **options):
    """Call one tool. String `arguments` are sent unchanged, so they may be malformed JSON."""
    return build_text_reply(text, calls=[(name, arguments)], **options)


def build_error_reply(status, body=None, headers=None):
    """An HTTP error response. `body` is bytes or a JSON-serializable value."""
    if body is None:
        body = {"error": {"message": f"scripted failure {status}"}}
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", **(headers or {})}
    return Reply(status=status, headers=headers, chunks=[data])


def build_raw_reply(*chunks, **options):
    """A 200 response of exactly `chunks`. `stay_open=True` then waits for a disconnect."""
    return Reply(chunks=list(chunks), **options)


def build_stalled_reply(text=""):
    """Send `text`, then keep the response open until the client disconnects."""
    return build_text_reply(text, stay_open=True)


def build_summary_handler(handler):
    """Return a handler that writes summaries of maximum length and passes other requests on."""

    def write_summary(request):
        return build_text_reply(
            "summary " * int(re.search(r"at most (\d+) words", request.instructions)[1])
        )

    return lambda request: handler(request) if request.tools else write_summary(request)


class ScriptedModel:
    """Replies come from `queue_replies`, then from `default`. A rejected request consumes none.

    `requests` records the accepted requests. `rejections` records the errors of the others, except
    those over `window_tokens`, which are in `overflows`; clear it once a test has checked it.
    `strict_alternation` and `short_call_ids` add the rules of strict chat templates.
    """

    def __init__(self, window_tokens=None, *, require_reasoning=False):
        self.window_tokens = window_tokens
        self.require_reasoning = require_reasoning
        self.strict_alternation = False
        self.short_call_ids = False
        self.key = "sk-scripted-0123456789"
        self.default = lambda request: build_text_reply("ok")
        self.requests = []
        self.rejections = []
        self.overflows = []
        self.connection_count = 0
        self._replies = collections.deque()
        self._reply_numbers = itertools.count(1)
        self._sockets = set()
        self._streams = set()
        self._lock = threading.Lock()

    def queue_replies(self, *replies):
        """Each element is a `Reply`, or a function from the request to a `Reply`."""
        self._replies.extend(replies)

    def reset(self, default):
        self.default = default
        for record in (self._replies, self.requests, self.rejections, self.overflows):
            record.clear()

    @property
    def open_stream_count(self):
        return len(self._streams)

    @property
    def open_connection_count(self):
        return len(self._sockets)

    def drop_connections(self):
        for connection in list(self._sockets):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/v1"
        self._acceptor = threading.Thread(target=self._accept_connections, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *error):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.drop_connections()

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                connection, address = self._listener.accept()
                self.connection_count += 1
                self._sockets.add(connection)
                threading.Thread(
                    target=self._serve_connection, args=(connection, address), daemon=True
                ).start()

    def _serve_connection(self, connection, address):
        with connection, contextlib.suppress(OSError):
            _Handler(connection, address, self)
        self._sockets.discard(connection)

    def _select_reply(self, path, headers, data):
        try:
            if headers.get("Authorization") != (self.key and f"Bearer {self.key}"):
                raise RequestRejectedError("Incorrect API key provided", 401, "invalid_api_key")
            request = read_request(path, headers, data)
            validate_request(request, self.require_reasoning)
            if self.strict_alternation:
                check_alternation(request)
            if self.short_call_ids:
                check_short_ids(request)
        except RequestRejectedError as rejection:
            self.rejections.append(str(rejection))
            error = {"message": str(rejection), "code": rejection.code}
            return None, build_error_reply(rejection.status, {"error": error})
        if self.window_tokens and request.tokens > self.window_tokens:
            self.overflows.append(request)
            message = (
                f"This model's maximum context length is {self.window_tokens} tokens. "
                f"However, your messages resulted in {request.tokens} tokens."
            )
            error = {"message": message, "code": "context_length_exceeded"}
            return None, build_error_reply(400, {"error": error})
        return request, self._pop_reply(request)

    def _pop_reply(self, request):
        """Record `request`, and return the next queued reply or the default."""
        with self._lock:
            self.requests.append(request)
            reply = self._replies.popleft() if self._replies else self.default
        return reply(request) if callable(reply) else reply

    def _estimate_output_tokens(self, reply):
        texts = [*reply.deltas, reply.thinking or "", *(arguments for _, arguments in reply.calls)]
        return sum(map(len, texts)) // 4 + 1

    def _encode_reply(self, request, reply):
        if reply.chunks is not None:
            return reply.chunks
        usage = reply.usage
        if usage is ESTIMATED_USAGE:
            usage = (request.tokens, self._estimate_output_tokens(reply))
        stream = generate_chat_stream if request.api == "chat" else generate_responses_stream
        return list(stream(request, reply, usage, next(self._reply_numbers)))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        """Serve the model list, which uses no tokens and so is not recorded in `requests`."""
        key = self.server.key
        is_authorized = self.headers.get("Authorization") == (key and f"Bearer {key}")
        reply = build_error_reply(200, {"data": []}) if is_authorized else build_error_reply(401)
        self._send_reply(reply, reply.chunks)

    def do_POST(self):
        model = self.server
        size = int(self.headers["Content-Length"])
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionResetError
        model._streams.add(self)
        try:
            request, reply = model._select_reply(self.path, self.headers, data)
            self._send_reply(reply, model._encode_reply(request, reply))
        finally:
            model._streams.discard(self)

    def _send_reply(self, reply, chunks):
        while reply.gate and not reply.gate.wait(0.01):
            self._sleep_while_connected(0)
        headers = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        lines = [f"{name}: {value}\r\n" for name, value in (headers | reply.headers).items()]
        pending = [f"HTTP/1.1 {reply.status} Scripted\r\n{''.join(lines)}\r\n".encode()]
        for chunk in filter(None, chunks):
            if reply.delay_seconds:
                self.wfile.write(b"".join(pending))
                pending.clear()
                self._sleep_while_connected(reply.delay_seconds)
            pending.append(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"".join(pending) + (b"" if reply.stay_open else b"0\r\n\r\n"))
        while reply.stay_open:
            self._sleep_while_connected(60)

    def _sleep_while_connected(self, seconds):
        """Sleep, but raise `ConnectionResetError` as soon as the client disconnects."""
        poller = select.poll()
        poller.register(self.connection, select.POLLRDHUP)
        if poller.poll(seconds * 1000):
            raise ConnectionResetError

    def log_message(self, *args):
        pass
