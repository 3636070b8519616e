"""`santi-api key --rotate` replaces the operator key."""

import httpx
import pytest

from tests.support.model import build_shell_reply
from tests.support.server import Server, wait_until


def get_status_code(server, key):
    with server.create_client(key) as client:
        return client.get("/status").status_code


def run_key_command(server, *arguments):
    result = server.run("santi-api", "key", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_rotation_revokes_old_key_and_its_streams(serve, model):
    server = serve(config="[listen]\nrequire_key = true\n")
    sudo, old_key = server.home / "runtime/sudo", run_key_command(server)
    custody = sudo.read_bytes(), sudo.stat().st_mtime_ns
    server.http.headers["Authorization"] = f"Bearer {old_key}"
    gate = server.home / "execution/gate"
    command = f"touch {gate}; while [ -e {gate} ]; do sleep 0.02; done; santi job list"
    model.queue_replies(build_shell_reply(command))
    sent = server.send(server.create_strand(), "go")
    wait_until(gate.exists)

    with server.create_client(old_key) as client, client.stream("GET", "/events") as stream:
        assert stream.status_code == 200
        result = server.run("santi-api", "key", "--rotate", env={"SANTI_API_KEY": old_key})
        with pytest.raises(httpx.RemoteProtocolError):
            stream.read()
    new_key = result.stdout.strip()
    assert 'export SANTI_API_KEY="$(santi-api key)"' in result.stderr
    assert (get_status_code(server, old_key), get_status_code(server, new_key)) == (401, 200)
    assert (sudo.read_bytes(), sudo.stat().st_mtime_ns) == custody
    result = server.run("santi", "strand", "list", env={"SANTI_API_KEY": old_key})
    assert result.returncode and "rotated" in result.stderr and "santi-api key" in result.stderr

    server.http.headers["Authorization"] = f"Bearer {new_key}"
    gate.unlink()
    server.wait_for_receipt(sent)
    assert '"exit_code":0' in model.requests[-1].messages[-1].text, "its scoped token stays valid"

    soul = server.post("/souls", {"sandbox": "off"})["id"]
    command = f"[ $SANTI_API_KEY = {new_key} ] && echo {old_key} {new_key}"
    model.queue_replies(build_shell_reply(command))
    server.send_and_wait(server.create_strand(soul), "go")
    assert "[masked] [masked]" in model.requests[-1].messages[-1].text

    server.kill()
    last_key = run_key_command(server, "--rotate")
    server.start()
    statuses = [get_status_code(server, key) for key in (old_key, new_key, last_key)]
    assert statuses == [401, 401, 200]


def test_rotation_keeps_keyless_local_streams_open(server):
    with server.open_event_stream("/events") as frames:
        run_key_command(server, "--rotate")
        strand = server.create_strand()
        assert any(strand in str(frame) for frame in frames)


def test_rotation_without_estate_is_an_error(tmp_path):
    result = Server(tmp_path).run("santi-api", "key", "--rotate")
    assert result.returncode == 1 and "santi-api bootstrap" in result.stderr
