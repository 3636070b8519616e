"""SIGHUP and `santi-api reload` apply the config file and `.env` to a running server."""

import dataclasses
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.support.model import (
    ScriptedModel,
    build_error_reply,
    build_shell_reply,
    build_text_reply,
    build_tool_reply,
)
from tests.support.server import Server, is_running, wait_until
from tests.tools.mcp.helpers import build_mcp_table, call_mcp_tool

NEW_KEY = "sk-rotated-9876543210"
MCP_SERVER = Path(__file__).with_name("gated_mcp_server.py")


def append_config(server, text):
    with open(server.home / "santi.toml", "a") as file:
        file.write(text)


def replace_in_config(server, old, new):
    path = server.home / "santi.toml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def run_shell(server, model, command):
    model.queue_replies(build_shell_reply(command))
    server.send_and_wait(server.create_strand(), "go")
    return next(each.text for each in model.requests[-1].messages if each.role == "tool")


def list_incident_codes(server):
    return [incident["code"] for incident in server.get("/errors")]


class KeyChecker:
    """Makes `model` accept each of `valid_keys`, and answer any other key with a 401."""

    def __init__(self, model):
        self.valid_keys, self.used_keys = {model.key}, []
        select_reply = model._select_reply

        def check_key(path, headers, data):
            key = headers["Authorization"].removeprefix("Bearer ")
            if key not in self.valid_keys:
                return None, build_error_reply(401)
            self.used_keys.append(key)
            headers.replace_header("Authorization", f"Bearer {model.key}")
            return select_reply(path, headers, data)

        model._select_reply = check_key


