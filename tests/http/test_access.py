"""Authorization of the management API."""

import os
import socket
import subprocess
import sys

import pytest

from santi.http import peers
from santi.http.routes import ROUTES
from santi.http.routing import PREFIX, Access
from tests.support.model import build_shell_reply


@pytest.fixture(scope="module")
def key(_shared):
    return _shared.run("santi-api", "key").stdout.strip()


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "attacker.example"},
        {"Host": "localhost.attacker.example"},
        {"Forwarded": "for=192.0.2.1"},
        {"X-Forwarded-For": "192.0.2.1"},
        {"X-Forwarded-Proto": "https", "Authorization": "Bearer wrong"},
    ],
)
def test_non_local_request_requires_key(shared, key, headers):
    assert shared.http.get("/souls", headers=headers).status_code == 401
    assert shared.http.get("/health", headers=headers).status_code == 200
    keyed = headers | {"Authorization": f"Bearer {key}"}
    assert shared.http.get("/souls", headers=keyed).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://attacker.example", "Content-Type": "text/plain"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_cross_origin_request_is_rejected_even_with_key(shared, key, headers):
    for credentials in ({}, {"Authorization": f"Bearer {key}"}):
        response = shared.http.post("/strands", headers=headers | credentials)
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers


def test_same_origin_request_is_accepted(shared):
    headers = {"Origin": shared.url, "Sec-Fetch-Site": "same-origin"}
    assert shared.http.post("/strands", headers=headers).status_code == 200


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_other_local_user_is_rejected(shared):
    script = (
        "import http.client, encodings.idna, os; os.setuid(65534)\n"
        f"c = http.client.HTTPConnection('127.0.0.1', {shared.port})\n"
        "c.request('POST', '/api/v1/strands'); print(c.getresponse().status)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"401\n"


def test_a_closed_socket_has_no_owner():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        ends = client.getsockname(), listener.getsockname()
        assert peers.find_peer_socket(*ends) == (os.geteuid(), os.fstat(client.fileno()).st_ino)
        client.close()
        assert peers.find_peer_socket(*ends) is None


def test_zone_token_is_forbidden_on_management_routes(shared):
    zone = shared.create_client(shared.register_zone("access"))
    for route in ROUTES:
        if route.access is Access.OPERATOR and route.path.startswith(PREFIX):
            response = zone.request(route.method, route.path.removeprefix(PREFIX))
            assert response.status_code == 403, route.path


def test_zone_routes_require_zone_token(shared, key):
    for client in (shared.http, shared.create_client(key), shared.create_client("wrong")):
        assert client.get("/turn-events").status_code == 401


def test_wrong_or_revoked_token_never_falls_back_to_local_access(shared):
    revoked_token = shared.register_zone("revoked")
    shared.call_api("DELETE", "/downstreams/revoked")
    for token in (revoked_token, "wrong", "santiagent_expired"):
        assert shared.create_client(token).get("/souls").status_code == 401
    assert shared.http.get("/souls").status_code == 200


def test_require_key_rejects_local_requests_and_passes_key_to_shell(serve, model):
    server = serve(config="[listen]\nrequire_key = true\n")
    assert server.http.get("/souls").status_code == 401
    assert "not this server's key" in server.create_client("wrong").get("/souls").json()["message"]
    key = server.run("santi-api", "key").stdout.strip()
    server.http = server.create_client(key)
    model.queue_replies(build_shell_reply("santi soul list; echo $SANTI_API_KEY"))
    server.send_and_wait(server.create_strand(), "go")

    result = model.requests[-1].last_text
    assert "soul_default" in result and key not in result
