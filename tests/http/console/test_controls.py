"""The console's basic actions, in each of the driver's modes."""

import pytest
from playwright.sync_api import expect

from santi_estate.errors import Scope
from santi_estate.records import holds, incidents, jobs, strands
from tests.http.console import scenarios
from tests.mail.project import MailProject
from tests.support.model import build_stalled_reply

pytestmark = pytest.mark.xdist_group("browser")


def test_create_send_steer_withdraw_and_stop(driver, shared):
    page = driver.page
    shared.model.queue_replies(build_stalled_reply("Half an answer"))
    driver.open_route(shared, "strands")
    driver.activate("New strand")
    driver.fill_field("Message", "Start")
    page.reload()
    driver.activate("Send")
    expect(page.locator(".streaming")).to_have_text("Half an answer")
    expect(page.locator(".incoming .plain")).to_have_text("Start")

    driver.fill_field("Message", "Be brief")
    driver.activate("Steer")
    expect(page.locator(".queued")).to_contain_text("Be brief")
    driver.activate("Withdraw")
    expect(page.locator(".queued")).to_be_hidden()
    driver.activate("Stop")
    expect(page.locator(".reply")).to_contain_text("Cut short")

    switch = page.get_by_role("switch", name="Approvals")
    driver.activate(switch)
    expect(switch).to_be_checked()


def test_overview_actions(driver, server, model):
    page = driver.page
    effect_ids = {}
    for label in ("Applied", "Not applied"):
        strand, effect_ids[label] = scenarios.start_shell_call(server, model, f"sleep 60 #{label}")
        server.post(f"/strands/{strand}/stop")
    _, retried = scenarios.create_failed_strand(server, model, "To retry")
    _, withdrawn = scenarios.create_failed_strand(server, model, "To withdraw")
    reviewed = scenarios.request_approvals(server, model, "echo yes", "echo no")
    driver.open_route(server)

    def find_card(text):
        return page.get_by_role("article").filter(has_text=text)

    driver.fill_field("Reason for denying", "Not today", find_card("echo no"))
    driver.activate("Deny", find_card("echo no"))
    driver.activate("Approve", find_card("echo yes"))
    effects = server.wait_for_receipt(reviewed)["effects"]
    assert [effect["approval"] for effect in effects] == ["approved", "denied"]
    expect(find_card("echo")).to_have_count(0)

    driver.activate("Applied", find_card("#Applied"))
    expect(page.get_by_role("alert")).to_contain_text("say what you checked")
    driver.activate("Dismiss")
    expect(page.get_by_role("alert")).to_be_hidden()
    for label in effect_ids:
        driver.fill_field("Evidence", "Checked", find_card(f"#{label}"))
        driver.activate(label, find_card(f"#{label}"))
        expect(find_card(f"#{label}")).to_be_hidden()
    states = [server.get(f"/effects/{each}")["effect"]["state"] for each in effect_ids.values()]
    assert states == ["resolved_applied", "resolved_not_applied"]

    driver.activate("Withdraw", find_card("To withdraw"))
    driver.activate("Withdraw for good?")
    driver.activate("Retry", find_card("To retry"))
    expect(page.get_by_text("Nothing needs you")).to_be_visible()
    states = [server.wait_for_receipt(sent)["state"] for sent in (retried, withdrawn)]
    assert states == ["completed", "withdrawn"]


def test_job_schedule_and_mail_actions(driver, shared):
    page, project = driver.page, MailProject(shared, f"Controls{driver.mode}".replace("-", ""))
    project.send(project.tracks[0], subject="Plan", body="Step one")
    job = scenarios.create_job(shared, shared.model, project.id, "echo warning >&2; sleep 60")
    schedule = {"strand": job["origin"]["strand"], "text": project.id, "every_seconds": 5400}
    shared.post("/schedules", schedule)
    driver.open_route(shared, "jobs")

    row = page.locator(".row", has_text=project.id)
    driver.activate(row)
    driver.activate("stderr")
    expect(page.get_by_label("Log")).to_have_text("warning")
    driver.activate("Cancel")
    driver.activate("End this job?")
    driver.activate("Acknowledge")
    expect(page.locator(".head .meta")).to_contain_text("acknowledged now")
    expect(row).to_contain_text("acknowledged")

    driver.activate("Schedules")
    card = page.get_by_role("article").filter(has_text=project.id)
    driver.activate("Remove", card)
    driver.activate("Remove for good?")
    expect(card).to_be_hidden()

    driver.activate("Mail")
    driver.select_option("Project", project.id)
    expect(page.locator(".row")).to_contain_text(project.mainline)
    driver.activate(page.locator(".row"))
    expect(page.locator(".mail-message")).to_contain_text("Step one")


def seed_long_lists(txn, long_strand_id, held_strand_id, job):
    scenarios.append_replies(txn, long_strand_id, 200)
    holds.hold_strand(txn, strands.STRANDS.require(txn, held_strand_id), "The host crashed.")
    for number in range(50):
        strands.create_strand(txn, "soul_default", f"filler:{number:02}")
    for number in range(10):
        cause = incidents.Cause(f"test.filler{number}")
        incidents.report_incident(txn, cause, incidents.RUNTIME, "Filler", "true")
    scope, soul = Scope("job", job["id"]), job["origin"]["soul"]
    incidents.report_incident(txn, jobs.UNKNOWN_OUTCOME, scope, "Lost job", "true", soul=soul)


def test_unlock_page_search_drive_and_lock(driver, serve, model):
    server = serve()
    page, soul = driver.page, server.post("/souls", {"name": "Scribe"})["id"]
    long_strand, held_strand = server.create_strand(soul), server.create_strand()
    job = scenarios.create_job(server, model, "Finish", "true")
    key = server.run("santi-api", "key").stdout.strip()
    server.env["SANTI_LISTEN_REQUIRE_KEY"] = "true"
    scenarios.write_estate(server, seed_long_lists, long_strand, held_strand, job)
    driver.open_route(server)
    driver.fill_field("Operator key", key)
    driver.activate("Unlock")

    driver.activate("Logs")
    expect(page.locator(".head h2")).to_have_text("Finish")
    page.go_back()
    driver.activate("Acknowledge", page.get_by_role("article"))
    expect(page.get_by_text("Lost job")).to_be_hidden()
    driver.activate("Show more")
    expect(page.get_by_role("article")).to_have_count(11)
    driver.open_route(server, f"strands/{held_strand}")
    driver.activate("Drive")
    expect(page.locator(".head .state")).to_have_text("idle")

    driver.activate("Usage")
    driver.select_option("Soul", "Scribe")
    expect(page.get_by_text("No tokens used")).to_be_visible()
    driver.activate("Strands")
    driver.activate("Next")
    expect(page.locator(".row")).to_have_count(3)
    driver.activate("Previous")
    expect(page.locator(".row")).to_have_count(50)
    driver.select_option("Soul", "Scribe")
    expect(page.locator(".row")).to_have_count(1)

    driver.fill_field("Search strands", "n100")
    driver.activate(page.locator(".row", has=page.locator("mark")))
    for label, entry_count in (("Show earlier", 180), ("Show later", 191)):
        driver.activate(label)
        expect(page.locator(".entry")).to_have_count(entry_count)
    driver.activate("Show earlier")
    driver.activate("Jump to latest")
    expect(page.get_by_text("n200")).to_be_in_viewport()
    if driver.mode.width == "phone":
        driver.activate("Back to the list")
        expect(page.get_by_label("Search strands")).to_be_visible()

    driver.activate("Lock")
    expect(page.get_by_label("Operator key")).to_be_visible()
