"""The console in a real browser. The tests are one group, so that they share the browser."""

import threading

import pytest
from playwright.sync_api import expect

from santi_estate.records import strands
from tests.http.console.driver import click_button, open_route, send_message
from tests.http.console.scenarios import append_replies, write_estate
from tests.support.model import (
    build_error_reply,
    build_raw_reply,
    build_shell_reply,
    build_stalled_reply,
    build_text_reply,
    build_tool_reply,
)
from tests.support.server import wait_until

pytestmark = pytest.mark.xdist_group("browser")

UNTRUSTED_TEXT = """<script>window.harmed = 1</script>
<img src="/probe-tag" onerror="window.harmed = 1"> <style>body { display: none }</style>

[script](javascript:window.harmed=1) [entity](java&#115;cript:window.harmed=1) [own](/probe-link)
[data](data:text/html,hello) ![chart](ORIGIN/probe-image) [fine](ORIGIN/fine "a title") **bold**

| a |
|--:|
| 1 |

```"><b onclick="window.harmed = 1">
code
```
"""
# A headless tab is always visible, so this script overrides `document.hidden`.
SET_HIDDEN_SCRIPT = """value => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def get_entry_seqs(page):
    return page.locator(".entry").evaluate_all("all => all.map(each => +each.dataset.seq)")


def test_send_watch_steer_and_stop(page, server, model):
    gate = threading.Event()
    first = build_shell_reply("echo $((6 * 7)); exit 3", thinking="A private thought", gate=gate)
    truncated_attempt = build_raw_reply(
        b'data: {"choices":[{"index":0,"delta":{"content":"Dropped "}}]}\n\n'
    )
    model.queue_replies(first, truncated_attempt, build_stalled_reply("Half an **answer**"))
    open_route(page, server)
    expect(page.get_by_text("Nothing needs you")).to_be_visible()
    click_button(page, "New strand")

    send_message(page, "Work it out")
    expect(page.get_by_text("Waiting for the model")).to_be_visible()
    send_message(page, "And be brief")
    expect(page.locator(".queued")).to_contain_text("And be brief")
    gate.set()

    expect(page.locator(".streaming strong")).to_have_text("answer")
    expect(page.locator(".streaming")).to_have_text("Half an answer")
    expect(page.locator(".incoming .plain")).to_have_text(["Work it out", "And be brief"])
    expect(page.locator(".call .state")).to_have_text("confirmed, exit 3")
    expect(page.locator(".output")).to_have_text("42")
    expect(page.get_by_text("A private thought")).to_be_hidden()
    page.get_by_text("Thinking", exact=True).click()
    expect(page.get_by_text("A private thought")).to_be_visible()

    page.reload()  # In the middle of the stream.
    expect(page.locator(".streaming")).to_have_text("Half an answer")
    expect(page.locator(".row")).to_contain_text("Work it outrunning")
    click_button(page, "Stop")
    expect(page.locator(".reply")).to_contain_text("Cut short")
    expect(page.get_by_text("Half an")).to_have_count(1)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    wait_until(lambda: not model.open_stream_count, "the model's stream to close")


def test_overview_resolves_every_kind_of_pending_action(page, server, model, tmp_path):
    stopped, failed, reviewed = (server.create_strand() for _ in range(3))
    open_route(page, server)
    model.queue_replies(
        build_shell_reply("sleep 60"),
        build_error_reply(400),
        build_shell_reply(f"touch {server.home}/execution/yes", "echo \u202eno"),
    )
    server.send(stopped, "Wait")
    (running,) = wait_until(lambda: server.get("/effects", state="dispatching"))
    server.post(f"/strands/{stopped}/stop")
    unanswered = server.send_and_wait(failed, "Doomed")
    server.call_api("PATCH", f"/strands/{reviewed}", {"approvals": True})
    sent = server.send(reviewed, "Ask first")
    expect(page).to_have_title("(4) Overview · santi")
    expect(page.locator(".row .state")).to_have_text(["needs you"] * 3)

    assert not (server.home / "execution/yes").exists()
    denied = page.get_by_role("article").filter(has_text="echo ⟨U+202E⟩no")
    denied.get_by_label("Reason for denying").fill("Not today")
    click_button(denied, "Deny")
    click_button(page.get_by_role("article").filter(has_text="touch"), "Approve")
    assert server.wait_for_receipt(sent)["state"] == "completed"
    assert (server.home / "execution/yes").exists()
    assert "Not today" in server.get(f"/strands/{reviewed}/runtime")["results"][1]["error"]

    click_button(page, "Applied")
    expect(page.get_by_role("alert")).to_contain_text("say what you checked")
    page.get_by_label("Evidence").fill("It slept")
    click_button(page, "Applied")
    expect(page.get_by_role("region", name="Not answered")).to_contain_text("scripted failure 400")
    click_button(page, "Retry")

    expect(page.get_by_text("Nothing needs you")).to_be_visible()
    last = server.get(f"/effects/{running['effect']['id']}")["effect"]["transitions"][-1]
    assert (last["state"], last["evidence"]) == ("resolved_applied", "It slept")
    assert server.wait_for_receipt(unanswered)["state"] == "completed"


def test_a_failed_message_can_be_withdrawn(page, server, model):
    strand = server.create_strand()
    model.queue_replies(build_error_reply(400))
    sent = server.send_and_wait(strand, "Doomed")
    open_route(page, server)

    click_button(page, "Withdraw")
    assert server.wait_for_receipt(sent)["state"] == "turn_failed"
    click_button(page, "Withdraw for good?")

    expect(page.get_by_role("region", name="Not answered")).to_be_hidden()
    assert server.wait_for_receipt(sent)["state"] == "withdrawn"


def test_untrusted_markdown_and_html_are_inert(page, server, model):
    text, strand, requested_urls = (
        UNTRUSTED_TEXT.replace("ORIGIN", server.url),
        server.create_strand(),
        [],
    )
    page.on("request", lambda request: requested_urls.append(request.url))
    deep = "> " * 5000 + "[" * 20_000
    model.queue_replies(
        build_shell_reply(f"cat <<'END'\n{text}\nEND", text=deep, thinking=text),
        build_text_reply(text, deltas=9),
    )
    open_route(page, server, f"strands/{strand}")
    send_message(page, text)

    reply = page.locator(".reply").nth(1)
    expect(reply.locator("strong")).to_have_text("bold")
    for shown in (reply, page.locator(".incoming"), page.locator(".output"), page.locator(".row")):
        expect(shown).to_contain_text("<script>window.harmed = 1</script>")
    assert page.locator("main :is(script, img, style, b, [onerror], [style])").count() == 0
    links = reply.locator("a").evaluate_all("all => all.map(a => [a.href, a.text, a.rel])")
    assert links == [
        [f"{server.url}/probe-image", "Image: chart", "noopener noreferrer"],
        [f"{server.url}/fine", "fine", "noopener noreferrer"],
    ]
    assert page.evaluate("() => window.harmed") is None
    assert all(url.startswith(server.url) and "probe" not in url for url in requested_urls)


def test_controls_and_padding_hide_nothing(page, server, model):
    def restore_controls(route):  # Version 0.1.0 stored a command's output unrendered.
        unrendered = r'"stdout":"\u001b]0;title\u0007\u001b[1m10%\r100%\u001b(B\u001b[m"'
        response = route.fetch()
        route.fulfill(
            response=response, body=response.text().replace('"stdout":"100%"', unrendered)
        )

    page.route("**/timeline?*", restore_controls)
    strand = server.create_strand()
    progress = r"printf '\033]0;title\007\033[1m10%%\r100%%\033(B\033[m'"
    model.queue_replies(
        build_shell_reply("true" + "\n" * 41 + progress), build_text_reply("a\u202eb")
    )
    server.send_and_wait(strand, "c\u202ed\x07")
    open_route(page, server, f"strands/{strand}")

    expect(page.locator(".command")).to_have_text(f"true ⟨40 blank lines⟩ {progress}")
    assert page.locator(".output pre:not(.note)").text_content() == "10%\n100%"
    expect(page.locator(".markdown")).to_have_text("a⟨U+202E⟩b")
    for selector in (".incoming .plain", ".row .title", ".head h2"):
        expect(page.locator(selector)).to_have_text("c⟨U+202E⟩d⟨U+0007⟩")

    page.route(f"**/strands/{strand}?*", lambda route: route.abort())
    page.reload()
    expect(page.locator(".dock [role=alert]")).to_contain_text("cannot be reached")
    page.unroute_all(behavior="wait")  # A handler that outlives the page fails the next test.


def test_hidden_tab_closes_streams_and_reloads_when_visible(page, server):
    def set_hidden(hidden):
        page.evaluate(SET_HIDDEN_SCRIPT, hidden)
        wait_until(
            lambda: server.get("/status")["subscribers"] == (0 if hidden else 2), "its streams"
        )

    strand = server.create_strand()
    open_route(page, server, f"strands/{strand}")
    expect(page.get_by_text("Nothing said yet")).to_be_visible()
    set_hidden(True)
    server.send_and_wait(strand, "Meanwhile")
    set_hidden(False)
    expect(page.locator(".incoming .plain")).to_have_text("Meanwhile")


def test_a_restart_leaves_no_gap_and_no_stale_state(page, server, model):
    strand = server.create_strand()
    model.queue_replies(build_shell_reply("sleep 60"))
    open_route(page, server, f"strands/{strand}")
    send_message(page, "Before")
    expect(page.locator(".call .state")).to_have_text("running")

    page.route("**/events", lambda route: route.abort())  # So that it misses what comes next.
    server.kill()
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    page.get_by_label("Message").fill("Kept")
    click_button(page, "Steer")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    server.start().send_and_wait(strand, "Missed")
    page.unroute("**/events")

    expect(page.locator(".call .state")).to_have_text("unknown")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_text("Reconnecting")).to_be_hidden()
    model.queue_replies(build_text_reply("The end"))
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".reply").last).to_contain_text("The end")
    expect(page.locator(".incoming .plain")).to_have_text(["Before", "Missed", "Kept"])
    stored = server.get(f"/strands/{strand}/timeline")
    # A result is shown with its call, and a failure with its unanswered message.
    (failure,) = (each["failure"] for each in stored if "failure" in each)
    expect(page.locator(".unanswered .cause")).to_have_text(failure["message"])
    expected_seqs = [each["seq"] for each in stored if not each.keys() & {"result", "failure"}]
    assert get_entry_seqs(page) == expected_seqs


def seed_history(txn, strand_id, count):
    for number in range(120):
        strands.create_strand(txn, "soul_default", f"crowd:{number:03}")
    append_replies(txn, strand_id, count)


def test_long_histories_and_lists_are_paged_and_searched(page, serve):
    server = serve()
    strand = server.create_strand()
    write_estate(server, seed_history, strand, 10_000)
    open_route(page, server, f"strands/{strand}")

    expect(page.get_by_text("n10000")).to_be_in_viewport()
    for first in range(9941, 9700, -60):
        click_button(page, "Show earlier")
        expect(page.get_by_text(f"n{first - 60}")).to_be_attached()
        expect(page.get_by_text(f"n{first}")).to_be_in_viewport()
    assert get_entry_seqs(page) == list(range(9641, 9881))
    click_button(page, "Jump to latest")
    expect(page.get_by_text("n10000")).to_be_in_viewport()

    expect(page.locator(".row")).to_have_count(50)
    click_button(page, "Next")
    click_button(page, "Next")
    expect(page.locator(".row")).to_have_count(21)
    page.get_by_label("Search strands").fill("crowd:")
    expect(page.locator(".row")).to_have_count(20)
    expect(page.get_by_role("button", name="Next")).to_be_enabled()
    page.get_by_label("Search strands").fill("crowd:11")
    expect(page.locator(".row")).to_have_count(10)
    page.get_by_label("Search strands").fill("n5000")
    page.locator(".row mark").click()
    expect(page.locator(".target")).to_contain_text("n5000")
    expect(page.locator(".target")).to_be_in_viewport()
    before = get_entry_seqs(page)
    click_button(page, "Show later")
    expect(page.locator(".entry")).to_have_count(len(before) + 60)
    assert get_entry_seqs(page) == list(range(before[0], before[-1] + 61))

    server.call_api("DELETE", f"/strands/{strand}")
    expect(page.get_by_text("No such strand")).to_be_visible()


def test_key_is_prompted_and_never_in_urls_or_persistent_storage(page, serve):
    server, requested_urls = serve(config="[listen]\nrequire_key = true\n"), []
    key = server.run("santi-api", "key").stdout.strip()
    page.on("request", lambda request: requested_urls.append(request.url))
    open_route(page, server)

    page.get_by_label("Operator key").fill("wrong")
    click_button(page, "Unlock")
    expect(page.get_by_role("alert")).to_contain_text("not this server's key")
    page.get_by_label("Operator key").fill(f" {key} ")
    click_button(page, "Unlock")
    click_button(page, "New strand")
    send_message(page, "Hello")
    expect(page.locator(".reply")).to_contain_text("ok")

    assert key not in str([requested_urls, page.url, page.context.storage_state()])
    click_button(page, "Lock")
    expect(page.get_by_label("Operator key")).to_be_visible()


def test_jobs_schedules_mail_and_usage_on_a_phone(page, serve, model, tmp_path):
    server = serve()
    page.set_viewport_size({"width": 360, "height": 700})
    strand, go = server.create_strand(), tmp_path / "go"
    job = f"echo one; until [ -e {go} ]; do sleep 0.05; done; echo two; sleep 60"
    create = f"santi job create Count '{job}' --timeout-seconds 90"
    model.queue_replies(
        build_shell_reply(create, usage=(1200, 30)), build_text_reply("Started", usage=(1300, 4))
    )
    server.post("/schedules", {"strand": strand, "text": "w" * 200, "every_seconds": 5400})
    project, address = {"project_id": "P"}, "Mainline - P"
    server.post("/mail/setup", project)
    server.post("/mail/register", project | {"address": address})
    server.post("/mail/register", project | {"address": "Track 1 - P"})
    mail_message = {"from": "Track 1 - P", "to": [address], "subject": "Plan", "body": "Do *this*"}
    server.post("/mail/send", project | mail_message)
    open_route(page, server, "jobs")
    expect(page.get_by_text("No jobs")).to_be_visible()
    server.send_and_wait(strand, "Count")

    def check_width_and_navigate(name):
        wide = "all => all.filter(each => each.getBoundingClientRect().right > innerWidth).length"
        assert page.locator("body *").evaluate_all(wide) == 0
        page.get_by_role("link", name=name).click()

    check_width_and_navigate("Usage")
    expect(page.locator("table").last.locator("td").nth(1)).to_have_text("2,500")
    expect(page.locator("table").last.locator("td").nth(5)).to_have_text("cost unknown")
    check_width_and_navigate("Mail")
    check_width_and_navigate("Plan")
    expect(page.locator(".mail-message em")).to_have_text("this")
    assert server.post("/mail/status", project | {"address": address})["axi"]["unread"] == 1
    check_width_and_navigate("Schedules")
    expect(page.get_by_text("Every 90 min")).to_be_visible()
    check_width_and_navigate("Schedules")
    click_button(page, "Remove")
    click_button(page, "Remove for good?")
    expect(page.get_by_text("No schedules")).to_be_visible()

    check_width_and_navigate("Jobs")
    page.locator(".row").click()
    expect(page.get_by_label("Log")).to_have_text("one")
    go.touch()
    expect(page.get_by_label("Log")).to_have_text("one two")
    click_button(page, "Cancel")
    click_button(page, "End this job?")
    expect(page.locator(".head .state")).to_have_text("cancelled")
    check_width_and_navigate("Back to the list")


def test_child_is_shown_live_under_its_call(page, shared):
    gate = threading.Event()
    shared.model.queue_replies(
        build_tool_reply("spawn_agent", {"task": "Review it", "name": "<b>reviewer"}),
        build_text_reply("No defects", usage=(20, 2), gate=gate),
    )
    open_route(page, shared, f"strands/{shared.create_strand()}")
    send_message(page, "Delegate")
    child = page.locator(".call", has_text="spawn_agent").locator(".child")
    expect(child.locator(".state")).to_have_text("running")
    gate.set()
    expect(child.locator(".state")).to_have_text("idle")
    expect(child).to_contain_text("22 tokens")
    child.get_by_role("link", name="<b>reviewer").click()
    expect(page.locator(".reply")).to_contain_text("No defects")
