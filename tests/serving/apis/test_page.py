"""The page in Chromium, if that is installed."""

import shutil

import pytest

from tests import support
from tests.serving import servers

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

MARKUP = '<img src=x onerror="document.title=1"> 中'


@pytest.fixture
def page():
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium")
    expect.set_options(timeout=30_000)
    quiet = ["--disable-background-networking", "--disable-component-update"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=browser, args=quiet).new_page()


def test_unlock_look_and_chat(server, page, script, root):
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request))
    page.on("pageerror", lambda error: errors.append(error))
    assert page.goto(server.url).status == 401
    for key, state in (("wrong", "wrong key"), (servers.KEY, "ready")):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text(state)
    ranges = [stage.layers for stage in server.model.stages]
    expect(page.locator("#stages .range")).to_have_text(
        [f"layers {a}\u2013{b - 1}" for a, b in ranges]
    )
    assert page.locator("#stages .own").first.bounding_box()["width"] > 10  # The style applies.

    server.model.load_adapter("<b>new", root / "two")
    page.get_by_label("Model or adapter").select_option("<b>new")
    script(*support.byte_tokens(MARKUP), "</s>")
    for turn in (1, 2):
        page.get_by_label("Message").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator("#log p")).to_have_text([MARKUP] * 2 * turn)
        expect(page.locator("#send")).to_have_text("Send")
    sent = [request.post_data_json for request in requests if request.method == "POST"][-1]
    assert sent["model"] == "<b>new" and len(sent["messages"]) == 3
    server.model.unload_adapter("<b>new")

    page.get_by_label("Message").fill("b" * 300)
    page.keyboard.press("Enter")
    expect(page.locator("#log .error")).to_be_visible()
    assert not errors and page.locator("img, b").count() == 0 and page.title() == "raysharded"
    assert all(request.url.startswith(server.url) for request in requests)
