"""`protect` with an adapter, through LoRAs, offloading, compiling and copying, on tiny pipelines."""

import copy
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import accelerate
import diffusers
import pytest
import torch
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict

import glyphsafe
from glyphsafe import GlyphsafeError
from glyphsafe.adapters.adapter_file import read_adapter, write_adapter

both_ways = pytest.mark.parametrize("fuse", [False, True], ids=["hooked", "fused"])


def sd3_and(*others):
    """Runs a test on SD3 in the quick tier, and on other families in the slow one."""
    return pytest.mark.parametrize(
        "name", ["sd3", *(pytest.param(it, marks=pytest.mark.slow) for it in others)]
    )


each_family = sd3_and("sdxl", "flux", "deepfloyd")


@pytest.fixture
def name():
    return "sd3"


@pytest.fixture
def file(adapter, name, tmp_path):
    """A trained adapter, scaled up so that its effect is far above rounding error."""
    trained = read_adapter(adapter(name))
    layers = {
        path: (down * (1 + at % 2), up * 0.05 / (up @ down).std())
        for at, (path, (down, up)) in enumerate(trained.layers.items())
    }
    write_adapter(replace(trained, layers=layers), tmp_path / "strong.safetensors")
    return tmp_path / "strong.safetensors"


@pytest.fixture
def load(base, name):
    def pipeline(**options):
        pipe = diffusers.DiffusionPipeline.from_pretrained(base(name), **options)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    return pipeline


@pytest.fixture
def draw(base, name):
    sampling = json.loads((base(name) / "sampling.json").read_text())
    undecoded = (
        {"output_type": "pt", "clean_caption": False} if name == "deepfloyd" else {"output_type": "latent"}
    )

    def picture(pipe, **more):
        return pipe("a sign", generator=torch.manual_seed(0), **sampling | undecoded | more).images.float()

    return picture


def denoiser(pipe):
    return pipe.unet if hasattr(pipe, "unet") else pipe.transformer


def merged(pipe, file):
    """The reference: stock diffusers, with the adapter in its weights."""
    pipe.load_lora_weights(file.parent, weight_name=file.name)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    return pipe


def same(first, second):
    return torch.allclose(first, second, atol=2e-4 * second.abs().max().item())


def weights(pipe):
    return {key: value.clone() for key, value in denoiser(pipe).state_dict().items()}


@pytest.fixture
def style(load, file):
    """A LoRA on the adapter's own layers, and on others."""
    pipe = load()
    paths = [*read_adapter(file).layers, "to_q"]
    denoiser(pipe).add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=paths, init_lora_weights=False))
    prefix = "unet" if hasattr(pipe, "unet") else "transformer"
    return {f"{prefix}.{key}": value / 2 for key, value in get_peft_model_state_dict(denoiser(pipe)).items()}


@each_family
@both_ways
def test_it_draws_as_stock_diffusers_does_until_it_is_removed(load, draw, file, fuse):
    pipe = load()
    plain = draw(pipe)
    with warnings.catch_warnings(action="error", category=UserWarning):
        protection = glyphsafe.protect(pipe, file, fuse=fuse)
    count = len(read_adapter(file).layers)
    assert protection.active and f"{count} of {count} layers" in repr(protection)
    assert same(draw(pipe), draw(merged(load(), file))) and not same(draw(pipe), plain)
    protection.remove()
    assert not protection.active and torch.equal(draw(pipe), plain)


@pytest.mark.parametrize(
    ("name", "fuse"),
    [
        ("sd3", False),
        *(
            pytest.param(*it, marks=pytest.mark.slow)
            for it in (("sdxl", True), ("flux", True), ("deepfloyd", False))
        ),
    ],
)
def test_it_survives_whatever_is_done_with_style_loras(load, draw, file, style, name, fuse):
    scale = {
        "cross_attention_kwargs" if name in ("sdxl", "deepfloyd") else "joint_attention_kwargs": {"scale": 0}
    }
    steps = [
        lambda pipe: pipe.load_lora_weights(dict(style), adapter_name="ink"),
        lambda pipe: pipe.load_lora_weights(dict(style), adapter_name="oil"),
        lambda pipe: pipe.set_adapters("oil", 0.3),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.fuse_lora(),
        lambda pipe: pipe.unfuse_lora(),
        lambda pipe: pipe.delete_adapters("oil"),
        lambda pipe: pipe.set_adapters("ink"),
        lambda pipe: pipe.fuse_lora(),
        lambda pipe: pipe.unload_lora_weights(),
    ]
    pipe, reference, plain = load(), merged(load(), file), load()
    protection = glyphsafe.protect(pipe, file, fuse=fuse)
    for number, step in enumerate(steps):
        for each in (pipe, reference, plain):
            step(each)
        assert protection.active and same(draw(pipe), draw(reference)), number
        if number == 0:
            assert same(draw(pipe, **scale), draw(reference, **scale))
    assert not same(draw(pipe), draw(plain))
    protection.remove()
    assert same(draw(pipe), draw(plain))


