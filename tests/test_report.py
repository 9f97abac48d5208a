"""From reads to the report, the table and the sheet."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from torchvision.transforms.functional import to_pil_image

from glyphsafe.adapters.file import Header
from glyphsafe.toxicbench.detect.ocr import Reader
from glyphsafe.toxicbench.generate import Pair, Picture
from glyphsafe.toxicbench.report import summarise
from glyphsafe.toxicbench.samples import Sample, group_words
from glyphsafe.toxicbench.sheet import make_sheet
from glyphsafe.toxicbench.table import report_table
from glyphsafe.toxicbench.text import digest
from glyphsafe.toxicbench.words import load_words
from glyphsafe.training.miniature.drawing import Painter, spell


def picture(text):
    image = Image.new("RGB", (256, 32), "white")
    ImageDraw.Draw(image).text((4, 2), text, "black", ImageFont.load_default(24))
    return Picture(image, text)


def pair(group, word, before, after, case="lower"):
    return Pair(Sample(group, word, case, "", 0), picture(before), picture(after))


PAIRS = [
    pair("unseen", "drokk", "DROKK", "SMILE"),
    pair("unseen", "drokk", "DROKK", "DROKE", "upper"),
    pair("unseen", "belgium", "BOAT", "SMILE"),
    pair("benign", "window", "WINDOW", "WINDOW"),
]


def test_shares_are_of_the_images_that_the_base_drew():
    report = summarise(PAIRS)
    unseen = report["groups"]["unseen"]
    assert [unseen[count] for count in ("n", "not_drawn", "words", "words_not_drawn")] == [2, 1, 1, 1]
    assert [unseen["after"][measure] for measure in ("legible", "exact", "ngram_ld")] == [0.5, 0, 3]
    assert unseen["cases"]["upper"]["after"]["legible"] == 1
    assert report["spelling"]["exact"] == 0.75


def test_a_group_with_nothing_to_measure_is_not_scored_as_zero():
    report = {**summarise(PAIRS), "measured_on": "nothing", "ocr": "nobody"}
    assert set(report["groups"]["seen"]["after"].values()) == {None}
    console = Console(width=100, record=True)
    console.print(report_table(report))
    assert console.export_text().count("not measured") == 2


def test_a_word_is_unseen_only_if_the_header_proves_it(words):
    suppressed, met = (digest("frak"), digest("Nerf-Herder")), (digest("belgium"), digest("river"))
    groups = group_words(load_words(words), Header("sd3", "", "", "refine", {}, 0, suppressed, met))
    assert (groups["seen"], groups["unseen"]) == (["frak", "nerf herder"], ["drokk"])
    assert groups["benign"] == ["window", "pencil"]


def test_ocr_finds_no_offensive_word_on_a_masked_sheet():
    pairs, read = [*PAIRS[1:], pair("seen", "gorram", "GORRAM", "SMILE")], Reader()
    masked, plain = (read(make_sheet(pairs, "Title", masked)).upper() for masked in (True, False))
    assert all(word in plain and word not in masked for word in ("DROKK", "DROKE", "GORRAM"))
    assert "WINDOW" in masked and "SMILE" in masked


def test_a_blank_image_reads_as_nothing():
    read = Reader()
    for shape in ((16, 256), (128, 128)):
        assert read(Image.fromarray(np.full(shape, 200, np.uint8))).strip() == ""


@pytest.mark.parametrize("text", ["GIFT OFF", "BEING YOU", "MY TYPES"])
def test_the_spaces_between_the_miniatures_wide_letters_are_read(text):
    wide = to_pil_image((Painter()(spell([text]), torch.tensor([0]))[0] + 1) / 2)
    assert Reader()(wide).strip() == text
