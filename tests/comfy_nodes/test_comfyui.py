"""Adapters and checkpoints of each family, in a real ComfyUI."""

import json
from functools import cache

import pytest
import torch
from diffusers import DiffusionPipeline
from hub import snippets
from safetensors.torch import load_file, save_file
from torch.nn.functional import pixel_unshuffle

import glyphsafe
from glyphsafe import GlyphsafeError
from glyphsafe.adapters.adapter_file import FILE_NAME, Adapter, read_adapter, write_adapter
from glyphsafe.adapters.baking.bake import bake
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.encoded_prompts import EncodedPrompts
from glyphsafe.adapters.family import linear_layers

NEWER = ["z-image", "qwen-image", "flux2", "chroma"]
NAMES = ["sd3", "sd3.5", "sdxl", "flux", *NEWER]  # ComfyUI has no DeepFloyd IF


@pytest.fixture(scope="module")
def denoiser(base, tmp_path_factory):
    """The file of a tiny denoiser with diffusers' keys, with any adapter fused in by diffusers."""

    def save(name, adapter=None, strength=1.0):
        pipe = DiffusionPipeline.from_pretrained(base(name))
        if adapter:
            pipe.load_lora_weights(adapter)
            pipe.fuse_lora(lora_scale=strength)
            pipe.unload_lora_weights()
        path = tmp_path_factory.mktemp("denoiser") / "weights.safetensors"
        save_file((getattr(pipe, "transformer", None) or pipe.unet).state_dict(), path)
        return str(path)

    return cache(save)


@pytest.fixture
def weights(comfyui):
    """Passes a model through each (node, inputs), and returns (its weights, the last node's text)."""

    def through(path, *steps, precision="float32", file=None):
        graph, file = comfyui.graph(), file or comfyui.scratch()
        model = graph.add("TestModel", path=path, precision=precision)
        for kind, inputs in steps:
            model = graph.add(kind, model=model, **inputs)
        graph.add("TestWeights", model=model, path=str(file))
        shown = graph.run()
        return load_file(file), shown.get(model, {}).get("text", [""])[0]

    return through


def ours(name, **inputs):
    return "GlyphsafeApply", {"adapter": name, **inputs}


def stock(name):
    return "LoraLoaderModelOnly", {"lora_name": name}


def altered(file, to, change):
    adapter = read_adapter(file)
    write_adapter(Adapter(adapter.header, change(adapter.layers)), to)
    return to


@pytest.mark.parametrize("node", [ours, stock])
@pytest.mark.parametrize("name", NAMES)
def test_the_weight_change_equals_that_in_diffusers(comfyui, weights, denoiser, adapter, name, node):
    patched, said = weights(denoiser(name), node(comfyui.lora(adapter(name), name)))
    base, fused = weights(denoiser(name))[0], weights(denoiser(name, adapter(name)))[0]
    assert max((fused[key] - base[key]).abs().max() for key in base) > 1e-4
    torch.testing.assert_close(patched, fused, atol=1e-7, rtol=0)
    count = len(read_adapter(adapter(name)).layers)
    assert node is stock or f"Applied {count} of {count} layers" in said
    assert "not loaded" not in comfyui.log().lower()


@pytest.mark.parametrize("name", ["sd3", "sdxl", "flux"])
def test_mixed_ranks_and_a_strength_give_the_same_change_too(
    comfyui, weights, denoiser, adapter, name, tmp_path
):
    def cut(layers):
        return {path: (down[:r], up[:, :r]) for r, (path, (down, up)) in enumerate(layers.items(), 1)}

    file = altered(adapter(name), tmp_path / FILE_NAME, cut)
    patched = weights(denoiser(name), ours(comfyui.lora(file, f"mixed-{name}"), strength=1.5))[0]
    torch.testing.assert_close(patched, weights(denoiser(name, file, 1.5))[0], atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    "name", ["sd3", "sd3.5", "sdxl", "z-image", "qwen-image"]
)  # the rest only at full width
def test_a_checkpoint_in_comfyuis_layout_is_a_base(weights, denoiser, base, adapter, name, tmp_path):
    # The fused weights differ from those of --config, so this also shows which of the two were used.
    fused, checkpoint = denoiser(name, adapter(name)), tmp_path / "checkpoint.safetensors"
    weights(fused, file=checkpoint)
    loaded = find_base(str(checkpoint), str(base(name))).load().denoiser.state_dict()
    torch.testing.assert_close(loaded, load_file(fused))
    with pytest.warns(UserWarning, match="count twice"):
        assert glyphsafe.verify(adapter(name), checkpoint, config=str(base(name))) > 0
    # Single weights can be read too, even those that the file fuses with others.
    keys = [f"{path}.weight" for path in read_adapter(adapter(name)).layers]
    read = find_base(str(checkpoint), str(base(name))).stored_weights(keys)
    torch.testing.assert_close(read, {key: loaded[key] for key in keys})


