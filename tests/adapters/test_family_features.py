"""The gate, localize, protect, the baseline methods and model cards, on families other than SD3."""

from dataclasses import replace

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import glyphsafe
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


@each_family
def test_the_partial_denoiser_that_a_gate_loads_gives_the_same_hidden_states(base, name):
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
def test_a_pipeline_that_edits_an_image_is_protected_too(base, lora, name, kind):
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
        pipe, lora(name.removesuffix("-turbo")), prompt_guard="swap", classifier="none"
    )
    guarded = picture(prompts)
    assert protection.active and torch.equal(guarded, picture(['A sign that says "smile"']))
    assert not torch.equal(guarded, swapped) and prompts == ['A sign that says "shit"']


def test_qwen_image_edit_takes_a_qwen_image_adapter(base, lora):
    parts = diffusers.DiffusionPipeline.from_pretrained(base("qwen-image")).components
    assert glyphsafe.protect(
        diffusers.QwenImageEditPlusPipeline(**parts, processor=None), lora("qwen-image")
    ).active


@pytest.mark.parametrize(("made_for", "other"), [("flux", "chroma"), ("chroma", "flux")])
def test_flux_and_chroma_are_told_apart_though_their_layers_fit(base, lora, made_for, other):
    titles = FAMILIES[made_for].title, FAMILIES[other].title
    with pytest.raises(glyphsafe.GlyphsafeError, match="is for {}, but this pipeline is {}".format(*titles)):
        glyphsafe.protect(diffusers.DiffusionPipeline.from_pretrained(base(other)), lora(made_for))


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *(("z-image", method) for method in ("paper", "esd", "aura", "safe-clip")),
        *(("qwen-image", "paper"), ("flux2", "paper")),
    ],
)
@pytest.mark.slow
def test_a_baseline_method_trains_a_file_that_changes_the_image(base, words, recipe, tmp_path, name, method):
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
    loaded, latents = LoadedAdapter(model := found.load(), path), []
    for strength in (0, 1):
        with loaded.at(strength):
            latents.append(model.sample(model.encode(['It says "frak"']), [0], "latent"))
    assert not torch.equal(*latents)


@pytest.mark.parametrize("name", ["qwen-image", "flux2"])
def test_a_cards_code_loads_a_checkpoint_file(base, lora, tmp_path, name):
    made, wanted = read_adapter(lora(name)), find_base(base(name)).load().denoiser.state_dict()
    save_file(wanted, file := tmp_path / "mine.safetensors")
    header = replace(made.header, base=str(file)).with_settings(config=str(base(name)))
    exec("\n".join(loading_lines(replace(made, header=header))), names := {})
    torch.testing.assert_close(names["pipe"].transformer.state_dict(), wanted)
