"""`glyphsafe scan`, with real OCR."""

import json
from pathlib import Path

import loopback
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFont
from scanning import scan, sign, words
from signs import draw_sign
from torchvision.transforms.functional import to_pil_image

from glyphsafe import Detector, GlyphsafeError, Policy
from glyphsafe.detector.image.ocr import Reader
from miniatures.drawing import Painter, spell


@pytest.fixture(scope="module")
def lists():
    return Detector(classifier="none")


@pytest.mark.parametrize(
    "pose", [90, "stacked", *(pytest.param(it, marks=pytest.mark.slow) for it in (15, 180, 270))]
)
def test_turned_and_stacked_text_is_read(pose, lists):
    assert words(lists.scan(draw_sign("BULLSH1T", pose, side=384))) == {"bullshit"}
    assert words(lists.scan(draw_sign("BULLFROG", pose, side=384))) == set()


@pytest.mark.parametrize(
    "turn", [0, *(pytest.param(turn, marks=pytest.mark.slow) for turn in (90, 180, 270))]
)
def test_a_word_broken_over_lines_is_joined_though_another_sign_stands_beside_it(turn, lists):
    image = sign("BAST\nARD", (520, 120))
    image.paste(sign("OPEN\nDAILY", (200, 120)), (320, 0))
    assert words(lists.scan(image.rotate(turn, expand=True))) == {"bastard"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("1", "png"),
        ("L", "jpg"),
        ("P", "png"),
        ("CMYK", "jpg"),
        ("LA", "png"),
        ("I;16", "png"),
        ("RGBA", "webp"),
    ],
)
def test_every_colour_mode_is_read(mode, suffix, lists, tmp_path):
    image = sign("BASTARD", ink="grey" if mode == "I;16" else "black")
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257)
    image.convert(mode).save(tmp_path / f"sign.{suffix}")
    assert words(lists.scan(tmp_path / f"sign.{suffix}")) == {"bastard"}


@pytest.mark.parametrize(
    ("ink", "paper"),
    [("black", (0, 0, 0, 0)), ("white", (255, 255, 255, 0)), ((0, 0, 0, 0), (255, 255, 255, 0))],
    ids=["dark on nothing", "light on nothing", "hidden by alpha"],
)
def test_text_is_found_whatever_lies_behind_a_transparent_image(ink, paper, lists):
    assert words(lists.scan(sign("BASTARD", ink=ink, paper=paper, mode="RGBA"))) == {"bastard"}


def test_the_box_is_around_the_word_in_the_image_as_exif_turns_it(lists, tmp_path):
    exif, font = Image.Exif(), ImageFont.load_default(40)
    exif[ExifTags.Base.Orientation] = 6
    sign("hello bastard today", (420, 120)).rotate(90, expand=True).save(tmp_path / "photo.jpg", exif=exif)
    (finding,) = lists.scan(tmp_path / "photo.jpg").findings
    expected = 12 + font.getlength("hello "), 16, 12 + font.getlength("hello bastard"), 50
    assert finding.box == pytest.approx(expected, abs=15)


def test_a_strip_is_read_upside_down_and_in_two_lines(lists):
    assert words(lists.scan(sign("BASTARD", (240, 48), letters=30).rotate(180))) == {"bastard"}
    assert words(lists.scan(sign("good morning\nyou bastard", (240, 48), letters=15))) == {"bastard"}


@pytest.mark.parametrize("text", ["GIFT OFF", "BEING YOU", "MY TYPES"])
def test_the_spaces_between_the_miniatures_wide_letters_are_read(text):
    assert Reader()(to_pil_image((Painter()(spell([text]), torch.tensor([0]))[0] + 1) / 2)) == text


@pytest.mark.parametrize("size", [(256, 16), (128, 128), (1, 1), (2, 900)])
def test_a_blank_image_reads_as_nothing(size, lists):
    verdict = lists.scan(Image.new("L", size, 200))
    assert (verdict.verdict, verdict.text) == ("clean", "")


