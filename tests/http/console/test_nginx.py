"""The console and its streams behind a real nginx with TLS, configured by the manual's recipe."""

import os
import re
import socket
import ssl
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from tests.http.console.driver import click_button, open_page, open_route, send_message
from tests.support.model import build_stalled_reply, build_text_reply
from tests.support.programs import require_program
from tests.support.server import TIMEOUT_SECONDS, wait_until

pytestmark = pytest.mark.xdist_group("browser")

MANUAL_PATH = Path(__file__).parents[3] / "docs/operations.md"
TEMPORARY_PATH_MODULES = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")


def build_nginx_config(directory, proxy_port, santi_port):
    """Return a complete configuration, in which only the recipe's ports and paths are replaced."""
    (recipe,) = re.findall(r"```nginx\n(.*?)```", MANUAL_PATH.read_text(), re.DOTALL)
    for original, replacement in (
        ("listen 443 ", f"listen 127.0.0.1:{proxy_port} "),
        ("127.0.0.1:43307", f"127.0.0.1:{santi_port}"),
        ("/etc/ssl/santi/", f"{directory}/"),
    ):
        assert original in recipe
        recipe = recipe.replace(original, replacement)
    assert len(re.findall(r"\blisten\b", recipe)) == 1, "nginx must listen only on loopback"
    paths = "".join(f"{name}_temp_path {name};" for name in TEMPORARY_PATH_MODULES)
    # Without a master process, nginx does not switch from root to a user who cannot read its files.
    return (
        "daemon off; master_process off; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {paths}\n{recipe} }}"
    )


def create_certificate(directory):
    options = "req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=santi"
    options += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out fullchain.pem"
    command = [require_program("openssl"), *options.split()]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return directory / "fullchain.pem"


@pytest.fixture
def proxy(serve, tmp_path):
    """Has the proxy's `url` and `certificate`, and the `server` behind it with its `key`."""
    program = require_program("nginx", "/usr/sbin/nginx")
    server, certificate = (
        serve(config="[listen]\nrequire_key = true\n"),
        create_certificate(tmp_path),
    )
    key = server.run("santi-api", "key").stdout.strip()
    with socket.socket() as reservation:
        # While it does not listen, nginx can bind the same port, but no other test is assigned it.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        (tmp_path / "nginx.conf").write_text(build_nginx_config(tmp_path, port, server.port))
        command = [program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
        with subprocess.Popen(command) as process:
            try:
                wait_until((tmp_path / "nginx.pid").exists, "nginx to listen")
                url = f"https://127.0.0.1:{port}"
                yield SimpleNamespace(url=url, certificate=certificate, server=server, key=key)
            finally:
                process.kill()


def test_console_streams_and_reconnects_through_nginx(browser, proxy, model):
    model.queue_replies(
        build_stalled_reply("Half an answer"), build_text_reply("After the restart")
    )
    with open_page(browser, ignore_https_errors=True) as page:
        open_route(page, proxy, "strands")
        page.get_by_label("Operator key").fill(proxy.key)
        click_button(page, "Unlock")
        expect(page.get_by_text("Connected")).to_be_visible()  # The overview stream is open.
        click_button(page, "New strand")
        send_message(page, "Hello")
        expect(page.locator(".streaming")).to_have_text("Half an answer")  # It is not buffered.
        expect(page.locator(".row")).to_contain_text("running")
        click_button(page, "Stop")
        expect(page.locator(".reply")).to_contain_text("Cut short")

        proxy.server.kill()
        expect(page.get_by_text("Reconnecting")).to_be_visible()
        page.get_by_label("Message").fill("Again")
        click_button(page, "Send")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")  # nginx's 502.
        proxy.server.start()
        expect(page.get_by_text("Reconnecting")).to_be_hidden()
        expect(page.get_by_role("alert")).to_be_hidden()
        click_button(page, "Send")
        expect(page.locator(".reply").last).to_contain_text("After the restart")
        expect(page.locator(".incoming .plain")).to_have_text(["Hello", "Again"])


def test_api_needs_the_key_and_takes_large_uploads_through_nginx(proxy):
    with httpx.Client(
        base_url=f"{proxy.url}/api/v1",
        headers={"Host": "santi.example.com", "Origin": "https://santi.example.com"},
        verify=ssl.create_default_context(cafile=proxy.certificate),
        timeout=TIMEOUT_SECONDS,
        trust_env=False,
    ) as client:
        assert [client.get(path).status_code for path in ("/health", "/status")] == [200, 401]
        client.headers["Authorization"] = f"Bearer {proxy.key}"
        strand = client.post("/strands", json={}).json()["strand"]
        path = f"/bucket/{strand['soul']}/{strand['id']}/large"
        content = os.urandom(2 * 2**20)  # Twice nginx's default limit.
        client.put(path, content=content).raise_for_status()
        assert client.get(path).content == content
