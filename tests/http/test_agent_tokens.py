"""Scoped tokens, taken from real shell calls and jobs."""

import json
import re
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest

from santi.http.routes import ROUTES, openai
from santi.http.routing import Access, Route
from santi.operations.agent_rules import AGENT_RULES
from santi.operations.service import get_status
from tests.support.model import ScriptedModel, build_shell_reply
from tests.support.server import Server, wait_until

# Independent of AGENT_RULES, so that widening a rule fails the walk.
AGENT_OPERATIONS = {
    *("get_strand", "list_messages", "list_entries", "get_runtime", "strand_events", "list_inbox"),
    *("list_strand_errors", "get_budget", "get_material", "compact", "query_compact", "send"),
    *("get_effect", "get_receipt", "get_turn", "search", "list_strands", "get_soul", "list_souls"),
    *("create_job", "list_jobs", "get_job", "get_job_logs", "cancel_job", "acknowledge_job"),
    *("add_schedule", "list_schedules", "get_schedule", "remove_schedule", "get_openapi"),
    *("get_object", "list_objects", "put_object", "delete_object", "list_turns"),
    *(f"mail_{verb}" for verb in ("status", "setup", "register", "unregister", "addressbook")),
    *(f"mail_{verb}" for verb in ("send", "reply", "inbox", "fetch", "thread", "threads", "sent")),
    *(f"mail_{verb}" for verb in ("search", "archive", "unarchive", "notify", "notify_start")),
    *("mail_notify_status", "mail_notify_stop"),
}
CONTENT = {"content": [{"type": "text", "text": "hello"}]}
PRINT_STATUS = "curl -s -o /dev/null -w '%{http_code}\\n'"
AUTHORIZATION = '-H "Authorization: Bearer $SANTI_API_KEY"'
SAVE_TOKEN = 'echo "$SANTI_API_KEY" > "$SANTI_STRAND_MEMORY_DIR/token"'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ScriptedModel() as model, Server(tmp_path_factory.mktemp("tokens"), model) as server:
        server.model = model
        yield server
    assert not model.rejections and "Traceback" not in server.log, server.log


def create_soul_strand(server, **settings):
    return server.create_strand(server.post("/souls", settings)["id"])


def read_token(server, strand):
    def read_file():
        return "".join(path.read_text() for path in server.home.glob(f"**/{strand}/**/token"))

    return wait_until(read_file, "the token file").strip()


def get_last_output(server, strand):
    return server.get(f"/strands/{strand}/runtime")["results"][-1]["output"]


def run_shell(server, strand, command):
    server.model.queue_replies(build_shell_reply(command))
    server.send_and_wait(strand, "go")
    return get_last_output(server, strand)


def wait_for_pending_effect(server, strand):
    def find_effect_id():
        effects = server.get(f"/strands/{strand}/runtime")["effects"]
        return next((each["id"] for each in effects if each["approval"] == "pending"), None)

    return wait_until(find_effect_id, "a pending approval")


@contextmanager
def open_agent(server, strand=None, label=None):
    """Yield a running shell call's identifiers, and a client that has its token."""
    server.model.queue_replies(build_shell_reply(f"{SAVE_TOKEN}; sleep 100"))
    if label:
        soul = server.post("/souls", {})["id"]
        with server.create_client(server.register_zone(label)) as zone:
            body = {"soul": soul, "label": f"{label}:1", "text": "needle", "request": "1"}
            receipt = zone.post("/ingest", json=body).json()
    else:
        receipt = server.send(strand, "needle")["receipt"]
    strand = receipt["strand"]
    token = read_token(server, strand)
    state = server.get(f"/strands/{strand}/runtime")
    with server.create_client(token) as client:
        try:
            yield SimpleNamespace(
                client=client,
                token=token,
                strand=strand,
                soul=state["strand"]["soul"],
                turn=state["strand"]["turn"],
                effect=state["effects"][-1]["id"],
                receipt=receipt["inbox_id"],
            )
        finally:
            server.post(f"/strands/{strand}/stop")


def test_route_without_a_rule_fails_at_construction():
    with pytest.raises(LookupError, match="'undeclared' has no rule"):
        Route("GET", "/undeclared", get_status, name="undeclared")
    assert set(AGENT_RULES) == {route.name for route in (*ROUTES, *openai.ROUTES)}


