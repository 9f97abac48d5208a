"""Apply, on models whose weights are quantised, fused, or not those of the adapter's base."""

import re

import pytest
import torch
from comfy_steps import LATENTS, MASKED, WIDTHS, altered, ours, stock
from safetensors.torch import load_file, save_file

from glyphsafe import GlyphsafeError

AT_RUN_TIME = "It is applied at run time"


@pytest.fixture
def given(comfyui):
    """Writes what a tiny denoiser is called with."""

    def write(name):
        generator = torch.Generator().manual_seed(0)
        inputs = {"noisy": (1, *LATENTS[name]), "tokens": (1, 9, WIDTHS.get(name, 32)), "pooled": (1, 32)}
        tensors = {key: torch.randn(shape, generator=generator) for key, shape in inputs.items()}
        save_file(tensors | {"times": torch.tensor([0.7])}, file := comfyui.scratch())
        return str(file)

    return write


@pytest.fixture
def predict(comfyui, denoiser, given):
    """Passes a model through each step, and returns (its prediction, the last node's text)."""

    def through(name, precision, *steps, probe="TestPredict"):
        graph = comfyui.graph()
        model = graph.add("TestModel", path=denoiser(name), precision=precision)
        for kind, inputs in steps:
            model = graph.add(kind, model=model, **inputs)
        shown, (found,) = graph.values(graph.add(probe, model=model, path=given(name)))
        return found, shown.get(model, {}).get("text", [""])[0]

    return through


@pytest.fixture
def strong(comfyui, adapter, tmp_path):
    """The name of an adapter whose edit is a tenth of a weight or so. `only` is a pattern of its layers."""

    def make(name, size=0.1, only=""):
        def change(layers):
            generator = torch.Generator().manual_seed(0)
            return {
                path: (down / down.norm(), size * torch.randn(up.shape, generator=generator))
                for path, (down, up) in layers.items()
                if re.match(only, path)
            }

        return comfyui.lora(altered(adapter(name), tmp_path / "a", change), f"{name}-{size}-{only}")

    return make


@pytest.mark.parametrize("name", ["sd3", "sdxl", "flux", *MASKED])
def test_under_dynamic_vram_an_fp8_model_gets_the_exact_edit_at_run_time(predict, strong, name):
    step = ours(strong(name), strength=0.75)
    (hooked, said), (merged, other) = (predict(name, it, step) for it in ("dynamic_fp8", "float32"))
    assert AT_RUN_TIME in said and AT_RUN_TIME not in other
    plain = predict(name, "dynamic_fp8")[0]  # the same modules, after the adapter has run in them
    assert hooked.dist(merged) < 0.01 * merged.dist(plain)
    assert torch.equal(plain, predict(name, "float32")[0])


@pytest.mark.parametrize("precision", ["float8_e4m3fn", "float8_e5m2", "scaled_fp8", "packed"])
def test_an_edit_that_rounding_would_lose_is_kept(predict, strong, precision):
    step = ours(strong("sd3", 0.005))
    (after, said), wanted = predict("sd3", precision, step), predict("sd3", "float32", step)[0]
    change, wanted = after - predict("sd3", precision)[0], wanted - predict("sd3", "float32")[0]
    assert AT_RUN_TIME in said and change.dist(wanted) < 0.3 * wanted.norm()


def test_in_half_precision_only_a_faint_edit_is_applied_at_run_time(predict, strong):
    assert re.search(r"9\d% of the edit survives", predict("sd3", "bfloat16", ours(strong("sd3")))[1])
    assert AT_RUN_TIME in predict("sd3", "bfloat16", ours(strong("sd3", 1e-5)))[1]


def test_at_run_time_twice_does_not_double_and_two_adapters_add_up(predict, strong):
    one, other = strong("sd3"), strong("sd3", 0.05)
    once = predict("sd3", "dynamic_fp8", ours(one))[0]
    for first in (ours(one, strength=2), stock(one)):
        assert torch.equal(predict("sd3", "dynamic_fp8", first, ours(one))[0], once)
    both = (predict("sd3", it, ours(one), ours(other))[0] for it in ("dynamic_fp8", "float32"))
    torch.testing.assert_close(*both, atol=1e-4, rtol=0)


def test_at_run_time_a_guiders_unconditional_model_gets_no_adapter(comfyui, denoiser, given, everywhere):
    def sampled(precision, adapted=True):
        graph = comfyui.graph()
        model = graph.add("TestModel", path=denoiser("ideogram4"), precision=precision)
        if adapted:
            name = comfyui.lora(everywhere("ideogram4"), "everywhere-ideogram4")
            model = graph.add("GlyphsafeApply", model=model, adapter=name)
        other = graph.add("TestModel", path=denoiser("ideogram4", None, 0), precision="float32")
        positive = graph.add("TestConditioning", path=given("ideogram4"))
        negative = graph.add("ConditioningZeroOut", conditioning=positive)
        links = {"model": model, "model_negative": other, "positive": positive, "negative": negative}
        latent = graph.add(
            "SamplerCustomAdvanced",
            noise=graph.add("RandomNoise"),
            guider=graph.add("DualModelGuider", **links),
            sampler=graph.add("KSamplerSelect"),
            sigmas=graph.add("Ideogram4Scheduler", steps=2),
            latent_image=graph.add("EmptyFlux2LatentImage", width=64, height=32),
        )
        shown, (found,) = graph.values(graph.add("TestSamples", latent=latent))
        return found, shown.get(model, {}).get("text", [""])[0]

    (hooked, said), (merged, other) = sampled("dynamic_fp8"), sampled("float32")
    assert AT_RUN_TIME in said and "Applied" in other and AT_RUN_TIME not in other
    assert hooked.dist(merged) < 0.01 * merged.dist(sampled("float32", adapted=False)[0])


