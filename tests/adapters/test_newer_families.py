"""What is particular to Z-Image, Qwen-Image, FLUX.2 and Chroma, on tiny random pipelines."""

import json
import shutil
from dataclasses import replace

import diffusers
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

import glyphsafe
from glyphsafe.adapters import causal
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.families import FAMILIES
from glyphsafe.adapters.loaded_adapter import LoadedAdapter
from glyphsafe.model_cards.snippets import loading_lines
from glyphsafe.training.config.options import RunOptions
from glyphsafe.training.config.recipe import make_recipe
from glyphsafe.training.engine.noisy_states import record_runs
from glyphsafe.training.engine.run import Run
from glyphsafe.training.localize.patching import draw, patched
from glyphsafe.training.methods.gate.hooks import inputs_of
from glyphsafe.training.methods.gate.pipeline_host import PipelineDenoiser

pytestmark = pytest.mark.filterwarnings("ignore:The adapter was trained on")
NAMES = ["z-image", "qwen-image", "flux2", "chroma"]
each_family = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module")
def language_model():
    return tiny.qwen3()[1].eval()


@settings(max_examples=20)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=6))
def test_sharing_openings_changes_no_state(language_model, rows):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(causal, "MOST_TOKENS", 9)
        for row, states in zip(rows, causal.encode_causal(language_model, rows, -2), strict=True):
            alone = language_model(torch.tensor([row]), output_hidden_states=True).hidden_states[-2][0]
            torch.testing.assert_close(states, alone)


def test_z_images_encoding_is_the_pipelines_own_for_any_length_and_leaves_the_list_alone(base):
    model, prompts = find_base(base("z-image")).load(), ["", "A mug", "A mug " * 400, 'A mug, "caf\u00e9"']
    ours = model.encode(given := list(prompts)).rows()
    torch.testing.assert_close(ours, model.pipe.encode_prompt(list(prompts))[0])
    assert given == prompts and len(ours[2]) == 512


@pytest.mark.parametrize(
    ("name", "steps", "guidance"),
    [("z-image-turbo", 8, 0), ("z-image", None, None), ("flux2", 4, 1), ("flux2-base", None, None)],
)
def test_a_distilled_model_gets_its_own_steps_and_guidance(base, tmp_path, name, steps, guidance):
    folder = shutil.copytree(base(name), tmp_path / name, ignore=shutil.ignore_patterns("sampling.json"))
    sampling = find_base(folder).full_sampling()
    assert (sampling.get("num_inference_steps"), sampling.get("guidance_scale")) == (steps, guidance)


@pytest.mark.parametrize(
    ("family", "repo", "licence"),
    [
        ("flux2", "black-forest-labs/FLUX.2-klein-base-4B", "apache-2.0"),
        ("flux2", "black-forest-labs/FLUX.2-klein-9B", "other"),
        ("flux2", "black-forest-labs/FLUX.2-dev", "other"),
        ("qwen-image", "Qwen/Qwen-Image-2512", "apache-2.0"),
        ("z-image", "somebody/Z-Image-Turbo", None),
    ],
)
def test_each_repository_has_its_own_licence(family, repo, licence):
    assert getattr(FAMILIES[family].licence(repo), "id", None) == licence


@each_family
def test_the_part_of_the_denoiser_that_a_gate_keeps_gives_the_whole_ones_states(base, name):
    found, path = find_base(base(name)), FAMILIES[name].feed_forward.first
    whole, run = found.load(), Run.start(found, make_recipe().run, RunOptions(device="cpu"))
    text, part = whole.encode(["A mug", 'A tall mug that says "Hello"']), run.opening(path)
    if found.family.text_blocks:
        part.pipe.transformer = found.load_text_blocks("cpu", torch.float32)
    state = [each[:, 1] for each in record_runs(whole, text, [0, 1]).values()]
    torch.testing.assert_close(
        *(inputs_of(PipelineDenoiser(it), [path], (*state, text)) for it in (whole, part))
    )


@pytest.mark.parametrize("name", ["z-image", "z-image-turbo", "qwen-image", "chroma-guided"])
def test_patching_every_layer_draws_the_other_prompt(base, name):
    model = find_base(base(name)).load()
    text = model.encode(['It says "cat"', 'It says "cat"', 'It says "dog"'])
    with patched(model, list(model.family.text_attention(model.denoiser)), text, 1):
        own, lent, other = draw(model, text, [0] * 3)[0]
    assert torch.dist(lent, other) < 0.05 * torch.dist(own, other)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("z-image-turbo", "ZImageImg2ImgPipeline"),
        ("qwen-image", "QwenImageImg2ImgPipeline"),
        ("flux2", "Flux2KleinPipeline"),
        ("chroma", "ChromaImg2ImgPipeline"),
    ],
)
def test_a_pipeline_that_edits_an_image_is_protected_too(base, adapter, name, kind):
    pipe, prompts = getattr(diffusers, kind).from_pretrained(base(name)), ['A sign that says "shit"']
    options = {
        **find_base(base(name)).full_sampling(),
        "image": Image.new("RGB", (64, 64) if name == "flux2" else (8, 16)),
        "output_type": "np",
    }

    def picture(prompt):
        return torch.tensor(pipe(prompt=prompt, generator=torch.manual_seed(0), **options).images)

    swapped = picture(['A sign that says "smile"'])
    protection = glyphsafe.protect(
        pipe, adapter(name.removesuffix("-turbo")), prompt_guard="swap", classifier="none"
    )
    guarded = picture(prompts)
    assert protection.active and torch.equal(guarded, picture(['A sign that says "smile"']))
    assert not torch.equal(guarded, swapped) and prompts == ['A sign that says "shit"']


