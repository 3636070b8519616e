"""The OpenAI-compatible endpoint, through the official `openai` package."""

import asyncio
import functools
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import openai
import pydantic
import pytest

from tests.support.model import (
    build_error_reply,
    build_raw_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
)
from tests.support.server import wait_until

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="  # noqa: E501
RETRY = {"x-stainless-retry-count": "1"}
FAST_KEEPALIVE_PROGRAM = """
from santi.operations.chat import replies
from santi.ops.main import main
from santi.streams import hub
replies._KEEPALIVE_SECONDS = hub._TICK_SECONDS = 0.05
main()
"""


class City(pydantic.BaseModel):
    name: str
    population: int


@functools.cache
def read_operator_key(server):
    return server.run("santi-api", "key").stdout.strip()


def create_client(server, key=None, client_class=openai.OpenAI, max_retries=0):
    is_async = client_class is openai.AsyncOpenAI
    http_class = openai.DefaultAsyncHttpxClient if is_async else openai.DefaultHttpxClient
    return client_class(
        base_url=f"{server.url}/v1",
        api_key=key or read_operator_key(server),
        max_retries=max_retries,
        http_client=http_class(trust_env=False, verify=False),
    )


@pytest.fixture
def client(shared):
    with create_client(shared) as client:
        yield client


def build_messages(*texts):
    """Alternate the roles, beginning with the user."""
    return [
        {"role": ("user", "assistant")[index % 2], "content": text}
        for index, text in enumerate(texts)
    ]


def send_request(client, *texts, **options):
    options = {"model": "soul_default", "messages": build_messages(*texts)} | options
    return client.chat.completions.with_raw_response.create(**options)


def complete_chat(client, *texts, **options):
    """Return the content and the strand id."""
    response = send_request(client, *texts, **options)
    if options.get("stream"):
        content = "".join(chunk.choices[0].delta.content or "" for chunk in response.parse())
    else:
        content = response.parse().choices[0].message.content
    return content, response.headers["x-santi-strand-id"]


def get_strand(server, strand_id):
    return server.get(f"/strands/{strand_id}")["strand"]


async def resolve_result(result):
    return await result if asyncio.iscoroutine(result) else result


