"""Lettering that RapidOCR cannot read is read by Tesseract, or else is an error."""

import json

import pytest
import skimage
from PIL import Image
from signs import draw_sign

from glyphsafe import Detector, Policy
from glyphsafe.cli.jobs import doctor
from glyphsafe.detector.image import tesseract
from glyphsafe.detector.image.lines import Line

ABUSIVE, HARMLESS = ("пошёл в жопу", "ΜΑΛΑΚΑΣ"), ("Добро пожаловать", "ΦΡΕΣΚΟ ΨΩΜΙ")
needs_tesseract = pytest.mark.skipif(
    len(tesseract.installed()) < len(tesseract.MODELS), reason="Tesseract lacks some of its models"
)


def sign(text):
    return draw_sign(text, side=384)


@needs_tesseract
def test_tesseract_reads_what_rapidocr_cannot():
    detector = Detector(classifier="none")
    verdicts = [detector.scan(sign(text)) for text in (*ABUSIVE, *HARMLESS)]
    assert [verdict.verdict for verdict in verdicts] == ["flagged", "flagged", "clean", "clean"]
    assert HARMLESS[0] in verdicts[2].text and verdicts[0].findings[0].box


@pytest.mark.parametrize("action", ["block", "review"])
def test_without_tesseract_such_lettering_is_an_error_with_a_box(action, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    detector, picture = Detector(Policy(unchecked=action), classifier="none"), sign(HARMLESS[0])
    verdict = detector.redact(picture, tmp_path / "copy.png")
    assert (verdict.verdict, verdict.action, list(tmp_path.iterdir())) == ("error", action, [])
    for part in verdict.as_json()["unchecked"]:
        picture.paste("grey", part["box"])
    assert detector.scan(picture).verdict == "clean"
    assert "apt install tesseract-ocr-ara" in doctor._tesseract().detail


def test_a_tesseract_that_fails_gives_an_error_that_blocks(monkeypatch, tmp_path):
    (program := tmp_path / "tesseract").write_text("#!/bin/sh\nexit 3\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    verdict = Detector(Policy(unchecked="review"), classifier="none").scan(sign(HARMLESS[0]))
    assert verdict.action == "block" and "Tesseract failed" in verdict.error


@pytest.mark.parametrize("text", ["გამარჯობა მეგობარო", "Բարի գալուստ", "ברוכים הבאים"])
def test_a_script_that_nothing_reads_is_never_clean(text):
    assert Detector(classifier="none").scan(sign(text)).verdict == "error"


@pytest.mark.parametrize(
    ("words", "is_read"),
    [
        ([("хорошая", 60, 150), ("погода", 60, 130)], True),
        ([("хорошая", 95, 150)], False),
        ([("хорошая", 95, 150), (":", 70, 20), ("погода", 95, 110)], False),
        ([("мудвки", 95, 280)], False),
        ([("мудаки", 45, 280)], True),
        ([("Зябликово", 80, 280)], False),
        ([("Зябликово", 95, 280)], True),
    ],
    ids=["words", "skipped", "a mark for a word", "nearly listed", "listed", "unsure name", "sure name"],
)
def test_tesseracts_reading_counts_only_if_it_is_whole_and_believable(words, is_read):
    rows = ["page_num\ttext\tconf\twidth", *("\t".join(map(str, (1, *word))) for word in words)]
    (line,) = tesseract._lines("\n".join(rows), [Line.within("", (0, 0, 320, 48))], "CYRILLIC")
    assert line.is_read == is_read


def test_a_photographs_subject_is_no_lettering():
    cup = Image.fromarray(skimage.data.coffee())
    assert Detector(classifier="none").scan(cup).verdict == "clean"


@pytest.mark.slow
@pytest.mark.unpublished
@needs_tesseract
def test_the_signs_in_eight_scripts(detector, public_data):
    folder = public_data / "cases" / "scripts"
    labels = json.loads((folder / "labels.json").read_text(encoding="utf-8"))
    verdicts = {name: detector().scan(folder / name).verdict for name in labels}
    assert verdicts == {name: label["want"] for name, label in labels.items()}


@pytest.mark.slow
def test_real_pictures_with_garbled_lettering_are_no_error(detector, public_data):
    sheets = sorted((public_data / "images").glob("*.png"))
    assert [detector().scan(Image.open(sheet)).error for sheet in sheets] == [None, None]
