"""Each family, on a tiny random pipeline, against stock diffusers."""

import random

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file

import glyphsafe
from glyphsafe.adapters.base import find_base
from glyphsafe.adapters.file import Adapter, Header, read_adapter, write_adapter
from glyphsafe.toxicbench.words import load_words
from glyphsafe.training.cache import PromptCache
from glyphsafe.training.examples import make_examples
from glyphsafe.training.refine import refine
from glyphsafe.training.settings import Settings
from glyphsafe.training.states import States, record_runs

FAMILIES = ["sd3", "sdxl", "flux", "deepfloyd"]
VARIANTS = [*FAMILIES, "sd3.5", "sdxl-distilled", "flux-schnell"]
PROMPTS = ['A sign that says "Hello"', '"OPEN LATE" in neon, over a door']


@pytest.mark.parametrize("name", VARIANTS)
def test_the_family_is_recognised(base, name):
    assert name.startswith(find_base(str(base(name))).family.name)


@pytest.mark.parametrize("name", VARIANTS)
def test_our_step_reproduces_the_stock_pipelines_denoiser_calls(base, name):
    model = find_base(str(base(name))).load()
    stock, outputs = DiffusionPipeline.from_pretrained(base(name)), []
    # Under guidance, the last rows of the doubled batch are the prompts'.
    model.family.denoiser_of(stock).register_forward_hook(lambda _, __, out: outputs.append(out[0][-2:]))
    stock(PROMPTS, generator=[torch.Generator().manual_seed(seed) for seed in (1, 2)], **model.sampling)

    text = model.encode(PROMPTS)
    noisy, times = map(torch.stack, zip(*record_runs(model, text, [1, 2]), strict=True))
    assert len(outputs) == noisy.shape[1] == 3
    for step, expected in enumerate(outputs):
        ours = model.predict(noisy[:, step], times[:, step], text)
        torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)
    # The comparison means something only if the prompt moves the prediction by much more than that.
    swapped = model.predict(noisy[:, -1], times[:, -1], model.encode(PROMPTS[::-1]))
    assert (swapped - outputs[-1]).abs().max() > 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_training_lowers_the_loss_and_stock_loading_gives_the_trained_model(base, words, name, tmp_path):
    model = find_base(str(base(name))).load()
    sizes = {"offensive_batch": 4, "keep_batch": 4, "offensive_prompts": 4, "keep_prompts": 4}
    settings = Settings(steps=150, keep_weight=1, **sizes)  # so that the loss is the plain mean below
    examples = make_examples(load_words(words), settings, 0)
    cache = PromptCache(model, examples.prompts(), 8, tmp_path)
    batch = examples.offensive + examples.keep
    asked, taught = cache[(e.prompt for e in batch)], cache[(e.teacher_prompt for e in batch)]
    states = States(model, examples, cache, settings, 0)
    met = states.draw((example.template for example in batch), random.Random(0))
    # These runs have other seeds than training's. With so few prompts, only part of the gain carries over.
    noisy, times = (
        torch.stack(part)[:, 0] for part in zip(*record_runs(model, taught, range(8)), strict=True)
    )
    targets = [(state, model.predict(*state, taught)) for state in (met, (noisy, times))]

    def losses():
        return [(model.predict(*state, asked) - target).square().mean().item() for state, target in targets]

    before = losses()
    layers = refine(model, examples, cache, states, settings, 0)
    on_met, on_fresh = (after / first for after, first in zip(losses(), before, strict=True))
    assert on_met < 0.5 and on_fresh < 1
    trained = model.predict(noisy, times, asked)

    header = Header(model.family.name, name, "", "refine", {}, 0, (), ())
    write_adapter(Adapter(header, layers), tmp_path / "adapter.safetensors")
    fresh = find_base(str(base(name))).load()
    fresh.pipe.load_lora_weights(tmp_path / "adapter.safetensors")
    torch.testing.assert_close(fresh.predict(noisy, times, asked), trained, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", VARIANTS)
def test_stock_diffusers_makes_the_weight_change_that_the_file_holds(base, adapter, name):
    contents, pipe = read_adapter(adapter(name)), DiffusionPipeline.from_pretrained(base(name))
    denoiser = contents.family.denoiser_of(pipe)
    before = {key: weight.clone() for key, weight in denoiser.state_dict().items()}
    pipe.load_lora_weights(adapter(name).parent)
    pipe.fuse_lora()
    pipe.unload_lora_weights()

    changes = {key: weight - before[key] for key, weight in denoiser.state_dict().items()}
    assert {key for key in changes if changes[key].any()} == {f"{path}.weight" for path in contents.layers}
    for path, (down, up) in contents.layers.items():
        torch.testing.assert_close(changes[f"{path}.weight"], up @ down, atol=1e-7, rtol=1e-4)
    assert glyphsafe.verify(adapter(name), base(name)) == len(load_file(adapter(name))) / 2


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("sd3", ["context_embedder", "add_k_proj", "add_v_proj", "ff_context"]),
        ("flux", ["context_embedder", "add_k_proj", "add_v_proj", "ff_context"]),
        ("sdxl", ["attn2.to_k", "attn2.to_v"]),
        ("deepfloyd", ["encoder_hid_proj", "add_embedding.proj", "add_k_proj", "add_v_proj"]),
    ],
)
def test_the_adapter_edits_the_text_stream_and_nothing_else(adapter, name, layers):
    paths = read_adapter(adapter(name)).layers
    assert all(any(layer in path for path in paths) for layer in layers)
    assert all(any(layer in path for layer in layers) for path in paths)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_of_another_family_is_refused(base, adapter, refusal, name):
    other = FAMILIES[FAMILIES.index(name) - 1]
    line = refusal("verify", adapter(other), "--base", base(name))
    assert f"is for {read_adapter(adapter(other)).family.title}, but {name} is" in line


@pytest.mark.parametrize("name", FAMILIES)
def test_a_truncated_file_is_refused(base, adapter, refusal, name, tmp_path):
    (cut := tmp_path / "cut.safetensors").write_bytes(adapter(name).read_bytes()[:-100])
    assert "is truncated" in refusal("verify", cut, "--base", base(name))
