"""Properties of what clients send: /v1 histories, ACP prompts and slash commands."""

import contextlib
import json

import msgspec
import trio
from acp import RequestError, schema
from hypothesis import example, given
from hypothesis import strategies as st

from santi.operations.chat.request import ChatRequest, build_history
from santi_cli.acp.content import INVALID_PARAMS, convert_prompt
from santi_cli.acp.transcript import Transcript
from santi_cli.chat.slash_syntax import COMMANDS, parse_command
from santi_contract.http_client import InvalidInputError
from santi_estate.errors import InvalidError
from tests.support.fuzzing import CHUNK_SIZES, build_text_strategy, fuzz, split_into_chunks

TEXT = build_text_strategy("a", " ", "\n", "é", "```", max_size=4)
DATA_URL = build_text_strategy("iVBORw0K", "AA", "=", "\n", "é", max_size=4).map(
    "data:image/png;base64,{}".format
)
PART = st.one_of(
    TEXT.map(lambda text: {"type": "text", "text": text}),
    DATA_URL.map(lambda url: {"type": "image_url", "image_url": {"url": url}}),
)
MESSAGE = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["user", "assistant", "system"]),
        "content": TEXT | st.none() | st.lists(PART, max_size=2),
    }
)


def parse_history(messages, user=None):
    body = json.dumps({"model": "m", "messages": messages, "user": user})
    return trio.run(build_history, msgspec.json.decode(body, type=ChatRequest), "soul", "key", [])


@fuzz
@given(st.lists(MESSAGE, max_size=3), TEXT)
def test_history_digest_identifies_the_prefix_of_its_continuation(messages, reply):
    messages = [*messages, {"role": "user", "content": "question"}]
    try:
        history = parse_history(messages)
    except InvalidError as error:
        assert error.message.startswith("`messages[")
        return
    continued = parse_history([*messages, {"role": "assistant", "content": reply}, messages[-1]])
    assert continued.messages[-2].prefix_digest == history.digest != continued.digest
    assert parse_history(messages, user="other").digest != history.digest
    as_parts = {"role": "user", "content": [{"type": "text", "text": "question"}]}
    assert parse_history([*messages[:-1], as_parts]).digest == history.digest


URI = build_text_strategy("file://", "http://", "/", "[", "a", "%20", "%ff", "#L1", "℀", max_size=5)


@fuzz
@example("a", "http://[", "")
@given(TEXT, URI, TEXT)
def test_acp_prompt_keeps_its_text_and_resources(text, uri, file_text):
    resources = (
        schema.TextResourceContents(uri=uri, text=file_text),
        schema.BlobResourceContents(uri=uri, blob="AA=="),
    )
    blocks = [
        schema.TextContentBlock(type="text", text=text),
        *(schema.EmbeddedResourceContentBlock(type="resource", resource=r) for r in resources),
    ]
    try:
        text_part, file_part = convert_prompt(blocks)
    except RequestError as error:
        assert (error.code, "//" in uri) == (INVALID_PARAMS, True)
        return
    fence = text_part.text.split("\n")[-2]
    assert fence not in file_text
    assert text_part.text.startswith(text)
    assert text_part.text.endswith(f":\n{fence}\n{file_text.removesuffix('\n')}\n{fence}\n")
    assert file_part.name
    assert file_part.data_base64 == "AA=="


@fuzz
@given(st.lists(TEXT, min_size=1, max_size=3), CHUNK_SIZES)
def test_last_acp_message_has_the_stored_reply_after_any_retries(attempts, chunk_sizes):
    transcript, updates = Transcript(None, prompts=None), []
    for attempt in attempts:
        updates += transcript.restart_text("")
        for delta in split_into_chunks(attempt, chunk_sizes):
            updates += transcript.append_text(delta)
    updates += transcript.finish_reply(attempts[-1])
    displayed = "".join(each.content.text for each in updates).rpartition("discarded.\n\n")[2]
    assert displayed.split() == attempts[-1].split()


@fuzz
@example("compact", " " * 1_000_000 + "a\nb")  # A backtracking match would be quadratic.
@given(st.sampled_from([*COMMANDS, "", "usr"]), build_text_strategy(" ", "\t", "\n", "a", "/", "."))
def test_slash_command_keeps_its_argument(name, suffix):
    text = f"/{name}{suffix}"
    assert parse_command(f" {text}") is None
    with contextlib.suppress(InvalidInputError):
        if command := parse_command(text):
            assert command == (name, suffix.strip())
        else:
            assert "\n" in suffix.rstrip() or not suffix[0].isspace()
