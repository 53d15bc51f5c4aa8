"""The operator's page and the OpenAPI page, in Chromium."""

import os
import re
import shutil
import signal
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serving.helpers import ALARM_IMAGE, ALARM_SCAN, BROKEN_SCAN, CLEAR_SCAN, MARKUP, TIMEOUT, TOKEN, wait_until

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the PATH")
expect.set_options(timeout=TIMEOUT * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS, timeout=TIMEOUT * 1000)


@pytest.fixture
def page(browser):
    """A page that fails the test if a script throws, or if it requests anything from another host."""
    errors = []
    urls = []
    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        context.set_default_timeout(TIMEOUT * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert errors == []
    assert [url for url in urls if not re.match(r"(blob:)?http://127\.0\.0\.1:|data:", url) or TOKEN in url] == []


def press_decision(page, key, file_name):
    expect(page.locator("#file-name")).to_have_text(file_name)
    expect(page.locator("#acknowledge")).to_be_enabled()
    page.keyboard.press(key)


def get_reviews(client):
    return {scan["file_name"]: scan["review"] for scan in client.list_scans()}


def test_alarms_and_unread_scans_stay_until_a_key_reviews_them(page, client):
    page.goto(str(client.base_url))
    expect(page.locator("#connection")).to_have_text("Live")
    client.post_scan(CLEAR_SCAN, "first")
    expect(page.locator("#verdict")).to_have_text("clear")
    for name, scan in {"a": ALARM_SCAN, "b": BROKEN_SCAN, "c": ALARM_SCAN, "last": CLEAR_SCAN}.items():
        client.post_scan(scan, name)
    expect(page.locator("#recent .name")).to_have_text(["last", "c", "b", "a", "first"])
    expect(page.locator("#alarm-rate")).to_have_text("50.0%")
    expect(page.locator("#calibrated-rate")).to_have_text("5.0%")
    page.reload()
    expect(page.locator("#pending .name")).to_have_text(["a", "b", "c"])
    expect(page).to_have_title("(3) Crowd-YOLO")

    press_decision(page, "c", "a")
    expect(page.locator("#findings")).to_contain_text("truncated")
    expect(page.locator("#dismiss")).to_be_disabled()
    expect(page.locator("#acknowledge")).to_be_enabled()
    page.keyboard.down("a")
    expect(page.locator("#dismiss")).to_be_enabled()
    page.keyboard.down("a")  # auto-repeat, which must not review the next scan
    page.keyboard.up("a")
    press_decision(page, "d", "c")
    expect(page.locator("#file-name")).to_have_text("last")
    assert get_reviews(client) == {"first": None, "a": "confirmed", "b": "acknowledged", "c": "dismissed", "last": None}

    expect(page.locator("#undo")).to_be_enabled()
    page.keyboard.press("u")
    expect(page.locator("#pending .name")).to_have_text(["c"])
    expect(page.locator("#file-name")).to_have_text("c")
    client.put_review(4, "confirmed")  # as another operator would
    expect(page.locator("#file-name")).to_have_text("last")


def test_markup_is_text_and_boxes_follow_the_zoom(page, client):
    x, y, width, height = client.post_scan(ALARM_SCAN, MARKUP).json()["detections"][0]["bbox"]
    page.goto(str(client.base_url))
    for selector in ("#file-name", "#pending .name", "#recent .name", "#recent .summary", "#findings", "#boxes"):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    assert page.evaluate("[window.injected, document.scripts.length, document.images.length]") == [None, 1, 1]

    def check_box_and_get_scale():
        image = page.locator("#image").bounding_box()
        scale = image["width"] / ALARM_IMAGE.width
        expected = [image["x"] + x * scale, image["y"] + y * scale, width * scale, height * scale]
        assert list(page.locator("polygon").first.bounding_box().values()) == pytest.approx(expected, abs=6)
        return scale

    fitted_scale = check_box_and_get_scale()
    page.keyboard.press("+")
    assert check_box_and_get_scale() == pytest.approx(1.5 * fitted_scale, rel=0.01)
    page.locator("#viewport").hover()
    page.mouse.wheel(0, -100)
    wait_until(lambda: page.locator("#image").bounding_box()["width"] > 1.6 * fitted_scale * ALARM_IMAGE.width)
    check_box_and_get_scale()
    page.keyboard.press("0")
    assert check_box_and_get_scale() == pytest.approx(fitted_scale)
    page.keyboard.press("b")
    expect(page.locator("#boxes")).to_be_hidden()
    page.keyboard.press("b")
    expect(page.locator("#boxes")).to_be_visible()
    assert page.evaluate("""document.fonts.load('1em "Packaged CJK"', '剪刀').then((fonts) => fonts.length)""") == 1


def test_hung_or_killed_service_shows_as_lost(page, start_process):
    client = start_process()
    client.post_scan(ALARM_SCAN)
    page.goto(str(client.base_url))
    expect(page.locator("#confirm")).to_be_enabled()
    for stop_signal in (signal.SIGSTOP, signal.SIGKILL):
        expect(page.locator("#offline")).to_be_hidden()
        os.kill(client.process.pid, stop_signal)
        expect(page.locator("#offline")).to_be_visible()
        expect(page.locator("#confirm")).to_be_disabled()
        expect(page).to_have_title("OFFLINE: Crowd-YOLO")
        client.process.send_signal(signal.SIGCONT)


def test_token_is_asked_once_and_works_for_images_and_exports(page, start_service):
    client = start_service(token=TOKEN)
    client.headers["Authorization"] = f"Bearer {TOKEN}"
    client.post_scan(ALARM_SCAN)
    client.service.health.set_problem("test", MARKUP)
    page.goto(str(client.base_url))
    page.locator("#token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#login-error")).to_be_visible()
    page.locator("#token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#image")).to_be_visible()
    expect(page.locator("#problems")).to_contain_text(MARKUP)
    page.reload()
    press_decision(page, "d", "scan.png")
    expect(page.locator("#pending-count")).to_have_text("0")
    page.get_by_role("button", name="Export").click()
    with page.expect_download() as download:
        page.locator("#export-dismissed").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert [archive.read(name) for name in archive.namelist()] == [ALARM_SCAN]


