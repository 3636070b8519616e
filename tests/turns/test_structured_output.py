"""`response_schema` on a send, an ingest and `spawn_agent`."""

import json
import re
import threading
from pathlib import Path

import pytest

from santi.tools import response_schemas
from santi_estate.errors import InvalidError
from tests.support.model import (
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
    build_tool_reply,
)
from tests.support.server import wait_until
from tests.turns.test_prompt_prefix import assert_prefix_grows

MANUAL = (Path(__file__).parents[2] / "docs/structured-output.md").read_text()
EXAMPLE = json.loads(re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1])
SCHEMA = EXAMPLE["response_schema"]


def queue_texts(model, *texts):
    model.queue_replies(*map(build_text_reply, texts))


def test_manual_example_is_corrected_twice(shared):
    queue_texts(shared.model, "three", '{"count": "3"}', '```json\n{"count": 3}\n```')
    path = f"/strands/{shared.create_strand()}/send"
    sent = shared.post(path, EXAMPLE | {"request": "1"})
    assert sent["output"] == shared.wait_for_receipt(sent)["output"] == {"count": 3}
    assert "$.count: '3' is not of type 'integer'" in shared.model.requests[-1].last_text
    assert_prefix_grows(shared.model.requests)
    changed = EXAMPLE | {"request": "1", "response_schema": None}
    assert shared.http.post(path, json=changed).status_code == 409


def test_third_invalid_answer_fails_the_turn_and_a_drive_retries_it(shared):
    queue_texts(shared.model, "a", "b", "c", '{"count": 1}')
    strand = shared.create_strand()
    sent = shared.post(f"/strands/{strand}/send", EXAMPLE)
    assert (sent["turn"]["error_code"], sent["output"]) == ("runtime.turn.output_invalid", None)
    assert len(shared.model.requests) == 3
    shared.post(f"/strands/{strand}/drive")
    assert shared.wait_for_receipt(sent)["output"] == {"count": 1}


def test_crash_between_corrections_keeps_the_schema_and_the_correction_count(server, model):
    queue_texts(model, "a")
    model.queue_replies(build_stalled_reply())
    queue_texts(model, "b", "c", '{"count": 1}')
    strand = server.create_strand()
    sent = server.send(strand, "count", response_schema=SCHEMA)
    wait_until(lambda: len(model.requests) == 2)
    server.restart()
    assert server.wait_for_receipt(sent)["state"] == "turn_failed"
    assert len(model.requests) == 4
    assert str(model.requests[-1].messages).count("Your reply failed validation") == 2
    server.post(f"/strands/{strand}/drive")
    assert server.wait_for_receipt(sent)["output"] == {"count": 1}


def test_cli_reads_the_schema_from_a_file(shared, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(SCHEMA, indent=2), encoding="utf-8-sig", newline="\r\n")
    queue_texts(shared.model, "three", '```json\n{"count": 3}\n```', '{"count": 4}')
    option = f"--response-schema={path}"
    assert json.loads(shared.run("santi", "ask", option, "count").stdout) == {"count": 3}
    sent = shared.run(
        "santi", "strand", "send", shared.create_strand(), "count", option, "--wait=30"
    )
    assert json.loads(sent.stdout)["output"] == {"count": 4}
    for text, expected in [("{", "not valid JSON"), ("[]", "JSON Schema object")]:
        path.write_text(text)
        result = shared.run("santi", "ask", option, "count")
        assert result.returncode == 2 and expected in result.stderr


def test_ingested_message_with_a_schema_gets_its_own_turn(shared):
    gate = threading.Event()
    shared.model.queue_replies(
        build_shell_reply("true", gate=gate), build_text_reply("first"), build_shell_reply("true")
    )
    queue_texts(shared.model, '{"count": 2}', "last")
    zone = shared.create_client(shared.register_zone("structured"))
    items = [
        {"soul": "soul_default", "label": "structured:a", "text": "hi", "request": str(index)}
        for index in range(3)
    ]
    items[1]["response_schema"] = SCHEMA
    accepted = zone.post("/ingest/batch", json={"items": items}).json()["results"]
    wait_until(lambda: shared.model.requests)
    gate.set()
    assert [(each["reply"], each["output"]) for each in map(shared.wait_for_receipt, accepted)] == [
        ("first", None),
        ('{"count": 2}', {"count": 2}),
        ("last", None),
    ]


def test_spawn_agent_returns_the_validated_output(shared):
    shared.model.queue_replies(
        build_tool_reply("spawn_agent", {"task": "count", "response_schema": {"type": 1}}),
        build_tool_reply("spawn_agent", {"task": "count", "response_schema": SCHEMA}),
    )
    queue_texts(shared.model, "four", '{"count": 4}', "done")
    assert shared.send_and_wait(shared.create_strand(), "delegate")["reply"] == "done"
    assert "`response_schema` is invalid" in shared.model.requests[1].last_text
    assert shared.model.requests[-1].last_text.endswith('completed:\n{"count":4}')


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"pattern": "("}, "regex"),
        ({"description": "x" * 70_000}, "65536 bytes"),
        (json.loads('{"not":' * 70 + "{}" + "}" * 70), "64 levels"),
        ({"$ref": "#/x", "x": {"items": {"$ref": "https://example.invalid/a"}}}, "not within"),
        ({"$defs": {"a": {"allOf": [{"$ref": "#"}]}}, "$ref": "#/$defs/a"}, "cycle"),
    ],
)
def test_unusable_schema_is_rejected(shared, schema, expected):
    strand = shared.create_strand()
    response = shared.http.post(
        f"/strands/{strand}/send", json=EXAMPLE | {"response_schema": schema}
    )
    assert response.status_code == 400
    assert expected in response.json()["message"]
    assert shared.list_message_texts(strand) == []


async def test_recursive_schema_is_accepted_unless_too_deep():
    assert await response_schemas.validate_schema({"items": {"$ref": "#"}})
    schema = {}
    for _ in range(2000):
        schema = {"not": schema}
    with pytest.raises(InvalidError, match="64 levels"):
        await response_schemas.validate_schema(schema)


async def test_exponential_pattern_is_interrupted(monkeypatch):
    monkeypatch.setattr(response_schemas, "CPU_LIMIT_SECONDS", 0.1)
    answer = json.dumps("a" * 60 + "b")
    output, errors = await response_schemas.validate_answer('{"pattern": "^(a+)+$"}', answer)
    assert output is None
    assert "CPU time" in errors[0]
    assert await response_schemas.validate_answer('{"pattern": "^a"}', answer) == (answer, [])
