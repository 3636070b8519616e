"""For any input, santi's parsers return a value or raise their documented error type."""

import contextlib
import json
from datetime import UTC, datetime

import click
import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from santi import jsontext
from santi.config.settings import GitHub, Profile
from santi.context.front_matter import FrontMatterError, parse_front_matter
from santi.http import access
from santi.operations import github
from santi.operations.paging import Paging
from santi.providers.failures import classify_error
from santi.providers.openai.chat import ChatClient
from santi.providers.openai.chat_reader import ChatReader
from santi.providers.openai.responses_reader import ResponsesReader
from santi.providers.protocol import ProviderError
from santi.schedules import recurrence
from santi.streams.ring_buffer import RingBuffer
from santi_cli.inputs import parse_duration
from santi_estate.errors import InvalidError
from tests.support.fuzzing import build_dict_strategy, build_text_strategy, fuzz

NOW = datetime(2030, 3, 31, tzinfo=UTC)
ADAPTER = ChatClient(
    "test", Profile(kind="chat_completions", model="m", base_url="http://localhost")
)


def build_list_strategy(item):
    return st.lists(item, max_size=2)


WORDS = build_text_strategy("a", "\ud83d", "\ude00", "\\", "ud83d", '"', "\0", "{", "}", "é")
UNUSUAL_VALUES = WORDS | st.sampled_from(
    [None, -1, 0, 1, 2**64, 1.5, float("nan"), [], {}, {"\ud83d": 1}]
)
COUNT = st.sampled_from([None, -1, 0, 1, 256, 2**64])


@fuzz
@given(WORDS, st.binary(max_size=20))
def test_json_text(text, random_bytes):
    decoder = msgspec.json.Decoder()
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert jsontext.decode(decoder, json.dumps(text).encode()) == expected
    with contextlib.suppress(msgspec.DecodeError):
        jsontext.decode(decoder, b'"\\ud' + random_bytes)


@fuzz
@given(build_text_strategy("-", "_", "=", "0", "f", "A", " ", "é", "\0", "٣", "0" * 15))
def test_cursors_and_event_ids(text):
    with contextlib.suppress(InvalidError):
        assert Paging(cursor=text).after != ""
    ring = RingBuffer()
    ring.push(b"frame")
    assert ring.get_resume_position(text) is None
    assert ring.get_resume_position(ring.format_event_id(0)[:-16] + text) in (None, 1, 2)


@fuzz
@given(
    build_text_strategy("localhost", "127.0.0.1", "[", "]", "::1", ":", "80", "@", "%", "/", "\n"),
    st.booleans(),
)
def test_a_foreign_host_is_never_local(host, before):
    assert not access._has_local_headers(
        None, f"example.com{host}" if before else f"{host}.example.com:1:"
    )


USER = build_dict_strategy(login=st.sampled_from(["friend", "stranger", 1]))
POST = {"user": USER, "body": WORDS, "title": WORDS}


@fuzz
@given(
    build_dict_strategy(
        issue=build_dict_strategy(**POST), comment=build_dict_strategy(**POST), sender=USER
    ),
    st.sampled_from([b"", b"payload="]),
)
def test_a_delivery_is_accepted_only_from_an_allowed_author(fields, form):
    delivery = {"action": "created", "repository": {"full_name": "o/r"}, **fields}
    delivery["issue"] = fields.get("issue", {}) | {"number": 1}
    with contextlib.suppress(InvalidError):
        result = github.parse_delivery(
            "issues", form + json.dumps(delivery).encode(), GitHub(allow=["friend"])
        )
        if not isinstance(result, str):
            assert delivery.get("comment", delivery["issue"])["user"]["login"] == "friend"
            result.text.encode()


CRON_FIELD = st.just("*") | build_text_strategy(
    "*", "/", "-", ",", "0", "1", "31", "L", "W", "#", "MON", "²"
)