@both_ways
def test_it_stays_when_an_earlier_style_lora_is_unloaded(load, draw, file, style, fuse):
    pipe = load()
    pipe.load_lora_weights(style)
    glyphsafe.protect(pipe, file, fuse=fuse)
    pipe.unload_lora_weights()
    assert same(draw(pipe), draw(merged(load(), file)))


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fifty_cycles_restore_the_weights_and_protecting_twice_applies_it_once(load, draw, file, fuse, dtype):
    pipe = load(dtype=dtype)
    before = weights(pipe)
    first, once = glyphsafe.protect(pipe, file, fuse=fuse), draw(pipe)
    second = glyphsafe.protect(pipe, file, fuse=fuse)
    first.remove()
    assert (first.active, second.active) == (False, True) and torch.equal(draw(pipe), once)
    for _ in range(50):
        glyphsafe.protect(pipe, file, fuse=fuse).remove()
    torch.testing.assert_close(weights(pipe), before, atol=0, rtol=0)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in denoiser(pipe).modules())


def test_an_adapter_that_is_loaded_as_a_lora_is_not_added_again(load, file):
    pipe = load()
    pipe.load_lora_weights(file.parent, weight_name=file.name, adapter_name="safe")
    with pytest.raises(GlyphsafeError, match=r"delete_adapters\('safe'\)"):
        glyphsafe.protect(pipe, file)


@both_ways
@sd3_and("sdxl")
@pytest.mark.parametrize("kind", ["model", "sequential", "group"])
def test_offloading_keeps_it_or_stops_the_call(load, draw, file, fuse, kind):
    pipe, cpu = load(), torch.device("cpu")
    protection = glyphsafe.protect(pipe, file, fuse=fuse)
    wanted = draw(pipe)
    if kind == "group":
        denoiser(pipe).enable_group_offload(cpu, cpu, "leaf_level")
    elif kind == "model":
        pipe.enable_model_cpu_offload(device="cpu")
    else:  # what enable_sequential_cpu_offload calls. That names the device cpu:0, on which accelerate fails.
        accelerate.cpu_offload(denoiser(pipe), cpu)
    if fuse and kind == "sequential":
        assert not protection.active
        with pytest.raises(GlyphsafeError, match=r"nothing is drawn.*leave out fuse"):
            draw(pipe)
    else:
        assert same(draw(pipe), wanted) and same(draw(pipe), wanted) and protection.active


@pytest.mark.slow
@both_ways
@sd3_and("sdxl", "flux")
def test_from_pipe_gives_a_protected_pipeline(load, draw, file, fuse):
    def redrawn(pipe):
        derived = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
        return draw(derived, image=torch.full((1, 3, 16, 8), 0.5), strength=1)

    pipe = load()
    glyphsafe.protect(pipe, file, fuse=fuse)
    assert same(redrawn(pipe), redrawn(merged(load(), file))) and not same(redrawn(pipe), redrawn(load()))


@pytest.mark.slow
@both_ways
def test_a_protected_pipeline_can_be_copied_saved_and_compiled(load, draw, file, fuse, tmp_path):
    pipe = load()
    pipe.transformer = torch.compile(pipe.transformer, backend="eager")
    plain, protection = draw(pipe), glyphsafe.protect(pipe, file, fuse=fuse)
    assert same(draw(pipe), wanted := draw(merged(load(), file)))
    pipe.transformer = pipe.transformer._orig_mod
    twin = copy.deepcopy(pipe)
    protection.remove()
    assert same(draw(twin), wanted) and same(draw(pipe), plain)
    twin.save_config(tmp_path)
    assert (
        json.loads((tmp_path / "model_index.json").read_text())["_class_name"] == "StableDiffusion3Pipeline"
    )


@both_ways
def test_a_replaced_denoiser_stops_the_call(load, draw, file, fuse):
    pipe = load()
    protection = glyphsafe.protect(pipe, file, fuse=fuse)
    pipe.transformer = load().transformer
    assert not protection.active
    with pytest.raises(GlyphsafeError, match="was replaced"):
        draw(pipe)


