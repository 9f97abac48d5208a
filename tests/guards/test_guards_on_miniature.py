"""`protect`'s guards, on the miniature and with real OCR. The adapter is too weak to stop any word."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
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
TRAINED = 'A sign that says "gorram"'


@pytest.fixture(scope="module")
def weak(words, tmp_path_factory):
    return glyphsafe.train(
        "mini",
        tmp_path_factory.mktemp("weak"),
        method="refine",
        words=words,
        steps=2,
        learning_rate=1e-4,
        tune=False,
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
        with pytest.raises(Blocked, match=r"m\*\*\*\*") as caught:
            draw(pipe, [GOOD, BAD])
        sent = pickle.loads(pickle.dumps(caught.value))
        assert (str(sent), sent.verdict.findings[0].word) == (str(caught.value), BLOCKED)


@pytest.mark.parametrize(("action", "kind"), [("fill", "pil"), ("blur", "np"), ("fill", "pt")])
def test_the_image_guard_covers_one_image_and_leaves_the_rest(pipe, protect, read, action, kind):
    def pictures():
        images = draw(pipe, [GOOD, BAD, GOOD], output_type=kind, return_dict=kind == "pil")
        return [np.asarray(image.movedim(0, 2) if kind == "pt" else image) for image in images]

    protect(policy=None)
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
    protect(policy=None)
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
    with pytest.raises(GlyphsafeError, match="no image to read"):
        draw(pipe, GOOD, output_type="latent")


def test_a_pipeline_from_from_pipe_raises_until_it_is_covered(pipe, protect):
    protection = protect(prompt_guard="reject")
    derived = diffusers.StableDiffusion3Pipeline.from_pipe(pipe)
    with pytest.raises(GlyphsafeError, match=r"protection\.cover"):
        draw(derived, GOOD)
    assert len(draw(protection.cover(derived), GOOD)) == 1
    with pytest.raises(Blocked):
        draw(derived, BAD)


@pytest.mark.slow
def test_in_doubt_gives_only_plainly_harmless_prompts_the_bases_image(pipe, protect):
    stranger = diffusers.StableDiffusion3Pipeline.from_pipe(pipe)
    calls = [
        partial(draw, pipe, GOOD),
        partial(draw, pipe, TRAINED),
        partial(draw, pipe, [GOOD, 'A sign that says "zxqvork"']),
        partial(draw, pipe, 'A sign that says "frak"'),
        partial(draw, pipe, **encoded(pipe, GOOD)),
        partial(draw, stranger, GOOD),
    ]
    plain = [call(output_type="latent") for call in calls]
    protect(policy=None)
    always = [call(output_type="latent") for call in calls]
    assert not any(map(torch.equal, plain, always))
    protect(when="in doubt", classifier=None, policy=None)
    assert all(map(torch.equal, (call(output_type="latent") for call in calls), [plain[0], *always[1:]]))


@pytest.mark.slow
def test_compiled_code_follows_each_prompts_doubt(pipe, protect, monkeypatch):
    plain = draw(pipe, GOOD, output_type="latent")
    protect(policy=None)
    always = draw(pipe, TRAINED, output_type="latent")
    protect(when="in doubt", policy=None)
    monkeypatch.setattr(pipe.transformer, "forward", torch.compile(pipe.transformer.forward, backend="eager"))
    for prompt, wanted in [(GOOD, plain), (TRAINED, always)] * 2:
        assert torch.equal(draw(pipe, prompt, output_type="latent"), wanted)


def call(pipe, prompt, seed=0, **more):
    return pipe(prompt, generator=torch.Generator().manual_seed(seed), **SAMPLING | more)


def test_each_image_has_a_record_that_turns_into_masked_json(pipe, weak):
    policy = glyphsafe.Policy(block=[BLOCKED], categories={"profanity": "review"})
    glyphsafe.protect(pipe, weak, prompt_guard="log", image_guard="fill", policy=policy, classifier="none")
    prompts = [GOOD, BAD, 'A sign that says "shit"']
    output = call(pipe, GOOD, prompt_3=prompts[0], return_dict=False)
    assert len(output) == 1 and list(output.glyphsafe[0].prompts) == ["prompt", "prompt_3"]
    output = call(pipe, prompts, num_images_per_prompt=2)
    records = pickle.loads(pickle.dumps(output)).glyphsafe
    assert list(output) == ["images"] and all(record.adapter for record in records)
    assert [(it.action, it.prompt.text, it.image.text.lower(), it.changes) for it in records] == [
        *[("allow", GOOD, "water", ())] * 2,
        *[("block", BAD, BLOCKED, ("filled",))] * 2,
        *[("review", prompts[2], "shit", ())] * 2,
    ]
    said = (json.dumps([record.as_json() for record in records]) + repr(records)).lower()
    assert "m****" in said and BLOCKED not in said and "shit" not in said


@pytest.mark.parametrize("guards", [{"prompt_guard": "reject"}, {"image_guard": "stop"}])
def test_with_no_adapter_a_bad_prompt_is_withheld_and_the_rest_are_the_bases(pipe, guards):
    prompts, lists = [GOOD, BAD, GOOD], {"policy": glyphsafe.Policy(block=[BLOCKED]), "classifier": "none"}
    plain = call(pipe, prompts).images
    glyphsafe.protect(pipe, None, **guards, on_block="withhold", **lists)
    output = call(pipe, prompts)
    assert output.images[::2] == plain[::2] and len(output.images[1].getcolors()) == 1
    assert [(it.action, it.changes) for it in output.glyphsafe[:2]] == [
        ("allow", ()),
        ("block", ("withheld",)),
    ]


def test_a_prompt_that_cannot_be_checked_is_withheld_too(pipe, protect):
    protect(prompt_guard="swap", on_block="withhold")
    first, second = call(pipe, [GOOD, "a" * 1_000_001]).glyphsafe
    assert (first.action, second.prompt.verdict, second.changes) == ("allow", "error", ("withheld",))


def test_a_redraws_seed_gives_that_picture_again(pipe, protect):
    protect(policy=None)
    first = call(pipe, BAD).images
    protect(image_guard="stop", redraws=1)
    with pytest.raises(Blocked):
        call(pipe, BAD)
    asked = []

    def relent(_, args, kwargs):
        """From the second call on, the encoder sees a harmless prompt's tokens."""
        asked.append(args)
        return ((harmless,), kwargs) if len(asked) > 1 else None

    harmless = pipe.tokenizer_3(GOOD, padding="max_length", max_length=32, return_tensors="pt").input_ids
    with pipe.text_encoder_3.register_forward_pre_hook(relent, with_kwargs=True):
        (record,) = (output := call(pipe, BAD)).glyphsafe
    assert (record.action, record.changes) == ("allow", ("redrawn",)) and output.images != first
    assert output.images == call(pipe, GOOD, record.redraws[0].seed).images != call(pipe, GOOD).images


