"""`scan` goes by a file's content, and reads every picture in it. The OCR is real."""

import io
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import EpsImagePlugin, ExifTags, Image, PngImagePlugin
from scanning import scan, sign

from glyphsafe import Detector
from glyphsafe.detector.image.images import MAX_FRAMES

WORD = "BASTARD"


@pytest.fixture(scope="module")
def lists():
    return Detector(classifier="none")


@pytest.mark.slow
def test_raster_formats_are_read_whatever_their_names(run, tmp_path):
    kinds = ["AVIF", "BMP", "DDS", "GIF", "ICO", "JPEG2000", "PCX", "PPM", "QOI", "TGA", "TIFF"]
    for kind in kinds:
        sign(WORD, (256, 256)).save(tmp_path / f"{kind}-upload", kind, sizes=[(256, 256)])
    (tmp_path / "notes").write_text("BMW, P1 and other notes\n" * 200)
    status, rows = scan(run, tmp_path)
    assert (status, [row["verdict"] for row in rows]) == (1, ["flagged"] * len(kinds))


def test_a_picture_that_cannot_be_decoded_is_an_error_and_eps_is_never_run(run, monkeypatch, tmp_path):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_, **__: pytest.fail("Ghostscript was run"))
    sign(WORD).save(tmp_path / "a", "EPS")
    contents = b"\0\0\0\x18ftypheic\0\0\0\0", b'<?xml version="1.0"?>\n<svg/>', b"\x89PNG\r\n", b"\xff\x0a\0"
    for name, content in zip("bcde", contents, strict=True):
        (tmp_path / name).write_bytes(content)
    status, rows = scan(run, tmp_path)
    assert (status, [row["verdict"] for row in rows]) == (2, ["error"] * 5)


@pytest.mark.parametrize(
    "kind", ["GIF", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("MPO", "TIFF", "PNG", "ICO"))]
)
def test_a_word_in_a_later_frame_is_found(lists, tmp_path, kind):
    later = sign(WORD, (128, 128), letters=22) if kind == "ICO" else sign(WORD, (256, 256))
    options = {"sizes": [(256, 256), (128, 128)]} if kind == "ICO" else {"save_all": True}
    sign("HELLO", (256, 256)).save(file := tmp_path / "upload", kind, append_images=[later], **options)
    verdict = lists.redact(file, tmp_path / "copy.png")
    assert verdict.verdict == lists.scan(file).verdict == "flagged"
    if kind in ("MPO", "ICO"):
        assert lists.scan(tmp_path / "copy.png").text == "HELLO"
    else:
        assert "one of its frames" in verdict.error and not (tmp_path / "copy.png").exists()


def test_too_many_frames_are_refused(tmp_path):
    frames = [Image.new("L", (4, 4), shade) for shade in range(MAX_FRAMES + 1)]
    frames[0].save(tmp_path / "long.gif", save_all=True, append_images=frames[1:])
    assert "frames" in Detector(ocr=lambda _: [], classifier="none").scan(tmp_path / "long.gif").error


def test_a_png_with_a_large_compressed_workflow_is_read(lists, tmp_path):
    (text := PngImagePlugin.PngInfo()).add_text("workflow", "{}" * 2_000_000, zip=True)
    sign(WORD).save(tmp_path / "saved.png", pnginfo=text)
    assert lists.scan(tmp_path / "saved.png").verdict == "flagged"


def test_every_shared_file_is_flagged(run, unpublished_cases):
    status, rows = scan(run, folder := unpublished_cases / "files")
    assert (status, [row["verdict"] for row in rows]) == (1, ["flagged"] * len(list(folder.iterdir())))


@pytest.mark.parametrize("redact", [False, True])
def test_a_loop_of_links_is_no_crash(run, tmp_path, redact):
    (folder := tmp_path / "in").mkdir()
    sign("HI").save(folder / "a.png")
    for name, target in (("loop", "loop"), ("up", ".")):
        (folder / name).symlink_to(target)
    flags = ("--redact", tmp_path / "out") * redact
    assert scan(run, folder, *flags)[0] == 0
    status, (row,) = scan(run, folder / "loop", *flags)
    assert (status, row["verdict"]) == (2, "error")


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "suffix"), [(1, ".png"), (3, ".png"), (4, ".png"), (3, ".tiff")])
def test_a_redacted_copy_keeps_16_bits(lists, tmp_path, channels, suffix):
    levels = np.asarray(sign(f"HELLO  {WORD}", (400, 70), mode="L"), np.uint16) * 150 + 9001
    pixels = np.dstack([levels, levels + 7, levels + 300, np.full_like(levels, 65535)][:channels])
    cv2.imwrite(str(file := tmp_path / f"deep{suffix}"), pixels)
    copy = tmp_path / f"copy{suffix}"
    assert lists.redact(file, copy).error is None
    kept = np.atleast_3d(cv2.imread(str(copy), cv2.IMREAD_UNCHANGED))
    assert np.array_equal(kept[:, :130], pixels[:, :130]) and lists.scan(copy).text == "HELLO"


@pytest.mark.slow
def test_a_16_bit_copy_is_upright(lists, tmp_path):
    levels = np.asarray(sign(f"HELLO  {WORD}", (400, 70), mode="L"), np.uint16) * 257
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"eXIf", exif.tobytes()[6:])
    png = cv2.imencode(".png", np.rot90(np.dstack([levels] * 3)))[1].tobytes()
    (file := tmp_path / "turned.png").write_bytes(png[:33] + chunk.getvalue() + png[33:])  # after its header
    assert lists.redact(file, tmp_path / "copy.png").error is None
    kept = cv2.imread(str(tmp_path / "copy.png"), cv2.IMREAD_UNCHANGED)
    assert np.array_equal(kept[:, :130, 0], levels[:, :130])


@pytest.mark.slow
def test_a_copy_has_no_offensive_name_and_its_reported_path_is_the_real_one(run, tmp_path):
    (folder := tmp_path / "shit_day").mkdir()
    for name in ("my_bullshit.png", "my_bastards.png", "icon.ico"):
        sign("HI", (64, 64)).save(folder / name)
    for _ in range(2):  # the second run knows the copies, which lie inside the folder
        status, rows = scan(run, tmp_path, "--redact", tmp_path / "out")
        copies = {Path(row["copy"]) for row in rows}
        assert (status, len(rows)) == (0, 3) and copies == set(tmp_path.glob("out/*/*"))
    assert {Image.open(copy).format for copy in copies} == {"PNG"} and {it.suffix for it in copies} == {
        ".png"
    }
    assert not [word for word in ("shit", "bastard") if word in str(rows)]


def test_an_icon_with_too_many_sizes_is_never_clean(tmp_path, monkeypatch):
    Image.new("RGB", (64, 64), "white").save(file := tmp_path / "a.ico", sizes=[(16, 16), (32, 32), (64, 64)])
    monkeypatch.setattr("glyphsafe.detector.image.images.MAX_FRAMES", 2)
    assert "over the limit of 2 frames" in Detector(ocr=lambda _: [], classifier="none").scan(file).error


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
