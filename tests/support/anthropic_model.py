"""A strict scripted server for the Anthropic Messages API. It takes the steps of `model.py`."""

from tests.support.anthropic_requests import iterate_prefixes, parse_request, sign_thinking
from tests.support.model import ESTIMATED_USAGE, ScriptedModel, build_error_reply
from tests.support.model_requests import RequestRejectedError
from tests.support.model_streams import encode_sse

_LOOKBACK_BLOCKS = 20
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "content_filter": "refusal"}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def build_error(status, message, headers=None, **fields):
    """Return a step that fails with the API's error envelope."""
    error = {"type": _ERROR_TYPES.get(status, "api_error"), "message": message, **fields}
    return build_error_reply(
        status, {"type": "error", "error": error, "request_id": "req_1"}, headers
    )


def encode_event(event_type, **fields):
    return encode_sse({"type": event_type, **fields}, event_type)


def encode_block(index, start, *deltas):
    return [
        encode_event("content_block_start", index=index, content_block=start),
        *(encode_event("content_block_delta", index=index, delta=delta) for delta in deltas),
        encode_event("content_block_stop", index=index),
    ]


def encode_stop(stop_reason, **usage):
    delta = {"stop_reason": stop_reason, "stop_sequence": None}
    return [encode_event("message_delta", delta=delta, usage=usage), encode_event("message_stop")]


class ScriptedAnthropicModel(ScriptedModel):
    """A step's `finish` may be any `stop_reason`. Measured usage simulates the prompt cache."""

    def __init__(self, window_tokens=None):
        super().__init__(window_tokens)
        self._cached_prefixes = set()

    def reset(self, default):
        super().reset(default)
        self._cached_prefixes.clear()

    def _select_reply(self, path, headers, data):
        try:
            bearer_token = headers.get("Authorization", "").removeprefix("Bearer ")
            if (headers.get("x-api-key") or bearer_token or None) != self.key:
                raise RequestRejectedError("invalid x-api-key", 401)
            request = parse_request(path, headers, data)
        except RequestRejectedError as rejection:
            self.rejections.append(str(rejection))
            return None, build_error(rejection.status, str(rejection))
        if self.window_tokens and request.tokens > self.window_tokens:
            self.overflows.append(request)
            message = f"prompt is too long: {request.tokens} tokens > {self.window_tokens} maximum"
            return None, build_error(400, message)
        return request, self._pop_reply(request)

    def _encode_reply(self, request, reply):
        if reply.chunks is not None:
            return reply.chunks
        serial, prefixes = next(self._reply_numbers), list(iterate_prefixes(request.body))
        if reply.usage is ESTIMATED_USAGE:
            usage = self._measure_input(request, prefixes)
            output_tokens = self._estimate_output_tokens(reply)
        else:
            input_tokens, output_tokens = reply.usage or (0, 0)
            usage = {"input_tokens": input_tokens}
        message = {
            "id": f"msg_{serial}",
            "type": "message",
            "role": "assistant",
            "model": request.body["model"],
            "content": [],
            "usage": usage | {"output_tokens": min(output_tokens, 1)},
        }
        events = [encode_event("message_start", message=message), encode_event("ping")]
        for index, block in enumerate(_list_blocks(reply, serial, prefixes[-1][2])):
            events += encode_block(index, *block)
        if reply.stay_open:
            return events[:-1]
        is_tool_use = reply.calls and reply.finish == "stop"
        stop_reason = "tool_use" if is_tool_use else _STOP_REASONS.get(reply.finish, reply.finish)
        return events + encode_stop(stop_reason, output_tokens=output_tokens)

    def _measure_input(self, request, prefixes):
        breakpoints = [index for index, each in enumerate(prefixes) if "cache_control" in each[1]]
        if "cache_control" in request.body:
            breakpoints.append(len(prefixes) - 1)
        read_tokens = cached_tokens = 0
        for index in breakpoints:
            for _, _, digest, tokens in prefixes[max(index + 1 - _LOOKBACK_BLOCKS, 0) : index + 1]:
                if digest in self._cached_prefixes:
                    read_tokens = max(read_tokens, tokens)
            cached_tokens = prefixes[index][3]
        self._cached_prefixes.update(prefixes[index][2] for index in breakpoints)
        return {
            "input_tokens": max(request.tokens - cached_tokens, 0),
            "cache_read_input_tokens": read_tokens,
            "cache_creation_input_tokens": cached_tokens - read_tokens,
        }


def _list_blocks(reply, serial, prefix_digest):
    """Yield each content block as its start followed by its deltas."""
    if reply.thinking:
        signature = sign_thinking(reply.thinking, prefix_digest)
        yield (
            {"type": "thinking", "thinking": "", "signature": ""},
            {"type": "thinking_delta", "thinking": reply.thinking},
            {"type": "signature_delta", "signature": signature},
        )
    if reply.deltas:
        deltas = [{"type": "text_delta", "text": delta} for delta in reply.deltas]
        yield {"type": "text", "text": ""}, *deltas
    for index, (name, arguments) in enumerate(reply.calls):
        fragments = ("", arguments[:5], arguments[5:])
        deltas = [{"type": "input_json_delta", "partial_json": each} for each in fragments]
        call_id = f"toolu_{serial}_{index}"
        yield {"type": "tool_use", "id": call_id, "name": name, "input": {}}, *deltas