def test_a_denoiser_whose_own_protection_was_removed_stops_the_call_too(load, draw, file):
    pipe, other = load(), load()
    glyphsafe.protect(pipe, file)
    glyphsafe.protect(other, file).remove()
    pipe.transformer = other.transformer
    with pytest.raises(GlyphsafeError, match="was replaced"):
        draw(pipe)


def test_a_later_protection_takes_over_the_pipelines_that_share_the_denoiser(load, draw, file):
    plain = draw(pipe := load())
    derived = glyphsafe.protect(pipe, file).cover(diffusers.StableDiffusion3Pipeline.from_pipe(pipe))
    protection = glyphsafe.protect(pipe, file, fuse=True)
    assert same(draw(derived), draw(merged(load(), file)))
    protection.remove()
    assert type(derived) is diffusers.StableDiffusion3Pipeline and torch.equal(draw(derived), plain)


def test_new_weights_keep_a_hooked_adapter_and_stop_a_fused_one(load, draw, file):
    hooked, fused = load(), load()
    protections = glyphsafe.protect(hooked, file), glyphsafe.protect(fused, file, fuse=True)
    wanted, derived = draw(hooked), diffusers.StableDiffusion3Pipeline.from_pipe(fused)
    for pipe in (hooked, fused):
        pipe.transformer.load_state_dict(weights(load()))
    hooked.transformer.context_embedder = load().transformer.context_embedder
    assert same(draw(hooked), wanted) and [protection.active for protection in protections] == [True, False]
    for pipe in (fused, derived):
        with pytest.raises(GlyphsafeError, match="Only 0% of the adapter"):
            draw(pipe)


@sd3_and("sdxl", "flux")
def test_fused_projections_stop_a_hooked_adapter_and_keep_a_fused_one(load, draw, file):
    hooked, fused = load(), load()
    protection, _ = glyphsafe.protect(hooked, file), glyphsafe.protect(fused, file, fuse=True)
    wanted = draw(hooked)
    for pipe in (hooked, fused):
        denoiser(pipe).fuse_qkv_projections()
    assert same(draw(fused), wanted) and not protection.active
    with pytest.raises(GlyphsafeError, match="fuse_qkv_projections"):
        draw(hooked)
    denoiser(hooked).unfuse_qkv_projections()
    assert same(draw(hooked), wanted) and protection.active


def test_a_processor_that_skips_a_layer_stops_the_call(load, draw, file):
    pipe = load()
    glyphsafe.protect(pipe, file)
    pipe.transformer.transformer_blocks[0].attn.set_processor(
        lambda _, x, encoder_hidden_states, **__: (x, x[:, :1])
    )
    with pytest.raises(GlyphsafeError, match="ran without calling"):
        draw(pipe)


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_faint_edit_survives_low_precision_hooked_and_is_refused_fused(load, file, storage):
    strong = read_adapter(file)
    faint = {path: (down, up / 1e4) for path, (down, up) in strong.layers.items()}
    write_adapter(replace(strong, layers=faint), file)
    pipe, inputs = load(), torch.randn(64, 32, generator=torch.manual_seed(0))
    pipe.transformer.enable_layerwise_casting(storage, torch.float32, skip_modules_pattern=())
    before, stored = pipe.transformer.context_embedder(inputs), weights(pipe)
    protection = glyphsafe.protect(pipe, file)
    with pytest.raises(GlyphsafeError, match="dtype rounds it away"):
        glyphsafe.protect(pipe, file, fuse=True)
    assert all(torch.equal(value.float(), stored[key].float()) for key, value in weights(pipe).items())
    down, up = faint["context_embedder"]
    change = pipe.transformer.context_embedder(inputs) - before
    assert (
        protection.active
        and torch.cosine_similarity(change.flatten(), (inputs @ down.T @ up.T).flatten(), 0) > 0.99
    )


def test_mixed_ranks_change_the_weights_as_in_stock_diffusers(load, file):
    strong = read_adapter(file)
    layers = {
        path: (down[: at + 1], up[:, : at + 1]) for at, (path, (down, up)) in enumerate(strong.layers.items())
    }
    write_adapter(replace(strong, layers=layers), file)
    glyphsafe.protect(pipe := load(), file, fuse=True)
    torch.testing.assert_close(weights(pipe), weights(merged(load(), file)))


