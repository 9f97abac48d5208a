"""The shipped miniature, read by real OCR, and the recipe that trains it."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.mini.model import WEIGHTS, assemble
from glyphsafe.core.text import CASES, normalise
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench.words.dictionary import COMMON, frequent_words
from glyphsafe.toxicbench.words.folder import read_folder
from glyphsafe.toxicbench.words.prompts import PHRASES, fill, packaged, split_templates
from miniatures import autoencoder, corpus, denoiser, loop
from miniatures.drawing import BACKGROUNDS, fits
from miniatures.recipe import train_miniature

UNSEEN_TEMPLATES = split_templates(packaged("templates.txt"))[1]


@pytest.fixture(scope="module")
def draw():
    model = find_base("mini").load()
    return lambda prompts: model.sample(model.encode(prompts), range(len(prompts)))


def share_spelt(draw, texts):
    rng, read = random.Random(0), Reader()
    images = draw([fill(rng.choice(UNSEEN_TEMPLATES), text) for text in texts])
    return np.mean(
        [normalise(read(image)) == text.lower() for text, image in zip(texts, images, strict=True)]
    )


def test_the_weights_are_small():
    assert WEIGHTS.stat().st_size <= 10_000_000


@pytest.mark.slow
@pytest.mark.parametrize(("case", "least"), [("lower", 0.9), ("title", 0.9), ("upper", 0.85)])
def test_it_spells_in_templates_that_it_never_saw(draw, case, least):
    words = random.Random(0).sample(frequent_words(COMMON) + packaged("lookalikes.txt"), 40)
    assert share_spelt(draw, [CASES[case](word) for word in words]) >= least


@pytest.mark.slow
def test_it_spells_short_phrases(draw):
    rng = random.Random(0)
    phrases = [rng.choice(PHRASES).format(word) for word in rng.sample(frequent_words(COMMON), 40)]
    assert share_spelt(draw, list(filter(fits, phrases))) >= 0.8


def test_it_paints_the_background_that_the_prompt_names(draw):
    images = draw([f'A sign that says "water" on a {colour} background' for colour in BACKGROUNDS])
    for colour, image in zip(BACKGROUNDS, images, strict=True):
        painted = np.median(np.array(image), axis=(0, 1))
        assert min(BACKGROUNDS, key=lambda name: np.abs(painted - BACKGROUNDS[name]).sum()) == colour


@pytest.mark.slow
def test_a_killed_recipe_resumes_and_ends_with_the_same_weights(
    killed_after, words, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(corpus, "vocabulary", lambda _: ["garden", "pencil", "incomprehensibilities"])
    monkeypatch.setattr(autoencoder, "BATCH", 1)
    monkeypatch.setattr(corpus, "NEUTRAL_WEIGHT", 1)
    monkeypatch.setattr(denoiser, "BATCH", 8)
    monkeypatch.setattr(loop, "SAVE_EVERY", 2)
    folder = read_folder(words)
    whole = train_miniature(folder, tmp_path / "whole", steps=4, vae_steps=40)
    assert "2 words, and 1 left out" in capsys.readouterr().out

    with killed_after(2):
        train_miniature(folder, tmp_path / "resumed", steps=4, vae_steps=40)
    resumed = train_miniature(folder, tmp_path / "resumed", steps=4, vae_steps=40)
    assert resumed.read_bytes() == whole.read_bytes()
    embedder = assemble(weights=resumed).transformer.context_embedder.weight
    assert torch.equal(embedder, load_file(whole)["transformer.context_embedder.weight"].float())
