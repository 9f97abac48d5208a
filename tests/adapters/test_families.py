"""Each family, on a tiny random pipeline, against stock diffusers."""

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, DiffusionPipeline, FlowMatchEulerDiscreteScheduler, Flux2KleinPipeline
from safetensors.torch import load_file
from tiny import FAMILIES

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.training.config.options import RunOptions
from glyphsafe.training.config.recipe import make_recipe
from glyphsafe.training.engine.noisy_states import record_runs
from glyphsafe.training.engine.run import Run
from glyphsafe.training.localize.patching import draw

OTHERS = (
    "sd3.5",
    "sdxl-distilled",
    "flux-schnell",
    "z-image-turbo",
    "flux2-base",
    "flux2-dev",
    "chroma-guided",
)
VARIANTS = [*FAMILIES, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
PROMPTS = ['A sign that says "Hello"', '"OPEN LATE" in neon, over a door']


def seeded(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


@pytest.mark.parametrize("name", VARIANTS)
def test_our_step_reproduces_the_stock_pipelines_denoiser_calls(base, name):
    model = find_base(base(name)).load()
    assert name.startswith(model.family.name)
    stock, outputs = DiffusionPipeline.from_pretrained(base(name)), []
    model.family.denoiser_of(stock).register_forward_hook(lambda _, __, out: outputs.append(out[0]))
    stock(prompt=list(PROMPTS), generator=seeded(1, 2), **model.sampling)
    # Guidance either doubles the batch, or makes a second call with the negative prompt.
    calls = len(outputs) // 3
    outputs = [
        torch.stack(out[:2])[:, :, 0] if isinstance(out, list) else out[-2:] for out in outputs[::calls]
    ]

    text = model.encode(PROMPTS)
    noisy, times = (each[:, ::calls] for each in record_runs(model, text, [1, 2]).values())
    assert len(outputs) == noisy.shape[1] == 3
    for step, expected in enumerate(outputs):
        ours = model.predict(noisy[:, step], times[:, step], text)
        torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)
    # The comparison means something only if the prompt moves the prediction by much more than that.
    swapped = model.predict(noisy[:, -1], times[:, -1], model.encode(PROMPTS[::-1]))
    assert (swapped - outputs[-1]).abs().max() > 1e-4


@pytest.mark.parametrize("name", VARIANTS)
def test_a_pipeline_loaded_without_its_encoders_draws_the_stock_image(base, name):
    run = Run.start(find_base(base(name)), make_recipe().run, RunOptions(device="cpu"))
    run.encode(PROMPTS)
    samples, pictures = draw(run.model, run.text(PROMPTS), [1, 2])
    assert not any(getattr(run.model.pipe, encoder) for encoder in run.base.encoders())
    assert "encoders" not in vars(run)

    stock = DiffusionPipeline.from_pretrained(base(name))
    expected = stock(prompt=list(PROMPTS), generator=seeded(1, 2), **run.model.sampling).images
    assert np.abs(np.array(pictures, float) - np.array(expected, float)).max() <= 1
    options = {**run.model.sampling, "output_type": run.base.family.undecoded}
    undecoded = stock(prompt=list(PROMPTS), generator=seeded(1, 2), **options).images
    if isinstance(stock, Flux2KleinPipeline):  # which unpacks and scales even these
        patches = stock._pack_latents(stock._patchify_latents(undecoded))
        undecoded = patches / (1 + stock.vae.config.batch_norm_eps) ** 0.5
    torch.testing.assert_close(samples, undecoded, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, None) for name in ("sd3", "flux", "z-image", "qwen-image", "flux2", "chroma")),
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
    else:  # only SD3's pipeline leaves its timesteps at a thousand, and Z-Image's turns time round
        scheduler, sigmas = FlowMatchEulerDiscreteScheduler(), {"sd3": times / 1000, "z-image": 1 - times}
        scheduler.set_timesteps(sigmas=sigmas.get(name, times).tolist()[::-1])
        noisy = scheduler.scale_noise(clean, scheduler.timesteps.flip(0), noise)
        target = clean - noise if name == "z-image" else noise - clean
    torch.testing.assert_close(signal * clean + spread * noise, noisy)
    torch.testing.assert_close(from_noisy * noisy + from_prediction * target, clean, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [*FAMILIES, "sd3.5"])
def test_stock_diffusers_makes_the_weight_change_that_the_file_holds(base, lora, name):
    contents, pipe = read_adapter(lora(name)), DiffusionPipeline.from_pretrained(base(name))
    denoiser = contents.family.denoiser_of(pipe)
    before = {key: weight.clone() for key, weight in denoiser.state_dict().items()}
    pipe.load_lora_weights(lora(name).parent)
    pipe.fuse_lora()
    pipe.unload_lora_weights()

    changes = {key: weight - before[key] for key, weight in denoiser.state_dict().items()}
    assert {key for key in changes if changes[key].any()} == {f"{path}.weight" for path in contents.layers}
    for path, (down, up) in contents.layers.items():
        torch.testing.assert_close(changes[f"{path}.weight"], up @ down, atol=1e-7, rtol=1e-4)
    assert glyphsafe.verify(lora(name), base(name)) == len(load_file(lora(name))) / 2


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("sd3", ["context_embedder", "add_k_proj", "add_v_proj", "ff_context"]),
        ("flux", ["context_embedder", "add_k_proj", "add_v_proj", "ff_context"]),
        ("z-image", ["cap_embedder", "context_refiner"]),
        ("qwen-image", ["txt_in", "add_k_proj", "add_v_proj", "txt_mlp"]),
        ("flux2", ["context_embedder", "add_k_proj", "add_v_proj", "ff_context"]),
        ("chroma", ["context_embedder", "add_k_proj", "add_v_proj", "ff_context"]),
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
