"""Each family, on a tiny random pipeline, against stock diffusers."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from diffusers import DDPMScheduler, FlowMatchEulerDiscreteScheduler
from tiny import FAMILIES

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.encoded_prompts import EncodedPrompts
from glyphsafe.adapters.model import Model
from glyphsafe.training.config.options import RunOptions
from glyphsafe.training.config.recipe import make_recipe
from glyphsafe.training.engine.noisy_states import record_runs
from glyphsafe.training.engine.run import Run
from glyphsafe.training.localize.patching import draw
from glyphsafe.training.methods.gate.hooks import output_of, text_only_inputs
from glyphsafe.training.methods.gate.pipeline_host import PipelineDenoiser, TextBlockDenoiser

OTHERS = (
    "sd3.5",
    "sdxl-distilled",
    "flux-schnell",
    "z-image-turbo",
    "flux2-base",
    "flux2-dev",
    "chroma-guided",
    "flux3-base",
    "krea2-raw",
    "qwen-image-2.1-turbo",
    "ernie-image-turbo",
)
VARIANTS = [*FAMILIES, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
# FLUX.3 pads these to different lengths.
PROMPTS = ['A sign that says "Hello"', '"OPEN LATE" in neon, over a door' + ", by a bench" * 18]


def seeded(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def one_by_one(model):
    """Qwen-Image places the picture after any padding, so a batch differs from its prompts alone."""
    return not model.family.name.startswith("qwen-image")


def stock_calls(pipe, model, count):
    """Return the stock denoiser's output for each prompt and step, leaving out the negative prompt's."""
    outputs, found = [], []
    with model.family.denoiser_of(pipe).register_forward_hook(lambda _, __, out: outputs.append(out[0])):
        for seed, prompt in enumerate(PROMPTS[:count], 1):
            tiny.stock_images(pipe, prompt, seed, model.sampling)
            # Guidance either doubles the batch, or makes a second call with the negative prompt.
            steps = outputs[:: len(outputs) // 3]
            found.append([out[0][:, 0] if isinstance(out, list) else out[-1] for out in steps])
            outputs.clear()
    return found


@pytest.mark.parametrize("name", VARIANTS)
def test_our_step_reproduces_the_stock_pipelines_denoiser_calls(base, name):
    model = find_base(base(name)).load()
    assert name.startswith(model.family.name)
    count = 2 if one_by_one(model) else 1
    expected, text = stock_calls(tiny.stock(base(name)), model, count), model.encode(PROMPTS[:count])
    noisy, times = record_runs(model, text, range(1, count + 1)).values()
    noisy, times = (each[:, :: noisy.shape[1] // 3] for each in (noisy, times))
    assert noisy.shape[1] == 3
    for step in range(3):
        for ours, theirs in zip(model.predict(noisy[:, step], times[:, step], text), expected, strict=True):
            # Some denoisers return something for the prompt's tokens too, before the picture's.
            torch.testing.assert_close(ours, theirs[step][-len(ours) :], atol=2e-5, rtol=0)
    # The comparison means something only if the prompt moves the prediction by much more than that.
    swapped = model.predict(noisy[:1, -1], times[:1, -1], model.encode(PROMPTS[1:]))[0]
    assert (swapped - expected[0][-1][-len(swapped) :]).abs().max() > 1e-4


@pytest.mark.parametrize("name", VARIANTS)
def test_a_pipeline_loaded_without_its_encoders_draws_the_stock_image(base, name):
    run = Run.start(find_base(base(name)), make_recipe().run, RunOptions(device="cpu"))
    run.encode(PROMPTS)
    prompts = PROMPTS if one_by_one(run.model) else PROMPTS[:1]
    samples, pictures = draw(run.model, run.text(prompts), [1, 2][: len(prompts)])
    assert not any(getattr(run.model.pipe, encoder) for encoder in run.base.encoders())
    assert "encoders" not in vars(run)

    stock, sampling = tiny.stock(base(name)), run.model.sampling
    for seed, (prompt, sample, picture) in enumerate(zip(prompts, samples, pictures, strict=True), 1):
        with mock.patch.object(
            stock.scheduler, "step", autospec=True, side_effect=spied(stock.scheduler.step, steps := [])
        ):
            (expected,) = tiny.stock_images(stock, prompt, seed, sampling)
        assert np.abs(np.array(picture, float) - np.array(expected, float)).max() <= 1
        torch.testing.assert_close(sample, steps[-1][0][0], atol=1e-3, rtol=1e-3)


def spied(function, results):
    return lambda *args, **kwargs: results.append(function(*args, **kwargs)) or results[-1]


@pytest.mark.parametrize("name", ["flux3", "flux3-base", "krea2", "lumina2", "z-image"])
def test_the_text_blocks_alone_give_what_they_do_in_the_whole_denoiser(base, name):
    found = find_base(base(name))
    model, blocks = found.load(), found.family.text_blocks
    text = model.encode([*PROMPTS, PROMPTS[0]])
    noisy, times = (each[:, -1] for each in record_runs(model, text, [1, 2, 3]).values())
    alone = Model(found.family, SimpleNamespace(transformer=found.load_text_blocks("cpu", torch.float32)), {})
    ours = output_of(TextBlockDenoiser(alone), blocks.last, text_only_inputs(blocks, text, "cpu", 0 * times))
    for at, row in enumerate(text.rows()):  # at the last step, which jumps to time 0
        inputs = noisy[at, None], times[at, None], EncodedPrompts.unmasked(row[None])
        theirs = output_of(PipelineDenoiser(model), blocks.last, inputs)[0]
        torch.testing.assert_close(ours[at, : len(theirs)], theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, None) for name in FAMILIES if name not in ("sdxl", "deepfloyd")),
        *(("sdxl", "epsilon"), ("sdxl", "v_prediction"), ("deepfloyd", "epsilon")),
    ],
)
def test_the_noising_and_the_target_are_those_of_diffusers_schedulers(base, name, kind):
    found = find_base(base(name))
    model = found.load(without=found.encoders())
    clean, noise = torch.randn(2, 4, 5, generator=seeded(0)[0])
    if kind:
        model.pipe.scheduler.register_to_config(prediction_type=kind)
    times, *factors = model.family.noising(model.pipe, torch.tensor([0.1, 0.4, 0.7, 0.9]))
    signal, spread, from_noisy, from_prediction = (factor[:, None] for factor in factors)
    if kind:
        scheduler = DDPMScheduler.from_config(model.pipe.scheduler.config)
        noisy = scheduler.add_noise(clean, noise, times)
        target = noise if kind == "epsilon" else scheduler.get_velocity(clean, noise, times)
    else:  # some pipelines leave their timesteps at a thousand, and some turn time round
        scheduler, backward = FlowMatchEulerDiscreteScheduler(), name in ("z-image", "lumina2", "ideogram4")
        sigmas = 1 - times if backward else times / 1000 if name in ("sd3", "ernie-image") else times
        scheduler.set_timesteps(sigmas=sigmas.tolist()[::-1])
        noisy = scheduler.scale_noise(clean, scheduler.timesteps.flip(0), noise)
        target = clean - noise if backward else noise - clean
    torch.testing.assert_close(signal * clean + spread * noise, noisy)
    torch.testing.assert_close(from_noisy * noisy + from_prediction * target, clean, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [*FAMILIES, "sd3.5"])
def test_stock_diffusers_makes_the_weight_change_that_the_file_holds(base, lora, name):
    contents, pipe = read_adapter(lora(name)), tiny.stock(base(name))
    denoiser = contents.family.denoiser_of(pipe)
    before = {key: weight.clone() for key, weight in denoiser.state_dict().items()}
    pipe.load_lora_weights(lora(name).parent)
    pipe.fuse_lora()
    pipe.unload_lora_weights()

    changes = {key: weight - before[key] for key, weight in denoiser.state_dict().items()}
    assert {key for key in changes if changes[key].any()} == {f"{path}.weight" for path in contents.layers}
    for path, (down, up) in contents.layers.items():
        torch.testing.assert_close(changes[f"{path}.weight"], up @ down, atol=1e-7, rtol=1e-4)
    assert glyphsafe.verify(lora(name), base(name)) == len(contents.layers)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("sd3", ["context_embedder", "add_k_proj", "add_v_proj", "ff_context"]),
        ("flux", ["context_embedder", "add_k_proj", "add_v_proj", "ff_context"]),
        ("z-image", ["cap_embedder", "context_refiner"]),
        ("qwen-image", ["txt_in", "add_k_proj", "add_v_proj", "txt_mlp"]),
        ("flux2", ["context_embedder", "add_k_proj", "add_v_proj", "ff_context"]),
        ("chroma", ["context_embedder", "add_k_proj", "add_v_proj", "ff_context"]),
        ("flux3", ["context_embedder", "txt_mode_blocks"]),
        ("krea2", ["refiner_blocks", "txt_in"]),
        ("qwen-image-2.1", ["txt_in"]),
        ("lumina2", ["caption_embedder", "context_refiner"]),
        ("ideogram4", ["llm_cond_proj"]),
        ("ernie-image", ["text_proj"]),
        ("sdxl", ["attn2.to_k", "attn2.to_v"]),
        ("deepfloyd", ["encoder_hid_proj", "add_embedding.proj", "add_k_proj", "add_v_proj"]),
    ],
)
@pytest.mark.slow
def test_training_changes_the_layers_that_carry_the_prompt_and_no_others(adapter, name, layers):
    paths = read_adapter(adapter(name)).layers
    # Nothing reads the output of Qwen-Image's last text layers, so they learn nothing.
    assert all(up.any() for path, (_, up) in paths.items() if "1.txt_mlp" not in path)
    assert all(any(layer in path for path in paths) for layer in layers)
    assert all(any(layer in path for layer in layers) for path in paths)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_of_another_family_is_refused(base, lora, refusal, name):
    other = FAMILIES[FAMILIES.index(name) - 1]
    line = refusal("verify", lora(other), "--base", base(name))
    assert f"is for {read_adapter(lora(other)).family.title}, but {name} is" in line