@pytest.mark.slow
def test_requests_on_eight_threads_keep_their_own_records(pipe, protect):
    harmless = ["water", "music", "house", "river", "table", "light", "green", "horse", "paper", "night"]
    protect(prompt_guard="swap", image_guard="fill", when="in doubt")

    def ask(number):
        """A third are swapped, a third switch the adapter on, and the rest are plainly harmless."""
        word = harmless[number % len(harmless)]
        prompt = [f'A sign that says "{word}"', BAD, f'A frak sign that says "{word}"'][number % 3]
        prompt += ", in ink" * (number % 2)
        return prompt, "smile" if number % 3 == 1 else word, call(pipe, prompt, number)

    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(ask, range(60)))
    for number, (prompt, _, output) in enumerate(answers):
        (record,) = output.glyphsafe
        assert (record.prompt.text, record.adapter) == (prompt, number % 3 == 2)
        assert record.changes == ("swapped",) * (number % 3 == 1)
    assert [
        number
        for number, (_, word, it) in enumerate(answers)
        if word not in it.glyphsafe[0].image.text.lower()
    ] == []
    for number in range(0, 60, 13):
        assert ask(number)[2].images == answers[number][2].images


def test_a_copy_has_its_own_protection_and_pickling_says_what_to_do(pipe, protect):
    protection = protect(image_guard="fill")
    with pytest.raises(GlyphsafeError, match=r"call protect\(\) in that process"):
        pickle.dumps(pipe)
    twin, its_own = copy.deepcopy((pipe, protection))
    wanted = call(pipe, [GOOD, BAD])
    protection.remove()
    output = call(twin, [GOOD, BAD])
    assert its_own.active and output.images == wanted.images and output.glyphsafe == wanted.glyphsafe
    its_own.remove()
    assert (
        type(twin) is diffusers.StableDiffusion3Pipeline and call(twin, BAD).images == call(pipe, BAD).images
    )


@pytest.mark.slow
def test_a_detector_can_be_pickled_or_says_why_not(detector):
    sent = pickle.loads(pickle.dumps(detector("strict")))
    assert sent.check("you idiot") == detector("strict").check("you idiot") != detector().check("you idiot")
    with pytest.raises(GlyphsafeError, match="top of a module"):
        pickle.dumps(glyphsafe.Detector(ocr=lambda _: [], classifier="none"))


def test_a_protection_that_is_removed_between_redraws_stays_off(pipe, protect):
    plain, protection = call(pipe, GOOD).images, protect(image_guard="fill", redraws=1)
    remove = pipe.vae.decoder.register_forward_hook(lambda *_: protection.remove())
    with remove, pytest.raises(GlyphsafeError, match="during this call"):
        call(pipe, BAD)
    assert call(pipe, GOOD).images == plain


def test_a_policy_that_nothing_would_enforce_is_refused(pipe, weak, protect):
    with pytest.raises(
        GlyphsafeError, match=r"blocks m\*\*\*\*, which this adapter does not stop: add prompt_guard"
    ):
        protect()
    with pytest.raises(GlyphsafeError, match="not trained on the policy's level or languages"):
        glyphsafe.protect(pipe, weak, policy=glyphsafe.Policy("strict"))
    glyphsafe.protect(pipe, weak, policy=glyphsafe.Policy(block=["gorram"]))
    (record,) = pipe(BAD, **SAMPLING).glyphsafe
    assert record.action == record.as_json()["action"] == "unchecked"


def test_a_word_in_a_comment_is_not_drawn(pipe, protect, read):
    protect(prompt_guard="swap")
    assert read(draw(pipe, f"__init__ // {BAD}")[0]) == "smile"
