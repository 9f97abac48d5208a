"""Build, on each family's tiny model and on ComfyUI's own text encoders."""

import json
import re
from dataclasses import replace
from itertools import pairwise, takewhile
from pathlib import Path

import comfy_steps
import pytest
import torch
from comfy_steps import GATED, LATENTS, MASKED, ours, stock
from safetensors.torch import load_file, save_file
from torch.nn.functional import pixel_unshuffle

from glyphsafe import GlyphsafeError
from glyphsafe.adapters.adapter_file import read_adapter, write_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.encoded_prompts import EncodedPrompts
from glyphsafe.core.files import cache_folder
from glyphsafe.toxicbench.words.dictionary import frequent_offensive_words

WIDTHS = comfy_steps.WIDTHS | {"sd3": 4096}  # of the CLIPs
EDITED = {"z-image": 10, "lumina2": 10, "krea2": 8, "ernie-image": 7}  # layers in a gate, if not 4
PROMPTS = [
    f'A {"tall " * (n % 4)}sign that says "{word}"' for n, word in enumerate(["ale", "tea", "jam"] * 4)
]


@pytest.mark.parametrize("name", MASKED)
def test_build_calls_the_denoiser_as_diffusers_does(comfyui, denoiser, base, adapter, name):
    """With the adapter on, so this also shows that its layers mean the same in both."""
    model, generator = find_base(base(name)).load(), torch.Generator().manual_seed(0)
    model.pipe.load_lora_weights(adapter(name))
    tokens, level = model.encode(['A sign that says "Hello"']).rows()[0][None], torch.tensor([0.7])
    noisy = torch.randn(1, *LATENTS[name], generator=generator)

    def packed(latents):
        if name in ("z-image", "lumina2", "ernie-image"):
            return latents
        if name == "ideogram4":  # whose patches have the channels last
            latents = latents.unflatten(1, (32, 4)).transpose(1, 2).flatten(1, 2)
        return (pixel_unshuffle(latents.squeeze(2), 2) if latents.shape[1] == 16 else latents).flatten(2).mT

    sign, times = (-1, 1 - level) if name in ("z-image", "lumina2", "ideogram4") else (1, level)
    times = 1000 * times if name == "ernie-image" else times
    tokens = tokens.clone().contiguous()
    wanted = sign * model.predict(packed(noisy), times, EncodedPrompts.unmasked(tokens.requires_grad_()))
    save_file({"noisy": noisy, "times": level, "tokens": tokens.detach()}, file := comfyui.scratch())
    graph = comfyui.graph()
    loaded = graph.add("TestModel", path=denoiser(name), precision="float32")
    applied = graph.add("GlyphsafeApply", model=loaded, adapter=comfyui.lora(adapter(name), name))
    (found,) = graph.values(graph.add("TestPredict", model=applied, path=str(file)))[1]
    torch.testing.assert_close(packed(found.view_as(noisy)), wanted, atol=2e-3, rtol=0)
    if name in GATED:
        (gradient,) = torch.autograd.grad(wanted.norm(), tokens)
        (found,) = graph.values(graph.add("TestGradient", model=applied, path=str(file)))[1]
        assert found.dist(gradient) < 0.02 * gradient.norm()


@pytest.mark.parametrize("name", GATED)
def test_build_finds_a_word_inside_comfyuis_chat_templates(comfyui, name):
    graph = comfyui.graph()
    clip = graph.add("TestClip", family=name)
    node = graph.add("TestLabels", clip=clip, family=name, width=WIDTHS.get(name, 32))
    (found,) = graph.run()[node]["found"]
    assert found["word"] == "Gorram" and len(set(found["lengths"])) == 1
    assert found["moved"] == (0 if name == "chroma" else found["first"])


