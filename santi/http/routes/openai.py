"""The OpenAI-compatible routes: their response bodies, stream chunks and error format."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from typing import Any

import msgspec
import trio

from santi.http.exchange import Exchange, Stream
from santi.http.routing import Access, Route
from santi.operations.chat import completions, replies
from santi.operations.chat.request import ChatRequest
from santi_estate.errors import SantiError
from santi_estate.records.souls import Soul
from santi_estate.records.usage import Tokens

PREFIX = "/v1/"
_JSON = "application/json"
_END_USER_HEADERS = ("x-openwebui-user-id", "x-openwebui-chat-id")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

type Json = dict[str, Any]


async def list_models(exchange: Exchange) -> Json:
    souls = exchange.call_operation(completions.list_allowed_souls)
    return {"object": "list", "data": [_build_model(soul) for soul in souls]}


async def get_model(exchange: Exchange, model: str) -> Json:
    return _build_model(exchange.call_operation(completions.require_allowed_soul, model))


async def create_chat_completion(exchange: Exchange) -> Stream:
    request = await exchange.decode_body(_REQUEST_DECODER)
    chunks = _generate_response(exchange, request)
    # An error before the first chunk is raised here, and so gets its HTTP status.
    first_chunk = await anext(chunks)
    if request.stream:
        return Stream(chunks, "text/event-stream")
    if not first_chunk:
        return Stream(chunks, _JSON)
    await chunks.aclose()
    return Stream(first_chunk, _JSON)


def encode_error(error: SantiError) -> bytes:
    default_type = "invalid_request_error" if error.status < 500 else "server_error"
    error_type = _ERROR_TYPES.get(error.status, default_type)
    body = {"message": error.message, "type": error_type, "param": error.field, "code": error.code}
    return msgspec.json.encode({"error": body})


async def _generate_response(exchange: Exchange, request: ChatRequest) -> AsyncGenerator[bytes]:
    """The first item is a complete JSON body, or is empty if the body follows in chunks."""
    receipt = await exchange.call_operation(
        completions.accept_request,
        request,
        idempotency_key=exchange.get_header("idempotency-key"),
        is_retry=exchange.get_header("x-stainless-retry-count") not in ("", "0"),
        forwarded_ids=[exchange.get_header(name) for name in _END_USER_HEADERS],
    )
    exchange.response_headers |= {"X-Request-Id": receipt.id, "X-Santi-Strand-Id": receipt.strand}
    envelope = {
        "id": f"chatcmpl-{receipt.id}",
        "object": "chat.completion.chunk" if request.stream else "chat.completion",
        "created": _convert_timestamp(receipt.steps[0].occurred),
        "model": request.model,
    }
    reader = replies.ReplyReader(exchange.runtime, receipt)
    chunks = (
        _generate_events(reader, envelope, request)
        if request.stream
        else _generate_json(reader, envelope, exchange)
    )
    async with replies.stop_on_disconnect(exchange.runtime, receipt.id), aclosing(chunks):
        async for chunk in chunks:
            yield chunk


async def _generate_json(
    reader: replies.ReplyReader, envelope: Json, exchange: Exchange
) -> AsyncGenerator[bytes]:
    content, has_started = "", False
    try:
        async with aclosing(reader.iter_text(is_streamed=False)) as fragments:
            async for text in fragments:
                content += text
                if not text:
                    yield b"\n" if has_started else b""
                    has_started = True
    except SantiError as error:
        if not has_started:
            raise
        yield encode_error(error)
        # The status 200 is already sent. An unterminated body makes an SDK retry, and the retry
        # receives the error with its status.
        if exchange.request.http_version != "2":
            exchange.request.scope["state"]["channel"].cancel_scope.cancel()
            await trio.lowlevel.checkpoint()
        return
    message = {"role": "assistant", "content": content, "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
    yield msgspec.json.encode(envelope | {"choices": [choice], "usage": _build_usage(reader.usage)})


async def _generate_events(
    reader: replies.ReplyReader, envelope: Json, request: ChatRequest
) -> AsyncGenerator[bytes]:
    def encode_chunk(**fields: object) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(envelope | fields)

    def encode_delta(delta: Json, finish_reason: str | None = None) -> bytes:
        return encode_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    yield b""
    yield encode_delta({"role": "assistant", "content": ""})
    try:
        async with aclosing(reader.iter_text(is_streamed=True)) as fragments:
            async for text in fragments:
                yield encode_delta({"content": text}) if text else b": keep-alive\n\n"
    except SantiError as error:
        yield b"data: %b\n\n" % encode_error(error)
        return
    ending = encode_delta({}, "stop")
    if request.stream_options and request.stream_options.include_usage:
        ending += encode_chunk(choices=[], usage=_build_usage(reader.usage))
    yield ending + b"data: [DONE]\n\n"


def _build_usage(tokens: Tokens) -> Json:
    return {
        "prompt_tokens": tokens.input,
        "completion_tokens": tokens.output,
        "total_tokens": tokens.input + tokens.output,
        "prompt_tokens_details": {"cached_tokens": tokens.cached},
    }


def _build_model(soul: Soul) -> Json:
    created = _convert_timestamp(soul.created)
    return {"id": soul.id, "object": "model", "created": created, "owned_by": "santi"}


def _convert_timestamp(timestamp: str) -> int:
    return int(datetime.fromisoformat(timestamp).timestamp())


_REQUEST_DECODER = msgspec.json.Decoder(ChatRequest)
ROUTES = [
    Route("GET", "models", list_models, prefix=PREFIX, access=Access.OPERATOR_OR_ZONE),
    Route("GET", "models/{model}", get_model, prefix=PREFIX, access=Access.OPERATOR_OR_ZONE),
    Route(
        "POST",
        "chat/completions",
        create_chat_completion,
        prefix=PREFIX,
        access=Access.OPERATOR_OR_ZONE,
        raw_bodies=(_JSON,),  # Read by the handler, because unknown fields are accepted.
    ),
]
