"""One headless Chromium and one server for each module, and a fresh tab for each test."""

import pytest

from tests.http.console.driver import MODES, Driver, open_page
from tests.support.model import ScriptedModel
from tests.support.programs import require_program
from tests.support.server import TIMEOUT_SECONDS, Server, wait_until

# These flags disable the browser's background network traffic.
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop in this thread, so it must end before other files' tests."""
    path = require_program("chromium", "chromium-browser")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    with open_page(browser) as tab:
        yield tab


@pytest.fixture(params=MODES, ids=str)
def driver(request, browser):
    """Run the test once in each of `MODES`."""
    with open_page(browser, **request.param.context_options) as tab:
        yield Driver(tab, request.param)


@pytest.fixture(scope="module")
def _module_model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture(scope="module")
def _module_server(tmp_path_factory, _module_model):
    with Server(tmp_path_factory.mktemp("home"), _module_model) as server:
        yield server


@pytest.fixture
def model(_module_model):
    default = _module_model.default
    yield _module_model
    rejections = list(_module_model.rejections)
    _module_model.reset(default)
    assert not rejections, "the model rejected a request"


@pytest.fixture
def server(_module_server, model):
    """The module's server, with no strands. For an entirely new estate, use `serve`."""
    yield _module_server
    wait_until(lambda: not end_strands(_module_server), "the strands to end")
    assert "Traceback" not in _module_server.log, _module_server.log


def end_strands(server):
    """Try to end each strand, and return how many there were."""
    strands = server.get("/strands")
    for strand in strands:
        server.http.post(f"/strands/{strand['id']}/stop")
        server.http.delete(f"/strands/{strand['id']}")
    return len(strands)
