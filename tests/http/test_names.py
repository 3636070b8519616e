"""Names and id prefixes in place of the ids of souls and strands."""

import json
import secrets
import sys
import unicodedata

import pytest

from tests.http.test_agent_tokens import AUTHORIZATION, run_shell
from tests.ops.test_reload import MCP_SERVER
from tests.support.model import build_text_reply, build_tool_reply
from tests.tools.mcp.helpers import build_mcp_table
from tests.tools.mcp.test_mcp import list_offered_tools


@pytest.fixture
def name():
    """Unique on the shared server, with characters that a URL or a header must escape."""
    return f"Größe 100% {secrets.token_hex(4)}"


def escape(name):
    return name.replace("%", "%25")


def create_named_strand(server, name, soul=None):
    return server.post("/strands", {"name": name, "soul": soul})["strand"]["id"]


def spawn_child(server, owner, name):
    server.model.queue_replies(build_tool_reply("spawn_agent", {"task": "Work.", "name": name}))
    server.send_and_wait(owner, "Delegate.")
    return server.get("/strands", owner=owner)[-1]["id"]


def test_names_work_in_paths_queries_bodies_and_headers(shared, name):
    soul = shared.post("/souls", {"name": f"  {name} "})["id"]
    strand = create_named_strand(shared, name, soul=name)
    path = escape(name)
    assert shared.send_and_wait(path, "hello")["strand"]["id"] == strand
    assert [each["id"] for each in shared.get("/strands", soul=name)] == [strand]
    assert shared.get("/search", query="hello", soul=name, strand=name)["hits"]
    for scope, expected in (("soul", soul), ("strand", strand)):
        declared = shared.post(f"/{scope}s/{path}/environment", {"name": "A", "value": "b"})
        assert declared["owner"] == expected
        assert shared.get(f"/errors/{scope}/{path}") == []
    shared.call_api("PUT", f"/bucket/{path}/{path}/a.json", {})
    assert shared.get(f"/bucket/{soul}/{strand}/a.json") == {}
    schedule = shared.post("/schedules", {"strand": name, "text": "x", "every_seconds": 9999})
    assert schedule["strand"] == strand
    assert json.loads(shared.run("santi", "job", "list", "--soul", name).stdout) == []
    sent = shared.run("santi", "strand", "send", name, "--wait", 30, input="piped")
    assert json.loads(sent.stdout)["message"]["text"] == "piped"
    body = {"model": name, "messages": [{"role": "user", "content": "hi"}]}
    completion = shared.http.post(f"{shared.url}/v1/chat/completions", json=body)
    completion_strand = shared.get(f"/strands/{completion.headers['x-santi-strand-id']}")
    assert completion_strand["strand"]["soul"] == soul


@pytest.mark.parametrize("path", ["/souls", "/strands"])
def test_name_is_valid_and_unique_until_released(shared, name, path):
    for invalid in ("", " ", "a/b", "..", "ss_0", "soul_x", "a\0b", "\x1b[0m", "x" * 81):
        response = shared.http.post(path, json={"name": invalid})
        assert (response.status_code, response.json()["context"]) == (400, {"field": "name"})
    shared.post(path, {"name": name})
    assert shared.http.post(path, json={"name": name}).status_code == 409
    shared.call_api("PATCH", f"{path}/{escape(name)}", {"name": name})
    shared.call_api("PATCH", f"{path}/{escape(name)}", {"name": None})
    assert shared.http.get(f"{path}/{escape(name)}").status_code == 404
    shared.post(path, {"name": name})


@pytest.mark.parametrize("path", ["/souls", "/strands"])
def test_name_may_contain_joiners_only_next_to_non_ascii_characters(shared, path):
    for valid in ("می\u200cشود", "PDF\u200cی", "👩\u200d💻", "അവന്\u200d"):
        shared.post(path, {"name": valid})
        assert valid in json.dumps(shared.get(f"{path}/{valid}"), ensure_ascii=False)
    for invalid in ("\u200d", "\u200cé", "ad\u200dmin", "é\u200d\u200d", "é\u200bé", "é\u202eé"):
        assert shared.http.post(path, json={"name": invalid}).status_code == 400


def test_rejected_soul_leaves_no_memory_file(shared, name):
    shared.post("/souls", {"name": name})
    before = set(shared.home.glob("runtime/souls/*"))
    assert shared.http.post("/souls", json={"name": name, "memory": "x"}).status_code == 409
    assert set(shared.home.glob("runtime/souls/*")) == before


def test_prefix_must_be_unique(shared):
    strands = [shared.create_strand() for _ in range(12)]
    assert shared.get(f"/strands/{strands[0][:17]}")["strand"]["id"] == strands[0]
    assert shared.get("/souls/soul_def")["id"] == "soul_default"
    response = shared.http.get("/strands/ss_0")
    message = response.json()["message"]
    assert (response.status_code, message.count("ss_") - 1, "and more" in message) == (
        400,
        10,
        True,
    )
    assert shared.http.delete("/strands/ss_").status_code == 404


