"""Adapters and checkpoints of each family, in a real ComfyUI."""

import json
import re

import pytest
import torch
from comfy_steps import NAMES, TWO_KEYS, altered, ours, stock
from hub import snippets
from safetensors.torch import load_file, save_file

import glyphsafe
from glyphsafe import GlyphsafeError
from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter
from glyphsafe.adapters.baking.bake import bake
from glyphsafe.adapters.bases import find_base


@pytest.mark.parametrize("node", [ours, stock])
@pytest.mark.parametrize("name", NAMES)
def test_the_weight_change_equals_that_in_diffusers(comfyui, weights, denoiser, adapter, name, node):
    logged = len(comfyui.log())
    patched, said = weights(denoiser(name), node(comfyui.lora(adapter(name), name)))
    base, fused = weights(denoiser(name))[0], weights(denoiser(name, adapter(name)))[0]
    assert max((fused[key] - base[key]).abs().max() for key in base) > 1e-4
    torch.testing.assert_close(patched, fused, atol=1e-7, rtol=0)
    count = len(read_adapter(adapter(name)).layers)
    assert node is stock or f"Applied {count} of {count} layers" in said
    skipped = re.findall(r"not loaded:? (\w+)", comfyui.log()[logged:], re.IGNORECASE)
    assert set(skipped) <= ({"transformer"} if node is stock and name in TWO_KEYS else set())


@pytest.mark.parametrize("name", ["krea2", "ernie-image", *TWO_KEYS])
def test_every_layer_that_a_method_may_edit_loads_once(comfyui, weights, denoiser, everywhere, name):
    file, count = (
        comfyui.lora(everywhere(name), f"everywhere-{name}"),
        len(read_adapter(everywhere(name)).layers),
    )
    wanted = weights(denoiser(name, everywhere(name)))[0]
    for steps in ([stock], [ours], [stock, ours], [ours, ours]):
        patched, said = weights(denoiser(name), *(node(file) for node in steps))
        torch.testing.assert_close(patched, wanted, atol=1e-7, rtol=0)
        assert steps == [stock] or f"Applied {count} of {count} layers" in said


def test_keys_with_too_many_heads_do_not_spill_into_the_fused_values(
    comfyui, weights, denoiser, adapter, tmp_path
):
    layers = {"context_refiner.0.attn.to_k": (torch.ones(1, 96), torch.ones(96, 1))}
    file = altered(adapter("lumina2"), tmp_path / "wide", lambda _: layers)
    with pytest.raises(GlyphsafeError, match="Only 0 of 1 layers fit"):
        weights(denoiser("lumina2"), ours(comfyui.lora(file, "wide")))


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
    "name", ["sd3", "sd3.5", "sdxl", "z-image", "qwen-image", "krea2", "ernie-image"]
)  # the rest only at full width
def test_a_checkpoint_in_comfyuis_layout_is_a_base(weights, denoiser, base, adapter, name, tmp_path):
    # The fused weights differ from those of --config, so this also shows which of the two were used.
    fused, checkpoint = denoiser(name, adapter(name)), tmp_path / "checkpoint.safetensors"
    weights(fused, file=checkpoint)
    loaded = find_base(str(checkpoint), str(base(name))).load().denoiser.state_dict()
    torch.testing.assert_close(loaded, load_file(fused))
    with pytest.warns(UserWarning, match="applied twice"):
        assert glyphsafe.verify(adapter(name), checkpoint, config=str(base(name))) > 0
    # Single weights can be read too, even those that the file fuses with others.
    keys = [f"{path}.weight" for path in read_adapter(adapter(name)).layers]
    read = find_base(str(checkpoint), str(base(name))).stored_weights(keys)
    torch.testing.assert_close(read, {key: loaded[key] for key in keys})


@pytest.mark.parametrize("name", ["sd3.5", "sdxl", "z-image", "qwen-image", "krea2", "ernie-image"])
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
    [(None, "connect the CLIP to this node"), (-3, "stops before"), (-2, "CLIP output of Apply")],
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


def test_such_a_gate_is_refused_where_its_wiring_cannot_be_checked(comfyui, denoiser, encoder_gate):
    graph = comfyui.graph()
    model = graph.add("TestModel", path=denoiser("sdxl"), precision="float32")
    clip, name = graph.add("TestClip", family="sdxl"), comfyui.lora(encoder_gate, "gate")
    node = graph.add("TestExpand", model=model, clip=clip, adapter=name)
    graph.add("TestWeights", model=node, path=str(comfyui.scratch()))
    with pytest.raises(GlyphsafeError, match="wiring cannot be checked"):
        graph.run()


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
        ("z-image", "lumina2", "is for Z-Image, but this model is Lumina 2"),
        ("lumina2", "z-image", "is for Lumina 2, but this model is Z-Image"),
        ("sd3", "sd3-deeper", r"Only 0 of \d+ layers fit"),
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
    with pytest.raises(GlyphsafeError, match=f"Only {count} of {count + 1} layers fit.*{extra}"):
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
