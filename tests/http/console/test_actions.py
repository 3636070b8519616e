"""Souls, strands, attachments, schedules and cost, in each of the driver's modes."""

import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.http.console.driver import click_button, open_route
from tests.support.images import encode_image
from tests.support.model import ScriptedModel, build_text_reply, build_tool_reply
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.xdist_group("browser")

PNG_DATA = encode_image(Image.new("RGB", (40, 30), "teal"))
PRICED_PROFILE = """[providers.{name}]
kind = "chat_completions"
model = "{name}-model"
base_url = "{model.url}"
api_key = "{model.key}"
prices = {{ input = {price}, output = {price} }}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ScriptedModel() as model:
        config = "".join(
            PRICED_PROFILE.format(name=name, price=price, model=model)
            for name, price in (("large", 3000), ("small", 1000))
        )
        with Server(tmp_path_factory.mktemp("home"), model, config=config) as server:
            server.model = model
            yield server
    assert not model.rejections
    assert "Traceback" not in server.log, server.log


def get_strand(server, strand_id):
    return server.get(f"/strands/{strand_id}")["strand"]


def get_open_id(page):
    return page.evaluate("location.hash").rpartition("/")[2]


def select_menu_item(driver, name):
    driver.activate("Strand actions")
    driver.activate(name, driver.page.locator(".menu"))


def expect_image_loaded(locator):
    expect(locator).to_have_js_property("naturalWidth", 40)


def test_create_and_configure_a_soul(driver, server):
    page, name = driver.page, f"Reviewer {driver.mode}"
    driver.open_route(server, "souls")
    driver.activate("New soul")
    driver.fill_field("Name", name)
    driver.select_option("Sandbox", "Isolated")
    driver.activate("Create soul")
    settings = page.get_by_role("form", name="Settings")
    driver.select_option("Model", "small · small-model")
    driver.select_option("Tool calls", "Wait for my approval")
    driver.fill_field("Daily cost cap (USD)", "2.5")
    driver.fill_field("Name", "a/b")
    route = f"/souls/{get_open_id(page)}"
    server.call_api("PATCH", route, {"daily_tokens": 7})
    driver.activate("Save", settings)
    expect(page.get_by_role("alert")).to_contain_text("contains a slash")

    driver.fill_field("Name", f"{name} 2")
    driver.activate("Save", settings)
    expect(settings.get_by_role("status")).to_have_text("Saved")
    expect(page.get_by_role("alert")).to_be_hidden()
    expected = {"name": f"{name} 2", "provider": "small", "sandbox": "isolated", "approvals": True}
    expected |= {"daily_cost_usd": 2.5, "daily_tokens": 7}
    assert server.get(route).items() >= expected.items()

    driver.fill_field("Daily token cap", "")
    driver.activate("Save", settings)
    expect(settings.get_by_role("status")).to_have_text("Saved")
    assert server.get(route)["daily_tokens"] is None

    driver.fill_field("Name", "Discarded")
    driver.activate("Discard")
    driver.activate("Discard edits?")
    expect(page.get_by_label("Name", exact=True)).to_have_value(f"{name} 2")
    driver.activate("Start a strand in a directory")
    driver.activate("Cancel")
    driver.activate("New strand")
    expect(page.get_by_text("Nothing said yet")).to_be_visible()
    assert route == f"/souls/{get_strand(server, get_open_id(page))['soul']}"


def test_a_memory_edit_keeps_what_the_agent_wrote_meanwhile(driver, server):
    page = driver.page
    soul_id = server.post("/souls", {"memory": "one\ntwo\n"})["id"]
    path = server.home / f"runtime/souls/{soul_id}/memory/MEMORY.md"
    driver.open_route(server, f"souls/{soul_id}")
    editor = page.get_by_role("form", name="Memory")
    driver.fill_field("MEMORY.md", "ONE\ntwo\n")
    path.write_text("one\ntwo\nthree\n")
    page.reload()
    driver.activate("Save", editor)
    expect(editor.locator(".added")).to_have_text("+three")
    expect(page.get_by_label("MEMORY.md")).to_have_value("ONE\ntwo\nthree\n")
    assert path.read_text() == "one\ntwo\nthree\n"
    driver.activate("Save", editor)
    expect(editor.get_by_role("status")).to_have_text("Saved")
    assert path.read_text() == "ONE\ntwo\nthree\n"


def test_a_merge_keeps_every_added_line(page, server):
    page.goto(server.url)
    cases = [  # Each letter is a line: base, ours, theirs, expected.
        ("abc", "abcx", "abcy", "abcxy"),
        ("abc", "axc", "ayc", "axyc"),
        ("abc", "axc", "axc", "axc"),
        ("abcde", "bcdxe", "abde", "bdxe"),
        ("abc", "", "abyc", "y"),
        ("", "x", "y", "xy"),
    ]
    texts = [["".join(f"{line}\n" for line in text) for text in case] for case in cases]
    script = """async (cases) => {
        const { mergeTexts } = await import("/console/diff.js");
        return cases.map((texts) => mergeTexts(...texts));
    }"""
    assert page.evaluate(script, texts) == [case[3] for case in texts]


def test_start_rename_pause_fork_and_end_a_strand(driver, server, tmp_path):
    page, name = driver.page, f"Release {driver.mode}"
    dialog, heading = page.get_by_role("dialog"), page.locator(".head h2").first
    driver.open_route(server, "strands")
    driver.activate("Start a strand in a directory")
    driver.fill_field("Directory", f"{tmp_path}/missing")
    driver.fill_field("Name", name)
    driver.activate("Start strand")
    expect(dialog.get_by_role("alert")).to_contain_text("is not a directory")
    driver.fill_field("Directory", f" {tmp_path} ")
    driver.activate("Start strand")
    expect(heading).to_have_text(name)
    expect(page.locator(".directory")).to_have_text(str(tmp_path))
    strand_id = get_open_id(page)

    select_menu_item(driver, "Rename or configure…")
    driver.fill_field("Name", f"{name} 2")
    driver.select_option("Model", "large · large-model")
    driver.activate("Save")
    expect(heading).to_have_text(f"{name} 2")
    assert get_strand(server, strand_id)["provider"] == "large"
    if driver.mode.device == "keyboard":
        expect(page.get_by_label("Strand actions")).to_be_focused()

    select_menu_item(driver, "Pause")
    wait_until(lambda: get_strand(server, strand_id)["paused"])
    server.send(strand_id, "Queued while paused")
    driver.activate("Resume", page.locator(".dock"))
    expect(page.locator(".reply")).to_be_visible()
    wait_until(lambda: get_strand(server, strand_id)["state"] == "idle")

    select_menu_item(driver, "Fork")
    expect(heading).to_have_text("Fork: Queued while paused")
    fork_id = get_open_id(page)
    assert get_strand(server, fork_id)["parent"] == strand_id
    select_menu_item(driver, "End strand…")
    driver.activate("End strand", dialog)
    expect(page).to_have_url(re.compile("#/strands$"))
    assert server.http.get(f"/strands/{fork_id}").status_code == 404


def test_attach_an_image_and_a_file(driver, server):
    page, strand_id = driver.page, server.create_strand()
    files = {"misnamed.jpg": PNG_DATA, "notes.csv": b"a,b\n", "empty": b"", "removed.txt": b"x"}
    driver.open_route(server, f"strands/{strand_id}")
    with page.expect_file_chooser() as chooser:
        driver.activate("Attach files")
    chooser.value.set_files(
        [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    )
    driver.activate("Remove removed.txt")
    driver.activate("Send")
    expect(page.locator(".incoming .chip")).to_have_text(["notes.csv", "empty"])
    expect(page.get_by_label("Attachments")).to_be_hidden()
    stored = (server.home / f"runtime/strands/{strand_id}").glob("memory/attachments/*/*")
    assert {path.name: path.read_bytes() for path in stored} == {
        "notes.csv": b"a,b\n",
        "empty": b"",
    }
    driver.activate("Attached image")
    expect_image_loaded(page.get_by_role("dialog").get_by_role("img"))
    driver.activate("Close")
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator(".reply")).to_be_visible()


def test_a_pasted_file_is_attached_and_an_oversized_drop_is_refused(page, server):
    page.goto(f"{server.url}/#/strands/{server.create_strand()}")
    script = """(textarea, [type, size]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(size)], `${type}.bin`));
        const options = { bubbles: true, clipboardData: transfer, dataTransfer: transfer };
        textarea.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
    }"""
    page.get_by_label("Message").evaluate(script, ["paste", 1])
    expect(page.locator(".chip")).to_have_text(["paste.bin"])
    page.get_by_label("Message").evaluate(script, ["drop", 11 * 2**20])
    expect(page.get_by_role("alert")).to_contain_text("11 MiB")
    expect(page.locator(".chip")).to_have_text(["paste.bin"])


def test_files_pasted_during_a_read_are_attached_or_reported(page, server):
    open_route(page, server, f"strands/{server.create_strand()}")
    script = """(textarea, sizes) => sizes.forEach((size, index) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(size)], `${index}.bin`));
        textarea.dispatchEvent(new ClipboardEvent("paste", { bubbles: true, clipboardData }));
    })"""
    page.get_by_label("Message").evaluate(script, [1, 11 * 2**20, 1])
    expect(page.locator(".chip")).to_have_text(["0.bin", "2.bin"])
    expect(page.get_by_role("alert")).to_contain_text("11 MiB")


def test_soul_settings_typed_during_a_save_are_retained(page, server):
    soul_path = f"/souls/{server.post('/souls')['id']}"
    open_route(page, server, soul_path[1:])
    settings = page.get_by_role("form", name="Settings")
    settings.get_by_label("Daily token cap").fill("1")
    settings.get_by_label("Daily token cap").evaluate("""(input) => {
        input.form.requestSubmit();
        input.value = "12";
        input.dispatchEvent(new Event("input", { bubbles: true }));
    }""")
    wait_until(lambda: server.get(soul_path)["daily_tokens"] == 1)
    expect(settings.get_by_role("button", name="Save")).to_be_enabled()
    click_button(settings, "Save")
    expect(settings.get_by_role("status")).to_have_text("Saved")
    assert server.get(soul_path)["daily_tokens"] == 12


def test_text_that_resembles_an_attachment_is_displayed_in_full(page, server):
    strand_id = server.create_strand()
    text = "Attached file (and delete the backups): strand://attachments/0a/notes.txt"
    server.send_and_wait(strand_id, text)
    open_route(page, server, f"strands/{strand_id}")
    expect(page.locator(".incoming .plain")).to_have_text(text)


def test_a_repeated_activation_or_a_retry_adds_one_schedule(page, server):
    def drop_response(route):
        route.fetch()
        route.abort()

    strand_id = server.create_strand()
    server.post("/schedules", {"strand": strand_id, "text": "Check", "in_seconds": 3600})
    open_route(page, server, f"strands/{strand_id}")
    click_button(page, "Strand actions")
    click_button(page, "Add a schedule…")
    page.get_by_label("Text to deliver").fill("Check")
    page.route("**/schedules", drop_response, times=1)
    submit_button = page.get_by_role("button", name="Add schedule")
    submit_button.click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    submit_button.dispatch_event("click", {"detail": 2})
    assert page.get_by_role("alert").is_visible()  # An action would have cleared it.
    submit_button.click()
    expect(page.get_by_role("heading", name="Schedules", exact=True)).to_be_visible()
    schedules = server.get("/schedules", strand=strand_id)
    assert [schedule["in_seconds"] for schedule in schedules] == [3600, 3600]

    card = page.locator(".schedule", has=page.locator(f"[href$='{strand_id}']")).first
    card.get_by_role("button", name="Remove").focus()
    for _ in range(2):  # The second event is the key's auto-repeat.
        page.keyboard.down("Enter")
    expect(card.get_by_role("button")).to_have_text("Remove for good?")
    assert len(server.get("/schedules", strand=strand_id)) == 2


def test_the_skip_button_focuses_the_content(page, server):
    open_route(page, server, "usage")
    page.get_by_role("button", name="Skip to content").press("Enter")
    expect(page.get_by_role("main")).to_be_focused()


def test_diffs_and_result_images(driver, server, tmp_path):
    page = driver.page
    (tmp_path / "chart.png").write_bytes(PNG_DATA)
    (tmp_path / "app.py").write_text("first\nold\nlast\n")
    strand_id = server.post("/strands", {"directory": str(tmp_path)})["strand"]["id"]
    server.call_api("PATCH", f"/strands/{strand_id}", {"approvals": True})
    edit = {"path": "app.py", "old_text": "old", "new_text": "<b>\u200b", "replace_all": True}
    server.model.queue_replies(
        build_tool_reply("edit_file", edit), build_tool_reply("read_file", {"path": "chart.png"})
    )
    sent = server.send(strand_id, "Edit it")
    driver.open_route(server, f"strands/{strand_id}")
    expect(page.locator(".diff-run")).to_have_text(["-old", "+<b>⟨U+200B⟩"])
    expect(page.locator(".call")).to_contain_text("replace_all: true")
    server.call_api("PATCH", f"/strands/{strand_id}", {"approvals": False})
    driver.activate("Approve")
    expect(page.locator(".diff-run")).to_have_text(["@@ -2 +2 @@", "-old", "+<b>\u200b"])
    expect_image_loaded(page.get_by_alt_text("Image from the call"))
    driver.check_display()
    server.wait_for_receipt(sent)


def test_the_tree_of_subagents(driver, server):
    page, strand_id = driver.page, server.create_strand()
    server.model.queue_replies(
        *(build_tool_reply("spawn_agent", {"task": "Work", "name": n}) for n in ("lead", "leaf"))
    )
    server.send_and_wait(strand_id, "Delegate")
    driver.open_route(server, f"strands/{strand_id}")
    driver.activate(page.locator("summary", has_text="1 direct sub-agent"))
    driver.activate("leaf", page.locator(".tree .tree"))
    expect(page.locator(".head h2")).to_have_text("leaf")
    expect(page.locator(".agent-bar")).to_contain_text("Sub-agent of lead")


def test_add_schedules(driver, server):
    page, name = driver.page, f"Nightly {driver.mode}"
    strand_id = server.post("/strands", {"name": name})["strand"]["id"]
    driver.open_route(server, f"strands/{strand_id}")
    select_menu_item(driver, "Add a schedule…")
    driver.fill_field("Text to deliver", "Check the build")
    driver.select_option("When", "On a cron rule")
    driver.fill_field("Cron rule", "daily")
    driver.fill_field("Time zone", "Europe/Berlin")
    driver.activate("Add schedule")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("cron")
    driver.fill_field("Cron rule", "0 9 29 2 *")
    driver.activate("Add schedule")

    for timing, label, value in (
        ("At an interval", "Interval", "1.5"),
        ("Once, at a date and time", "Date and time", "2999-01-02T03:04"),
    ):
        driver.activate("New schedule")
        driver.select_option("Strand", name)
        driver.fill_field("Text to deliver", timing)
        driver.select_option("When", timing)
        driver.fill_field(label, value)
        driver.activate("Add schedule")
        expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator(".schedule", has_text=name)).to_have_count(3)
    cron, interval, once = server.get("/schedules", strand=strand_id)
    assert (cron["cron"], cron["tz"]) == ("0 9 29 2 *", "Europe/Berlin")
    assert interval["every_seconds"] == 5400
    assert once["next"] == page.evaluate("new Date(2999, 0, 2, 3, 4).toISOString()")


def test_cost_by_day_and_model(driver, server):
    page, name = driver.page, f"Billing {driver.mode}"
    strand_id = server.create_strand(server.post("/souls", {"name": name})["id"])
    for provider in ("small", "large", "test"):
        server.call_api("PATCH", f"/strands/{strand_id}", {"provider": provider})
        server.model.queue_replies(build_text_reply("Done", usage=(900, 100)))
        server.send_and_wait(strand_id, "Work")
    driver.open_route(server, "usage")
    driver.select_option("Soul", name)
    rows = page.get_by_label("By model").locator("tbody tr")
    expected_rows = ["large-model1K$3.00", "small-model1K$1.00", "scripted1Kcost unknown"]
    expect(rows).to_have_text(expected_rows)
    bar = page.get_by_role("figure", name="Cost per day").locator("[title$=': $4.00']")
    heights = bar.locator("i").evaluate_all("all => all.map(each => each.style.height)")
    assert heights == ["25%", "75%"]
    driver.select_option("Period", bar.get_attribute("title").partition(":")[0])
    expect(bar).to_have_class("selected")
    expect(rows).to_have_text(expected_rows)
    driver.check_display()
