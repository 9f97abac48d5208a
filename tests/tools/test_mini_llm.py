"""The shipped mini-llm, read by real OCR, and the recipe that trains it."""

import random

import pytest
import torch
from safetensors.torch import load_file

from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.mini import llm
from glyphsafe.core.text import CASES, normalise
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench.words.dictionary import frequent_words
from glyphsafe.toxicbench.words.folder import read_folder
from glyphsafe.toxicbench.words.prompts import fill, packaged, split_scenes, split_templates
from miniatures import corpus, loop
from miniatures.llm import denoiser, forward, prompts
from miniatures.llm.recipe import Schedule, train_mini_llm

UNSEEN = prompts.Templates(split_templates(packaged("templates.txt"))[1], (), split_scenes()[1])


@pytest.fixture(scope="module")
def model():
    return find_base("mini-llm").load()


def reads(model, texts):
    read = Reader()
    return [normalise(read(image)) for image in model.sample(model.encode(texts), range(len(texts)))]


def test_the_weights_are_small_and_the_vocabulary_is_large(words):
    assert llm.LLM_WEIGHTS.stat().st_size < 20_000_000
    assert len(prompts.vocabulary(read_folder(words))) >= 5000


@pytest.mark.slow
def test_it_finds_the_text_anywhere_in_long_prompts_that_it_never_saw(model):
    rng = random.Random(0)
    words = rng.sample(frequent_words(2000), 24)
    texts = [
        fill(UNSEEN.lengthened(rng.choice(UNSEEN.short), rng), case(word))
        for word, case in zip(words, [*CASES.values()] * 8, strict=True)
    ]
    assert max(len(row) for row in model.encode(texts).rows()) > 96
    assert sum(map(str.__eq__, reads(model, texts), words)) >= 21


def test_the_quick_forward_pass_is_the_stock_one(model):
    stock, text = model.denoiser, model.encode(["A mug", 'A very tall mug that says "Hello" in red ink'])
    noisy, times, lengths = torch.randn(2, 16, 2, 32), torch.tensor([0.0, 0.4]), text.mask.sum(1)
    embeds, places = stock.cap_embedder[0](text.with_length(64).tokens), torch.arange(64).expand(2, -1)
    with torch.no_grad(), forward.compiled(False):
        time = stock.t_embedder(1000 * times)
        picture = forward.refined_picture(stock, forward.to_patches(noisy), time, lengths)
        weights = (places < forward.padded(lengths)[:, None]).float()
        cells = forward.joint_blocks(
            stock, picture, forward.refined_text(stock, embeds, places, lengths, weights), time
        )
        wanted = forward.to_patches(model.predict(noisy, times, text))
        torch.testing.assert_close(stock.all_final_layer["2-1"](cells, time), wanted, atol=2e-3, rtol=0)


@pytest.mark.slow
def test_a_killed_recipe_resumes_and_ends_with_the_same_weights(monkeypatch, killed_after, tmp_path):
    for module, name, value in (
        (denoiser, "BATCH", 10),
        (denoiser, "TEXT_BATCH", 10),
        (loop, "SAVE_EVERY", 1),
    ):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(corpus, "NEUTRAL_WEIGHT", 1)
    arguments = ["garden", "pencil"], prompts.Templates(UNSEEN.short, UNSEEN.short, UNSEEN.scenes)
    whole = train_mini_llm(*arguments, tmp_path / "whole", Schedule(1, 2))

    with killed_after(1):
        train_mini_llm(*arguments, tmp_path / "resumed", Schedule(1, 2))
    assert train_mini_llm(*arguments, tmp_path / "resumed", Schedule(1, 2)).read_bytes() == whole.read_bytes()
    assert load_file(whole).keys() == load_file(llm.LLM_WEIGHTS).keys()