def test_an_adapter_that_does_not_fit_is_refused_and_changes_nothing(load, draw, adapter, file, pinned):
    pipe, strong = load(), read_adapter(file)
    plain, (down, up) = draw(pipe), strong.layers["context_embedder"]
    extra = {"transformer_blocks.99.attn.add_k_proj": (down.clone(), up.clone())}
    write_adapter(replace(strong, layers=strong.layers | extra), file)
    for other, message in (
        (pinned("sdxl"), "for SDXL, but this pipeline is SD3"),
        (file, r"Only \d+ of \d+ layers"),
    ):
        with pytest.raises(GlyphsafeError, match=message):
            glyphsafe.protect(pipe, other)
    assert torch.equal(draw(pipe), plain)
    with pytest.raises(GlyphsafeError, match="not a diffusers pipeline"):
        glyphsafe.protect(pipe.transformer, adapter("sd3"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"when": "never"}, "when cannot be 'never'"),
        ({"prompt_guard": True}, "use None, 'swap'"),
        ({"policy": "strict"}, "must be a Policy"),
        ({"fuse": True, "when": "in doubt", "classifier": "none"}, "always on"),
    ],
)
def test_wrong_options_are_refused(load, file, options, message):
    with pytest.raises(GlyphsafeError, match=message):
        glyphsafe.protect(load(), file, **options)


def test_another_base_of_the_same_shape_is_warned_of(load, file, tmp_path):
    pipe = load()
    pipe.transformer.context_embedder.weight.data += 0.01
    pipe.save_pretrained(tmp_path / "sd3")
    with pytest.warns(UserWarning, match="trained on 'sd3'.*unmeasured"):
        assert glyphsafe.protect(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "sd3"), file).active


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux"])
def test_blocks_compiled_whole_keep_the_adapter_in_every_block_and_thread(draw, file, base):
    """The first block has no adapter, and its code must not serve the others. Nor may each need its own."""

    def deep():
        torch.manual_seed(0)
        pipe = diffusers.DiffusionPipeline.from_pretrained(base("flux"))
        pipe.transformer = type(pipe.transformer).from_config(pipe.transformer.config, num_layers=12)
        return pipe

    strong = read_adapter(file)
    first = {path: pair for path, pair in strong.layers.items() if path.startswith("transformer_blocks.0.")}
    layers = {
        path.replace(".0.", f".{at}.", 1): (down.clone(), up * at / 6)
        for at in range(1, 12)
        for path, (down, up) in first.items()
    }
    write_adapter(replace(strong, layers=layers), file)
    pipe, plain, wanted = deep(), draw(deep()), draw(merged(deep(), file))
    protection = glyphsafe.protect(pipe, file)
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend="eager")
    assert same(draw(pipe), wanted) and not same(wanted, plain)
    with ThreadPoolExecutor(1) as thread:
        assert same(thread.submit(draw, pipe).result(), wanted)
    protection.remove()
    assert {type(layer) for layer in map(pipe.transformer.get_submodule, layers)} == {torch.nn.Linear}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_base_is_known_by_the_adapters_layers_with_no_file_hashed(load, adapter, name, dtype, monkeypatch):
    monkeypatch.setattr("glyphsafe.guards.compatibility.digest_files", None)
    pipe = load(dtype=dtype)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for fuse in (dtype == torch.float32, False):
            assert glyphsafe.protect(pipe, adapter(name), fuse=fuse).active


def test_large_files_are_not_hashed_for_an_adapter_with_no_fingerprint(load, file, monkeypatch):
    stored = read_adapter(file)
    stored = replace(stored, header=stored.header.with_settings(fingerprint={}))
    write_adapter(stored, file)
    with warnings.catch_warnings(action="error", category=UserWarning):
        glyphsafe.protect(load(), file)
    monkeypatch.setattr("glyphsafe.guards.compatibility.MAX_BYTES_HASHED", 1000)
    with pytest.warns(UserWarning, match="could not be confirmed"):
        glyphsafe.protect(load(), file)


@each_family
def test_an_adapter_that_stock_diffusers_fused_is_not_added_again(load, adapter, name):
    with pytest.raises(GlyphsafeError, match="applied twice"):
        glyphsafe.protect(merged(load(), adapter(name)), adapter(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["z-image"])
def test_a_skipped_layer_is_noticed_beside_one_whose_name_differs_by_a_digit(load, draw, file):
    pipe, owner = load(), "context_refiner.0.feed_forward"
    block = pipe.transformer.get_submodule(owner)
    layers = {
        f"{owner}.{name}": (torch.ones(1, block.w1.in_features), torch.ones(block.w1.out_features, 1))
        for name in ("w1", "w3")
    }
    write_adapter(replace(read_adapter(file), layers=layers), file)
    glyphsafe.protect(pipe, file)
    block.forward = lambda states: block.w2(block.w1(states))
    with pytest.raises(GlyphsafeError, match=r"without calling '.*w3'"):
        draw(pipe)
