"""The console's warning on a call that would run outside the sandbox."""

import pytest
from playwright.sync_api import expect

from tests.http.console.driver import click_button, open_page, open_route
from tests.support.model import build_shell_reply

pytestmark = pytest.mark.xdist_group("browser")


def test_unconfined_call_has_a_warning(browser, shared):
    strand = shared.create_strand(shared.post("/souls", {"sandbox": "off"})["id"])
    shared.call_api("PATCH", f"/strands/{strand}", {"approvals": True})
    shared.model.queue_replies(build_shell_reply("true"))
    sent = shared.send(strand, "go")
    with open_page(browser) as page:
        open_route(page, shared, f"strands/{strand}")
        expect(page.get_by_role("note")).to_have_text("This call runs outside the sandbox.")
        click_button(page, "Deny")
        expect(page.get_by_role("note")).to_be_hidden()
    shared.wait_for_receipt(sent)
