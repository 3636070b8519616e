"""Operates the console at one width, in one theme and with one input device.

A test that takes the `driver` fixture runs once in each of `MODES`. It acts only through the
driver's methods, and makes its assertions on `driver.page`. A `target` is a locator, or else the
exact name of a button or link (`activate`) or the label of a field (the other methods).
"""

import contextlib
import itertools
import os
from typing import NamedTuple

from playwright.sync_api import expect

VIEWPORTS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 700}}
MAX_TAB_PRESSES = 200
MIN_CONTRAST_RATIO = 4.5  # WCAG 2, level AA.

# The count is an estimate: a scroll container and a date field add tab stops.
LIST_TAB_KEYS_SCRIPT = """target => {
    const active = document.activeElement;
    if (target === active) return [];
    const isBefore = (a, b) => a.compareDocumentPosition(b) & Node.DOCUMENT_POSITION_FOLLOWING;
    const [key, first, last] =
        isBefore(target, active) ? ["Shift+Tab", target, active] : ["Tab", active, target];
    const stops = document.querySelectorAll("a[href], button, input, select, textarea, summary");
    const between = [...stops].filter((each) => active !== document.body && !each.disabled
        && isBefore(first, each) && isBefore(each, last) && each.checkVisibility());
    return Array(between.length + 1).fill(key);
}"""
FIND_DISPLAY_DEFECTS_SCRIPT = """({ minContrastRatio, isForced }) => {
    const elements = [...document.querySelectorAll("body *")];
    const classNames = [...new Set(elements.map((each) => each.getAttribute("class")))].sort();
    const openElements = [...document.querySelectorAll("[open], :popover-open")];
    const viewKey = [location.hash, openElements.map((each) => each.tagName), classNames].join();
    window.checkedViewKeys ??= new Set();
    if (checkedViewKeys.has(viewKey) && !isForced) return [];
    checkedViewKeys.add(viewKey);
    const parseColor = (color) => color.match(/[\\d.]+/g).map(Number);
    const getLuminance = (color) => [0.2126, 0.7152, 0.0722].reduce(
        (sum, weight, index) => sum + weight * ((color[index] / 255 + 0.055) / 1.055) ** 2.4, 0);
    function getBackground(element) {
        const color = parseColor(getComputedStyle(element).backgroundColor);
        return color.length === 3 ? color : getBackground(element.parentElement);
    }
    function isClipped({ parentElement: parent }) {
        if (parent.matches("body, .page, .scroll")) return false;
        return getComputedStyle(parent).overflowX !== "visible" || isClipped(parent);
    }
    return elements.flatMap((element) => {
        if (!element.checkVisibility()) return [];
        const markup = element.outerHTML.slice(0, 120);
        if (element.getBoundingClientRect().right > innerWidth + 1 && !isClipped(element)) {
            return `overflows the viewport: ${markup}`;
        }
        if (![...element.childNodes].some((node) => node.data?.trim())) return [];
        const luminances = [parseColor(getComputedStyle(element).color), getBackground(element)]
            .map((color) => getLuminance(color) + 0.05);
        const ratio = Math.max(...luminances) / Math.min(...luminances);
        return ratio < minContrastRatio ? `contrast ratio ${ratio.toFixed(2)}: ${markup}` : [];
    });
}"""


class Mode(NamedTuple):
    width: str
    theme: str
    device: str

    def __str__(self):
        return "-".join(self)

    @property
    def context_options(self):
        return {
            "viewport": VIEWPORTS[self.width],
            "color_scheme": self.theme,
            "has_touch": self.width == "phone" and self.device == "pointer",
        }


MODES = [Mode("desktop", "light", "keyboard"), Mode("phone", "dark", "pointer")]
if os.environ.get("CONSOLE_MODES") == "all":
    MODES = [
        Mode(*values)
        for values in itertools.product(VIEWPORTS, ("light", "dark"), ("pointer", "keyboard"))
    ]


@contextlib.contextmanager
def open_page(browser, **context_options):
    """Yield a new tab. A script error or a Content Security Policy violation fails the test."""
    errors = []

    def record_console_error(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            errors.append(message.text)

    # Without a GPU, the animation of a running state would use most of a core.
    with browser.new_context(reduced_motion="reduce", **context_options) as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.on("console", record_console_error)
        yield tab
    assert not errors


def open_route(page, server, route=""):
    page.goto(f"{server.url}/#/{route}")


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def send_message(page, text):
    box = page.get_by_label("Message")
    box.fill(text)
    box.press("Enter")
    expect(box).to_have_value("")


class Driver:
    def __init__(self, page, mode):
        self.page = page
        self.mode = mode
        self._devtools = page.context.new_cdp_session(page)

    def open_route(self, server, route=""):
        open_route(self.page, server, route)

    def activate(self, target, scope=None):
        """Click or tap a control, or tab to it and press its key."""
        if isinstance(target, str):
            button, link = (
                (scope or self.page).get_by_role(role, name=target, exact=True)
                for role in ("button", "link")
            )
            target = button.or_(link)
        expect(target).to_be_visible()
        self.check_display(is_forced=False)
        if self.mode.device == "keyboard":
            self.tab_to(target)
            is_toggle = target.get_attribute("type") in ("checkbox", "radio")
            self.page.keyboard.press("Space" if is_toggle else "Enter")
        elif self.mode.context_options["has_touch"]:
            self._reset_tap_count()
            target.tap()
        else:
            target.click()

    def fill_field(self, target, text, scope=None):
        """Replace the text of an input."""
        field = self._find_field(target, scope)
        if self.mode.device == "keyboard":
            self.tab_to(field)
        field.fill(text)

    def select_option(self, target, label, scope=None):
        field = self._find_field(target, scope)
        option = field.get_by_role("option", name=label, exact=True)
        if self.mode.device == "pointer":
            field.select_option(label=label)
            return
        index = option.evaluate("option => option.index")
        self.tab_to(field)
        offset = index - field.evaluate("select => select.selectedIndex")
        for _ in range(abs(offset)):
            self.page.keyboard.press("ArrowDown" if offset > 0 else "ArrowUp")

    def tab_to(self, target):
        press_count = 0
        while keys := target.evaluate(LIST_TAB_KEYS_SCRIPT):
            press_count += len(keys)
            assert press_count <= MAX_TAB_PRESSES, f"{MAX_TAB_PRESSES} tabs did not focus {target}"
            for key in keys:
                self.page.keyboard.press(key)

    def check_display(self, is_forced=True):
        """Require that no element overflows the viewport, and that all text is legible.

        Unless `is_forced`, each view (a route, its open elements and its classes) is checked once.
        """
        options = {"minContrastRatio": MIN_CONTRAST_RATIO, "isForced": is_forced}
        assert self.page.evaluate(FIND_DISPLAY_DEFECTS_SCRIPT, options) == []

    def _reset_tap_count(self):
        """Buttons ignore a double tap's second tap. After a cancelled touch, a tap is a first."""
        for kind, points in (("touchStart", [{"x": 1, "y": 1}]), ("touchCancel", [])):
            self._devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    def _find_field(self, target, scope):
        if isinstance(target, str):
            return (scope or self.page).get_by_label(target, exact=True)
        return target
