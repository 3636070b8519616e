"""The console while a search waits for the index."""

import pytest
from playwright.sync_api import expect

from tests.http.console.driver import open_route
from tests.search.slow_server import create_slow_server

pytestmark = pytest.mark.xdist_group("browser")


def test_progress_is_replaced_by_hits(page, tmp_path):
    with create_slow_server(tmp_path) as server:
        for text in ("needle", "hay", "straw"):
            server.send_and_wait(server.create_strand(), text)
        open_route(page, server, "strands")
        page.get_by_label("Search strands").fill("needle")
        page.wait_for_function(r"() => /Indexing transcripts: \d+%/.test(document.body.innerText)")
        expect(page.locator(".row mark").first).to_have_text("needle")
        expect(page.get_by_text("Indexing transcripts")).to_be_hidden()
        page.goto("about:blank")