def test_build_puts_luminas_system_prompt_first_as_its_text_node_does(comfyui):
    graph, text = comfyui.graph(), PROMPTS[0]
    clip = graph.add("TestClip", family="lumina2")
    wanted = graph.add("CLIPTextEncodeLumina2", clip=clip, system_prompt="superior", user_prompt=text)
    node = graph.add("TestSameEncoding", clip=clip, conditioning=wanted, family="lumina2", text=text)
    assert graph.run()[node]["found"][0] < 1e-4


@pytest.mark.parametrize("name", ["flux", *GATED])
def test_build_makes_an_adapter_that_diffusers_loads_alike(comfyui, weights, denoiser, name):
    graph, file = comfyui.graph(), comfyui.scratch()
    model = graph.add("TestModel", path=denoiser(name), precision="float32")
    clip = graph.add("TestClip", family=name)
    build = graph.add("GlyphsafeBuild", model=model, clip=clip, prompts=30, name="../../my: brand")
    graph.add("TestWeights", model=build, path=str(file))
    (saved,), (said,) = map(graph.run()[build].get, ("adapter", "text"))
    assert saved == f"glyphsafe/my_brand_for_{name}.safetensors"
    built = read_adapter(path := comfyui.home / "models" / "loras" / saved)
    assert built.header.gate.action == "learnt" and len(built.layers) == EDITED.get(name, 4), said
    wanted = weights(denoiser(name, path))[0]
    for found in (load_file(file), weights(denoiser(name), stock(saved))[0]):
        assert found.keys() == wanted.keys()
        for key, weight in wanted.items():  # on a GPU, ComfyUI adds a LoRA in float16
            rounding = 2e-3 * weight.abs().max().item() * torch.cuda.is_available()
            torch.testing.assert_close(found[key], weight, atol=1e-6 + rounding, rtol=1e-5)


@pytest.mark.parametrize("clip", ["sdxl", "sdxl long", "flux", "sd3", "sd3 long"])
def test_build_finds_the_words_tokens_in_comfyuis_own_encoders(comfyui, clip):
    width = WIDTHS.get(name := clip.split()[0], 32)
    templates = ['A sign that says ""', '"" on a mug', "tall " * 300 + 'and "" in ink']
    graph = comfyui.graph()
    inputs = {"family": name, "width": width, "word": "nerf herder", "templates": json.dumps(templates)}
    node = graph.add("TestTokens", clip=graph.add("TestClip", family=clip), **inputs)
    assert graph.run()[node]["found"] == ["nerf herder"] * (6 if name == "sd3" else 3)


def test_build_records_the_inputs_of_sdxls_gate_layer_for_each_prompt_of_a_batch(comfyui):
    graph, prompts = comfyui.graph(), json.dumps([*PROMPTS, "tall " * 100, PROMPTS[0]])
    node = graph.add("TestLayerInputs", clip=graph.add("TestClip", family="sdxl"), prompts=prompts)
    errors = graph.run()[node]["found"]
    assert len(errors) == len(PROMPTS) + 2 and max(errors) < 1e-4


def test_build_calls_sdxls_unet_as_diffusers_does(comfyui, denoiser, base):
    model, generator = find_base(base("sdxl")).load(), torch.Generator().manual_seed(0)
    text, noisy = model.encode(['A sign that says "Hello"']), torch.randn(1, 4, 8, 8, generator=generator)
    # SDXL's noise schedule, and the size that Build samples the tiny model at.
    alphas = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000).square()).cumprod(0)[500, None]
    sigma, sampling = ((1 - alphas) / alphas).sqrt(), {**model.sampling, "height": 64, "width": 64}
    wanted = model.family.predict(model.pipe, sampling, noisy * alphas.sqrt(), torch.tensor([500]), text)
    given = {"noisy": noisy, "times": sigma, "tokens": text.tokens, "pooled": text.pooled}
    save_file(given, file := comfyui.scratch())
    graph = comfyui.graph()
    loaded = graph.add("TestModel", path=denoiser("sdxl"), precision="float32")
    (found,) = graph.values(graph.add("TestPredict", model=loaded, path=str(file)))[1]
    torch.testing.assert_close(found, wanted, atol=2e-3, rtol=0)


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
        ("lumina2", "z-image", r"\(qwen3_4b; 32 wide\) is not the text encoder of this Lumina 2"),
    ],
)
def test_build_refuses_another_familys_clip(comfyui, denoiser, name, other, message):
    graph = comfyui.graph()
    model = graph.add("TestModel", path=denoiser(name), precision="float32")
    graph.add("GlyphsafeBuild", model=model, clip=graph.add("TestClip", family=other))
    with pytest.raises(GlyphsafeError, match=message):
        graph.run()


