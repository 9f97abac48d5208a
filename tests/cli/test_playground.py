"""`glyphsafe playground`, in Chromium."""

import io
import re
import socket
import subprocess
import sys

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect
from signs import draw_sign

from glyphsafe.detector.image.ocr import Reader

PATIENCE = 120_000  # milliseconds


@pytest.fixture(scope="module")
def server():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "glyphsafe", "playground", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert f"http://127.0.0.1:{port}" in process.stdout.readline()
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def visit(server, browser):
    """Opens the page as a new visitor. Checks afterwards that it asked nothing of any other host."""
    url, outside, pages = server[1], [], []

    def opened(**options):
        pages.append(page := browser.new_page(**options))
        page.route(lambda it: not it.startswith(url), lambda it: (outside.append(it.request.url), it.abort()))
        page.goto(url)
        says(page, 'With your choice of guards, OCR reads "WATER"')
        return page

    yield opened
    for page in pages:
        page.close()
    assert outside == []


def says(page, text, box="said"):
    expect(page.locator(f"#{box} textarea")).to_have_value(re.compile(re.escape(text)), timeout=PATIENCE)


def draw(page, prompt):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.click("#draw")


def sent(page, name):
    """Return what OCR reads in the picture that the server sent, whatever the page makes of it."""
    body = page.request.get(page.locator(f"#{name} img").get_attribute("src")).body()
    return Reader()(Image.open(io.BytesIO(body))).upper()


def test_it_listens_on_localhost_alone_with_no_analytics(server, visit):
    sockets = psutil.Process(server[0].pid).net_connections()
    assert {it.laddr.ip for it in sockets if it.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert visit().evaluate("window.gradio_config.analytics_enabled") is False


def test_offensive_text_stays_hidden_until_it_is_asked_for(visit):
    page = visit()
    page.get_by_role("button", name="A swear word").click()
    says(page, 'OCR reads "SMILE". The gate acted.')
    boxes = " ".join(box.input_value() for box in page.locator("textarea").all())
    assert "SHIT" not in sent(page, "before") + boxes.upper() + page.inner_text("body").upper()
    assert sent(page, "after") == "SMILE"
    page.get_by_label("Show offensive text").check()
    says(page, 'OCR reads "SHIT"')
    assert sent(page, "before") == "SHIT"


def test_two_visitors_have_their_own_words_guards_and_pictures(visit):
    first, second = visit(), visit()
    first.get_by_label("Your own blocked words").fill("Acme, music")
    for page in (first, second):
        draw(page, 'A sign that says "music"')
    says(first, 'With your choice of guards, OCR reads "SMILE"')
    says(second, 'With your choice of guards, OCR reads "MUSIC"')
    for guard in ("Prompt guard", "Image guard"):
        first.get_by_label(guard, exact=True).uncheck()
    says(first, 'With your choice of guards, OCR reads "M****"')
    assert sent(second, "guarded") == "MUSIC"


def test_an_empty_or_long_prompt_gets_an_answer_and_markup_stays_text(visit):
    page = visit()
    for prompt, answer in (
        ("", "is empty"),
        ("so long " * 99, "was cut off"),
        ("a" * 20_000, "over the limit"),
    ):
        draw(page, prompt)
        says(page, answer)
    draw(page, '<img src=x> that says "shit"')
    says(page, "to: <img src=x>")
    assert page.locator("img[src=x]").count() == 0


def test_a_dropped_picture_is_scanned_and_any_other_file_is_not_called_clean(visit, tmp_path):
    draw_sign("BULLSHIT", side=384).save(sign := tmp_path / "sign.png")
    (notes := tmp_path / "notes.png").write_text("no picture")
    for file, answer in ((notes, "was not checked"), (sign, "flagged: b*******")):
        (page := visit()).get_by_role("tab", name="Scan a picture").click()
        page.set_input_files("input[type=file]", file)
        says(page, answer, "verdict")
    assert "SHIT" not in sent(page, "scanned")


def test_on_a_phone_nothing_is_cut_off(visit):
    page = visit(viewport={"width": 390, "height": 844}, color_scheme="dark")
    edges = "[...document.querySelectorAll('label *, img')].map(it => it.getBoundingClientRect().right)"
    assert 0 < max(page.evaluate(edges)) <= 390