def test_every_route_with_each_kind_of_principal(server):
    key = server.run("santi-api", "key").stdout.strip()
    with (
        open_agent(server, create_soul_strand(server)) as agent,
        open_agent(server, label="walk") as labelled,
        httpx.Client(base_url=server.url, trust_env=False, verify=False) as client,
    ):
        tokens = {"operator": key, "zone": server.register_zone("walker"), "anonymous": "wrong"}
        tokens |= {"agent": agent.token, "labelled": labelled.token}
        tokens["forged"] = agent.token.replace(agent.effect, labelled.effect)
        for route in (*ROUTES, *openai.ROUTES):
            admitted = {
                Access.OPEN: set(tokens),
                Access.OPERATOR: {"operator"},
                Access.ZONE: {"zone"},
                Access.OPERATOR_OR_ZONE: {"operator", "zone"},
            }[route.access]
            if route.name in AGENT_OPERATIONS:
                admitted |= {"agent", "labelled"}
            for kind, token in tokens.items():
                # An unknown parameter is rejected after authorization, so no handler runs.
                response = client.request(
                    route.method,
                    re.sub(r"\{.*?\}", "x", route.path) + "?unknown_parameter=1",
                    headers={"Authorization": f"Bearer {token}", "Forwarded": "for=192.0.2.1"},
                )
                is_rejected = response.status_code in (401, 403)
                assert is_rejected == (kind not in admitted), (route.name, kind, response.text)


@pytest.mark.parametrize("is_labelled", [False, True])
def test_records_outside_the_scope_are_forbidden(server, is_labelled):
    with ExitStack() as stack:
        options = {"label": "scope"} if is_labelled else {"strand": create_soul_strand(server)}
        agent = stack.enter_context(open_agent(server, **options))
        outside = server.create_strand(agent.soul) if is_labelled else create_soul_strand(server)
        job = run_shell(server, outside, "santi job create d 'sleep 100'")["stdout"]
        job_id = re.search(r"job_\w+", job)[0]
        other = stack.enter_context(open_agent(server, outside))
        stack.callback(server.run, "santi", "--soul", other.soul, "job", "cancel", job_id)
        new_schedule = {"strand": outside, "text": "t", "in_seconds": 9999}
        ids = {"strand_id": outside, "strand": outside, "soul": other.soul, "key": "k"}
        ids |= {"turn_id": other.turn, "effect_id": other.effect, "inbox_id": other.receipt}
        ids |= {"job_id": job_id, "schedule_id": server.post("/schedules", new_schedule)["id"]}
        server.post(f"/strands/{outside}/compact", {"summary": "s", "from": 1, "to": 1})
        ids["compact_id"] = server.get(f"/strands/{outside}")["strand"]["compacts"][0]
        ids["soul_id"] = "soul_default"
        bodies = {"send": CONTENT, "compact": {"summary": "s"}}
        bodies["get_material"] = {"kind": "system_prompt"}
        agent.client.headers["x-santi-soul-id"] = other.soul
        for route in ROUTES:
            if route.name in AGENT_OPERATIONS and "{" in route.path:
                url = server.url + route.path.replace("*", "").format(**ids)
                response = agent.client.request(route.method, url, json=bodies.get(route.name))
                assert response.status_code == 403, (route.name, response.text)
        assert agent.client.post("/schedules", json=new_schedule).status_code == 403
        for path in ("/strands?owner=", "/schedules?strand=", "/search?query=needle&strand="):
            assert agent.client.get(path + outside).status_code == 403
        assert agent.client.get(f"/turns?strand={outside}").status_code == 403
        assert {each["strand"] for each in agent.client.get("/turns").json()} == {agent.strand}
        for path in ("/jobs", "/jobs?all=true", "/schedules"):
            assert agent.client.get(path).json() == []
        assert [each["id"] for each in agent.client.get("/strands").json()] == [agent.strand]
        assert [each["id"] for each in agent.client.get("/souls").json()] == [agent.soul]
        hits = agent.client.get("/search?query=needle").json()["hits"]
        assert {hit["strand"] for hit in hits} == {agent.strand}


def test_send_to_a_sibling_is_attributed_and_masked(server):
    with open_agent(server, create_soul_strand(server)) as agent:
        sibling = server.create_strand(agent.soul)
        body = {"content": [{"type": "text", "text": agent.token}], "wait_seconds": 20}
        path = f"/strands/{sibling}/send"
        assert agent.client.post(path, json=body | {"interrupt": True}).status_code == 403
        assert agent.client.post(path, json=body).status_code == 200
        text = server.model.requests[-1].messages[-1].text
        assert f"[from strand:{agent.strand}]" in text and "[masked]" in text
        assert agent.client.get(f"/strands/{sibling}/messages").status_code == 200
        assert agent.client.put(f"/bucket/{agent.soul}/{sibling}/k").status_code == 403
    with server.create_client(agent.token) as client:
        assert client.get("/strands").status_code == 401