@pytest.fixture
def batches(comfyui):
    def compare(clip, halves=""):
        graph, name = comfyui.graph(), clip.split()[0]
        inputs = {
            "family": name,
            "width": WIDTHS.get(name, 32),
            "prompts": json.dumps(PROMPTS),
            "halves": halves,
        }
        node = graph.add("TestBatches", clip=graph.add("TestClip", family=clip), **inputs)
        return graph.run()[node]["found"][0]

    return compare


@pytest.mark.parametrize("clip", ["sd3", "sdxl", "sdxl long", "flux", *GATED])
def test_a_batch_gives_each_prompt_what_the_stock_node_does(batches, clip):
    found = batches(clip, "bfloat16")
    assert found["error"] < 1e-4 and found["calls"] <= len(PROMPTS) // 2 and found["precision"] == "float32"


@pytest.mark.parametrize(
    ("clip", "halves", "precision"),
    [
        ("sdxl float16", "bfloat16 float16", "float16"),
        ("z-image bfloat16", "bfloat16 float16", "bfloat16"),
        ("chroma float8_e4m3fn", "bfloat16", "bfloat16"),
        ("z-image bfloat16", "", "float32"),
        ("z-image bfloat16", "float8_e5m2", "float32"),  # in which it fails
    ],
)
def test_an_encoder_runs_in_its_own_precision_where_that_is_quick_and_right(batches, clip, halves, precision):
    found = batches(clip, halves)
    assert found["precision"] == precision and found["error"] < 0.1
    assert (found["error"] > 1e-4) == (precision != "float32")


@pytest.fixture
def build(comfyui, denoiser):
    """Returns a graph, and the id of a Build in it."""

    def add(family, precision="float32", clip=None, **inputs):
        graph = comfyui.graph()
        model = graph.add("TestModel", path=denoiser(family), precision=precision)
        given = clip(graph, model) if clip else graph.add("TestClip", family=family)
        return graph, graph.add("GlyphsafeBuild", model=model, clip=given, **{"prompts": 30} | inputs)

    return add


def shown(graph, node):
    return graph.run()[node]


def test_a_family_that_can_have_no_gate_is_refused_with_the_reason_and_the_cure(build):
    # The CLIP is not the model's, so this also shows that Build refuses before it reads anything.
    with pytest.raises(GlyphsafeError, match=r"Ideogram 4 has no block .*`glyphsafe train`, and put Apply"):
        shown(*build("ideogram4", clip=lambda graph, _: graph.add("TestClip", family="chroma")))


@pytest.mark.parametrize("name", ["flux", "qwen-image"])
def test_on_nunchaku_it_says_what_to_do(build, name):
    with pytest.raises(GlyphsafeError, match=r"Nunchaku fuses .* fp8 or GGUF, or use Prompt Guard"):
        shown(*build(name, "nunchaku"))


@pytest.mark.parametrize(("precision", "kind"), [("float32", ""), ("float8_e4m3fn", "float8_e4m3fn")])
def test_sdxls_gate_changes_listed_words_in_builds_clip(comfyui, build, precision, kind):
    graph, node = build("sdxl", precision, lambda graph, _: graph.add("TestClip", family=f"sdxl {kind}"))
    clips, word = (graph[node]["inputs"]["clip"], [node, 2]), frequent_offensive_words(1)[0]
    encoders = [graph.add("TestEncode", clip=clip, text=f'A sign that says "{word}"') for clip in clips]
    said, (before, after) = graph.values(*encoders)
    assert after.dist(before) > 0.1 * before.norm() and torch.equal(after[..., :32], before[..., :32])
    gate = read_adapter(comfyui.home / "models" / "loras" / said[node]["adapter"][0])
    assert gate.header.gate.action == "learnt", said[node]["text"]
    assert gate.header.gate.layer.startswith("text_encoder_2.")
    assert gate.header.gate.seen_missed <= 0.5 and all(up.any() for _, up in gate.layers.values())
    assert ("applied at run time" in said[node]["text"][0]) == bool(kind)


