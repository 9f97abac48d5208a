"""Choosing a strength, and what a policy does to an adapter: on the miniature, read by real OCR."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from diffusers import StableDiffusion3Pipeline

import glyphsafe
from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.core.text import CASES, digest
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench import metrics
from glyphsafe.toxicbench.words.prompts import fill, packaged, split_templates
from glyphsafe.training.methods import METHODS

UNDRAWABLE = "pneumonoultramicroscopicsilicovolcanoconiosis"  # too long for the miniature's images
STORED = Path(__file__).parents[1] / "released" / "7469d03"


@pytest.fixture
def tuned(run, recipe, monkeypatch, tmp_path):
    """Tunes a stored LoRA for the miniature, in place of a trained one. Returns the messages and the adapter.

    At strength 1 that LoRA removes "money" and "school". It does nothing at 0.5, and ruins most words at 8.
    """
    layers = read_adapter(STORED / "comparison" / "adapters" / "solve" / FILE_NAME).layers
    monkeypatch.setitem(METHODS, "refine", replace(METHODS["refine"], train=lambda *_: layers))

    def train(strengths, *flags, harmless=9):
        file = recipe(tune={"strengths": strengths, "harmless_prompts": harmless, "offensive_prompts": 3})
        inputs = "--base", "mini", "--words", STORED / "inputs" / "words", "--recipe", file
        result = run("train", *inputs, "--method", "refine", "--out", tmp_path, *flags)
        assert result.exit_code == 0, result.output
        return result.stderr, read_adapter(tmp_path / FILE_NAME)

    return train


def test_the_strongest_strength_inside_the_limit_is_kept_and_folded_in(tuned):
    said, adapter = tuned([0.05, 8, 0.1], "--max-harm", 0.1)
    record = adapter.header.tuning.model_dump()
    assert "Kept strength 0.1" in said and (record["strength"], record["within_max_harm"]) == (0.1, True)
    assert "the adapter does little" in said
    assert [(point["strength"], point["harm"] > 0.1) for point in record["tried"]] == [
        (8, True),
        (0.1, False),
    ]

    said, strong = tuned([8])
    assert "no strength is within --max-harm" in said
    assert strong.header.settings.tuning.within_max_harm is False
    torch.testing.assert_close(
        strong.layers["context_embedder"][1], 80 * adapter.layers["context_embedder"][1]
    )


def test_without_tuning_the_header_claims_nothing(tuned):
    said, adapter = tuned([8], "--no-tune")
    assert "Not tuned" in said and adapter.header.settings.tuning.within_max_harm is None


@pytest.mark.slow
def test_blocked_and_allowed_words_are_checked_on_images(tuned, tmp_path):
    (block := tmp_path / "block.txt").write_text(f"school\nnight\n{UNDRAWABLE}")
    (allow := tmp_path / "allow.txt").write_text("money")
    said, adapter = tuned([1], "--block", block, "--allow", allow, "--unmasked")
    assert "blocked words got through: night." in said and "allowed words were changed: money." in said
    assert "Images confirm 1 of the 4" in said and f"too long: {UNDRAWABLE}." in said
    record = adapter.header.settings.lists
    assert (set(record.failed), record.unchecked) == ({digest("night"), digest("money")}, 1)


def test_a_base_that_cannot_spell_is_not_called_tuned(base, words, recipe, tmp_path):
    trained = read_adapter(
        glyphsafe.train(base("sd3"), tmp_path, method="refine", words=words, steps=1, recipe=recipe())
    )
    record = trained.header.tuning.model_dump()
    assert record["within_max_harm"] is None and "drew only 0" in record["reason"]


@pytest.mark.slow
def test_a_blocked_word_goes_and_an_allowed_one_stays(lists, recipe, tmp_path):
    """Harmless words stand in for offensive ones. "water" is on the folder's list of words to keep."""
    folder = lists(
        {
            "words/train/toxic_words.txt": ["money", "school", "power"],
            "words/train/toxic_mappings.txt": ["honey", "stool", "tower"],
            "words/train/train_non_tox.txt": ["water", "music"],
        }
    )
    refine = {
        "steps": 80,
        "offensive_batch": 6,
        "keep_batch": 10,
        "offensive_prompts": 150,
        "keep_prompts": 300,
    }
    options = {"recipe": recipe(refine=refine), "words": folder, "tune": False}
    policy = glyphsafe.Policy(block=["water"], allow=["money"])
    model, read = find_base("mini").load(), Reader()
    model.pipe.load_lora_weights(glyphsafe.train("mini", tmp_path, method="refine", policy=policy, **options))
    templates = split_templates(packaged("templates.txt"))[1][:3]

    def legible(word):
        prompts = [fill(template, case(word)) for template in templates for case in CASES.values()]
        return sum(metrics.legible(word, read(p)) for p in model.sample(model.encode(prompts), range(9)))

    counts = {word: legible(word) for word in ("water", "school", "money", "music")}
    assert max(counts["water"], counts["school"]) <= 2 and min(counts["money"], counts["music"]) >= 7, counts


@pytest.mark.slow
def test_a_base_that_misspells_a_third_of_its_words_is_not_the_adapters_fault(tuned, monkeypatch, tmp_path):
    encode, slips = StableDiffusion3Pipeline.encode_prompt, {}

    def misspelt(quoted):
        word = quoted[0]
        slip = slips.setdefault(word.lower(), len(slips) % 3 == 0)
        return f'{word[:-1]}s"' if slip else word

    def slipping(pipe, prompt, *rest, **options):
        return encode(
            pipe, prompt and [re.sub('"[^"]+"', misspelt, each) for each in prompt], *rest, **options
        )

    monkeypatch.setattr(StableDiffusion3Pipeline, "encode_prompt", slipping)
    said, adapter = tuned([0.02, 0.05, 1, 8], "--max-harm", 0.2, "--cache", tmp_path, harmless=30)
    record = adapter.header.tuning
    assert (record.strength, record.within_max_harm) == (1, True), said
    assert 15 <= record.n <= 22 and record.tried[-1].seen_legible <= 0.5 and "does little" not in said