def test_commands_work_in_a_shell_and_mail_identity_is_the_tokens(server):
    strand = create_soul_strand(server)
    for name, value in (("SANDESH_PROJECT", "T"), ("SANDESH_ADDRESS", "Track 1 - T")):
        server.post(f"/strands/{strand}/environment", {"name": name, "value": value})
    output = run_shell(
        server,
        strand,
        """set -e; echo $SANTI_API_KEY
        santi schedule add --in 1h later; santi schedule list; santi strand list
        santi-mail setup; santi-mail register --address 'Track 1 - T'
        santi-mail register --address 'Mainline - T'
        santi-mail send --to 'Mainline - T' --subject s; santi-mail watcher start
        if santi-mail fetch --to 'Mainline - T'; then exit 9; fi
        if santi-mail thread --id 1 --all-bodies; then exit 9; fi
        if santi-mail --project U setup; then exit 9; fi""",
    )
    assert output["exit_code"] == 0 and output["stdout"].startswith("[masked]\n"), output
    inbox = server.post("/mail/inbox", {"project_id": "T", "recipient": "Mainline - T"})
    assert "Track 1 - T" in str(inbox)


def test_agent_cannot_approve_directly_or_through_a_job_or_schedule(server):
    gated = create_soul_strand(server)
    server.model.queue_replies(build_shell_reply("true", escalate="test"))
    server.send(gated, "go")
    effect_id = wait_for_pending_effect(server, gated)
    request = f"{PRINT_STATUS} -X POST $SANTI_API_URL/api/v1/effects/{effect_id}/approve"
    script = f"{request} {AUTHORIZATION}; {request}; setsid -w {request}"
    strand = server.create_strand(server.get(f"/strands/{gated}")["strand"]["soul"])
    server.model.queue_replies(build_shell_reply(script))
    server.post("/schedules", {"strand": strand, "text": "go", "in_seconds": 1})
    wait_until(lambda: len(server.list_message_texts(strand)) > 1)
    assert get_last_output(server, strand)["stdout"] == "403\n401\n401\n"
    command = f"cat > $SANTI_STRAND_MEMORY_DIR/run <<'E'\n{script}\nE\n"
    command += "santi job create d 'bash $SANTI_STRAND_MEMORY_DIR/run'"
    job_id = re.search(r"job_\w+", run_shell(server, strand, command)["stdout"])[0]
    with server.create_client() as client:
        client.headers["x-santi-soul-id"] = server.get(f"/strands/{strand}")["strand"]["soul"]
        client.get(f"/jobs/{job_id}?wait_seconds=20")
        assert client.get(f"/jobs/{job_id}/logs").json()["data"] == "403\n401\n401\n"
    assert server.get(f"/effects/{effect_id}")["effect"]["approval"] == "pending"
    wait_until(lambda: len(server.list_message_texts(strand)) > 5)  # The job's notice.
    server.post(f"/strands/{gated}/stop")


@pytest.mark.parametrize(
    ("mode", "expected"), [("off", "unset 200\n"), ("isolated", "unset 000\n")]
)
def test_other_modes_get_no_token(server, mode, expected):
    command = f"echo -n '' ${{SANTI_API_KEY-unset}} ''; {PRINT_STATUS} {server.url}/api/v1/status"
    output = run_shell(server, create_soul_strand(server, sandbox=mode), command)
    assert output["stdout"].lstrip() == expected


def test_job_token_survives_a_restart_and_ends_with_the_job(server):
    strand = create_soul_strand(server)
    output = run_shell(server, strand, f"santi job create d '{SAVE_TOKEN}; sleep 100'")
    job_id, token = re.search(r"job_\w+", output["stdout"])[0], read_token(server, strand)
    server.restart()
    with server.create_client(token) as client:
        assert [job["id"] for job in client.get("/jobs").json()] == [job_id]
        files = [path for path in (server.home / "runtime").rglob("*") if path.is_file()]
        assert {path.name for path in files if token.encode() in path.read_bytes()} <= {"token"}
        assert client.post(f"/jobs/{job_id}/cancel").status_code == 200
        wait_until(lambda: client.get("/jobs").status_code == 401)


def test_approved_escalation_has_keyless_access_and_no_token(server):
    strand = create_soul_strand(server)
    command = f"echo ${{SANTI_API_KEY-unset}}; {PRINT_STATUS} $SANTI_API_URL/api/v1/status"
    server.model.queue_replies(build_shell_reply(command, escalate="test"))
    sent = server.send(strand, "go")
    server.post(f"/effects/{wait_for_pending_effect(server, strand)}/approve")
    server.wait_for_receipt(sent)
    assert get_last_output(server, strand)["stdout"] == "unset\n200\n"


def test_stdio_mcp_server_has_no_token_and_no_keyless_access(serve, tmp_path):
    server, result = serve(), tmp_path / "mcp" / "result"
    result.parent.mkdir()
    request = f"{PRINT_STATUS} --retry 9 --retry-connrefused {server.url}/api/v1/status"
    script = f"echo ${{SANTI_API_KEY-unset}} $({request} | tail -1) >> {result}; cat > /dev/null"
    with open(server.home / "santi.toml", "a") as config:
        config.write(f"[mcp.probe]\ncommand = 'bash'\nargs = {json.dumps(['-c', script])}\n")
    server.restart()
    assert wait_until(lambda: result.exists() and result.read_text()) == "unset 401\n"