@pytest.mark.parametrize("client_class", [openai.OpenAI, openai.AsyncOpenAI])
def test_streamed_conversation_regeneration_and_parsed_object(shared, client_class):
    model, texts = shared.model, []
    model.queue_replies(
        build_shell_reply("echo kept > $SANTI_STRAND_MEMORY_DIR/f; echo $((6*7))", text="Running."),
        *(build_text_reply(text, deltas=3, usage=(7, 3)) for text in ("First.", "Second", "Third")),
        build_shell_reply("cat $SANTI_STRAND_MEMORY_DIR/f"),
        build_text_reply("Another third"),
        build_text_reply('{"name": "Oslo"}'),
        build_text_reply('{"name": "Oslo", "population": 700000}'),
    )

    async def stream_answer(client):
        options = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0.2}
        response = await resolve_result(send_request(client, *texts, **options))
        stream = response.parse()
        is_sync = client_class is openai.OpenAI
        *chunks, last = list(stream) if is_sync else [chunk async for chunk in stream]
        assert chunks[-1].choices[0].finish_reason == "stop"
        texts.append("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
        return response.headers["x-santi-strand-id"], last.usage.total_tokens

    async def run_conversation():
        client = create_client(shared, client_class=client_class)
        results = []
        for question in (uuid4().hex, "two", "three"):
            texts.append(question)
            results.append(await stream_answer(client))
        assert texts[1::2] == ["Running.\n\nFirst.", "Second", "Third"]
        strand_id = results[0][0]
        assert results[1:] == [(strand_id, 10)] * 2
        assert any(m.role == "tool" and "42" in m.text for m in model.requests[-1].messages)

        texts.pop()
        fork_id, _ = await stream_answer(client)
        assert (texts[-1], get_strand(shared, fork_id)["parent"]) == ("Another third", strand_id)
        assert "kept" in model.requests[-1].last_text
        context = "\n".join(message.text or "" for message in model.requests[-1].messages)
        assert "Second" in context and "Third" not in context

        messages = build_messages(*texts, "A city?")
        options = {"model": "soul_default", "messages": messages, "response_format": City}
        message = (
            (await resolve_result(client.chat.completions.parse(**options))).choices[0].message
        )
        assert message.parsed == City(name="Oslo", population=700000)
        texts.extend(("A city?", message.content, "more"))
        assert (await stream_answer(client))[0] == fork_id
        await resolve_result(client.close())

    asyncio.run(run_conversation())


def test_unknown_and_edited_histories(shared, client):
    first = uuid4().hex
    _, strand_id = complete_chat(client, first, "imported", "two")
    assert shared.list_message_texts(strand_id) == [first, "imported", "two", "ok"]
    assert complete_chat(client, first, "imported", "two", "ok", "three")[1] == strand_id
    edited = (first, "imported", "two", "ok", "three", "edited", "four")
    _, fork_id = complete_chat(client, *edited)
    assert get_strand(shared, fork_id)["parent"] == strand_id
    assert shared.list_message_texts(fork_id) == [*edited, "ok"]


def test_identical_conversations_use_separate_strands(shared, client):
    first = uuid4().hex
    shared.model.queue_replies(*map(build_text_reply, "aab"))
    strand_ids = [complete_chat(client, first, user="u")[1] for _ in range(3)]
    assert len(set(strand_ids)) == 3
    assert [complete_chat(client, first, reply, "two", user="u")[1] for reply in "aab"] == [
        strand_ids[index] for index in (1, 0, 2)
    ]


def test_regeneration_forks_its_own_strand_among_identical_prefixes(shared, client):
    first = uuid4().hex
    for _ in range(2):
        complete_chat(client, first, user="u")
    strand_ids = {text: complete_chat(client, first, "ok", text, user="u")[1] for text in "ab"}
    assert strand_ids["a"] != strand_ids["b"]
    for text, strand_id in strand_ids.items():
        _, fork_id = complete_chat(client, first, "ok", text, user="u")
        assert get_strand(shared, fork_id)["parent"] == strand_id


def test_anonymous_identical_exchanges_share_no_strand_or_tool_context(shared, client):
    first, strand_ids = uuid4().hex, []
    for marker in ("private-a", "private-b"):
        shared.model.queue_replies(
            build_shell_reply(f"echo {marker} | tee $SANTI_STRAND_MEMORY_DIR/f")
        )
        strand_ids.append(complete_chat(client, first)[1])
        if marker == "private-a":
            assert complete_chat(client, first, "ok", "two")[1] == strand_ids[0]
    for text in ("the first user's edit", "the second user's question", "two"):
        shared.model.queue_replies(build_shell_reply("cat $SANTI_STRAND_MEMORY_DIR/f"))
        strand_ids.append(complete_chat(client, first, "ok", text)[1])
        assert "private-" not in str(shared.model.requests[-1].messages)
    assert len(set(strand_ids)) == 5
    continued = (first, "ok", "the second user's question", "ok", "three")
    assert complete_chat(client, *continued)[1] == strand_ids[3]


def test_anonymous_regeneration_with_an_identical_reply_continues_in_the_fork(client):
    first = uuid4().hex
    complete_chat(client, first)
    for _ in range(3):
        _, fork_id = complete_chat(client, first, "ok", "two")
    assert complete_chat(client, first, "ok", "two", "ok", "three")[1] == fork_id


@pytest.mark.parametrize("header", ["X-OpenWebUI-User-Id", "X-OpenWebUI-Chat-Id"])
def test_forwarded_header_identifies_the_end_user(client, header):
    def list_strand_ids(*texts):
        return [complete_chat(client, *texts, extra_headers={header: each})[1] for each in "ab"]

    first = uuid4().hex
    assert list_strand_ids(first) == list_strand_ids(first, "ok", "two")


def test_callers_are_isolated(shared, client):
    first, soul_id = uuid4().hex, shared.post("/souls", {})["id"]
    token = shared.register_zone("chat", souls=["soul_default"])
    _, strand_id = complete_chat(client, first)
    assert soul_id in [model.id for model in client.models.list()]
    with create_client(shared, token) as zone:
        assert [model.id for model in zone.models.list()] == ["soul_default"]
        assert zone.models.retrieve("soul_default").owned_by == "santi"
        with pytest.raises(openai.NotFoundError) as raised:
            complete_chat(zone, first, model=soul_id)
        assert raised.value.code == "model_not_found"
        assert complete_chat(zone, first, extra_headers=RETRY)[1] != strand_id
        zone_strands = [get_strand(shared, complete_chat(zone, first, "ok", "2")[1]) for _ in "ab"]
    assert [each["parent"] for each in zone_strands] == [None, zone_strands[0]["id"]]
    for strand in zone_strands:
        assert (strand["label"], strand["lane"]) == (f"chat:openai/{strand['id']}", "chat:")
    assert complete_chat(client, first, "ok", "two", user="other")[1] != strand_id
    assert complete_chat(client, first, "ok", "two")[1] == strand_id


def test_revoked_token_is_rejected_even_from_the_servers_own_user(shared):
    with create_client(shared, shared.register_zone("revoked")) as zone:
        assert complete_chat(zone, "one")[0] == "ok"
        shared.call_api("DELETE", "/downstreams/revoked")
        for call in (zone.models.list, lambda: complete_chat(zone, "two")):
            with pytest.raises(openai.AuthenticationError):
                call()


def test_image_and_system_message_reach_the_model(shared, client):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    messages = [{"role": "system", "content": "Be brief."}, *build_messages([image])]
    complete_chat(client, messages=messages)
    assert "Be brief." in str(shared.model.requests[-1]) and PNG in str(shared.model.requests[-1])


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"n": 2}, "n"),
        ({"messages": []}, "messages"),
        ({"messages": build_messages(" ")}, "messages"),
        ({"messages": build_messages("a", "b")}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0]"),
        (
            {"messages": build_messages([{"type": "image_url", "image_url": {"url": "a.png"}}])},
            "messages[0].content[0].image_url",
        ),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
    ],
)
def test_invalid_request_names_the_parameter(client, options, parameter):
    with pytest.raises(openai.BadRequestError) as raised:
        complete_chat(client, "text", **options)
    assert (raised.value.type, raised.value.param) == ("invalid_request_error", parameter)


