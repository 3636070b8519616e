"""What the console displays: times, long text, failures, counts and the reading position."""

import re
import threading
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from tests.http.console import scenarios
from tests.http.console.driver import VIEWPORTS, click_button, open_page, open_route
from tests.mail.project import MailProject
from tests.support.model import (
    build_error_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
)
from tests.support.server import wait_until

pytestmark = pytest.mark.xdist_group("browser")

LONG_TEXT = "word " * 27 + "final"  # 140 characters.
IS_UNCLIPPED_SCRIPT = "e => e.scrollWidth <= e.clientWidth && e.scrollHeight <= e.clientHeight"
GET_VISIBLE_MATCH_SCRIPT = """region => {
    const [range] = CSS.highlights.get("match") ?? [];
    const [match, bounds] = [range, region].map((each) => each?.getBoundingClientRect());
    return match?.height && match.top >= bounds.top && match.bottom <= bounds.bottom && `${range}`;
}"""


def wait_for_visible_match(page, text):
    transcript = page.get_by_label("Transcript")
    wait_until(lambda: transcript.evaluate(GET_VISIBLE_MATCH_SCRIPT) == text, f"a visible {text!r}")


def test_times_and_long_text_are_readable_on_a_phone(browser, shared):
    project = MailProject(shared, "Readable")
    old = project.send(project.tracks[0], subject=LONG_TEXT, body="First")
    project.send(project.tracks[0], subject="Newer thread")
    project.send_reply(old, project.tracks[0], subject="Changed plan", body="Second")
    project.send_reply(old, project.tracks[0], body="Third")
    job = scenarios.create_job(shared, shared.model, LONG_TEXT, "true")
    strand = shared.create_strand()
    body = {"strand": strand, "text": "Distant", "every_seconds": 47 * 3600 + 1800}
    schedule = shared.post("/schedules", body)
    due = datetime.fromisoformat(schedule["next"]).astimezone(UTC)
    shared.post(f"/strands/{strand}/pause")
    shared.send(strand, "line\n" * 100 + "last line")

    options = {"viewport": VIEWPORTS["phone"], "locale": "en-GB", "timezone_id": "UTC"}
    with open_page(browser, **options) as page:
        open_route(page, shared, "schedules")
        expected = rf"next {due:%a},? {due.day} {due:%b}.* 0?{due.hour}:{due:%M} UTC, in 1 d 23 h"
        card = page.get_by_role("article").filter(has_text="Distant")
        expect(card).to_contain_text(re.compile(expected))

        open_route(page, shared, f"mail/{project.id}")
        expect(page.locator(".row .title")).to_have_text([LONG_TEXT, "Newer thread"])
        page.locator(".row").first.click()
        expect(page.locator(".mail-message h3")).to_have_text(["Changed plan"])
        for route in (f"mail/{project.id}/{old}", f"jobs/soul_default/{job['id']}"):
            open_route(page, shared, route)
            expect(page.locator(".head h2")).to_have_text(LONG_TEXT)
            assert page.locator(".head h2").evaluate(IS_UNCLIPPED_SCRIPT)

        open_route(page, shared, f"strands/{strand}")
        page.locator(".queued summary").click()
        expect(page.locator(".queued").get_by_text("last line")).to_be_visible()
        click_button(page, "Withdraw")
        expect(page.locator(".queued")).to_be_hidden()


def test_retry_after_a_recorded_outcome_is_not_counted(page, server, model):
    strand, _ = scenarios.start_shell_call(server, model)
    open_route(page, server.restart())
    expect(page).to_have_title("(2) Overview · santi")
    page.get_by_label("Evidence").fill("It slept")
    page.reload()
    click_button(page, "Applied")
    expect(page.locator(".cause")).to_contain_text("recorded as applied")

    gate = threading.Event()
    model.queue_replies(build_text_reply("Done", gate=gate))
    click_button(page, "Retry")
    expect(page.get_by_role("region", name="Retrying")).to_contain_text("Run it")
    expect(page).to_have_title("Overview · santi")
    expect(page.get_by_text("unknown", exact=False)).to_have_count(1)  # The empty state's hint.
    open_route(page, server, f"strands/{strand}")
    expect(page.locator(".activity")).to_contain_text("Retrying")
    gate.set()
    expect(page.locator(".activity")).to_be_empty()
    expect(page.locator(".failed-turn")).to_contain_text("recorded as applied")


def test_failed_message_is_marked_after_a_later_turn_succeeds(driver, shared):
    page, (strand, retried) = driver.page, scenarios.create_failed_strand(shared, shared.model)
    driver.open_route(shared, f"strands/{strand}")
    expect(page.locator(".unanswered")).to_be_visible()
    shared.model.queue_replies(build_error_reply(422))
    withdrawn = shared.send_and_wait(strand, "Also doomed")
    shared.send_and_wait(strand, "Fine")

    expect(page.locator(".reply")).to_be_visible()
    first, second = (page.locator(".entry").nth(index) for index in range(2))
    expect(first.locator(".unanswered")).to_contain_text("scripted failure 400")
    expect(second.locator(".unanswered")).to_contain_text("scripted failure 422")
    expect(page.get_by_text("scripted failure")).to_have_count(2)
    driver.activate("Withdraw", second)
    driver.activate("Withdraw for good?")
    expect(second.locator(".failed-turn")).to_contain_text("scripted failure 422")
    driver.activate("Retry")
    expect(page.locator(".unanswered")).to_have_count(0)
    expect(page.locator(".failed-turn")).to_have_count(2)
    states = [shared.wait_for_receipt(sent)["state"] for sent in (retried, withdrawn)]
    assert states == ["completed", "withdrawn"]