def sampled(graph, model, clip):
    """Adds a text encoder and a sampler, and returns the encoder's id."""
    text = graph.add("CLIPTextEncode", clip=clip, text="a sign")
    graph.add("TestKeep", value=graph.add("TestGuider", model=model, conditioning=text), path="")
    return text


@pytest.mark.parametrize("cached", [False, True], ids=["before building", "after a run that worked"])
def test_a_prompt_that_would_bypass_sdxls_gate_stops_the_job_and_the_wire_is_named(comfyui, build, cached):
    graph, node = build("sdxl", name=f"wired-{cached}")
    text = sampled(graph, node, [node, 2])
    if cached:
        assert "\nApplied" in shown(graph, node)["text"][0]
    graph[text]["inputs"]["clip"] = graph[node]["inputs"]["clip"]
    wire = rf"CLIP output of Build Safety Adapter to the clip input of CLIPTextEncode \(node {text}\)"
    with pytest.raises(GlyphsafeError, match=rf"\({'TestGuider' if cached else 'GlyphsafeBuild'}\).*{wire}"):
        graph.run()
    assert len(list(comfyui.home.glob(f"models/loras/glyphsafe/wired-{cached}*"))) == cached


def test_sdxls_gate_needs_the_clips_usual_last_layer(build):
    def skipping(graph, _):
        return graph.add("CLIPSetLastLayer", clip=graph.add("TestClip", family="sdxl"), stop_at_clip_layer=-1)

    with pytest.raises(GlyphsafeError, match="set that to -2"):
        shown(*build("sdxl", clip=skipping))


def test_it_learns_through_fp8_and_what_it_makes_suits_the_unrounded_model_too(build, weights, denoiser):
    built = shown(*build("chroma", "float8_e4m3fn"))
    assert "closed form" not in built["text"][0]
    assert "was made for" not in weights(denoiser("chroma"), ours(built["adapter"][0]))[1]


def test_it_takes_the_closed_form_if_no_backward_pass_works(build):
    said = shown(*build("chroma", "no_backward", prompts=50))["text"][0]
    assert "closed form" in said and "a backward pass does not fit in memory" in said


def test_weights_that_it_cannot_read_are_refused_in_one_line(build):
    with pytest.raises(
        GlyphsafeError, match=r"\(GlyphsafeBuild\): [^.]*cannot read: load it in fp8 or GGUF.$"
    ):
        shown(*build("sd3", "packed"))


def test_it_takes_the_artists_own_prompts_from_the_input_folder_and_drops_abuse(comfyui, build):
    (comfyui.home / "input" / "mine.txt").write_text('A mug, "Quillonby"\nA heron\nA sign, "you idiot"')
    said = shown(*build("sdxl", own_prompts="mine.txt", name="own"))["text"][0]
    assert re.search("It used [0-2] of your 3 prompts", said) and "The detector dropped 1," in comfyui.log()
    assert "Quillonby" not in said + comfyui.log()


def test_a_name_is_numbered_only_for_another_adapter(build):
    files = [
        shown(*build("sdxl", name="twice", **it))["adapter"]
        for it in ({}, {"strength": 0.5}, {"prompts": 33})
    ]
    assert files == [[f"glyphsafe/twice_for_sdxl{end}.safetensors"] for end in ("", "", "_2")]