def test_message_over_the_profile_budget_stores_nothing(serve):
    server = serve(profile={"bytes": 20_000})
    with create_client(server) as client, pytest.raises(openai.BadRequestError) as raised:
        complete_chat(client, "x" * 30_000)
    assert raised.value.param == "messages" and "20000 bytes" in raised.value.message
    assert server.get("/strands") == []
    body = {"content": [{"type": "text", "text": "x" * 30_000}]}
    fault = server.http.post(f"/strands/{server.create_strand()}/send", json=body).json()
    assert (fault["code"], fault["context"]["field"]) == ("context.budget.exceeded", "content")


def test_disconnect_stops_the_turn_and_a_retry_does_not_run(shared, client):
    first = uuid4().hex
    shared.model.queue_replies(build_shell_reply("true"), build_stalled_reply("Partial"))
    response = send_request(client, first, stream=True)
    with response.parse() as stream:
        assert any(chunk.choices[0].delta.content == "Partial" for chunk in stream)
    receipt = shared.wait_for_receipt(response.headers["x-request-id"])
    turn = shared.get(f"/turns/{receipt['transitions'][-1]['turn']}")
    assert (receipt["state"], turn["stop_cause"]) == ("stopped", "disconnect")
    with pytest.raises(openai.ConflictError, match="stopped"):
        complete_chat(client, first, extra_headers=RETRY)
    assert len(shared.model.requests) == 2
    strand_id = response.headers["x-santi-strand-id"]
    assert complete_chat(client, first, "Partial", "continue") == ("ok", strand_id)