def test_repeated_sub_agent_name_lists_candidates_and_yields_to_a_root(shared, name):
    owners = [shared.create_strand(), shared.create_strand()]
    first = spawn_child(shared, owners[0], name)
    sent = shared.send_and_wait(escape(name), "hello", request="key")
    assert sent["strand"]["id"] == first
    second = spawn_child(shared, owners[1], name)
    message = shared.http.get(f"/strands/{escape(name)}").json()["message"]
    assert first in message and second in message
    assert shared.send(escape(name), "hello", request="key")["receipt"] == sent["receipt"]
    shared.model.queue_replies(build_tool_reply("stop_agent", {"strand": name}))
    shared.send_and_wait(owners[1], "Stop it.")
    assert shared.model.requests[-1].messages[-1].text == f"{second} was not working."
    root = create_named_strand(shared, name)
    assert shared.get(f"/strands/{escape(name)}")["strand"]["id"] == root


def test_retried_send_is_a_replay_after_its_name_has_moved(shared, name):
    first = create_named_strand(shared, name)
    receipt = shared.send_and_wait(escape(name), "deploy", request="key")["receipt"]
    assert shared.send(first, "deploy", request="key")["receipt"] == receipt
    shared.call_api("PATCH", f"/strands/{first}", {"name": None})
    second = create_named_strand(shared, name)
    assert shared.send(escape(name), "deploy", request="key")["receipt"] == receipt
    assert shared.send_and_wait(escape(name), "deploy", request="new")["strand"]["id"] == second


def test_zone_resolves_only_its_own_souls_and_strands(shared, name):
    own_soul, zone = shared.post("/souls", {"name": name})["id"], secrets.token_hex(4)
    other_soul = shared.post("/souls", {"name": f"other {name}"})["id"]
    other_strand = create_named_strand(shared, name, other_soul)
    item = {"soul": name, "label": f"{zone}:1", "text": "hello", "request": "key"}
    with shared.create_client(shared.register_zone(zone, souls=[name])) as client:
        accepted = client.post("/ingest?wait_seconds=30", json=item).json()
        assert shared.get(f"/strands/{accepted['strand']}")["strand"]["soul"] == own_soul
        shared.call_api("PATCH", f"/souls/{own_soul}", {"name": None})
        assert client.post("/ingest", json=item).json() == accepted
        refusals = [
            client.post("/ingest", json=item | {"soul": soul, "request": "new"}).json()["message"]
            for soul in (f"other {name}", other_soul[:-1], "missing")
        ]
        assert len(set(refusals)) == 1
        assert client.post("/strands/ss_0/stop").status_code == 200  # Unique in its zone.
        for reference in (escape(name), other_strand[:-1]):
            response = client.post(f"/strands/{reference}/stop")
            assert response.status_code == 404 and other_strand not in response.text


def test_agent_resolves_only_its_own_souls_strands(shared):
    soul, name = shared.post("/souls")["id"], secrets.token_hex(4)
    hidden = create_named_strand(shared, name)
    own = [shared.create_strand(soul), shared.create_strand(soul)]
    command = "; ".join(
        f"curl -s {AUTHORIZATION} {shared.url}/api/v1/strands/{reference}; echo"
        for reference in ("ss_0", name, hidden[:-1], "missing")
    )
    lines = run_shell(shared, own[0], command)["stdout"].splitlines()
    ambiguous, *refusals = [json.loads(line)["message"] for line in lines]
    assert f"strands: {own[0]}, {own[1]}. " in ambiguous
    assert len(refusals) == 3 and len(set(refusals)) == 1


def test_strands_are_listed_by_title_and_directory(shared, name, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (tmp_path / "link").symlink_to(project)
    empty, paused, answered, named = [
        shared.post("/strands", {"directory": str(project)})["strand"]["id"] for _ in range(4)
    ]
    shared.post(f"/strands/{paused}/pause")
    shared.send(paused, "x" * 200)
    shared.model.queue_replies(build_text_reply("Hello."))
    shared.send_and_wait(answered, "\n Fix the\nbuild")
    spawn_child(shared, answered, "child")
    shared.run("santi", "strand", "set", named, "--name", name)
    rows = shared.get("/strands", directory=str(tmp_path / "link"))
    assert [row["id"] for row in rows[:2]] == [named, answered]
    assert {row["id"]: row["title"] for row in rows} == {
        empty: None,
        paused: "x" * 99 + "…",
        answered: "Fix the build",
        named: name,
    }
    shared.call_api("DELETE", f"/strands/{answered}")


@pytest.mark.parametrize("path", ["/souls", "/strands"])
def test_canonically_equivalent_spellings_are_one_name(shared, name, path):
    decomposed = unicodedata.normalize("NFD", name)
    shared.post(path, {"name": decomposed})
    assert shared.http.post(path, json={"name": name}).status_code == 409
    for reference in (name, decomposed):
        record = shared.get(f"{path}/{escape(reference)}")
        assert record.get("strand", record)["name"] == name


def test_settings_accept_soul_names(serve, model):
    arguments = ["-I", str(MCP_SERVER)]
    table = build_mcp_table("gated", command=sys.executable, args=arguments, souls=["worker"])
    server = serve(config=f'[agents]\nsouls = ["worker"]\n{table}')
    worker = server.post("/souls", {"name": "worker"})["id"]
    for soul, expected in ((worker, True), ("soul_default", False)):
        server.send_and_wait(server.create_strand(soul), "Hello.")
        assert ("gated__identify" in list_offered_tools(model)) is expected
    model.queue_replies(build_tool_reply("spawn_agent", {"task": "Work.", "soul": worker}))
    owner = server.create_strand()
    server.send_and_wait(owner, "Delegate.")
    assert [child["soul"] for child in server.get("/strands", owner=owner)] == [worker]