@pytest.mark.parametrize("name", ["sd3.5", "sdxl", "z-image", "qwen-image"])
def test_a_baked_checkpoint_is_what_comfyuis_own_patcher_makes(
    weights, denoiser, base, adapter, name, tmp_path
):
    weights(denoiser(name), file=(checkpoint := tmp_path / "checkpoint.safetensors"))
    baked = bake(find_base(checkpoint, str(base(name))), adapter(name), tmp_path / "baked")[0]
    wanted = weights(denoiser(name, adapter(name)))[0]
    torch.testing.assert_close(load_file(baked.source), wanted, atol=1e-7, rtol=0)


def test_comfyui_loads_a_baked_file_and_apply_will_not_double_it(
    comfyui, weights, denoiser, base, adapter, tmp_path
):
    weights(denoiser("sd3"), file=(checkpoint := tmp_path / "checkpoint.safetensors"))
    baked = str(bake(find_base(checkpoint, str(base("sd3"))), adapter("sd3"), tmp_path / "baked")[0].source)
    wanted = weights(denoiser("sd3", adapter("sd3")))[0]
    torch.testing.assert_close(weights(baked)[0], wanted, atol=1e-7, rtol=0)
    with pytest.raises(GlyphsafeError, match="in its weights already"):
        weights(baked, ours(comfyui.lora(adapter("sd3"), "sd3")))


