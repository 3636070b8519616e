"""Properties of the Anthropic stream reader and of inline reasoning."""

import contextlib
import json

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from santi.config.settings import Profile
from santi.providers.adapter import ReplyReader
from santi.providers.anthropic.client import AnthropicClient
from santi.providers.anthropic.reader import MessagesReader
from santi.providers.inline_reasoning import InlineReasoningParser
from santi.providers.protocol import AssistantItem, Call, ProviderError
from tests.support.fuzzing import (
    CHUNK_SIZES,
    build_dict_strategy,
    build_text_strategy,
    fuzz,
    split_into_chunks,
)

CLIENT = AnthropicClient("test", Profile(kind="anthropic_messages", model="m", api_key="dummy"))
TEXT = build_text_strategy("a", " ", "\n\n", "é", "🙂", '"', "\\", "}]}", max_size=3)
BLOCK = st.one_of(
    st.fixed_dictionaries({"type": st.just("text"), "text": TEXT}),
    st.fixed_dictionaries(
        {"type": st.just("thinking"), "thinking": TEXT, "signature": st.just("signed")}
    ),
    st.just({"type": "redacted_thinking", "data": "opaque"}),
    st.fixed_dictionaries({"type": st.just("tool_use"), "input": build_dict_strategy(key=TEXT)}),
)


def split_utf16(text, chunk_sizes):
    """Return chunks whose boundaries may be inside a surrogate pair."""
    data = text.encode("utf-16-le")
    chunks = split_into_chunks(data, [2 * size for size in chunk_sizes])
    return [chunk.decode("utf-16-le", "surrogatepass") for chunk in chunks]


def generate_events(blocks, chunk_sizes):
    for index, block in enumerate(blocks):
        start, deltas = dict(block), []
        if block["type"] == "tool_use":
            arguments = json.dumps(block["input"], ensure_ascii=False)
            deltas = [{"partial_json": each} for each in split_utf16(arguments, chunk_sizes)]
            start["input"] = {}
        for field in ("text", "thinking"):
            if field in block:
                deltas = [{field: each} for each in split_utf16(start.pop(field), chunk_sizes)]
        if "signature" in block:
            deltas.append({"signature": start.pop("signature")})
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}


def read_events(events, emitted):
    reader = MessagesReader(CLIENT, emitted.append)
    for event in events:
        reader.feed(json.dumps(event).encode())
    reader.finish()
    return reader


@fuzz
@example(
    [{"type": "thinking", "thinking": "a", "signature": "s"}, {"type": "text", "text": "\n\n"}], [1]
)
@given(st.lists(BLOCK, max_size=5), CHUNK_SIZES)
def test_reply_with_thinking_is_replayed_as_received(blocks, chunk_sizes):
    blocks = [
        block | {"id": f"toolu_{index}", "name": "shell"} if "input" in block else block
        for index, block in enumerate(
            [{"type": "redacted_thinking", "data": "x"}, *blocks, {"type": "tool_use", "input": {}}]
        )
    ]
    emitted = []
    text = "".join(read_events(generate_events(blocks, chunk_sizes), emitted).text_deltas)
    assert text == "\n\n".join(block["text"] for block in blocks if block.get("text"))

    stored_text = text if text.strip() else ""  # The timeline stores no blank message.
    calls = [each for each in emitted if isinstance(each, Call)]
    replayed = json.loads(CLIENT.encode(AssistantItem(stored_text, "", calls, emitted[-1].replay)))
    assert replayed["content"] == [block for block in blocks if block.get("text", "a").strip()]


WORD = build_text_strategy("a", "\ud83d", "\ude00", "{", max_size=2)
COUNT = st.sampled_from([None, -1, 0, 256, 2**64, "1"])
EVENT = st.fixed_dictionaries(
    {
        "type": st.sampled_from(["content_block_delta", "message_delta", "message_start", "ping"]),
        "delta": build_dict_strategy(text=WORD, thinking=WORD, signature=WORD, partial_json=WORD),
        "usage": build_dict_strategy(input_tokens=COUNT, cache_read_input_tokens=COUNT),
        "message": build_dict_strategy(id=WORD),
    }
)
START = st.fixed_dictionaries(
    {"type": st.sampled_from(["text", "thinking", "redacted_thinking", "tool_use", "new_type"])},
    optional={"id": WORD, "name": WORD, "data": WORD, "input": st.dictionaries(WORD, WORD | COUNT)},
)


@fuzz
@given(START, st.lists(EVENT, max_size=4), st.sampled_from(["end_turn", "max_tokens", "refusal"]))
def test_events_from_a_malformed_anthropic_stream_are_serializable(start, events, stop_reason):
    emitted = []
    stop = {"type": "message_delta", "delta": {"stop_reason": stop_reason}}
    with contextlib.suppress(ProviderError):
        read_events(
            [{"type": "content_block_start", "content_block": start}, *events, stop], emitted
        )
    assert msgspec.msgpack.encode(emitted)


def separate_reasoning(deltas):
    reader = ReplyReader(CLIENT, lambda _: None)
    for delta in deltas:
        reader.add_text(delta)
    reader.flush_text(has_calls=False)
    return "".join(reader.reasoning_deltas), "".join(reader.text_deltas)


TAGS = ("<think>", "</think>", "[THINK]", "[/THINK]", "<thinking>")


@fuzz
@given(build_text_strategy(*TAGS, "<", "</th", " ", "\n", "`", "a", "🙂"), CHUNK_SIZES)
def test_inline_reasoning_is_independent_of_chunking_and_loses_no_text(content, chunk_sizes):
    reasoning, text = separate_reasoning(split_utf16(content, chunk_sizes))
    assert (reasoning, text) == separate_reasoning([content])
    assert content.endswith(text)
    assert all((reasoning + text).count(each) == content.count(each) for each in "a`🙂")
    if not any(tag in content for tag in TAGS):
        assert text == content


def test_delta_with_many_tags_is_parsed_in_bounded_slices(monkeypatch):
    lengths, read_reasoning = [], InlineReasoningParser._read_reasoning

    def record_length(parser, text):
        lengths.append(len(text))
        return read_reasoning(parser, text)

    monkeypatch.setattr(InlineReasoningParser, "_read_reasoning", record_length)
    assert separate_reasoning(["<think>a</think>" * 2000 + "b" * 9000]) == ("a" * 2000, "b" * 9000)
    assert max(lengths) < 5000
