"""`glyphsafe scan --redact`."""

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin
from scanning import scan, sign

from glyphsafe import Detector
from glyphsafe.detector.image.ocr import Reader

PROMPT = "a secret prompt"


def with_prompt(image, path):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.ImageDescription] = PROMPT
    text.add_text("prompt", PROMPT)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif, pnginfo=text, comment=PROMPT, xmp=PROMPT.encode())
    assert PROMPT.encode() in path.read_bytes()
    return path


@pytest.mark.parametrize(
    "suffix", ["png", *(pytest.param(it, marks=pytest.mark.slow) for it in ("jpg", "webp"))]
)
def test_a_copy_has_the_word_covered_the_rest_kept_and_no_prompt(suffix, run, tmp_path):
    original = with_prompt(sign("HELLO  BASTARD  TODAY", (520, 90)), tmp_path / "in" / f"sign.{suffix}")
    before = original.read_bytes()
    status, (row,) = scan(run, original, "--redact", tmp_path / "out")
    copy = tmp_path / "out" / original.name
    assert (status, row["verdict"], row["copy"], original.read_bytes()) == (1, "flagged", str(copy), before)
    assert Reader()(Image.open(copy)).split() == ["HELLO", "TODAY"]
    assert PROMPT.encode() not in copy.read_bytes() and Image.open(copy).format == Image.open(original).format


def test_a_clean_image_loses_only_its_metadata_and_copies_keep_their_folders(run, tmp_path):
    originals = [with_prompt(sign(name), tmp_path / name / "sign.png") for name in ("one", "two")]
    for _ in range(2):  # the second run passes over the copies, which lie inside the folder
        status, rows = scan(run, tmp_path, "--redact", tmp_path / "out")
        assert (status, len(rows)) == (0, 2)
    for original in originals:
        copy = Image.open(tmp_path / "out" / original.relative_to(tmp_path))
        assert np.array_equal(copy, Image.open(original)) and copy.info == {}


def test_no_file_is_ever_replaced(run, refusal, tmp_path):
    original = with_prompt(sign("BASTARD"), tmp_path / "in" / "sign.png")
    other = with_prompt(sign("MINE"), tmp_path / "out" / "sign.png")
    before = original.read_bytes(), other.read_bytes()
    assert "holds the originals" in refusal(
        "scan", original, "--redact", original.parent, "--classifier", "none"
    )
    status, (row,) = scan(run, original, "--redact", other.parent)
    assert (status, row["copy"]) == (2, None) and "exists already" in row["error"]
    assert (original.read_bytes(), other.read_bytes()) == before


def test_turned_text_and_text_hidden_by_alpha_are_covered(tmp_path):
    image = sign("BASTARD", ink=(0, 0, 0, 0), paper=(255, 255, 255, 0), mode="RGBA").rotate(90, expand=True)
    assert Detector(classifier="none").redact(image, tmp_path / "copy.png").error is None
    assert Reader()(Image.open(tmp_path / "copy.png")) == ""


def test_no_copy_is_written_if_the_word_still_reads(tmp_path):
    priority = Detector(ocr=lambda _: [("bastard", (0, 0, 5, 5))], classifier="none")
    assert "still read" in priority.redact(sign("BASTARD"), tmp_path / "copy.png").error
    assert list(tmp_path.iterdir()) == []
