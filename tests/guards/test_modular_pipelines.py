"""`protect` on modular pipelines, called in each way that they can be. The OCR is real."""

import copy
import pickle
from functools import partial

import diffusers
import numpy as np
import pytest
import tiny
import torch
from diffusers.modular_pipelines import PipelineState
from guarding import BAD, GOOD, LISTS, SWAPPED, call, modular, protect, sign

import glyphsafe
from glyphsafe import Blocked, GlyphsafeError

pytestmark = pytest.mark.filterwarnings("ignore:The adapter was trained on", "ignore:The text encoder")


@pytest.fixture(scope="module")
def loaded(base):
    return tiny.stock(base("flux3"))


@pytest.fixture
def pipe(loaded):
    yield loaded
    protect(loaded, prompt_guard="log").remove()


@pytest.fixture
def draw(pipe):
    return partial(call, pipe, "flux3")


def without(pipe, *names):
    """Return a pipeline on the same components, with some blocks left out."""
    blocks = pipe.blocks
    for name in names:
        blocks.sub_blocks.pop(name)
    return modular(blocks, pipe)


def test_each_kind_of_output_keeps_its_type_and_has_the_records(pipe, draw):
    wanted = draw(prompt=SWAPPED, output="images")
    protect(pipe, prompt_guard="swap", image_guard="fill")
    images, named, state, text = (
        draw(prompt=BAD, output=output) for output in ("images", ["images", "prompt"], None, "prompt")
    )
    assert images == wanted == state.images and named == {"images": wanted, "prompt": SWAPPED}
    assert type(state) is PipelineState and state.prompt == text == SWAPPED
    for output in (images, named, state, text):
        (record,) = pickle.loads(pickle.dumps(output)).glyphsafe
        assert (list(record.prompts), record.changes) == (["prompt"], ("swapped",))
        assert record.image.verdict == "clean"


@pytest.mark.parametrize(("kind", "expected"), [("np", np.ndarray), ("pt", torch.Tensor)])
def test_arrays_and_tensors_are_covered(pipe, draw, decoding, kind, expected):
    protect(pipe, image_guard="fill")
    with decoding(pipe, sign("money")):
        images = pickle.loads(pickle.dumps(draw(prompt=GOOD, output="images", output_type=kind)))
    assert isinstance(images, expected) and images.glyphsafe[0].changes == ("filled",)
    assert glyphsafe.guard(lambda _: images, image_guard="stop", **LISTS)(GOOD).glyphsafe[0].action == "allow"


def test_no_unread_picture_leaves_in_another_output(pipe, draw, decoding):
    protect(pipe, image_guard="fill")
    for arguments in ({"output": "latents"}, {"output": ["images", "latents"]}, {"output": "timesteps"}):
        with pytest.raises(GlyphsafeError, match="could hold a picture"):
            draw(prompt=GOOD, **arguments)
    with pytest.raises(GlyphsafeError, match="no image to read"):
        draw(prompt=GOOD, state=PipelineState({"output_type": "latent"}))
    with decoding(pipe, sign("money")):
        state = draw(prompt=GOOD)
    assert state.glyphsafe[0].changes == ("filled",) and state.height == 16
    assert [name for name, value in state.values.items() if torch.is_tensor(value)] == ["prompt_embeds"]
    protect(pipe, prompt_guard="swap", image_guard="log")
    assert draw(prompt=GOOD, output="latents").glyphsafe[0].image.verdict == "error"


def test_a_pipeline_with_no_decoder_is_not_judged_by_the_images_in_its_state(pipe):
    undecoded, state = without(pipe, "decode"), PipelineState({"prompt": GOOD, "images": [sign("")]})
    protect(undecoded, image_guard="fill")
    with pytest.raises(GlyphsafeError, match="add its decoder"):
        call(undecoded, "flux3", state=state)
    protect(undecoded, image_guard="log")
    assert call(undecoded, "flux3", state=state).glyphsafe[0].image.verdict == "error"


def test_a_prompt_in_a_state_or_a_group_is_guarded_and_the_callers_state_is_kept(pipe, draw):
    wanted, state = draw(prompt=SWAPPED, output="images"), PipelineState({"prompt": BAD})
    protect(pipe, prompt_guard="swap")
    for arguments in ({"state": state}, {"denoiser_input_fields": {"prompt": BAD}}):
        images = draw(**arguments, output="images")
        assert images == wanted and images.glyphsafe[0].changes == ("swapped",)
    assert state == PipelineState({"prompt": BAD})
    protect(pipe, prompt_guard="reject")
    with pytest.raises(Blocked):
        pipe(state, "images")
    assert draw(state=state, prompt=SWAPPED, output="images") == wanted
    with pytest.raises(GlyphsafeError, match="first argument is its state"):
        pipe(GOOD)


