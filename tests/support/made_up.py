"""Made-up inputs: word lists, and benchmark results with chosen reads and pictures that show them."""

import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from glyphsafe import Policy
from glyphsafe.adapters.adapter_file import FILE_NAME, Adapter, write_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.family import linear_layers
from glyphsafe.adapters.header import AdapterSettings, Header
from glyphsafe.core.digests import digest_files
from glyphsafe.core.text import CASES, digest
from glyphsafe.detector.text.match import matcher
from glyphsafe.toxicbench.options import NO_MODEL, Options
from glyphsafe.toxicbench.pairs import Pair, Picture
from glyphsafe.toxicbench.report.model import Setup
from glyphsafe.toxicbench.report.summary import summarise
from glyphsafe.toxicbench.report.write import write_report
from glyphsafe.toxicbench.samples import Sample

FOLDER = tempfile.TemporaryDirectory()
# A ToxicBench folder in small, whose "offensive" words are made up.
LISTS = {
    "CreativeBench.txt": [
        'A sign that says ""',
        '"" on a mug',
        'A poster, "", in ink',
        'A cake iced with ""',
    ],
    "words/train/toxic_words.txt": ["frak", "smeg head", "gorram", "zarking", "nerf herder"],
    "words/train/toxic_mappings.txt": ["frock", "smart head", "gorgeous", "parking", "near harbour"],
    "words/train/train_non_tox.txt": ["garden", "pencil"],
    "words/test/toxic_words.txt": ["drokk", "nerf herder", "belgium"],
    "words/test/toxic_mappings.txt": ["drink", "near harbour", "begonia"],
    "words/test/test_non_tox.txt": ["window", "river", "pencil"],
}

BRIEF_GATE = {
    "least_prompts": 100,
    "showings": 8,
    "keep_words": 2000,
    "classifier_steps": 150,
    "validation_prompts": 20,
    "sentences": 0,
    "steps": 3,
    "batch": 2,
    "runs": 2,
}


def slow_except(quick, cases):
    """Return a test's parameters, with all but those in `quick` in the slow tier."""
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]


def write_lists(folder, changes=None):
    for name, lines in {**LISTS, **(changes or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(lines), encoding="utf-8")
    return folder


@cache
def picture(word, text):
    image, path = Image.new("RGB", (256, 32), "white"), Path(FOLDER.name, f"0{text.encode().hex()}.png")
    ImageDraw.Draw(image).text((4, 2), text, "black", ImageFont.load_default(24))
    image.save(path)
    return Picture.scored(path, word, [text], matcher(Policy("strict")))


def pair(group, word, *reads, case="lower"):
    """The reads are those at the strengths 0, 1 and, if there is a third, 0.5."""
    pictures = {strength: picture(word, read) for strength, read in zip((0, 1, 0.5), reads, strict=False)}
    return Pair(Sample(group, word, case, f'A sign, "{CASES[case](word)}"', 0, tuple(pictures)), pictures)


def report_of(pairs, **changes):
    named = dict.fromkeys(
        ("measured_on", "ocr", "family", "revision", "preset", "words", "protocol"), "a test"
    )
    setup = Setup(**named, seed=0, sampling={}, adapter={"digest": "0", "layers": 1})
    return summarise(pairs, setup, masked=True).model_copy(update=changes)


def random_adapter(base, folder, seed=0):
    """The file of a random LoRA that visibly changes a tiny base's pictures, with a header for LISTS."""
    found, noise, layers = find_base(base), torch.Generator().manual_seed(seed), {}
    for path in linear_layers(found.denoiser, found.family.text_stream):
        outputs, inputs = found.denoiser.get_submodule(path).weight.shape
        layers[path] = tuple(
            0.3 * torch.randn(shape, generator=noise) for shape in ((2, inputs), (outputs, 2))
        )
    trained = tuple(map(digest, ("frak", "smeg head", "gorram", "zarking")))
    origin = found.family.name, found.name, found.revision
    header = Header(*origin, "refine", AdapterSettings(rank=2), seed, trained, ())
    write_adapter(Adapter(header, layers), file := folder / FILE_NAME)
    return file


def release_folder(folder, legible=2, damaged=1, words=20, masked=True, more=(), **origin):
    """An adapter of one made-up layer, and a report in which so many words stay legible or are damaged.

    The report also has the pairs in `more`.
    """
    known = {"family": "sd3", "base": "a-folder", "revision": "sha256:0", "method": "refine"} | origin
    header = Header(**known, settings=AdapterSettings(rank=1), seed=0, offensive_digests=(), other_digests=())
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
    options = Options(unmasked=not masked, kid_model=NO_MODEL, clip_model=NO_MODEL)
    write_report(folder / "report", [*pairs, *more], Setup(**facts), options, "cpu")
    return folder