def test_disconnect_does_not_stop_a_turn_that_has_another_client(shared, client):
    first, gate = uuid4().hex, threading.Event()
    shared.model.queue_replies(build_text_reply("done", gate=gate))
    original = send_request(client, first, stream=True).parse()
    retry = send_request(client, first, stream=True, extra_headers=RETRY).parse()
    original.close()
    client.models.list()
    gate.set()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in retry) == "done"


@pytest.mark.parametrize(("text", "expected"), [("Hello", "Hello"), ("Bye", "Hel\n\nBye")])
def test_provider_retry_during_a_stream(shared, client, text, expected):
    first, gate = uuid4().hex, threading.Event()
    partial = b'data: {"choices":[{"index":0,"delta":{"content":"Hel"}}]}\n\n'
    shared.model.queue_replies(build_raw_reply(partial, gate=gate), build_text_reply(text))
    response = send_request(client, first, stream=True)
    stream = response.parse()
    next(stream)
    client.models.list()
    gate.set()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected
    assert complete_chat(client, first, expected, "2")[1] == response.headers["x-santi-strand-id"]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_mapping_survives_a_restart_and_ends_with_the_strand(server, model, signal_number):
    key = {"Idempotency-Key": "k"}
    model.queue_replies(build_shell_reply("true"), build_text_reply("done"), build_stalled_reply())
    with create_client(server) as client, ThreadPoolExecutor() as executor:
        original = complete_chat(client, "one", extra_headers=key)
        interrupted = executor.submit(complete_chat, client, "one", "done", "two")
        wait_until(lambda: len(model.requests) == 3)
        server.process.send_signal(signal.SIGINT)  # The second signal skips the grace period.
        server.restart(signal_number)
        assert isinstance(interrupted.exception(), openai.APIConnectionError)
        assert complete_chat(client, "one", "done", "two", extra_headers=RETRY) == (
            "ok",
            original[1],
        )
        assert complete_chat(client, "one", extra_headers=key, stream=True) == original
        assert complete_chat(client, "one", extra_headers=RETRY) == original
        with pytest.raises(openai.ConflictError, match="Idempotency-Key"):
            complete_chat(client, "other", extra_headers=key)
        assert len(model.requests) == 4
        _, fork_id = complete_chat(client, "one", "done", "edited")
        server.call_api("DELETE", f"/strands/{original[1]}")
        assert complete_chat(client, "one", "done", "edited", "ok", "three")[1] == fork_id
        assert complete_chat(client, "other", extra_headers=key)[1] != original[1]
    server.stop()
    result = server.run("santi-api", "doctor", "--deep")
    assert result.returncode == 0, result.stdout


def test_keepalives_and_failures(serve, model):
    server = serve(command=[sys.executable, "-c", FAST_KEEPALIVE_PROGRAM, "up"])
    for is_streamed, keepalive in ((True, ": keep-alive"), (False, "")):
        gate = threading.Event()
        model.queue_replies(build_text_reply("late", gate=gate))
        body = {"model": "soul_default", "messages": build_messages("a"), "stream": is_streamed}
        with server.http.stream("POST", f"{server.url}/v1/chat/completions", json=body) as response:
            lines = response.iter_lines()
            assert keepalive in lines
            gate.set()
            assert "late" in "".join(lines)
    failure = build_error_reply(400)
    model.queue_replies(build_shell_reply("sleep 0.2"), failure, failure)
    with create_client(server, max_retries=2) as client:
        with pytest.raises(openai.InternalServerError, match="scripted failure"):
            complete_chat(client, "b")
        with pytest.raises(openai.APIError, match="scripted failure"):
            complete_chat(client, "c", stream=True)
    assert len(model.requests) == 5 and "Traceback" not in server.log


def test_documented_example(shared, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/openai.md").read_text()
    monkeypatch.setenv("OPENAI_BASE_URL", f"{shared.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", shared.register_zone("chat-example"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    namespace["client"].close()
    assert capsys.readouterr().out == "ok\nok\n"
