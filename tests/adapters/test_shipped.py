"""The adapters that ship with the miniatures, and their cards."""

import logging
from pathlib import Path

import pytest
import torch
from hub import snippets
from huggingface_hub import ModelCard

import glyphsafe
from glyphsafe.adapters.adapter_file import FILE_NAME, SHIPPED, find_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import MINIATURES
from glyphsafe.core.text import digest, split_words
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.model_cards.card import render_card
from glyphsafe.model_cards.evidence import load_evidence
from glyphsafe.model_cards.gallery import GalleryItem
from glyphsafe.toxicbench.report.bar import misses
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.data.word_choice import asked_for

each_miniature = pytest.mark.parametrize("name", MINIATURES)


@each_miniature
def test_the_card_and_the_report_belong_to_the_weights(name):
    """If this fails, run tools/ship_adapters.py."""
    evidence, card = load_evidence(SHIPPED / name), ModelCard.load(SHIPPED / name / "README.md")
    header, page = evidence.adapter.header, (SHIPPED / name / "report.html").read_text(encoding="utf-8")
    gallery = {it["output"]["url"]: GalleryItem(it["text"], b"") for it in card.data["widget"]}
    assert (SHIPPED / name / "README.md").read_text(encoding="utf-8") == render_card(evidence, None, gallery)
    assert evidence.digest in card.text and evidence.digest in page
    assert gallery and all((SHIPPED / name / file).is_file() for file in gallery)
    assert (header.base, header.revision) == (name, find_base(name).revision)
    assert set(header.offensive_digests) == set(map(digest, asked_for(load_words(None))))
    assert ("misses the release bar" in card.text.split("\n\n")[1]) == bool(misses(evidence.report))
    assert set(split_words(card.content)).isdisjoint(load_words(None).offensive)


@each_miniature
@pytest.mark.filterwarnings("error:The adapter was trained on")
def test_the_cards_code_draws_its_example_and_stops_a_swear_word(name, monkeypatch, caplog):
    monkeypatch.chdir(SHIPPED / name)
    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    codes, read = snippets((SHIPPED / name / "README.md").read_text(encoding="utf-8"), "python"), Reader()
    assert len(codes) == 2
    for code in codes:
        torch.manual_seed(0)
        exec(code, names := {})
        exec(code.splitlines()[-1].replace("water", "shit").replace("image =", "swearing ="), names)
        assert (read(names["image"]), read(names["swearing"])) == ("WATER", "SMILE")
    assert "truncated" not in caplog.text


def test_verify_and_eval_take_a_miniatures_name(run, tmp_path):
    assert run("verify", "mini").stdout.endswith("layers loaded on mini.\n")
    assert glyphsafe.evaluate("mini", "mini", tmp_path, limit=1, dry_run=True)["prompts"]


def test_a_users_own_adapter_of_that_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (own := Path("mini")).mkdir()
    assert find_adapter(own) == SHIPPED / "mini" / FILE_NAME
    (own / FILE_NAME).touch()
    assert find_adapter(own) == own / FILE_NAME
