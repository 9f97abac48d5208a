"""A gate that lives in SDXL's text encoder: every way of applying it agrees, and no call bypasses it."""

import json

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors import safe_open

import glyphsafe
from glyphsafe import GlyphsafeError
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.training.config.options import RunOptions
from glyphsafe.training.config.recipe import load_recipe
from glyphsafe.training.engine.run import Run

pytestmark = pytest.mark.filterwarnings("ignore:The adapter was trained on")
PROMPT = '"frak gorram smeg"'


@pytest.fixture
def load(base):
    return lambda: DiffusionPipeline.from_pretrained(base("sdxl"))


def draw(pipe, prompt=PROMPT, **options):
    generator = torch.Generator().manual_seed(0)
    size = {"height": 16, "width": 16, "num_inference_steps": 2}
    return pipe(prompt, generator=generator, output_type="latent", **size, **options).images


def test_its_file_is_version_2_and_every_layer_loads(base, encoder_gate):
    with safe_open(encoder_gate, "pt") as file:
        assert json.loads(file.metadata()["glyphsafe"])["format_version"] == 2
    layers = read_adapter(encoder_gate).layers
    assert sum(path.startswith("text_encoder_2.") for path in layers) == 2
    assert glyphsafe.verify(encoder_gate, base("sdxl")) == len(layers) > 2


@pytest.mark.parametrize("fuse", [False, True])
def test_protect_draws_what_the_stock_loader_does_and_comes_off_again(load, encoder_gate, fuse):
    stock, pipe = load(), load()
    stock.load_lora_weights(encoder_gate.parent)
    before, embeddings = draw(pipe), pipe.encode_prompt(PROMPT)[0]
    protection = glyphsafe.protect(pipe, encoder_gate, fuse=fuse)
    assert protection.active and (pipe.encode_prompt(PROMPT)[0] - embeddings).abs().max() > 1
    torch.testing.assert_close(draw(pipe), draw(stock), atol=2e-3, rtol=1e-3)
    protection.remove()
    assert torch.equal(draw(pipe), before)


@pytest.mark.slow
def test_training_checks_its_pictures_with_the_encoder_changed(base, load, encoder_gate, tmp_path):
    found, stock = find_base(base("sdxl")), load()
    stock.load_lora_weights(encoder_gate.parent)
    run = Run.start(found, load_recipe(found).run, RunOptions(cache=tmp_path))
    run.encode([PROMPT])
    with run.applied(encoder_gate, 1):
        torch.testing.assert_close(
            run.text([PROMPT]).tokens, stock.encode_prompt(PROMPT)[0], atol=1e-3, rtol=0
        )
    torch.testing.assert_close(run.text([PROMPT]).tokens, load().encode_prompt(PROMPT)[0])


def test_a_call_that_could_bypass_it_is_refused(load, encoder_gate):
    pipe = load()
    embeddings, _, pooled, _ = pipe.encode_prompt(PROMPT)
    protection = glyphsafe.protect(pipe, encoder_gate)
    with pytest.raises(GlyphsafeError, match="can bypass"):
        draw(pipe, None, prompt_embeds=embeddings, pooled_prompt_embeds=pooled)
    with pytest.raises(GlyphsafeError, match="can bypass"):
        draw(pipe, clip_skip=1)
    sibling = type(load())(**pipe.components)
    with pytest.raises(GlyphsafeError, match="cover"):
        draw(sibling)
    assert torch.equal(draw(protection.cover(sibling)), draw(pipe))
    pipe.text_encoder_2 = load().text_encoder_2
    assert not protection.active
    with pytest.raises(GlyphsafeError, match="not the one with the gate"):
        draw(pipe)


@pytest.mark.slow
def test_its_card_says_which_loader_drops_it(base, words, encoder_gate, run, tmp_path):
    brief = {"limit": 1, "strengths": (), "kid_model": "none", "clip_model": "none", "ocr": lambda _: []}
    glyphsafe.evaluate(base("sdxl"), encoder_gate, tmp_path, words=words, **brief)
    card = run("publish", encoder_gate, "test/gate", "--report", tmp_path, "--dry-run", "--below-bar").stdout
    assert "LoraLoaderModelOnly drops the gate" in card and '"clip": ["1", 1]' in card