@pytest.mark.filterwarnings("ignore:Unexpected input")
def test_text_that_was_encoded_elsewhere_is_refused_whatever_prompt_comes_with_it(pipe, draw):
    embeds, denoiser = draw(prompt=BAD, output="prompt_embeds"), without(pipe, "text_encoder")
    state = PipelineState({"prompt": GOOD})
    state.set("prompt_embeds", embeds, "denoiser_input_fields")
    with pytest.raises(GlyphsafeError, match="Embeddings cannot be read"):
        glyphsafe.guard(denoiser, prompt_guard="swap", **LISTS)(prompt=GOOD, state=state)
    protect(denoiser, prompt_guard="swap")
    for arguments, message in (
        ({"state": state}, "Embeddings cannot be read"),
        ({"prompt": GOOD, "prompt_embeds": embeds}, "Embeddings cannot be read"),
        ({"prompt": GOOD, "denoiser_input_fields": {"prompt_embeds": embeds}}, "Embeddings cannot be read"),
        ({"prompt": GOOD, "state": PipelineState({"prompt": GOOD})}, "no prompt"),
    ):
        with pytest.raises(GlyphsafeError, match=message):
            call(denoiser, "flux3", **arguments)
    protect(denoiser, prompt_guard="log")
    assert call(denoiser, "flux3", state=state).glyphsafe[0].prompt.verdict == "error"


def test_only_the_denoiser_must_be_loaded_before_protect(base, pipe):
    late = pipe.blocks.init_pipeline(str(base("flux3")))
    with pytest.raises(GlyphsafeError, match=r"load_components\(\) before protect"):
        protect(late, prompt_guard="swap")
    late.load_components("transformer")
    protection = protect(late, prompt_guard="swap")
    late.load_components()
    assert call(late, "flux3", prompt=BAD).prompt == SWAPPED and protection.active
    assert call(copy.deepcopy(late), "flux3", prompt=BAD).prompt == SWAPPED
    with pytest.raises(GlyphsafeError, match=r"protection\.cover"):
        call(without(late), "flux3", prompt=BAD)
    assert call(protection.cover(without(late)), "flux3", prompt=BAD).prompt == SWAPPED
    late.update_components(transformer=pipe.transformer)
    with pytest.raises(GlyphsafeError, match="was replaced"):
        call(late, "flux3", prompt=BAD)


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("krea2", "Krea2TurboAutoBlocks"),
        ("sdxl", "StableDiffusionXLAutoBlocks"),
        pytest.param("flux", "FluxAutoBlocks", marks=pytest.mark.slow),
    ],
)
def test_another_familys_modular_pipeline_is_guarded_with_and_without_an_adapter(base, name, blocks):
    pipe = modular(getattr(diffusers, blocks)(), tiny.stock(base(name)))
    if name == "krea2":  # whose modular pipeline always reads the real encoder's 36 layers
        pipe.update_components(text_encoder=tiny.qwen3_vl(type(pipe.text_encoder), layers=36)[1])
    draw = partial(call, pipe, name, output="images", output_type="np")
    plain = draw(prompt=[GOOD, SWAPPED])
    for adapter in (None, tiny.random_adapter(base(name))):
        protect(pipe, adapter, prompt_guard="swap", image_guard="fill")
        images = draw(prompt=[GOOD, BAD])
        assert np.array_equal(images, plain) == (adapter is None)
        assert [(list(it.prompts), it.changes, it.adapter) for it in images.glyphsafe] == [
            (["prompt"], changes, adapter is not None) for changes in ((), ("swapped",))
        ]


def test_a_gate_in_the_text_encoder_needs_that_encoder_and_cannot_be_bypassed(base, pinned):
    pipe = diffusers.StableDiffusionXLAutoBlocks().init_pipeline(str(base("sdxl")))
    pipe.load_components("unet")
    with pytest.raises(GlyphsafeError, match="layers"):
        protect(pipe, pinned("sdxl"))
    pipe.load_components()
    protect(pipe, pinned("sdxl"))
    assert call(pipe, "sdxl", prompt=GOOD).glyphsafe[0].adapter
    with pytest.raises(GlyphsafeError, match="can bypass"):
        call(pipe, "sdxl", prompt=GOOD, state=PipelineState({"clip_skip": 1}))


def test_a_family_with_no_adapter_is_guarded_and_a_video_pipeline_is_refused():
    unknown = diffusers.AnimaAutoBlocks().init_pipeline()
    unknown.update_components(transformer=torch.nn.Linear(1, 1))
    protect(unknown, prompt_guard="reject")
    with pytest.raises(Blocked):
        unknown(prompt=BAD, output="images")
    with pytest.raises(GlyphsafeError, match="video or sound"):
        protect(diffusers.WanBlocks().init_pipeline(), prompt_guard="swap")