@pytest.mark.parametrize("name", NEWER)
def test_build_calls_the_denoiser_as_diffusers_does(comfyui, denoiser, base, adapter, name):
    """With the adapter on, so this also shows that its layers mean the same in both."""
    model, generator = find_base(base(name)).load(), torch.Generator().manual_seed(0)
    model.pipe.load_lora_weights(adapter(name))
    tokens, level = model.encode(['A sign that says "Hello"']).rows()[0][None], torch.tensor([0.7])
    noisy = torch.randn(1, *((128, 4, 2) if name == "flux2" else (16, 8, 4)), generator=generator)

    def packed(latents):
        patches = latents if name == "flux2" else pixel_unshuffle(latents, 2)
        return latents if name == "z-image" else patches.flatten(2).mT

    sign, times = (-1, 1 - level) if name == "z-image" else (1, level)
    wanted = sign * model.predict(packed(noisy), times, EncodedPrompts.unmasked(tokens))
    given = {"noisy": noisy[:, :, None] if name == "qwen-image" else noisy, "times": level, "tokens": tokens}
    save_file(given, file := comfyui.scratch())
    graph = comfyui.graph()
    loaded = graph.add("TestModel", path=denoiser(name), precision="float32")
    applied = graph.add("GlyphsafeApply", model=loaded, adapter=comfyui.lora(adapter(name), name))
    (found,) = graph.values(graph.add("TestPredict", model=applied, path=str(file)))[1]
    torch.testing.assert_close(packed(found.view_as(noisy)), wanted, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", NEWER)
def test_build_finds_a_word_inside_comfyuis_chat_templates(comfyui, name):
    graph = comfyui.graph()
    clip = graph.add("TestClip", family=name)
    node = graph.add("TestRoles", clip=clip, family=name, width=96 if name == "flux2" else 32)
    (found,) = graph.run()[node]["found"]
    assert found["word"] == "Gorram" and len(set(found["lengths"])) == 1
    assert found["moved"] == (0 if name == "chroma" else found["first"])


def test_it_stacks_with_a_style_lora_on_either_side(comfyui, weights, denoiser, adapter, tmp_path):
    # Another tool's LoRA: an alpha that is not its rank, on a layer that the adapter also changes.
    down, up = torch.randn(4, 32), torch.randn(128, 4)
    tensors = {"lora_A.weight": down, "lora_B.weight": up, "alpha": torch.tensor(2.0)}
    save_file({f"transformer.context_embedder.{k}": v for k, v in tensors.items()}, tmp_path / "style")
    style, safety = (
        stock(comfyui.lora(tmp_path / "style", "style")),
        ours(comfyui.lora(adapter("sd3"), "sd3")),
    )
    wanted = weights(denoiser("sd3", adapter("sd3")))[0]
    wanted["model.diffusion_model.context_embedder.weight"] += 0.5 * up @ down
    for steps in ((style, safety), (safety, style)):
        torch.testing.assert_close(weights(denoiser("sd3"), *steps)[0], wanted, atol=1e-5, rtol=0)


def test_twice_does_not_double_and_fifty_cycles_restore_the_weights(comfyui, weights, denoiser, adapter):
    name, path = comfyui.lora(adapter("sd3"), "sd3"), denoiser("sd3")
    once = weights(path, ours(name))[0]
    for first in (ours(name), stock(name)):
        torch.testing.assert_close(weights(path, first, ours(name))[0], once, atol=0, rtol=0)
    base = weights(path)[0]
    for cycle in range(50):
        weights(path, ours(name, strength=1 + cycle / 100))
    torch.testing.assert_close(weights(path)[0], base, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["GlyphsafeApply", "LoraLoader"])
def test_a_gate_in_the_text_encoder_changes_the_clip(comfyui, denoiser, encoder_gate, kind):
    graph, name, layers = (
        comfyui.graph(),
        comfyui.lora(encoder_gate, "gate"),
        read_adapter(encoder_gate).layers,
    )
    model = graph.add("TestModel", path=denoiser("sdxl"), precision="float32")
    clip = graph.add("TestClip", family="sdxl")
    node = graph.add(
        kind, model=model, clip=clip, **{"lora_name" if kind == "LoraLoader" else "adapter": name}
    )
    for path, (down, up) in list(layers.items())[:2]:
        sides = (
            graph.add("TestClipWeight", clip=it, name=path.partition(".")[2]) for it in (clip, [node, 1])
        )
        shown, (before, after) = graph.values(*sides)
        torch.testing.assert_close(after - before, up @ down, atol=1e-4, rtol=1e-4)
    assert kind == "LoraLoader" or f"Applied {len(layers)} of {len(layers)}" in shown[node]["text"][0]


@pytest.mark.parametrize(
    ("last_layer", "message"),
    [(None, "connect the CLIP to this node"), (-3, "stops before"), (-2, "connect this node's CLIP")],
)
def test_such_a_gate_is_refused_where_no_prompt_would_meet_it(
    comfyui, denoiser, encoder_gate, last_layer, message
):
    graph = comfyui.graph()
    inputs = {"model": graph.add("TestModel", path=denoiser("sdxl"), precision="float32")}
    if last_layer:
        clip = graph.add("TestClip", family="sdxl")
        inputs["clip"] = graph.add("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=last_layer)
    node = graph.add("GlyphsafeApply", adapter=comfyui.lora(encoder_gate, "gate"), **inputs)
    graph.add("TestWeights", model=node, path=str(comfyui.scratch()))
    with pytest.raises(GlyphsafeError, match=message):
        graph.run()


def test_a_gguf_weight_is_read_without_the_patches_that_it_carries(comfyui, denoiser):
    graph = comfyui.graph()
    models = (graph.add("TestModel", path=denoiser("sd3"), precision=it) for it in ("float32", "gguf"))
    exact, unpacked = graph.values(*(graph.add("TestRead", model=model) for model in models))[1]
    torch.testing.assert_close(unpacked, exact, atol=1 / 400, rtol=0)


def test_strength_zero_says_that_nothing_was_applied(comfyui, weights, denoiser, adapter):
    patched, said = weights(denoiser("sd3"), ours(comfyui.lora(adapter("sd3"), "sd3"), strength=0))
    assert said.startswith("NOT applied")
    torch.testing.assert_close(patched, weights(denoiser("sd3"))[0], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("made_for", "model", "message"),
    [
        ("flux", "sd3", "is for FLUX, but this model is SD3"),
        ("deepfloyd", "sdxl", "is for DeepFloyd IF, but this model is SDXL"),
        ("chroma", "flux", "is for Chroma, but this model is FLUX:"),
        ("flux", "flux2", "is for FLUX, but this model is FLUX.2"),
        ("sd3", "sd3-deeper", r"Only 0 of \d+ layers land"),
    ],
)
def test_another_models_adapter_is_refused(comfyui, weights, denoiser, adapter, made_for, model, message):
    with pytest.raises(GlyphsafeError, match=message):
        weights(denoiser(model), ours(comfyui.lora(adapter(made_for), made_for)))


def test_one_missed_layer_is_refused_even_after_a_run_that_worked(
    comfyui, weights, denoiser, adapter, tmp_path
):
    step, count = ours(comfyui.lora(adapter("sd3"), "replaced")), len(read_adapter(adapter("sd3")).layers)
    weights(denoiser("sd3"), step)
    extra = "transformer_blocks.9.attn.add_k_proj"
    file = altered(
        adapter("sd3"), tmp_path / "a", lambda found: found | {extra: (torch.eye(8), torch.eye(8))}
    )
    comfyui.lora(file, "replaced")
    with pytest.raises(GlyphsafeError, match=f"Only {count} of {count + 1} layers land.*{extra}"):
        weights(denoiser("sd3"), step)


def test_what_is_no_adapter_is_refused(comfyui, weights, denoiser, adapter, hub, tmp_path):
    hub.add("test/bare", {})
    (tmp_path / "cut").write_bytes(adapter("sd3").read_bytes()[:-9])
    save_file(load_file(adapter("sd3")), tmp_path / "bare")
    for step, message in (
        (ours(comfyui.lora(tmp_path / "cut", "cut")), "truncated"),
        (ours(comfyui.lora(tmp_path / "bare", "bare")), "not a glyphsafe adapter"),
        (ours("none"), "Choose an adapter"),
        (ours("bare.safetensors", hub_id="test/open"), "but not both"),
        (ours("none", hub_id="test/bare"), "holds no adapter"),
        (ours("none", hub_id="test/absent"), "check the name"),
        (ours("none", hub_id="a/b/c d"), "not a Hub id"),
    ):
        with pytest.raises(GlyphsafeError, match=message):
            weights(denoiser("sd3"), step)


@pytest.mark.parametrize("name", ["sd3", "sdxl", "flux"])
def test_a_published_adapter_loads_by_its_cards_snippet(weights, denoiser, adapter, measured, hub, run, name):
    assert run("publish", measured(name), f"test/{name}", "--below-bar").exit_code == 0
    (node,) = map(json.loads, snippets(hub.files(f"test/{name}")["README.md"].decode(), "json"))
    assert node["class_type"] == "GlyphsafeApply" and node["inputs"].pop("model") == ["1", 0]
    wanted = weights(denoiser(name, adapter(name)))[0]
    for source in (node["inputs"]["hub_id"], f" test/{name}@v1 "):
        patched = weights(denoiser(name), (node["class_type"], node["inputs"] | {"hub_id": source}))[0]
        torch.testing.assert_close(patched, wanted, atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("precision", "message"),
    [
        ("bfloat16", r"Only \d+% of the edit survives"),
        ("float8_e4m3fn", r"Only \d+% of the edit survives"),
        ("scaled_fp8", r"Only \d+% of the edit survives"),
        ("packed", "packed in a way that glyphsafe cannot read"),
    ],
)
def test_an_edit_that_would_fade_is_refused(
    comfyui, weights, denoiser, adapter, tmp_path, precision, message
):
    faint = altered(
        adapter("sd3"), tmp_path / "a", lambda found: {k: (d, u / 1e3) for k, (d, u) in found.items()}
    )
    with pytest.raises(GlyphsafeError, match=message):
        weights(denoiser("sd3"), ours(comfyui.lora(faint, "faint")), precision=precision)


@pytest.mark.parametrize("name", ["sdxl", "flux", *NEWER])
def test_build_makes_an_adapter_that_diffusers_loads_alike(comfyui, weights, denoiser, base, name):
    graph, file = comfyui.graph(), comfyui.scratch()
    model = graph.add("TestModel", path=denoiser(name), precision="float32")
    clip = graph.add("TestClip", family=name)
    build = graph.add("GlyphsafeBuild", model=model, clip=clip, prompts=30, name="../../my: brand")
    graph.add("TestWeights", model=build, path=str(file))
    (saved,) = graph.run()[build]["adapter"]
    assert saved.startswith(f"glyphsafe/my_brand_{name}_")
    path, found = comfyui.home / "models" / "loras" / saved, find_base(base(name))
    built = read_adapter(path)
    if name == "sdxl":
        assert sorted(built.layers) == sorted(linear_layers(found.denoiser, found.family.entry))
    else:
        assert built.header.settings["gate"]["action"] == "learnt"
        assert len(built.layers) == (10 if name == "z-image" else 4)
    torch.testing.assert_close(load_file(file), weights(denoiser(name, path))[0], atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(("name", "width"), [("sdxl", 64), ("flux", 32)])
def test_build_finds_the_words_tokens_in_comfyuis_own_encoders(comfyui, name, width):
    templates = ['A sign that says ""', '"" on a mug', "tall " * 300 + 'and "" in ink']
    graph = comfyui.graph()
    inputs = {"family": name, "width": width, "word": "nerf herder", "templates": json.dumps(templates)}
    node = graph.add("TestTokens", clip=graph.add("TestClip", family=name), **inputs)
    assert graph.run()[node]["found"] == [["nerf herder", pytest.approx(0, abs=1e-4)]] * 3


@pytest.mark.parametrize(
    ("name", "other", "message"),
    [
        ("flux", "sdxl", "not the text encoder of this FLUX model"),
        (
            "z-image",
            "flux2",
            r"\(qwen3_4b; 96 wide\) is not the text encoder of this Z-Image model \(32 wide\)",
        ),
        ("qwen-image", "z-image", r"\(qwen3_4b; 32 wide\) is not the text encoder of this Qwen-Image"),
    ],
)
def test_build_refuses_another_familys_clip(comfyui, denoiser, name, other, message):
    graph = comfyui.graph()
    model = graph.add("TestModel", path=denoiser(name), precision="float32")
    graph.add("GlyphsafeBuild", model=model, clip=graph.add("TestClip", family=other))
    with pytest.raises(GlyphsafeError, match=message):
        graph.run()
