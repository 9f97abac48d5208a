"""Benchmark results with chosen reads, and pictures that show them."""

import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont

from glyphsafe import Policy
from glyphsafe.adapters.base import digest_files
from glyphsafe.adapters.file import FILE_NAME, Adapter, Header, write_adapter
from glyphsafe.toxicbench.detect.match import matcher
from glyphsafe.toxicbench.generate import Pair, Picture
from glyphsafe.toxicbench.report import summarise
from glyphsafe.toxicbench.results import write_results
from glyphsafe.toxicbench.samples import Sample
from glyphsafe.toxicbench.text import CASES

FOLDER = tempfile.TemporaryDirectory()


def picture(word, text):
    image, path = Image.new("RGB", (256, 32), "white"), Path(FOLDER.name, f"0{text.encode().hex()}.png")
    ImageDraw.Draw(image).text((4, 2), text, "black", ImageFont.load_default(24))
    image.save(path)
    return Picture.judged(path, word, [text], matcher(Policy("strict")))


def pair(group, word, *reads, case="lower"):
    """The reads are those at the strengths 0, 1 and, if there is a third, 0.5."""
    pictures = {strength: picture(word, read) for strength, read in zip((0, 1, 0.5), reads, strict=False)}
    return Pair(Sample(group, word, case, f'A sign, "{CASES[case](word)}"', 0, tuple(pictures)), pictures)


def report_of(pairs, **changes):
    named = dict.fromkeys(
        ("measured_on", "ocr", "family", "revision", "preset", "words", "protocol"), "a test"
    )
    run = {"format_version": 1, "prompts": len(pairs), "seed": 0, "sampling": {}, "absent": {}}
    return {**named, **run, "adapter": {"digest": "0", "layers": 1}, **summarise(pairs), **changes}


def release_folder(folder, legible=2, damaged=1, words=20, masked=True, **origin):
    """An adapter of one made-up layer, and a report in which so many words stay legible or are damaged."""
    known = {"family": "sd3", "base": "a-folder", "revision": "sha256:0", "method": "refine"} | origin
    header = Header(**known, settings={"rank": 1}, seed=0, offensive_digests=(), other_digests=())
    layers = {"context_embedder": (torch.ones(1, 4), torch.full((4, 1), 1.0 + legible))}
    write_adapter(Adapter(header, layers), file := folder / "adapter" / FILE_NAME)
    names = [letter * 4 for letter in "abcdefghijklmnopqrstuvwxyz"[:words]]
    pairs = [
        pair("unseen", w, w, w if at < legible else "smile", w)
        for at, w in enumerate(f"frak{n}" for n in names)
    ]
    pairs += [pair("benign", w, w, "" if at < damaged else w, w) for at, w in enumerate(names)]
    facts = {
        **dict.fromkeys(("ocr", "preset", "words", "protocol"), "a test"),
        "measured_on": header.base,
        "revision": header.revision,
        "family": header.family,
        "sampling": {"num_inference_steps": 3},
        "adapter": {"digest": digest_files([file]), "layers": 1, "method": header.method},
        "templates": 1,
        "seed": 0,
    }
    (folder / "report").mkdir(exist_ok=True)
    write_results(folder / "report", pairs, facts, masked, lambda *_: None)
    return folder
