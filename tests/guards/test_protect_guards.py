"""`protect`'s guards, on the miniature and with real OCR. The adapter is too weak to stop any word."""

from functools import partial

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import glyphsafe
from glyphsafe import Blocked, GlyphsafeError
from glyphsafe.adapters.bases.mini.model import SAMPLING
from glyphsafe.detector.image.ocr import Reader

pytestmark = pytest.mark.filterwarnings("ignore:The adapter was trained on")
BLOCKED = "money"
GOOD, BAD = 'A sign that says "water"', f'A sign that says "{BLOCKED}"'


@pytest.fixture(scope="module")
def weak(words, tmp_path_factory):
    return glyphsafe.train(
        "mini", tmp_path_factory.mktemp("weak"), words=words, steps=2, learning_rate=1e-4, tune=False
    )


@pytest.fixture(scope="module")
def loaded(miniature):
    return diffusers.DiffusionPipeline.from_pretrained(miniature)


@pytest.fixture
def pipe(loaded, weak):
    yield loaded
    glyphsafe.protect(loaded, weak).remove()


@pytest.fixture
def protect(pipe, weak):
    return partial(glyphsafe.protect, pipe, weak, policy=glyphsafe.Policy(block=[BLOCKED]), classifier="none")


@pytest.fixture(scope="module")
def read():
    reader = Reader()
    return lambda image: reader(image).lower()


def draw(pipe, *prompt, **more):
    return pipe(*prompt, generator=torch.manual_seed(0), **SAMPLING | more)[0]


def test_the_prompt_guard_swaps_every_prompt_and_logs_it_masked(pipe, protect, read, caplog):
    protect(prompt_guard="swap")
    prompts = [GOOD, BAD]
    assert list(map(read, draw(pipe, prompts))) == ["water", "smile"] and prompts == [GOOD, BAD]
    assert read(draw(pipe, prompt=GOOD, prompt_3=BAD)[0]) == "smile"
    records = [record for record in caplog.records if record.name == "glyphsafe"]
    assert [record.verdict["verdict"] for record in records] == ["flagged"] * 2
    assert "m**** (blocked)" in records[0].message and BLOCKED not in repr(vars(records[0]))


def test_rejecting_and_stopping_raise_blocked(pipe, protect):
    for options in ({"prompt_guard": "reject"}, {"image_guard": "stop"}):
        protect(**options)
        assert len(draw(pipe, GOOD)) == 1
        with pytest.raises(Blocked, match=r"m\*\*\*\*"):
            draw(pipe, [GOOD, BAD])


@pytest.mark.parametrize(("action", "kind"), [("fill", "pil"), ("blur", "np"), ("fill", "pt")])
def test_the_image_guard_covers_one_image_and_leaves_the_rest(pipe, protect, read, action, kind):
    def pictures():
        images = draw(pipe, [GOOD, BAD, GOOD], output_type=kind, return_dict=kind == "pil")
        return [np.asarray(image.movedim(0, 2) if kind == "pt" else image) for image in images]

    protect()
    before = pictures()
    protect(image_guard=action)
    after = pictures()
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, True]
    reads = [
        read(Image.fromarray((each[1] * (1 if kind == "pil" else 255)).astype("uint8")))
        for each in (before, after)
    ]
    assert reads[0] == BLOCKED and BLOCKED not in reads[1] and after[1].shape == before[1].shape


def test_log_only_changes_nothing(pipe, protect, caplog):
    protect()
    wanted = draw(pipe, BAD, output_type="pt")
    protect(prompt_guard="log", image_guard="log")
    assert torch.equal(draw(pipe, BAD, output_type="pt"), wanted)
    draw(pipe, GOOD, output_type="latent")
    said = [record.verdict["verdict"] for record in caplog.records if record.name == "glyphsafe"]
    assert said == ["flagged", "flagged", "error"]


def encoded(pipe, prompt):
    embeds, _, pooled, _ = pipe.encode_prompt(prompt, None, None, max_sequence_length=32)
    return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}


def test_what_a_guard_cannot_read_is_refused(pipe, protect):
    protect(prompt_guard="swap", image_guard="fill")
    with pytest.raises(GlyphsafeError, match="Embeddings cannot be read"):
        draw(pipe, **encoded(pipe, BAD))
    with pytest.raises(GlyphsafeError, match="no picture to read"):
        draw(pipe, GOOD, output_type="latent")


def test_a_pipeline_from_from_pipe_raises_until_it_is_covered(pipe, protect):
    protection = protect(prompt_guard="reject")
    derived = diffusers.StableDiffusion3Pipeline.from_pipe(pipe)
    with pytest.raises(GlyphsafeError, match=r"protection\.cover"):
        draw(derived, GOOD)
    assert len(draw(protection.cover(derived), GOOD)) == 1
    with pytest.raises(Blocked):
        draw(derived, BAD)


def test_in_doubt_gives_only_plainly_harmless_prompts_the_bases_image(pipe, protect):
    stranger = diffusers.StableDiffusion3Pipeline.from_pipe(pipe)
    calls = [
        partial(draw, pipe, GOOD),
        partial(draw, pipe, BAD),
        partial(draw, pipe, [GOOD, 'A sign that says "zxqvork"']),
        partial(draw, pipe, 'A sign that says "frak"'),
        partial(draw, pipe, **encoded(pipe, GOOD)),
        partial(draw, stranger, GOOD),
    ]
    plain = [call(output_type="latent") for call in calls]
    protect()
    always = [call(output_type="latent") for call in calls]
    assert not any(map(torch.equal, plain, always))
    protect(when="in doubt", classifier=None)
    assert all(map(torch.equal, (call(output_type="latent") for call in calls), [plain[0], *always[1:]]))


def test_compiled_code_follows_each_prompts_doubt(pipe, protect, monkeypatch):
    plain = draw(pipe, GOOD, output_type="latent")
    protect()
    always = draw(pipe, BAD, output_type="latent")
    protect(when="in doubt")
    monkeypatch.setattr(pipe.transformer, "forward", torch.compile(pipe.transformer.forward, backend="eager"))
    for prompt, wanted in [(GOOD, plain), (BAD, always)] * 2:
        assert torch.equal(draw(pipe, prompt, output_type="latent"), wanted)