@contextmanager
def create_receiver():
    """Yield an alert receiver's URL and its request paths. `/unavailable` asks for a long delay."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(503 if self.path == "/unavailable" else 204)
            self.send_header("Retry-After", "300")
            self.end_headers()
            paths.append(self.path)

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{receiver.server_port}", paths
        receiver.shutdown()


def test_provider_key_rotation_under_load_fails_no_turn(tmp_path, model):
    keys, is_done = KeyChecker(model), threading.Event()
    model.default = lambda request: (
        build_text_reply("done", deltas=2, delay_seconds=0.005)
        if request.messages[-1].role == "tool"
        else build_shell_reply("true", delay_seconds=0.005)
    )
    server = Server(
        tmp_path,
        model,
        profile={"api_key": "env://TEST_KEY"},
        config="[turns]\nprovider_calls = 3\n",  # So that prepared requests wait for a slot.
    )
    (tmp_path / ".env").write_text(f"TEST_KEY={model.key}\n")

    def run_turns():
        strand, receipts = server.create_strand(), []
        while not is_done.is_set() and len(receipts) < 200:
            receipts.append(server.wait_for_receipt(server.send(strand, "go")))
        return receipts

    with server, ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(run_turns) for _ in range(8)]
        try:
            key = model.key
            for index in range(3):
                wait_until(lambda key=key: keys.used_keys.count(key) >= 12)
                key = f"{NEW_KEY}-{index}"
                keys.valid_keys.add(key)
                (tmp_path / ".env").write_text(f"TEST_KEY={key}\n")
                assert server.post("/reload")["changed"] == ["providers.test.api_key", "TEST_KEY"]
                keys.valid_keys = {key}
            wait_until(lambda: keys.used_keys.count(key) >= 12)
        finally:
            is_done.set()
        receipts = [receipt for future in futures for receipt in future.result()]
        assert {receipt["state"] for receipt in receipts} == {"completed"}
        assert [effect["state"] for each in receipts for effect in each["effects"]] == [
            "confirmed"
        ] * len(receipts)
        assert list_incident_codes(server) == [] and "Traceback" not in server.log


def test_active_calls_finish_on_old_client_and_retry_on_new_one(server, model):
    gate = threading.Event()
    model.queue_replies(build_shell_reply("true", gate=gate))
    sent = server.send(server.create_strand(), "go")
    wait_until(lambda: model.requests)
    model.queue_replies(dataclasses.replace(build_error_reply(401), gate=gate))
    rejected = server.send(server.create_strand(), "go")
    wait_until(lambda: len(model.requests) == 2)
    with ScriptedModel() as replacement:
        replace_in_config(server, model.url, replacement.url)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "Changed: providers.test.base_url." in server.log)
        assert model.open_stream_count == 2
        gate.set()
        states = [server.wait_for_receipt(each)["state"] for each in (sent, rejected)]
        assert states == ["completed", "completed"] and len(model.requests) == 2
        assert sorted(each.messages[-1].role for each in replacement.requests) == ["tool", "user"]
        wait_until(lambda: model.open_connection_count == 0)


def test_invalid_file_changes_nothing(server, model):
    config, dotenv = server.home / "santi.toml", server.home / ".env"
    valid_config = config.read_text() + '[environment]\nGREETING = "hello"\n'
    cases = [
        (
            valid_config + "[turns]\nmax_round = 3\n",
            "",
            "the nearest valid one is turns.max_rounds",
        ),
        (valid_config, 'A="unclosed\n', ".env, line 1"),
        (valid_config.replace(model.key, "env://MISSING"), "", "needs MISSING"),
        (valid_config.replace("chat_completions", "chat"), "", "unknown kind 'chat'"),
        (valid_config + "[turns\n", "", "not valid TOML"),
    ]
    for config_text, dotenv_text, expected_error in cases:
        config.write_text(config_text)
        dotenv.write_text(dotenv_text + "ADDED=1\n")
        response = server.http.post("/reload")
        assert response.status_code == 400 and expected_error in response.json()["message"]
    for config_text, _, expected_error in (cases[0], cases[-1]):
        config.write_text(config_text)
        result = server.run("santi-api", "reload")
        assert result.returncode == 1 and result.stdout == ""
        assert "not reloaded" in result.stderr and expected_error in result.stderr
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.log.count("not valid TOML") == 2)
    assert "hello" not in run_shell(server, model, "echo $GREETING")

    config.write_text(valid_config + '[paths]\nexecution_root = "other"\n')
    dotenv.write_text("ADDED=1\nSANTI_LISTEN_PORT=1\nTZ=Asia/Tokyo\n")
    result = server.run("santi-api", "reload")
    assert json.loads(result.stdout) == {
        "changed": ["environment.GREETING", "ADDED", "SANTI_LISTEN_PORT"],
        "restart_required": ["TZ", "listen.port", "paths.execution_root"],
    }
    assert "Restart the server to apply TZ, listen.port" in result.stderr
    output = run_shell(server, model, "echo $GREETING $TZ $PWD")
    assert "hello" in output and "Tokyo" not in output and "/execution" in output


def test_reload_without_server_is_an_error(tmp_path):
    result = Server(tmp_path).run("santi-api", "reload")
    assert result.returncode == 1 and "No server is running" in result.stderr


def test_variables_follow_dotenv_and_all_secrets_stay_masked(tmp_path, model):
    names = ("REMOVED", "EXPORTED", "OVERRIDDEN", "CHANGED")
    config = "[environment]\n" + "".join(f'{name} = "env://{name}"\n' for name in names)
    server = Server(tmp_path, model, config=config, env={"EXPORTED": "e", "OVERRIDDEN": "outer"})
    old_secret, new_secret = "old-dummy-secret-1", "new-dummy-secret-2"
    (tmp_path / ".env").write_text(
        f"REMOVED=r\nEXPORTED=e\nOVERRIDDEN=inner\nCHANGED=1\nA_TOKEN={old_secret}\n"
    )
    with server:
        (tmp_path / ".env.new").write_text(f"CHANGED=2\nA_TOKEN={new_secret}\n")
        (tmp_path / ".env.new").replace(tmp_path / ".env")
        server.post("/reload")
        output = run_shell(server, model, "echo " + " ".join(f"${name}" for name in names))
        assert "env://REMOVED env://EXPORTED outer 2" in output
        output = run_shell(server, model, f"echo {old_secret} {new_secret}; env; cat ../.env")
        assert output.count("[masked] [masked]") == 1 and "A_TOKEN" not in output


def test_profile_of_running_turn_cannot_be_removed(serve, model):
    profile = (
        f'[providers.other]\nkind = "chat_completions"\nmodel = "m"\n'
        f'base_url = "{model.url}"\napi_key = "{model.key}"\n'
    )
    server, gate = serve(), threading.Event()
    append_config(server, profile)
    server.post("/reload")
    strand = server.create_strand()
    server.call_api("PATCH", f"/strands/{strand}", {"provider": "other"})
    model.queue_replies(build_shell_reply("true", gate=gate))
    sent = server.send(strand, "go")
    wait_until(lambda: model.requests)
    replace_in_config(server, profile, "")
    assert f"santi strand set {strand}" in server.http.post("/reload").json()["message"]
    gate.set()
    assert server.wait_for_receipt(sent)["state"] == "completed"
    assert server.post("/reload")["changed"] == ["providers.other"]
    assert server.wait_for_receipt(server.send(strand, "go"))["state"] == "turn_failed"


def test_higher_provider_call_limit_starts_queued_turn(serve, model):
    server, gate = serve(config="[turns]\nprovider_calls = 1\n"), threading.Event()
    model.queue_replies(build_text_reply("slow", gate=gate))
    server.send(server.create_strand(), "first")
    wait_until(lambda: model.requests)
    sent = server.send(server.create_strand(), "second")
    replace_in_config(server, "provider_calls = 1", "provider_calls = 2")
    append_config(server, '[server]\nlog_level = "error"\n')
    server.post("/reload")
    assert server.wait_for_receipt(sent)["state"] == "completed"
    gate.set()
    log = server.log
    server.post("/reload")
    assert server.log == log


def test_reload_wakes_alert_delivery_and_retention(serve, model):
    with create_receiver() as (url, requests):
        server = serve(config=f'[alerts]\nurl = "{url}/unavailable"\n')
        model.queue_replies(build_error_reply(400))
        strand = server.create_strand()
        server.send_and_wait(strand, "go")
        wait_until(lambda: requests)
        replace_in_config(server, "/unavailable", "/available")
        server.post("/reload")
        wait_until(lambda: "/available" in requests)
        server.send_and_wait(strand, "go")
        wait_until(lambda: not list_incident_codes(server))
        assert server.get(f"/strands/{strand}/errors")
        append_config(server, "[retention]\nresolved_incident_seconds = 0.001\n")
        server.post("/reload")
        wait_until(lambda: not server.get(f"/strands/{strand}/errors"))


def test_reload_wakes_job_retention(server, model):
    run_shell(server, model, "santi job create test true")
    headers = {"X-Santi-Soul-Id": "soul_default"}
    (job,) = server.http.get("/jobs", headers=headers).json()
    wait_until(lambda: server.http.post(f"/jobs/{job['id']}/ack", headers=headers).is_success)
    append_config(server, "[jobs]\nacknowledged_retention_seconds = 0\n")
    server.post("/reload")
    wait_until(lambda: server.http.get(f"/jobs/{job['id']}", headers=headers).status_code == 404)


def test_mcp_servers_are_added_replaced_and_removed(server, model):
    gate_path, dotenv = server.home / "execution/gate", server.home / ".env"
    table = build_mcp_table("gated", command=sys.executable, args=["-I", str(MCP_SERVER)])
    table += 'environment = { VERSION = "env://VERSION" }\n'

    def get_identity():
        state, text = call_mcp_tool(server, model, "gated__identify")
        assert state == "confirmed"
        version, pid = text.split()
        return version, int(pid)

    dotenv.write_text("VERSION=v1\n")
    append_config(server, table.replace(sys.executable, "/nonexistent"))
    server.post("/reload")
    wait_until(lambda: list_incident_codes(server))
    replace_in_config(server, "/nonexistent", sys.executable)
    server.post("/reload")
    version, first_pid = get_identity()
    assert version == "v1"
    append_config(server, "timeout_seconds = 100\n")
    server.post("/reload")
    assert get_identity() == ("v1", first_pid)

    model.queue_replies(build_tool_reply("gated__identify", {"gate": str(gate_path)}))
    sent = server.send(server.create_strand(), "go")
    wait_until(gate_path.exists)
    dotenv.write_text("VERSION=v2\n")
    server.post("/reload")
    assert get_identity()[0] == "v2" and is_running(first_pid)
    gate_path.unlink()
    assert server.wait_for_receipt(sent)["effects"][0]["state"] == "confirmed"
    assert model.requests[-1].messages[-1].text == f"v1 {first_pid}"
    wait_until(lambda: not is_running(first_pid))

    dotenv.write_text("VERSION=v3\n")
    server.post("/reload")
    version, last_pid = get_identity()
    assert version == "v3"
    replace_in_config(server, sys.executable, "/nonexistent")
    server.post("/reload")
    wait_until(lambda: list_incident_codes(server) == ["mcp.server.unavailable"])
    assert not is_running(last_pid)
    config = server.home / "santi.toml"
    config.write_text(config.read_text().partition("[mcp.")[0])
    assert server.post("/reload")["changed"] == ["mcp.gated"]
    wait_until(lambda: not list_incident_codes(server))
    assert "no such tool" in call_mcp_tool(server, model, "gated__identify")[1]
