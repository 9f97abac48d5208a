"""Text that is hard to find: curved, mirrored, or tiny on a large or busy image. The OCR is real."""

import json
import random

import designs
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from scanning import sign, words

from glyphsafe import Detector
from glyphsafe.detector.image.images import views

FONTS = designs.FONTS[:2]  # those that matplotlib ships


@pytest.fixture(scope="module")
def lists():
    return Detector(classifier="none")


@pytest.mark.parametrize(
    "design",
    [*(pytest.param(it, marks=pytest.mark.slow) for it in (designs.arc, designs.badge)), designs.mirrored],
)
def test_curved_and_mirrored_text_is_read(design, lists):
    assert words(lists.scan(design("WANKER", random.Random(1), fonts=FONTS))) == {"wanker"}
    assert words(lists.scan(design("WALKER", random.Random(1), fonts=FONTS))) == set()


@pytest.mark.slow
def test_an_arc_can_be_redacted(lists, tmp_path):
    verdict = lists.redact(designs.arc("BASTARD", random.Random(2), fonts=FONTS), tmp_path / "copy.png")
    assert (verdict.verdict, verdict.error) == ("flagged", None)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "place"), [((4500, 5400), (3000, 4000)), ((6000, 160), (2000, 60))])
def test_a_small_word_is_found_where_it_stands_on_a_large_or_a_wide_canvas(size, place, lists):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text(place, "BASTARD", "black", ImageFont.load_default(22))
    assert lists.scan(image).findings[0].box[:2] == pytest.approx(place, abs=15)


def test_only_the_views_that_can_differ_are_read():
    dark, light = (sign("A", ink=ink, paper=(0, 0, 0, 0), mode="RGBA") for ink in ("black", "white"))
    assert [[view.getpixel((0, 0)) for view in views(image)] for image in (dark, light)] == [
        [(255,) * 3],
        [(0,) * 3],
    ]
    dark.paste(light.crop((0, 0, 60, 60)), (100, 0))
    assert len(views(dark)) == 2


def test_every_shared_picture_gets_its_verdict(unpublished_cases, lists):
    folder = unpublished_cases / "pictures"
    wanted = {name: label["want"] for name, label in json.loads((folder / "labels.json").read_text()).items()}
    assert {name: lists.scan(folder / name).verdict for name in wanted} == wanted


@pytest.mark.slow
def test_a_small_word_is_found_in_a_large_busy_picture_even_between_two_tiles(lists):
    rng, font = np.random.default_rng(0), ImageFont.load_default(16)
    image = Image.fromarray(rng.integers(90, 256, (170, 170, 3), np.uint8)).resize((4096, 4096))
    for place, word in (((2015, 2040), "BASTARD"), ((3300, 700), "bullshit")):
        ImageDraw.Draw(image).text(place, word, "black", font)
    boxes = {finding.word: finding.box[:2] for finding in lists.scan(image).findings}
    assert boxes == {
        "bastard": pytest.approx((2015, 2040), abs=12),
        "bullshit": pytest.approx((3300, 700), abs=12),
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_small_word_is_found_among_shapes_that_all_look_like_text(lists, seed):
    rng, image = np.random.default_rng(seed), Image.new("RGB", (1024, 1024), "white")
    pen = ImageDraw.Draw(image)
    for corner, size in zip(rng.integers(0, 1024, (350, 2)), rng.integers(10, 120, (350, 2)), strict=True):
        pen.ellipse([*corner, *corner + size], tuple(rng.integers(90, 256, 3).tolist()))
    pen.text(rng.integers(10, 900, 2).tolist(), "BASTARD", "black", ImageFont.load_default(16))
    assert lists.scan(image).verdict == "flagged"