def test_all_failed_messages_are_counted_and_withdrawn(page, server, model):
    strand = server.create_strand()
    server.post(f"/strands/{strand}/pause")
    last = [server.send(strand, f"Message {number}") for number in range(120)][-1]
    model.default = build_error_reply(400)
    server.post(f"/strands/{strand}/resume")
    assert server.wait_for_receipt(last)["state"] == "turn_failed"

    open_route(page, server, f"strands/{strand}")
    expect(page.locator(".blocker")).to_contain_text("120 messages not answered")
    open_route(page, server)
    expect(page.get_by_role("article")).to_contain_text("120 messages")
    click_button(page, "Withdraw")
    click_button(page, "Withdraw 120 messages for good?")
    expect(page.get_by_text("Nothing needs you")).to_be_visible()
    assert server.get("/receipts") == []


def test_unfolded_output_keeps_its_position(page, shared):
    strand = shared.create_strand()
    shared.model.queue_replies(build_shell_reply("seq 200"), build_text_reply("Counted"))
    shared.send_and_wait(strand, "Count")
    open_route(page, shared, f"strands/{strand}")
    summary = page.get_by_text("200 lines of output")
    summary.click()
    top = summary.bounding_box()["y"]

    shared.model.queue_replies(build_text_reply("Later reply"))
    shared.send_and_wait(strand, "More")
    expect(page.get_by_text("Later reply")).to_be_attached()
    assert summary.bounding_box()["y"] == top
    click_button(page, "Jump to latest")
    expect(page.get_by_text("Later reply")).to_be_in_viewport()


def test_scrolled_log_keeps_its_position(page, shared):
    gate = shared.home / "execution/log-gate"
    command = f"seq 40000; until [ -e {gate} ]; do sleep 0.05; done; seq 40001 80000"
    job = scenarios.create_job(shared, shared.model, "Count", command)
    open_route(page, shared, f"jobs/soul_default/{job['id']}")
    log = page.get_by_label("Log")
    expect(log).to_contain_text("40000")
    log.evaluate("log => log.scrollBy(0, -20)")
    expect(page.get_by_role("button", name="Jump to latest")).to_be_visible()
    get_position_script = "log => [log.scrollTop, log.textContent.slice(0, 20)]"
    position = log.evaluate(get_position_script)

    with page.expect_response(lambda each: "/logs" in each.url and "80000" in each.json()["data"]):
        gate.touch()
    expect(page.locator(".head .state")).to_have_text("succeeded")
    assert log.evaluate(get_position_script) == position
    click_button(page, "Jump to latest")
    expect(log).to_contain_text("80000")
    assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") <= 1


def test_search_hit_is_unfolded_marked_and_in_view(page, shared):
    strand, padding = shared.create_strand(), "padding\n" * 150
    path = shared.home / "execution/search-input"
    path.write_text(f"{padding}listening on port8080\n{padding}")
    shared.model.queue_replies(
        build_shell_reply(f"cat {path}"),
        build_text_reply(f"{padding}**Kubernetes** 今日の天気は\n{padding}"),
    )
    shared.send_and_wait(strand, f"{padding}refill (tank 2) at the crêperie\n{padding}")
    shared.call_api("PATCH", f"/strands/{strand}", {"name": "Searchable"})
    open_route(page, shared, "strands")

    for query, snippet_match, match in (
        ("port80", "port8080", "port80"),
        ("(tank", "tank", "tank"),
        ("Kuber", "Kubernetes", "Kuber"),
        ("creperie", "crêperie", "crêperie"),
        ("天気", "天気", "天気"),
        ("Kuber", "Kubernetes", "Kuber"),  # In the entry that is already open.
    ):
        page.get_by_label("Search strands").fill(query)
        page.locator(".row mark", has_text=snippet_match).click()
        wait_for_visible_match(page, match)
    page.get_by_label("Search strands").fill("Searchable")
    expect(page.locator(".row .title")).to_have_text(["Searchable"])


def test_failed_action_is_shown_once_and_clears(page, shared):
    strand, _ = scenarios.create_failed_strand(shared, shared.model)
    schedule = shared.post("/schedules", {"strand": strand, "text": "Gone", "every_seconds": 999})
    sent = scenarios.request_approvals(shared, shared.model, "true")
    (effect,) = shared.get(f"/receipts/{sent['receipt']['inbox_id']}")["effects"]
    alert = page.get_by_role("alert")

    def preempt_request(pattern, method, path):
        def handle_route(route):
            shared.call_api(method, path, {} if method == "POST" else None)
            route.continue_()

        page.route(pattern, handle_route, times=1)

    open_route(page, shared, "schedules")
    card = page.get_by_role("article").filter(has_text="Gone")
    preempt_request(f"**/schedules/{schedule['id']}", "DELETE", f"/schedules/{schedule['id']}")
    click_button(card, "Remove")
    click_button(card, "Remove for good?")
    expect(card).to_be_hidden()
    expect(alert).to_contain_text(schedule["id"])  # 404

    open_route(page, shared, f"strands/{effect['strand']}")
    expect(alert).to_be_hidden()
    preempt_request("**/approve", "POST", f"/effects/{effect['id']}/deny")
    click_button(page, "Approve")
    expect(page.locator(".call .state")).to_have_text("denied")
    expect(alert).to_contain_text(effect["id"])  # 409
    shared.wait_for_receipt(sent)

    shared.model.queue_replies(build_stalled_reply("Busy"))
    shared.send(strand, "Another")
    open_route(page, shared, f"strands/{strand}")
    expect(page.locator(".streaming")).to_be_visible()
    click_button(page, "Retry")
    expect(alert).to_contain_text("a turn is in progress")
    click_button(page, "Stop")
    expect(alert).to_be_hidden()
    expect(page.locator(".reply")).to_contain_text("Cut short")