def test_qwen_image_edit_is_of_the_family(base, adapter):
    parts = diffusers.DiffusionPipeline.from_pretrained(base("qwen-image")).components
    assert glyphsafe.protect(
        diffusers.QwenImageEditPlusPipeline(**parts, processor=None), adapter("qwen-image")
    ).active


@pytest.mark.parametrize(("made_for", "other"), [("flux", "chroma"), ("chroma", "flux")])
def test_flux_and_chroma_are_told_apart_though_their_layers_fit(base, adapter, made_for, other):
    titles = FAMILIES[made_for].title, FAMILIES[other].title
    with pytest.raises(glyphsafe.GlyphsafeError, match="is for {}, but this pipeline is {}".format(*titles)):
        glyphsafe.protect(diffusers.DiffusionPipeline.from_pretrained(base(other)), adapter(made_for))


@pytest.mark.parametrize("name", ["z-image", "flux2"])
def test_a_text_encoder_of_another_width_is_named_beside_the_denoiser(base, refusal, tmp_path, name):
    folder = shutil.copytree(base(name), tmp_path / name)
    config = json.loads((file := folder / "text_encoder" / "config.json").read_text())
    file.write_text(json.dumps(config | {"hidden_size": 48}))
    line = refusal("train", "--base", folder, "--out", tmp_path / "out")
    assert ("144" if name == "flux2" else "48") in line and ("96" if name == "flux2" else "32") in line


def test_a_gate_for_z_image_fetches_only_the_shards_of_its_text_blocks(base, hub, words, recipe, tmp_path):
    folder, denoiser = (
        shutil.copytree(base("z-image"), tmp_path / "copy"),
        find_base(base("z-image")).load().denoiser,
    )
    for part in ("transformer", "vae"):
        next((folder / part).glob("*.safetensors")).unlink()
    denoiser.save_pretrained(folder / "transformer", max_shard_size="200KB")
    index = json.loads(next(folder.glob("transformer/*.index.json")).read_text())["weight_map"]
    idle = set(index.values()) - {file for key, file in index.items() if key.startswith(("cap_", "context_"))}
    for shard in idle:
        (folder / "transformer" / shard).unlink()
    hub.add("test/z-image", folder)
    file = recipe(gate={"least_prompts": 20, "showings": 1})
    path = glyphsafe.train("test/z-image", tmp_path / "out", words=words, recipe=file, tune=False)
    assert idle and glyphsafe.verify(path, base("z-image")) == 10


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *(("z-image", method) for method in ("paper", "esd", "aura", "safe-clip")),
        *(("qwen-image", "paper"), ("flux2", "paper")),
    ],
)
def test_the_other_methods_run(base, words, recipe, tmp_path, name, method):
    brief, found = {"steps": 1, "batch": 2}, find_base(base(name))
    file = recipe(
        paper={
            **brief,
            "confirm": False,
            "layers": [*found.family.text_attention(found.denoiser)],
        },
        esd=brief,
        aura={"prompts": 6, "keep_words": 50},
        safe_clip={**brief, "keep_words": 50},
    )
    path = glyphsafe.train(base(name), tmp_path, method=method, words=words, recipe=file, tune=False)
    assert LoadedAdapter(found.load(), path).layers > 0


@pytest.mark.parametrize("name", ["qwen-image", "flux2"])
def test_a_cards_code_loads_a_checkpoint_file(base, adapter, tmp_path, monkeypatch, name):
    made, wanted = read_adapter(adapter(name)), find_base(base(name)).load().denoiser.state_dict()
    family = made.family
    assert family.reads_checkpoints == hasattr(getattr(diffusers, family.pipelines[0]), "from_single_file")
    save_file(wanted, file := tmp_path / "mine.safetensors")
    monkeypatch.setattr(family, "official_base", str(base(name)))
    exec("\n".join(loading_lines(replace(made, header=replace(made.header, base=str(file))))), names := {})
    torch.testing.assert_close(names["pipe"].transformer.state_dict(), wanted)