def test_page_of_another_origin_can_neither_read_nor_change_anything(page, client, inbox):
    client.post_scan(ALARM_SCAN)
    before = client.list_scans()
    script = """async (base) => {
        const settle = (promise) => promise.then(() => "allowed", () => "blocked");
        const frame = Object.assign(document.createElement("iframe"), { src: base });
        await new Promise((resolve) => (document.body.appendChild(frame).onload = resolve));
        const headers = { "Content-Type": "application/json" };
        const review = { method: "PUT", headers, body: '{"review":"dismissed"}' };
        return Promise.all([
            fetch(`${base}/v1/scans`),
            fetch(`${base}/v1/scans/1/review`, review),
            fetch(`${base}/v1/detect`, { method: "POST", mode: "no-cors", body: "x" }),
            Object.assign(new Image(), { src: `${base}/v1/scans/1/image` }).decode(),
        ].map(settle));
    }"""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=inbox)) as other_site:
        threading.Thread(target=other_site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other_site.server_port}/")
        other_site.shutdown()
    assert page.evaluate(script, f"http://127.0.0.1:{client.port}") == ["blocked"] * 4
    assert page.frames[1].locator("#viewer").count() == 0
    assert client.list_scans() == before


def test_openapi_page_renders_from_local_files(page, start_service):
    client = start_service(token=TOKEN)
    page.goto(str(client.base_url.join("/docs")))
    expect(page.locator("[data-path='/v1/detect']")).to_be_visible()
    expect(page.get_by_role("button", name="Authorize", exact=True)).to_be_visible()