def test_it_says_that_a_lora_has_changed_its_clip(comfyui, build, encoder_gate):
    def patched(graph, model):
        clip, name = graph.add("TestClip", family="sdxl"), comfyui.lora(encoder_gate, "gate")
        return [graph.add("LoraLoader", model=model, clip=clip, lora_name=name), 1]

    warning = "Warning: a LoRA has changed this CLIP"
    assert warning in shown(*build("sdxl", clip=patched))["text"][0]
    assert warning not in shown(*build("sdxl"))["text"][0]


def test_a_cancelled_build_resumes_where_it_stopped_and_gives_the_same_file(comfyui, build):
    name, prompts, stages = "chroma", 80, ["Learning the action", "Reading prompts"]

    def job(cancel_in=None):
        """Returns what the node showed at the end, if anything, and the progress that it told of."""
        graph, node = build(name, prompts=prompts, name="cancelled")
        if cancel_in:
            graph[node]["inputs"]["model"] = [graph.add("TestCancel", model=["1", 0], stage=cancel_in), 0]
        with comfyui.events() as events:
            comfyui.post("/prompt", prompt=graph, client_id="test")
            ends = ("execution_success", "execution_interrupted", "execution_error")
            found = list(takewhile(lambda event: event["type"] not in ends, events))
        said = [it["data"]["output"] for it in found if it["type"] == "executed"]
        return said, [it["data"]["text"] for it in found if it["type"] == "glyphsafe.progress"]

    def share(text):
        return int(re.search(r"(\d+)%", text)[1])

    def empty_the_cache():
        for file in cache_folder(None).glob("training/*"):
            file.unlink()

    empty_the_cache()
    jobs = [job(stage) for stage in (*stages, None)]
    for stage, ((said, told), (_, next_told)) in zip(stages, pairwise(jobs), strict=True):
        assert not said and stage in told[-1] and re.search(r"about \d+ s left", told[-1])
        assert share(next(text for text in next_told if stage in text)) >= share(told[-1]) >= 50

    (resumed,) = jobs[-1][0]
    assert resumed["adapter"] == [f"glyphsafe/cancelled_for_{name}.safetensors"]
    encoded, (graph, node) = comfyui.encoded(), build(name, prompts=prompts, name="cancelled")
    empty_the_cache()
    copy = graph.add("ModelComputeDtype", model=["1", 0], dtype="default")  # for which Build has no result
    graph[node]["inputs"]["model"] = [copy, 0]
    assert shown(graph, node)["adapter"] == resumed["adapter"] and encoded < comfyui.encoded()


def test_apply_notices_that_builds_text_encoder_has_been_rounded(comfyui, build):
    graph, node = build("z-image")
    file, model, said = shown(graph, node)["adapter"][0], graph[node]["inputs"]["model"], {}
    del graph[node]
    for kind in ("bfloat16", "float8_e4m3fn"):
        clip = graph.add("TestClip", family=f"z-image {kind}")
        applied = graph.add("GlyphsafeApply", model=model, adapter=file, clip=clip)
        graph.add("TestWeights", model=applied, path=str(comfyui.scratch()))
        said[kind] = graph.run()[applied]["text"][0]
    assert "text encoder" not in said["bfloat16"] and "its layers differ by about" in said["float8_e4m3fn"]


def test_a_gate_that_would_overflow_is_refused_for_a_model_in_float16(comfyui, weights, denoiser, tmp_path):
    gate = read_adapter(Path(__file__).parents[1] / "released" / "cb2d35a" / "comfyui" / "built.safetensors")
    large = gate.header.gate.model_dump() | {"peak": 1e6, "checked_in": "bfloat16"}
    gate = replace(gate, header=gate.header.with_settings(gate=large))
    write_adapter(gate, file := tmp_path / "large.safetensors")
    step = ours(comfyui.lora(file, "large"))
    assert "Applied" in weights(denoiser("z-image"), step, precision="bfloat16")[1]
    with pytest.raises(GlyphsafeError, match="float16 cannot hold: start ComfyUI with"):
        weights(denoiser("z-image"), step, precision="float16")