@fuzz
@given(
    st.lists(CRON_FIELD, min_size=5, max_size=5).map(" ".join),
    build_text_strategy(
        "2031-03-30", "9999-12-31", "0001-01-01", "T02:30", "T23:59", "+23:59", "Z", "\0"
    ),
    st.just("Europe/Berlin")
    | build_text_strategy("Europe", "/", "..", "Berlin", "\0", "zone.tab", "x" * 99),
    build_text_strategy("1", "0", "9" * 12, "h", "m", " ", "٣", "²", "-"),
)
def test_times_and_durations(cron, at, tz, duration):
    for timing in ({"cron": cron}, {"at": at}):
        with contextlib.suppress(InvalidError):
            _, first = recurrence.parse_request(
                recurrence.ScheduleRequest("s", "t", tz=tz, **timing), NOW
            )
            assert datetime.fromisoformat(first) > NOW
    with contextlib.suppress(click.BadParameter):
        assert parse_duration(None, None, duration) >= 0


@fuzz
@given(build_text_strategy("name:", "\n", " ", "|", ">-", "'", '"', "x", "\t", "\r"))
def test_front_matter_gives_one_line(text):
    with contextlib.suppress(FrontMatterError):
        assert len(parse_front_matter(f"---\nname:{text}").get("name", "").splitlines()) <= 1


ERROR = UNUSUAL_VALUES | build_dict_strategy(
    code=UNUSUAL_VALUES | st.just("429"),
    message=UNUSUAL_VALUES,
    metadata=build_dict_strategy(raw=UNUSUAL_VALUES),
)
DETAIL = build_dict_strategy(
    type=st.just("reasoning.text"), text=UNUSUAL_VALUES, id=UNUSUAL_VALUES, signature=UNUSUAL_VALUES
)
CALL = build_dict_strategy(
    index=COUNT,
    id=WORDS,
    function=build_dict_strategy(name=WORDS, arguments=UNUSUAL_VALUES),
    extra_content=UNUSUAL_VALUES,
)
DELTA = build_dict_strategy(
    content=UNUSUAL_VALUES,
    reasoning=WORDS,
    reasoning_details=build_list_strategy(DETAIL),
    tool_calls=build_list_strategy(CALL),
)
CHUNK = build_dict_strategy(
    id=WORDS,
    choices=build_list_strategy(
        build_dict_strategy(delta=DELTA, finish_reason=st.sampled_from(["stop", "length"]))
    ),
    usage=build_dict_strategy(prompt_tokens=COUNT, completion_tokens=COUNT),
)
OUTPUT = build_dict_strategy(
    type=st.sampled_from(["message", "reasoning", "function_call"]),
    content=build_list_strategy(build_dict_strategy(text=UNUSUAL_VALUES)),
    **dict.fromkeys(("id", "encrypted_content", "call_id", "name", "arguments"), WORDS),
)
EVENT = build_dict_strategy(
    type=st.sampled_from(["output_text.delta", "output_item.done", "completed", "incomplete"]).map(
        "response.{}".format
    ),
    delta=UNUSUAL_VALUES,
    item=OUTPUT,
    response=build_dict_strategy(
        output=build_list_strategy(OUTPUT),
        usage=build_dict_strategy(input_tokens=COUNT, output_tokens=COUNT),
    ),
)


@fuzz
@example([{"usage": {"prompt_tokens": -1}}], [], None)
@given(build_list_strategy(CHUNK), build_list_strategy(EVENT), ERROR)
def test_events_from_any_provider_stream_are_serializable(chunks, events, error):
    for reader_type, stream in ((ChatReader, chunks), (ResponsesReader, events)):
        emitted = []
        reader = reader_type(ADAPTER, emitted.append)
        with contextlib.suppress(ProviderError):
            for each in stream:
                reader.feed(json.dumps(each).encode())
            reader.finish()
        msgspec.msgpack.encode(emitted)
        assert reader.usage is None or min(msgspec.structs.astuple(reader.usage)) >= 0
    str(classify_error(None, json.dumps({"error": error}).encode())).encode()