def test_a_model_that_skips_a_layer_stops_the_job(predict, strong):
    with pytest.raises(GlyphsafeError, match="skipped 1 of the safety adapter's layers"):
        predict("sd3", "fused", ours(strong("sd3")))


def test_it_does_so_after_a_run_that_worked_too(predict, strong):
    step = ours(strong("sd3"))
    assert AT_RUN_TIME in predict("sd3", "dynamic_fp8", step)[1]
    with pytest.raises(GlyphsafeError, match="skipped 1 of the safety adapter's layers"):
        predict("sd3", "dynamic_fp8", step, ("TestCompile", {}))


def test_nunchaku_takes_the_layers_outside_its_blocks_and_refuses_others(predict, strong):
    step = ours(strong("flux", only="context_embedder"))
    torch.testing.assert_close(
        *(predict("flux", it, step)[0] for it in ("nunchaku", "float32")), atol=1e-4, rtol=0
    )
    with pytest.raises(GlyphsafeError, match=r"Nunchaku's fused blocks hide \d+ of .* fp8 or GGUF"):
        predict("flux", "nunchaku", ours(strong("flux")))


def test_a_gate_is_applied_at_run_time_on_a_text_encoder_in_fp8(comfyui, denoiser, encoder_gate):
    def encoded(kind):
        graph, name = comfyui.graph(), comfyui.lora(encoder_gate, "gate")
        model = graph.add("TestModel", path=denoiser("sdxl"), precision="float32")
        clip = graph.add("TestClip", family=f"sdxl {kind}")
        node = graph.add("GlyphsafeApply", model=model, clip=clip, adapter=name)
        # The side without the gate comes last, so that a hook which stayed behind would show.
        shown, (after,) = graph.values(graph.add("TestEncode", clip=[node, 1], text="a sign"))
        return after - graph.values(graph.add("TestEncode", clip=clip, text="a sign"))[1][0], shown[node]

    (change, shown), wanted = encoded("float8_e4m3fn"), encoded("float32")[0]
    assert (
        AT_RUN_TIME in shown["text"][0]
        and torch.cosine_similarity(change.flatten(), wanted.flatten(), 0) > 0.9
    )


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("sd3", "scaled_fp8"),
        *((name, "float8_e4m3fn") for name in ("sd3", "krea2", "lumina2", "ernie-image")),
    ],
)
def test_a_gradient_passes_through_quantised_weights(predict, name, precision):
    found, wanted = (predict(name, it, probe="TestGradient")[0] for it in (precision, "float32"))
    assert 0 < found.dist(wanted) < 0.3 * wanted.norm()


def test_a_gguf_weight_is_read_without_the_patches_that_it_carries(comfyui, denoiser):
    graph = comfyui.graph()
    models = (graph.add("TestModel", path=denoiser("sd3"), precision=it) for it in ("float32", "gguf"))
    exact, unpacked = graph.values(*(graph.add("TestRead", model=model) for model in models))[1]
    torch.testing.assert_close(unpacked, exact, atol=1 / 400, rtol=0)


@pytest.fixture
def tuned(denoiser, tmp_path):
    """The file of a fine-tune of the tiny SD3, whose weights have moved by a fifth of their size."""
    generator, weights = torch.Generator().manual_seed(0), load_file(denoiser("sd3"))
    moved = {
        key: it + 0.2 * it.std() * torch.randn(it.shape, generator=generator) for key, it in weights.items()
    }
    save_file(moved, tmp_path / "tuned.safetensors")
    return str(tmp_path / "tuned.safetensors")


@pytest.fixture
def said(comfyui, adapter):
    def by_apply(path, precision, *steps, file=None):
        graph = comfyui.graph()
        model = graph.add("TestModel", path=path, precision=precision)
        for kind, inputs in (*steps, ours(comfyui.lora(file or adapter("sd3"), "old" if file else "sd3"))):
            model = graph.add(kind, model=model, **inputs)
        return graph.values(graph.add("TestRead", model=model))[0][model]["text"][0]

    return by_apply


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float8_e4m3fn", "scaled_fp8", "gguf"])
def test_apply_tells_another_base_from_a_quantised_copy_of_its_own(said, denoiser, tuned, precision):
    assert "was made for" not in said(denoiser("sd3"), precision)
    assert re.search(r"Warning: this adapter was made for .* by about [12]\d%", said(tuned, precision))


def test_a_style_lora_makes_no_other_base(said, denoiser, strong):
    assert "was made for" not in said(denoiser("sd3"), "float32", stock(strong("sd3", 0.2)))


def test_an_adapter_that_cannot_tell_its_base_says_so(said, adapter, tuned, tmp_path):
    old = altered(adapter("sd3"), tmp_path / "old")
    assert "Whether this is that model could not be checked" in said(tuned, "float32", file=old)