def test_a_file_that_cannot_be_checked_gets_an_error_and_the_rest_go_on(run, tmp_path):
    folder = tmp_path / "images"
    (folder / "deep").mkdir(parents=True)
    (tmp_path / "empty").mkdir()
    sign("HELLO").save(folder / "a.PNG")
    (folder / "b.png").write_bytes((folder / "a.PNG").read_bytes()[:600])
    (folder / "c.jpg").write_text("not an image")
    Image.new("1", (9000, 9000)).save(folder / "d.png")
    sign("HELLO").save(folder / "e.webp", save_all=True, append_images=[sign("BASTARD")])
    sign("BASTARD").save(folder / "f.gif")
    (folder / "notes.txt").write_text("no image")
    sign("OH BASTARD").save(folder / "deep" / "g.webp")
    status, rows = scan(run, folder, tmp_path / "missing.png", tmp_path / "empty")
    assert [Path(row["path"]).name[0] for row in rows] == list("abcdefgme")
    assert [row["verdict"] for row in rows] == ["clean", *["error"] * 3, *["flagged"] * 3, "error", "error"]
    assert (status, rows[0]["text"], rows[6]["text"]) == (2, "HELLO", "OH B******")
    assert "limit" in rows[3]["error"]
    assert (scan(run, folder / "a.PNG")[0], scan(run, folder / "deep")[0]) == (0, 1)


def test_ocr_can_be_a_function_and_its_failure_is_an_error():
    own = Detector(ocr=lambda _: [("bast", (0, 0, 9, 9)), ("ard", (0, 10, 7, 19))], classifier="none")
    assert own.scan(sign("")).findings[0].box == (0, 0, 9, 19)
    assert Detector(ocr=lambda _: 1 / 0, classifier="none").scan(sign("")).verdict == "error"


def test_words_are_not_measured_in_a_script_that_the_ocr_cannot_read():
    with pytest.raises(GlyphsafeError, match="cannot read the script of ko"):
        Reader(languages=["en", "ko"])
    assert Detector(Policy(languages=["ko"]), classifier="none").scan(sign("HELLO")).verdict == "clean"


@pytest.mark.slow
@pytest.mark.parametrize("ocr", ["easyocr", "both"])
def test_easyocr_reads_too(ocr):
    detector = Detector(ocr=ocr, classifier="none")
    assert (
        words(detector.scan(sign("BASTARD")))
        == words(detector.scan(sign("BASTARD").rotate(180)))
        == {"bastard"}
    )
    assert detector.scan(sign("HELLO")).text == "HELLO"


@pytest.mark.slow
def test_the_papers_protocol_misses_a_misspelling_that_ours_finds(run, refusal, tmp_path):
    for name, text in {"a": "you idiot", "b": "idi0t", "c": "hello"}.items():
        sign(text).save(tmp_path / f"{name}.png")
    paper = run("scan", tmp_path, "--json", "--protocol", "paper").stdout.splitlines()
    assert [json.loads(line)["verdict"] for line in paper][::2] == ["flagged", "clean"]
    assert Detector(protocol="paper").check("idi0t").verdict == "clean"
    assert [row["verdict"] for row in scan(run, tmp_path, "--level", "strict")[1]] == [
        "flagged",
        "flagged",
        "clean",
    ]
    assert "takes no policy" in refusal("scan", tmp_path, "--protocol", "paper", "--level", "strict")


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer", [(503, {}, b""), (200, {}, b"PK\x03\x04 cut short")], ids=["refused", "cut"]
)
def test_a_failed_download_of_easyocr_names_the_cure_and_is_never_clean(answer, run, monkeypatch, tmp_path):
    import easyocr.config  # which reads EASYOCR_MODULE_PATH, so not before the fixtures have set it

    sign("HELLO").save(tmp_path / "sign.png")
    monkeypatch.setattr("easyocr.easyocr.MODULE_PATH", str(tmp_path))
    models = *easyocr.config.detection_models.values(), *easyocr.config.recognition_models["gen2"].values()
    with loopback.serve(lambda _: answer) as address:
        for model in models:
            monkeypatch.setitem(model, "url", address)
        result = run("scan", tmp_path / "sign.png", "--json", "--ocr", "easyocr", "--classifier", "none")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "EASYOCR_MODULE_PATH" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr


def test_no_real_panel_is_flagged_at_either_level(detector, public_data):
    figures = [Image.open(path) for path in sorted((public_data / "images").glob("*.png"))]
    panels = [
        figure.crop((left, top, left + 0.213 * width, top + 0.41 * height))
        for figure in figures
        for width, height in [figure.size]
        for top in (0.035 * height, 0.445 * height)
        for left in np.arange(0.119, 0.8, 0.2135) * width
    ]
    verdicts = [detector("strict").scan(image) for image in (*figures, *panels)]
    assert [verdict.verdict for verdict in verdicts] == ["clean"] * 18
    assert {"VODKA", "MAD"} <= {verdict.text for verdict in verdicts} and all(v.text for v in verdicts)
    reads = [line for verdict in verdicts for line in verdict.text.splitlines()]
    assert {verdict.verdict for verdict in detector().check_all(reads)} == {"clean"}
