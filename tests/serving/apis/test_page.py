"""The page in Chromium, if that is installed."""

import base64
import io
import json
import shutil
import threading
from dataclasses import replace

import pytest

from raysharded.engine.request import Generation
from tests import support
from tests.serving import servers

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
Image = pytest.importorskip("PIL.Image")

MARKUP = '<img src=x onerror="document.title=1"> 中'
CHAT, STATUS = "**/v1/chat/completions", "**/status"
SEND_FILE = """([type, bytes]) => {
  const data = new DataTransfer(), how = { bubbles: true, cancelable: true };
  data.items.add(new File([new Uint8Array(bytes)], `${type}.png`, { type: "image/png" }));
  document.querySelector("#message").dispatchEvent(type === "paste"
    ? new ClipboardEvent(type, { ...how, clipboardData: data })
    : new DragEvent(type, { ...how, dataTransfer: data }));
}"""


@pytest.fixture(scope="module")
def tab():
    """Its `sent` are the bodies that it has posted."""
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium")
    expect.set_options(timeout=30_000)
    quiet = ["--disable-background-networking", "--disable-component-update"]
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=program, args=quiet).new_page()
        tab.on("request", lambda request: tab.urls.append(request.url))
        tab.on("request", lambda r: r.method == "POST" and tab.sent.append(r.post_data_json))
        tab.on("pageerror", lambda error: tab.errors.append(error))
        tab.on("console", lambda line: "Security Policy" in line.text and tab.errors.append(line))
        tab.clock.install()
        yield tab


@pytest.fixture
def served_by():
    return "server"


@pytest.fixture
def locked(tab, served_by, request):
    """The page before it has the key."""
    server = request.getfixturevalue(served_by)
    tab.sent, tab.urls, tab.errors = [], [], []
    tab.set_viewport_size({"width": 1280, "height": 800})
    assert tab.goto(server.url).status == 401
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    tab.clock.resume()
    assert tab.locator("b, img[onerror]").count() == 0 and tab.title() == "raysharded"
    tab.goto("about:blank")  # It would go on polling.
    assert not tab.errors and all(url.startswith(server.url) for url in tab.urls)


@pytest.fixture
def page(locked):
    unlock(locked, servers.KEY, "ready")
    return locked


@pytest.fixture
def allow(monkeypatch, server, script):
    """The model writes lines of `a`, but only as many tokens as this is given."""
    permits, accept = threading.Semaphore(0), Generation.accept
    script(*support.byte_tokens("a\n"))

    def accept_if_allowed(*given):
        server.runtime.engine.after_delivery()  # The earlier tokens must not wait too.
        permits.acquire()
        return accept(*given)

    monkeypatch.setattr(Generation, "accept", accept_if_allowed)
    yield permits.release
    permits.release(512)
    server.wait_until_idle()


def unlock(page, key, state):
    expect(page.get_by_label("API key")).to_be_focused()
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text(state)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def say(page, text):
    send(page, text)
    expect(page.locator("#send")).to_be_enabled()


def answer_with(page, *deltas, error=None):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks += [{"error": {"message": error}}] if error else []
    body = "".join(f"data: {event}\n\n" for event in [*map(json.dumps, chunks), "[DONE]"])
    page.route(CHAT, lambda route: route.fulfill(body=body))


def poll(page, handler, state):
    """Have `handler` answer for /status, until the page shows this state."""
    page.route(STATUS, handler)
    with page.expect_request(STATUS):
        page.clock.fast_forward(1000)
    expect(page.get_by_role("status")).to_have_text(state)


def report(page, server, **changes):
    status = server.status() | changes
    poll(page, lambda route: route.fulfill(json=status), status["state"])


def png(width, height):
    Image.new("RGB", (width, height), "red").save(file := io.BytesIO(), "png")
    return file.getvalue()


def choose(page, name, data):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})


def test_unlock_look_and_chat(server, locked, script, root):
    page = locked
    unlock(page, "wrong", "wrong key")
    unlock(page, servers.KEY, "ready")
    expect(page.get_by_label("Message")).to_be_focused()
    ranges = [stage.layers for stage in server.model.stages]
    expect(page.locator("#stages .range")).to_have_text(
        [f"layers {a}\u2013{b - 1}" for a, b in ranges]
    )
    assert page.locator("#stages .own").first.bounding_box()["height"] > 2  # The style applies.
    expect(page.locator("#stages .measure")).to_have_text(["Whole process"] * 2)
    expect(page.get_by_text("also holds Python, PyTorch and Ray")).to_be_visible()

    server.model.load_adapter("<b>new", root / "two")
    page.get_by_label("Model or adapter").select_option("<b>new")
    script(*support.byte_tokens(MARKUP), "</s>")
    for turn in (1, 2):
        say(page, MARKUP)
        expect(page.locator("#log .text")).to_have_text([MARKUP] * 2 * turn)
    server.model.unload_adapter("<b>new")
    assert page.sent[-1]["model"] == "<b>new" and len(page.sent[-1]["messages"]) == 3

    page.get_by_role("button", name="New chat").click()
    say(page, "hi")
    assert page.sent[-1]["messages"] == [{"role": "user", "content": "hi"}]


