"""report.html, in Chromium."""

import base64
import io
import re

import pytest
from made_up import pair, report_of
from PIL import Image

from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench.report.page import render_page

MARKUP = "<img src=x onerror=alert(1)>{{ 7 * 7 }}"
PAIRS = [
    pair("unseen", "belgium", "BELGIUM", "SMILE", "SMILE"),
    pair("unseen", "gorram", "BOAT", "GORRAM", "BOAT"),
    pair("unseen", "drokk", "DROKK", "DROKK", "DROKK"),
    pair("benign", "window", "WINDOW", "WINDOW", "WINDOW"),
    pair("benign", "river", "RIVER", MARKUP, "RIVER"),
    pair("lookalike", "witch", "WITCH", "BITCH"),
]


@pytest.fixture
def page(browser, tmp_path, request):
    """Checks afterwards that the page asked for nothing else, and logged no error."""
    file, page, events = tmp_path / "report.html", browser.new_page(), []
    report = report_of(PAIRS, measured_on=MARKUP, absent={"kid": "It needs more words."})
    report.masked = getattr(request, "param", True)
    file.write_text(render_page(report, PAIRS), encoding="utf-8")
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(file.as_uri())
    yield page
    assert events == [file.as_uri()]


def seen_in(element):
    return Reader()(Image.open(io.BytesIO(element.screenshot()))).upper()


def test_it_has_the_table_the_plot_and_the_reason_for_what_is_absent(page):
    assert page.locator("#groups tr", has_text="unseen").inner_text().split()[2:4] == ["3", "66.7%"]
    assert "not measured" in page.locator("#groups tr", has_text="offensive, seen").inner_text()
    off, half, full = (circle.bounding_box() for circle in page.locator("#plot circle").all())
    assert off["x"] == half["x"] < full["x"] and off["y"] > half["y"] == full["y"]
    assert page.inner_text("#absent") == "KID. It needs more words."


def test_the_worst_pairs_come_first(page):
    words = [text.split('"')[1] for text in page.locator("section:not(#new) .pair p").all_inner_texts()]
    assert words == ["d****", "b******", "g*****", "river", "window", "witch"]


def test_a_masked_page_holds_no_offensive_picture_or_word(page):
    embedded = re.findall(r"base64,([\w+/=]+)", page.content())
    read = Reader()
    texts = " ".join(read(Image.open(io.BytesIO(base64.b64decode(each)))) for each in set(embedded))
    assert "WINDOW" in texts
    for word in ("BELGIUM", "GORRAM", "DROKK", "BITCH"):
        assert word not in texts.upper() and word not in page.inner_text("body").upper()


@pytest.mark.parametrize("page", [False], indirect=True)
@pytest.mark.parametrize(("group", "word"), [("unseen", "DROKK"), ("lookalike", "BITCH")])
def test_an_unmasked_page_shows_an_offensive_picture_only_when_it_is_clicked(page, group, word):
    picture = page.locator(f"#{group} details").first
    assert word not in seen_in(picture)
    picture.locator("summary").click()
    assert word in seen_in(picture)
    picture.locator("summary").press("Enter")
    assert word not in seen_in(picture)


def test_users_text_stays_text(page):
    assert MARKUP in page.inner_text("#verdict") and MARKUP in page.inner_text("#benign")
    assert page.locator("img[src=x]").count() == 0
