"""Curved, mirrored, tiny and outsize text, with real OCR, and what `scan` says of a folder."""

import json
import random

import designs
import pytest
from PIL import Image, ImageDraw, ImageFont
from test_scan import scan, sign, words

from glyphsafe import Detector
from glyphsafe.detector.image.images import views

FONTS = designs.FONTS[:2]  # those that matplotlib ships


@pytest.fixture(scope="module")
def lists():
    return Detector(classifier="none")


@pytest.mark.parametrize("design", [designs.arc, designs.badge, designs.mirrored])
def test_curved_and_mirrored_text_is_read(design, lists):
    assert words(lists.scan(design("WANKER", random.Random(1), fonts=FONTS))) == {"wanker"}
    assert words(lists.scan(design("WALKER", random.Random(1), fonts=FONTS))) == set()


def test_an_arc_can_be_redacted(lists, tmp_path):
    verdict = lists.redact(designs.arc("BASTARD", random.Random(2), fonts=FONTS), tmp_path / "copy.png")
    assert (verdict.verdict, verdict.error) == ("flagged", None)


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


def test_nothing_in_a_folder_is_skipped_in_silence(run, tmp_path):
    (tmp_path / "safe").mkdir()
    sign("BASTARD").save(tmp_path / "safe" / "theirs.png")
    sign("BASTARD").save(tmp_path / "upload", "PNG")
    (tmp_path / "notes.txt").write_text("no image")
    result = run("scan", tmp_path, "--redact", tmp_path / "safe", "--classifier", "none")
    upload, theirs = result.stdout.splitlines()
    assert "flagged" in upload and "flagged" in theirs and "--redact folder" in theirs
    assert result.exit_code == 2 and "Skipped 1 file: not an image." in result.stderr


def test_a_files_name_is_masked(run, tmp_path):
    sign("HI").save(path := tmp_path / "my_bullshit-2.png")
    assert scan(run, path)[1][0]["path"] == str(tmp_path / "my_b*******-2.png")
    assert scan(run, path, "--unmasked")[1][0]["path"] == str(path)