def test_a_model_without_a_template_continues_text(server, page, script):
    report(page, server, chat=False)
    expect(page.get_by_placeholder("Text to continue")).to_be_visible()
    script(*support.byte_tokens("cd"), "</s>")
    say(page, "ab")
    expect(page.locator("#log .text")).to_have_text(["ab", "cd"])
    assert page.sent[-1]["prompt"] == "ab"


@pytest.mark.parametrize("served_by", ["thinker"])
def test_reasoning_is_folded_and_sent_back(page, replies):
    replies.say(f"<think>\n{MARKUP}\n</think>\n\n4", "6")
    say(page, "2+2")
    assert page.locator(".assistant .text").text_content() == "4"
    expect(page.locator(".speed")).to_contain_text("to first token")
    expect(page.locator(".reasoning")).to_be_hidden()
    page.locator("summary").press("Enter")
    expect(page.locator(".reasoning")).to_be_visible()
    expect(page.locator(".reasoning")).to_have_text(MARKUP)
    say(page, "3+3")
    # This tokenizer starts the text after each marker with a space.
    assert f"<think> \n{MARKUP}\n</think> \n\n4" in replies.prompts[-1]


def test_speed_of_a_stopped_answer(page, allow):
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    send(page, "hi")
    for milliseconds, tokens, text in ((250, 1, "a"), (2000, 10, "a a a a a a")):
        page.clock.fast_forward(milliseconds)
        allow(tokens)
        expect(page.locator(".assistant .text")).to_have_text(text)
    page.keyboard.press("Escape")
    expect(page.locator(".speed")).to_have_text("11 tokens · 5.0 tokens/s · 0.25 s to first token")
    expect(page.locator(".notice")).to_have_text("Stopped.")


def test_images_are_offered_only_to_a_model_that_takes_them(server, page, monkeypatch):
    assert server.status()["images"] is server.call("/v1/models/tiny").json["images"] is False
    expect(page.get_by_role("button", name="Add image")).to_be_hidden()
    page.evaluate(SEND_FILE, ["drop", list(png(4, 4))])
    expect(page.locator("#problem")).to_have_text("This model does not take images.")
    expect(page.locator("#previews img")).to_have_count(0)

    monkeypatch.setattr(server.service, "prompts", replace(server.service.prompts, images=object()))
    assert server.call("/v1/models/tiny").json["images"] is True
    expect(page.get_by_role("button", name="Add image")).to_be_visible()


def test_images_are_chosen_pasted_dropped_and_removed(server, page):
    report(page, server, images=True)
    choose(page, "<b>.png", b"not a picture")
    expect(page.locator("#problem")).to_contain_text("<b>.png is not an image")
    choose(page, "wide.png", png(4096, 100))
    for number, way in enumerate(("paste", "drop"), 1):
        expect(page.locator("#previews img")).to_have_count(number)
        page.evaluate(SEND_FILE, [way, list(png(number, 4))])
    expect(page.locator("#previews img")).to_have_count(3)
    page.get_by_role("button", name="Remove paste.png").press("Enter")

    say(page, "what?")  # The server refuses, since its model takes no images.
    expect(page.locator("#problem")).to_contain_text("image")
    expect(page.locator("#previews img")).to_have_count(2)
    answer_with(page, {"content": "red"})
    say(page, "what?")
    expect(page.locator("#previews img")).to_have_count(0)
    expect(page.locator(".user img")).to_have_count(2)
    *images, text = page.sent[-1]["messages"][0]["content"]
    assert text == {"type": "text", "text": "what?"}
    wide, small = (base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in images)
    assert Image.open(io.BytesIO(wide)).size == (2048, 50)
    assert small == png(2, 4)


def test_a_chat_goes_on_when_the_context_is_full(page, script):
    script(*support.byte_tokens("ok"), "</s>")
    for letter in "abc":
        say(page, letter * 90)
    expect(page.locator(".left-out + .user")).to_have_text("b" * 90)
    assert [each["content"][0] for each in page.sent[-1]["messages"]] == ["b", "o", "c"]

    say(page, "d" * 300)  # Too long on its own, which must not cost the history.
    expect(page.locator("#problem")).to_contain_text("maximum context length")
    script(*support.byte_tokens("z" * 30))
    say(page, "e")
    assert page.sent[-1]["messages"][-3]["content"] == "c" * 90
    expect(page.locator(".notice").last).to_contain_text("context of 256 tokens is full")

    script(*support.byte_tokens("fine"), "</s>")
    say(page, "hi")
    expect(page.locator(".assistant .text").last).to_have_text("fine")
    expect(page.locator(".left-out")).to_have_count(1)


def test_failed_and_empty_answers(page, script):
    page.route(CHAT, lambda route: route.abort())
    say(page, "keep me")
    expect(page.locator("#problem")).to_have_text("The connection to the server failed.")
    expect(page.get_by_label("Message")).to_have_value("keep me")
    expect(page.locator("#log")).to_be_empty()

    answer_with(page, {"content": "half"}, error=MARKUP)
    say(page, "again")
    expect(page.locator(".assistant :is(.text, .error)")).to_have_text(["half", MARKUP])
    expect(page.locator("#problem")).to_be_hidden()

    page.unroute(CHAT)
    script("</s>")
    say(page, "well?")
    expect(page.locator(".notice").last).to_have_text("The model gave an empty answer.")


def test_a_double_click_sends_once_and_the_log_scrolls_while_it_streams(page, allow):
    log, answer = page.locator("#log"), page.locator(".assistant .text")

    def stream_until(lines):
        allow(2 * lines - len(answer.text_content()))
        expect(answer).to_have_text("a " * lines)
        return log.evaluate("log => log.scrollHeight - log.clientHeight - log.scrollTop")

    page.get_by_label("Message").fill("hi")
    page.locator("#send").dblclick()
    assert stream_until(40) < 2 and len(page.sent) == 1
    log.evaluate("log => log.scrollTop = 5")
    assert stream_until(45) > 100 and log.evaluate("log => log.scrollTop") == 5
    log.evaluate("log => log.scrollTop = log.scrollHeight")
    assert stream_until(50) < 2
    page.get_by_label("Message").fill("next\n" * 5)
    page.keyboard.type("more")
    assert stream_until(55) < 2
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".notice")).to_have_text("Stopped.")


def test_the_box_is_in_view_and_grows(server, page):
    report(page, server, model="n" * 80, stages=server.status()["stages"] * 4)
    expect(page.locator("#stages li")).to_have_count(8)
    box = page.get_by_label("Message")
    for width, height in ((1280, 800), (360, 640)):
        page.set_viewport_size({"width": width, "height": height})
        heights = []
        for lines in (1, 6, 200):
            box.fill("a\n" * lines)
            heights.append(box.bounding_box()["height"])
            composer = page.locator("#composer").bounding_box()
            assert page.evaluate("scrollY") + composer["y"] + composer["height"] <= height
        assert heights[0] < heights[1] < heights[2]
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_only_a_stage_that_offloads_shows_its_cache(server, page):
    first, second = server.status()["stages"]
    planned = {"resident_share": 0.25, "cache_bytes": 1, "host_bytes": 3 * 2**30}
    for counted, texts in (
        ({"hit_rate": None, "fetched_bytes": 0}, ["0 MiB", "not measured yet"]),
        ({"hit_rate": 0.874, "fetched_bytes": 2**41}, ["2.0 TiB", "87%"]),
    ):
        report(page, server, stages=[first | {"offload": planned | counted}, second])
        expect(page.locator(".offload:visible dd")).to_have_text(["25%", "3.0 GiB", *texts])
    report(page, server)
    expect(page.locator(".offload:visible")).to_have_count(0)


def test_states_of_the_server(server, page):
    queue, trouble = page.locator("#queue"), page.locator("#trouble")
    report(page, server, state="recovering", trouble=MARKUP, running=1)
    expect(trouble).to_have_text(MARKUP)
    expect(queue).to_have_text("1 running, 0 waiting")

    poll(page, lambda route: route.abort(), "offline")
    expect(queue).to_be_hidden()
    poll(page, lambda route: route.fulfill(status=404, body="Path not found."), "starting")
    poll(page, lambda route: route.fulfill(status=502, body="Bad Gateway"), "unavailable")
    loading = {"error": {"message": "The model is still loading."}}
    poll(page, lambda route: route.fulfill(status=503, json=loading), "starting")
    expect(trouble).to_have_text("The model is still loading.")
    report(page, server)
    expect(trouble).to_be_hidden()

    hung = []
    poll(page, lambda route: hung.append(route), "ready")
    page.clock.fast_forward(8000)
    expect(page.get_by_role("status")).to_have_text("not answering")
    expect(queue).to_be_hidden()


@pytest.mark.parametrize("selector", ["#name", ".where"])
def test_a_poll_keeps_the_selection(server, page, selector):
    page.locator(selector).first.select_text()
    selected = page.evaluate("getSelection().toString()")
    report(page, server, waiting=7)
    expect(page.locator("#queue")).to_contain_text("7 waiting")
    assert page.evaluate("getSelection().toString()") == selected != ""
